"""The log likelihood of one block of rows, as callbacks that any density can invoke.

Row i has the residual r_i, the inverse scale `inputs[INVERSE_SCALE]` × c_i, and a two-piece t
distribution with the median 0, which is Student's t at α = 0. For a block of m rows, the caller
allocates `inputs` and `outputs` of `HEADER_SIZE + 2 m` values, calls `write_parameters`, and runs
`invoke_callback(likelihood, inputs, outputs, value)`, which overwrites `value[0]` and `outputs`.

    part     inputs                              outputs
    header   parameters, BLOCK_INDEX, ROW_COUNT  DLOGP_DLOG_SCALE, DLOGP_DNU, DLOGP_DSKEW
    next m   r_i                                 −(∂ log p / ∂r_i) / inputs[INVERSE_SCALE]
    last m   c_i, or 1 for a constant scale      ∂ log p / ∂ log(scale of row i)

For each point observation the caller adds log(inverse scale of the row) and the logarithm of the
t density at 0, with their derivatives. After `ROW_COUNT` rows, pad a block with r_i = 0 and a
finite c_i > 0.
"""

import math
from typing import Any

from numba import carray

from jeffreys_t.numerics.interval_probability import (
    compute_log1p_excess,
    compute_log_interval,
    compute_log_skewed_interval,
    tabulate_coefficients,
)
from jeffreys_t.numerics.two_piece_median import compute_two_piece_median
from jeffreys_t.sampling.density.callback import OK, CompiledCallback, get_arguments, get_array_3d
from jeffreys_t.utils.jit import compile_kernel, compile_simd
from jeffreys_t.utils.typing import FloatArray

HEADER_SIZE = 8
INVERSE_SCALE, NU, SKEW, BLOCK_INDEX, ROW_COUNT = range(5)
_MEDIAN, _DMEDIAN_DNU, _DMEDIAN_DSKEW = range(5, HEADER_SIZE)
DLOGP_DLOG_SCALE, DLOGP_DNU, DLOGP_DSKEW = range(3)

_MAX_SERIES_ARGUMENT = 0.004  # Of `compute_log1p_excess`.
_MAX_PARTIAL_PRODUCT = 1e50


def build_point_likelihood(has_row_scales: bool, has_skew: bool) -> CompiledCallback:
    """Return the callback for point observations. Without either option it skips c_i and α."""
    if has_skew:
        return CompiledCallback(_evaluate_skewed_points, 0, ())
    return CompiledCallback(_evaluate_scaled_points if has_row_scales else _evaluate_points, 0, ())


def build_interval_likelihood(bounds: FloatArray, has_skew: bool) -> CompiledCallback:
    """Return the callback for rounded and censored observations.

    `bounds`, of shape (blocks, 3, m), holds each row's lower and upper limit less its response,
    in the units of r_i, and the number of times that it occurs, which is 0 for padding.
    """
    function = _evaluate_skewed_intervals if has_skew else _evaluate_symmetric_intervals
    return CompiledCallback(function, 0, (bounds,))


@compile_kernel
def write_parameters(header: FloatArray, inverse_scale: float, nu: float, skew: float) -> None:
    """Set the parameters of the following blocks, and invalidate the cache of `get_median`."""
    header[INVERSE_SCALE], header[NU], header[SKEW] = inverse_scale, nu, skew
    header[_MEDIAN] = math.nan


@compile_kernel
def get_median(header: FloatArray) -> tuple[float, float, float]:
    """Return `compute_two_piece_median`, cached in `header`. Symmetric models never compile it."""
    if math.isnan(header[_MEDIAN]):
        terms = compute_two_piece_median(header[NU], header[SKEW])
        header[_MEDIAN], header[_DMEDIAN_DNU], header[_DMEDIAN_DSKEW] = terms
    return header[_MEDIAN], header[_DMEDIAN_DNU], header[_DMEDIAN_DSKEW]


@compile_kernel
def compute_log_median_interval(
    z: float, below: float, above: float, header: FloatArray, table: FloatArray
) -> tuple[float, float, float, float, float]:
    """Return `compute_log_skewed_interval` for a `z` that is measured from the median."""
    median, dmedian_dnu, dmedian_dskew = get_median(header)
    log_p, dz, dlog_z, dnu, dskew = compute_log_skewed_interval(
        z + median, below, above, header[SKEW], header[NU], table
    )
    return log_p, dz, dlog_z - dz * median, dnu + dz * dmedian_dnu, dskew + dz * dmedian_dskew


@compile_simd
def _sum_point_terms(
    residuals: FloatArray, inverse_scale: float, nu: float, scores: FloatArray
) -> tuple[float, float]:
    """Return Σw and Σ(log1p(t) − w), with t = z²/ν and w = t/(1+t), using one logarithm."""
    w_sum = series = 0.0
    product = 1.0
    multiplier = inverse_scale / math.sqrt(nu)
    gain = (nu + 1) / math.sqrt(nu)
    for i in range(len(residuals)):
        x = residuals[i] * multiplier
        factor = 1 + x * x
        ratio = x / factor
        scores[i] = gain * ratio
        w_sum += x * ratio
        series += compute_log1p_excess(x * ratio)
        product *= factor
    if w_sum < _MAX_SERIES_ARGUMENT and product < 2:  # At huge ν the product rounds t away.
        return w_sum, series
    logarithm = 0.0
    if product == math.inf:  # Extreme outliers or a tiny σ: take logarithms of partial products.
        product = 1.0
        for i in range(len(residuals)):
            product *= 1 + (residuals[i] * multiplier) ** 2
            if product > _MAX_PARTIAL_PRODUCT:
                logarithm += math.log(product)
                product = 1.0
    return w_sum, logarithm + math.log(product) - w_sum


