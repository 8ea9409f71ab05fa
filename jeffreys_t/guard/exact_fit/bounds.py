"""Bounds on the propriety threshold ν*: from below by search, and from above by certificates.

As σ → 0, the hyperplanes that fit s point observations, satisfy k independent equations and violate
m observations give log σ a density proportional to σ^(b + k − s + νm), where the prior's is σ^b.
Propriety therefore requires ν > (s − k − b)/m.
"""

import math
from functools import cached_property

import numpy as np

from jeffreys_t.guard.exact_fit.intervals import Conflict, Intervals
from jeffreys_t.guard.exact_fit.points import PointRows
from jeffreys_t.guard.exact_fit.ties import Tie, TieSearch, is_enumerable, sort_by_size
from jeffreys_t.guard.findings import EMPTY_INDICES, Singularity
from jeffreys_t.guard.rank import RankDecomposition, decompose_rank
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import IndexArray

THRESHOLD_TOLERANCE = 1e-12  # Thresholds are ratios of small numbers, so closer values are equal.
_CANDIDATE_COUNT = 3  # Hyperplanes to confirm from each search.
_SMALL_SAMPLE_SIZE, _SMALL_SAMPLE_CANDIDATE_COUNT = 100, 10


class ExactFitBounds:
    """The exact fits of one data set, for a prior on log σ proportional to σ^b near σ = 0."""

    def __init__(
        self,
        observations: Observations,
        sorted_indices: IndexArray,
        decomposition: RankDecomposition,
        log_sigma_exponent: float,
        candidate_fits: tuple[IndexArray, ...],
    ) -> None:
        self.observations, self.decomposition = observations, decomposition
        self.log_sigma_exponent = log_sigma_exponent
        indices = sorted_indices[observations.is_point[sorted_indices]]
        self.point_count, self.has_intervals = len(indices), len(indices) < observations.n
        point_decomposition = (
            decompose_rank(observations.X, indices, observations.absorption)
            if self.has_intervals
            else decomposition
        )
        self.rank = point_decomposition.rank
        self.ties: TieSearch | None = None
        if len(indices):
            # The enumeration of every hyperplane needs the factor's columns.
            absorption = None if is_enumerable(len(indices), self.rank) else observations.absorption
            points = PointRows(observations, indices, point_decomposition, absorption)
            self.ties = TieSearch(points, candidate_fits)

    @cached_property
    def intervals(self) -> Intervals:
        return Intervals(self.observations, self.decomposition)

    @cached_property
    def perfect_fit(self) -> Singularity | None:
        """A hyperplane that violates no observation and implies impropriety for every ν, if any."""
        min_excess = self.log_sigma_exponent - THRESHOLD_TOLERANCE
        if self.point_count - self.rank < min_excess or (self.ties and not self.ties.fits_all):
            return None
        equation_count: int | Conflict = self.rank
        if self.has_intervals:
            intervals = self.intervals
            if intervals.count_disjoint_conflicts(intervals.bounded_indices, 1):
                return None
            may_touch = self.point_count - self.rank - 1 >= min_excess
            equation_count = intervals.solve_constraints(intervals.indices, may_touch=may_touch)
        if isinstance(equation_count, Conflict) or self.point_count - equation_count < min_excess:
            return None
        indices = np.sort(self.ties.points.indices) if self.ties else EMPTY_INDICES
        return Singularity(math.inf, 0, self.point_count, indices, self.rank)

    @cached_property
    def worst_hyperplane(self) -> Singularity:
        """The hyperplane with the highest threshold found, given that there is no perfect fit."""
        if self.ties and not self.has_intervals:
            largest = self.ties.find_largest(_CANDIDATE_COUNT)
            indices = largest[0].indices if largest else EMPTY_INDICES
            return self._build_hyperplane(indices, self.point_count - max(len(indices), self.rank))
        ties: list[Tie] = []
        if self.ties:  # A smaller tie has a higher threshold if it violates fewer intervals.
            if self.point_count < _SMALL_SAMPLE_SIZE:
                ties = self.ties.find_largest(_SMALL_SAMPLE_CANDIDATE_COUNT)
                ties += self.ties.find_duplicate_ties()
            else:
                ties = self.ties.find_largest(_CANDIDATE_COUNT)
        hyperplanes: list[Singularity] = []
        for tie in sort_by_size(ties):
            if len(tie.indices) <= self.rank:
                break
            worst_case = self._build_hyperplane(tie.indices, self.point_count - len(tie.indices))
            thresholds = [hyperplane.threshold for hyperplane in hyperplanes]
            if len(thresholds) >= _CANDIDATE_COUNT and worst_case.threshold <= max(thresholds):
                break  # Its threshold is no higher even if it violates no interval.
            violation_count = self.intervals.minimize_violations(tie.core)
            hyperplanes.append(self._build_hyperplane(tie.indices, violation_count))
        if self.log_sigma_exponent < 0 or not hyperplanes:
            violation_count = self.observations.n - self.decomposition.rank
            if self.log_sigma_exponent < 0:  # Otherwise the threshold is ≤ 0 for any count.
                violation_count = min(
                    violation_count, self.intervals.minimize_violations(EMPTY_INDICES)
                )
            hyperplanes.append(self._build_hyperplane(EMPTY_INDICES, violation_count))
        return max(hyperplanes, key=lambda hyperplane: hyperplane.threshold)

    def _build_hyperplane(self, indices: IndexArray, violation_count: int) -> Singularity:
        exact_fit_count, violation_count = max(len(indices), self.rank), max(violation_count, 1)
        indices = indices if exact_fit_count > self.rank else EMPTY_INDICES
        excess = exact_fit_count - self.rank - self.log_sigma_exponent
        threshold = excess / violation_count if abs(excess) > THRESHOLD_TOLERANCE else 0.0
        return Singularity(threshold, violation_count, exact_fit_count, indices, self.rank)

    def compute_max_exact_count(self, nu: float, interval_violation_count: int = 0) -> int:
        """Return the largest exact fit that leaves the posterior proper for every ν ≥ `nu`."""
        harmless_count = self.rank + self.log_sigma_exponent
        bound = (nu * (self.point_count + interval_violation_count) + harmless_count) / (1 + nu)
        one_violation_bound = harmless_count + nu
        return max(
            math.floor(harmless_count + THRESHOLD_TOLERANCE),
            math.ceil(max(bound, one_violation_bound) * (1 - THRESHOLD_TOLERANCE)) - 1,
        )

    def certify_threshold(self, nu: float) -> bool:
        """Try to prove that every positive threshold is less than `nu`."""
        if self.certify_max_count(self.compute_max_exact_count(nu)):
            return True
        if not (self.has_intervals and nu > 0 and len(self.intervals.rounded_indices)):
            return False
        required_count = (
            math.floor((self.point_count - self.rank - self.log_sigma_exponent) / nu) + 2
        )
        violation_count = self.intervals.count_disjoint_conflicts(
            self.intervals.rounded_indices, required_count
        )
        return violation_count > 0 and self.certify_max_count(
            self.compute_max_exact_count(nu, violation_count)
        )

    def certify_max_count(self, max_count: int) -> bool:
        """Try to prove that no hyperplane fits more than `max_count` point observations."""
        if max_count < self.worst_hyperplane.exact_fit_count:
            return False
        return self.ties is None or self.ties.certify_max_count(max_count)

    def certify_violation_count(self, min_count: int) -> bool | None:
        """Test whether every hyperplane violates `min_count` uncensored rows, ignoring ties.

        Return None if the search is inconclusive.
        """
        if self.point_count - self.rank >= min_count:
            return True
        return self.intervals.certify_violation_count(min_count) if self.has_intervals else False
