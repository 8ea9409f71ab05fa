"""A sampling method, the result of one of its runs, and its budget."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jeffreys_t.sampling.convergence import REFERENCE_DRAW_COUNT
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.draws import Draws, MethodName
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.typing import FloatArray

MIN_REPORTED_MODE_MASS = 0.01
_PILOT_BUDGET_FRACTION = 0.15

type LogConstantEstimator = Callable[[np.random.Generator], tuple[float, float]]


@dataclass(frozen=True)
class SamplingResult:
    """The draws of one run, and what else the run shows about the posterior."""

    draws: Draws
    estimator: LogConstantEstimator | None = None
    problem: str | None = None  # A failed check of the method's own, which rejects the run.
    limitation: str | None = None  # A warning that no further run would remove.

    def estimate_log_constant(self, rng: np.random.Generator) -> tuple[float, float]:
        """Return the log normalizing constant of the sampled density, and its Monte Carlo error."""
        assert self.estimator, f"The method {self.draws.method} has no estimator."
        return self.estimator(rng)


class Method(NamedTuple):
    """A method's name, and its runs, each longer than the last and made only on demand.

    `results` ends when the budget is used. It is empty if the method is abandoned in its first run.
    """

    name: MethodName
    results: Iterable[SamplingResult]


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
        if settings.is_pilot:
            operations *= _PILOT_BUDGET_FRACTION
        return max(operations / evaluation_cost, self.evaluations_per_draw * draw_count)


def build_draws(
    target: TargetDensity,
    positions: FloatArray,
    stats: dict[str, np.ndarray],
    mode_masses: tuple[float, ...] = (1.0,),
) -> Draws:
    """Convert `positions` of shape (chain, draw, dimension) to draws in the user's units."""
    masses = sorted((mass for mass in mode_masses if mass >= MIN_REPORTED_MODE_MASS), reverse=True)
    return Draws(target.map_to_parameters(positions), stats, tuple(masses))
