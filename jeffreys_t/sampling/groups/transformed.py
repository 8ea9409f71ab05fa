"""A posterior with group effects under its transport maps, and the way back to parameters."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.sampling.groups.hyperparameters import HyperparameterMap, fit_hyperparameter_map
from jeffreys_t.sampling.groups.normal_approximation import (
    build_transport_map,
    fit_row_approximation,
)
from jeffreys_t.sampling.groups.target import GroupTarget
from jeffreys_t.sampling.nuts import NutsRun, SamplerConfiguration, run_nuts
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.typing import FloatArray

_MAX_REFIT_DRAWS = 1000


@dataclass(frozen=True, eq=False)
class TransformedGroupPosterior:
    """The posterior in coordinates that are nearly standard normal around one mode.

    `component` is the target's density times this mode's mixture weight, if there are others.
    """

    target: GroupTarget
    transport: CompiledCallback
    hyperparameter_map: HyperparameterMap
    component: CompiledCallback | None = None

    @property
    def is_marginal(self) -> bool:
        """Whether the map is exact, so that z is standard normal and NUTS need not sample it."""
        return self.target.has_exact_transport

    @cached_property
    def density(self) -> CompiledCallback:
        return self._wrap_transport(has_z=not self.is_marginal)

    def _wrap_transport(self, has_z: bool) -> CompiledCallback:
        transport = self.transport
        if self.component is not None:
            transport = transport.replace_callback(self.target.density, self.component)
        return self.hyperparameter_map.wrap_density(transport, self.target.layout, has_z)

    @property
    def log_jacobian(self) -> float:
        """The constant that `density` omits, and that differs between modes."""
        return self.target.log_jacobian + np.log(self.hyperparameter_map.factor.diagonal()).sum()

    @property
    def evaluation_cost(self) -> float:
        """The approximate number of operations in one leapfrog step."""
        observations, layout = self.target.observations, self.target.layout
        b, column_count = layout.border_count, sum(term.column_count for term in layout.terms)
        row_cost = 3 + observations.p / 2 + 2 * column_count + 110 * (~observations.is_point).mean()
        shift_count = sum(len(level.shifts) for level in self.target.folded_levels)
        level_cost = layout.dimension * (25 + b * b / 2)
        return 4000 + observations.n * row_cost + level_cost + b**3 + 500 * shift_count

    def run_chains(
        self,
        configuration: SamplerConfiguration,
        settings: SamplerSettings,
        rng: np.random.Generator,
    ) -> NutsRun:
        def draw_initial_position(rng: np.random.Generator) -> FloatArray:
            return rng.standard_normal(self.density.dimension).clip(-2, 2)

        run = run_nuts(self.density, draw_initial_position, configuration, settings, rng)
        assert run is not None, "Only a limit on steps stops a run early."
        return run

    def refit_maps(self, run: NutsRun) -> TransformedGroupPosterior:
        """Return the same posterior with both maps fitted to the draws of `run`."""
        target, positions = self.target, np.concatenate(run.positions)
        positions = positions[:: -(-len(positions) // _MAX_REFIT_DRAWS)]
        values, z = self.hyperparameter_map.map_positions(positions)
        hyperparameter_map = fit_hyperparameter_map(values, z[:, : target.layout.border_count])
        if self.is_marginal:
            return replace(self, hyperparameter_map=hyperparameter_map)
        rows = fit_row_approximation(target, self.density, positions)
        reference = target.layout.constrain_hyperparameters(np.median(values, axis=0))
        transport = build_transport_map(target, rows, reference)
        return replace(self, transport=transport, hyperparameter_map=hyperparameter_map)

    def map_to_parameters(
        self, positions: FloatArray, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        """Return the parameters at each row of `positions`, drawing z if the density lacks it."""
        target, density = self.target, self._wrap_transport(has_z=True)
        values: dict[str, FloatArray] = {}
        for chunk in iter_row_slices(len(positions), density.dimension, 2**16):
            z = rng.standard_normal((len(positions[chunk]), density.dimension - positions.shape[1]))
            records = target.record_evaluations(density, np.hstack([positions[chunk], z]))
            for name, x in target.map_to_parameters(target.unfold_levels(records, rng)).items():
                if name not in values:
                    values[name] = np.empty((len(positions), *x.shape[1:]))
                values[name][chunk] = x
        return values

    def build_draws(self, run: NutsRun, thinning: int, rng: np.random.Generator) -> Draws:
        """Map every `thinning`-th position of `run` to the user's units."""
        positions = run.positions[:, ::thinning]
        shape = positions.shape[:2]
        values = self.map_to_parameters(positions.reshape(-1, positions.shape[2]), rng)
        stats = {name: x[:, ::thinning].copy() for name, x in run.stats.items()}
        stats["diverging"] = run.stats["diverging"].reshape(*shape, thinning).any(axis=-1)
        return Draws({name: x.reshape(*shape, *x.shape[1:]) for name, x in values.items()}, stats)
