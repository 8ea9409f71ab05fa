"""`exp` and `log1p` to a few units in the last place, as arithmetic that compiles to SIMD code.

Without AVX-512, NumPy and numba call the C library once for each float64, which takes several times
as long. Kernels call the `fill_` functions, whose `out` must not overlap `values`.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_LOG_SERIES = tuple(2 / k for k in range(21, 0, -2))
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# These sum to log 2. The first has trailing zeros, so that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_MAX_EXP_ARGUMENT = 750.0  # Beyond ± this, the result is ∞ or 0.

# Reassociation is off, since it would undo the compensation for rounding error.
_compile_fused = partial(compile_kernel, fastmath={"contract"})


def compute_exp(x: ArrayLike) -> FloatArray:
    """Return eˣ for each of `x`."""
    x = np.asarray(x, dtype=float)
    out = np.empty(x.shape)
    fill_exp(x.ravel(), out.ravel())
    return out


@partial(compile_kernel, inline="always")
def _compute_power_of_two(exponent: int) -> float:
    return np.int64((np.int64(exponent) + 1023) << 52).view(np.float64)


@_compile_fused
def fill_exp(values: FloatArray, out: FloatArray) -> None:
    """Write eˣ for each of `values` to `out`."""
    for i in range(len(values)):
        x = values[i] if abs(values[i]) < _MAX_EXP_ARGUMENT else 0.0
        exponent = np.floor(x * (1 / math.log(2)) + 0.5)
        remainder = (x - exponent * _LOG_2_HIGH) - exponent * _LOG_2_LOW
        # Even and odd powers form separate chains, which halves the latency.
        square, even, odd = remainder * remainder, 0.0, 0.0
        for k in range(0, len(_EXP_SERIES), 2):
            odd, even = odd * square + _EXP_SERIES[k], even * square + _EXP_SERIES[k + 1]
        # The power has two factors, so that subnormal and infinite results need no branch.
        half = np.int32(exponent) >> 1
        result = (even + odd * remainder) * _compute_power_of_two(half)
        result *= _compute_power_of_two(np.int32(exponent) - half)
        limit = 0.0 if values[i] < 0 else values[i] * math.inf
        out[i] = result if abs(values[i]) < _MAX_EXP_ARGUMENT else limit


@_compile_fused
def fill_log1p(values: FloatArray, out: FloatArray) -> None:
    """Write log(1 + x) for each of `values` to `out`."""
    for i in range(len(values)):
        x = values[i]
        bits = np.float64(1 + x).view(np.int64)
        exponent = (bits - _SQRT_HALF_BITS) >> 52
        fraction = x if exponent == 0 else np.int64(bits - (exponent << 52)).view(np.float64) - 1
        s = fraction / (2 + fraction)
        square, series = s * s, _LOG_SERIES[0]
        for k in range(1, len(_LOG_SERIES)):
            series = series * square + _LOG_SERIES[k]
        result = np.int32(exponent) * math.log(2) + s * series
        limit = -math.inf if x == -1 else (x if x > 0 else math.nan)
        out[i] = result if (x > -1) & (x < math.inf) else limit
