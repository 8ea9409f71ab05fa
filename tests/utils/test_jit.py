"""The compilation of kernels: NUMBA_DISABLE_JIT, specializations, and Ctrl-C."""

import gc
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.codegen import CPUCodeLibrary

import jeffreys_t as jt
from jeffreys_t.utils.jit import compile_kernel

# The script is in a new directory, so its functions compile even if the kernels are cached.
SCRIPT = """
import numba, numpy as np
import jeffreys_t as jt
from jeffreys_t.utils.jit import compile_callback, compile_kernel

@compile_kernel
def sum_range(count):
    return np.arange(count).sum()

def count_zeros(count):
    return len(np.zeros(count))

assert sum_range(5) == 10 and sum_range.signatures
assert compile_callback(count_zeros, "int64(int64)").ctypes(3) == 3
fit = jt.fit("y ~ 1", {"y": np.sin(np.arange(30.0))}, random_seed=1, progressbar=False)
assert numba.njit(count_zeros) is count_zeros
print(fit.summary().to_csv(), end="")
"""


def test_fit_is_unchanged_when_numba_jit_is_disabled(tmp_path):
    expected = jt.fit("y ~ 1", {"y": np.sin(np.arange(30.0))}, random_seed=1).summary()
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout == expected.to_csv()


@compile_kernel
def scale_value(value, factor, is_negated):
    return -factor * value if is_negated else factor * value


def test_constant_arguments_share_one_specialization():
    sum_scaled = numba.njit(lambda x: scale_value(x, 2, False) + scale_value(x, 3, True))
    assert sum_scaled(5.0) == -5.0
    assert len(scale_value.signatures) == 1


def test_interrupt_in_a_callback_from_llvm_is_raised(monkeypatch, tmp_path):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def double_value(value):
        return 2 * value

    scale_value(1.0, 2, False)  # numba compiles its own runtime at the first call.
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernel, hook = compile_kernel(double_value), sys.unraisablehook
    with monkeypatch.context() as patch:
        # LLVM's callback with the generated code assigns this attribute.
        interrupting = property(lambda _: False, lambda _, value: value and raise_interrupt())
        patch.setattr(CPUCodeLibrary, "_compiled", interrupting, raising=False)
        with pytest.raises(KeyboardInterrupt):
            kernel(1.0)
    assert kernel(4.0) == 8.0
    assert gc.isenabled()
    assert sys.unraisablehook is hook
