"""The Student-t log density, accurate for every ν, for NumPy, PyTensor and numba alike.

Its constant ℓ(ν) = lgamma((ν+1)/2) − lgamma(ν/2) − ½log(ν/2) suffers cancellation at large ν, so it
is computed from ten steps of Γ(x+1) = xΓ(x) and Stirling's series at ν + 20.
"""

import math
from typing import Any

import numpy as np

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# A t with this ν equals the normal distribution to rounding error for |z| < 1e17.
NORMAL_NU = 1e50

# Coefficients of x⁻¹³, x⁻¹¹, …, x⁻¹.
_STIRLING = (-5461 / 52, 691 / 88, -31 / 36, 17 / 112, -1 / 20, 1 / 24, -1 / 4)


def split_log_constant(nu: Any) -> tuple[Any, Any]:
    """Return (T, q) with ℓ(ν) = T − ½log1p(q), using only arithmetic so that numba compiles it."""
    inverse = 1 / (nu + 20)
    series = excess = 0.0
    for coefficient in _STIRLING:
        series = series * inverse * inverse + coefficient
    for step in range(0, 20, 2):
        excess = excess + (1 + excess) / (nu + step) / (nu + (step + 2))
    return series * inverse, excess


def differentiate_log_constant(nu: Any) -> Any:
    """Return ℓ'(ν)."""
    inverse_square = (1 / (nu + 20)) ** 2
    derivative = 0.0
    for k in range(7):
        derivative = (derivative - (13 - 2 * k) * _STIRLING[k]) * inverse_square
    for step in range(0, 20, 2):
        derivative = derivative + 1 / (nu + step) / (nu + (step + 1)) / (nu + (step + 2))
    return derivative


def compute_log_constant(nu: Any, xp: Any = np) -> Any:
    """Return ℓ(ν), which tends to 0 as ν grows."""
    series, excess = split_log_constant(nu)
    return series - 0.5 * xp.log1p(excess)


def compute_log_density(z: Any, nu: Any, xp: Any = np) -> Any:
    """Return the log density of the standard t distribution at `z`."""
    return compute_log_constant(nu, xp) - LOG_SQRT_TWO_PI - 0.5 * (nu + 1) * xp.log1p(z * z / nu)
