"""The search for ties when X has an absorbed factor, whose intercepts each fit a modal residual."""

from functools import cached_property

import numpy as np
import pandas as pd

from jeffreys_t.guard.exact_fit.certificates import certify_by_cells
from jeffreys_t.guard.exact_fit.contrasts import Contrasts
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.search import (
    EXTREME_RESPONSE,
    is_significant_tie,
    select_tied_rows,
)
from jeffreys_t.guard.exact_fit.sparse_clusters import find_rounded_fits
from jeffreys_t.guard.exact_fit.sparse_design import Factor, SparseDesign
from jeffreys_t.guard.exact_fit.sparse_search import (
    confirm_exact_rows,
    find_exact_rows,
    search_coefficients,
    subtract_level_modes,
)
from jeffreys_t.guard.exact_fit.subspace import AffineSubspace
from jeffreys_t.guard.exact_fit.ties import Tie, TieSearch, sort_by_size
from jeffreys_t.guard.rank import (
    RankDecomposition,
    complete_basis,
    select_greedy_basis,
    subsample_indices,
)
from jeffreys_t.numerics.indicators import find_factors
from jeffreys_t.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

_SIGNIFICANCE_SAMPLE_SIZE = 50  # In contrasts, in addition to two for each column.
_REFINEMENT_SAMPLE_SIZE, _REFINEMENT_BUDGET = 800, 4_000_000
_MAX_REFINEMENTS, _MAX_REFINED_COLUMNS = 4, 120
# In spreads. Within this tolerance, so large an excess over the rank is never a coincidence.
_MAX_DECISIVE_TOLERANCE, _MIN_DECISIVE_EXCESS = 1e-9, 20


