"""Linear dependence that the guard does not test: with the constant, or to float32 precision."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from scipy.linalg import lstsq, solve_triangular

from jeffreys_t.design.linear_predictor import CHUNK_ROWS
from jeffreys_t.numerics.indicators import MIN_LARGE_FACTOR_COLUMNS, find_factors
from jeffreys_t.numerics.least_squares import update_r_factor
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray

_RANK_TOLERANCE, _RESIDUAL_TOLERANCE = 1e-14, 1e-13
_MAX_EXACT_INTEGER = 2**24
_ROUNDING_TOLERANCE = 2 * float(np.finfo(np.float32).eps)  # It allows for a few operations.
_EXACT_TOLERANCE = 1e-13  # A smaller relative residual is exact collinearity, left to the guard.
_CANDIDATE_TOLERANCE = 4 * _ROUNDING_TOLERANCE
_MIN_VARIATION_RATIO = 100


def has_constant_in_span(columns: Sequence[np.ndarray], row_count: int) -> bool:
    """Return whether `columns` span the constant vector, to within rounding error."""
    if any(c[0] == c[row_count // 2] == c[-1] != 0 and (c == c[0]).all() for c in columns):
        return True
    target = np.broadcast_to(1.0, row_count)
    if len(columns) >= MIN_LARGE_FACTOR_COLUMNS:
        columns, target = _eliminate_largest_factor(np.array(columns, float).T)
    return not target.any() or (len(columns) > 0 and _is_in_span(target, columns))


def _eliminate_largest_factor(X: FloatArray) -> tuple[list[FloatArray], FloatArray]:
    """Return the other columns of `X` and the constant, each less one row of the same level."""
    if not (factors := find_factors(X)):
        return list(X.T), np.ones(len(X))
    columns, level_indices = factors[0]
    first_rows = np.unique(level_indices, return_index=True)[1][level_indices]
    has_column, others = level_indices < len(columns), np.delete(X.T, columns, axis=0)
    return list(others - others[:, first_rows] * has_column), (~has_column).astype(float)


def _is_in_span(target: FloatArray, columns: Sequence[np.ndarray]) -> bool:
    R, tolerance = np.empty((0, len(columns) + 1)), _RESIDUAL_TOLERANCE * np.sqrt(len(columns))
    for start in range(0, len(target), CHUNK_ROWS):
        chunk = [column[start : start + CHUNK_ROWS] for column in (*columns, target)]
        R = update_r_factor(R, np.column_stack(chunk))
        if start == 0 or start + CHUNK_ROWS >= len(target):  # The first chunk usually decides.
            scaled = R / np.abs(R).max(axis=0).clip(min=np.finfo(float).tiny)
            A, b = scaled[:, :-1], scaled[:, -1]
            if len(b) > len(columns) and abs(b[-1]) > tolerance:
                return False
            coefficients = lstsq(A, b, cond=_RANK_TOLERANCE, lapack_driver="gelsy")[0]
            if np.abs(A @ coefficients - b).max() > tolerance:
                return False
    return True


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
    for start in range(0, len(X), CHUNK_ROWS):
        R = update_r_factor(R, X[start : start + CHUNK_ROWS] / scales)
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
