"""The summed log likelihood of a t regression and its gradient, compiled once for every model.

numba optimizes a callee again in each function that calls it, which would add seconds to the
compilation of every model. Models therefore call the kernel through a linker symbol. Cached code
holds only the symbol's name, and `register_symbols` defines it in each process.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jeffreys_t.distributions.matrix_products import add_transposed_product, fill_product
from jeffreys_t.numerics.interval_probability import (
    compute_log_constant_and_derivative,
    compute_log_interval,
    tabulate_coefficients,
)
from jeffreys_t.numerics.simd_math import fill_exp
from jeffreys_t.sampling.density.likelihoods import (
    DLOGP_DLOG_SCALE,
    DLOGP_DNU,
    DLOGP_DSKEW,
    HEADER_SIZE,
    ROW_COUNT,
    build_point_likelihood,
    compute_log_median_interval,
    get_median,
    write_parameters,
)
from jeffreys_t.utils.jit import compile_callback, compile_kernel
from jeffreys_t.utils.typing import FloatArray

_BLOCK_SIZE = 256  # The second product with a block of X finds it in the CPU's cache.
_MAX_PARTIAL_PRODUCT = 1e100

_SYMBOL = "jeffreys_t_log_likelihood"
_VECTOR, _MATRIX = (types.Array(types.float64, ndim, "C", readonly=True) for ndim in (1, 2))
_INPUTS = types.Tuple(
    [_MATRIX, _VECTOR] * 2 + [_VECTOR] * 5 + [types.float64] * 3 + [types.boolean]
)
_OUTPUTS = types.Tuple([types.Array(types.float64, ndim, "C") for ndim in [0] * 4 + [1] * 4])
_CALLBACK = types.int64(types.uint64, *[types.voidptr] * 4)
_call_simple_points: Any = types.ExternalFunction("jeffreys_t_simple_points", _CALLBACK)
_call_general_points: Any = types.ExternalFunction("jeffreys_t_general_points", _CALLBACK)


@cache
def register_symbols() -> Any:
    """Compile or load the kernel, and define its symbols. Return it, so that it stays loaded."""
    for function, is_general in ((_call_simple_points, False), (_call_general_points, True)):
        address, _ = build_point_likelihood(is_general, is_general).addresses
        binding.add_symbol(function.symbol, address)
    kernel = compile_callback(_sum_blocks, _OUTPUTS(_INPUTS))
    binding.add_symbol(_SYMBOL, kernel.address)
    return kernel


@compile_kernel
def _sum_logarithms(values: FloatArray, below: FloatArray, above: FloatArray) -> float:
    """Return Σ log `values` over the point observations, from products of many of them."""
    total, product = 0.0, 1.0
    for i in range(len(values)):
        if len(below) == 0 or below[i] == above[i]:
            extended = product * values[i]
            if 1 / _MAX_PARTIAL_PRODUCT < extended < _MAX_PARTIAL_PRODUCT:
                product = extended
            else:
                total, product = total + math.log(product) + math.log(values[i]), 1.0
    return total + math.log(product)


def _sum_blocks(inputs: Any) -> Any:
    """Implement `evaluate_log_likelihood`, for valid shapes and C-ordered arrays."""
    X, beta, W, gamma, y, offset, divisors, below, above, sigma, nu, skew, has_skew = inputs
    n, has_row_scales = len(y), len(gamma) + len(divisors) > 0
    dmu, dlog_scales = np.empty(n), np.empty(n if has_row_scales else 0)
    dbeta, dgamma = np.zeros(len(beta)), np.zeros(len(gamma))
    total = dlog_sigma = dnu = dskew = 0.0
    point_count = n
    x, out = np.empty(HEADER_SIZE + 2 * _BLOCK_SIZE), np.empty(HEADER_SIZE + 2 * _BLOCK_SIZE)
    write_parameters(x, 1 / sigma, nu, skew)
    mode = -sigma * get_median(x)[0] if has_skew else 0.0
    value, table = np.empty(1), tabulate_coefficients(nu) if len(below) else np.empty((0, 2))
    for start in range(0, n, _BLOCK_SIZE):
        rows = slice(start, min(start + _BLOCK_SIZE, n))
        x[ROW_COUNT] = size = rows.stop - start
        first, second = slice(HEADER_SIZE, HEADER_SIZE + size), slice(HEADER_SIZE + size, None)
        residuals, inverse_factors = x[first], x[second][:size]
        scores, scale_scores = out[first], out[second]
        block_y, block_dmu, block_dlog_scales = y[rows], dmu[rows], dlog_scales[rows]
        block_offset, block_divisors = offset[rows], divisors[rows]
        block_below, block_above = below[rows], above[rows]

        fill_product(X[rows], beta, block_dmu)
        for i in range(len(block_offset)):
            block_dmu[i] += block_offset[i]
        for i in range(size):
            residuals[i] = block_y[i] - block_dmu[i]
        if len(gamma):
            fill_product(W[rows], -gamma, block_dlog_scales)
            fill_exp(block_dlog_scales, inverse_factors)
        elif has_skew or len(below) or has_row_scales:
            inverse_factors[:] = 1.0
        for i in range(len(block_divisors)):
            inverse_factors[i] *= block_divisors[i]
        if has_row_scales:
            total += _sum_logarithms(inverse_factors, block_below, block_above)
        for i in range(len(block_below)):
            if block_below[i] != block_above[i]:  # At the mode, it adds 0 to the callback's sums.
                block_dmu[i], residuals[i] = residuals[i], mode / inverse_factors[i]

        length = np.uint64(HEADER_SIZE + 2 * size)
        if has_skew or has_row_scales:
            _call_general_points(length, x.ctypes, out.ctypes, value.ctypes, x.ctypes)
        else:
            _call_simple_points(length, x.ctypes, out.ctypes, value.ctypes, x.ctypes)
        for i in range(size if math.isnan(value[0]) else 0):
            if abs(residuals[i]) == math.inf:
                value[0] = -math.inf
        total, dlog_sigma = total + value[0], dlog_sigma + out[DLOGP_DLOG_SCALE]
        dnu, dskew = dnu + out[DLOGP_DNU], dskew + out[DLOGP_DSKEW]
        for i in range(len(block_dlog_scales)):
            block_dlog_scales[i] = scale_scores[i] - 1

        for i in range(len(block_below)):
            if block_below[i] != block_above[i]:
                inverse_scale = inverse_factors[i] / sigma
                z = block_dmu[i] * inverse_scale
                lower, upper = block_below[i] * inverse_scale, block_above[i] * inverse_scale
                if has_skew:
                    log_p, dz, dlog_z, row_dnu, row_dskew = compute_log_median_interval(
                        z, lower, upper, x, table
                    )
                    dskew += row_dskew
                else:
                    log_p, dz, dlog_z, row_dnu = compute_log_interval(z, lower, upper, nu, table)
                total, dlog_sigma, dnu = total + log_p, dlog_sigma - dlog_z, dnu + row_dnu
                scores[i], point_count = -dz * inverse_factors[i], point_count - 1
                if has_row_scales:
                    block_dlog_scales[i] = -dlog_z
        for i in range(size):
            block_dmu[i] = scores[i] * (1 / sigma)
        add_transposed_product(X[rows], block_dmu, dbeta)
        add_transposed_product(W[rows], block_dlog_scales, dgamma)

    log_constant, dlog_constant = compute_log_constant_and_derivative(nu)
    return (
        np.asarray(total + point_count * (log_constant - math.log(sigma))),
        np.asarray((dlog_sigma - point_count) / sigma),
        np.asarray(dnu + point_count * dlog_constant),
        np.asarray(dskew),
        dbeta,
        dgamma,
        dmu,
        dlog_scales,
    )


@intrinsic
def _call_kernel(typing_context: Any, inputs: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(context.get_value_type(_OUTPUTS), [arguments[0].type])
        function = cgutils.get_or_insert_function(builder.module, prototype, _SYMBOL)
        return builder.call(function, arguments)

    return _OUTPUTS(_INPUTS), generate_code


@compile_kernel
def evaluate_log_likelihood(
    X: FloatArray,
    beta: FloatArray,
    W: FloatArray,
    gamma: FloatArray,
    y: FloatArray,
    offset: FloatArray,
    divisors: FloatArray,
    below: FloatArray,
    above: FloatArray,
    sigma: FloatArray,
    nu: FloatArray,
    skew: FloatArray,
) -> Any:
    """Sum the log likelihood of `y` at μ = Xβ + `offset` and the scales σ·exp(Wγ)/`divisors`.

    An absent part is an empty array; `skew` has at most one element. The results are the sum, and
    its derivatives in σ, ν, the skewness, β, γ, μ and, if they vary, the log scales.
    """
    n = len(y)
    if not (
        X.shape == (n if len(beta) else len(X), len(beta))
        and W.shape == (n if len(gamma) else len(W), len(gamma))
        and len(offset) in (0, n)
        and len(divisors) in (0, n)
        and len(below) in (0, n)
        and len(above) == len(below)
    ):
        raise ValueError(
            "The shapes of the response, the design matrices and the row arguments do not match. "
            "Set all of the model's data together, as jt.set_model_data does."
        )
    inputs = (
        np.ascontiguousarray(X),
        np.ascontiguousarray(beta),
        np.ascontiguousarray(W),
        np.ascontiguousarray(gamma),
        np.ascontiguousarray(y),
        np.ascontiguousarray(offset),
        np.ascontiguousarray(divisors),
        np.ascontiguousarray(below),
        np.ascontiguousarray(above),
        sigma.item(),
        nu.item(),
        skew[0] if len(skew) else 0.0,
        len(skew) > 0,
    )
    return _call_kernel(inputs)  # type: ignore[call-arg]  # numba passes the typing context.
