"""Quantiles of a t mixture whose locations are close together, from Taylor series of its CDFs.

With many observations the linear predictor varies little between draws, so each quantile is near
the same quantile q of the errors. Component s then adds ∫₀ˣ f_s(q + t) dt to the CDF, a polynomial
in x that all rows share. The quantile is where these terms sum to 0.
"""

import math

import numpy as np

from jeffreys_t.utils.jit import compile_simd
from jeffreys_t.utils.typing import FloatArray

_TERM_COUNT = 8
# The radius is in units of the shortest length on which any log density changes by 1. There the
# relative error of a term is below 1e-6, and the draws are mostly far inside it.
_RADIUS = 0.25
_STEP_TOLERANCE, _MAX_ITERATIONS = 1e-3, 4  # Newton steps are in units of the radius.


@np.errstate(all="ignore")  # An infinite quantile gives a radius of NaN, which no row is within.
def expand_cdfs(
    quantiles: FloatArray,
    inverse_scale: FloatArray,
    power: FloatArray,
    skew: FloatArray,
    mode_density: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return a radius for each of `quantiles`, and coefficients by (quantile, term, draw).

    The density at y is `mode_density`·(1 + u²)^−`power`, with u = y·`inverse_scale`/(1 ± `skew`).
    Term k multiplies (x/radius)^(k + 1).
    """
    slope = inverse_scale / (1 + np.sign(quantiles)[:, None] * skew)
    u = quantiles[:, None] * slope
    curvature = 2 * power / (1 + u * u)
    radii = _RADIUS / (slope * (np.sqrt(curvature) + curvature * np.abs(u))).max(axis=1)
    if skew.any():  # No series passes the mode of a two-piece density.
        radii = np.minimum(radii, np.abs(quantiles))
    step = slope * radii[:, None]
    # The recurrence follows from (1 + u²)·f′ = −2·power·u·f.
    terms = [np.zeros(u.shape), mode_density * np.exp(-power * np.log1p(u * u))]
    for k in range(_TERM_COUNT - 1):
        total = 2 * (k + power) * u * terms[-1] + (k - 1 + 2 * power) * step * terms[-2]
        terms.append(-total * step / (1 + u * u) / (k + 1))
    return radii, np.stack(terms[1:], axis=1) / np.arange(1, _TERM_COUNT + 1)[:, None]


@compile_simd
def solve_shift(
    locations: FloatArray, mean: float, radius: float, coefficients: FloatArray
) -> float:
    """Return the quantile less `mean` and the errors' quantile, or NaN outside `radius`."""
    shift, inverse_radius = 0.0, 1 / radius
    for _ in range(_MAX_ITERATIONS):
        excess = derivative = outside_count = 0.0
        for s in range(len(locations)):
            x = shift - (locations[s] - mean) * inverse_radius
            value, slope = coefficients[_TERM_COUNT - 1, s], 0.0
            for k in range(_TERM_COUNT - 2, -1, -1):
                value, slope = value * x + coefficients[k, s], slope * x + value
            excess += value * x
            derivative += slope * x + value
            outside_count += 0.0 if abs(x) <= 1 else 1.0
        if outside_count:
            break
        shift -= excess / derivative
        if abs(excess / derivative) < _STEP_TOLERANCE:
            return shift * radius
    return math.nan
