"""Columns stored as float32 or float16: their decimal values, and dependence hidden by rounding."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from jeffreys_t.numerics.floats import widen_floats
from jeffreys_t.numerics.least_squares import update_r_factor
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray

_NARROW_TYPES = (np.float16, np.float32)
_MAX_EXACT_INTEGER = 2**24
_ROUNDING_TOLERANCE = 2 * float(np.finfo(np.float32).eps)  # Relative; covers a few operations.
_EXACT_TOLERANCE = 1e-13  # A smaller relative residual is exact collinearity, left to the guard.
_CANDIDATE_TOLERANCE = 4 * _ROUNDING_TOLERANCE
_MIN_VARIATION_RATIO = 100
_QR_CHUNK_ROWS = 16_384


def convert_float32_column(column: pd.Series) -> pd.Series:
    """Replace float32 and float16 values, also among objects or categories, by their decimals."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.cat.categories
        if categories.dtype.kind == "f":
            return column.cat.rename_categories(widen_floats(categories.to_numpy()))
    elif column.dtype.type in _NARROW_TYPES:
        return pd.Series(widen_floats(column.to_numpy()), copy=False)
    elif column.dtype == object and not set(map(type, column)).isdisjoint(_NARROW_TYPES):
        return pd.Series([convert_float32_constant(value) for value in column], dtype=object)
    return column


def convert_float32_constant(value: Any) -> Any:
    """Widen a formula's constant as the columns are, so that `x >= cutoff` holds at equality."""
    if isinstance(value, _NARROW_TYPES):
        return float(str(value))
    if isinstance(value, np.ndarray) and value.dtype.type in _NARROW_TYPES:
        return widen_floats(value)
    if type(value) in (list, tuple):
        return type(value)(map(convert_float32_constant, value))
    return value


def check_float32_collinearity(
    X: FloatArray, terms: Sequence[str], float32_names: Collection[str]
) -> None:
    """Raise if columns of X are collinear but for the rounding of those in `float32_names`."""
    if indices := find_float32_dependence(X, [name in float32_names for name in terms]):
        *others, last = (terms[j] for j in indices)
        raise ValueError(
            f"{last} is collinear with {format_list(others)}, to within the rounding error of "
            f"float32, so their coefficients are not identified. Remove {last} from the model."
        )


def find_float32_dependence(X: FloatArray, float32_mask: Iterable[bool]) -> list[int]:
    """Return the indices of the first columns that are dependent but for float32 rounding, if any.

    A sum computed in float32 differs from the sum of the decimals in the seventh digit, so the
    guard would find full rank, and the coefficients would be estimated from rounding error.
    """
    pairs = zip(float32_mask, X.T, strict=True)
    is_rounded = np.array([is_float32 and not _is_integral(x) for is_float32, x in pairs])
    if not is_rounded.any() or len(X) <= X.shape[1]:
        return []
    scales = np.maximum(X.max(axis=0), -X.min(axis=0)).clip(min=np.finfo(float).tiny)
    R = np.empty((0, X.shape[1]))
    for start in range(0, len(X), _QR_CHUNK_ROWS):
        R = update_r_factor(R, X[start : start + _QR_CHUNK_ROWS] / scales)
    norms, residual_norms = np.linalg.norm(R, axis=0), np.abs(R.diagonal())
    if (residual_norms <= _EXACT_TOLERANCE * norms).any():
        return []
    # Column j holds the combination that leaves the residual of column j on those before it.
    combinations = solve_triangular(R, np.diag(R.diagonal()))
    rounding_norms = _CANDIDATE_TOLERANCE * (norms * is_rounded) @ np.abs(combinations)
    for j in np.flatnonzero(residual_norms <= rounding_norms).tolist():
        coefficients = combinations[:, j] / scales
        contributions = X[:, is_rounded] * coefficients[is_rounded]
        row_bounds = _ROUNDING_TOLERANCE * np.abs(contributions).sum(axis=1)
        typical_bound = np.median(row_bounds[row_bounds > 0])
        # A column that varies only in its last digits is not a combination of other columns.
        varies = np.ptp(contributions, axis=0).max() > _MIN_VARIATION_RATIO * typical_bound
        if varies and (np.abs(X @ coefficients) <= row_bounds + typical_bound).all():
            is_involved = np.abs(combinations[:j, j]) > _MIN_VARIATION_RATIO * typical_bound
            return [*np.flatnonzero(is_involved).tolist(), j]
    return []


def _is_integral(values: np.ndarray) -> bool:
    """Return whether `values` are integers that float32 represents exactly."""
    return bool((values == np.rint(values)).all() and np.abs(values).max() <= _MAX_EXACT_INTEGER)
