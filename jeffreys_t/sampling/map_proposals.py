"""Independence Metropolis sampling from a transport map that is nearly exact.

The proposals do not depend on the state and need no gradient, so they are evaluated in batches, on
all cores. Their importance weights show how exact the map is, and give the marginal likelihood.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jeffreys_t.sampling.convergence import REFERENCE_DRAW_COUNT
from jeffreys_t.sampling.density.batch_likelihood import build_batch_likelihood
from jeffreys_t.sampling.independence import select_states
from jeffreys_t.sampling.method import SamplingResult, build_draws
from jeffreys_t.sampling.reparameterization.transformed_posterior import TransformedPosterior
from jeffreys_t.sampling.reparameterization.transport_map import apply_transport_map
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.threads import map_in_threads
from jeffreys_t.utils.typing import FloatArray, IndexArray

_BURN_IN = 20  # Bounded weights make the chain forget its first state within these draws.
# The tails of the t proposal must outweigh the errors of the map, which shrink with more rows.
_DF_PER_DIMENSION, _DF_PER_ROW = 2.5, 0.1
# The likelihood stays positive at α = ±1, so atanh α has exponential tails. A sinh covers them.
_SKEW_TAIL_PER_SD = 2.5
# A weight may be this multiple of the mean, for each proposal of a draw. No proposal then holds
# over 0.1% of the weight of 4,000 draws, and the mass that none reached is of that order.
_MAX_WEIGHT = 4.0
_MAX_REPEAT_PROBABILITY = 0.1  # A draw repeats the previous one with this probability.
_MIN_OPERATIONS_PER_DRAW, _MAX_OPERATIONS_PER_DRAW = 2500, 10_000
# This many proposals cost about one draw from NUTS. A matrix product makes them much cheaper.
_MAX_EXPENSIVE_THINNING, _MAX_PRODUCT_THINNING = 3, 10
_MAX_STORED_VALUES = 5e7  # This limits the thinning.
_OPERATIONS_PER_TASK, _MIN_TASK_SIZE, _MAX_TASK_SIZE = 2e8, 8, 1024


class _Proposals(NamedTuple):
    zs: FloatArray
    log_weights: FloatArray  # The log ratio of the posterior's density to the proposal's.


def sample_from_map(
    posterior: TransformedPosterior, settings: SamplerSettings, rng: np.random.Generator
) -> Iterator[SamplingResult]:
    """Yield one run, or none if some weights are too large for the affordable proposal count."""
    burn_in, cost = max(settings.tune or 0, _BURN_IN), posterior.evaluation_cost
    draw_count = settings.chains * (burn_in + settings.draws)
    has_product = posterior.target.is_normal_mixture and len(posterior.maps) == 1
    max_weight = _MAX_WEIGHT * math.sqrt(max(1, draw_count / REFERENCE_DRAW_COUNT))
    max_thinning = min(
        max(
            _MAX_PRODUCT_THINNING if has_product else _MAX_EXPENSIVE_THINNING,
            int(_MAX_OPERATIONS_PER_DRAW / cost),
        ),
        math.ceil(_MAX_STORED_VALUES / (draw_count * posterior.density.dimension)),
    )
    thinning, count = min(math.ceil(_MIN_OPERATIONS_PER_DRAW / cost), max_thinning), 0
    batches: list[_Proposals] = []
    while count < thinning * draw_count:
        batches += _draw_proposals(posterior, thinning * draw_count - count, settings.cores, rng)
        log_weights = np.concatenate([batch.log_weights for batch in batches])
        count, weights = len(log_weights), np.exp(log_weights - log_weights.max())
        if not (required := 1 / weights.mean() / max_weight) <= max_thinning:
            return
        rejection_rate = np.abs(np.diff(weights)).mean() / weights.mean() / 2
        efficient = min(math.log(_MAX_REPEAT_PROBABILITY, rejection_rate), max_thinning)
        thinning = max(thinning, math.ceil(required), math.ceil(efficient))

    zs = np.concatenate([batch.zs for batch in batches])
    steps = np.arange(count).reshape(settings.chains, -1)
    states = np.concatenate(
        [
            chain[0] + select_states(log_weights[chain], rng.standard_exponential(len(chain)))
            for chain in steps
        ]
    )
    kept = steps[:, (burn_in + 1) * thinning - 1 :: thinning]
    positions, masses = posterior.map_to_positions(zs[states[kept].ravel()], rng)
    log_mean = float(log_weights.max() + math.log(weights.mean()))
    stats = _compute_statistics(log_weights - log_mean, states, kept)
    stats["proposal_count"] = np.full(kept.shape, thinning)
    draws = build_draws(posterior.target, positions.reshape(*kept.shape, -1), stats, masses)
    error = float(weights.std() / weights.mean() / math.sqrt(count))
    yield SamplingResult(draws, lambda _: (log_mean, error))


def _draw_proposals(
    posterior: TransformedPosterior, count: int, cores: int | None, rng: np.random.Generator
) -> list[_Proposals]:
    """Draw from a t distribution around the normal fit, in the same batches for any `cores`."""
    target, density, d = posterior.target, posterior.density, posterior.density.dimension
    center, scale, _ = posterior.normal_fit
    df, likelihood = _DF_PER_DIMENSION * d + _DF_PER_ROW * target.observations.n, None
    constant = math.lgamma((df + d) / 2) - math.lgamma(df / 2)
    constant -= d / 2 * math.log(df * math.pi * scale**2)
    skew, tail = target.layout.skew, _SKEW_TAIL_PER_SD * posterior.skew_sd
    if len(posterior.maps) == 1:
        likelihood = build_batch_likelihood(target)

    def draw_batch(task: tuple[int, np.random.Generator]) -> _Proposals:
        size, rng = task
        ts = rng.standard_normal((size, d)) / np.sqrt(rng.chisquare(df, (size, 1)) / df)
        log_proposal_densities = constant - (df + d) / 2 * np.log1p(np.vecdot(ts, ts) / df)
        log_proposal_densities -= np.log(np.cosh(tail * ts[:, skew])).sum(axis=1)
        ts[:, skew] = np.sinh(tail * ts[:, skew]) / tail
        zs = center + scale * ts
        if likelihood is None:
            values = density(zs)[0]
        else:
            positions, values = apply_transport_map(density, zs)
            values = values + target.global_density(positions)[0] + likelihood(positions)
            values[~np.isfinite(values)] = -np.inf
        return _Proposals(zs, values - log_proposal_densities)

    size = np.clip(
        _OPERATIONS_PER_TASK // posterior.evaluation_cost, _MIN_TASK_SIZE, _MAX_TASK_SIZE
    )
    sizes = np.diff([0, *range(1, count, int(size)), count]).tolist()  # The first runs alone.
    tasks = list(zip(sizes, rng.spawn(len(sizes)), strict=True))
    return map_in_threads(draw_batch, tasks, "Sampling", cores)


def _compute_statistics(
    log_weights: FloatArray, states: IndexArray, kept: IndexArray
) -> dict[str, np.ndarray]:
    """Return the outcome of the Metropolis steps `kept`, and the weights of their states."""
    log_ratios = log_weights[kept] - log_weights[states[kept - 1]]
    return {
        "accepted": states[kept] == kept,
        "acceptance_rate": np.exp(log_ratios.clip(max=0)),
        "log_weight": log_weights[states[kept]],
    }
