"""The compiled log posterior of a model with group effects, in the coordinates of `layout`."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.density.callback import (
    NOT_FINITE,
    CompiledCallback,
    get_arguments,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.groups.covariance_prior import add_log_priors
from jeffreys_t.utils.jit import compile_simd
from jeffreys_t.utils.typing import FloatArray


class PosteriorArguments(NamedTuple):
    """The arguments of `evaluate_log_posterior`. Rows are multiplied by their weights' roots."""

    rows: CompiledCallback  # `evaluate_rows` for the levels that are not folded.
    terms: FloatArray
    columns: FloatArray  # The whitened X, then the residuals at the center: (p + 1, n).
    covariates: FloatArray  # Each term's whitened columns: (Σq, n).
    effect_indices: FloatArray  # The bits of int64 indices into the vector, like `covariates`.
    # Where the factors and β start, the number of unfolded rows, ν − exp(u), the number of shifts.
    sizes: FloatArray
    # Unless empty: a counter, then rows that get the vector and, if wide enough, each shift's log
    # term, the residuals and the derivatives in the linear predictor.
    records: FloatArray
    # `evaluate_folded_levels` follows, if there are such levels.


_FOLDED_LEVELS = len(PosteriorArguments._fields)


@compile_simd
def _subtract_effects(
    residuals: FloatArray, covariates: FloatArray, indices: np.ndarray, x: FloatArray
) -> None:
    for i in range(len(residuals)):
        residuals[i] -= covariates[i] * x[indices[i]]


@compile_simd
def _scatter_scores(
    residual_bar: FloatArray, covariates: FloatArray, indices: np.ndarray, gradient: FloatArray
) -> None:
    for i in range(len(residual_bar)):
        gradient[indices[i]] -= covariates[i] * residual_bar[i]


def evaluate_log_posterior(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """The log posterior up to a constant, against the entries of the vector."""
    arguments, d = get_arguments(data), int(dimension)
    x, gradient, records = carray(inputs, d), carray(outputs, d), get_matrix(arguments[6])
    record = np.empty(0)
    if len(records):
        records[0, 0] += 1
        record = records[int(records[0, 0])]
        add_multiple(record, 1.0, x)
        if len(record) == d:
            return NOT_FINITE  # The maps then skip their gradients.
    columns, covariates = get_matrix(arguments[2]), get_matrix(arguments[3])
    indices, sizes = get_matrix(arguments[4]).view(np.uint64), get_vector(arguments[5])
    count, first_coefficient, unfolded_count = int(sizes[0]), int(sizes[1]), int(sizes[2])
    p, n = len(columns) - 1, columns.shape[1]

    # Each is the hyperparameters of the errors followed by the rows, as `evaluate_rows` takes it.
    # `work` is laid out for `evaluate_folded_levels`.
    start = 1 + int(sizes[4])
    work = np.empty(start + 2 * (count + n))
    log_terms, row_inputs = work[1:start], work[start : start + count + n]
    row_bar = work[start + count + n :]
    for i in range(count + n):
        row_bar[i] = 0.0
    residuals, residual_bar = row_inputs[count:], row_bar[count:]
    for i in range(count):
        row_inputs[i] = x[i]
    for i in range(n):
        residuals[i] = columns[p, i]
    for j in range(p):
        add_multiple(residuals, -x[first_coefficient + j], columns[j])
    for c in range(len(covariates)):
        _subtract_effects(residuals, covariates[c], indices[c], x)
    rows = get_callback(arguments[0])
    status = invoke_callback(rows, row_inputs[: count + unfolded_count], row_bar, work)
    for i in range(d):
        gradient[i] = 0.0
    add_multiple(gradient, 1.0, row_bar[:count])
    if len(arguments) > _FOLDED_LEVELS:
        invoke_callback(get_callback(arguments[_FOLDED_LEVELS]), x, gradient, work)
    for j in range(p):
        gradient[first_coefficient + j] = -compute_dot(columns[j], residual_bar)
    for c in range(len(covariates)):
        _scatter_scores(residual_bar, covariates[c], indices[c], gradient)
    value[0] = work[0] + add_log_priors(get_matrix(arguments[1]), sizes[3], x, gradient)
    if len(record):
        add_multiple(record[d:], 1.0, log_terms)
        if len(record) > d + len(log_terms):
            add_multiple(record[d + len(log_terms) :], 1.0, residuals)
            add_multiple(record[d + len(log_terms) + n :], -1.0, residual_bar)
    return status
