"""Bounds on the number of rounded and censored observations that a hyperplane must violate."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jeffreys_t.guard.exact_fit.feasibility import maximize_margin
from jeffreys_t.guard.exact_fit.standardization import Standardizer
from jeffreys_t.guard.exact_fit.subspace import AffineSubspace, Table
from jeffreys_t.guard.rank import RankDecomposition, subsample_indices
from jeffreys_t.numerics.indicators import find_first_rows
from jeffreys_t.numerics.least_squares import update_r_factor
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

# Budgets count operations, not time, so that a verdict is the same on every machine.
_BLOCK_BUDGET, _VERTEX_BUDGET = 20_000, 300_000
# Sample sizes, to which a multiple of the rank is added.
_FEASIBILITY_SAMPLE_SIZE, _VERTEX_SAMPLE_SIZE = 1000, 300
_ERROR_SAFETY_FACTOR = 1e3
_STEP_RELATIVE_ERROR = 1e-12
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
    """Observations as constraints on β: an equality for a point, inequalities for an interval.

    A level of an absorbed factor has a feasible intercept if and only if each pair of its rows has
    one (Fourier–Motzkin elimination). The constraints are therefore those of contrasts.
    """

    def __init__(self, observations: Observations, decomposition: RankDecomposition) -> None:
        self.indices = np.arange(observations.n)
        self.standardizer = Standardizer(
            observations, self.indices, decomposition, observations.absorption
        )
        self.design, self.rank = self.standardizer.design, len(self.standardizer.columns)
        # The last entry is that of the origin.
        self.below, self.above = (
            np.append(limit / self.standardizer.spread[-1], 0) for limit in observations.bounds
        )
        self.widths = (self.above - self.below)[:-1]
        self.bounded_indices = np.flatnonzero(np.isfinite(self.widths))
        self.rounded_indices = self.bounded_indices[self.widths[self.bounded_indices] > 0]

    def _get_limits(self, pairs: IndexArray) -> tuple[FloatArray, FloatArray]:
        first, second = pairs.T
        return self.below[first] - self.above[second], self.above[first] - self.below[second]

    def _build_constraints(self, pairs: IndexArray) -> Constraints:
        return Constraints(self.standardizer.build_contrasts(pairs), *self._get_limits(pairs))

    def _pair_rows(self, indices: IndexArray, anchors: IndexArray) -> IndexArray:
        """Pair `indices` with their level's row in `anchors`, or else its narrowest interval."""
        free_indices = indices[self.design.mark_free_rows(indices, anchors)]
        order = free_indices[self.widths[free_indices].argsort(kind="stable")]
        anchors = np.maximum(anchors, self.design.find_anchors(order))
        pairs = self.design.pair_with_anchors(indices, anchors)
        return pairs[np.isfinite(self._get_limits(pairs)).any(axis=0)]

    def _select_disjoint_pairs(self, indices: IndexArray) -> IndexArray:
        """Return pairs of the rows `indices` that share no observation."""
        if not self.design.level_count:
            return self.standardizer.pair_rows(indices)
        levels = self.design.level_indices
        order = indices[levels[indices].argsort(kind="stable")]
        pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
        return pairs[levels[pairs[:, 0]] == levels[pairs[:, 1]]]

    def count_disjoint_conflicts(self, indices: IndexArray, required_count: int) -> int:
        """Count disjoint infeasible blocks of the bounded rows `indices`, up to `required_count`.

        Every hyperplane violates a row of each such block. A block is infeasible if its residual
        sum of squares exceeds the sum of its squared half-widths.
        """
        p, max_count, pairs = self.rank, 0, self._select_disjoint_pairs(indices)
        for block_count in (required_count, 2 * required_count):
            block_count = min(block_count, len(pairs) // (p + 2), 1 + _BLOCK_BUDGET // (p + 1) ** 2)
            if block_count == 0 or max_count >= required_count:
                break
            block_size = min(len(pairs) // block_count, 3 * p + 20 + 200 // block_count)
            sample = subsample_indices(pairs, block_count * block_size)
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
        point_indices = indices[self.widths[indices] == 0]
        anchors = self.standardizer.find_anchors(point_indices)
        free_indices = indices[self.design.mark_free_rows(indices, anchors)]
        all_pairs = self._pair_rows(indices, anchors)
        pairs = subsample_indices(all_pairs, _FEASIBILITY_SAMPLE_SIZE + 20 * self.rank)
        while True:  # Constraint generation: add the pair with the least overlap in each level.
            solution = self._build_constraints(pairs).find_solution(may_touch)
            if isinstance(solution, Conflict):
                return Conflict(np.intersect1d(pairs[solution.indices], indices))
            tight_pairs = self._find_tight_pairs(free_indices, solution.beta)
            extended = np.unique(np.vstack([pairs, all_pairs, tight_pairs]), axis=0)
            if len(extended) == len(pairs):
                break
            pairs = extended
        if len(tight_pairs) and not may_touch:
            return Conflict(np.union1d(point_indices, tight_pairs[0]))
        return solution.codimension + int((anchors >= 0).sum()) + len(tight_pairs)

    def _find_tight_pairs(self, indices: IndexArray, beta: FloatArray) -> IndexArray:
        """Return, for each level whose intercept has no open range at `beta`, the limiting rows."""
        table = self.standardizer.build_table(indices)
        residuals = table.y - table.X @ beta
        errors = table.error_bounds @ np.abs(np.append(beta, 1))
        errors += _STEP_RELATIVE_ERROR * np.abs(table.X) @ np.abs(beta)
        lower = residuals + self.below[indices] + errors
        upper = residuals + self.above[indices] - errors
        levels = self.design.level_indices[indices]
        highest, lowest = (
            find_first_rows(levels, keys.argsort(kind="stable"), self.design.level_count)
            for keys in (-lower, upper)
        )
        positions = np.column_stack([highest, lowest])[highest != lowest]
        return indices[positions[lower[positions[:, 0]] >= upper[positions[:, 1]]]]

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
                exclusions += [(*excluded, row) for row in result.indices]
        return True

    def minimize_violations(self, exact_indices: IndexArray) -> int:
        """Search the hyperplanes through `exact_indices` for the smallest violation count."""
        subspace, step = self.standardizer.solve_exact_fit(exact_indices), np.zeros(self.rank)
        anchors = self.standardizer.find_anchors(exact_indices)
        indices = np.delete(self.indices, exact_indices)
        if subspace.null_space.size and len(pairs := self._pair_rows(indices, anchors)):
            sample = subsample_indices(pairs, 3 * self.rank + _VERTEX_SAMPLE_SIZE)
            step = subspace.null_space @ self._build_constraints(sample).find_best_vertex(subspace)
        pairs = self.design.pair_with_anchors(indices, anchors)
        free_indices = indices[self.design.mark_free_rows(indices, anchors)]
        anchored_count = self._count_pair_violations(pairs, subspace, step)
        return anchored_count + self._count_free_violations(free_indices, subspace, step)

    def _count_pair_violations(
        self, pairs: IndexArray, subspace: AffineSubspace, step: FloatArray
    ) -> int:
        """Count the `pairs` that are violated at `subspace.beta` + `step`."""
        beta, (first, second) = subspace.beta + step, pairs.T
        residuals, errors = (np.append(x, 0) for x in self.standardizer.estimate_residuals(beta))
        residuals, errors = residuals[first] - residuals[second], errors[first] + errors[second]
        below, above = self._get_limits(pairs)
        distances = np.maximum(residuals + below, -residuals - above)
        borderline = self._build_constraints(pairs[np.abs(distances) <= errors])
        _, tolerance = _compute_residuals(borderline.table, subspace, step)
        return int(
            (distances > errors).sum() + borderline.count_violations(beta[None], tolerance)[0]
        )

    def _count_free_violations(
        self, indices: IndexArray, subspace: AffineSubspace, step: FloatArray
    ) -> int:
        """Count the rows `indices` that are violated at the best intercept for each level."""
        table = self.standardizer.build_table(indices)
        residuals, tolerance = _compute_residuals(table, subspace, step)
        # An interval's limit satisfies a point, but not another interval that only touches it.
        margins = np.where(self.widths[indices] == 0, 3 * tolerance, -tolerance)
        lower = residuals + self.below[indices] - margins
        upper = np.maximum(lower, residuals + self.above[indices] + margins)
        # Sweep over the limits of each level, counting the intervals that are open.
        levels = np.tile(self.design.level_indices[indices], 2)
        order = np.lexsort([np.append(lower, upper), levels])
        overlaps = np.repeat([1, -1], len(indices))[order].cumsum()
        starts = np.flatnonzero(np.diff(levels[order], prepend=-1))
        return len(indices) - int(np.maximum.reduceat(overlaps, starts).sum())


def _compute_residuals(
    table: Table, subspace: AffineSubspace, step: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the residuals of `table` at `subspace.beta` + `step`, and their error bounds."""
    residuals, errors = subspace.compute_residuals(table)
    step_errors = _STEP_RELATIVE_ERROR * np.abs(table.X) @ np.abs(step)
    return residuals - table.X @ step, errors + step_errors
