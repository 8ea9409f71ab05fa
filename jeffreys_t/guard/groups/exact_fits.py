"""Bounds on the largest exact fit of one design [X Z]: by search, and by certificates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jeffreys_t.guard.exact_fit.bounds import EMPTY_INDICES, ExactFitBounds
from jeffreys_t.guard.exact_fit.points import hash_rows
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.sparse_clusters import find_rounded_fits
from jeffreys_t.guard.exact_fit.sparse_design import SparseDesign
from jeffreys_t.guard.exact_fit.sparse_search import confirm_exact_rows, find_exact_rows
from jeffreys_t.guard.groups.intervals import count_violations
from jeffreys_t.guard.rank import decompose_rank, sort_rows
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_DENSE_ROW_COUNT = 50


@dataclass(frozen=True, eq=False)
class ExactFit:
    """Coefficients and effects that fit `rank` + `excess` point observations exactly.

    `indices` may omit observations that are fitted only because they add to the rank.
    """

    rank: int
    excess: int
    violation_count: int
    indices: IndexArray

    @classmethod
    def from_bounds(cls, bounds: ExactFitBounds) -> ExactFit:
        """Return the worst hyperplane of a dense design."""
        hyperplane = bounds.worst_hyperplane
        excess = hyperplane.exact_fit_count - bounds.rank
        return cls(
            bounds.rank, excess, int(hyperplane.violation_count), hyperplane.exact_fit_indices
        )


class ExactFitSearch:
    """The exact fits of `design`, which has at least one factor."""

    def __init__(self, design: SparseDesign) -> None:
        self.design = design
        self._is_point = design.observations.is_point[design.row_indices]
        self.point_count = int(self._is_point.sum())
        self.has_intervals = self.point_count < design.n

    @cached_property
    def projection(self) -> Projection:
        """The projection of all rows, whatever their rounding or censoring."""
        return Projection(self.design)

    @cached_property
    def _point_projection(self) -> Projection | None:
        if not self.has_intervals:
            return self.projection
        return Projection(self.design.select_rows(self._is_point)) if self.point_count else None

    @cached_property
    def _fit_of_all_points(self) -> ExactFit | None:
        projection = self._point_projection
        if projection and not projection.exact_mask.all():
            return None
        rank = projection.rank if projection else 0
        violation_count = count_violations(self.design, self._is_point)
        indices = np.sort(self.design.row_indices[self._is_point])
        return ExactFit(rank, self.point_count - rank, violation_count, indices)

    @property
    def perfect_fit(self) -> ExactFit | None:
        """The fit that violates no observation, if there is one."""
        fit = self._fit_of_all_points
        return fit if fit and not fit.violation_count else None

    def find_largest(
        self,
        fixed_fit_indices: IndexArray,
        candidate_fits: tuple[IndexArray, ...],
        full_projection: Projection,
    ) -> ExactFit:
        """Return the largest fit found, also from the rows that X fits and `candidate_fits`."""
        if self._fit_of_all_points:
            return self._fit_of_all_points
        projection = self._point_projection
        assert projection is not None
        points = projection.design
        seed = np.isin(points.row_indices, fixed_fit_indices)
        results = [find_exact_rows(projection, [seed] if seed.any() else [])]
        results += [
            confirm_exact_rows(points, np.isin(points.row_indices, indices))
            for indices in candidate_fits
        ]
        ties = [(0, EMPTY_INDICES)]
        ties += [(r.design.n - r.rank, r.design.row_indices) for r in results if r]
        if self._dense_bounds:
            dense_fit = ExactFit.from_bounds(self._dense_bounds)
            ties.append((dense_fit.excess, dense_fit.indices))
        exact_excess = max(tie[0] for tie in ties)
        rounded_fits = find_rounded_fits(projection, full_projection, candidate_fits, exact_excess)
        ties += [(fit.design.n - fit.rank, fit.design.row_indices) for fit in rounded_fits]
        excess, indices = max(ties, key=lambda tie: tie[0])
        if not projection.has_exact_rank:
            rank = (
                len(indices) - excess if excess else projection.effect_rank - projection.border_rank
            )
            return ExactFit(rank, excess, self.design.n - rank - excess, np.sort(indices))
        return ExactFit(
            projection.rank, excess, self._count_violations(excess, indices), np.sort(indices)
        )

    def _count_violations(self, excess: int, indices: IndexArray) -> int:
        """Bound from above the observations violated by an exact fit of the rows `indices`."""
        assert self._point_projection is not None
        # Completing a basis fits more point observations, but it may violate every interval.
        count = self.design.n - self._point_projection.rank - excess
        if self.has_intervals and excess:
            exact_mask = np.isin(self.design.row_indices, indices)
            interval_count = count_violations(self.design, exact_mask)
            count = min(count, self.point_count - len(indices) + interval_count)
        return max(count, 1)

    def certify_threshold(self, nu: float, harmless_count: float) -> bool:
        """Try to prove that s − `harmless_count` < `nu`·(n − s) for the largest exact fit s."""
        if self.has_intervals or not (
            self.projection.min_residual_norm and self.projection.has_exact_rank
        ):
            return False
        n = self.design.n
        max_count = int(np.ceil((nu * n + harmless_count) / (1 + nu))) - 1
        if n - max(self._count_cell_violations(), 1) <= max_count:
            return True
        ties = self._dense_bounds and self._dense_bounds.ties
        return bool(ties and ties.certify_max_count(max_count))

    def _count_cell_violations(self) -> int:
        """Count the rows that differ from the modal response among equal rows of [X Z]."""
        design = self.design
        columns: list[FloatArray | IndexArray] = [design.table.X]
        for factor in design.factors:
            columns += [factor.level_indices, factor.covariates]
        cells = hash_rows(np.column_stack(columns))
        order = np.lexsort([design.table.y, cells])
        is_new_cell = np.append(True, np.diff(cells[order]) != 0)
        max_gaps = 2 * np.maximum(design.tolerances[order][1:], design.tolerances[order][:-1])
        is_new_value = is_new_cell | np.append(True, np.diff(design.table.y[order]) > max_gaps)
        run_lengths = np.diff(np.flatnonzero(is_new_value), append=design.n)
        modal_counts = np.maximum.reduceat(run_lengths, np.flatnonzero(is_new_cell[is_new_value]))
        return design.n - int(modal_counts.sum())

    @cached_property
    def _dense_bounds(self) -> ExactFitBounds | None:
        """The search for fixed effects, which is exhaustive on the smallest designs."""
        design, observations = self.design, self.design.observations
        if self.has_intervals or not design.n == observations.n <= _MAX_DENSE_ROW_COUNT:
            return None
        Z = np.hstack([factor.build_matrix().toarray() for factor in design.factors])
        X = np.hstack([observations.X, Z[design.row_indices.argsort()][:, Z.any(axis=0)]])
        indices = sort_rows(X, observations.adjusted_response)
        dense = replace(observations, X=X, groups=())
        return ExactFitBounds(dense, indices, decompose_rank(X, indices), 0.0, ())
