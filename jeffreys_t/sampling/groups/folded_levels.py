"""The terms of the log posterior for levels whose effects have several modes.

Such a level is folded by Warp-U: its factor f(u) becomes Σ weight_c(u + d_c)·f(u + d_c) over the
shifts d_c to its modes, with weights that sum to 1 at each u. Choosing c in proportion to its term
then gives a draw from f. The cost is linear in such levels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import (
    add_multiple,
    compute_dot,
    invert_lower,
    multiply_matrices,
)
from jeffreys_t.sampling.density.callback import (
    OK,
    enumerate_fields,
    get_arguments,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.density.layout import read_layout
from jeffreys_t.sampling.groups.layout import get_factor, read_term
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_WEIGHT_OFFSET, _WEIGHT_POWER = 4.0, 3.0  # A mode's weight is (4 + distance²)⁻³, normalized.


class FoldedArguments(NamedTuple):
    """The arguments of `evaluate_folded_levels`. Each level's row loop follows them."""

    errors: FloatArray
    terms: FloatArray
    sqrt_weights: FloatArray
    levels: FloatArray  # Each row holds a `FoldedLevel`.
    shifts: FloatArray


_SLOTS = enumerate_fields(FoldedArguments)


class FoldedLevel(NamedTuple):
    term_index: int
    level_index: int
    row_start: int
    row_stop: int
    shift_start: int
    shift_stop: int
    center: float  # The first row has this residual at the mode with no shift.
    width: float
    unit: float  # A shift of 1 adds this to the first whitened effect.


@compile_kernel
def _compute_log_weight(distance: float, shifts: FloatArray, index: int) -> tuple[float, float]:
    """Return the log weight of the mode `index` at `distance` from it, and its derivative."""
    total = derivative = mode_term = mode_derivative = 0.0
    for c in range(len(shifts)):
        offset = distance - shifts[index] + shifts[c]
        term = (_WEIGHT_OFFSET + offset * offset) ** -_WEIGHT_POWER
        dlog_term = -2 * _WEIGHT_POWER * offset / (_WEIGHT_OFFSET + offset * offset)
        total, derivative = total + term, derivative + term * dlog_term
        if c == index:
            mode_term, mode_derivative = term, dlog_term
    return math.log(mode_term / total), mode_derivative - derivative / total


@compile_kernel
def _add_folded_level(
    arguments: np.ndarray,
    index: int,
    x: FloatArray,
    row_inputs: FloatArray,
    gradient: FloatArray,
    row_bar: FloatArray,
    log_terms: FloatArray,
) -> float:
    """Return a folded level's log factor, less the prior at no shift, and add its derivatives."""
    row = get_matrix(arguments[_SLOTS.levels])[index]
    level = FoldedLevel(
        int(row[0]), int(row[1]), int(row[2]), int(row[3]), int(row[4]), int(row[5]),
        row[6], row[7], row[8],
    )  # fmt: skip
    term = read_term(get_matrix(arguments[_SLOTS.terms]), level.term_index)
    sqrt_weights = get_vector(arguments[_SLOTS.sqrt_weights])[level.row_start : level.row_stop]
    shifts = get_vector(arguments[_SLOTS.shifts])[level.shift_start : level.shift_stop]
    rows = get_callback(arguments[len(_SLOTS) + index])
    errors = read_layout(get_vector(arguments[_SLOTS.errors]))
    q, size, count = term.column_count, len(sqrt_weights), errors.u + 1
    residuals, inverse_rho = row_inputs[count + level.row_start :], math.exp(-x[errors.log_sigma])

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

    # Each mode's term is the likelihood at its shift, times its weight and that change of prior.
    shifted, bars = np.empty(count + size), np.empty((len(shifts), count + size))
    for i in range(count):
        shifted[i] = row_inputs[i]
    mode_terms, largest = log_terms[level.shift_start : level.shift_stop], -math.inf
    distance = (residuals[0] / sqrt_weights[0] - level.center) / level.width
    scaled_shifts = np.empty(len(shifts))
    for c in range(len(shifts)):
        scaled_shifts[c] = shifts[c] / level.width
    for c in range(len(shifts)):
        for i in range(size):
            shifted[count + i] = residuals[i] - shifts[c] * sqrt_weights[i]
        if invoke_callback(rows, shifted, bars[c], mode_terms[c:]) != OK:
            mode_terms[c] = -math.inf
        log_weight, dlog_weight = _compute_log_weight(distance, scaled_shifts, c)
        mode_terms[c] += log_weight - shifts[c] * (cross + shifts[c] * square / 2)
        bars[c, count] += dlog_weight / (level.width * sqrt_weights[0])
        largest = max(largest, mode_terms[c])

    # The derivatives are the means of the modes' derivatives under their probabilities.
    total = mean_shift = mean_square = 0.0
    for c in range(len(shifts)):
        total += math.exp(mode_terms[c] - largest)
    for c in range(len(shifts)):
        probability = math.exp(mode_terms[c] - largest) / total
        if probability > 0:
            add_multiple(row_bar, probability, bars[c, :count])
            add_multiple(row_bar[count + level.row_start :], probability, bars[c, count:])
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
    gradient[errors.log_sigma] += 2 * mean_shift * cross + mean_square * square
    return largest + math.log(total)


def evaluate_folded_levels(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """Add the levels' terms to `value[0]`, and their derivatives to `outputs`.

    `value` continues with space for each shift's log term, the inputs of the row loop for all rows,
    and its outputs. The derivatives in those inputs are added there instead.
    """
    arguments, d = get_arguments(data), int(dimension)
    errors = read_layout(get_vector(arguments[_SLOTS.errors]))
    size = errors.u + 1 + len(get_vector(arguments[_SLOTS.sqrt_weights]))
    start = 1 + len(get_vector(arguments[_SLOTS.shifts]))
    work = carray(value, start + 2 * size)
    row_inputs, row_bar = work[start : start + size], work[start + size :]
    x, gradient = carray(inputs, d), carray(outputs, d)
    for k in range(len(arguments) - len(_SLOTS)):
        work[0] += _add_folded_level(arguments, k, x, row_inputs, gradient, row_bar, work[1:])
    return OK
