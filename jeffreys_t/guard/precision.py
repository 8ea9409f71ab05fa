"""The rounding error of recorded values, estimated from the values alone."""

from typing import NamedTuple

import numpy as np

from jeffreys_t.utils.jit import compile_simd
from jeffreys_t.utils.typing import FloatArray, IndexArray

ULPS = 4 * np.finfo(float).eps

# Errors relative to a column's spread. Centering keeps the absolute error of the original values.
_DEFAULT_CENTERED_ERROR = 4e-12  # Covers an original mean of 30,000 spreads.
_MAX_CENTERED_ERROR = 1e-7
_MAX_UNCENTERED_ERROR = 1e-11  # A larger deviation from a grid may be a measurement.
_MAX_STEPS_PER_GAP = 2000
_MAX_SIGNIFICANT_DIGITS = 12
_GRID_SAMPLE_SIZE = 1000
_MIN_GAP, _MAX_DISTANCE = 1e-9, 9  # In spreads; the distance is from the median.
_GRID_TOLERANCE = 1e-3  # In grid steps.
_MAX_LOG_FALSE_POSITIVE_RATE = -14


class _Grids(NamedTuple):
    """The equally spaced grid, if any, of each column of a sample."""

    spreads: FloatArray
    steps: FloatArray  # 0 for a column on no grid.
    deviations: FloatArray  # The largest distance of a value from the grid.


def compute_means(values: FloatArray) -> FloatArray:
    """Return `values.mean(axis=0)` by a matrix product, which is faster for a tall array."""
    return np.full(len(values), 1 / len(values)) @ values


