"""A prior on ν as piecewise polynomials, so that compiled code can read any prior.

The table holds the log density of u = log(ν − nu_lower) as a function of asinh u, accurate to
rounding error.
"""

import math
from functools import lru_cache

import numpy as np

from jeffreys_t.priors import ContinuousPrior, Prior
from jeffreys_t.specification.prior_normalization import (
    ASINH_LOG_EXCESS_RANGE,
    compute_log_mass,
    is_normalizable,
)
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_SEGMENT_COUNT = 192
_WIDTH = (ASINH_LOG_EXCESS_RANGE[1] - ASINH_LOG_EXCESS_RANGE[0]) / _SEGMENT_COUNT
_NODES = np.polynomial.chebyshev.chebpts1(11)


@lru_cache(maxsize=64)
def tabulate_prior(prior: Prior, nu_lower: float) -> FloatArray:
    """Return a row of coefficients for each segment; no rows for a discrete `prior`."""
    if not isinstance(prior, ContinuousPrior):
        return np.empty((0, len(_NODES)))
    u = np.sinh(
        ASINH_LOG_EXCESS_RANGE[0] + _WIDTH * (np.arange(_SEGMENT_COUNT) + (_NODES[:, None] + 1) / 2)
    )
    values = prior.log_density(nu_lower - prior.lower + np.exp(u)) + u
    if not np.isfinite(values).all():
        raise ValueError(f"The log density of the prior {prior!r} must be finite on its support.")
    if is_normalizable(prior, nu_lower):
        values -= compute_log_mass(prior, nu_lower)
    return np.ascontiguousarray(np.linalg.solve(np.vander(_NODES), values).T)


@compile_kernel
def evaluate_log_prior(table: FloatArray, u: float) -> tuple[float, float]:
    """Return the log density of `u` and its derivative; zeros for an empty `table`."""
    if len(table) == 0:
        return 0.0, 0.0
    coordinate = (math.asinh(u) - ASINH_LOG_EXCESS_RANGE[0]) / _WIDTH
    if not 0 <= coordinate < _SEGMENT_COUNT:
        return -math.inf, 0.0
    segment = int(coordinate)
    x = 2 * (coordinate - segment) - 1
    value = derivative = 0.0
    for k in range(table.shape[1]):
        derivative = derivative * x + value
        value = value * x + table[segment, k]
    return value, derivative * 2 / (_WIDTH * math.sqrt(1 + u * u))
