"""Candidate hyperplanes that may fit many rows of a table exactly, and their verification."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgetrf, dgetri
from scipy.special import gammainc

from jeffreys_t.guard.exact_fit.kernels import MIN_PIVOT, count_exact_fits, maximize_exact_fits
from jeffreys_t.guard.exact_fit.subspace import AffineSubspace, Table
from jeffreys_t.numerics.least_squares import (
    compute_gram_matrix,
    multiply_in_blocks,
    orthonormalize_columns,
)
from jeffreys_t.utils.typing import FloatArray, IndexArray

EXTREME_RESPONSE = 1e6  # In spreads. A larger response would absorb the digits of other rows.
_MAX_FALSE_POSITIVE_RATE = 1e-10  # Per hyperplane; a search visits about a million.
_MAX_UPDATES_PER_CALL = 2**28  # Of tableau entries. A compiled call delays Ctrl-C.
_MIN_BLOCKED_COLUMNS = 64
_ROBUST_NUS, _IRLS_ITERATIONS = (1.0, 0.2), 8
_OUTLIER_RATIO = 4  # To the median absolute residual.
_MIN_RESIDUAL_SCALE, _MIN_TOLERANCE, _MAX_NULL_PROJECTION = 1e-4, 1e-9, 1e-6


class RobustFits(NamedTuple):
    """Student-t fits with ν = 1 and then ν = 0.2, which converges toward ties."""

    basis: FloatArray  # Orthogonal columns that span X.
    residuals: list[FloatArray]


class Candidates(NamedTuple):
    """Hyperplanes, each defined by a basis of rows of a table."""

    counts: IndexArray  # Of the rows that each appears to fit exactly.
    bases: IndexArray  # Shape (hyperplanes, p), padded with -1.


def estimate_enumeration_cost(n: int, p: int) -> int:
    """Estimate the operation count of `enumerate_hyperplanes` for `n` rows and `p` columns."""
    return math.comb(n, p + 1) + 20 * math.comb(n + 1, p) + 2 * p**3 + 5_000


def enumerate_hyperplanes(table: Table) -> Candidates:
    """Return the best hyperplanes of `table`. The largest count bounds every exact fit."""
    n, p = table.X.shape
    values, error_bounds = np.empty((2, p + 1, p + 1, n))
    values[0], error_bounds[0] = table.values.T[::-1], table.error_bounds.T[::-1]
    counts, bases = np.full(n, min(n, p), np.intp), np.full((n, p), -1, np.intp)
    count_exact_fits(values, error_bounds, counts, bases, *np.zeros((2, p + 1), np.intp))
    return Candidates(counts, bases)


def search_hyperplanes(
    table: Table, robust_fits: RobustFits, seeds: list[IndexArray], budget: int
) -> Candidates:
    """Search locally from `seeds`, `robust_fits` and random bases, within `budget` operations."""
    n, p = table.X.shape
    rng = np.random.default_rng(0)
    Q, fits = robust_fits
    scale = max(np.sort(np.abs(fits[0]))[3 * n // 4], _MIN_RESIDUAL_SCALE)
    columns = np.ascontiguousarray(np.column_stack([Q, fits[0] / scale]).T)
    tolerance = _MIN_TOLERANCE + 2 * float(np.sort(table.error_bounds.sum(axis=1))[n // 2]) / scale
    residual_orders = [np.abs(residuals).argsort() for residuals in fits]
    guided_starts = [np.append(seed, residual_orders[-1])[:n] for seed in seeds]
    guided_starts += reversed(residual_orders)
    start_count = budget // (n * p * (20 + p // 2))
    random_starts = rng.integers(n, size=(max(0, start_count - len(guided_starts)), 2 * p))
    # Half of the random starts use the smaller residuals.
    random_starts[::2] = residual_orders[0][random_starts[::2] // 2]
    if len(outliers := find_outliers(fits[0])) > p:
        random_starts = np.vstack(
            [random_starts, rng.choice(outliers, (start_count // 3 + 1, 2 * p))]
        )
    guided = np.array(guided_starts[: max(2, start_count)])
    batches = [guided, random_starts]
    if p >= _MIN_BLOCKED_COLUMNS:
        batches = [start[None] for starts in batches for start in starts]
    results = [_search_from_starts(columns, starts, tolerance) for starts in batches]
    return Candidates(*map(np.concatenate, zip(*results, strict=True)))


def _search_from_starts(columns: FloatArray, starts: IndexArray, tolerance: float) -> Candidates:
    """Run `maximize_exact_fits` on the transposed table `columns`, in interruptible calls."""
    p, n = len(columns) - 1, columns.shape[1]
    if p >= _MIN_BLOCKED_COLUMNS:
        columns = _change_to_basis(columns, starts[0, :p], max(MIN_PIVOT, 100 * tolerance))
    counts, bases = np.zeros(len(starts), np.intp), np.full((len(starts), p), -1, np.intp)
    arguments = columns, starts.astype(np.intp), tolerance, counts, bases
    workspace = np.empty_like(columns), np.empty(6 * n, np.intp)
    state, max_swap_count = np.zeros(4, np.intp), 1 + _MAX_UPDATES_PER_CALL // columns.size
    while state[0] < len(starts):
        maximize_exact_fits(*arguments, *workspace, state, max_swap_count)
    return Candidates(counts, bases)


def _change_to_basis(columns: FloatArray, basis: IndexArray, min_pivot: float) -> FloatArray:
    """Do the kernel's first exchanges as one matrix product, unless `basis` is nearly singular."""
    lu, pivots, _ = dgetrf(columns[:-1, basis])
    if np.abs(lu.diagonal()).min() <= min_pivot:
        return columns
    tableau = multiply_in_blocks(dgetri(lu, pivots, 64 * len(lu))[0], columns[:-1])
    tableau[:, basis] = np.eye(len(basis))
    return np.vstack([tableau, columns[-1] - columns[-1, basis] @ tableau])


