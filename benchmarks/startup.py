"""The time from a new process to a printed summary, with filled and with empty caches.

Both programs run 4 chains of 1,000 draws on 2 cores, on the same data, under their defaults.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from benchmarks.common import time_call
from benchmarks.ratios import Comparison

PROGRAMS = (
    "import jeffreys_t as jt; print(jt.fit(*data, chains=4, cores=2))",
    "import arviz, bambi; "
    "print(arviz.summary(bambi.Model(*data, family='t').fit(chains=4, cores=2)))",
)
WARM_RUN_COUNT = 3


def time_programs(cache_directory, p):
    """Return the seconds of each program in a new process, from its start to its exit."""
    environment = os.environ | {
        "NUMBA_CACHE_DIR": f"{cache_directory}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}/pytensor",
    }
    setup = f"from benchmarks.common import simulate_data; data = simulate_data(400, {p})"

    def run_program(program):
        command = [sys.executable, "-c", f"{setup}; {program}"]
        subprocess.run(command, env=environment, capture_output=True, check=True)

    return [time_call(partial(run_program, program))[1] for program in PROGRAMS]


def compare_startup_times():
    """Yield the times with caches that the first run filled, with a new p, and of that run."""
    # An installer compiles each package to bytecode, but not this checkout.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "jeffreys_t"], check=True)
    with tempfile.TemporaryDirectory() as directory:
        cold = time_programs(directory, 5)
        warm = np.median([time_programs(directory, 5) for _ in range(WARM_RUN_COUNT)], axis=0)
        new_model = time_programs(directory, 7)
    yield Comparison("new process to summary, Bambi, 400×5", *warm, "s")
    yield Comparison("the same with a new p", *new_model, "s")
    yield Comparison("the same with empty compilation caches", *cold, "s")