def estimate_inherited_errors(
    sample: FloatArray, means: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Estimate the absolute error that each column of `sample` has from centering or scaling.

    An affine function of decimals is an equally spaced grid, and its deviation from that grid is
    the error. A column on no grid may be a power or product of the others, so it gets their largest
    relative error. `means` are the column means over all rows.

    Returns
    -------
    steps, errors
        The grid spacing, or 0, and the error bound, which is 0 if nothing is inherited.
    """
    spreads, steps, deviations = _estimate_grids(sample)
    is_centered = np.abs(means) < _MAX_CENTERED_ERROR * spreads
    # Subtracting a large constant leaves multiples of that constant's unit in the last place.
    units = np.ldexp(1.0, np.frexp(deviations)[1] - 4)
    is_shifted = is_centered | (np.fmod(sample, units) == 0).all(axis=0)
    max_errors = np.where(is_shifted, _MAX_CENTERED_ERROR, _MAX_UNCENTERED_ERROR) * spreads
    is_on_grid = (steps > 0) & (deviations <= max_errors)
    is_inherited = is_on_grid & (deviations > ULPS * (np.abs(sample[0]) + 2 * spreads))
    errors = 4 * deviations * is_inherited
    shared_error = 4 * (errors[is_inherited] / spreads[is_inherited]).max(initial=0)
    is_off_grid = ~is_on_grid & (sample != np.rint(sample)).any(axis=0)
    relative_errors = np.maximum(shared_error, _DEFAULT_CENTERED_ERROR * is_centered)
    return steps * is_inherited, np.where(is_off_grid, relative_errors * spreads, errors)


def _estimate_grids(sample: FloatArray) -> _Grids:
    """Fit an equally spaced grid to each column of `sample`."""
    columns, n = np.sort(np.ascontiguousarray(sample.T), axis=1), len(sample)
    spreads = columns[:, 3 * n // 4] - columns[:, n // 4]
    spreads = np.where(spreads == 0, columns[:, -1] - columns[:, 0], spreads)
    offsets, gaps = columns - columns[:, n // 2, None], np.diff(columns, axis=1)
    is_near = np.abs(offsets) < _MAX_DISTANCE * spreads[:, None]
    is_gap = (gaps > _MIN_GAP * spreads[:, None]) & is_near[:, 1:] & is_near[:, :-1]
    gaps = np.sort(np.where(is_gap, gaps, np.inf), axis=1)
    steps, deviations = np.zeros((2, len(columns)))
    _fit_grids(np.where(is_near, offsets, 0), gaps, is_gap.sum(axis=1), steps, deviations)
    return _Grids(spreads, steps, deviations)


@compile_simd
def _fit_grids(
    offsets: FloatArray,
    gaps: FloatArray,
    gap_counts: IndexArray,
    steps: FloatArray,
    deviations: FloatArray,
) -> None:
    """Write the grid spacing of each row of `offsets` from a median, and its deviation from it.

    The spacing is an approximate common divisor of the row's first `gap_counts` sorted `gaps`, or 0
    if there is none.
    """
    for j in range(len(gaps)):
        gap_count = gap_counts[j]
        if gap_count < 2:
            continue
        for divisor in range(1, _MAX_STEPS_PER_GAP):
            step, total, multiple_sum = gaps[j, 0] / divisor, 0.0, 0.0
            for i in range(gap_count):
                multiple = np.rint(gaps[j, i] / step)
                if abs(gaps[j, i] - multiple * step) > _GRID_TOLERANCE * step:
                    step = 0.0
                    break
                total, multiple_sum = total + gaps[j, i], multiple_sum + multiple
                step = total / multiple_sum
            if step == 0:
                continue
            deviation = 0.0
            for i in range(offsets.shape[1]):
                deviation = max(
                    deviation, abs(offsets[j, i] - np.rint(offsets[j, i] / step) * step)
                )
            log_probability = (gap_count - 1) * np.log(max(2 * deviation / step, 1e-17))
            if log_probability + 2 * np.log(divisor) < _MAX_LOG_FALSE_POSITIVE_RATE:
                steps[j], deviations[j] = step, deviation
                break


def estimate_storage_errors(values: FloatArray) -> tuple[FloatArray, int]:
    """Bound the error of each of `values` from storage as decimals or as float32.

    Also return the number of significant digits in use. Values with more than 12 have an error only
    if they are on a grid, as after a change of units.
    """
    magnitudes = np.abs(values)
    if (values.astype(np.float32) == values).all() and (values * 2**10 % 1).any():
        return _estimate_float32_errors(magnitudes), 7
    nonzero = magnitudes[magnitudes > 0]
    if not len(nonzero):
        return magnitudes, 0
    exponents = np.floor(np.log10(nonzero))
    digit_counts = np.full(len(nonzero), _MAX_SIGNIFICANT_DIGITS + 1)
    for digit_count in range(_MAX_SIGNIFICANT_DIGITS, 0, -1):
        multiples = nonzero / 10.0 ** (exponents + 1 - digit_count)
        digit_counts[np.abs(multiples - np.rint(multiples)) <= ULPS * multiples] = digit_count
    max_digit_count = int(digit_counts.max())
    if max_digit_count > _MAX_SIGNIFICANT_DIGITS:
        step = _estimate_grids(values[:_GRID_SAMPLE_SIZE, None]).steps[0]
        return np.full(len(values), step / 2), max_digit_count
    # The format fixes either the number of decimals or the number of significant digits.
    steps = np.full(len(values), 10.0 ** (exponents + 1 - digit_counts).min())
    steps[magnitudes > 0] = np.maximum(steps[0], 10.0 ** (exponents + 1 - max_digit_count))
    if 7 <= max_digit_count <= 9:  # The shortest decimals that identify float32 values.
        steps = np.maximum(steps, 2 * _estimate_float32_errors(magnitudes))
    return steps / 2, max_digit_count


def _estimate_float32_errors(magnitudes: FloatArray) -> FloatArray:
    """Centering leaves multiples of a power of 2, the unit in the last place before centering."""
    mantissas, exponents = np.frexp(magnitudes[magnitudes > 0].astype(np.float32))
    integers = np.ldexp(mantissas, 24).astype(np.int64)
    common_unit = np.ldexp(integers & -integers, exponents - 24).min()
    return np.maximum(magnitudes * np.finfo(np.float32).eps, common_unit)
