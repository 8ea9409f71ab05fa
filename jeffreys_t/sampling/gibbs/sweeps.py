"""Sweeps of the Gibbs sampler, with parallel tempering over powers of the density."""

import numpy as np

from jeffreys_t.sampling.gibbs.hamiltonian import Metric, make_hamiltonian_step
from jeffreys_t.sampling.gibbs.latent_weights import (
    LatentRows,
    make_pivot_steps,
    subtract_modes,
    update_coefficients,
)
from jeffreys_t.sampling.gibbs.metropolis import (
    Archive,
    Density,
    ModeFactors,
    evaluate_density,
    make_metropolis_steps,
)
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


@compile_kernel
def run_sweeps(
    density: Density,
    rows: LatentRows | None,
    archive: Archive,
    modes: ModeFactors,
    metric: Metric | None,
    powers: FloatArray,
    states: FloatArray,
    step_sizes: FloatArray,
    thinning: int,
    rng: np.random.Generator,
    out: FloatArray,
) -> None:
    """Advance `states`, one for each power, and write the first to `out` every `thinning` sweeps.

    Even and odd pairs of neighbors swap in turn, which carries a state across all powers quickly
    (Syed et al. 2022). numba does not compile the steps whose `rows` or `metric` is None.
    """
    d = states.shape[1]
    gradient = np.empty(d)
    log_densities = np.empty(len(powers))
    for k in range(len(powers)):
        log_densities[k] = evaluate_density(density, states[k], gradient)
    for sweep in range(len(out) * thinning):
        for k in range(len(powers)):
            value = log_densities[k]
            if rows is not None:
                shifted = subtract_modes(rows, density.layout, states[k])
                value = update_coefficients(density, shifted, powers[k], states[k], value, rng)
                if k == 0:  # Tempering flattens the ridges.
                    value = make_pivot_steps(density, shifted, states[k], value, rng)
            if metric is not None:
                value = make_hamiltonian_step(
                    density, metric, step_sizes[k:], powers[k], states[k], rng
                )
            log_densities[k] = make_metropolis_steps(
                density, archive, modes, powers[k], states[k], value, rng
            )
        for k in range(sweep % 2, len(powers) - 1, 2):
            cold, hot = log_densities[k], log_densities[k + 1]
            if (powers[k] - powers[k + 1]) * (hot - cold) > -rng.standard_exponential():
                log_densities[k], log_densities[k + 1] = hot, cold
                for j in range(d):
                    states[k, j], states[k + 1, j] = states[k + 1, j], states[k, j]
        for j in range(d):
            out[sweep // thinning, j] = states[0, j]
