"""The linear program that tests whether an intersection of half-spaces has an interior point."""

from typing import NamedTuple

import numpy as np

from jeffreys_t.guard.rank import subsample_indices
from jeffreys_t.utils.typing import FloatArray, IndexArray

_DECISIVE_MARGIN = 1e-5  # Well above the solver's feasibility tolerance.
_VIOLATION_TOLERANCE = 1e-9
_MIN_DUAL_WEIGHT = 1e-10
_MAX_SCALED_LIMIT = 1e3


class MaxMarginSolution(NamedTuple):
    """The primal and dual solutions of `maximize_margin`."""

    binding_indices: IndexArray
    dual_weights: FloatArray  # One for each binding constraint.
    point: FloatArray


def maximize_margin(G: FloatArray, limits: FloatArray) -> MaxMarginSolution:
    """Find the z that maximizes the smallest margin of the constraints G·z ≤ `limits`.

    z cancels in the dual-weighted sum of the binding constraints. The same sum of their `limits`
    is therefore the margin to rounding error, which is finer than the solver's tolerance. No
    constraint is reported as binding if the margin is clearly positive.
    """
    from scipy.optimize import linprog

    n, dimension = G.shape
    # Row scaling preserves the sign of the margin and keeps extreme rows within the solver's range.
    row_scales = np.maximum(np.abs(G).max(axis=1, initial=1), np.abs(limits) / _MAX_SCALED_LIMIT)
    Q, R = np.linalg.qr(G / row_scales[:, None])
    Q, R, scaled_limits = Q * np.sqrt(n), R / np.sqrt(n), limits / row_scales
    center = Q.T @ scaled_limits / n
    scaled_limits -= Q @ center
    limit_scale = np.median(np.abs(scaled_limits)) + 1e-6 * np.abs(scaled_limits).max() or 1
    scaled_limits /= limit_scale
    batch_size, column_count = 20 * dimension + 100, Q.shape[1]
    active = np.union1d(
        np.argsort(scaled_limits)[:batch_size], subsample_indices(np.arange(n), batch_size)
    )
    while True:  # Constraint generation: solve for a subset, then add the violated constraints.
        result = linprog(
            np.append(np.zeros(column_count), -1),
            np.column_stack([Q[active], np.ones(len(active))]),
            scaled_limits[active],
            bounds=[(None, None)] * column_count + [(None, 1)],
            method="highs-ds",
        )
        margin, margins = result.x[-1], scaled_limits - Q @ result.x[:-1]
        violated = np.setdiff1d(np.flatnonzero(margins < margin - _VIOLATION_TOLERANCE), active)
        if margins.min() > _DECISIVE_MARGIN or margin < -_DECISIVE_MARGIN or not len(violated):
            break
        active = np.append(active, violated[np.argsort(margins[violated])[:batch_size]])
    weights = -result.ineqlin.marginals * (margins.min() <= _DECISIVE_MARGIN)
    binding, weights = active[weights > _MIN_DUAL_WEIGHT], weights[weights > _MIN_DUAL_WEIGHT]
    weights -= Q[binding] @ np.linalg.lstsq(Q[binding], weights, rcond=1e-9)[0]
    point = np.linalg.lstsq(R, center + limit_scale * result.x[:-1])[0]
    return MaxMarginSolution(binding, weights / row_scales[binding], point)
