"""Statistics of each row of an array (rows, draws), and threaded passes over its chunks."""

from collections.abc import Callable

import numpy as np

from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.numerics.simd_math import compute_exp
from jeffreys_t.utils.threads import map_in_threads
from jeffreys_t.utils.typing import FloatArray

_CHUNK_SIZE = 2**17  # This many rows × draws fit in the CPU cache.


def map_row_chunks(
    function: Callable[[slice], FloatArray],
    row_count: int,
    draw_count: int,
    label: str,
) -> FloatArray:
    """Apply `function` to consecutive slices of the rows, and concatenate along the last axis."""
    row_slices = list(iter_row_slices(row_count, draw_count, _CHUNK_SIZE))
    return np.concatenate(map_in_threads(function, row_slices, label), axis=-1)


def compute_row_quantiles(values: FloatArray, probabilities: FloatArray) -> FloatArray:
    """Return `np.quantile(values, probabilities, axis=1)`, and reorder each row of `values`.

    NumPy sorts, and selects a single rank, with SIMD code; `np.quantile` uses neither.
    """
    fraction, rank = np.modf(probabilities * (values.shape[1] - 1))
    lower_rank = rank.astype(int)
    upper_rank = np.minimum(lower_rank + 1, values.shape[1] - 1)
    if len(probabilities) == 1:
        values.partition(lower_rank[0])
        upper = values[:, upper_rank[0] :].min(axis=1, keepdims=True)
    else:
        values.sort()
        upper = values[:, upper_rank]
    lower = values[:, lower_rank]
    return (lower + fraction * (upper - lower)).T


def compute_row_medians(values: FloatArray) -> FloatArray:
    """Return the median of each row of `values`, and reorder that row."""
    return compute_row_quantiles(values, np.array([0.5]))[0]


def compute_log_mean_exp(values: FloatArray) -> FloatArray:
    """Return the log of the mean of exp(`values`) along the last axis, without underflow."""
    maximum = np.nan_to_num(values.max(axis=-1))
    with np.errstate(divide="ignore"):
        return maximum + np.log(compute_exp(values - maximum[..., None]).mean(axis=-1))
