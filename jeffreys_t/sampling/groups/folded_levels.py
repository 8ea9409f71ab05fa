"""The terms of the log posterior for levels whose effects have several modes.

Such a level is folded by Warp-U: its factor f(u) becomes Σ weight_c(u + d_c)·f(u + d_c) over the
shifts d_c to its modes, with weights that sum to 1 at each u. Choosing c in proportion to its term
then gives a draw from f. The cost is linear in such levels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.density.callback import (
    OK,
    get_arguments,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.groups.layout import LOG_RHO, get_factor, read_term
from jeffreys_t.sampling.groups.small_matrices import invert_lower, multiply_matrices
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_WEIGHT_OFFSET, _WEIGHT_POWER = 4.0, 3.0  # A mode's weight is (4 + distance²)⁻³, normalized.


class FoldedArguments(NamedTuple):
    """The arguments of `evaluate_folded_levels`. Each level's `evaluate_rows` follows them."""

    terms: FloatArray
    sqrt_weights: FloatArray
    levels: FloatArray  # A `FoldedLevel` in each row.
    shifts: FloatArray
    sizes: FloatArray  # The number of the errors' hyperparameters, which precede the residuals.


_FIXED_ARGUMENT_COUNT = len(FoldedArguments._fields)


class FoldedLevel(NamedTuple):
    term_index: int
    level_index: int
    row_start: int
    row_stop: int
    shift_start: int
    shift_stop: int
    center: float  # The residual of its first row at the mode with no shift.
    width: float
    unit: float  # A shift of 1 adds this to the first whitened effect.


@compile_kernel
def _evaluate_rows(
    rows: tuple[int, int], x: FloatArray, count: int, residuals: FloatArray, gradient: FloatArray
) -> float:
    """Write the derivatives in the first `count` entries of `x`, then those in the residuals."""
    inputs, value = np.empty(count + len(residuals)), np.empty(1)
    for i in range(count):
        inputs[i] = x[i]
    tail = inputs[count:]
    for i in range(len(residuals)):
        tail[i] = residuals[i]
    status = invoke_callback(rows, inputs, gradient, value)
    return value[0] if status == OK else -math.inf


@compile_kernel
def _compute_log_weight(distance: float, shifts: FloatArray, own: int) -> tuple[float, float]:
    """Return the log weight of the mode `own` at `distance` from it, and its derivative."""
    total = derivative = own_term = own_derivative = 0.0
    for c in range(len(shifts)):
        offset = distance - shifts[own] + shifts[c]
        term = (_WEIGHT_OFFSET + offset * offset) ** -_WEIGHT_POWER
        dlog_term = -2 * _WEIGHT_POWER * offset / (_WEIGHT_OFFSET + offset * offset)
        total, derivative = total + term, derivative + term * dlog_term
        if c == own:
            own_term, own_derivative = term, dlog_term
    return math.log(own_term / total), own_derivative - derivative / total


@compile_kernel
def _add_folded_level(
    arguments: np.ndarray,
    index: int,
    x: FloatArray,
    residuals: FloatArray,
    gradient: FloatArray,
    residual_bar: FloatArray,
    log_terms: FloatArray,
) -> float:
    """Return a folded level's log factor, less the prior at no shift, and add its derivatives."""
    row = get_matrix(arguments[2])[index]
    level = FoldedLevel(
        int(row[0]), int(row[1]), int(row[2]), int(row[3]), int(row[4]), int(row[5]),
        row[6], row[7], row[8],
    )  # fmt: skip
    term = read_term(get_matrix(arguments[0]), level.term_index)
    sqrt_weights = get_vector(arguments[1])[level.row_start : level.row_stop]
    shifts = get_vector(arguments[3])[level.shift_start : level.shift_stop]
    rows, count = (
        get_callback(arguments[_FIXED_ARGUMENT_COUNT + index]),
        int(get_vector(arguments[4])[0]),
    )
    q, size, inverse_rho = term.column_count, len(sqrt_weights), math.exp(-x[LOG_RHO])

    # With v = M⁻¹u/ρ, a shift d changes the log prior by −d·δ'v − d²·δ'δ/2.
    pair = np.zeros((q, 2))
    for a in range(q):
        pair[a, 0] = x[term.effect_start + a * term.level_count + level.level_index] * inverse_rho
    pair[0, 1] = level.unit * inverse_rho
    inverse = invert_lower(get_factor(term, x))
    pair = multiply_matrices(inverse, pair, False)
    cross = square = 0.0
    for a in range(q):
        cross, square = cross + pair[a, 0] * pair[a, 1], square + pair[a, 1] ** 2

    shifted, bars = np.empty(size), np.zeros((len(shifts), count + size))
    own_terms, top = log_terms[level.shift_start : level.shift_stop], -math.inf
    distance = (residuals[level.row_start] / sqrt_weights[0] - level.center) / level.width
    scaled_shifts = np.empty(len(shifts))
    for c in range(len(shifts)):
        scaled_shifts[c] = shifts[c] / level.width
    for c in range(len(shifts)):
        for i in range(size):
            shifted[i] = residuals[level.row_start + i] - shifts[c] * sqrt_weights[i]
        log_weight, dlog_weight = _compute_log_weight(distance, scaled_shifts, c)
        own_terms[c] = _evaluate_rows(rows, x, count, shifted, bars[c]) + log_weight
        own_terms[c] -= shifts[c] * (cross + shifts[c] * square / 2)
        bars[c, count] += dlog_weight / (level.width * sqrt_weights[0])
        top = max(top, own_terms[c])
    total = mean_shift = mean_square = 0.0
    for c in range(len(shifts)):
        total += math.exp(own_terms[c] - top)
    for c in range(len(shifts)):
        probability = math.exp(own_terms[c] - top) / total
        if probability > 0:
            add_multiple(gradient, probability, bars[c, :count])
            add_multiple(residual_bar[level.row_start :], probability, bars[c, count:])
            mean_shift += probability * shifts[c]
            mean_square += probability * shifts[c] ** 2

    pair_bar = np.empty((q, 2))
    for a in range(q):
        pair_bar[a, 0] = -mean_shift * pair[a, 1]
        pair_bar[a, 1] = -mean_shift * pair[a, 0] - mean_square * pair[a, 1]
    pair_bar, factor_bar = multiply_matrices(inverse, pair_bar, True), get_factor(term, gradient)
    for a in range(q):
        gradient[term.effect_start + a * term.level_count + level.level_index] += (
            pair_bar[a, 0] * inverse_rho
        )
        for c in range(a + 1):
            factor_bar[a, c] -= compute_dot(pair_bar[a], pair[c])
    gradient[LOG_RHO] += 2 * mean_shift * cross + mean_square * square
    return top + math.log(total)


def evaluate_folded_levels(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """Add the levels' terms to `value[0]`, and their derivatives to `outputs`.

    `value` continues with space for each shift's log term, the inputs of `evaluate_rows` for all
    rows, and its outputs, to which the derivatives in the residuals are added.
    """
    arguments, d = get_arguments(data), int(dimension)
    n, count = len(get_vector(arguments[1])), int(get_vector(arguments[4])[0])
    start = 1 + len(get_vector(arguments[3]))
    work = carray(value, start + 2 * (count + n))
    residuals, residual_bar = work[start + count :], work[start + 2 * count + n :]
    x, gradient = carray(inputs, d), carray(outputs, d)
    for k in range(len(arguments) - _FIXED_ARGUMENT_COUNT):
        work[0] += _add_folded_level(arguments, k, x, residuals, gradient, residual_bar, work[1:])
    return OK