class FactorTieSearch(TieSearch):
    """The ties among the point observations `indices`, with the rank `decomposition`."""

    def __init__(
        self,
        observations: Observations,
        indices: IndexArray,
        decomposition: RankDecomposition,
        candidate_fits: tuple[IndexArray, ...] = (),
    ) -> None:
        self.contrasts = Contrasts(observations, indices, decomposition)
        super().__init__(self.contrasts.rows, candidate_fits)
        self.observations, self.absorption = observations, self.contrasts.absorption
        self.decomposition, self.rank = decomposition, decomposition.rank

    @cached_property
    def fits_all(self) -> bool:
        contrasts = self.contrasts
        sample = contrasts.pair_rows(self.decomposition.spanning_indices)
        table = contrasts.build_table(sample)
        if (core := self._select_core_of_perfect_fit(table)) is None:
            return False
        basis = np.union1d(core, np.flatnonzero(np.abs(table.y) < EXTREME_RESPONSE))
        subspace, pairs = AffineSubspace(table[basis]), contrasts.pair_rows(self.points.indices)
        table = contrasts.build_table(pairs)
        is_determined = subspace.mark_determined_rows(table)
        if not subspace.mark_exact_rows(table)[is_determined].all():
            return False
        # The basis omits extreme responses, which may be the only ones in some direction.
        table = contrasts.build_table(np.vstack([sample[basis], pairs[~is_determined]]))
        return bool(is_determined.all()) or self._select_core_of_perfect_fit(table) is not None

    def certify_max_count(self, max_count: int) -> bool:
        if max_count >= self.n - (not self.fits_all):
            return True
        return max_count >= self.rank and certify_by_cells(self.points, max_count)

    def _find_exact_ties(self, candidate_count: int) -> list[Tie]:
        """Find ties by local search, and from repeated responses and duplicate rows."""
        points = self.points
        seeds = [np.isin(points.indices, group) for group in points.response_groups]
        fit = find_exact_rows(self._projection, seeds)
        ties = []
        if fit and self._is_tie(fit):
            ties.append(self._complete_tie(self._refine_fit(fit).design.row_indices))
        for group in points.response_groups:
            max_excess = len(group) - len(np.unique(self.absorption.level_indices[group]))
            # With rounded or censored rows, a smaller tie can have the higher threshold.
            if max_excess > (self._get_max_excess(ties) if self.n == len(points.X) else 0):
                ties.append(self._complete_tie(group))
        duplicates = points.find_duplicates(3 * self.rank) if points.response_groups else []
        if sum(len(group) - 1 for group in duplicates[: self.rank]) > self._get_max_excess(ties):
            ties.append(self._complete_tie(self._merge_duplicates(duplicates)))
        return sort_by_size([tie for tie in ties if len(tie.indices) > self.rank])

    def _refine_fit(self, fit: Projection) -> Projection:
        """Alternate the search over the contrasts with the rows of `fit`, and the modal step."""
        contrasts, design, indices = self.contrasts, self._design, self.points.indices
        column_count, tolerance = contrasts.column_count, float(np.median(design.tolerances))
        sample = subsample_indices(indices, _REFINEMENT_SAMPLE_SIZE)
        sample = pd.unique(np.append(sample, self.decomposition.spanning_indices))
        for _ in range(_MAX_REFINEMENTS if 0 < column_count <= _MAX_REFINED_COLUMNS else 0):
            previous, members = fit, fit.design.row_indices
            anchors = self.absorption.find_anchors(np.append(members, indices))
            pairs = self.absorption.pair_with_anchors(sample, anchors)
            table, seed = contrasts.build_table(pairs), np.isin(pairs[:, 0], members)
            for beta in search_coefficients(table, [np.flatnonzero(seed)], _REFINEMENT_BUDGET):
                rows = self._find_modal_rows(beta, tolerance)
                if len(rows) > fit.design.n:
                    larger = confirm_exact_rows(design, np.isin(indices, rows))
                    if larger and larger.design.n - larger.rank > fit.design.n - fit.rank:
                        fit = larger if self._is_tie(larger) else fit
            if fit is previous:
                break
        return fit

    def _get_max_excess(self, ties: list[Tie]) -> int:
        return max((len(tie.indices) - self.rank for tie in ties), default=0)

    @cached_property
    def _design(self) -> SparseDesign:
        """The point observations, with the absorbed factor first and the others sparse too."""
        contrasts, indices = self.contrasts, self.points.indices
        others = [factor for factor in find_factors(contrasts.X) if len(factor.columns) > 1]
        level_indices = [contrasts.level_indices, *(factor.level_indices for factor in others)]
        factors = tuple(Factor.from_levels(levels[indices]) for levels in level_indices)
        sparse_columns = [j for factor in others for j in factor.columns]
        dense_columns = np.setdiff1d(np.arange(contrasts.column_count + 1), sparse_columns)
        table = contrasts.row_table.select_columns(dense_columns)[indices].add_constant()
        spread = self.standardizer.spread[-1]
        return SparseDesign(self.observations, indices, table, spread, factors)

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self._design)

    def _is_tie(self, fit: Projection) -> bool:
        """Test whether `fit` has more rows than its rank, and is not a coincidence."""
        if fit.design.n <= fit.rank:
            return False
        is_precise = np.median(fit.design.tolerances) < _MAX_DECISIVE_TOLERANCE
        if is_precise and fit.design.n - fit.rank >= _MIN_DECISIVE_EXCESS:
            return True
        anchors = self.contrasts.find_anchors(fit.design.row_indices)
        pairs = self.absorption.pair_with_anchors(self.points.indices, anchors)
        table = self.contrasts.build_table(pairs)
        members = np.flatnonzero(np.isin(pairs[:, 0], fit.design.row_indices))
        size = _SIGNIFICANCE_SAMPLE_SIZE + 2 * self.contrasts.column_count
        core, _ = select_tied_rows(table, subsample_indices(members, size))
        return len(core) > 0 and is_significant_tie(table, core)

    def _merge_duplicates(self, groups: list[IndexArray]) -> IndexArray:
        """Return the rows of each of `groups` whose row of X is independent of the earlier ones."""
        first_rows = np.array([group[0] for group in groups])
        X = self.contrasts.row_table.X
        basis = set(select_greedy_basis(X, first_rows, self.absorption).tolist())
        return np.concatenate([group for group in groups if group[0] in basis])

    def _find_rounded_ties(self, exact_ties: list[Tie]) -> list[Tie]:
        excess = self._get_max_excess(exact_ties)
        fits = find_rounded_fits(self._projection, self._projection, self.candidate_fits, excess)
        return [self._complete_tie(fit.design.row_indices) for fit in fits]

    def _find_modal_rows(self, beta: FloatArray, width: float) -> IndexArray:
        """Return the most rows of each level within `width` at `beta`."""
        indices, table = self.points.indices, self.contrasts.row_table
        factor, residuals = self._design.factors[0], (table.y - table.X @ beta)[indices]
        return indices[np.abs(subtract_level_modes(factor, residuals, width)) <= width]

    def _complete_tie(self, core: IndexArray) -> Tie:
        added = complete_basis(self.observations.X, core, self.decomposition, self.absorption)
        levels = self.absorption.level_indices[core]
        return Tie(np.sort(np.append(core, added)), core[np.bincount(levels)[levels] > 1])
