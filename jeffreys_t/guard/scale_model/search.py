"""The search for singularities of a scale model, which bounds ν* from below."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import combinations

import numpy as np

from jeffreys_t.guard.constant_scale import ConstantScaleRule
from jeffreys_t.guard.exact_fit.bounds import ExactFitBounds
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.sparse_design import SparseDesign
from jeffreys_t.guard.exact_fit.sparse_fits import is_rounded_perfect_fit
from jeffreys_t.guard.findings import EMPTY_INDICES, Singularity
from jeffreys_t.guard.rank import decompose_rank, project_rows
from jeffreys_t.guard.scale_model.directions import DirectionEvaluator
from jeffreys_t.guard.scale_model.linear_program import MAX_EXACT_ROW_COUNT, optimize_direction
from jeffreys_t.guard.scale_model.scale_space import ScaleSpace, split_levels
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import FloatArray, IndexArray

MAX_UNION_LEVEL_COUNT = 4  # Every union of this many levels is searched.
# Beyond `MAX_EXACT_ROW_COUNT` rows, a smaller increase of ν* is within the margin of `nu_min`.
_NEGLIGIBLE_THRESHOLD = 0.03
_SMALL_CORE_COUNT, _LARGE_CORE_COUNT = 10, 3  # Exact fits to pass to the linear program.
_MAX_LEVERAGE_ROW_COUNT = 5
_MIN_PROGRAM_NU, _NORMAL_PROGRAM_NU = 1e-3, 100.0
_MAX_ENUMERATED_BASIS_COUNT = 100


class SingularitySearch:
    """The singularities of `spec`, whose X and W have passed the tests of rank.

    Normal errors need only those with an infinite threshold.
    """

    def __init__(
        self,
        spec: RegressionSpec,
        beta_is_proper: bool = False,
        candidate_fits: tuple[IndexArray, ...] = (),
    ) -> None:
        assert spec.observations.scale_design is not None
        self.spec, self.beta_is_proper, self.candidate_fits = spec, beta_is_proper, candidate_fits
        self.space, self.n = ScaleSpace(spec.observations.scale_design), spec.observations.n
        self.all_indices, self._is_small = np.arange(self.n), self.n <= MAX_EXACT_ROW_COUNT
        self._bounds_by_rows: dict[bytes, ExactFitBounds] = {}
        self._max_threshold = 0.0
        self.rank = self.get_bounds(self.all_indices).decomposition.rank

    def get_bounds(self, indices: IndexArray) -> ExactFitBounds:
        """Return the exact fits of the rows `indices`, in increasing order, taken alone."""
        key = indices.tobytes()
        if key not in self._bounds_by_rows:
            fits = (np.flatnonzero(np.isin(indices, fit)) for fit in self.candidate_fits)
            candidate_fits = tuple(fit for fit in fits if len(fit))
            rule = ConstantScaleRule(self.spec.select_rows(indices), candidate_fits=candidate_fits)
            self._bounds_by_rows[key] = rule.exact_fit_bounds
        return self._bounds_by_rows[key]

    def has_perfect_fit(self, level: IndexArray) -> bool:
        """Return whether a hyperplane fits all rows of `level`, to their recorded precision."""
        if self.get_bounds(level).perfect_fit:
            return True
        return len(level) < self.n and is_rounded_perfect_fit(
            self._projection, np.isin(self._projection.design.row_indices, level)
        )

    @cached_property
    def _projection(self) -> Projection:
        decomposition = self.get_bounds(self.all_indices).decomposition
        design = SparseDesign.from_observations(self.spec.observations, decomposition)
        return Projection(design.select_columns(()))

    def is_separable(self, levels: list[IndexArray]) -> bool:
        """Return whether each of `levels` has its own coefficients."""
        return sum(self.get_bounds(level).decomposition.rank for level in levels) == self.rank

    @cached_property
    def singularities(self) -> list[Singularity]:
        """Those with ν* > 0, highest first. The search stops at an infinite ν*."""
        singularities = []
        for singularity in self._generate_singularities():
            if singularity.threshold > 0:
                singularities.append(singularity)
            self._max_threshold = max(self._max_threshold, singularity.threshold)
            if self._max_threshold == math.inf:
                break
        return sorted(singularities, key=lambda singularity: -round(singularity.threshold, 9))

    @cached_property
    def levels_by_factor(self) -> list[list[IndexArray]]:
        return [split_levels(codes) for codes in self.space.factors]

    @cached_property
    def _evaluator(self) -> DirectionEvaluator:
        decomposition = self.get_bounds(self.all_indices).decomposition
        return DirectionEvaluator(self.spec.observations, decomposition, self.beta_is_proper)

    @property
    def _target_threshold(self) -> float:
        """The ν* that a further singularity must exceed to change the result."""
        if not self.spec.family.has_heavy_tails:
            return _NORMAL_PROGRAM_NU
        return self._max_threshold + (1e-6 if self._is_small else _NEGLIGIBLE_THRESHOLD)

    def _generate_singularities(self) -> Iterator[Singularity]:
        levels = sorted((level for levels in self.levels_by_factor for level in levels), key=len)
        for level in levels:
            yield from self._test_level(level)
        if self.spec.family.has_heavy_tails:
            yield from map(self._find_worst_hyperplane, [self.all_indices, *levels])
            for codes, factor in zip(self.space.factors, self.levels_by_factor, strict=True):
                if not self.is_separable(factor):
                    yield from self._search_unions(codes, factor)
        if not self.space.is_factor:
            yield from self._search_directions(levels)

    def _test_level(self, level: IndexArray) -> Iterator[Singularity]:
        """Yield the singularities at which the σ of `level` alone goes to infinity or to 0."""
        if self.spec.observations.censored is not None:
            direction = -np.isin(self.all_indices, level).astype(float)
            yield self._evaluator.evaluate_direction(EMPTY_INDICES, direction).singularity
        if self.has_perfect_fit(level):
            yield Singularity(math.inf, 0, exact_fit_indices=level, shrinking_indices=level)

    def _find_worst_hyperplane(self, indices: IndexArray) -> Singularity:
        """Return the worst singularity at which the σ of the rows `indices` goes to 0."""
        hyperplane = self.get_bounds(indices).worst_hyperplane
        return Singularity(
            hyperplane.threshold,
            hyperplane.violation_count,
            exact_fit_indices=indices[hyperplane.exact_fit_indices],
            shrinking_indices=indices,
        )

    def _search_unions(self, codes: IndexArray, levels: list[IndexArray]) -> Iterator[Singularity]:
        """Yield singularities of unions of `levels`, which share coefficients."""
        hyperplanes = [self.get_bounds(level).worst_hyperplane for level in levels]
        odds = np.array([h.exact_fit_count / h.violation_count for h in hyperplanes])
        order = np.argsort(-odds, kind="stable")
        # A level lowers the ν* of any union whose ν* exceeds the level's odds of an exact fit.
        active = [levels[g] for g in order if odds[g] > self._target_threshold]
        for size in range(2, MAX_UNION_LEVEL_COUNT + 1):
            for union in combinations(order[:MAX_UNION_LEVEL_COUNT], size):
                if odds[union[-1]] > self._target_threshold:
                    yield self._find_worst_hyperplane(merge_levels([levels[g] for g in union]))
        if len(active) <= MAX_UNION_LEVEL_COUNT:
            return
        subsets = [self.all_indices, merge_levels(active), *active[: 2 * MAX_UNION_LEVEL_COUNT]]
        for singularity in map(self._find_worst_hyperplane, subsets):
            yield singularity
            if len(singularity.exact_fit_indices):
                yield self._select_best_union(codes, singularity.exact_fit_indices)

    def _select_best_union(self, codes: IndexArray, tied_indices: IndexArray) -> Singularity:
        """Return the singularity of the levels that the hyperplane of `tied_indices` fits best."""
        core, sizes = self._evaluator.extend_exact_fit(tied_indices), np.bincount(codes)
        fit_counts = np.bincount(codes[core], minlength=len(sizes))
        order = np.argsort(-fit_counts / sizes, kind="stable")
        violation_counts = np.cumsum((sizes - fit_counts)[order]).clip(min=1)
        thresholds = (np.cumsum(fit_counts[order]) - self.rank) / violation_counts
        direction = np.isin(codes, order[: thresholds.argmax() + 1]).astype(float)
        return self._evaluator.evaluate_direction(core, direction).singularity

    def _search_directions(self, levels: list[IndexArray]) -> Iterator[Singularity]:
        """Yield the solutions of the linear program, for high-leverage rows and for ties."""
        space, evaluator = self.space, self._evaluator
        if len(uncensored := np.flatnonzero(evaluator.growth_costs)) < self.n:
            for v in project_rows(space.W, decompose_rank(space.W, uncensored).null_space).T:
                for direction in (v, -v):  # Only censored rows change their σ.
                    yield evaluator.evaluate_direction(EMPTY_INDICES, direction).singularity
        # Without ties, v ≥ 0 must vanish in all but `rank` rows, which needs such a leverage.
        order = np.argsort(-space.leverages.round(9), kind="stable")[:_MAX_LEVERAGE_ROW_COUNT]
        if self.rank and not space.certify_support_size(self.rank + 1):
            for index in order[space.leverages[order] * self.rank > 1 - 1e-9]:
                yield from optimize_direction(space, evaluator, np.array([index]), 1.0)
        for core in self._select_cores(levels):
            if self._can_exceed_target(len(core)):
                nu = max(self._target_threshold, _MIN_PROGRAM_NU)
                yield from optimize_direction(space, evaluator, core, nu)

    def _can_exceed_target(self, core_size: int) -> bool:
        """Return whether the leverages allow an exact fit of `core_size` rows to raise ν*."""
        violation_count = self.space.effective_row_count - core_size - self.rank
        return core_size > min(self._target_threshold, 1) * violation_count

    def _select_cores(self, levels: list[IndexArray]) -> list[IndexArray]:
        """Return the distinct exact fits that have the most leverage in W."""
        max_count = _SMALL_CORE_COUNT if self._is_small else _LARGE_CORE_COUNT
        cores = {core.tobytes(): core for core in self._generate_cores(levels, max_count)}
        leverages = self.space.leverages
        # The rows of a basis add nothing to the rate, so the largest leverage is not counted.
        scores = {key: leverages[c].sum() - leverages[c].max() for key, c in cores.items()}
        return [cores[key] for key in sorted(cores, key=lambda k: -round(scores[k], 9))[:max_count]]

    def _generate_cores(self, levels: list[IndexArray], max_count: int) -> Iterator[IndexArray]:
        """Yield the ties of all rows, of `levels` and of the ends of each continuous column."""
        subsets, extend = [self.all_indices, *levels], self._evaluator.extend_exact_fit
        for end_size in (self.rank + 2, 2 * self.rank + 4):
            if end_size < self.n and self._can_exceed_target(end_size):
                for column in self.space.continuous_columns:
                    subsets += select_ends(column, end_size)
        for indices in subsets:
            if search := self.get_bounds(indices).ties:
                for tie in search.find_largest(max_count) + search.find_duplicate_ties():
                    yield extend(indices[tie.core])
        point_indices = np.flatnonzero(self.spec.observations.is_point)
        if self.rank and math.comb(len(point_indices), self.rank) <= _MAX_ENUMERATED_BASIS_COUNT:
            bases = self._evaluator.list_bases(point_indices)
            yield from (core for core in map(extend, bases) if len(core) > self.rank)


def select_ends(column: FloatArray, row_count: int) -> list[IndexArray]:
    """Return the indices of the `row_count` smallest and of the largest values of `column`."""
    order = np.argsort(column, kind="stable")
    return [np.sort(order[:row_count]), np.sort(order[-row_count:])]


def merge_levels(levels: list[IndexArray]) -> IndexArray:
    """Return the row indices of the union of `levels`, in increasing order."""
    return np.sort(np.concatenate(levels))
