"""The sweep of the Gibbs sampler, with parallel tempering over powers of the density."""

from typing import NamedTuple

import numpy as np

from jeffreys_t.sampling.gibbs.hamiltonian import Metric, make_hamiltonian_step
from jeffreys_t.sampling.gibbs.latent_weights import (
    LatentRows,
    approximate_by_mixture,
    update_coefficients,
)
from jeffreys_t.sampling.gibbs.level_step import JointDraw, LevelRows, update_effects
from jeffreys_t.sampling.gibbs.metropolis import Proposals, make_metropolis_steps
from jeffreys_t.sampling.gibbs.nu_step import update_nu
from jeffreys_t.sampling.gibbs.pivot import make_pivot_steps
from jeffreys_t.sampling.gibbs.positions import Density, copy_vector, evaluate_density
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class Steps(NamedTuple):
    """The inputs of each step, in the order of a sweep. None omits a step."""

    level_rows: LevelRows | None = None  # The level step is exact only without tempering.
    level_bounds: FloatArray | None = None  # None if every row is a point observation.
    joint_draw: JointDraw | None = None
    latent_rows: LatentRows | None = None
    metric: Metric | None = None
    u_width: float | None = None
    proposals: Proposals | None = None


@compile_kernel
def run_sweeps(
    density: Density,
    level_rows: LevelRows | None,
    level_bounds: FloatArray | None,
    joint_draw: JointDraw | None,
    latent_rows: LatentRows | None,
    metric: Metric | None,
    u_width: float | None,
    proposals: Proposals | None,
    powers: FloatArray,
    positions: FloatArray,
    effects: FloatArray,
    step_sizes: FloatArray,
    sweep_count: int,
    adaptation_rate: float,
    thinning: int,
    rng: np.random.Generator,
    out: FloatArray,
) -> None:
    """Advance `positions`, one for each of `powers`, and `effects`, after `sweep_count` sweeps.

    Each row of `out` gets the first position and the effects after `thinning` more sweeps. The
    fields of `Steps` are separate arguments, since numba then does not compile the omitted steps.
    """
    d = positions.shape[1]
    gradient, log_densities = np.empty(d), np.empty(len(powers))
    for k in range(len(powers)):
        log_densities[k] = evaluate_density(density, positions[k], gradient)
    for sweep in range(len(out) * thinning):
        for k in range(len(powers)):
            power, position, value = powers[k], positions[k], log_densities[k]
            if level_rows is not None:  # The Hamiltonian step must follow, to recompute `value`.
                update_effects(
                    density, level_rows, level_bounds, joint_draw, position, effects, rng
                )
            if latent_rows is not None:
                columns, errors = approximate_by_mixture(density, latent_rows, position)
                if k == 0:  # Tempering flattens the ridges.
                    count = latent_rows.pivot_count
                    value = make_pivot_steps(density, columns, errors, count, position, value, rng)
                value = update_coefficients(
                    density, latent_rows, columns, errors, power, position, value, rng
                )
            if metric is not None:
                value = make_hamiltonian_step(
                    density, metric, step_sizes[k:], adaptation_rate, power, position, rng
                )
            if u_width is not None:
                value = update_nu(density, u_width, power, position, value, rng)
            if proposals is not None:
                value = make_metropolis_steps(density, proposals, power, position, value, rng)
            log_densities[k] = value
        _swap_neighbors((sweep_count + sweep) % 2, powers, positions, log_densities, rng)
        copy_vector(positions[0], out[sweep // thinning])
        copy_vector(effects, out[sweep // thinning, d:])


@compile_kernel
def _swap_neighbors(
    parity: int,
    powers: FloatArray,
    positions: FloatArray,
    log_densities: FloatArray,
    rng: np.random.Generator,
) -> None:
    """Swap even or odd pairs. Alternating them crosses all powers quickly (Syed et al. 2022)."""
    for k in range(parity, len(powers) - 1, 2):
        cold, hot = log_densities[k], log_densities[k + 1]
        if (powers[k] - powers[k + 1]) * (hot - cold) > -rng.standard_exponential():
            log_densities[k], log_densities[k + 1] = hot, cold
            for j in range(positions.shape[1]):
                positions[k, j], positions[k + 1, j] = positions[k + 1, j], positions[k, j]
