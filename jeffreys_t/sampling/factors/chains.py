"""The Gibbs chains of a design with a large factor: its levels, a Hamiltonian step, then ν."""

import math
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from jeffreys_t.sampling.draws import Draws
from jeffreys_t.sampling.factors.initialization import FactorMode
from jeffreys_t.sampling.gibbs.chains import Chain, GibbsChains
from jeffreys_t.sampling.gibbs.hamiltonian import Metric
from jeffreys_t.sampling.gibbs.level_step import JointDraw
from jeffreys_t.sampling.gibbs.sweeps import Steps
from jeffreys_t.sampling.method import Budget, SamplingResult
from jeffreys_t.sampling.modes.lbfgs import estimate_u_variance
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.typing import FloatArray

_TUNE, _LEAPFROG_COUNT = 80, 5
_MIN_SEPARATED_RHAT = 1.3  # Above this, longer chains would not help.
_U_WIDTH = 5.0  # In standard deviations.
_EVALUATIONS_PER_SWEEP, _LEVEL_COST = 14, 400
FACTOR_BUDGET = Budget(operations=1e10, evaluations_per_draw=9)  # An evaluation is a sweep.


class FactorChains(GibbsChains):
    """Chains that start at each of `modes` in turn, and use that mode's coordinates.

    There are more chains than `settings` asks for if there are more modes. They cross a low barrier
    between modes, and a high one shows in their R-hat.
    """

    def __init__(
        self, modes: list[FactorMode], settings: SamplerSettings, rng: np.random.Generator
    ) -> None:
        count = max(settings.chains, len(modes))
        self.modes, self.mode_count = list(islice(cycle(modes), count)), len(modes)
        self.target = modes[0].conditional.target
        self.are_separated = False  # The last run's chains stayed in different modes.
        chains = list(map(_create_chain, self.modes, rng.spawn(count), strict=True))
        super().__init__(chains, settings, [settings.tune or _TUNE])

    @property
    def sweep_cost(self) -> float:
        level_cost = _LEVEL_COST * len(self.chains[0].effects)
        return _EVALUATIONS_PER_SWEEP * self.target.evaluation_cost + level_cost

    def iter_results(self, budget: Budget) -> Iterator[SamplingResult]:
        """Yield one run, then runs of doubling length with joint draws, until `budget` is used."""
        operations = budget.count_evaluations(self.sweep_cost, self.settings) * self.sweep_cost
        if not (self.target.has_intervals or self.target.layout.has_skew):
            yield from self.iter_doublings(max_operations=0)
            self.add_joint_draw()
        for result in self.iter_doublings(operations):
            yield result
            if self.are_separated:
                return

    def add_joint_draw(self) -> None:
        """Add the joint draw of θ, σ and the effects to each sweep, and start again."""
        level_count = self.modes[0].conditional.design.sparse_factors[0].shape[1]
        joint_draw = JointDraw(level_count, self.target.spec.sigma_df + 1 - level_count)
        for chain in self.chains:
            chain.steps = chain.steps._replace(joint_draw=joint_draw)
        self.states = None

    def build_result(self, states: FloatArray) -> SamplingResult:
        d = self.target.layout.dimension
        values = [
            mode.conditional.map_to_parameters(chain[:, :d], chain[:, d:])
            for mode, chain in zip(self.modes, states, strict=True)
        ]
        draws = Draws({name: np.stack([each[name] for each in values]) for name in values[0]})
        self.are_separated = (
            self.mode_count > 1 and np.nanmax(draws.diagnostics[2]) > _MIN_SEPARATED_RHAT
        )
        problem = (
            f"The posterior has {self.mode_count} separate modes of similar mass, and the sampler "
            "for a large factor cannot move between them, so the credible intervals are "
            "approximate. The usual cause is two regimes or a cluster of bad leverage points. "
            "Add a term that distinguishes those rows."
        )
        return SamplingResult(draws, problem=problem if self.are_separated else None)


def _create_chain(mode: FactorMode, rng: np.random.Generator) -> Chain:
    conditional, dense_mode, target = mode.conditional, mode.dense_mode, mode.conditional.target
    u_variance = estimate_u_variance(
        dense_mode.subsample.objective, dense_mode.position[target.layout.u]
    )
    is_nu_unknown = len(target.compiled_atoms.values) != 1
    level_rows, callback = conditional.create_level_rows()
    steps = Steps(
        level_rows,
        conditional.bounds,
        metric=Metric(dense_mode.laplace.factor.T.copy(), _LEAPFROG_COUNT),
        u_width=_U_WIDTH * math.sqrt(u_variance) if is_nu_unknown else None,
    )
    return Chain(target, callback, dense_mode.position, steps, rng)
