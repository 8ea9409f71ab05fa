"""Rank-normalized split ESS and R-hat, as defined by Vehtari et al. (2021).

Tail ESS follows that paper, Stan and `az.ess(method="tail", prob=0.05)`: it is the smaller ESS of
the 5% and 95% quantiles. `az.summary` defaults to 5.5% and 94.5%, so its `ess_tail` differs
slightly; bulk ESS and R-hat are equal. ArviZ is not called because it transforms whole chains where
a few lags suffice, which takes longer than sampling a small model.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from jeffreys_t.utils.interruption import iter_step_ranges
from jeffreys_t.utils.jit import (
    compile_kernel,
    compile_simd,
)
from jeffreys_t.utils.typing import FloatArray, IndexArray

_TAIL_PROBABILITY = 0.05
_OPERATIONS_PER_DRAW = 100
_MIN_VARIANCE = 1e-20  # A series with a smaller variance is constant.


def compute_diagnostics(values: FloatArray) -> FloatArray:
    """Return bulk ESS, tail ESS and R-hat with shape (3, k), for `values` of (k, chain, draw)."""
    ranges = iter_step_ranges(len(values), _OPERATIONS_PER_DRAW * values[0].size)
    return np.hstack([_diagnose_scalars(values[start:stop]) for start, stop in ranges])


def _diagnose_scalars(values: FloatArray) -> FloatArray:
    k, chain_count, draw_count = values.shape
    half = draw_count // 2
    split = np.concatenate([values[..., :half], values[..., -half:]], axis=1)
    split = np.ascontiguousarray(split.reshape(k, -1))
    scores, order = _compute_normal_scores(split.shape[1]), split.argsort()
    quantiles = np.quantile(
        np.sort(values.reshape(k, -1)),
        [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY],
        axis=1,
        overwrite_input=True,
    )
    return np.array(
        [
            _diagnose_scalar(split[j], order[j], quantiles[:, j], 2 * chain_count, scores)
            for j in range(k)
        ]
    ).T


@lru_cache(maxsize=4)
def _compute_normal_scores(size: int) -> FloatArray:
    """Return the normal scores of the ranks 1, 1½, 2, …, `size`; ties have their mean rank."""
    return ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))


def _diagnose_scalar(
    x: FloatArray, order: IndexArray, quantiles: FloatArray, chain_count: int, scores: FloatArray
) -> tuple[float, float, float]:
    """Return bulk ESS, tail ESS and R-hat of the flattened split chains `x`, sorted by `order`."""
    buffer = np.empty(len(x))
    series = buffer.reshape(chain_count, -1)
    ess_tail = math.inf
    for quantile in quantiles:
        buffer[:] = x <= quantile
        ess_tail = min(ess_tail, _compute_ess_and_rhat(series)[0])
    _normalize_ranks(x, order, scores, buffer)
    ess_bulk, rhat = _compute_ess_and_rhat(series)
    distances, folded_order = np.empty_like(x), np.empty_like(order)
    _fold_at_median(x, order, distances, folded_order)
    _normalize_ranks(distances, folded_order, scores, buffer)
    return ess_bulk, ess_tail, max(rhat, _compute_ess_and_rhat(series)[1])


@compile_kernel
def _fold_at_median(
    x: FloatArray, order: IndexArray, distances: FloatArray, folded_order: IndexArray
) -> None:
    """Write the distances from the median, and their order, by merging the halves of `order`."""
    size = len(x)
    left, right = size // 2 - 1, size // 2
    median = (x[order[left]] + x[order[right]]) / 2
    for i in range(size):
        distances[i] = abs(x[i] - median)
    for i in range(size):
        if right == size or (left >= 0 and distances[order[left]] <= distances[order[right]]):
            folded_order[i], left = order[left], left - 1
        else:
            folded_order[i], right = order[right], right + 1


@compile_kernel
def _normalize_ranks(x: FloatArray, order: IndexArray, scores: FloatArray, out: FloatArray) -> None:
    """Write the normal score of the rank of each of `x` to `out`."""
    first = 0
    for last in range(len(x)):
        if last + 1 == len(x) or x[order[last + 1]] != x[order[first]]:
            for i in range(first, last + 1):
                out[order[i]] = scores[first + last]
            first = last + 1


@compile_simd
def _compute_autocovariance(centered: FloatArray, lag: int) -> float:
    total = 0.0
    for chain in range(len(centered)):
        leading, lagged = centered[chain], centered[chain, lag:]
        for i in range(len(lagged)):
            total += leading[i] * lagged[i]
    return total / centered.size


@compile_simd
def _compute_ess_and_rhat(series: FloatArray) -> tuple[float, float]:
    """Compute ESS by Geyer's initial monotone sequence, and R-hat. Center `series` in place."""
    chain_count, draw_count = series.shape
    mean_sum = square_sum = 0.0
    for chain in range(chain_count):
        mean = 0.0
        for i in range(draw_count):
            mean += series[chain, i]
        mean /= draw_count
        for i in range(draw_count):
            series[chain, i] -= mean
        mean_sum, square_sum = mean_sum + mean, square_sum + mean * mean
    variance = _compute_autocovariance(series, 0)
    within_variance = variance * draw_count / (draw_count - 1)
    pooled_variance = variance + (square_sum - mean_sum * mean_sum / chain_count) / (
        chain_count - 1
    )
    if pooled_variance < _MIN_VARIANCE:
        return float(series.size), math.nan

    even, odd = 1.0, 1 - (within_variance - _compute_autocovariance(series, 1)) / pooled_variance
    tau, min_pair_sum, lag = -1.0, math.inf, 2
    while lag < draw_count - 2 and even + odd > 0:
        min_pair_sum = min(min_pair_sum, even + odd)
        tau += 2 * min_pair_sum
        even = 1 - (within_variance - _compute_autocovariance(series, lag)) / pooled_variance
        odd = 1 - (within_variance - _compute_autocovariance(series, lag + 1)) / pooled_variance
        lag += 2
    if even > 0 or even + odd >= 0:
        tau += even
    return series.size / max(tau, 1 / math.log10(series.size)), math.sqrt(
        pooled_variance / within_variance
    )
