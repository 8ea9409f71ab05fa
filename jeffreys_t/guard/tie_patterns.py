"""Detect the cause of tied observations: a limit, rounding, or a derived response."""

import math

import numpy as np

from jeffreys_t.guard.exact_fit.standardization import find_decimal_step
from jeffreys_t.guard.rank import subsample_indices
from jeffreys_t.specification.observations import LEFT, RIGHT, Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MIN_FRACTION_AT_LIMIT = 0.2
_MIN_FRACTION_AT_SECOND_LIMIT = 0.05
# A point mass: its ties for each other row, and its count over that of any other response.
_MIN_POINT_MASS_EXCESS, _MIN_POINT_MASS_RATIO = 0.5, 3
_MAX_GRID_SAMPLE_SIZE = 2000
# Relative to the median difference: smaller ones are rounding error, and larger ones outliers.
_MIN_RELATIVE_DIFFERENCE, _MAX_RELATIVE_DIFFERENCE = 1e-12, 1e9
_MAX_EXACT_INTEGER = 1e15
_GRID_TOLERANCE = 1e-6


def _find_majority_response(observations: Observations, tied_indices: IndexArray) -> float | None:
    """Return the response that more than half of `tied_indices` have, if there is one."""
    y = observations.y[tied_indices]
    median = float(np.sort(y)[len(y) // 2])
    return median if 2 * np.count_nonzero(y == median) > len(y) else None


def find_limits(observations: Observations, tied_indices: IndexArray) -> dict[int, float]:
    """Map LEFT and RIGHT to the minimum and maximum response, if ties accumulate there."""
    values, counts = np.unique(observations.y[observations.is_point], return_counts=True)
    if len(values) < 2:
        return {}
    tied_value = _find_majority_response(observations, tied_indices)
    limits, has_primary_limit = {}, False
    for side, index, neighbor_index in ((LEFT, 0, 1), (RIGHT, -1, -2)):
        fraction, ratio = counts[index] / observations.n, counts[index] / counts[neighbor_index]
        is_primary = values[index] == tied_value or (
            fraction >= _MIN_FRACTION_AT_LIMIT and ratio > 1
        )
        has_primary_limit |= is_primary
        if is_primary or (fraction >= _MIN_FRACTION_AT_SECOND_LIMIT and ratio >= 2):
            limits[side] = float(values[index])
    return limits if has_primary_limit else {}


def has_point_mass(observations: Observations, tied_indices: IndexArray) -> bool:
    """Return whether `tied_indices` are mostly one response, which a third of the rows have.

    The most frequent of a few categories, as on a rating scale, does not count.
    """
    values, counts = np.unique(observations.y[observations.is_point], return_counts=True)
    if len(values) < 3 or not len(tied_indices):
        return False
    is_tied = values == _find_majority_response(observations, tied_indices)
    count, other_counts = counts[is_tied].sum(), counts * ~is_tied
    if is_tied[0] or is_tied[-1]:  # The other limit may have a point mass too.
        other_counts = other_counts[1:-1]
    return bool(
        count - 1 >= _MIN_POINT_MASS_EXCESS * (observations.n - count)
        and count >= _MIN_POINT_MASS_RATIO * other_counts.max()
    )


def is_derived_response(observations: Observations, tied_indices: IndexArray) -> bool:
    """Return whether most observations are fitted exactly, at more than p distinct responses."""
    value_count = len(np.unique(observations.y[tied_indices]))
    excess_count = len(tied_indices) - observations.p
    return value_count > observations.p and 2 * excess_count > observations.n - observations.p


def is_explained_by_rounding(
    observations: Observations, tied_indices: IndexArray, step: float
) -> bool:
    """Return whether the residuals of one `step` are as frequent as rounding implies.

    Rounded Cauchy errors with this fraction of ties are the reference. With far fewer such
    residuals the ties are a point mass, and `resolution` would determine σ and ν.
    """
    X, response = observations.X, observations.adjusted_response
    if absorption := observations.absorption:
        anchors = absorption.find_anchors(np.append(tied_indices, np.arange(observations.n)))
        anchors = anchors[absorption.level_indices]
        X, response = (values - values[anchors] for values in (absorption.other_X, response))
    column_scales = np.abs(X).max(axis=0).clip(min=np.finfo(float).tiny)
    scaled_beta = np.linalg.lstsq(X[tied_indices] / column_scales, response[tied_indices])[0]
    residuals = (response - X @ (scaled_beta / column_scales))[observations.is_point]
    adjacent_count = np.count_nonzero(np.abs(residuals) <= 1.501 * step) - len(tied_indices)
    residual_df = max(len(residuals) - observations.p, 1)
    tied_fraction = max(len(tied_indices) - observations.p, 0) / residual_df
    cauchy_fraction = 2 / math.pi * math.atan(3 * math.tan(math.pi / 2 * tied_fraction))
    return bool(adjacent_count >= 0.5 * (cauchy_fraction - tied_fraction) * residual_df)


def infer_resolution(y: FloatArray) -> float:
    """Return the step of the grid that contains the responses `y`, or 0 if there is none."""
    values = np.unique(y)
    values = values[subsample_indices(np.arange(len(values)), _MAX_GRID_SAMPLE_SIZE)]
    step = find_decimal_step(values, np.abs(values))
    differences = np.diff(np.sort(values))
    if not len(differences):
        return 0.0
    median = np.sort(differences)[(len(differences) - 1) // 2]
    differences = differences[
        (differences > _MIN_RELATIVE_DIFFERENCE * median)
        & (differences < _MAX_RELATIVE_DIFFERENCE * median)
    ]
    if step and differences.max() < _MAX_EXACT_INTEGER * step:
        return step * float(np.gcd.reduce(np.rint(differences / step).astype(np.int64)))
    multiples = differences / differences.min()  # A non-decimal grid, as after a unit conversion.
    is_grid = np.abs(multiples - np.rint(multiples)).max() < _GRID_TOLERANCE
    return float(differences.min()) if is_grid else 0.0
