"""Local search for a large set of rows that a sparse design [X Z] fits exactly."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import qr

from jeffreys_t.guard.exact_fit.level_modes import fit_level_modes
from jeffreys_t.guard.exact_fit.points import hash_rows
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.search import (
    compute_robust_fits,
    is_significant_excess,
    search_hyperplanes,
)
from jeffreys_t.guard.exact_fit.sparse_design import EffectBlock, SparseDesign
from jeffreys_t.guard.exact_fit.subspace import Table
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

# Budgets count operations, not time, so that a verdict is the same on every machine.
_CONTRAST_COUNT, _CONTRASTS_PER_COLUMN, _CONTRAST_BUDGET_PER_COLUMN = 400, 10, 150_000
_CONTRAST_TOLERANCE = 1e-9  # In spreads.
_MAX_CONTRAST_STARTS = 6
MAX_BORDER_RANK = 20  # Up to this rank, the contrasts include the columns of the other factors.
_ANNEALING_BUDGET, _MIN_SWEEP_COUNT, _MAX_SWEEP_COUNT = 40_000, 12, 100  # The budget is in rows.
_MAX_TEMPERATURE, _MIN_TEMPERATURE = 1.0, 0.05
_DESCENT_SWEEP_COUNT = 2
_BACKFITTING_SWEEP_COUNT, _MIN_PROGRESS_SWEEP_COUNT, _MIN_SCALE_REDUCTION = 400, 10, 0.7
_MAX_CONFIRMATION_COUNT = 3


def find_exact_rows(projection: Projection, seeds: Sequence[BoolArray]) -> Projection | None:
    """Return the projection of the largest exact fit found in `projection.design`, if any.

    Each of `seeds` marks rows that X alone may fit exactly.
    """
    design, rng = projection.design, np.random.default_rng(0)
    starts = [design.table.y, *map(design.compute_fixed_residuals, seeds)]
    if projection.border_rank > MAX_BORDER_RANK:
        starts.append(backfit_robustly(projection))
    elif projection.rank > projection.effect_rank - projection.border_rank:
        starts += _search_contrasts(projection, rng)
    search = _ModalSearch(design, design.factors if projection.border_rank else design.factors[:1])
    if not projection.border_rank:
        results = [search.run_sweeps(start, [0.0], rng) for start in starts]
    else:
        descent = [_MIN_TEMPERATURE] * _DESCENT_SWEEP_COUNT
        results = [search.run_sweeps(start, descent, rng) for start in starts]
        sweep_count = np.clip(_ANNEALING_BUDGET // design.n, _MIN_SWEEP_COUNT, _MAX_SWEEP_COUNT)
        annealing = np.linspace(_MAX_TEMPERATURE, _MIN_TEMPERATURE, sweep_count).tolist()
        results.append(search.run_sweeps(max(results, key=search.count_zeros), annealing, rng))
    mask = np.abs(max(results, key=search.count_zeros)) <= search.tolerance
    if mask.any() and not projection.has_exact_rank:  # The sweeps construct the fit explicitly.
        return Projection(design.select_rows(mask))
    return confirm_exact_rows(projection, mask)


def confirm_exact_rows(projection: Projection, mask: BoolArray) -> Projection | None:
    """Return the rows in `mask` that least squares fits exactly, unless they are a coincidence."""
    design = projection.design
    for _ in range(_MAX_CONFIRMATION_COUNT):
        if not mask.any():
            break
        design = design.select_rows(mask)
        fit = Projection(design)
        if (mask := fit.exact_mask).all():
            return fit if fit.excess and _is_significant(projection, fit) else None
    return None


def _is_significant(projection: Projection, fit: Projection) -> bool:
    """Test whether the exact `fit` repeats responses, or else is too large for a coincidence."""
    design = fit.design
    if len(np.unique(design.table.y)) <= fit.rank:
        return True
    # Relative to the tolerances, so that the rounding error of an extreme row does not count.
    half_width = (np.abs(fit.residuals) / design.tolerances).max() * np.median(design.tolerances)
    half_width = max(half_width, design.table.error_bounds[:, -1].min() / 16)
    others = np.abs(projection.residuals[~projection.design.mark_rows(design.row_indices)])
    return is_significant_excess(fit.excess, projection.design.n, half_width, others)


def subtract_level_modes(
    factor: EffectBlock, residuals: FloatArray, tolerance: float
) -> FloatArray:
    """Return `residuals` less the effects of `factor` that leave the most within `tolerance`."""
    residuals, noise = residuals.copy(), np.zeros(len(residuals))
    fit_level_modes(*_sort_by_level(factor), factor.covariates, residuals, noise, float(tolerance))
    return residuals


class _ModalSearch:
    """Alternates the modal steps of `factors`."""

    def __init__(self, design: SparseDesign, factors: Sequence[EffectBlock]) -> None:
        self.tolerance = float(np.median(design.tolerances))
        self.arguments = [(*_sort_by_level(factor), factor.covariates) for factor in factors]

    def count_zeros(self, residuals: FloatArray) -> int:
        return int(np.count_nonzero(np.abs(residuals) <= self.tolerance))

    def run_sweeps(
        self, start: FloatArray, temperatures: Sequence[float], rng: np.random.Generator
    ) -> FloatArray:
        """Return the residuals with the most zeros after a sweep at each of `temperatures`."""
        residuals, best = start.copy(), start
        for temperature in temperatures:
            for arguments in self.arguments:
                noise = rng.exponential(temperature, len(start))
                fit_level_modes(*arguments, residuals, noise, self.tolerance)
            best = max(best, residuals.copy(), key=self.count_zeros)
        return best


def _sort_by_level(factor: EffectBlock) -> tuple[IndexArray, IndexArray]:
    """Return the row indices in order of level, and the boundaries of the levels in that order."""
    sizes = np.bincount(factor.level_indices)
    return factor.level_indices.argsort(kind="stable"), np.append(0, sizes.cumsum())


def sample_contrasts(
    projection: Projection, rng: np.random.Generator
) -> tuple[FloatArray | sparse.csr_array, FloatArray]:
    """Return the columns A that vary within levels, and a sample of the contrasts of [A y].

    A contrast combines rows of one level of the largest factor, so that its effects cancel.
    """
    design = projection.design
    A = design.build_matrix(first_factor=1) if projection.border_rank else design.table.X
    count = max(_CONTRAST_COUNT, _CONTRASTS_PER_COLUMN * design.table.X.shape[1])
    tuples = _sample_level_rows(design.factors[0], count, rng)
    indices = tuples.ravel()
    rows = A[indices] if isinstance(A, np.ndarray) else A[indices].toarray()
    values = np.column_stack([design.factors[0].covariates[indices], rows, design.table.y[indices]])
    contrasts = _eliminate_covariates(values.reshape(*tuples.shape, values.shape[1]))
    has_distinct_rows = np.diff(tuples, axis=1).all(axis=1)
    contrasts = contrasts[has_distinct_rows | (np.abs(contrasts).max(axis=1) > _CONTRAST_TOLERANCE)]
    if not contrasts[:, :-1].size:
        return A[:, :0], contrasts[:, -1:]
    R, pivots = qr(contrasts[:, :-1], mode="r", pivoting=True, check_finite=False)
    columns = np.sort(pivots[: np.count_nonzero(np.abs(R.diagonal()) > _CONTRAST_TOLERANCE)])
    return A[:, columns], contrasts[:, [*columns, -1]]


def _search_contrasts(projection: Projection, rng: np.random.Generator) -> list[FloatArray]:
    """Return y's residuals at coefficients that fit many within-level contrasts exactly."""
    design, (A, contrasts) = projection.design, sample_contrasts(projection, rng)
    contrasts = contrasts[np.abs(contrasts[:, :-1]).max(axis=1, initial=0) > _CONTRAST_TOLERANCE]
    if not len(contrasts):
        return []
    p = A.shape[1]
    table = Table(contrasts, np.full(contrasts.shape, np.median(design.tolerances) / (p + 1)))
    betas = search_coefficients(table, [], _CONTRAST_BUDGET_PER_COLUMN * p)
    return [design.table.y - A @ beta for beta in betas]


