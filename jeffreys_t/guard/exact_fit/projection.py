"""The rank of a sparse design [X Z], and the least-squares residuals of its response."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, norm
from scipy.linalg.lapack import dpstrf
from scipy.sparse.linalg import lsqr

from jeffreys_t.guard.exact_fit.sparse_design import EffectBlock, SparseDesign
from jeffreys_t.numerics.least_squares import (
    multiply_in_blocks,
    orthonormalize_columns,
    update_r_factor,
)
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

# A column is dependent if elimination leaves less than this fraction of its norm.
_COVARIATE_TOLERANCE, _X_TOLERANCE = 1e-12, 2e-13
_GRAM_TOLERANCE = 1e-10  # The same for the squared norm.
_MAX_X_TOLERANCE = 1e-7
_ERROR_NORM_FACTOR = 10
_MAX_GRAM_SIZE = 1500
_MAX_PROBE_ERROR = 1e-6  # In a row that the fitted rows determine; the coefficients are of order 1.
_LSQR_TOLERANCE, _MAX_LSQR_ITERATIONS, _LSQR_CONVERGED_CODES = 1e-15, 1000, (0, 1, 2, 4, 5)


class Projection:
    """Eliminates the largest factor level by level, then the other factors, and then X.

    Only the Gram matrix of the other factors is dense, and nested intercepts drop out of it. If it
    is too large, `has_exact_rank` is False, the ranks are upper bounds, and LSQR is the solver.
    """

    def __init__(self, design: SparseDesign) -> None:
        self.design, self.has_exact_rank = design, True
        empty_factor = EffectBlock(np.zeros(design.n, np.intp), 1, np.zeros((design.n, 1)))
        factors = [_orthonormalize_levels(factor) for factor in design.factors] or [empty_factor]
        self._primary = factors[0].build_matrix()
        self._primary_transpose = self._primary.T
        self.border_rank = 0  # What the other factors add to the rank of the largest.
        if len(factors) > 1:
            self._factorize_border(factors[1:])
        self.effect_rank = round((factors[0].covariates ** 2).sum()) + self.border_rank

    @cached_property
    def rank(self) -> int:
        """The rank of [X Z]."""
        X = self._reduced_table[0] if self.has_exact_rank else self.design.table.X
        return min(self.effect_rank + X.shape[1], self.design.n)

    @property
    def excess(self) -> int:
        """The number of rows beyond the rank."""
        return self.design.n - self.rank

    @property
    def residuals(self) -> FloatArray:
        return self._solution[0]

    @property
    def exact_mask(self) -> BoolArray:
        """The rows whose residual is zero to rounding error."""
        return np.abs(self.residuals) <= self.design.tolerances

    @property
    def min_residual_norm(self) -> float:
        """A lower bound on the norm of the residuals of every fit, allowing for rounding error."""
        residuals, has_converged = self._solution
        error = _ERROR_NORM_FACTOR * norm(self.design.tolerances, check_finite=False)
        return float(max(norm(residuals, check_finite=False) - error, 0)) if has_converged else 0.0

    @cached_property
    def _solution(self) -> tuple[FloatArray, bool]:
        """The least-squares residuals, and whether the solver converged."""
        design = self.design
        if self.has_exact_rank:
            basis, y = self._reduced_table
            return (y - basis @ (basis.T @ y)) * (self.rank < design.n), True
        return _fit_by_lsqr(self._matrix, design.table.y, slice(None))

    def extrapolate_fit(self, indices: IndexArray) -> FloatArray:
        """Fit the rows `indices`, and return all residuals: infinite where it is undetermined."""
        A = self._matrix
        probe = A @ np.random.default_rng(0).standard_normal(A.shape[1])
        is_determined = np.abs(_fit_by_lsqr(A, probe, indices)[0]) < _MAX_PROBE_ERROR
        is_determined[indices] = True
        return np.where(is_determined, _fit_by_lsqr(A, self.design.table.y, indices)[0], np.inf)

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        """Columns of norm 1 or 0 that span [X Z]."""
        X = (
            self._reduced_table[0]
            if self.has_exact_rank
            else orthonormalize_columns(self.design.table.X)
        )
        border = [self._border] if self.border_rank else []
        return sparse.hstack([sparse.csr_array(X), self._primary, *border], format="csr")

    @cached_property
    def _reduced_table(self) -> tuple[FloatArray, FloatArray]:
        """An orthonormal basis of the residuals of X on Z, and the residuals of y on Z."""
        table = self.design.table
        values = self._remove_effects(self._remove_effects(table.values))
        norms = np.linalg.norm(table.X, axis=0).clip(min=1)
        errors = np.linalg.norm(table.error_bounds[:, :-1], axis=0) / norms
        tolerance = min(_X_TOLERANCE + errors.max(initial=0), _MAX_X_TOLERANCE)
        X = values[:, :-1] / norms
        R = update_r_factor(np.empty((0, len(norms))), X)
        _, singular_values, directions = np.linalg.svd(R, full_matrices=False)
        X = multiply_in_blocks(X, directions[singular_values > tolerance].T)
        return orthonormalize_columns(X), values[:, -1]

    def _factorize_border(self, factors: list[EffectBlock]) -> None:
        border = sparse.hstack([factor.build_matrix() for factor in factors], format="csc")
        overlap = (self._primary_transpose @ border).tocsc()
        squared_norms = border.power(2).sum(axis=0) - overlap.power(2).sum(axis=0)
        indices = np.flatnonzero(squared_norms > _GRAM_TOLERANCE)
        border, overlap = border[:, indices], overlap[:, indices]
        if len(indices) > _MAX_GRAM_SIZE:
            self.has_exact_rank, self.border_rank, self._border = False, len(indices), border
        elif len(indices):
            gram = (border.T @ border - overlap.T @ overlap).toarray()
            root, pivots, rank, _ = dpstrf(gram, _GRAM_TOLERANCE)
            self.border_rank, self._border = int(rank), border[:, pivots[:rank] - 1]
            self._border_root = np.asfortranarray(root[:rank, :rank])

    def _remove_effects(self, values: FloatArray) -> FloatArray:
        """Return the residuals of the columns of `values` on Z. A second call refines them."""
        values = self._remove_primary(values)
        if not self.border_rank:
            return values
        effects = cho_solve((self._border_root, False), self._border.T @ values, check_finite=False)
        return values - self._remove_primary(self._border @ effects)

    def _remove_primary(self, values: FloatArray) -> FloatArray:
        return values - self._primary @ (self._primary_transpose @ values)


def _fit_by_lsqr(
    A: sparse.csr_array, y: FloatArray, rows: IndexArray | slice
) -> tuple[FloatArray, bool]:
    """Fit `rows` by least squares; return the residuals of all rows, and whether LSQR converged."""
    result = lsqr(A[rows], y[rows], atol=_LSQR_TOLERANCE, btol=0, iter_lim=_MAX_LSQR_ITERATIONS)
    return y - A @ result[0], result[1] in _LSQR_CONVERGED_CODES


def _orthonormalize_levels(factor: EffectBlock) -> EffectBlock:
    """Run Gram–Schmidt on the covariates within each level, and set dependent ones to zero."""
    basis: list[FloatArray] = []
    for column in factor.covariates.T:
        min_norms = _COVARIATE_TOLERANCE * np.sqrt(factor.sum_by_level(column**2))
        residuals = column
        for vector in 2 * basis:  # One pass loses orthogonality.
            residuals = residuals - vector * factor.sum_by_level(vector * residuals)
        norms = np.sqrt(factor.sum_by_level(residuals**2))
        basis.append(residuals / np.where(norms > min_norms, norms, np.inf))
    return factor._replace(covariates=np.stack(basis, axis=1))
