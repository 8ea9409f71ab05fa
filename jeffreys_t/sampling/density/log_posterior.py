"""The log posterior and its gradient in one pass over the rows. `layout` describes a position."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.interval_probability import compute_log_constant_and_derivative
from jeffreys_t.sampling.density.blocks import add_column_products, apply_exp, compute_residuals
from jeffreys_t.sampling.density.callback import (
    CompiledCallback,
    check_finite,
    get_arguments,
    get_array_3d,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.density.layout import ParameterLayout, read_layout
from jeffreys_t.sampling.density.likelihoods import (
    BLOCK_INDEX,
    DLOGP_DLOG_SCALE,
    DLOGP_DNU,
    DLOGP_DSKEW,
    HEADER_SIZE,
    ROW_COUNT,
    write_parameters,
)
from jeffreys_t.sampling.density.prior_table import evaluate_log_prior
from jeffreys_t.utils.typing import FloatArray

_LAYOUT, _NU_LOWER, _CONSTANTS, _LINEAR_TERM, _PRIOR_TABLE, _FIRST_GROUP = range(6)
_POINT_COUNT, _LOG_CONSTANT, _SKEW_JACOBIAN_POWER = range(3)
_BLOCKS, _SCALE_BLOCKS, _ROW_COUNTS, _LIKELIHOOD, _GROUP_SIZE = range(5)


class RowGroup(NamedTuple):
    """Rows that share a likelihood."""

    blocks: FloatArray  # The whitened columns, then the residuals at θ = 0.
    scale_blocks: FloatArray  # The columns of the scale slopes, then zeros; empty without slopes.
    row_counts: FloatArray  # Of each block, without its padding.
    likelihood: CompiledCallback


class GlobalTerms(NamedTuple):
    """The terms of the log posterior that need no pass over the rows."""

    point_count: int
    log_constant: float
    linear_term: FloatArray  # A coefficient for each coordinate.
    prior_table: FloatArray


def build_log_posterior(
    layout: ParameterLayout, nu_lower: float, terms: GlobalTerms | None, groups: Iterable[RowGroup]
) -> CompiledCallback:
    """Return the sum of `terms`, if any, and the log likelihood of `groups`."""
    skew_jacobian_power = terms is not None
    terms = terms or GlobalTerms(0, 0.0, np.zeros(layout.dimension), np.empty((0, 0)))
    arguments = (
        np.array(layout, float),
        np.array([nu_lower], float),
        np.array([terms.point_count, terms.log_constant, skew_jacobian_power], float),
        terms.linear_term,
        terms.prior_table,
    )
    row_arguments: Any = chain.from_iterable(groups)
    return CompiledCallback(_evaluate_log_posterior, layout.dimension, (*arguments, *row_arguments))


def _evaluate_log_posterior(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    arguments = get_arguments(data)
    layout = read_layout(get_vector(arguments[_LAYOUT]))
    constants, linear_term = get_vector(arguments[_CONSTANTS]), get_vector(arguments[_LINEAR_TERM])
    position, gradient, p = carray(inputs, length), carray(outputs, length), layout.p
    inverse_scale, nu_excess = math.exp(-position[layout.log_sigma]), math.exp(position[layout.u])
    nu = get_vector(arguments[_NU_LOWER])[0] + nu_excess
    has_skew = layout.skew_start < layout.log_sigma
    skew = math.tanh(position[layout.skew_start]) if has_skew else 0.0

    prior_table = get_matrix(arguments[_PRIOR_TABLE])
    total, dprior_du = evaluate_log_prior(prior_table, position[layout.u])
    log_normalizer, dnormalizer_dnu = compute_log_constant_and_derivative(nu)
    fixed_terms = constants[_LOG_CONSTANT] + constants[_POINT_COUNT] * log_normalizer
    for j in range(len(position)):
        gradient[j] = linear_term[j]
        fixed_terms += linear_term[j] * position[j]
    total += fixed_terms
    dlogp_dnu, dlogp_dskew = constants[_POINT_COUNT] * dnormalizer_dnu, 0.0

    for group in range(_FIRST_GROUP, len(arguments), _GROUP_SIZE):
        blocks = get_array_3d(arguments[group + _BLOCKS])
        scale_blocks = get_array_3d(arguments[group + _SCALE_BLOCKS])
        row_counts = get_vector(arguments[group + _ROW_COUNTS])
        likelihood = get_callback(arguments[group + _LIKELIHOOD])
        size = blocks.shape[2]
        stop = HEADER_SIZE + size
        rows, derivatives = np.empty(stop + size), np.empty(stop + size)
        write_parameters(rows, inverse_scale, nu, skew)
        residuals, row_factors = rows[HEADER_SIZE:stop], rows[stop:]
        scores, scale_scores = derivatives[HEADER_SIZE:stop], derivatives[stop:]
        for i in range(size):
            row_factors[i] = 1.0
        for b in range(len(blocks)):
            rows[BLOCK_INDEX], rows[ROW_COUNT] = b, row_counts[b]
            compute_residuals(blocks, b, position, residuals)
            if len(scale_blocks):
                compute_residuals(scale_blocks, b, position[p:], row_factors)
                apply_exp(row_factors)
            invoke_callback(likelihood, rows, derivatives, carray(value, 1))
            add_column_products(blocks, b, scores, gradient)
            if len(scale_blocks):
                add_column_products(scale_blocks, b, scale_scores, gradient[p:])
            total += value[0]
            gradient[layout.log_sigma] += derivatives[DLOGP_DLOG_SCALE]
            dlogp_dnu += derivatives[DLOGP_DNU]
            dlogp_dskew += derivatives[DLOGP_DSKEW]

    for j in range(p):
        gradient[j] *= inverse_scale
    if has_skew:
        jacobian, power = (1 - skew) * (1 + skew), constants[_SKEW_JACOBIAN_POWER]
        total += power * math.log(jacobian)
        gradient[layout.skew_start] = dlogp_dskew * jacobian - 2 * power * skew
    gradient[layout.u] = dlogp_dnu * nu_excess + dprior_du
    value[0] = total
    return check_finite(total, gradient)
