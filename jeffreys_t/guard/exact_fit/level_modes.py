"""The compiled modal step: the effects of one level that fit the most of its rows exactly."""

import numpy as np

from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray, IndexArray

_TRIALS_PER_PIVOT = 16
_CANCELLATION_TOLERANCE = 1e-11
_LCG_MULTIPLIER, _LCG_MODULUS = 48271, 2**31 - 1  # Park and Miller's generator.


@compile_kernel
def _eliminate_column(block: FloatArray, size: int, column: int, start_row: int) -> None:
    """Use `column` to zero the later columns of `block` in a pivot row from `start_row` on."""
    for offset in range(size):
        pivot = (start_row + offset) % size
        if block[column, pivot] != 0:
            for j in range(column + 1, len(block)):
                ratio = block[j, pivot] / block[column, pivot]
                for i in range(size):
                    value = block[j, i] - ratio * block[column, i]
                    is_zero = abs(value) <= _CANCELLATION_TOLERANCE * abs(block[j, i])
                    block[j, i] = 0.0 if is_zero else value
            return


@compile_kernel
def _subtract_mode(
    block: FloatArray, size: int, ratios: FloatArray, noise: FloatArray, tolerance: float
) -> float:
    """Subtract the modal multiple of `block[-2]` from `block[-1]`; return the mode's `noise`."""
    count, sum_of_magnitudes = 0, 0.0
    for i in range(size):
        if block[-2, i] != 0:
            ratios[count] = block[-1, i] / block[-2, i]
            sum_of_magnitudes += abs(block[-2, i])
            count += 1
    if not count:
        return 0.0
    ratios[:count].sort()
    width = tolerance * count / sum_of_magnitudes
    best_score, best_index, start = 0.0, 0, 0
    for i in range(count):
        while ratios[i] - ratios[start] > width:
            start += 1
        score = i - start + 1 + noise[start]
        if score > best_score:
            best_score, best_index = score, start
    for i in range(size):
        block[-1, i] -= ratios[best_index] * block[-2, i]
    return noise[best_index]


@compile_kernel
def fit_level_modes(
    order: IndexArray,
    boundaries: IndexArray,
    covariates: FloatArray,
    residuals: FloatArray,
    noise: FloatArray,
    tolerance: float,
) -> None:
    """Update `residuals` so that each level has as many within `tolerance` of 0 as possible.

    Parameters
    ----------
    order, boundaries
        The rows of level k are `order[boundaries[k] : boundaries[k + 1]]`.
    covariates
        Of shape (n, q). Each trial fits q − 1 pivot rows, and takes the mode of the last effect.
    noise
        Of length n, and not negative. It is added to the counts, for simulated annealing.
    """
    q, max_size = covariates.shape[1], 0
    for level in range(len(boundaries) - 1):
        max_size = max(max_size, boundaries[level + 1] - boundaries[level])
    block, ratios, state = np.empty((q + 1, max_size)), np.empty(max_size), 1
    for level in range(len(boundaries) - 1):
        start, size = boundaries[level], boundaries[level + 1] - boundaries[level]
        best_score = 0.0
        for i in range(size):
            best_score += abs(residuals[order[start + i]]) <= tolerance
        max_trial_count = max(1, _TRIALS_PER_PIVOT * (q - 1))
        for trial in range(min(size, max_trial_count) if q <= 2 else max_trial_count):
            if best_score >= size:
                break
            for i in range(size):
                for j in range(q):
                    block[j, i] = covariates[order[start + i], j]
                block[q, i] = residuals[order[start + i]]
            for j in range(q - 1):
                state = state * _LCG_MULTIPLIER % _LCG_MODULUS
                is_exhaustive = j == 0 and size <= max_trial_count
                _eliminate_column(block, size, j, trial if is_exhaustive else state)
            score = _subtract_mode(block, size, ratios, noise[start:], tolerance)
            for i in range(size):
                score += abs(block[q, i]) <= tolerance
            if score > best_score:
                best_score = score
                for i in range(size):
                    residuals[order[start + i]] = block[q, i]