def compute_robust_fits(table: Table) -> RobustFits:
    """Fit `table` by iteratively reweighted least squares."""
    rng = np.random.default_rng(0)
    Q = orthonormalize_columns(table.X) * math.sqrt(len(table.y))
    y = np.where(np.abs(table.y) < EXTREME_RESPONSE, table.y, rng.uniform(1e3, 2e3, len(table.y)))
    residuals, ridge, fits = y - np.sort(y)[len(y) // 2], 1e-13 * np.eye(Q.shape[1]), []
    variance = max(np.sort(residuals**2)[len(y) // 2], 1e-4)
    for nu in _ROBUST_NUS:
        for _ in range(_IRLS_ITERATIONS):
            weights = 1 / (nu + residuals**2 / variance)
            gram = compute_gram_matrix(Q * np.sqrt(weights)[:, None])
            residuals = y - Q @ np.linalg.solve(gram + len(y) * ridge, (weights * y) @ Q)
            variance = max(weights @ residuals**2 / weights.sum(), 1e-12)
        fits.append(residuals)
    return RobustFits(Q, fits)


def find_outliers(residuals: FloatArray) -> IndexArray:
    """Return the indices of large `residuals`, which include most rows of a crossing exact fit."""
    return np.flatnonzero(np.abs(residuals) > _OUTLIER_RATIO * np.median(np.abs(residuals)))


def select_tied_rows(table: Table, indices: IndexArray) -> tuple[IndexArray, bool]:
    """Return the linearly dependent, exactly fitted rows of `indices`, and whether all are fitted.

    A row that is independent of the others can always be fitted. It is excluded, so that an
    extreme value in it cannot inflate the error bounds of the others.
    """
    all_exact = True
    while len(indices):
        subtable = table[indices]
        subspace = AffineSubspace(subtable)
        dependencies = np.abs(subtable.X @ subspace.inverse) > max(
            _MIN_TOLERANCE, 10 * subspace.rank_tolerance
        )
        independent = subspace.basis[dependencies.sum(axis=0) == 1]
        if len(independent):
            indices = np.delete(indices, independent)
        elif not (is_exact := subspace.mark_exact_rows(subtable)).all():
            indices, all_exact = indices[is_exact], False
        else:
            break
    return indices, all_exact


def is_significant_tie(table: Table, indices: IndexArray) -> bool:
    """Test whether the exact fit of rows `indices` is too improbable to be a coincidence.

    Coincidences occur where few digits remain, as after a shift of full-precision values by 1e8.
    """
    if np.ptp(table.y[indices]) == 0:
        return True
    subspace = AffineSubspace(table[indices])
    distances = np.abs(subspace.compute_residuals(table)[0])
    # The other rows count only if the tie determines their fitted values.
    is_other = np.abs(table.X @ subspace.null_space).sum(axis=1) < _MAX_NULL_PROJECTION
    is_other[indices] = False
    half_width = max(distances[indices].max(), table.error_bounds[indices, -1].min() / 16)
    excess = len(indices) - subspace.rank
    return is_significant_excess(excess, len(distances), half_width, distances[is_other])


def is_significant_excess(
    excess: int, row_count: int, half_width: float, other_distances: FloatArray
) -> bool:
    """Test by a Poisson tail whether chance cannot put `excess` rows within `half_width` of a fit.

    `other_distances` are the absolute residuals of the other rows, in spreads.
    """
    typical_distance = min(1.0, np.median(other_distances)) if len(other_distances) else 1.0
    expected_count = row_count * half_width / max(typical_distance, half_width)
    return bool(gammainc(excess, expected_count) < _MAX_FALSE_POSITIVE_RATE)
