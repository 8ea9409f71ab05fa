"""A multivariate t distribution fitted to draws, for use as a proposal."""

import numpy as np
from scipy.linalg import solve_triangular

from jeffreys_t.utils.typing import FloatArray

_EM_ITERATIONS = 8


def fit_multivariate_t(points: FloatArray, df: float) -> tuple[FloatArray, FloatArray]:
    """Return the location, and a lower triangular factor of the scale matrix, for known `df`."""
    weights = np.ones(len(points))
    for _ in range(_EM_ITERATIONS):
        location = np.average(points, axis=0, weights=weights)
        weighted = (points - location) * np.sqrt(weights / weights.sum())[:, None]
        # Points that agree to the last digit in some direction would make the factor singular.
        resolution = np.diag(np.maximum(np.spacing(np.abs(location)), 1e-300))
        factor = np.linalg.qr(np.vstack([weighted, resolution]), mode="r").T
        standardized = solve_triangular(factor, (points - location).T, lower=True)
        weights = 1 / (df + np.square(standardized).sum(axis=0))
    return location, factor
