"""A Hamiltonian Monte Carlo step, for the coordinates that have no conjugate update.

Near α = ±1 the rows on the short side act as walls, and a small level of a scale factor makes a
funnel. NUTS diverges there because one step size cannot suit the whole posterior. Here the step
size is random over an order of magnitude, so some trajectories enter and leave those regions.
"""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.gibbs.positions import Density, copy_vector, evaluate_density
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_MAX_STEP_SIZE = 0.6
_LOG_STEP_RANGE = 2.3
_TARGET_ACCEPTANCE = 0.7


class Metric(NamedTuple):
    """The inverse mass matrix is `axes`ᵀ·`axes`. Without a column for u, ν stays unchanged."""

    axes: FloatArray
    leapfrog_count: int


@compile_kernel
def make_hamiltonian_step(
    density: Density,
    metric: Metric,
    step_size: FloatArray,
    adaptation_rate: float,
    power: float,
    position: FloatArray,
    rng: np.random.Generator,
) -> float:
    """Update `position` and adapt `step_size[0]`. Return the new log density."""
    axes, d = metric.axes, len(metric.axes)
    proposal, gradient, momentum = np.empty(len(position)), np.empty(len(position)), np.empty(d)
    copy_vector(position, proposal)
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
    change = math.exp(adaptation_rate * (is_accepted - _TARGET_ACCEPTANCE))
    step_size[0] = min(_MAX_STEP_SIZE, step_size[0] * change)
    if not is_accepted:
        return log_density
    copy_vector(proposal, position)
    return proposed
