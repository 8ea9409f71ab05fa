"""Updates of θ that follow the narrow ridges of a posterior with a small ν.

An influential observation puts a ridge along its hyperplane, where NUTS diverges. Given the latent
weights, θ is normal and its covariance follows those ridges. Rounded and censored observations
enter that normal distribution as points with extra variance, and skewed errors as symmetric ones.
An elliptical slice step (Murray, Adams & MacKay 2010) corrects for the difference.
"""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.numerics.linear_algebra import (
    add_multiple,
    compute_dot,
    factorize_approximately,
    solve_hyperplane,
    solve_upper,
)
from jeffreys_t.numerics.two_piece_median import compute_two_piece_median
from jeffreys_t.sampling.density.blocks import apply_exp
from jeffreys_t.sampling.density.layout import ParameterLayout
from jeffreys_t.sampling.gibbs.metropolis import Density, draw_index, evaluate_density
from jeffreys_t.sampling.gibbs.pivot import draw_pivot, is_exchange, select_basis
from jeffreys_t.utils.jit import compile_inline, compile_kernel
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_SLICE_STEPS = 6


class LatentRows(NamedTuple):
    """The observations as a scale mixture of normals."""

    columns: FloatArray  # Whitened columns and residuals, of shape (p + 1, n).
    scale_columns: FloatArray
    extra_variances: FloatArray  # Added to each row's σ²; empty if the mixture is exact.
    pivot_count: int  # Proposals in each sweep.
    nu_lower: float
    sigma_df: float


@compile_kernel
def subtract_modes(inputs: LatentRows, layout: ParameterLayout, position: FloatArray) -> LatentRows:
    """Return `inputs` with the residuals measured from each error's mode, where its ridge lies."""
    if layout.skew_start == layout.log_sigma:
        return inputs
    nu, skew = (
        inputs.nu_lower + math.exp(position[layout.u]),
        math.tanh(position[layout.skew_start]),
    )
    columns, scales = (
        inputs.columns.copy(),
        np.full(inputs.columns.shape[1], position[layout.log_sigma]),
    )
    for j in range(len(inputs.scale_columns)):
        add_multiple(scales, position[layout.p + j], inputs.scale_columns[j])
    apply_exp(scales)
    add_multiple(columns[layout.p], compute_two_piece_median(nu, skew)[0], scales)
    return LatentRows(columns, *inputs[1:])


@compile_inline
def update_coefficients(
    density: Density,
    inputs: LatentRows,
    power: float,
    position: FloatArray,
    log_density: float,
    rng: np.random.Generator,
) -> float:
    """Draw the latent weights, then θ given them. Return the new log density."""
    layout, d, n = density.layout, len(position), inputs.columns.shape[1]
    p, sigma = layout.p, math.exp(position[layout.log_sigma])
    nu = inputs.nu_lower + math.exp(position[layout.u])
    squares, variances, sqrt_weights = np.empty(n), np.empty(n), np.empty(n)
    residuals, R = np.empty(n), np.empty((p + 1, p + 1))
    mean, noise = np.empty(p), np.empty(p)
    proposal, gradient = np.empty(d), np.empty(d)
    _standardize_residuals(inputs, layout, position, squares, variances)
    for i in range(n):
        weight = 2 * rng.standard_gamma(power * (nu + 1) / 2) / (nu + squares[i])
        sqrt_weights[i] = math.sqrt(weight / variances[i])
    factorize_approximately(inputs.columns, sqrt_weights, np.empty((p + 1, n)), R)
    solve_hyperplane(R, inputs.columns, mean, residuals)
    for j in range(p):
        noise[j] = sigma * rng.standard_normal()
    solve_upper(R, noise)
    for j in range(p, d):
        proposal[j] = position[j]

    if not len(inputs.extra_variances):  # The normal model holds exactly, for σ too.
        for i in range(n):
            residuals[i] *= sqrt_weights[i] / sigma
        chi_square = 2 * rng.standard_gamma((power * (inputs.sigma_df + p) - p) / 2)
        ratio = math.sqrt(compute_dot(residuals, residuals) / chi_square)
        proposal[layout.log_sigma] += math.log(ratio)
        for j in range(p):
            proposal[j] = mean[j] + ratio * noise[j]
        proposed = evaluate_density(density, proposal, gradient)
        is_accepted = proposed > -math.inf
    else:
        level = log_density - _compute_log_kernel(squares, nu)
        level -= rng.standard_exponential() / power
        upper = 2 * math.pi * rng.random()
        lower, angle, proposed, is_accepted = upper - 2 * math.pi, upper, log_density, False
        for _ in range(_MAX_SLICE_STEPS):
            cosine, sine = math.cos(angle), math.sin(angle)
            for j in range(p):
                proposal[j] = mean[j] + (position[j] - mean[j]) * cosine + noise[j] * sine
            proposed = evaluate_density(density, proposal, gradient)
            _standardize_residuals(inputs, layout, proposal, squares, variances)
            is_accepted = proposed - _compute_log_kernel(squares, nu) > level
            if is_accepted:
                break
            lower, upper = (angle, upper) if angle < 0 else (lower, angle)
            angle = lower + (upper - lower) * rng.random()
    if not is_accepted:
        return log_density
    for j in range(d):
        position[j] = proposal[j]
    return proposed