def search_coefficients(table: Table, seeds: list[IndexArray], budget: int) -> list[FloatArray]:
    """Return the coefficients of the best hyperplanes that `search_hyperplanes` finds."""
    counts, bases = search_hyperplanes(table, compute_robust_fits(table), seeds, budget)
    # Hyperplanes with equal counts are nearly always the same one.
    distinct = np.unique(-counts, return_index=True)[1][:_MAX_CONTRAST_STARTS]
    is_tie = counts[distinct] > table.X.shape[1]
    basis_tables = (table[basis[basis >= 0]] for basis in bases[distinct[is_tie]])
    return [np.linalg.lstsq(basis.X, basis.y)[0] for basis in basis_tables]


def _sample_level_rows(factor: EffectBlock, count: int, rng: np.random.Generator) -> IndexArray:
    """Return up to `count` distinct tuples of q + 1 row indices, each from one level."""
    order, boundaries = _sort_by_level(factor)
    q, levels = factor.covariates.shape[1], factor.level_indices[order]
    sizes = np.diff(boundaries)[levels]
    eligible = np.flatnonzero(sizes > 1)
    first = rng.choice(eligible, count if len(eligible) else 0)[:, None]
    start, size = boundaries[levels[first]], sizes[first]
    others = start + (first - start + rng.integers(1, size, (len(first), q))) % size
    tuples = np.sort(np.hstack([first, others]), axis=1)
    return order[tuples[np.unique(hash_rows(tuples), return_index=True)[1]]]


