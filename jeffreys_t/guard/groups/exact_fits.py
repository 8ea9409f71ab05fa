"""Bounds on the largest exact fit of one design [X Z]: by search, and by certificates."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from jeffreys_t.guard.exact_fit.bounds import ExactFitBounds
from jeffreys_t.guard.exact_fit.certificates import count_modal_responses
from jeffreys_t.guard.exact_fit.points import hash_rows
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.sparse_design import SparseDesign
from jeffreys_t.guard.exact_fit.sparse_fits import find_sparse_fits
from jeffreys_t.guard.findings import EMPTY_INDICES, Singularity
from jeffreys_t.guard.rank import decompose_rank, sort_rows
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MAX_DENSE_ROW_COUNT = 50
# In spreads of the response: the distance from its limits at which a fit is inside an interval.
_INTERIOR_MARGIN = 1e-5
_MAX_COUNTED_ROWS = 2000  # Beyond this, only the feasibility of all intervals is tested.


class ExactFitSearch:
    """The exact fits of `design`, which has at least one factor.

    The threshold of each depends on the priors, so it is left for the caller to set.
    """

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
    def _fit_of_all_points(self) -> Singularity | None:
        projection = self._point_projection
        if projection and not projection.exact_mask.all():
            return None
        rank = projection.rank if projection else 0
        violation_count = _count_interval_violations(self.design, self._is_point)
        indices = np.sort(self.design.row_indices[self._is_point])
        return Singularity(0.0, violation_count, self.point_count, indices, rank)

    @property
    def perfect_fit(self) -> Singularity | None:
        """The fit that violates no observation, if there is one."""
        fit = self._fit_of_all_points
        return fit if fit and not fit.violation_count else None

    def find_largest(
        self,
        fixed_fit_indices: IndexArray,
        candidate_fits: tuple[IndexArray, ...],
        full_projection: Projection,
    ) -> Singularity:
        """Return the largest fit found, also from the rows that X fits and `candidate_fits`."""
        if self._fit_of_all_points:
            return self._fit_of_all_points
        projection = self._point_projection
        assert projection is not None
        ties = [(0, EMPTY_INDICES)]
        if self._dense_bounds:
            dense_fit = self._dense_bounds.worst_hyperplane
            ties = [(dense_fit.excess, dense_fit.exact_fit_indices)]
        seeds, known_excess = [fixed_fit_indices], ties[0][0]
        fits = find_sparse_fits(projection, full_projection, seeds, candidate_fits, known_excess)
        ties += [(fit.excess, fit.design.row_indices) for fit in fits]
        excess, indices = max(ties, key=lambda tie: tie[0])
        if projection.has_exact_rank:
            rank, violation_count = projection.rank, self._count_violations(excess, indices)
        else:
            primary_rank = projection.effect_rank - projection.border_rank
            rank = len(indices) - excess if excess else primary_rank
            violation_count = self.design.n - rank - excess
        return Singularity(0.0, violation_count, rank + excess, np.sort(indices), rank)

    def _count_violations(self, excess: int, indices: IndexArray) -> int:
        """Bound from above the observations violated by an exact fit of the rows `indices`."""
        assert self._point_projection is not None
        # Completing a basis fits more point observations, but it may violate every interval.
        count = self.design.n - self._point_projection.rank - excess
        if self.has_intervals and excess:
            exact_mask = self.design.mark_rows(indices)
            interval_count = _count_interval_violations(self.design, exact_mask)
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
        if min(self._count_modal_rows(), n - 1) <= max_count:
            return True
        ties = self._dense_bounds and self._dense_bounds.ties
        return bool(ties and ties.certify_max_count(max_count))

    def _count_modal_rows(self) -> int:
        """Count the rows that have the modal response among equal rows of [X Z]."""
        design = self.design
        columns: list[FloatArray | IndexArray] = [design.table.X]
        for factor in design.factors:
            columns += [factor.level_indices, factor.covariates]
        cells = hash_rows(np.column_stack(columns))
        return count_modal_responses(cells, design.table.y, design.tolerances)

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


def _count_interval_violations(design: SparseDesign, exact_mask: BoolArray) -> int:
    """Bound from above the intervals violated by the best fit that is exact on `exact_mask`."""
    from scipy.optimize import linprog

    observations, indices = design.observations, design.row_indices
    is_interval = ~observations.is_point[indices]
    interval_count = int(is_interval.sum())
    if not interval_count:
        return 0
    below, above = (bound[indices] / design.response_spread for bound in observations.bounds)
    is_large = design.n > _MAX_COUNTED_ROWS
    if is_large and not (exact_mask | is_interval).all():
        return interval_count
    if is_large and (is_bounded := np.isfinite(above - below)).any():
        min_norm = Projection(design.select_rows(is_bounded)).min_residual_norm
        if min_norm > np.linalg.norm(above[is_bounded]):
            return interval_count
    A, y = design.build_matrix(), design.table.y
    upper, lower = (np.flatnonzero(is_interval & np.isfinite(bound)) for bound in (above, below))
    # Minimize the sum of the violations, with one slack variable for each row if they are counted.
    slack = sparse.eye_array(design.n, 0 if is_large else design.n, format="csr")
    result = linprog(
        np.append(np.zeros(A.shape[1]), np.ones(slack.shape[1])),
        A_ub=sparse.block_array([[A[upper], -slack[upper]], [-A[lower], -slack[lower]]]),
        b_ub=np.append((y + above)[upper], -(y + below)[lower]) - _INTERIOR_MARGIN,
        A_eq=sparse.hstack([A, 0 * slack], format="csr")[np.flatnonzero(exact_mask)],
        b_eq=y[exact_mask],
        bounds=[(None, None)] * A.shape[1] + [(0, None)] * slack.shape[1],
    )
    if not result.success:
        return interval_count
    return int(np.count_nonzero(result.x[A.shape[1] :] > _INTERIOR_MARGIN / 2))
