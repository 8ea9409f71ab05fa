"""The search for ties: more point observations on one hyperplane than are needed to define it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from jeffreys_t.guard.exact_fit.certificates import certify_by_blocks, certify_by_cells
from jeffreys_t.guard.exact_fit.clusters import (
    estimate_rounding_errors,
    find_cluster,
    fit_rows,
    is_rounded_exact_fit,
    propose_clusters,
)
from jeffreys_t.guard.exact_fit.factor_ties import find_factor_ties
from jeffreys_t.guard.exact_fit.points import PointRows
from jeffreys_t.guard.exact_fit.search import (
    EXTREME_RESPONSE,
    Candidates,
    RobustFits,
    compute_robust_fits,
    enumerate_hyperplanes,
    estimate_enumeration_cost,
    is_significant_tie,
    search_hyperplanes,
    select_tied_rows,
)
from jeffreys_t.guard.exact_fit.subspace import AffineSubspace, Table, has_large_residual
from jeffreys_t.guard.rank import (
    complete_basis,
    sort_by_pivoting,
    subsample_indices,
)
from jeffreys_t.utils.typing import IndexArray

# Budgets count operations, not time, so that a verdict is the same on every machine.
_ENUMERATION_BUDGET = 3_000_000
_MIN_SEARCH_BUDGET, _MAX_SEARCH_BUDGET, _SEARCH_BUDGET_PER_ENTRY = 1_000_000, 50_000_000, 20
# Ties are likelier with a discrete response, so its search gets a larger sample and budget.
_CONTINUOUS_SAMPLE_SIZE, _CONTINUOUS_BUDGET_DIVISOR = 300, 3
_MIN_DISCRETE_SAMPLE_SIZE, _MAX_DISCRETE_SAMPLE_SIZE = 500, 4000
_CLUSTER_SAMPLE_SIZE = 2000
_SCREENING_ROW_COUNT = 10  # In addition to the rank.
_MAX_DUPLICATE_TIES = 5
_MAX_EARLY_STOP_COUNT = 3  # A caller that requests more candidates needs the smaller ties too.


@dataclass(frozen=True)
class Tie:
    """The rows that one hyperplane fits exactly."""

    indices: IndexArray
    core: IndexArray  # Without the rows that were added only to complete a basis.


class _Enumeration(NamedTuple):
    indices: IndexArray
    table: Table
    candidates: Candidates


class _SearchSample(NamedTuple):
    indices: IndexArray
    table: Table
    robust_fits: RobustFits


class TieSearch:
    """The ties among `points`. `candidate_fits` are further sets of rows to test."""

    def __init__(self, points: PointRows, candidate_fits: tuple[IndexArray, ...] = ()) -> None:
        self.points, self.candidate_fits = points, candidate_fits
        self.n, self.rank, self.standardizer = points.n, points.rank, points.standardizer
        self._rounded_ties: list[Tie] = []  # Set by `find_largest`, for the certificates.
        self._ties_by_candidate_count: dict[int, list[Tie]] = {}

    @cached_property
    def fits_all(self) -> bool:
        """Whether one hyperplane fits every row."""
        standardizer = self.standardizer
        sample = standardizer.pair_rows(self.points.decomposition.spanning_indices)
        table = standardizer.build_contrasts(sample)
        if (core := self._select_core_of_perfect_fit(table)) is None:
            return False
        basis = np.union1d(core, np.flatnonzero(np.abs(table.y) < EXTREME_RESPONSE))
        subspace, pairs = AffineSubspace(table[basis]), standardizer.pair_rows(self.points.indices)
        table = standardizer.build_contrasts(pairs)
        is_determined = subspace.mark_determined_rows(table)
        if not subspace.mark_exact_rows(table)[is_determined].all():
            return False
        # The basis omits extreme responses, which may be the only ones in some direction.
        table = standardizer.build_contrasts(np.vstack([sample[basis], pairs[~is_determined]]))
        return bool(is_determined.all()) or self._select_core_of_perfect_fit(table) is not None

    @staticmethod
    def _select_core_of_perfect_fit(table: Table) -> IndexArray | None:
        """Return the linearly dependent rows of `table`, or None if no hyperplane fits all rows."""
        # A few rows beyond a basis nearly always refute a perfect fit.
        head = table[: table.X.shape[1] + _SCREENING_ROW_COUNT]
        if has_large_residual(head) or not AffineSubspace(head).mark_exact_rows(head).all():
            return None
        core, all_exact = select_tied_rows(table, np.arange(len(table.y)))
        return core if all_exact else None

    def find_largest(self, candidate_count: int) -> list[Tie]:
        """Return ties, largest first, from about `candidate_count` hyperplanes of each search."""
        if candidate_count not in self._ties_by_candidate_count:
            self._ties_by_candidate_count[candidate_count] = self._find_all_ties(candidate_count)
        return self._ties_by_candidate_count[candidate_count].copy()

    def _find_all_ties(self, candidate_count: int) -> list[Tie]:
        indices = self.points.indices
        if self.fits_all:
            return [Tie(np.sort(indices), indices)]
        if not self.rank:
            zeros = self._find_exact_rows(self.standardizer.build_table(indices[:0]))
            return [Tie(np.sort(zeros), zeros)] if len(zeros) else []
        if self.standardizer.absorption:
            cores = find_factor_ties(self.points, self.candidate_fits)
            return sort_by_size(self._add_constant_ties([*map(self._complete_tie, cores)]))
        ties = self._find_exact_ties(candidate_count)
        self._rounded_ties = self._find_rounded_ties(ties)
        return sort_by_size(ties + self._rounded_ties)

    def find_duplicate_ties(self) -> list[Tie]:
        """Return ties of identical rows, which are small but constrain β in only one direction."""
        groups = self.points.find_duplicates(_MAX_DUPLICATE_TIES)
        return [self._complete_tie(group) for group in groups]

    def certify_max_count(self, max_count: int) -> bool:
        """Try to prove that no hyperplane fits more than `max_count` rows."""
        if max_count >= self.n - (not self.fits_all):
            return True
        if max_count < self.rank:
            return False
        if self.standardizer.absorption:
            return certify_by_cells(self.points, max_count)
        if self._enumeration is None:
            rounded_ties = [tie.indices for tie in self._rounded_ties]
            return certify_by_cells(self.points, max_count) or certify_by_blocks(
                self.points, max_count, rounded_ties, _ENUMERATION_BUDGET
            )
        if self._enumeration.candidates.counts.max() <= max_count:
            return True
        # After a large shift, that count may include rows that are near a hyperplane by chance.
        table = self._enumeration.table.drop_shift_errors()
        return bool(enumerate_hyperplanes(table).counts.max() <= max_count)

    @cached_property
    def _enumeration(self) -> _Enumeration | None:
        """The exhaustive search, if it is within the budget."""
        if not is_enumerable(self.n, self.rank):
            return None
        indices, table = self.points.all_shuffled
        return _Enumeration(indices, table, enumerate_hyperplanes(table))

    @cached_property
    def _search_sample(self) -> _SearchSample:
        points, size = self.points, _CONTINUOUS_SAMPLE_SIZE
        if points.has_discrete_response:
            size = max(_MIN_DISCRETE_SAMPLE_SIZE, min(self.n // 20, _MAX_DISCRETE_SAMPLE_SIZE))
        sample = subsample_indices(points.indices, max(size, 3 * self.rank))
        sample = np.concatenate(
            [sample, points.decomposition.spanning_indices, points.duplicate_pairs]
        )
        indices, table = points.shuffle_rows(np.unique(sample))
        return _SearchSample(indices, table, compute_robust_fits(table))

    def _find_exact_ties(self, candidate_count: int) -> list[Tie]:
        """Find ties to float64 precision, by enumeration if possible and else by local search."""
        ties: list[Tie] = []
        if self._enumeration is not None:
            ties = self._verify_candidates(*self._enumeration, candidate_count)
            max_size = max((len(tie.indices) for tie in ties), default=self.rank)
            if max_size == self._enumeration.candidates.counts.max():
                return ties
        return ties + self._add_constant_ties(self._search_ties(candidate_count))

    def _find_rounded_ties(self, exact_ties: list[Tie]) -> list[Tie]:
        """Find ties at the recorded precision that `exact_ties` do not explain."""
        all_indices = self.points.indices
        candidates = [indices[np.isin(indices, all_indices)] for indices in self.candidate_fits]
        if self.n > 2 * self.rank + 2:
            sample, table, fits = self._search_sample
            proposals = propose_clusters(table, fits, len(sample) // 10)
            candidates += [sample[indices] for indices in proposals]
        ties: list[Tie] = []
        for candidate in candidates:
            # A sample rejects most candidates at a cost that does not grow with the row count.
            sample = subsample_indices(all_indices, _CLUSTER_SAMPLE_SIZE + 5 * self.rank)
            sample = np.union1d(sample, subsample_indices(candidate, 2 * self.rank + 20))
            members = self._verify_cluster(sample, candidate, exact_ties + ties)
            if members is not None and len(sample) < self.n:
                members = self._verify_cluster(all_indices, members, exact_ties + ties)
            if members is not None:
                ties.append(self._complete_tie(members))
        return ties

    def _verify_cluster(
        self, sample: IndexArray, candidate: IndexArray, ties: list[Tie]
    ) -> IndexArray | None:
        """Return the rows of `sample` in an exact fit near `candidate`, unless `ties` have them."""
        table = self.standardizer.build_table(sample)
        indices = np.flatnonzero(np.isin(sample, candidate))
        cluster = find_cluster(partial(fit_rows, table), indices, self.rank)
        if cluster is None:
            return None
        members = sample[cluster.indices]
        overlaps = [int(np.isin(members, tie.indices).sum()) for tie in ties]
        if not cluster.is_significant(max([self.rank, *overlaps])):
            return None
        observations, spread = self.standardizer.observations, self.standardizer.spread
        X = observations.X[np.ix_(members, self.standardizer.columns)]
        slopes = cluster.beta * spread[-1] / spread[:-1]
        errors = estimate_rounding_errors(observations.y[members], X, slopes) / spread[-1]
        errors += table.error_bounds[cluster.indices] @ np.abs(np.append(cluster.beta, 1))
        return members if is_rounded_exact_fit(cluster, errors) else None

    def _search_ties(self, candidate_count: int) -> list[Tie]:
        """Find ties by local search, also starting from duplicate rows and equal responses."""
        points, p = self.points, self.rank
        sample, table, fits = self._search_sample
        duplicates = points.duplicate_pairs
        seeds = [pd.Index(sample).get_indexer(duplicates)] if len(duplicates) else []
        seeds += [np.flatnonzero(np.isin(sample, group)) for group in points.response_groups]
        budget = min(_MIN_SEARCH_BUDGET + _SEARCH_BUDGET_PER_ENTRY * self.n * p, _MAX_SEARCH_BUDGET)
        if not points.has_discrete_response:
            budget //= _CONTINUOUS_BUDGET_DIVISOR
        candidates = search_hyperplanes(table, fits, seeds, budget)
        ties = self._verify_candidates(sample, table, candidates, candidate_count)
        if len(duplicates):  # The sample omits the group sizes, so try the largest as a basis.
            order = seeds[0][::2]
            priorities = np.geomspace(1, 1e-6, len(order))[:, None]
            basis = order[sort_by_pivoting(table.X[order] * priorities)[:p]]
            candidates = Candidates(np.array([p + 1]), basis[None])
            ties += self._verify_candidates(sample, table, candidates, 1)
        return ties

    def _add_constant_ties(self, ties: list[Tie]) -> list[Tie]:
        """Add the rows with each repeated response to `ties`, and drop any without an excess."""
        points, p = self.points, self.rank
        for group in points.response_groups:
            is_fitted = (
                self.standardizer.has_intercept
                or self.standardizer.build_table(group[:1]).y[0] == 0
            )
            max_size = max((len(tie.indices) for tie in ties), default=0)
            # With rounded or censored rows, a smaller tie can have the higher threshold.
            if is_fitted and (self.n < points.observations.n or len(group) + p - 1 > max_size):
                ties.append(self._complete_tie(group))
        return [tie for tie in ties if len(tie.indices) > p]

    def _verify_candidates(
        self, sample: IndexArray, table: Table, candidates: Candidates, candidate_count: int
    ) -> list[Tie]:
        """Return the ties among the best `candidate_count` distinct `candidates`."""
        counts, bases = candidates
        ties: list[Tie] = []
        visited: list[set[int]] = []
        may_stop_early = len(sample) == self.n and candidate_count <= _MAX_EARLY_STOP_COUNT
        for k in np.argsort(-counts, kind="stable")[: 10 * candidate_count]:
            basis = bases[k][bases[k] >= 0]
            if counts[k] <= self.rank or len(visited) == candidate_count:
                break
            if any(members.issuperset(basis.tolist()) for members in visited):
                continue
            exact_indices = np.flatnonzero(AffineSubspace(table[basis]).mark_exact_rows(table))
            visited.append(set(exact_indices.tolist()))
            core, _ = select_tied_rows(table, exact_indices)
            if len(core) and is_significant_tie(table, core):
                ties.append(self._extend_tie(sample, table, core, basis))
                if may_stop_early and len(ties[-1].indices) >= counts[k]:
                    break
        return sort_by_size(ties)

    def _extend_tie(
        self, sample: IndexArray, table: Table, core: IndexArray, basis: IndexArray | None = None
    ) -> Tie:
        """Extend the tie `sample[core]` to all rows on its hyperplane."""
        if len(sample) == self.n:
            return self._complete_tie(sample[core])
        basis = np.arange(len(sample)) if basis is None else basis
        basis = basis[np.abs(table.y[basis]) < EXTREME_RESPONSE]
        indices = self._find_exact_rows(table[np.union1d(core, basis)])
        return self._complete_tie(indices if len(indices) > len(core) else sample[core])

    def _find_exact_rows(self, table: Table) -> IndexArray:
        """Return the indices of all rows on the hyperplane that the rows of `table` define."""
        subspace, indices = AffineSubspace(table), self.points.indices
        residuals, error_bounds = self.standardizer.estimate_residuals(subspace.beta)
        nearby = indices[(np.abs(residuals) <= error_bounds)[indices]]
        return nearby[subspace.mark_exact_rows(self.standardizer.build_table(nearby))]

    def _complete_tie(self, core: IndexArray) -> Tie:
        """Add to `core` the rows that complete a basis, which a hyperplane can always fit."""
        points, absorption = self.points, self.standardizer.absorption
        added = complete_basis(points.observations.X, core, points.decomposition, absorption)
        indices = np.sort(np.append(core, added))
        if absorption:  # A row that is alone in its level only completes the basis too.
            levels = absorption.level_indices[core]
            core = core[np.bincount(levels)[levels] > 1]
        return Tie(indices, core)


def is_enumerable(row_count: int, rank: int) -> bool:
    """Return whether the search of every hyperplane is within the budget."""
    return estimate_enumeration_cost(row_count, rank) <= _ENUMERATION_BUDGET


def sort_by_size(ties: list[Tie]) -> list[Tie]:
    """Return `ties`, largest first."""
    return sorted(ties, key=lambda tie: -len(tie.indices))
