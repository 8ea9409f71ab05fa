"""NUTS on a model with group effects: pilot runs that fit the maps, then the fallback sequence."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from jeffreys_t.draws import Draws
from jeffreys_t.group_terms import GroupTerm
from jeffreys_t.sampling.attempt import MIN_REPORTED_MODE_MASS, Budget
from jeffreys_t.sampling.bridge_sampling import estimate_log_constant
from jeffreys_t.sampling.convergence import compute_run_length_factor, has_converged, select_attempt
from jeffreys_t.sampling.groups.modes import GroupMode, split_into_components
from jeffreys_t.sampling.groups.transformed import TransformedGroupPosterior
from jeffreys_t.sampling.nuts import SamplerConfiguration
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
_MIN_THREE_STEP_SIZE = 0.5  # A pilot with longer steps has found a nearly normal density.
_MIN_THREE_STEP_ROWS = 1000
_MAX_EFFECT_VARIANCE_RATIO, _REFERENCE_HALF = 0.1, 500  # An R-hat of 1.05, for 1,000 draws.
_MAX_THINNING = 16
_MAX_STORED_VALUES = 2e8


class _Attempt(NamedTuple):
    """One run, and for a component of a mixture its log mass and that estimate's error."""

    draws: Draws
    log_mass: float = 0.0
    log_mass_error: float = 0.0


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
    modes: list[GroupMode], settings: SamplerSettings, rng: np.random.Generator
) -> tuple[Draws, float]:
    """Return draws from all `modes`, and the largest standard error of a mode's probability.

    Each mode is sampled alone and weighed by bridge sampling, since chains cannot move between
    maps that have thousands of coordinates.
    """
    sequences = [_iter_attempts(each, settings, rng) for each in split_into_components(modes)]
    attempts = [next(sequence) for sequence in sequences]
    for k in np.flatnonzero(_compute_masses(attempts) >= MIN_REPORTED_MODE_MASS / 10):
        attempts[k] = select_attempt(
            chain([attempts[k]], sequences[k]),
            lambda attempt: attempt.draws,
            lambda draws: has_converged(draws) and not len(find_stuck_effects(draws)),
        )
    if len(attempts) == 1:
        return attempts[0].draws, 0.0
    masses = _compute_masses(attempts)
    errors = masses * (1 - masses) * math.hypot(*(each.log_mass_error for each in attempts))
    return _mix_draws([each.draws for each in attempts], masses, rng), float(errors.max())


def _compute_masses(attempts: list[_Attempt]) -> FloatArray:
    return softmax([attempt.log_mass for attempt in attempts])


def _mix_draws(components: list[Draws], masses: FloatArray, rng: np.random.Generator) -> Draws:
    """Take each draw from one of `components`, with the probabilities `masses`."""
    labels = rng.choice(len(components), components[0].shape, p=masses)

    def mix_arrays(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        result = {name: array.copy() for name, array in parts[0].items()}
        for k, part in enumerate(parts[1:], start=1):
            for name, array in part.items():
                result[name][labels == k] = array[labels == k]
        return result

    reported = sorted(masses[masses >= MIN_REPORTED_MODE_MASS].tolist(), reverse=True)
    values, stats = [each.values for each in components], [each.stats for each in components]
    return Draws(mix_arrays(values), mix_arrays(stats), tuple(reported), "nuts")


def _iter_attempts(
    posterior: TransformedGroupPosterior, settings: SamplerSettings, rng: np.random.Generator
) -> Iterator[_Attempt]:
    """Each run refits the maps for the next, until the budget is used."""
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
        if posterior.component is None:
            yield _Attempt(draws)
        else:
            log_constant, error = estimate_log_constant(posterior.density, run, rng)
            yield _Attempt(draws, log_constant + posterior.log_jacobian, error)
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
