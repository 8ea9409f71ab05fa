"""The log likelihood of one block of rows, as callbacks that any density can invoke.

Row i has the residual r_i, the inverse scale `inputs[INVERSE_SCALE]` × c_i, and a two-piece t
distribution, which is Student's t at α = 0. For a block of m rows, the caller allocates `inputs`
and `outputs` of `HEADER_SIZE + 2 m` values, and runs
`invoke_callback(likelihood, inputs, outputs, value)`, which overwrites `value[0]` and `outputs`.

    part     inputs                                 outputs
    header   INVERSE_SCALE, NU, SKEW, BLOCK_INDEX   DLOGP_DLOG_SCALE, DLOGP_DNU, DLOGP_DSKEW
    next m   r_i                                    −(∂ log p / ∂r_i) / inputs[INVERSE_SCALE]
    last m   c_i, or 1 for a constant scale         ∂ log p / ∂ log(scale of row i)

For each point observation the caller adds log(inverse scale of the row) and the logarithm of the
t density at 0, with their derivatives. Pad a block with r_i = 0 and a finite c_i > 0.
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
from jeffreys_t.sampling.density.callback import OK, CompiledCallback, get_arguments, get_array_3d
from jeffreys_t.utils.jit import compile_internal, compile_internal_simd
from jeffreys_t.utils.typing import FloatArray

HEADER_SIZE = 4
INVERSE_SCALE, NU, SKEW, BLOCK_INDEX = range(HEADER_SIZE)
DLOGP_DLOG_SCALE, DLOGP_DNU, DLOGP_DSKEW = range(3)

_MAX_SERIES_ARGUMENT = 0.004  # Of `compute_log1p_excess`.
_MAX_PARTIAL_PRODUCT = 1e50


def build_point_likelihood(has_row_scales: bool, has_skew: bool) -> CompiledCallback:
    """Return the callback for point observations. Without either option it skips c_i and α."""
    is_general = has_row_scales or has_skew
    return CompiledCallback(_evaluate_general_points if is_general else _evaluate_points, 0, ())


def build_interval_likelihood(bounds: FloatArray, has_skew: bool) -> CompiledCallback:
    """Return the callback for rounded and censored observations.

    `bounds`, of shape (blocks, 3, m), holds each row's lower and upper limit less its response,
    in the units of r_i, and the number of times that it occurs, which is 0 for padding.
    """
    function = _evaluate_skewed_intervals if has_skew else _evaluate_symmetric_intervals
    return CompiledCallback(function, 0, (bounds,))


@compile_internal_simd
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


@compile_internal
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


@compile_internal_simd
def _scale_residuals(
    residuals: FloatArray, row_factors: FloatArray, skew: float, out: FloatArray
) -> None:
    right, left = 1 / (1 + skew), 1 / (1 - skew)
    for i in range(len(out)):
        out[i] = residuals[i] * row_factors[i] * (right if residuals[i] > 0 else left)


@compile_internal_simd
def _scale_scores(
    row_factors: FloatArray,
    inverse_scale: float,
    skew: float,
    scores: FloatArray,
    scaled: FloatArray,
) -> float:
    """Apply the chain rule to `scores`, and return ∂ log p / ∂α.

    `scaled` holds the scaled residuals, and is overwritten by the derivatives in the log scales.
    """
    right, left, dlogp_dskew = 1 / (1 + skew), 1 / (1 - skew), 0.0
    for i in range(len(scores)):
        signed_factor = right if scaled[i] > 0 else -left
        scaled[i] *= inverse_scale * scores[i]
        scores[i] *= row_factors[i] * abs(signed_factor)
        dlogp_dskew += scaled[i] * signed_factor
    return dlogp_dskew


def _evaluate_general_points(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    x, out = carray(inputs, length), carray(outputs, length)
    stop = (len(x) + HEADER_SIZE) // 2
    row_factors, scores, scaled = x[stop:], out[HEADER_SIZE:stop], out[stop:]
    _scale_residuals(x[HEADER_SIZE:stop], row_factors, x[SKEW], scaled)
    value[0] = _evaluate_student_t(x, scaled, out, scores)
    out[DLOGP_DSKEW] = _scale_scores(row_factors, x[INVERSE_SCALE], x[SKEW], scores, scaled)
    return OK


@compile_internal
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
                log_p, dz, dlog_z, dnu, dskew = compute_log_skewed_interval(
                    z, below, above, skew, nu, table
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
