"""Rows of [X y] with their rounding errors, and the coefficients that fit them exactly."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import qr, solve_triangular

from jeffreys_t.guard.precision import ULPS
from jeffreys_t.guard.rank import INDEPENDENCE_TOLERANCE
from jeffreys_t.numerics.least_squares import invert_upper, multiply_in_blocks, update_r_factor
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

# In spreads: a value that the user centered has the rounding error of a larger one.
CENTERING_ALLOWANCE = 16
_MAX_LOOSE_ERROR = 1e-9  # In spreads of the response.
_MIN_RESIDUAL_RATIO = 1e4  # To the bound on the rounding error.


@dataclass(frozen=True)
class Table:
    """Rows of [X y], and a bound on the rounding error of each entry."""

    values: FloatArray
    error_bounds: FloatArray

    @property
    def X(self) -> FloatArray:
        return self.values[:, :-1]

    @property
    def y(self) -> FloatArray:
        return self.values[:, -1]

    def __getitem__(self, indices: IndexArray | slice) -> Self:
        return type(self)(self.values[indices], self.error_bounds[indices])

    def delete_columns(self, columns: list[int]) -> Self:
        """Return the table without `columns` of X."""
        return type(self)(*(np.delete(A, columns, 1) for A in (self.values, self.error_bounds)))

    def add_constant(self) -> Self:
        """Return the table with an exact column of ones before X."""
        values = np.insert(self.values, 0, 1.0, axis=1)
        return type(self)(values, np.insert(self.error_bounds, 0, 0.0, axis=1))

    def drop_shift_errors(self) -> Self:
        """Return the table without the error bounds that a large shift of the data caused."""
        error_bounds = ULPS * (np.abs(self.values) + CENTERING_ALLOWANCE)
        return type(self)(self.values, np.minimum(self.error_bounds, error_bounds))

    def equilibrate_rows(self) -> Self:
        """Return the table with each row scaled so that its entries of X are at most 1."""
        row_scales = np.abs(self.X).max(axis=1, initial=1, keepdims=True)
        return type(self)(self.values / row_scales, self.error_bounds / row_scales)


class AffineSubspace:
    """The solutions β for a basis of a table's rows: `beta` plus the span of `null_space`."""

    def __init__(self, table: Table) -> None:
        table = table.equilibrate_rows()
        has_enough_rows = len(table.X) >= table.X.shape[1]
        Q, R, order = qr(
            table.X.T,
            mode="economic" if has_enough_rows else "full",
            pivoting=True,
            check_finite=False,
        )
        self.rank_tolerance = 8 * table.error_bounds[:, :-1].sum(axis=1).max(initial=0)
        self.rank = rank = int((np.abs(R.diagonal()) > self.rank_tolerance).sum())
        self.basis, self.null_space = order[:rank].astype(np.intp), Q[:, rank:]
        self.inverse = multiply_in_blocks(Q[:, :rank], invert_upper(R[:rank, :rank]).T)
        basis = table[self.basis]
        self.beta = self.inverse @ basis.y
        self.beta += self.inverse @ (basis.y - basis.X @ self.beta)
        self.basis_errors = self._bound_row_errors(basis) + 2 * np.abs(
            basis.y - basis.X @ self.beta
        )
        self.error = np.abs(self.inverse) @ self.basis_errors

    def compute_residuals(self, table: Table) -> tuple[FloatArray, FloatArray]:
        """Return the residuals of `table` at `beta`, and bounds on their rounding errors."""
        residuals, row_errors = table.y - table.X @ self.beta, self._bound_row_errors(table)
        fit_errors = np.abs(table.X) @ self.error
        # That O(p) bound ignores cancellation, so it is too high by the condition number of X.
        is_loose = fit_errors > _MAX_LOOSE_ERROR
        fit_errors[is_loose] = (
            np.abs(multiply_in_blocks(table.X[is_loose], self.inverse)) @ self.basis_errors
        )
        return residuals, row_errors + fit_errors

    def mark_exact_rows(self, table: Table) -> BoolArray:
        """Return a mask of the rows of `table` that `beta` fits to rounding error."""
        residuals, tolerance = self.compute_residuals(table)
        return np.abs(residuals) <= tolerance

    def mark_determined_rows(self, table: Table) -> BoolArray:
        """Return a mask of the rows of `table` that have one fitted value in the whole subspace."""
        projections = np.abs(table.X @ self.null_space).sum(axis=1)
        return projections <= INDEPENDENCE_TOLERANCE * np.abs(table.X).sum(axis=1).clip(min=1)

    def _bound_row_errors(self, table: Table) -> FloatArray:
        return table.error_bounds @ np.abs(np.append(self.beta, 1))


def has_large_residual(table: Table) -> bool:
    """Test whether least squares refutes an exact fit of `table`, without a pivoted QR."""
    table, p = table.equilibrate_rows(), table.X.shape[1]
    R = update_r_factor(np.empty((0, p + 1)), table.values)
    if len(R) <= p or not R.diagonal().all():
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        beta = solve_triangular(R[:p, :p], R[:p, p], check_finite=False)
        error_bound = (table.error_bounds @ np.abs(np.append(beta, 1))).sum()
        return bool(abs(R[p, p]) > _MIN_RESIDUAL_RATIO * error_bound)
