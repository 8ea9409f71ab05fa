"""Pareto-smoothed importance sampling for many rows at once.

This is ArviZ's algorithm, and the tests hold it to ArviZ's numbers. ArviZ takes one row at a time
and keeps every weight; here only each row's tail is sorted, and only sums are kept.
"""

import math

import numpy as np
from scipy import special

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.pointwise import compute_log_likelihood, iter_chunks
from jeffreys_t.utils.typing import FloatArray

# Weights that all lie within this factor of each other have no tail that could matter.
_FLAT = 1.5


def importance_loo(fit: FittedModel) -> FloatArray:
    """For each row: its log density given the other rows, given all rows, and its Pareto k."""
    tail = _tail_length(fit)
    chunks = iter_chunks(fit.observations, fit.draws)
    return np.hstack(
        [
            smoothed_loo(compute_log_likelihood(rows, fit.spec.family, fit.draws), tail)
            for rows in chunks
        ]
    )


def good_k(draws: int) -> float:
    """The largest Pareto k at which this many draws give a reliable estimate."""
    return min(1 - 1 / math.log10(draws), 0.7)


# A likelihood that spans more than floats can hold ends as k = ∞, which calls for a refit.
@np.errstate(all="ignore")
def smoothed_loo(log_likelihood: FloatArray, tail: int) -> FloatArray:
    """`importance_loo` from an array (rows, draws), smoothing the `tail` largest weights."""
    draws = log_likelihood.shape[1]
    values = np.partition(log_likelihood, tail, axis=1)
    least, most = values[:, :tail].min(axis=1), values.max(axis=1)
    within = most + np.log(np.exp(values - most[:, None]).mean(axis=1))

    weights = np.exp(least[:, None] - values)
    raw, cutoff = np.sort(weights[:, :tail], axis=1), weights[:, [tail]]
    k, scale = _fit_pareto(raw - cutoff)
    survival = 1 - (np.arange(tail) + 0.5) / tail
    smooth = np.minimum(cutoff + scale[:, None] * special.boxcox(1 / survival, k[:, None]), 1)
    smooth = np.where(np.isfinite(k)[:, None], smooth, raw)
    # Each weight that was not smoothed cancels its own likelihood.
    above = draws - tail + (smooth / raw).sum(axis=1)
    without = least + np.log(above / (weights[:, tail:].sum(axis=1) + smooth.sum(axis=1)))

    k[~np.isfinite(k + without)] = np.inf
    k[(k > good_k(draws)) & (most - least < math.log(_FLAT))] = 0.0
    return np.array([without, within, k])


def _fit_pareto(excess: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Shape and scale for each sorted row, by Zhang & Stephens's rule with ArviZ's prior on k."""
    n = excess.shape[1]
    nodes = 30 + math.isqrt(n)
    quartile = excess[:, [int(n / 4 - 0.5)]]
    grid = (1 - np.sqrt(nodes / (np.arange(nodes) + 0.5))) / (3 * quartile) + 1 / excess[:, -1:]
    shapes = np.log1p(-grid[:, :, None] * excess[:, None]).mean(axis=2)
    profile = n * (np.log(-grid / shapes) - shapes - 1)
    best = (grid * special.softmax(profile, axis=1)).sum(axis=1)
    k = np.log1p(-best[:, None] * excess).mean(axis=1)
    return (n * k + 5) / (n + 10), -k / best


def _tail_length(fit: FittedModel) -> int:
    """As `az.loo` chooses it, from the mean effective sample size of the parameters."""
    from arviz_stats.base import array_stats

    values = fit.draws.stack_scalars()
    draws, efficiency = fit.draws.size, 1.0
    if fit.draws.shape[0] > 1:
        spread = np.ptp(values, axis=(1, 2), keepdims=True)
        sizes = array_stats.ess(values / np.where(spread > 0, spread, 1), method="mean")
        efficiency = sizes.mean() / draws
    length = 3 * math.sqrt(draws / efficiency) if draws * efficiency > 225 else draws / 5
    return max(5, int(length))
