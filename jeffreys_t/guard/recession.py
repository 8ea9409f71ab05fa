"""Directions of recession: β diverges, and mainly censored observations constrain it.

Let β diverge in a cone of k dimensions that changes the fitted values of j uncensored observations
and violates m censored ones. At distance t the volume grows like t^k and the likelihood decays like
t^−(j + ν(j + m)), so the mass is infinite unless ν > (k − j)/(j + m).

A `slopes` array has a row for each censored observation and a column for each direction: the
derivative of its fitted value, signed so that a negative entry violates the censoring.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.rank import (
    RankDecomposition,
    decompose_rank,
    project_rows,
    sort_by_pivoting,
    subsample_indices,
)
from jeffreys_t.numerics.indicators import compute_level_means
from jeffreys_t.numerics.least_squares import orthonormalize_columns
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

# Limits on the search. A budget is a number of array elements.
_MAX_PIVOT_ROWS, _MAX_RANDOM_BASES, _MAX_AXIS_PAIRS = 20, 20, 30
_BASIS_BUDGET, _ANGLE_BUDGET = 100_000, 200_000
_ZERO_SLOPE_TOLERANCE = 1e-7  # Relative to the largest slope of an observation.
_ANGLE_DECIMALS, _MIN_ANGLE = 9, 1e-8
_SOLVER_TOLERANCE = _LEVERAGE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class _CandidateCone:
    slopes: FloatArray  # In one direction in the interior of the cone.
    dimension: int
    uncensored_indices: tuple[int, ...] = ()  # Those whose fitted values change.

    @property
    def violation_count(self) -> int:
        return int((self.slopes < 0).sum()) + len(self.uncensored_indices)

    @property
    def threshold(self) -> float:
        if not self.violation_count:
            return math.inf
        return (self.dimension - len(self.uncensored_indices)) / self.violation_count


def find_worst_recession_cone(
    observations: Observations, uncensored_indices: IndexArray, decomposition: RankDecomposition
) -> Singularity:
    """Search for the cone with the highest ν*.

    X has full rank, and `decomposition` is that of its rank-deficient `uncensored_indices`.
    """
    X, sides = observations.X, np.asarray(observations.censored)
    row_indices, absorption = np.flatnonzero(sides), observations.absorption
    projections = project_rows(X[row_indices], decomposition.null_space)
    is_changed = projections.any(axis=1)
    row_indices = row_indices[is_changed]
    signs = sides[row_indices, None]
    slopes = _equilibrate_rows(signs * projections[is_changed])
    nullity = slopes.shape[1]
    basis = sort_by_pivoting(slopes)[:nullity]
    worst = max(_generate_cones(slopes, basis), key=lambda cone: cone.threshold)
    pivot_indices = _find_pivot_rows(observations, decomposition) if worst.violation_count else []
    for pivot in pivot_indices[:_MAX_PIVOT_ROWS]:
        null_basis = decompose_rank(
            X, uncensored_indices[uncensored_indices != pivot], absorption
        ).null_space
        if null_basis.shape[1] > nullity:
            extended = _equilibrate_rows(project_rows(X[np.append(row_indices, pivot)], null_basis))
            axes = signs * _change_basis(extended, np.append(basis, len(row_indices)))[:-1]
            cones = [
                _CandidateCone(_minimize_violations(axes[:, [j, -1]]), 2, (pivot,))
                for j in _find_overlapping_axes(axes)
            ]
            worst = max([worst, *cones], key=lambda cone: cone.threshold)
    changed_indices = np.union1d(
        row_indices[worst.slopes != 0], np.array(worst.uncensored_indices, np.intp)
    )
    unchanged_indices = np.setdiff1d(np.append(uncensored_indices, row_indices), changed_indices)
    null_space = decompose_rank(X, unchanged_indices, absorption).null_space
    return Singularity(
        worst.threshold,
        worst.violation_count,
        diverging_indices=changed_indices,
        diverging_columns=np.flatnonzero(null_space.any(axis=1)),
    )


def _equilibrate_rows(slopes: FloatArray) -> FloatArray:
    """Scale each row of `slopes` to a maximum absolute value of 1."""
    return slopes / np.abs(slopes).max(axis=1, keepdims=True).clip(min=1e-300)


def _change_basis(slopes: FloatArray, basis: IndexArray) -> FloatArray:
    """Express `slopes` in its rows `basis`, which gives each level of a factor separate axes."""
    axes = slopes @ np.linalg.pinv(slopes[basis])
    tolerance = _ZERO_SLOPE_TOLERANCE * np.abs(axes).max(axis=1, keepdims=True)
    return np.where(np.abs(axes) > tolerance, axes, 0)


def _generate_cones(slopes: FloatArray, basis: IndexArray) -> Iterator[_CandidateCone]:
    """Yield cones that change no uncensored fit, including one with no violation if any exists."""
    axes, nullity = _change_basis(slopes, basis), len(basis)
    yield from (_CandidateCone(sign * axis, 1) for axis in axes.T for sign in (1, -1))
    if (np.count_nonzero(axes, axis=1) == 1).all():
        return
    if (feasible_slopes := _find_feasible_direction(axes)).any():
        yield _CandidateCone(feasible_slopes, 1)
        return
    rng = np.random.default_rng(0)
    for _ in range(1 + min(_MAX_RANDOM_BASES, _BASIS_BUDGET // (slopes.size * nullity))):
        is_nonzero = axes != 0
        overlaps = (is_nonzero.T @ is_nonzero).astype(bool)
        pairs = (pair for pair in combinations(range(nullity), 2) if overlaps[pair])
        for pair in islice(pairs, _MAX_AXIS_PAIRS):
            yield _CandidateCone(_minimize_violations(axes[:, list(pair)]), 2)
        for axis_mask in np.unique(overlaps, axis=0):  # These cones satisfy their basis rows.
            dimension = int(axis_mask.sum())
            yield _CandidateCone(axes[:, axis_mask] @ rng.uniform(1, 2, dimension), dimension)
        reweighted = slopes * rng.uniform(0.01, 1, (len(slopes), 1)) ** 2
        axes = _change_basis(slopes, sort_by_pivoting(reweighted)[:nullity])


def _find_overlapping_axes(axes: FloatArray) -> IndexArray:
    """Return the columns of `axes` that share a nonzero row with the last column."""
    return np.flatnonzero(axes[axes[:, -1] != 0, :-1].any(axis=0))


def _minimize_violations(axis_pair: FloatArray) -> FloatArray:
    """Return the slopes in the open cone spanned by `axis_pair` with the fewest violations."""
    active_rows = axis_pair[axis_pair.any(axis=1)]
    edges = np.arctan2(active_rows[:, 1], active_rows[:, 0]) + np.pi / 2
    edges = np.unique(np.append(edges % np.pi, 0).round(_ANGLE_DECIMALS))
    is_open = np.diff(edges, append=np.pi) > _MIN_ANGLE
    midpoints = (edges + np.append(edges[1:], np.pi))[is_open] / 2
    angles = midpoints[
        subsample_indices(np.arange(len(midpoints)), 1 + _ANGLE_BUDGET // len(active_rows))
    ]
    directions = np.array([np.cos(angles), np.sin(angles)])
    directions = np.hstack([directions, -directions])
    return axis_pair @ directions[:, (active_rows @ directions < 0).sum(axis=0).argmin()]


def _find_feasible_direction(axes: FloatArray) -> FloatArray:
    """Return the slopes in a direction with no violation, or zeros if there is none."""
    from scipy.optimize import linprog

    constraints = -np.unique(axes, axis=0)
    solution = linprog(
        constraints.sum(axis=0), constraints, np.zeros(len(constraints)), bounds=(0, 1)
    ).x
    slopes = axes @ solution
    # The feasible set is a cone, so a nonzero optimum attains the bound 1.
    return np.where((slopes > _SOLVER_TOLERANCE) & (solution.max() > 0.5), slopes, 0)


def _find_pivot_rows(observations: Observations, decomposition: RankDecomposition) -> list[int]:
    """Return the rows of `decomposition` with leverage 1, whose removal may lower the rank."""
    indices, columns = decomposition.spanning_indices, decomposition.columns
    if (absorption := observations.absorption) is None:
        X, leverages = observations.X[np.ix_(indices, columns)], np.zeros(len(indices))
    else:
        levels = absorption.level_indices[indices]
        X = absorption.other_X[indices][:, np.isin(absorption.other_columns, columns)]
        X -= compute_level_means(X, levels, np.ones(len(indices)))[levels]
        leverages = 1 / np.bincount(levels)[levels]
    leverages += np.square(orthonormalize_columns(X)).sum(axis=1)
    return indices[leverages > 1 - _LEVERAGE_TOLERANCE].tolist()
