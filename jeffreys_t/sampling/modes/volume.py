"""How the volume of θ changes with the auxiliary coordinates, as a term of the mode objective.

Without it the objective is unbounded where the scale of a few exactly fitted rows goes to 0.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot, factorize_approximately
from jeffreys_t.sampling.density.blocks import apply_exp
from jeffreys_t.sampling.density.callback import (
    OK,
    CompiledCallback,
    check_finite,
    enumerate_fields,
    get_arguments,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.density.layout import read_layout
from jeffreys_t.sampling.density.target import Rows, TargetDensity
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_MAX_DETERMINANT_COST = 2e6  # The log determinant is linearized where rows × p² exceeds this.


class _Arguments(NamedTuple):
    density: CompiledCallback
    layout: FloatArray
    min_skew_variance: FloatArray
    columns: FloatArray
    scale_columns: FloatArray
    linear_term: FloatArray


_SLOTS = enumerate_fields(_Arguments)


def add_log_volume(
    density: CompiledCallback, target: TargetDensity, rows: Rows, sqrt_counts: FloatArray
) -> CompiledCallback:
    """Return `density` plus the log volume of θ, from `rows` repeated `sqrt_counts`² times."""
    layout = target.layout
    if not layout.has_auxiliary:
        return density
    columns, scale_columns = rows.columns * sqrt_counts, rows.scale_columns
    linear_term = np.zeros(layout.slope_count)
    if len(sqrt_counts) * layout.p**2 > _MAX_DETERMINANT_COST:
        linear_term = scale_columns @ np.square(columns[:-1]).sum(axis=0)
        scale_columns = scale_columns[:0]
    indices, min_variance = np.array(layout, float), np.array([target.min_skew_variance])
    arguments = _Arguments(density, indices, min_variance, columns, scale_columns, linear_term)
    return CompiledCallback(_evaluate_with_volume, layout.dimension, arguments)


@compile_kernel
def _compute_log_volume(
    columns: FloatArray, scale_columns: FloatArray, slopes: FloatArray, gradient: FloatArray
) -> float:
    """Return −½ log det of the rows' Gram matrix at these `slopes`, and add to `gradient`."""
    p, n = len(columns) - 1, columns.shape[1]
    inverse_scales, leverages = np.zeros(n), np.zeros(n)
    Q, R = np.empty((p + 1, n)), np.empty((p + 1, p + 1))
    for k in range(len(scale_columns)):
        add_multiple(inverse_scales, -slopes[k], scale_columns[k])
    apply_exp(inverse_scales)
    factorize_approximately(columns, inverse_scales, Q, R)
    log_volume = 0.0
    for j in range(p):
        column, inverse = Q[j], 1 / R[j, j]
        for i in range(n):
            column[i] = columns[j, i] * inverse_scales[i] * inverse
        for m in range(j):
            add_multiple(column, -R[m, j] * inverse, Q[m])
        for i in range(n):
            leverages[i] += column[i] * column[i]
        log_volume += math.log(abs(inverse))
    for k in range(len(scale_columns)):
        gradient[k] += compute_dot(leverages, scale_columns[k])
    return log_volume


def _evaluate_with_volume(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    arguments = get_arguments(data)
    position, gradient = carray(inputs, length), carray(outputs, length)
    density = get_callback(arguments[_SLOTS.density])
    status = invoke_callback(density, position, gradient, carray(value, 1))
    if status != OK:
        return status
    layout = read_layout(get_vector(arguments[_SLOTS.layout]))
    slopes, slope_gradient = position[layout.p :], gradient[layout.p :]
    scale_columns = get_matrix(arguments[_SLOTS.scale_columns])
    if len(scale_columns):
        columns = get_matrix(arguments[_SLOTS.columns])
        value[0] += _compute_log_volume(columns, scale_columns, slopes, slope_gradient)
    linear_term = get_vector(arguments[_SLOTS.linear_term])
    value[0] += compute_dot(linear_term, slopes)
    add_multiple(slope_gradient, 1.0, linear_term)
    for j in range(layout.skew_start, layout.log_sigma):
        # The spread of atanh α itself grows as that of each coefficient shrinks.
        skew, power = math.tanh(position[j]), (layout.p - 1) / 2
        variance = 1 - skew * skew + get_vector(arguments[_SLOTS.min_skew_variance])[0]
        value[0] += power * math.log(variance)
        gradient[j] -= 2 * power * skew * (1 - skew * skew) / variance
    return check_finite(value[0], gradient)
