"""A Metropolis proposal that moves θ from one vertex of the ridges to another.

A basis is the p observations that constrain θ most tightly. Along an edge all but one of them keep
their residuals. The proposal follows an edge until another observation has the residual that the
released one had. That map is its own inverse, provided that it exchanges the two in the basis.
"""

import math

import numpy as np

from jeffreys_t.numerics.linear_algebra import add_multiple
from jeffreys_t.sampling.gibbs.positions import (
    Density,
    Errors,
    compute_residuals,
    copy_vector,
    draw_index,
    evaluate_density,
)
from jeffreys_t.utils.jit import compile_inline, compile_kernel
from jeffreys_t.utils.typing import FloatArray, IndexArray

_NEGLIGIBLE_CHANGE = 1e-12  # Relative to the terms that cancel in it.


@compile_inline
def make_pivot_steps(
    density: Density,
    columns: FloatArray,
    errors: Errors,
    step_count: int,
    position: FloatArray,
    log_density: float,
    rng: np.random.Generator,
) -> float:
    """Make `step_count` Metropolis steps between vertices. Return the new log density."""
    p, d, n = density.layout.p, len(position), columns.shape[1]
    tableau, new_tableau = np.empty((p, n + p)), np.empty((p, n + p))
    basis, new_basis = np.empty(p, np.intp), np.empty(p, np.intp)
    proposal, gradient = np.empty(d), np.empty(d)
    _select_basis(columns, errors, position, tableau, basis)
    for _ in range(step_count):
        copy_vector(position, proposal)
        edge = draw_index(p, rng)
        entering, log_ratio = _draw_pivot(columns, tableau[edge], basis[edge], proposal, rng)
        proposed = evaluate_density(density, proposal, gradient)
        if proposed - log_density + log_ratio > -rng.standard_exponential():
            _select_basis(columns, errors, proposal, new_tableau, new_basis)
            if _is_exchange(basis, new_basis, basis[edge], entering):
                tableau, new_tableau, basis, new_basis = new_tableau, tableau, new_basis, basis
                log_density = proposed
                copy_vector(proposal, position)
    return log_density


@compile_kernel
def _select_basis(
    columns: FloatArray,
    errors: Errors,
    position: FloatArray,
    tableau: FloatArray,
    basis: IndexArray,
) -> None:
    """Run Gauss–Jordan elimination, with pivots that are largest under the expected weights.

    Row j of `tableau`, of shape (p, n + p), gets the change of every fitted value along edge j,
    and then the change of θ.
    """
    p, n = len(basis), columns.shape[1]
    residuals, sqrt_weights = compute_residuals(columns, position), np.empty(n)
    for i in range(n):
        z = residuals[i] * errors.inverse_scales[i]
        sqrt_weights[i] = errors.inverse_scales[i] / math.sqrt(errors.nu + z * z)
    for j in range(p):
        copy_vector(columns[j], tableau[j])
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
def _draw_pivot(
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
        entering, size = draw_index(n, rng), 0.0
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
def _is_exchange(basis: IndexArray, new_basis: IndexArray, released: int, entering: int) -> bool:
    """Return whether `new_basis` is `basis` with `entering` in place of `released`."""
    match_count = 0
    for row in basis:
        for new_row in new_basis:
            match_count += new_row == (entering if row == released else row)
    return match_count == len(basis)
