"""A Hamiltonian Monte Carlo step, for the auxiliary coordinates, which have no Gibbs update.

Near α = ±1 the rows on the short side act as walls, and a small level of a scale factor makes a
funnel. NUTS diverges there because one step size cannot suit the whole posterior. Here the step
size is random over an order of magnitude, so some trajectories enter and leave those regions.
"""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.gibbs.metropolis import Density, evaluate_density
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

LEAPFROG_COUNT = 12
INITIAL_STEP_SIZE = 0.2
_MAX_STEP_SIZE = 0.6
_LOG_STEP_RANGE = 2.3
_TARGET_ACCEPTANCE = 0.7


class Metric(NamedTuple):
    """The inverse mass matrix is `axes`ᵀ·`axes`. It has no column for a discrete u."""

    axes: FloatArray
    adaptation_rate: float  # Of the log step size; 0 after the warm-up.
    leapfrog_count: int = LEAPFROG_COUNT


@compile_kernel
def make_hamiltonian_step(
    density: Density,
    metric: Metric,
    step_size: FloatArray,
    power: float,
    position: FloatArray,
    rng: np.random.Generator,
) -> float:
    """Update `position` and adapt `step_size[0]`. Return the new log density."""
    axes, d = metric.axes, len(metric.axes)
    proposal, gradient, momentum = np.empty(len(position)), np.empty(len(position)), np.empty(d)
    for j in range(len(position)):
        proposal[j] = position[j]
    for j in range(d):
        momentum[j] = rng.standard_normal()
    step = step_size[0] * math.exp(-_LOG_STEP_RANGE * rng.random() ** 2)
    proposed = log_density = evaluate_density(density, proposal, gradient)
    initial_energy = compute_dot(momentum, momentum) / 2 - power * log_density
    for leapfrog in range(metric.leapfrog_count):
        for j in range(d):
            force = power * compute_dot(axes[j], gradient)
            momentum[j] += (step if leapfrog else step / 2) * force
            add_multiple(proposal, step * momentum[j], axes[j])
        proposed = evaluate_density(density, proposal, gradient)
        if proposed == -math.inf:
            break
    for j in range(d):
        momentum[j] += step / 2 * power * compute_dot(axes[j], gradient)
    energy_error = compute_dot(momentum, momentum) / 2 - power * proposed - initial_energy
    is_accepted = energy_error < rng.standard_exponential()
    change = math.exp(metric.adaptation_rate * (is_accepted - _TARGET_ACCEPTANCE))
    step_size[0] = min(_MAX_STEP_SIZE, step_size[0] * change)
    if not is_accepted:
        return log_density
    for j in range(len(position)):
        position[j] = proposal[j]
    return proposed
