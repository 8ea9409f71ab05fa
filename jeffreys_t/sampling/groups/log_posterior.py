"""The compiled log posterior of a model with group effects, in the coordinates of `layout`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.density.callback import (
    NOT_FINITE,
    CompiledCallback,
    enumerate_fields,
    get_arguments,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.density.layout import read_layout
from jeffreys_t.sampling.groups.covariance_prior import add_log_priors
from jeffreys_t.utils.jit import compile_simd
from jeffreys_t.utils.typing import FloatArray


class PosteriorArguments(NamedTuple):
    """The arguments of `evaluate_log_posterior`. `evaluate_folded_levels` follows, if it is needed.

    Rows are multiplied by the square roots of their weights.

    Attributes
    ----------
    rows
        The row loop for the levels that are not folded, with the priors of the errors' parameters.
    errors, terms
        `GroupLayout.errors` and `GroupLayout.tabulate_terms`.
    columns
        The whitened X, then the residuals at the center, with the shape (p + 1, n).
    covariates, effect_indices
        Each term's whitened columns, and the bits of the int64 index of each entry's effect in the
        vector, both with the shape (Σq, n).
    constants
        nu_lower, the index of the first coefficient, and the counts of unfolded rows and of shifts.
    records
        Unless empty, a counter, then a row for each evaluation. That row gets the vector and, if
        wide enough, each shift's log term, the residuals and the scores.
    """

    rows: CompiledCallback
    errors: FloatArray
    terms: FloatArray
    columns: FloatArray
    covariates: FloatArray
    effect_indices: FloatArray
    constants: FloatArray
    records: FloatArray


POSTERIOR_SLOTS = enumerate_fields(PosteriorArguments)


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
    """Evaluate the log posterior up to a constant, against the entries of the vector."""
    arguments, d = get_arguments(data), int(dimension)
    x, gradient = carray(inputs, d), carray(outputs, d)
    records, record = get_matrix(arguments[POSTERIOR_SLOTS.records]), np.empty(0)
    if len(records):
        records[0, 0] += 1
        record = records[int(records[0, 0])]
        add_multiple(record, 1.0, x)
        if len(record) == d:
            return NOT_FINITE  # The maps then skip their gradients.
    errors = read_layout(get_vector(arguments[POSTERIOR_SLOTS.errors]))
    columns = get_matrix(arguments[POSTERIOR_SLOTS.columns])
    covariates = get_matrix(arguments[POSTERIOR_SLOTS.covariates])
    indices = get_matrix(arguments[POSTERIOR_SLOTS.effect_indices]).view(np.uint64)
    constants = get_vector(arguments[POSTERIOR_SLOTS.constants])
    first_coefficient, unfolded_count = int(constants[1]), int(constants[2])
    p, n, count = len(columns) - 1, columns.shape[1], errors.u + 1
    nu_excess = math.exp(x[errors.u])
    nu = constants[0] + nu_excess

    # `work` is laid out for `evaluate_folded_levels`. The row loop reads the `count` parameters of
    # the errors, then the residuals, from `row_inputs`. It writes their derivatives to `row_bar`.
    start = 1 + int(constants[3])
    work = np.empty(start + 2 * (count + n))
    log_terms, row_inputs = work[1:start], work[start : start + count + n]
    row_bar = work[start + count + n :]
    residuals, residual_bar = row_inputs[count:], row_bar[count:]
    for i in range(count):
        row_inputs[i] = x[i]
    row_inputs[errors.log_sigma] -= math.log1p(1 / nu)  # This turns log ρ into log σ.
    for i in range(n):
        residuals[i] = columns[p, i]
    for j in range(p):
        add_multiple(residuals, -x[first_coefficient + j], columns[j])
    for c in range(len(covariates)):
        _subtract_effects(residuals, covariates[c], indices[c], x)

    rows = get_callback(arguments[POSTERIOR_SLOTS.rows])
    status = invoke_callback(rows, row_inputs[: count + unfolded_count], row_bar, work)
    for i in range(d):
        gradient[i] = 0.0
    if len(arguments) > len(POSTERIOR_SLOTS):
        for i in range(unfolded_count, n):
            residual_bar[i] = 0.0
        invoke_callback(get_callback(arguments[len(POSTERIOR_SLOTS)]), x, gradient, work)

    add_multiple(gradient, 1.0, row_bar[:count])
    for j in range(p):
        gradient[first_coefficient + j] = -compute_dot(columns[j], residual_bar)
    for c in range(len(covariates)):
        _scatter_scores(residual_bar, covariates[c], indices[c], gradient)
    terms = get_matrix(arguments[POSTERIOR_SLOTS.terms])
    log_prior, dlogp_dlog_ratio = add_log_priors(terms, errors.log_sigma, 1 + 1 / nu, x, gradient)
    value[0] = work[0] + log_prior
    # At a fixed ρ, u changes both log σ and log(ρ/σ), by opposite amounts.
    dlog_sigma_du = nu_excess / nu / (nu + 1)
    gradient[errors.u] += (row_bar[errors.log_sigma] - dlogp_dlog_ratio) * dlog_sigma_du

    if len(record):
        add_multiple(record[d:], 1.0, log_terms)
        if len(record) > d + len(log_terms):
            add_multiple(record[d + len(log_terms) :], 1.0, residuals)
            add_multiple(record[d + len(log_terms) + n :], -1.0, residual_bar)
    return status
