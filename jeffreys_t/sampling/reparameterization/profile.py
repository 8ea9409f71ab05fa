"""The profile of a mode: the conditional mode at each ν, and the approximate marginal of u."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.modes.lbfgs import (
    ModeObjective,
    build_objective,
    estimate_u_variance,
    maximize_objective,
)
from jeffreys_t.sampling.modes.search import TOLERANCE, Mode
from jeffreys_t.utils.typing import FloatArray

_MAX_DEFICIT, _MAX_ATOM_DEFICIT = 12.0, 20.0  # A profile ends this far below its maximum.
_STRIDE = 0.7  # The unit is the standard deviation.
_MAX_STRIDE = 2.5 * _STRIDE
_MAX_NODES = 60  # Each direction gets at most this many.
_MAX_STEP_REDUCTION = 50
_SUBDIVISIONS = np.linspace(0, 1, 6, endpoint=False)


class ConditionalMode(NamedTuple):
    position: FloatArray
    log_density: float  # It approximates the marginal of u, up to a constant.


@dataclass(frozen=True)
class Profile:
    """Conditional modes in increasing order of u."""

    positions: FloatArray
    u: FloatArray
    log_densities: FloatArray

    def integrate_density(self) -> tuple[FloatArray, FloatArray]:
        """Return a fine grid of u, and the unnormalized mass below each of its points."""
        grid = np.append(self.u[:-1, None] + np.diff(self.u)[:, None] * _SUBDIVISIONS, self.u[-1])
        # The square root of the deficit is nearly linear in u, where the log density is not.
        deficits = self.log_densities.max() + 1 - self.log_densities
        density = np.exp(-(np.interp(grid, self.u, np.sqrt(deficits)) ** 2) + 1)
        return grid, np.append(0, np.cumsum((density[1:] + density[:-1]) / 2 * np.diff(grid)))

    def interpolate_at_normal_scores(self, scores: FloatArray) -> FloatArray:
        """Return the positions at which the CDF of u equals the normal CDF at `scores`."""
        grid, cumulative = self.integrate_density()
        u = np.interp(ndtr(scores) * cumulative[-1], cumulative, grid)
        index = np.interp(u, self.u, np.arange(len(self.u)))
        left = np.minimum(index.astype(int), len(self.u) - 2)
        fraction = (index - left)[:, None]
        return self.positions[left] * (1 - fraction) + self.positions[left + 1] * fraction


def compute_profile(mode: Mode, density: CompiledCallback) -> Profile:
    """Step from `mode` both ways in u, with steps adapted to the decrease of `density`."""
    with_volume = mode.subsample.add_log_volume(density)
    objective = build_objective(mode.target, with_volume)
    u_index = objective.layout.u
    initial_step = _STRIDE * math.sqrt(estimate_u_variance(objective, mode.position[u_index]))
    center = _find_conditional_mode(mode, objective, mode.position, mode.position[u_index])
    nodes, highest = [center], center.log_density
    for step in (-initial_step, initial_step):
        last, tangent = center, np.zeros_like(mode.position)
        for _ in range(_MAX_NODES):
            guess, u = last.position + tangent * step, last.position[u_index] + step
            node = _find_conditional_mode(mode, objective, guess, u)
            highest = max(highest, node.log_density)
            deficit, last_deficit = highest - node.log_density, highest - last.log_density
            stride = abs(math.sqrt(2 * deficit) - math.sqrt(2 * last_deficit))
            can_reduce = abs(step) > initial_step / _MAX_STEP_REDUCTION
            if (stride > _MAX_STRIDE and can_reduce) or deficit == math.inf:
                step /= 2
                continue
            tangent = (node.position - last.position) / step * (stride < _MAX_STRIDE)
            nodes.append(last := node)
            if deficit > _MAX_DEFICIT:
                break
            step *= min(1.5, max(0.6, _STRIDE / (stride + 1e-3)))
            step = math.copysign(min(abs(step), 0.5 + deficit / 2), step)
    return _build_profile(nodes, u_index)


def compute_discrete_profile(mode: Mode, density: CompiledCallback, u: FloatArray) -> Profile:
    """Return the profile at those of the values `u` that hold mass, before the prior's."""
    with_volume = mode.subsample.add_log_volume(density)
    objective = build_objective(mode.target, with_volume)
    index = int(np.abs(u - mode.position[objective.layout.u]).argmin())
    nodes = [_find_conditional_mode(mode, objective, mode.position, u[index])]

    def is_negligible(node: ConditionalMode) -> bool:
        return node.log_density < max(each.log_density for each in nodes) - _MAX_ATOM_DEFICIT

    for values in (u[:index][::-1], u[index + 1 :]):
        node = nodes[0]
        for value in values:
            node = _find_conditional_mode(mode, objective, node.position, value)
            if is_negligible(node):
                break
            nodes.append(node)
    return _build_profile([node for node in nodes if not is_negligible(node)], objective.layout.u)


def _find_conditional_mode(
    mode: Mode, objective: ModeObjective, guess: FloatArray, u: float
) -> ConditionalMode:
    position = guess.copy()
    position[objective.layout.u] = u
    value = maximize_objective(objective, mode.curvature.R, position, False, TOLERANCE)
    return ConditionalMode(position, value)


def _build_profile(nodes: list[ConditionalMode], u_index: int) -> Profile:
    nodes = sorted(nodes, key=lambda node: node.position[u_index])
    positions, log_densities = map(np.array, zip(*nodes, strict=True))
    return Profile(positions, positions[:, u_index], log_densities)
