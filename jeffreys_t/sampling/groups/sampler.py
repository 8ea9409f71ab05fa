"""NUTS on a model with group effects: pilot runs that fit the maps, then the fallback sequence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jeffreys_t.draws import Draws
from jeffreys_t.group_terms import GroupTerm
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.sampling.attempt import Budget
from jeffreys_t.sampling.convergence import compute_run_length_factor, has_converged, select_attempt
from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.groups.hyperparameters import HyperparameterMap, fit_hyperparameter_map
from jeffreys_t.sampling.groups.initialization import InitialFit
from jeffreys_t.sampling.groups.normal_approximation import (
    build_transport_map,
    fit_row_approximation,
)
from jeffreys_t.sampling.groups.target import GroupTarget
from jeffreys_t.sampling.nuts import NutsRun, SamplerConfiguration, run_nuts
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray, IndexArray

_PILOT = SamplerConfiguration(
    40, 0.75, is_exact_on_normal=True, max_step_size=1.2, max_tree_depth=4
)
_THREE_STEPS = SamplerConfiguration(
    50, 0.6, is_exact_on_normal=True, max_step_size=1.15, max_tree_depth=2
)
_FAST = SamplerConfiguration(80, 0.85, is_exact_on_normal=True, max_step_size=1.2, max_tree_depth=5)
_ADAPTIVE = SamplerConfiguration(300, 0.95, max_tree_depth=7)
_CONSERVATIVE = SamplerConfiguration(500, 0.99, max_tree_depth=8)
_BUDGET = Budget(operations=6e9, evaluations_per_draw=32)

_PILOT_CHAINS, _PILOT_DRAWS = 2, (40, 150)
_MAX_REFIT_DRAWS = 1000
_MIN_THREE_STEP_SIZE = 0.5  # A pilot with longer steps has found a nearly normal density.
_MIN_THREE_STEP_ROWS = 1000
_MAX_EFFECT_VARIANCE_RATIO, _REFERENCE_HALF = 0.1, 500  # An R-hat of 1.05, for 1,000 draws.
_MAX_THINNING = 16
_MAX_STORED_VALUES = 2e8


@dataclass(frozen=True, eq=False)
class TransformedGroupPosterior:
    """The posterior in coordinates that are nearly standard normal."""

    target: GroupTarget
    transport: CompiledCallback
    hyperparameter_map: HyperparameterMap

    @classmethod
    def from_initial_fit(cls, initial: InitialFit) -> TransformedGroupPosterior:
        return cls(initial.target, initial.transport, initial.hyperparameter_map)

    @property
    def is_marginal(self) -> bool:
        """Whether the map is exact, so that z is standard normal and NUTS need not sample it."""
        return self.target.has_exact_transport

    @cached_property
    def density(self) -> CompiledCallback:
        return self._wrap_transport(has_z=not self.is_marginal)

    def _wrap_transport(self, has_z: bool) -> CompiledCallback:
        return self.hyperparameter_map.wrap_density(self.transport, self.target.layout, has_z)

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
        return type(self)(target, build_transport_map(target, rows, reference), hyperparameter_map)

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


def find_stuck_effects(draws: Draws) -> IndexArray:
    """Return the effects whose chains disagree, by split R-hat of being above a typical value.

    A rank-normalized R-hat for thousands of effects would take longer than sampling them.
    """
    effects, half = draws["group_effects"], draws.shape[1] // 2
    is_above = effects[:, : 2 * half] > np.median(effects[:, :: max(1, half // 8)], axis=(0, 1))
    fractions = is_above.reshape(-1, half, effects.shape[2]).mean(axis=1)
    # R-hat² − 1, relaxed for short runs as the other criteria are.
    excess = fractions.var(axis=0) / (fractions * (1 - fractions)).mean(axis=0).clip(min=1e-9)
    return np.flatnonzero(excess > _MAX_EFFECT_VARIANCE_RATIO * max(1, _REFERENCE_HALF / half))


def describe_stuck_effects(terms: tuple[GroupTerm, ...], draws: Draws) -> str | None:
    """Return a warning that names the levels of `find_stuck_effects`, if there are any."""
    if not len(stuck := find_stuck_effects(draws)):
        return None
    labels = [
        f"{term.factor} = {level}"
        for term in terms
        for level in term.levels
        for _ in term.column_names
    ]
    levels = format_list(dict.fromkeys(labels[j] for j in stuck))
    return (
        f"The chains disagree on the effects of {levels}, so their credible intervals are "
        "unreliable. The usual cause is a level whose few observations conflict: correct them, "
        "pass a higher nu_min, or increase draws."
    )


def sample_group_posterior(
    initial: InitialFit, settings: SamplerSettings, rng: np.random.Generator
) -> Draws:
    """Return the first draws that converge, or else those that are nearest to it."""
    return select_attempt(
        _iter_attempts(initial, settings, rng),
        lambda draws: draws,
        lambda draws: has_converged(draws) and not len(find_stuck_effects(draws)),
    )


def _iter_attempts(
    initial: InitialFit, settings: SamplerSettings, rng: np.random.Generator
) -> Iterator[Draws]:
    """Each run refits the maps for the next, until the budget is used."""
    posterior = TransformedGroupPosterior.from_initial_fit(initial)
    for draw_count in _PILOT_DRAWS[posterior.is_marginal :]:
        pilot_settings = replace(settings, draws=draw_count, chains=_PILOT_CHAINS, tune=None)
        run = posterior.run_chains(_PILOT, pilot_settings, rng)
        posterior = posterior.refit_maps(run)
    is_smooth = run.stats["step_size"].mean() > _MIN_THREE_STEP_SIZE
    is_large = posterior.target.observations.n >= _MIN_THREE_STEP_ROWS
    configurations = [_THREE_STEPS] * bool(is_smooth and is_large) + [
        _FAST,
        _ADAPTIVE,
        _CONSERVATIVE,
    ]
    remaining_steps = _BUDGET.count_evaluations(posterior.evaluation_cost, settings)
    max_thinning = _MAX_STORED_VALUES / (
        settings.chains * settings.draws * posterior.density.dimension
    )
    thinning = 1
    while configurations:
        configuration = configurations[0]
        tune = (
            settings.tune
            if configuration.is_exact_on_normal
            else max(settings.tune or 0, configuration.tune)
        )
        run = posterior.run_chains(
            configuration, replace(settings, draws=settings.draws * thinning, tune=tune), rng
        )
        draws = posterior.build_draws(run, thinning, rng)
        yield draws
        remaining_steps -= run.step_count
        affordable = int(remaining_steps / run.step_count)
        if configuration is _THREE_STEPS or (draws.divergences and affordable >= 2):
            configurations, factor = configurations[1:], 1
        else:
            factor = max(2, math.ceil(1.5 * compute_run_length_factor(draws)))
            factor = min(factor, affordable, int(min(max_thinning, _MAX_THINNING) / thinning))
            if factor < 2:
                return
        posterior, thinning = posterior.refit_maps(run), thinning * factor
