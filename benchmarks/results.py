"""The calls after a fit, against commit 64f2d64 and against Bambi."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import jeffreys_t as jt
from benchmarks import peers
from benchmarks.common import measure_median_seconds, simulate_data
from benchmarks.ratios import Comparison

BASELINE_COMMIT = "64f2d64"
REPOSITORY = Path(__file__).parents[1]

# It runs under either version. `replace` copies the fit without its caches.
TIMING_PROGRAM = """
import json, runpy, sys
from dataclasses import replace
import jeffreys_t as jt

common = runpy.run_path(sys.argv[1])
fit = jt.fit(*common["simulate_data"](20_000, 8), random_seed=0)
calls = {
    "outliers": lambda: replace(fit).outliers(),
    "loo": lambda: replace(fit).loo(),
    "predict": lambda: replace(fit).predict(),
    "fitted": lambda: replace(fit).fitted,
}
seconds = {name: common["measure_median_seconds"](call, 3) for name, call in calls.items()}
print(json.dumps([jt.__file__, seconds]))
"""


def compare_results_with_baseline():
    """Yield the seconds of warm calls at 20,000×8, with each version in a process of its own."""
    command = ["git", "archive", BASELINE_COMMIT, "jeffreys_t"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True, check=True).stdout
    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(fileobj=io.BytesIO(archive)) as tar,
    ):
        tar.extractall(directory)
        current, baseline = _time_version(REPOSITORY), _time_version(Path(directory))
    for name, seconds in current.items():
        label = f"`{name}` over commit {BASELINE_COMMIT}, 20,000×8"
        yield Comparison(label, seconds, baseline[name], "s")


def _time_version(directory):
    """Return the seconds of each call, by name, for the package in `directory`."""
    output = subprocess.run(
        [sys.executable, "-c", TIMING_PROGRAM, REPOSITORY / "benchmarks" / "common.py"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(directory)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    imported_file, seconds = json.loads(output)
    assert Path(imported_file).parents[1].samefile(directory), imported_file
    return seconds


def compare_results_with_bambi():
    import arviz as az

    formula, frame = simulate_data(5000, 10)
    fit, (model, idata) = jt.fit(formula, frame), peers.fit_bambi(formula, frame)

    def predict_with_bambi():
        result = model.predict(idata, kind="response", data=frame, inplace=False)
        group = "predictions" if "predictions" in result.children else "posterior_predictive"
        return result[group]["y"].quantile([0.025, 0.5, 0.975], ["chain", "draw"])

    def compute_arviz_loo():
        return az.loo(model.compute_log_likelihood(idata, inplace=False))

    for name, *calls in (
        ("`predict` over Bambi", lambda: fit.predict(frame), predict_with_bambi),
        # `replace` copies the fit without its caches.
        ("`loo` over Bambi and ArviZ", lambda: replace(fit).loo(), compute_arviz_loo),
    ):
        yield Comparison(f"{name}, 5,000×10", *map(measure_median_seconds, calls), "s")
