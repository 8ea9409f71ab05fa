"""A Metropolis proposal that moves θ from one vertex of the ridges to another.

A basis is the p observations that constrain θ most tightly. Along an edge all but one of them keep
their residuals. The proposal follows an edge until another observation has the residual that the
released one had. That map is its own inverse, provided that it exchanges the two in the basis.
"""

import math

import numpy as np

from jeffreys_t.numerics.linear_algebra import add_multiple
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray, IndexArray

_NEGLIGIBLE_CHANGE = 1e-12  # Relative to the terms that cancel in it.


@compile_kernel
def select_basis(
    columns: FloatArray, sqrt_weights: FloatArray, tableau: FloatArray, basis: IndexArray
) -> None:
    """Run Gauss–Jordan elimination, with pivots that are largest under `sqrt_weights`.

    Row j of `tableau`, of shape (p, n + p), gets the change of every fitted value along edge j,
    and then the change of θ.
    """
    p, n = len(basis), columns.shape[1]
    for j in range(p):
        for i in range(n):
            tableau[j, i] = columns[j, i]
        for k in range(p):
            tableau[j, n + k] = j == k
    for j in range(p):
        pivot, largest = 0, -1.0
        for i in range(n):
            if abs(tableau[j, i]) * sqrt_weights[i] > largest:
                pivot, largest = i, abs(tableau[j, i]) * sqrt_weights[i]
        basis[j], inverse = pivot, 1 / tableau[j, pivot]
        for i in range(n + p):
            tableau[j, i] *= inverse
        for k in range(p):
            if k != j:
                add_multiple(tableau[k], -tableau[k, pivot], tableau[j])
                tableau[k, pivot] = 0.0


@compile_kernel
def _compute_residual(columns: FloatArray, row: int, position: FloatArray) -> float:
    residual = columns[-1, row]
    for j in range(len(columns) - 1):
        residual -= position[j] * columns[j, row]
    return residual


@compile_kernel
def draw_pivot(
    columns: FloatArray,
    edge: FloatArray,
    released: int,
    position: FloatArray,
    rng: np.random.Generator,
) -> tuple[int, float]:
    """Move `position` along `edge`. Return the entering observation and the log Jacobian."""
    p, n = len(columns) - 1, columns.shape[1]
    # Uniform over the observations that the edge moves: for a dummy, those of one level.
    for _ in range(n):
        entering, size = int(n * rng.random()), 0.0
        for j in range(p):
            size += abs(edge[n + j] * columns[j, entering])
        if abs(edge[entering]) > _NEGLIGIBLE_CHANGE * size:
            residual = _compute_residual(columns, released, position)
            residual *= 1.0 if rng.random() < 0.5 else -1.0
            step = (_compute_residual(columns, entering, position) - residual) / edge[entering]
            add_multiple(position, step, edge[n:])
            return entering, -math.log(abs(edge[entering]))
    return released, -math.inf


@compile_kernel
def is_exchange(basis: IndexArray, new_basis: IndexArray, released: int, entering: int) -> bool:
    """Return whether `new_basis` is `basis` with `entering` in place of `released`."""
    match_count = 0
    for row in basis:
        for new_row in new_basis:
            match_count += new_row == (entering if row == released else row)
    return match_count == len(basis)