def _eliminate_covariates(blocks: FloatArray) -> FloatArray:
    """Combine the q + 1 rows of each of `blocks` so that its first q columns cancel."""
    q, block_indices = blocks.shape[1] - 1, np.arange(len(blocks))
    for _ in range(q):
        pivots = blocks[block_indices, np.abs(blocks[:, :, 0]).argmax(axis=1)][:, None]
        divisors = np.where(
            np.abs(pivots[:, :, :1]) > _CONTRAST_TOLERANCE, pivots[:, :, :1], np.inf
        )
        blocks = blocks[:, :, 1:] - blocks[:, :, :1] / divisors * pivots[:, :, 1:]
    return blocks[block_indices, np.abs(blocks).sum(axis=2).argmax(axis=1)]


def backfit_robustly(projection: Projection) -> FloatArray:
    """Return the residuals of a Cauchy fit, whose scale goes to 0 if most rows are tied."""
    design, residuals = projection.design, projection.residuals.copy()
    X, min_scale = design.table.X, np.median(design.tolerances) / 100
    previous_scale = np.inf
    for sweep in range(_BACKFITTING_SWEEP_COUNT):
        scale = np.median(np.abs(residuals))
        if scale <= min_scale:
            break
        if sweep % _MIN_PROGRESS_SWEEP_COUNT == 0:
            if scale > _MIN_SCALE_REDUCTION * previous_scale:
                break
            previous_scale = scale
        weights = 1 / (1 + (residuals / scale) ** 2)
        weighted = X.T * weights
        residuals -= X @ np.linalg.lstsq(weighted @ X, weighted @ residuals)[0]
        for factor in design.factors:
            for z in factor.covariates.T:
                norms = factor.sum_by_level(weights * z**2).clip(min=np.finfo(float).tiny)
                residuals -= z * factor.sum_by_level(weights * z * residuals) / norms
    return residuals
