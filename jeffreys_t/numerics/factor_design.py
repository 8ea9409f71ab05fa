"""A design matrix with its largest factor as level indices, so that the levels cost little.

Least squares eliminates the factor by centering, and the guard by contrasts: differences between
two rows of one level. Either cost is cubic only in the number of other columns.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jeffreys_t.numerics.indicators import Factor, find_factors, find_first_rows
from jeffreys_t.numerics.least_squares import (
    compute_leverages,
    compute_r_factor,
    invert_upper,
    solve_least_squares,
)
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

MIN_FACTOR_COLUMNS = 16  # With fewer, the dense factorization is as fast.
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
    """Xβ = α[`level_indices`] + `other_X`·γ, with an intercept in α for each of `level_columns`.

    A row with the level index `len(level_columns)` has no intercept. That is every row if no
    factor is eliminated.
    """

    level_columns: IndexArray  # The column of X that each entry of α belongs to.
    level_indices: IndexArray
    other_columns: IndexArray  # The column of X that each entry of γ belongs to.
    other_X: FloatArray
    transform: sparse.csr_array | None = None  # β = transform·[α; γ], from `absorb_constant`.

    @classmethod
    def from_factor(cls, X: FloatArray, factor: Factor | None = None) -> Self:
        """Return the design of `X` that eliminates `factor`, if there is one."""
        columns = np.arange(X.shape[1])
        if factor is None:
            return cls(columns[:0], np.broadcast_to(0, len(X)), columns, X)
        other_columns = np.delete(columns, factor.columns)
        return cls(*factor, other_columns, X.take(other_columns, axis=1))

    @classmethod
    def from_matrix(cls, X: FloatArray, factors: list[Factor] | None = None) -> Self:
        """Return the design of `X` that is fastest for least squares, given any known `factors`."""
        if factors is None:
            factors = find_factors(X) if X.shape[1] >= MIN_FACTOR_COLUMNS else []
        is_large = factors and len(factors[0].columns) >= MIN_FACTOR_COLUMNS
        return cls.from_factor(X, factors[0] if is_large else None)

    @property
    def level_count(self) -> int:
        return len(self.level_columns)

    def absorb_constant(self, constant: FloatArray) -> Self:
        """Return a design of the same span in which every row has an intercept; X·`constant` = 1.

        The reference level's indicator, the constant minus the other indicators, replaces a column.
        """
        level_columns, is_kept = self.level_columns, np.ones(len(self.other_columns), bool)
        transform = sparse.eye_array(len(constant), format="csr")
        if (self.level_indices == self.level_count).any():
            replaced, shift = np.flatnonzero(constant)[0], constant.copy()
            shift[level_columns], shift[replaced] = -1, 0
            transform += sparse.csr_array(shift[:, None]) @ transform[[replaced]]
            level_columns = np.append(level_columns, replaced)
            is_kept = self.other_columns != replaced
        other_columns, other_X = self.other_columns[is_kept], self.other_X.compress(is_kept, axis=1)
        transform = transform[:, np.append(level_columns, other_columns)]
        return type(self)(level_columns, self.level_indices, other_columns, other_X, transform)

    def find_anchors(self, indices: IndexArray) -> IndexArray:
        """Return, for each level, the first of the rows `indices` in it, or -1 if there is none."""
        return find_first_rows(self.level_indices, indices, self.level_count + 1)[:-1]

    def pair_with_anchors(self, indices: IndexArray, anchors: IndexArray) -> IndexArray:
        """Return a pair (row, anchor) for each of `indices` whose level has another anchor.

        A row with no intercept is paired with the origin: a row of zeros with the index n.
        """
        row_anchors = np.append(anchors, len(self.other_X))[self.level_indices[indices]]
        is_paired = (row_anchors >= 0) & (row_anchors != indices)
        return np.column_stack([indices[is_paired], row_anchors[is_paired]])

    def mark_free_rows(self, indices: IndexArray, anchors: IndexArray) -> BoolArray:
        """Return a mask of the rows `indices` that have an intercept but no anchor."""
        return np.append(anchors < 0, False)[self.level_indices[indices]]

    def solve_least_squares(
        self, y: FloatArray, sqrt_weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the weighted least-squares coefficients, and F with F·Fᵀ = (XᵀWX)⁻¹.

        F is triangular if the factor's columns are ordered first, so its diagonal gives det F.
        """
        sqrt_totals, means, X = self._center_columns(self.other_X, sqrt_weights)
        _, y_means, y_deviations = self._center_columns(y[:, None], sqrt_weights)
        other_beta, other_F = solve_least_squares(X, y_deviations[:, 0], sqrt_weights)
        columns, others = self.level_columns, self.other_columns
        p = len(columns) + len(others)
        beta, F = np.empty(p), np.zeros((p, p))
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
        R, level_count = compute_r_factor(X, sqrt_weights), self.level_count
        root = np.zeros((level_count + len(R), level_count + X.shape[1]))
        root[np.arange(level_count), self.level_columns] = sqrt_totals
        root[:, self.other_columns] = np.vstack([sqrt_totals[:, None] * means[:-1], R])
        return root

    def _center_columns(self, values: FloatArray, sqrt_weights: FloatArray) -> _Centering:
        """Center `values` in each level. Rows without an indicator have a last mean, of 0."""
        level_count, n = self.level_count, len(values)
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
