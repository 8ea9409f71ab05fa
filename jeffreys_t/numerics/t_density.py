"""The t log density of arrays (rows, draws), in one SIMD pass without temporary arrays."""

from typing import Any

import numpy as np

from jeffreys_t.numerics import student_t
from jeffreys_t.numerics.simd_math import fill_log1p
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_split_log_constant = compile_kernel(student_t.split_log_constant, inline="always")


def compute_log_densities(z: FloatArray, nu: Any) -> FloatArray:
    """Return `student_t.compute_log_density`, for a `nu` that broadcasts along the last axis."""
    out = np.empty(np.broadcast_shapes(np.shape(z), np.shape(nu)))
    if out.size:
        width = out.shape[-1] if out.ndim else 1
        values = np.require(
            np.broadcast_to(z, out.shape) if np.shape(z) != out.shape else z, float, ["C", "W"]
        )
        _fill_log_densities(
            values.reshape(-1, width), np.full(width, nu, float), out.reshape(-1, width)
        )
    return out


@compile_kernel
def _fill_log_densities(z: FloatArray, nu: FloatArray, out: FloatArray) -> None:
    constants, arguments, logarithms = np.empty(len(nu)), np.empty(len(nu)), np.empty(len(nu))
    for s in range(len(nu)):
        constants[s], arguments[s] = _split_log_constant(nu[s])
    fill_log1p(arguments, logarithms)
    for s in range(len(nu)):
        constants[s] -= 0.5 * logarithms[s] + student_t.LOG_SQRT_TWO_PI
    for i in range(len(z)):
        for s in range(len(nu)):
            arguments[s] = z[i, s] * z[i, s] / nu[s]
        fill_log1p(arguments, logarithms)
        for s in range(len(nu)):
            out[i, s] = constants[s] - 0.5 * (nu[s] + 1) * logarithms[s]
