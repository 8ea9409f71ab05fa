"""The fallback sequence: sampling methods, fastest first, each within budgets until one converges.

docs/sampler.md lists the methods and their budgets.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from jeffreys_t.observations import Observations
from jeffreys_t.sampling.attempt import Budget, SamplingResult, build_draws
from jeffreys_t.sampling.batching import batch_evaluations
from jeffreys_t.sampling.bridge_sampling import estimate_log_constant
from jeffreys_t.sampling.convergence import compute_run_length_factor, has_converged, select_attempt
from jeffreys_t.sampling.factors.design import MAX_RARE_ROWS
from jeffreys_t.sampling.factors.initialization import FactorMode
from jeffreys_t.sampling.factors.sampler import FACTOR_BUDGET, is_separated, sample_factor_posterior
from jeffreys_t.sampling.gibbs.chains import MAX_RIDGE_NU, estimate_sweep_cost, sample_by_gibbs
from jeffreys_t.sampling.independence import MAX_RESIDUAL_DF, sample_from_prior
from jeffreys_t.sampling.map_proposals import sample_from_map
from jeffreys_t.sampling.modes.search import MAX_MODES, Mode, count_separated_modes
from jeffreys_t.sampling.nuts import SamplerConfiguration, run_nuts
from jeffreys_t.sampling.reparameterization.transformed_posterior import TransformedPosterior
from jeffreys_t.sampling.settings import SamplerSettings

# Returns None if it was stopped early, by a divergence or by its budget.
type Method = Callable[[SamplerSettings, np.random.Generator], SamplingResult | None]

_MIN_FIXED_STEP_ROWS = 1000
# Limits on `log_weight_sd`. The last is per root of the dimension, since small departures add up.
_MAX_INDEPENDENCE_SD = 0.9
_MAX_ONE_STEP_SD = 0.25
_MAX_THREE_STEP_SD = 0.12
_MAX_METROPOLIS_COLUMNS = 8  # Up to here, Metropolis steps are as efficient as NUTS.
# Above this SD of atanh α, α has mass near ±1. One side's scale vanishes there, so leapfrog steps
# of a constant size are rejected, and NUTS can miss that mass without a divergence.
_MAX_NUTS_SKEW_SD = 0.25
_MIN_STEPS_PER_DRAW = 8
_MIN_FACTOR_COLUMNS, _MIN_FACTOR_RESIDUAL_DF = 8, 15
_NUTS_STEP_COST = 1000  # Operations in nutpie itself.
# A Gibbs sweep that costs more than both of these is no better than a long NUTS trajectory.
_MAX_EVALUATIONS_PER_SWEEP, _MAX_SWEEP_COST = 60, 5e5

# On a normal distribution, a rotation by a little over a right angle gives an independent draw.
_ONE_STEP = SamplerConfiguration(
    50, 0.8, is_exact_on_normal=True, max_step_size=1.8, max_tree_depth=1
)
_THREE_STEPS = SamplerConfiguration(
    50, 0.6, is_exact_on_normal=True, max_step_size=1.15, max_tree_depth=2
)
_FAST = SamplerConfiguration(80, 0.87, is_exact_on_normal=True, max_step_size=1.2)
_CONSERVATIVE = SamplerConfiguration(400, 0.93)
_LAST_RESORT = SamplerConfiguration(1000, 0.99, max_tree_depth=7)

_NUTS_BUDGET = Budget(operations=6e8, evaluations_per_draw=12)
_INDEPENDENCE_BUDGET = Budget(operations=3e9, evaluations_per_draw=4)
_GIBBS_BUDGET = Budget(operations=7e9, evaluations_per_draw=40)
_WIDE_NUTS_BUDGET = Budget(operations=8e9, evaluations_per_draw=64)


def run_fallback_sequence(
    methods: Iterator[Method], settings: SamplerSettings, rng: np.random.Generator
) -> SamplingResult:
    """Return the first result that converges, or else the one that is nearest to it."""
    results = (result for method in methods if (result := method(settings, rng)) is not None)
    return select_attempt(results, lambda result: result.draws)


def list_methods(
    modes: list[Mode],
    get_transformed: Callable[[], TransformedPosterior],
    prefers_independence: bool,
    budget_fraction: float = 1.0,
    get_factor_modes: Callable[[], list[FactorMode]] | None = None,
) -> Iterator[Method]:
    """Yield the methods that suit this posterior, in order. The last always returns draws.

    Without `get_factor_modes`, each result has an estimate of the marginal likelihood.
    """
    target = modes[0].target
    nuts_budget, independence_budget, gibbs_budget, wide_budget, factor_budget = (
        replace(budget, operations=budget.operations * budget_fraction)
        for budget in (
            _NUTS_BUDGET,
            _INDEPENDENCE_BUDGET,
            _GIBBS_BUDGET,
            _WIDE_NUTS_BUDGET,
            FACTOR_BUDGET,
        )
    )
    n, p = target.observations.n, target.p
    can_use_gibbs = estimate_sweep_cost(modes[0]) < max(
        _MAX_EVALUATIONS_PER_SWEEP * target.evaluation_cost, _MAX_SWEEP_COST
    )
    factor_methods = []
    if get_factor_modes and _has_small_levels(target.observations):
        factor_methods = [partial(_sample_by_levels, get_factor_modes, factor_budget)]
    if len(modes) > MAX_MODES:  # Most are then combinations of the modes of single levels.
        yield from factor_methods
    if target.is_normal_mixture and n - p <= MAX_RESIDUAL_DF:
        yield partial(sample_from_prior, target, independence_budget)
    if not (can_use_gibbs and _has_narrow_ridges(modes)):
        transformed = get_transformed()
        log_weight_sd = transformed.normal_fit.log_weight_sd if len(modes) == 1 else math.inf
        if prefers_independence and log_weight_sd < _MAX_INDEPENDENCE_SD:
            yield partial(sample_from_map, transformed)
        if can_use_gibbs and p <= _MAX_METROPOLIS_COLUMNS and modes[0].skew_sd > _MAX_NUTS_SKEW_SD:
            yield partial(sample_by_gibbs, modes, gibbs_budget)
            return
        max_sd = _MAX_THREE_STEP_SD * math.sqrt(target.layout.dimension)
        if n >= _MIN_FIXED_STEP_ROWS and log_weight_sd < _MAX_ONE_STEP_SD:
            yield partial(sample_by_nuts, transformed, _ONE_STEP, nuts_budget)
        elif n >= _MIN_FIXED_STEP_ROWS and log_weight_sd < max_sd:
            yield partial(sample_by_nuts, transformed, _THREE_STEPS, nuts_budget)
        yield partial(sample_by_nuts, transformed, _FAST, nuts_budget)
        if len(modes) == 1:
            yield from factor_methods
        if not can_use_gibbs:
            yield partial(sample_by_nuts, transformed, _CONSERVATIVE, wide_budget)
        elif (p > _MAX_METROPOLIS_COLUMNS or target.has_intervals) and len(modes) == 1:
            yield partial(sample_by_nuts, transformed, _CONSERVATIVE, nuts_budget)
        else:
            small_budget = replace(nuts_budget, evaluations_per_draw=0)
            yield partial(sample_by_nuts, transformed, _CONSERVATIVE, small_budget)
    if can_use_gibbs:
        yield partial(sample_by_gibbs, modes, gibbs_budget)
    else:
        yield partial(sample_by_nuts, get_transformed(), _LAST_RESORT, None)


def _has_small_levels(observations: Observations) -> bool:
    """Return whether most columns are those of one factor, some of whose levels have few rows."""
    if observations.n - observations.p < _MIN_FACTOR_RESIDUAL_DF or not observations.factors:
        return False
    columns, level_indices = observations.factors[0]
    is_dominant = len(columns) >= max(_MIN_FACTOR_COLUMNS, observations.p / 2)
    return is_dominant and bool(np.bincount(level_indices).min() <= MAX_RARE_ROWS)


def _sample_by_levels(
    get_modes: Callable[[], list[FactorMode]],
    budget: Budget,
    settings: SamplerSettings,
    rng: np.random.Generator,
) -> SamplingResult | None:
    draws = sample_factor_posterior(get_modes(), settings, rng, budget)
    return (
        None if is_separated(draws) else SamplingResult(draws.select_chains(settings.chains), None)
    )


def _has_narrow_ridges(modes: list[Mode]) -> bool:
    """Return whether there are many modes, or barely separated ones at a small ν."""
    has_small_nu = modes[0].target.compute_nu(modes[0].position) < MAX_RIDGE_NU
    return len(modes) > MAX_MODES or (has_small_nu and count_separated_modes(modes) < len(modes))


def sample_by_nuts(
    posterior: TransformedPosterior,
    configuration: SamplerConfiguration,
    budget: Budget | None,
    settings: SamplerSettings,
    rng: np.random.Generator,
) -> SamplingResult | None:
    """Run NUTS, and again with thinning if the run was only too short and `budget` allows it."""
    if not configuration.is_exact_on_normal:
        settings = replace(settings, tune=max(settings.tune or 0, configuration.tune))
    max_steps = math.inf
    if budget is not None:
        tuned = replace(settings, tune=settings.tune or configuration.tune)
        max_steps = budget.count_evaluations(posterior.evaluation_cost + _NUTS_STEP_COST, tuned)
        min_steps = 1 if configuration.is_exact_on_normal else _MIN_STEPS_PER_DRAW
        if max_steps < min_steps * settings.chains * (settings.draws + configuration.tune):
            return None
    result, thinning = None, 1
    while True:
        longer = replace(settings, draws=settings.draws * thinning)
        with batch_evaluations(posterior.density, posterior.target, longer) as (density, threaded):
            run = run_nuts(
                density, posterior.draw_initial_position, configuration, threaded, rng, max_steps
            )
        if run is None:
            return result
        stats = {name: values[:, ::thinning].copy() for name, values in run.stats.items()}
        positions, masses = posterior.map_to_positions(
            np.concatenate(run.positions[:, ::thinning]), rng
        )
        positions = positions.reshape(settings.chains, settings.draws, -1)
        draws = build_draws("nuts", posterior.target, positions, stats, masses)
        result = SamplingResult(draws, partial(estimate_log_constant, posterior.density, run))
        if has_converged(draws) or configuration.is_exact_on_normal or budget is None:
            return result
        factor = max(2, math.ceil(2 * compute_run_length_factor(draws)))
        thinning, max_steps = thinning * factor, max_steps - run.step_count
        if factor * run.step_count > max_steps:
            return result
