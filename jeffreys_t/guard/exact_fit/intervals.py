"""Bounds on the number of rounded and censored observations that a hyperplane must violate."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jeffreys_t.guard.exact_fit.feasibility import maximize_margin
from jeffreys_t.guard.exact_fit.standardization import Standardizer, Table
from jeffreys_t.guard.exact_fit.subspace import AffineSubspace
from jeffreys_t.guard.rank import subsample_indices
from jeffreys_t.numerics.least_squares import update_r_factor
from jeffreys_t.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

# Budgets count operations, not time, so that a verdict is the same on every machine.
_BLOCK_BUDGET, _VERTEX_BUDGET = 20_000, 300_000
# Sample sizes, to which a multiple of the rank is added.
FEASIBILITY_SAMPLE_SIZE, _SUBSPACE_SAMPLE_SIZE, VERTEX_SAMPLE_SIZE = 1000, 500, 300
_ERROR_SAFETY_FACTOR = 1e3
STEP_RELATIVE_ERROR = 1e-12
_MIN_LOG_DETERMINANT = -20  # The equations of a vertex count as singular below this.
_JITTER, _VERTEX_TOLERANCE = 1e-6, 1e-9  # In spreads of the response.
_MAX_STEP_RATIO = 1e4  # To the least-squares step. A farther vertex is too inaccurate to test.


@dataclass(frozen=True)
class Conflict:
    """A set of observations that no single hyperplane satisfies."""

    indices: IndexArray


class Solution(NamedTuple):
    """The codimension of the set of β that satisfies some constraints, and a β in its interior."""

    codimension: int
    beta: FloatArray


class Constraints(NamedTuple):
    """The constraints `below` ≤ Xβ − y ≤ `above` on the rows of `table`."""

    table: Table
    below: FloatArray
    above: FloatArray

    def find_solution(self, may_touch: bool) -> Solution | Conflict:
        """Satisfy every row, or find a conflict. `Intervals.solve_constraints` has `may_touch`."""
        table = Table(self.table.values.copy(), self.table.error_bounds)
        below, above = self.below.copy(), self.above.copy()
        equalities = np.flatnonzero(below == above)
        while True:
            subspace = AffineSubspace(table[equalities])
            residuals, tolerance = subspace.compute_residuals(table)
            projections = table.X @ subspace.null_space
            is_free = (
                np.abs(projections).sum(axis=1)
                > 8 * table.error_bounds[:, :-1].sum(axis=1) + subspace.rank_tolerance
            )
            is_violated = (residuals + below > tolerance) | (residuals + above < -tolerance)
            if len(violated := np.flatnonzero(is_violated & ~is_free)):
                return Conflict(np.append(equalities, violated[0]))
            if not is_free.any():
                return Solution(subspace.rank, subspace.beta)
            lower, upper = (
                np.flatnonzero(is_free & np.isfinite(limit)) for limit in (below, above)
            )
            constraint_rows, limit = np.append(lower, upper), np.append(below[lower], above[upper])
            sign = np.repeat([-1.0, 1.0], [len(lower), len(upper)])
            right_sides = sign * (residuals[constraint_rows] + limit)
            binding, weights, step = maximize_margin(
                sign[:, None] * projections[constraint_rows], right_sides
            )
            binding_rows = constraint_rows[binding]
            margin = weights @ right_sides[binding] if len(binding) else math.inf
            step_errors = table.error_bounds[binding_rows, :-1] @ np.abs(subspace.null_space @ step)
            error_bound = weights @ (tolerance[binding_rows] + step_errors)
            if margin > error_bound:
                return Solution(subspace.rank, subspace.beta + subspace.null_space @ step)
            if margin < -error_bound or not may_touch:
                return Conflict(np.append(equalities, binding_rows))
            table.y[binding_rows] += limit[binding]
            below[binding_rows] = above[binding_rows] = 0
            equalities = np.union1d(equalities, binding_rows)

    def count_violations(self, betas: FloatArray, tolerance: FloatArray | float) -> IndexArray:
        """Return the number of rows that each of `betas` violates by more than `tolerance`."""
        fitted = betas @ self.table.X.T - self.table.y
        return ((fitted < self.below - tolerance) | (fitted > self.above + tolerance)).sum(axis=1)

    def find_best_vertex(self, subspace: AffineSubspace) -> FloatArray:
        """Return the step in `subspace` (least squares or a vertex) with the fewest violations."""
        table, below, above = self
        row_count, dimension = len(below), subspace.null_space.shape[1]
        residuals, projections = subspace.compute_residuals(table)[0], table.X @ subspace.null_space
        rng = np.random.default_rng(0)
        limits = np.append(residuals + below, residuals + above)
        widths = np.minimum(above - below, 1)
        limit_indices = np.flatnonzero(np.isfinite(limits) & np.append(widths > 0, widths >= 0))
        max_count = 1 + _VERTEX_BUDGET // (row_count + 10 * dimension**2 + 300)
        if math.comb(len(limit_indices), dimension) <= max_count:
            vertices = np.array([*combinations(limit_indices, dimension)], np.intp)
            vertices = vertices.reshape(-1, dimension)
        else:
            vertices = rng.choice(limit_indices, (max_count // 4 + 1, dimension))
        log_determinants = np.linalg.slogdet(projections[vertices % row_count]).logabsdet
        vertices = vertices[log_determinants > _MIN_LOG_DETERMINANT - 2 * dimension]
        # Offset each vertex inward, repeatedly if affordable: more limits may meet there.
        vertices = np.tile(vertices, (max(1, min(5, max_count // (4 * len(vertices) + 1))), 1))
        insets = np.append(widths, -widths)[vertices] * 10 ** rng.uniform(-7, -5, vertices.shape)
        right_sides = (limits[vertices] + insets)[..., None]
        steps = np.linalg.solve(projections[vertices % row_count], right_sides)[..., 0]
        # The jitter avoids shared limits, where a hyperplane would satisfy two intervals.
        jitter = _JITTER * rng.uniform(1, 2, dimension)
        steps = np.vstack([np.linalg.lstsq(projections, residuals)[0] + jitter, steps])
        steps = steps[np.abs(steps).max(axis=1) <= _MAX_STEP_RATIO * (1 + np.abs(steps[0]).max())]
        betas = subspace.beta + steps @ subspace.null_space.T
        return steps[self.count_violations(betas, _VERTEX_TOLERANCE).argmin()]


class Intervals:
    """Observations as constraints on β: an equality for a point, inequalities for an interval."""

    def __init__(self, observations: Observations, standardizer: Standardizer, rank: int) -> None:
        self.indices, self.standardizer, self.rank = np.arange(observations.n), standardizer, rank
        self.below, self.above = (
            limit / self.standardizer.spread[-1] for limit in observations.bounds
        )
        widths = self.above - self.below
        self.bounded_indices = np.flatnonzero(np.isfinite(widths))
        self.rounded_indices = self.bounded_indices[widths[self.bounded_indices] > 0]

    def _build_constraints(self, indices: IndexArray) -> Constraints:
        table = self.standardizer.build_table(indices)
        return Constraints(table, self.below[indices], self.above[indices])

    def count_disjoint_conflicts(self, indices: IndexArray, required_count: int) -> int:
        """Count disjoint infeasible blocks of the bounded rows `indices`, up to `required_count`.

        Every hyperplane violates a row of each such block. A block is infeasible if its residual
        sum of squares exceeds the sum of its squared half-widths.
        """
        p, max_count = self.rank, 0
        for block_count in (required_count, 2 * required_count):
            block_count = min(
                block_count, len(indices) // (p + 2), 1 + _BLOCK_BUDGET // (p + 1) ** 2
            )
            if block_count == 0 or max_count >= required_count:
                break
            block_size = min(len(indices) // block_count, 3 * p + 20 + 200 // block_count)
            sample = subsample_indices(indices, block_count * block_size)
            table, _, above = self._build_constraints(sample)
            blocks = table.values.reshape(block_size, block_count, -1).swapaxes(0, 1)
            if block_count == 1:  # It may be too wide for one call.
                blocks = update_r_factor(np.empty((0, p + 1)), blocks[0])[None]
            residual_norms = np.abs(np.linalg.qr(blocks, mode="r")[:, p, p])
            half_widths = above + _ERROR_SAFETY_FACTOR * table.error_bounds.sum(axis=1)
            max_norms = np.linalg.norm(half_widths.reshape(block_size, block_count), axis=0)
            max_count = max(max_count, int((residual_norms > max_norms).sum()))
        return max_count

    def solve_constraints(self, indices: IndexArray, *, may_touch: bool) -> int | Conflict:
        """Return the codimension of the set of β that satisfies rows `indices`, or a conflict.

        Point observations are equalities. If `may_touch`, so are intervals that are satisfied
        only at a limit; otherwise these are a conflict.
        """
        point_indices = indices[self.below[indices] == self.above[indices]]
        sample = np.union1d(
            point_indices, subsample_indices(indices, FEASIBILITY_SAMPLE_SIZE + 20 * self.rank)
        )
        for subset in [sample, indices] if len(sample) < len(indices) else [sample]:
            solution = self._build_constraints(subset).find_solution(may_touch)
            if isinstance(solution, Conflict):
                return Conflict(subset[solution.indices])
            codimension = solution.codimension
        return codimension

    def certify_violation_count(self, min_count: int) -> bool | None:
        """Test whether every hyperplane violates `min_count` bounded rows; None if inconclusive.

        A hyperplane that meets an interval only at a limit violates it.
        """
        if self.count_disjoint_conflicts(self.bounded_indices, min_count) >= min_count:
            return True
        # A hyperplane violates a row of each conflict, so branch on which row to exclude.
        exclusions: list[tuple[int, ...]] = [()]
        for attempt_count, excluded in enumerate(exclusions):
            if attempt_count > 4 * self.rank + 20:
                return None
            result = self.solve_constraints(
                self.bounded_indices[~np.isin(self.bounded_indices, excluded)], may_touch=False
            )
            if not isinstance(result, Conflict):
                return False
            if len(excluded) + 1 < min_count:
                exclusions += [(*excluded, row) for row in np.unique(result.indices)]
        return True

    def minimize_violations(self, exact_indices: IndexArray) -> int:
        """Search the hyperplanes through `exact_indices` for the smallest violation count."""
        sample = subsample_indices(exact_indices, 20 * self.rank + _SUBSPACE_SAMPLE_SIZE)
        subspace = AffineSubspace(self.standardizer.build_table(sample))
        other_indices = np.delete(self.indices, exact_indices)
        step = np.zeros(self.rank)
        if subspace.null_space.size and len(other_indices):
            sample = subsample_indices(other_indices, 3 * self.rank + VERTEX_SAMPLE_SIZE)
            step = subspace.null_space @ self._build_constraints(sample).find_best_vertex(subspace)
        beta, violation_count = subspace.beta + step, 0
        chunks = self.standardizer.iter_approximate_residuals(beta, other_indices)
        for indices, residuals, error_bounds in chunks:
            below, above = self.below[indices], self.above[indices]
            distances = np.maximum(residuals + below, -residuals - above)
            violation_count += (distances > error_bounds).sum()
            borderline = self._build_constraints(indices[np.abs(distances) <= error_bounds])
            _, tolerance = subspace.compute_residuals(borderline.table)
            tolerance += STEP_RELATIVE_ERROR * np.abs(borderline.table.X) @ np.abs(step)
            violation_count += borderline.count_violations(beta[None], tolerance)[0]
        return int(violation_count)
