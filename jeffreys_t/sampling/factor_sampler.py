"""The sampling methods for a design with a large fixed factor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jeffreys_t.sampling.approximation import LaplaceApproximation
from jeffreys_t.sampling.dense_sampler import DenseSampler
from jeffreys_t.sampling.factors.chains import FACTOR_BUDGET, FactorChains
from jeffreys_t.sampling.method import Method
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.specification.families import has_t_likelihood
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import FloatArray

_MIN_RESIDUAL_DF = 30
# A sweep takes several times the evaluations of NUTS, so dense columns are faster for few levels,
# above all if the levels are large, or the rows are rounded or censored.
_MIN_COLUMNS, _MIN_INTERVAL_COLUMNS, _MAX_ROWS_PER_SQUARED_COLUMN = 40, 300, 3
_PILOT_BUDGET = replace(FACTOR_BUDGET, evaluations_per_draw=3)
_MAX_DENSE_COST = 2e9  # Rows × columns², for about a minute in the sampler for dense columns.


def has_large_factor(spec: RegressionSpec) -> bool:
    """Return whether `FactorSampler` suits `spec`."""
    data = spec.observations
    if spec.is_conjugate or data.p < _MIN_COLUMNS or data.n - data.p < _MIN_RESIDUAL_DF:
        return False
    count = len(data.factors[0].columns) if data.factors else 0
    min_count = np.where(data.is_point, _MIN_COLUMNS, _MIN_INTERVAL_COLUMNS).mean()
    is_large = count >= min_count and data.n <= _MAX_ROWS_PER_SQUARED_COLUMN * count**2
    return bool(is_large) and has_t_likelihood(spec.family)


@dataclass(frozen=True, eq=False)
class FactorSampler:
    """The modes of single levels are sampled, but not listed. `dense` is the fallback."""

    dense: DenseSampler
    pilot_settings = SamplerSettings(prefers_independence=True, is_pilot=True)

    @cached_property
    def mode_parameters(self) -> list[dict[str, FloatArray]]:
        return [mode.parameters for mode in self.dense.factor_modes]

    def approximate_main_mode(self) -> LaplaceApproximation:
        return self.dense.approximate_main_mode()

    def draw_approximate_sample(
        self, draw_count: int, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        settings = SamplerSettings(draw_count // 2, chains=2)
        chains = FactorChains(self.dense.factor_modes, settings, rng)
        return next(chains.iter_results(_PILOT_BUDGET)).draws.pooled

    def list_methods(self, settings: SamplerSettings, rng: np.random.Generator) -> Iterator[Method]:
        chains = FactorChains(self.dense.factor_modes, settings, rng)
        budget = _PILOT_BUDGET if settings.is_pilot else FACTOR_BUDGET
        yield Method("factor_gibbs", chains.iter_results(budget))
        observations = self.dense.spec.observations
        if chains.are_separated and observations.n * observations.p**2 <= _MAX_DENSE_COST:
            yield from self.dense.list_methods(settings, rng)