@compile_inline
def make_pivot_steps(
    density: Density,
    inputs: LatentRows,
    position: FloatArray,
    log_density: float,
    rng: np.random.Generator,
) -> float:
    """Make `pivot_count` Metropolis steps between vertices. Return the new log density."""
    p, d, n = density.layout.p, len(position), inputs.columns.shape[1]
    tableau, new_tableau = np.empty((p, n + p)), np.empty((p, n + p))
    basis, new_basis = np.empty(p, np.intp), np.empty(p, np.intp)
    proposal, gradient = np.empty(d), np.empty(d)
    _select_basis_at(inputs, density.layout, position, tableau, basis)
    for _ in range(inputs.pivot_count):
        for j in range(d):
            proposal[j] = position[j]
        edge = draw_index(p, rng)
        entering, log_ratio = draw_pivot(inputs.columns, tableau[edge], basis[edge], proposal, rng)
        proposed = evaluate_density(density, proposal, gradient)
        if proposed - log_density + log_ratio > -rng.standard_exponential():
            _select_basis_at(inputs, density.layout, proposal, new_tableau, new_basis)
            if is_exchange(basis, new_basis, basis[edge], entering):
                tableau, new_tableau, basis, new_basis = new_tableau, tableau, new_basis, basis
                log_density = proposed
                for j in range(p):
                    position[j] = proposal[j]
    return log_density


@compile_kernel
def _select_basis_at(
    inputs: LatentRows,
    layout: ParameterLayout,
    position: FloatArray,
    tableau: FloatArray,
    basis: IndexArray,
) -> None:
    n, nu = inputs.columns.shape[1], inputs.nu_lower + math.exp(position[layout.u])
    squares, variances, sqrt_weights = np.empty(n), np.empty(n), np.empty(n)
    _standardize_residuals(inputs, layout, position, squares, variances)
    for i in range(n):
        sqrt_weights[i] = 1 / math.sqrt((nu + squares[i]) * variances[i])
    select_basis(inputs.columns, sqrt_weights, tableau, basis)


@compile_kernel
def _standardize_residuals(
    inputs: LatentRows,
    layout: ParameterLayout,
    position: FloatArray,
    squares: FloatArray,
    variances: FloatArray,
) -> None:
    """Write each row's squared standardized residual, and its variance in units of σ²."""
    columns, p = inputs.columns, layout.p
    for i in range(len(squares)):
        squares[i], variances[i] = columns[p, i], 0.0 if len(inputs.scale_columns) else 1.0
    for j in range(p):
        for i in range(len(squares)):
            squares[i] -= position[j] * columns[j, i]
    if len(inputs.scale_columns):
        for j in range(len(inputs.scale_columns)):
            add_multiple(variances, 2 * position[p + j], inputs.scale_columns[j])
        apply_exp(variances)
    inverse_scale = math.exp(-position[layout.log_sigma])
    for i in range(len(squares)):
        if len(inputs.extra_variances):
            variances[i] += inputs.extra_variances[i] * inverse_scale * inverse_scale
        squares[i] = (squares[i] * inverse_scale) ** 2 / variances[i]


@compile_kernel
def _compute_log_kernel(squares: FloatArray, nu: float) -> float:
    total = 0.0
    for i in range(len(squares)):
        total += math.log1p(squares[i] / nu)
    return -0.5 * (nu + 1) * total