@compile_kernel
def _evaluate_student_t(
    header: FloatArray, residuals: FloatArray, derivatives: FloatArray, scores: FloatArray
) -> float:
    nu = header[NU]
    w_sum, excess = _sum_point_terms(residuals, header[INVERSE_SCALE], nu, scores)
    derivatives[DLOGP_DLOG_SCALE] = (nu + 1) * w_sum
    derivatives[DLOGP_DNU] = 0.5 * (w_sum / nu - excess)
    derivatives[DLOGP_DSKEW] = 0.0
    return -0.5 * (nu + 1) * (w_sum + excess)


def _evaluate_points(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    x, out = carray(inputs, length), carray(outputs, length)
    stop = (len(x) + HEADER_SIZE) // 2
    value[0] = _evaluate_student_t(x, x[HEADER_SIZE:stop], out, out[HEADER_SIZE:stop])
    return OK


@compile_simd
def _evaluate_two_piece_t(x: FloatArray, shift: float, out: FloatArray) -> tuple[float, float]:
    """Return the log likelihood at the residuals r_i·c_i + `shift` from the mode, and Σ scores."""
    stop, row_count = (len(x) + HEADER_SIZE) // 2, int(x[ROW_COUNT])
    residuals, row_factors = x[HEADER_SIZE:stop], x[stop:]
    scores, scaled = out[HEADER_SIZE:stop], out[stop:]
    inverse_scale, right, left = x[INVERSE_SCALE], 1 / (1 + x[SKEW]), 1 / (1 - x[SKEW])
    for i in range(len(scaled)):
        residual = residuals[i] * row_factors[i] + (shift if i < row_count else 0.0)
        scaled[i] = residual * (right if residual > 0 else left)
    log_likelihood = _evaluate_student_t(x, scaled, out, scores)
    score_sum = dlogp_dlog_scale = dlogp_dskew = 0.0
    for i in range(len(scaled)):
        signed_factor = right if scaled[i] > 0 else -left
        dlogp_dskew += scaled[i] * scores[i] * signed_factor
        score = scores[i] * abs(signed_factor)
        scores[i] = score * row_factors[i]
        scaled[i] = scores[i] * residuals[i] * inverse_scale  # The derivative in the log scale.
        score_sum += score
        dlogp_dlog_scale += scaled[i]
    out[DLOGP_DLOG_SCALE], out[DLOGP_DSKEW] = dlogp_dlog_scale, dlogp_dskew * inverse_scale
    return log_likelihood, score_sum


def _evaluate_scaled_points(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    value[0], _ = _evaluate_two_piece_t(carray(inputs, length), 0.0, carray(outputs, length))
    return OK


def _evaluate_skewed_points(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    x, out = carray(inputs, length), carray(outputs, length)
    median, dmedian_dnu, dmedian_dskew = get_median(x)
    value[0], score_sum = _evaluate_two_piece_t(x, median / x[INVERSE_SCALE], out)
    out[DLOGP_DNU] -= score_sum * dmedian_dnu
    out[DLOGP_DSKEW] -= score_sum * dmedian_dskew
    return OK


@compile_kernel
def _sum_interval_terms(
    bounds: FloatArray, skew: float | None, x: FloatArray, out: FloatArray
) -> float:
    """Return the log likelihood of a block. With `skew=None`, numba omits the skewed branch."""
    lower_limits, upper_limits, counts = bounds[0], bounds[1], bounds[2]
    size, nu = len(counts), x[NU]
    table = tabulate_coefficients(nu)
    total = out[DLOGP_DLOG_SCALE] = out[DLOGP_DNU] = out[DLOGP_DSKEW] = 0.0
    for i in range(size):
        row, count = HEADER_SIZE + i, counts[i]
        out[row] = out[row + size] = 0.0
        if count > 0:
            inverse_scale = x[INVERSE_SCALE] * x[row + size]
            z = x[row] * inverse_scale
            below, above = lower_limits[i] * inverse_scale, upper_limits[i] * inverse_scale
            if skew is None:
                log_p, dz, dlog_z, dnu = compute_log_interval(z, below, above, nu, table)
            else:
                log_p, dz, dlog_z, dnu, dskew = compute_log_median_interval(
                    z, below, above, x, table
                )
                out[DLOGP_DSKEW] += count * dskew
            total += count * log_p
            out[row], out[row + size] = -count * dz * x[row + size], -count * dlog_z
            out[DLOGP_DLOG_SCALE] -= count * dlog_z
            out[DLOGP_DNU] += count * dnu
    return total


def _evaluate_symmetric_intervals(
    length: int, inputs: Any, outputs: Any, value: Any, data: Any
) -> int:
    x, bounds = carray(inputs, length), get_array_3d(get_arguments(data)[0])
    value[0] = _sum_interval_terms(bounds[int(x[BLOCK_INDEX])], None, x, carray(outputs, length))
    return OK


def _evaluate_skewed_intervals(
    length: int, inputs: Any, outputs: Any, value: Any, data: Any
) -> int:
    x, bounds = carray(inputs, length), get_array_3d(get_arguments(data)[0])
    value[0] = _sum_interval_terms(bounds[int(x[BLOCK_INDEX])], x[SKEW], x, carray(outputs, length))
    return OK
