"""Products and weighted least squares whose cost does not grow with the levels of a factor."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jeffreys_t.numerics.indicators import find_factors
from jeffreys_t.numerics.least_squares import (
    compute_leverages,
    compute_r_factor,
    invert_upper,
    solve_least_squares,
)
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MIN_FACTOR_COLUMNS = 16  # With fewer, the dense factorization is as fast.
_MIN_SPARSE_COLUMNS, _MAX_SPARSE_DENSITY = 32, 0.15


def multiply_rows(rows: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return `rows @ matrix`, by a sparse product if both are wide and `rows` is mostly 0."""
    if min(matrix.shape) < _MIN_SPARSE_COLUMNS:
        return rows @ matrix
    is_nonzero = rows != 0
    if np.count_nonzero(is_nonzero) > _MAX_SPARSE_DENSITY * rows.size:
        return rows @ matrix
    row_indices, column_indices = np.divmod(np.flatnonzero(is_nonzero), rows.shape[1])
    row_starts = np.searchsorted(row_indices, np.arange(len(rows) + 1))
    values = rows[row_indices, column_indices]
    return sparse.csr_array((values, column_indices, row_starts), rows.shape) @ matrix


class _Centering(NamedTuple):
    """The weighted means of some columns in each level, and the deviations from them."""

    sqrt_totals: FloatArray  # Of the weights in each level.
    means: FloatArray
    deviations: FloatArray


@dataclass(frozen=True, eq=False)
class FactorDesign:
    """A design matrix, split into the indicators of its largest factor and the other columns.

    Centering the others within each level eliminates the indicators (Frisch–Waugh–Lovell).
    """

    factor_columns: IndexArray  # Empty unless the matrix has a large factor.
    level_indices: IndexArray  # `len(factor_columns)` in rows without an indicator.
    other_X: FloatArray

    @classmethod
    def from_matrix(cls, X: FloatArray) -> Self:
        factors = find_factors(X) if X.shape[1] > _MIN_FACTOR_COLUMNS else []
        if not factors or len(factors[0].columns) < _MIN_FACTOR_COLUMNS:
            return cls(np.empty(0, dtype=int), np.zeros(len(X), dtype=int), X)
        columns = factors[0].columns[: X.shape[1] - 1]  # `other_X` needs at least one column.
        level_indices = np.minimum(factors[0].level_indices, len(columns))
        return cls(columns, level_indices, np.delete(X, columns, axis=1))

    def solve_least_squares(
        self, y: FloatArray, sqrt_weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the weighted least-squares coefficients, and F with F·Fᵀ = (XᵀWX)⁻¹.

        F is triangular if the factor's columns are ordered first, so its diagonal gives det F.
        """
        sqrt_totals, means, X = self._center_columns(self.other_X, sqrt_weights)
        _, y_means, y_deviations = self._center_columns(y[:, None], sqrt_weights)
        other_beta, other_F = solve_least_squares(X, y_deviations[:, 0], sqrt_weights)
        columns, p = self.factor_columns, len(self.factor_columns) + len(other_beta)
        others, beta, F = np.delete(np.arange(p), columns), np.empty(p), np.zeros((p, p))
        beta[others], beta[columns] = other_beta, y_means[:-1, 0] - means[:-1] @ other_beta
        F[columns, columns], F[np.ix_(others, others)] = 1 / sqrt_totals, other_F
        F[np.ix_(columns, others)] = -means[:-1] @ other_F
        return beta, F

    def compute_fitted(self, y: FloatArray, sqrt_weights: FloatArray) -> FloatArray:
        """Return the fitted values of the weighted least-squares regression of `y`."""
        X = self._center_columns(self.other_X, sqrt_weights).deviations
        _, y_means, y_deviations = self._center_columns(y[:, None], sqrt_weights)
        coefficients = solve_least_squares(X, y_deviations[:, 0], sqrt_weights)[0]
        return y_means[self.level_indices, 0] + X @ coefficients

    def compute_leverages(
        self, sqrt_weights: FloatArray, fitted_sqrt_weights: FloatArray
    ) -> FloatArray:
        """Return w·xᵀ(XᵀVX)⁻¹x at each row x, for w from `sqrt_weights` and V from the other."""
        sqrt_totals, _, X = self._center_columns(self.other_X, fitted_sqrt_weights)
        inverse_r = invert_upper(compute_r_factor(X, fitted_sqrt_weights))
        between = np.square(sqrt_weights / np.append(sqrt_totals, np.inf)[self.level_indices])
        return between + compute_leverages(X, sqrt_weights, inverse_r)

    def compute_gram_root(self, sqrt_weights: FloatArray) -> FloatArray:
        """Return F with FᵀF = XᵀWX, and at most as many rows as columns."""
        sqrt_totals, means, X = self._center_columns(self.other_X, sqrt_weights)
        R, level_count = compute_r_factor(X, sqrt_weights), len(sqrt_totals)
        root = np.zeros((level_count + len(R), level_count + X.shape[1]))
        root[np.arange(level_count), self.factor_columns] = sqrt_totals
        other_columns = np.delete(np.arange(root.shape[1]), self.factor_columns)
        root[:, other_columns] = np.vstack([sqrt_totals[:, None] * means[:-1], R])
        return root

    def _center_columns(self, values: FloatArray, sqrt_weights: FloatArray) -> _Centering:
        """Center `values` in each level. Rows without an indicator have a last mean, of 0."""
        level_count, n = len(self.factor_columns), len(values)
        if not level_count:
            return _Centering(np.empty(0), np.zeros((1, values.shape[1])), values)
        # Relative to the largest in each level, so that the squares do not all underflow.
        scales = np.zeros(level_count + 1)
        np.maximum.at(scales, self.level_indices, sqrt_weights)
        weights = np.square(sqrt_weights / scales[self.level_indices])
        summation = sparse.csc_array(
            (weights, self.level_indices, np.arange(n + 1)), (level_count + 1, n)
        )
        totals, means = (summation @ np.ones(n))[:-1], summation @ values
        means[:-1] /= totals[:, None]
        means[-1] = 0
        return _Centering(scales[:-1] * np.sqrt(totals), means, values - means[self.level_indices])
