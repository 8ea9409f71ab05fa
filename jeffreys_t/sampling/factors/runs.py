"""Chains of the factor sampler, and their extension by joint steps and thinning."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, repeat

import numpy as np

from jeffreys_t.draws import Draws
from jeffreys_t.sampling.convergence import compute_run_length_factor
from jeffreys_t.sampling.factors.chain import Chain
from jeffreys_t.sampling.factors.initialization import FactorMode
from jeffreys_t.sampling.factors.sweeps import Tuning
from jeffreys_t.sampling.gibbs.hamiltonian import Metric
from jeffreys_t.sampling.method import Budget, SamplingResult
from jeffreys_t.sampling.modes.lbfgs import estimate_u_variance
from jeffreys_t.sampling.modes.search import Mode
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.interruption import iter_step_ranges
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import FloatArray

_TUNE, _ADAPTATION_RATE, _LEAPFROG_COUNT = 80, 0.1, 5
_MIN_SEPARATED_RHAT = 1.3  # Above this, longer chains would not help.
_U_WIDTH = 5.0  # In standard deviations.
_EVALUATIONS_PER_SWEEP, _LEVEL_COST, _WEIGHT_COST = 14, 400, 40
_MAX_GROWTH = 8  # Of the thinning: a poor run says little about the length that suffices.
FACTOR_BUDGET = Budget(operations=1e10, evaluations_per_draw=8)  # An evaluation is a sweep.


class FactorChains:
    """Chains that start at each of `modes` in turn.

    There are more chains than `settings` asks for if there are more modes. They cross a low barrier
    between modes, and a high one shows in their R-hat.
    """

    def __init__(
        self, modes: list[FactorMode], settings: SamplerSettings, rng: np.random.Generator
    ) -> None:
        count = max(settings.chains, len(modes))
        self.settings, self.mode_count = settings, len(modes)
        self.modes = list(islice(cycle(modes), count))
        conditionals = (mode.conditional for mode in self.modes)
        self.chains = list(map(Chain, conditionals, rng.spawn(count), strict=True))
        self.target, self.level_count = modes[0].conditional.target, len(self.chains[0].effects)
        self.has_joint_step = False
        self.are_separated = False  # The last run's chains stayed in different modes.

    def iter_results(self, budget: Budget) -> Iterator[SamplingResult]:
        """Yield a run, then one with joint steps, then thinned ones until `budget` is used."""
        self.run_sweeps("Tuning", self.settings.tune or _TUNE, 1, _ADAPTATION_RATE)
        sweeps_per_draw = budget.count_evaluations(self.sweep_cost, self.settings)
        sweeps_per_draw /= len(self.chains) * self.settings.draws
        thinning = 1
        while True:  # Each run is the warm-up of the next.
            draws = self.draw_sample(self.settings.draws, thinning)
            self.are_separated = (
                self.mode_count > 1 and np.nanmax(draws.diagnostics[2]) > _MIN_SEPARATED_RHAT
            )
            yield SamplingResult(draws, problem=self._describe_separation())
            sweeps_per_draw -= thinning
            if sweeps_per_draw < 2 * thinning:
                return
            if not self.has_joint_step and self.modes[0].conditional.joint_rows is not None:
                self.has_joint_step = True
            elif self.are_separated:
                return
            else:
                growth = min(max(2, 1.5 * compute_run_length_factor(draws)), _MAX_GROWTH)
                thinning = int(min(growth * thinning, sweeps_per_draw))

    def _describe_separation(self) -> str | None:
        if not self.are_separated:
            return None
        return (
            f"The posterior has {self.mode_count} separate modes of similar mass, and the sampler "
            "for a large factor cannot move between them, so the credible intervals are "
            "approximate. The usual cause is two regimes or a cluster of bad leverage points. "
            "Add a term that distinguishes those rows."
        )

    @property
    def sweep_cost(self) -> float:
        """The approximate number of operations in one sweep of one chain."""
        target = self.target
        joint_cost = target.observations.n * (_WEIGHT_COST + target.p**2 / 8) * self.has_joint_step
        level_cost = _LEVEL_COST * self.level_count
        return _EVALUATIONS_PER_SWEEP * target.evaluation_cost + level_cost + joint_cost

    def run_sweeps(
        self, label: str, draw_count: int, thinning: int, adaptation_rate: float = 0.0
    ) -> FloatArray:
        """Return each chain's positions and effects."""
        chains, width = self.chains, self.target.layout.dimension + self.level_count
        out = np.empty((len(chains), draw_count, width))
        tunings = [_build_tuning(mode.dense_mode, adaptation_rate) for mode in self.modes]
        options = repeat(self.has_joint_step), repeat(thinning)
        # Compile in this thread, where Ctrl-C can stop it.
        chains[0].run_sweeps(tunings[0], self.has_joint_step, 1, out[0, :0])
        with (
            ThreadPoolExecutor(min(len(chains), self.settings.usable_cores)) as pool,
            show_progress_bar(label, draw_count) as show_progress,
        ):
            for start, stop in iter_step_ranges(draw_count, thinning * self.sweep_cost):
                list(pool.map(Chain.run_sweeps, chains, tunings, *options, out[:, start:stop]))
                show_progress(stop)
        return out

    def draw_sample(self, draw_count: int, thinning: int) -> Draws:
        out, d = self.run_sweeps("Sampling", draw_count, thinning), self.target.layout.dimension
        values = [
            mode.conditional.map_to_parameters(rows[:, :d], rows[:, d:])
            for mode, rows in zip(self.modes, out, strict=True)
        ]
        return Draws({name: np.stack([each[name] for each in values]) for name in values[0]})


def _build_tuning(mode: Mode, adaptation_rate: float) -> Tuning:
    u_variance = estimate_u_variance(mode.subsample.objective, mode.position[mode.target.layout.u])
    metric = Metric(mode.laplace.factor.T.copy(), adaptation_rate, _LEAPFROG_COUNT)
    return Tuning(metric, _U_WIDTH * math.sqrt(u_variance))
