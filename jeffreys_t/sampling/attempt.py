"""The result of one sampling method, and the budget that the methods share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jeffreys_t.draws import Draws, MethodName
from jeffreys_t.sampling.convergence import REFERENCE_DRAW_COUNT
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.typing import FloatArray

MIN_REPORTED_MODE_MASS = 0.01

type MarginalLikelihoodEstimator = Callable[[np.random.Generator], tuple[float, float]]


@dataclass(frozen=True)
class SamplingResult:
    """Draws, and a function that returns the log marginal likelihood and its Monte Carlo error."""

    draws: Draws
    estimate_log_marginal_likelihood: MarginalLikelihoodEstimator | None


@dataclass(frozen=True)
class Budget:
    """A limit on work that is the same on every machine. An operation takes about a nanosecond.

    Small problems get `operations` for 4,000 draws, and large ones `evaluations_per_draw`.
    """

    operations: float
    evaluations_per_draw: float

    def count_evaluations(self, evaluation_cost: float, settings: SamplerSettings) -> float:
        """Return the number of density evaluations that a run with `settings` may use."""
        draw_count = settings.chains * (settings.draws + (settings.tune or 0))
        operations = self.operations * max(0.25, draw_count / REFERENCE_DRAW_COUNT)
        return max(operations / evaluation_cost, self.evaluations_per_draw * draw_count)


def build_draws(
    method: MethodName,
    target: TargetDensity,
    positions: FloatArray,
    stats: dict[str, np.ndarray],
    mode_masses: tuple[float, ...] = (1.0,),
) -> Draws:
    """Convert `positions` of shape (chain, draw, dimension) to draws in the user's units."""
    masses = sorted((mass for mass in mode_masses if mass >= MIN_REPORTED_MODE_MASS), reverse=True)
    return Draws(target.map_to_parameters(positions), stats, tuple(masses), method)
