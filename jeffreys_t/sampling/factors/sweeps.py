"""Sweeps that update the levels, then the dense coefficients and the scale, then ν."""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.numerics.two_piece_median import compute_two_piece_median
from jeffreys_t.sampling.density.blocks import apply_exp, compute_residuals
from jeffreys_t.sampling.factors.joint_step import JointRows, update_jointly
from jeffreys_t.sampling.factors.level_steps import MAX_SHRINKAGES, Errors, Levels, update_levels
from jeffreys_t.sampling.gibbs.hamiltonian import Metric, make_hamiltonian_step
from jeffreys_t.sampling.gibbs.metropolis import Density, evaluate_density
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class Workspace(NamedTuple):
    """One chain's densities given the levels' effects, and the arrays that they read."""

    density: Density  # Reads `blocks`.
    residual_density: Density  # Of a position without θ. Reads `residuals`, and is cheaper.
    levels: Levels
    response: FloatArray  # The residuals where θ and the effects are 0.
    blocks: FloatArray
    scale_blocks: FloatArray
    residuals: FloatArray
    inverse_scales: FloatArray
    nu_lower: float


class Tuning(NamedTuple):
    metric: Metric  # Of the Hamiltonian step, which leaves ν unchanged.
    u_width: float  # Of the slice step.


@compile_kernel
def write_effects(workspace: Workspace, effects: FloatArray) -> None:
    """Make `workspace.density` conditional on `effects`. It overwrites `workspace.residuals`."""
    levels, blocks, residuals = workspace.levels, workspace.blocks, workspace.residuals
    for i in range(len(residuals)):
        residuals[i] = workspace.response[i]
    for level in range(len(effects)):
        for k in range(levels.starts[level], levels.starts[level + 1]):
            residuals[levels.rows[k]] -= effects[level] * levels.values[k]
    size = blocks.shape[2]
    for b in range(len(blocks)):
        source, destination = residuals[b * size :], blocks[b, -1]
        for i in range(size):
            destination[i] = source[i]


@compile_kernel
def write_residuals(workspace: Workspace, position: FloatArray) -> None:
    size = workspace.blocks.shape[2]
    for b in range(len(workspace.blocks)):
        compute_residuals(workspace.blocks, b, position, workspace.residuals[b * size :])


@compile_kernel
def compute_errors(workspace: Workspace, position: FloatArray) -> Errors:
    layout, inverse_scales = workspace.density.layout, workspace.inverse_scales
    size, inverse_sigma = workspace.blocks.shape[2], math.exp(-position[layout.log_sigma])
    for b in range(len(workspace.scale_blocks)):
        factors = inverse_scales[b * size : (b + 1) * size]
        compute_residuals(workspace.scale_blocks, b, position[layout.p :], factors)
        apply_exp(factors)
    has_slopes = layout.p < layout.skew_start
    for i in range(len(inverse_scales)):
        inverse_scales[i] = inverse_sigma * (inverse_scales[i] if has_slopes else 1.0)
    skew = math.tanh(position[layout.skew_start]) if layout.skew_start < layout.log_sigma else 0.0
    nu = workspace.nu_lower + math.exp(position[layout.u])
    return Errors(inverse_scales, nu, skew, compute_two_piece_median(nu, skew)[0] if skew else 0.0)


@compile_kernel
def _update_nu(
    workspace: Workspace,
    width: float,
    position: FloatArray,
    log_density: float,
    rng: np.random.Generator,
) -> None:
    """Make a slice step in u, or in the index of a discrete ν, at a constant σ(1 + 1/ν)."""
    density, nu_lower = workspace.residual_density, workspace.nu_lower
    log_sigma, u, atoms = density.layout.log_sigma, density.layout.u, density.atom_u
    initial_log_sigma, initial_u = position[log_sigma], position[u]
    log_rho = initial_log_sigma + math.log1p(1 / (nu_lower + math.exp(initial_u)))
    gradient, index = np.empty(len(position)), rng.random()
    for atom in atoms:
        index += atom < initial_u
    threshold = log_density - rng.standard_exponential()
    width = len(atoms) if len(atoms) else width / math.sqrt(1 - rng.random())
    lower = -width * rng.random()
    upper = lower + width
    for _ in range(MAX_SHRINKAGES):
        trial = lower + (upper - lower) * rng.random()
        if not len(atoms) or 0 <= index + trial < len(atoms):
            position[u] = atoms[int(index + trial)] if len(atoms) else initial_u + trial
            position[log_sigma] = log_rho - math.log1p(1 / (nu_lower + math.exp(position[u])))
            if evaluate_density(density, position, gradient) > threshold:
                return
        lower, upper = (trial, upper) if trial < 0 else (lower, trial)
    position[log_sigma], position[u] = initial_log_sigma, initial_u


@compile_kernel
def run_sweeps(
    workspace: Workspace,
    bounds: FloatArray | None,
    joint_rows: JointRows | None,
    tuning: Tuning,
    step_size: FloatArray,
    position: FloatArray,
    effects: FloatArray,
    thinning: int,
    rng: np.random.Generator,
    out: FloatArray,
) -> None:
    """Advance `position` and `effects`, and write both to `out` every `thinning` sweeps."""
    density, d = workspace.density, len(position)
    write_effects(workspace, effects)
    write_residuals(workspace, position)
    for draw in range(len(out)):
        for _ in range(thinning):
            errors = compute_errors(workspace, position)
            update_levels(workspace.levels, bounds, errors, effects, workspace.residuals, rng)
            if joint_rows is not None:
                theta = position[1 : density.layout.p]
                position[density.layout.log_sigma] += update_jointly(
                    joint_rows, workspace.levels, errors, workspace.residuals, theta, effects, rng
                )
            write_effects(workspace, effects)
            value = make_hamiltonian_step(density, tuning.metric, step_size, 1.0, position, rng)
            write_residuals(workspace, position)
            if len(density.atom_u) != 1:
                _update_nu(workspace, tuning.u_width, position[density.layout.p :], value, rng)
        for j in range(d):
            out[draw, j] = position[j]
        for j in range(len(effects)):
            out[draw, d + j] = effects[j]
