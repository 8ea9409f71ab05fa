"""A slice step (Neal 2003) in ν at a constant σ(1 + 1/ν), which is orthogonal to ν."""

import math

import numpy as np

from jeffreys_t.sampling.gibbs.level_conditionals import MAX_SHRINKAGES
from jeffreys_t.sampling.gibbs.positions import Density, evaluate_density
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


@compile_kernel
def update_nu(
    density: Density,
    width: float,
    power: float,
    position: FloatArray,
    log_density: float,
    rng: np.random.Generator,
) -> float:
    """Make a step in u, or in the index of a discrete ν. Return the new log density."""
    log_sigma, u, atoms = density.layout.log_sigma, density.layout.u, density.atom_u
    initial_log_sigma, initial_u, nu_lower = position[log_sigma], position[u], density.nu_lower
    log_rho = initial_log_sigma + math.log1p(1 / (nu_lower + math.exp(initial_u)))
    gradient, index = np.empty(len(position)), rng.random()
    for atom in atoms:
        index += atom < initial_u
    threshold = log_density - rng.standard_exponential() / power
    width = len(atoms) if len(atoms) else width / math.sqrt(1 - rng.random())
    lower = -width * rng.random()
    upper = lower + width
    for _ in range(MAX_SHRINKAGES):
        trial = lower + (upper - lower) * rng.random()
        if not len(atoms) or 0 <= index + trial < len(atoms):
            position[u] = atoms[int(index + trial)] if len(atoms) else initial_u + trial
            position[log_sigma] = log_rho - math.log1p(1 / (nu_lower + math.exp(position[u])))
            proposed = evaluate_density(density, position, gradient)
            if proposed > threshold:
                return proposed
        lower, upper = (trial, upper) if trial < 0 else (lower, trial)
    position[log_sigma], position[u] = initial_log_sigma, initial_u
    return log_density
