"""The linear program for the direction of log σ with the highest ν* at one exact fit."""

import math
from collections.abc import Iterator

import numpy as np

from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.scale_model.directions import DirectionEvaluator
from jeffreys_t.guard.scale_model.scale_space import ScaleSpace
from jeffreys_t.utils.typing import FloatArray, IndexArray

# Beyond this many rows the program has a weighted sample. Each solution is evaluated on all rows.
MAX_EXACT_ROW_COUNT = 300
_MAX_EXACT_ITERATIONS, _MAX_SAMPLED_ITERATIONS = 15, 4
_NU_INCREMENT = 1e-6  # Relative. At ν* itself, the last direction would still be optimal.
_COST_TOLERANCE = 1e-7


def optimize_direction(
    space: ScaleSpace, evaluator: DirectionEvaluator, core: IndexArray, nu: float
) -> Iterator[Singularity]:
    """Yield singularities at the exact fit `core`, in search of one whose ν* exceeds `nu`.

    Each iteration adds the greedy basis of `core` as a cut, completes that basis by the rows with
    the largest v, and raises ν to the last ν* (Dinkelbach's method).
    """
    is_exact = space.n <= MAX_EXACT_ROW_COUNT
    weights, core_sum = _compute_sample_weights(space), space.basis[core].sum(axis=0)
    direction, cost = space.project_indicator(core), 0.0
    cuts: dict[frozenset[int], FloatArray] = {}
    completions: list[frozenset[int]] = []
    for _ in range(_MAX_EXACT_ITERATIONS if is_exact else _MAX_SAMPLED_ITERATIONS):
        singularity, core_basis, completion = evaluator.evaluate_direction(core, direction)
        yield singularity
        if not is_exact and singularity.threshold > 1:
            # The sample omits rows with a small v > 0, which decide whether ν* is infinite.
            offset = np.delete(direction, singularity.exact_fit_indices).max()
            if offset < direction.max():
                yield evaluator.evaluate_direction(core, direction - offset).singularity
        cut_key, completion_key = frozenset(core_basis.tolist()), frozenset(completion.tolist())
        # Cuts only raise the cost, and a cost above 1 means a negative rate.
        is_solved = cost > 1 + _COST_TOLERANCE or (cut_key in cuts and singularity.threshold < nu)
        if singularity.threshold == math.inf or (is_solved and completion_key in completions):
            return
        nu = max(nu, singularity.threshold * (1 + _NU_INCREMENT))
        cuts[cut_key] = space.basis[core_basis].sum(axis=0)
        completions.append(completion_key)
        rows = np.setdiff1d(np.flatnonzero(weights), np.append(core, completion))
        limits = np.column_stack([-evaluator.growth_costs[rows], np.full(len(rows), nu)])
        solution = _minimize_cost(
            space.basis[rows], limits * weights[rows, None], np.array([*cuts.values()]), core_sum
        )
        if solution is None:
            return
        direction, cost = space.basis @ solution[0], solution[1]


def _compute_sample_weights(space: ScaleSpace) -> FloatArray:
    """Return the weights of a systematic sample by leverage; 0 for the rows outside it."""
    if space.n <= MAX_EXACT_ROW_COUNT:
        return np.ones(space.n)
    probabilities = (MAX_EXACT_ROW_COUNT * space.leverages / space.dimension).clip(max=1)
    counts = np.diff(np.floor(np.cumsum(probabilities) + 0.5), prepend=0)
    return counts / probabilities


def _minimize_cost(
    rows: FloatArray, limits: FloatArray, cuts: FloatArray, core_sum: FloatArray
) -> tuple[FloatArray, float] | None:
    """Return the d with `core_sum`·d = 1 that has the least cost, and that cost.

    The cost is max(0, `cuts`·d) plus, for each of `rows`, the larger of its two `limits` times
    row·d. The dual is solved, which has one equation for each coordinate of d.
    """
    from scipy.optimize import linprog

    row_count, cut_count = len(rows), len(cuts)
    result = linprog(
        np.append(np.zeros(row_count + cut_count), -1),
        A_ub=np.repeat([0.0, 1.0, 0.0], [row_count, cut_count, 1])[None],
        b_ub=[1],
        A_eq=np.vstack([rows, cuts, -core_sum]).T,
        b_eq=np.zeros(len(core_sum)),
        bounds=np.vstack([limits, np.tile([0, np.inf], (cut_count, 1)), [-np.inf, np.inf]]),
        method="highs-ds",
        options={"presolve": False},
    )
    if not result.success:
        return None
    return result.eqlin.marginals / (core_sum @ result.eqlin.marginals), -result.fun
