"""Chains of the factor sampler, extended until they converge."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, repeat

import numpy as np

from jeffreys_t.draws import Draws
from jeffreys_t.sampling.attempt import Budget
from jeffreys_t.sampling.convergence import compute_run_length_factor
from jeffreys_t.sampling.factors.chain import Chain
from jeffreys_t.sampling.factors.initialization import FactorMode
from jeffreys_t.sampling.factors.sweeps import Tuning
from jeffreys_t.sampling.gibbs.hamiltonian import Metric
from jeffreys_t.sampling.modes.lbfgs import estimate_u_variance
from jeffreys_t.sampling.modes.search import Mode
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.interruption import iter_step_ranges
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import FloatArray

_TUNE, _ADAPTATION_RATE, _LEAPFROG_COUNT = 80, 0.1, 5
_MIN_SEPARATED_RHAT = 1.3
_U_WIDTH = 5.0  # In standard deviations.
_EVALUATIONS_PER_SWEEP, _LEVEL_COST, _WEIGHT_COST = 14, 400, 40
_MAX_GROWTH = 8  # Of the thinning: a poor run says little about the length that suffices.
FACTOR_BUDGET = Budget(operations=1e10, evaluations_per_draw=8)  # An evaluation is a sweep.


def sample_factor_posterior(
    modes: list[FactorMode],
    settings: SamplerSettings,
    rng: np.random.Generator,
    budget: Budget = FACTOR_BUDGET,
) -> Draws:
    """Start a chain at each of `modes` in turn. Add joint steps, then thinning, within `budget`.

    There are more chains than `settings` asks for if there are more modes. They cross a low barrier
    between modes, and a high one shows in their R-hat.
    """
    chain_count = max(settings.chains, len(modes))
    with ThreadPoolExecutor(min(chain_count, settings.usable_cores)) as pool:
        chains = _Chains(modes, chain_count, rng, pool)
        chains.run_sweeps("Tuning", settings.tune or _TUNE, 1, _ADAPTATION_RATE)
        sweeps_per_draw = budget.count_evaluations(chains.sweep_cost, settings)
        sweeps_per_draw /= chain_count * settings.draws
        thinning = 1
        while True:  # Each run is the warm-up of the next.
            draws = chains.draw_sample(settings.draws, thinning)
            factor, sweeps_per_draw = compute_run_length_factor(draws), sweeps_per_draw - thinning
            if factor < 1 or sweeps_per_draw < 2 * thinning:
                return draws
            if not chains.has_joint_step and modes[0].conditional.joint_rows is not None:
                chains.has_joint_step = True
            elif len(modes) > 1 and is_separated(draws):
                return draws
            else:
                growth = min(max(2, 1.5 * factor), _MAX_GROWTH)
                thinning = int(min(growth * thinning, sweeps_per_draw))


class _Chains:
    def __init__(
        self,
        modes: list[FactorMode],
        count: int,
        rng: np.random.Generator,
        pool: ThreadPoolExecutor,
    ) -> None:
        self.modes, self.pool = list(islice(cycle(modes), count)), pool
        conditionals = (mode.conditional for mode in self.modes)
        self.chains = list(map(Chain, conditionals, rng.spawn(count), strict=True))
        self.target, self.level_count = modes[0].conditional.target, len(self.chains[0].effects)
        self.has_joint_step = False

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
        with show_progress_bar(label, draw_count) as show_progress:
            for start, stop in iter_step_ranges(draw_count, thinning * self.sweep_cost):
                list(self.pool.map(Chain.run_sweeps, chains, tunings, *options, out[:, start:stop]))
                show_progress(stop)
        return out

    def draw_sample(self, draw_count: int, thinning: int) -> Draws:
        out, d = self.run_sweeps("Sampling", draw_count, thinning), self.target.layout.dimension
        values = [
            mode.conditional.map_to_parameters(rows[:, :d], rows[:, d:])
            for mode, rows in zip(self.modes, out, strict=True)
        ]
        stacked = {name: np.stack([each[name] for each in values]) for name in values[0]}
        return Draws(stacked, method="factor_gibbs")


def is_separated(draws: Draws) -> bool:
    """Return whether the chains differ so much that longer ones would not help."""
    return bool(np.nanmax(draws.diagnostics[2]) > _MIN_SEPARATED_RHAT)


def _build_tuning(mode: Mode, adaptation_rate: float) -> Tuning:
    u_variance = estimate_u_variance(mode.subsample.objective, mode.position[mode.target.layout.u])
    metric = Metric(mode.laplace.factor.T.copy(), adaptation_rate, _LEAPFROG_COUNT)
    return Tuning(metric, _U_WIDTH * math.sqrt(u_variance))
