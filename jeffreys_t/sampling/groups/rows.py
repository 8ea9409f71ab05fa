"""The likelihood of some rows as a function of their residuals, with the priors on ν and α."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numba import carray

from jeffreys_t.numerics.interval_probability import compute_log_constant_and_derivative
from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.observations import Observations
from jeffreys_t.sampling.density import likelihoods
from jeffreys_t.sampling.density.blocks import apply_exp
from jeffreys_t.sampling.density.callback import (
    NOT_FINITE,
    OK,
    CompiledCallback,
    get_arguments,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.density.likelihoods import (
    BLOCK_INDEX,
    DLOGP_DLOG_SCALE,
    DLOGP_DNU,
    DLOGP_DSKEW,
    HEADER_SIZE,
    ROW_COUNT,
    write_parameters,
)
from jeffreys_t.sampling.density.prior_table import evaluate_log_prior, tabulate_prior
from jeffreys_t.sampling.groups.layout import LOG_RHO, NU_EXCESS, SCALE_SLOPES, SKEW, GroupLayout
from jeffreys_t.utils.typing import FloatArray, IndexArray

_BLOCK_SIZE = 256
_POINT_COUNT, _NU_OFFSET, _HAS_PRIORS = range(3)


class ScaleBasis(NamedTuple):
    """log σ_i = log σ + columns·slopes, with centered columns, so that σ is the geometric mean."""

    columns: FloatArray  # Of shape (slopes, n).
    coefficients: FloatArray  # The γ of the constant 1, then that of each column.

    @classmethod
    def from_observations(cls, observations: Observations) -> Self:
        W, n = observations.scale_design, observations.n
        if W is None:
            return cls(np.empty((0, n)), np.ones((1, 1)))
        Q, R = np.linalg.qr(W)
        rotation = np.linalg.qr(Q.sum(axis=0)[:, None], mode="complete")[0] * math.sqrt(n)
        rotation[:, 0] *= np.sign(Q[0] @ rotation[:, 0])
        return cls((Q @ rotation[:, 1:]).T, np.linalg.solve(R, rotation).T)

    def compute_relative_scales(self, slopes: FloatArray) -> FloatArray:
        return np.exp(slopes @ self.columns)

    def map_coefficients(self, log_sigma: FloatArray, slopes: FloatArray) -> FloatArray:
        return log_sigma[..., None] * self.coefficients[0] + slopes @ self.coefficients[1:]


class _RowArguments(NamedTuple):
    constants: FloatArray
    prior_table: FloatArray
    scale_columns: FloatArray
    point_likelihood: CompiledCallback
    # The interval rows' likelihood follows, if there are any.


def build_row_density(
    layout: GroupLayout, scale_basis: ScaleBasis, rows: IndexArray, has_priors: bool
) -> CompiledCallback:
    """Return the callback for `rows`, which list the point observations first."""
    spec, observations = layout.spec, layout.spec.observations
    has_skew, intervals = "skew" in spec.family.shape_names, rows[~observations.is_point[rows]]
    arguments: tuple[Any, ...] = _RowArguments(
        np.array([len(rows) - len(intervals), layout.nu_offset, has_priors], dtype=float),
        tabulate_prior(spec.prior, layout.nu_offset) if has_priors else np.empty((0, 0)),
        np.ascontiguousarray(scale_basis.columns[:, rows]),
        likelihoods.build_point_likelihood(len(scale_basis.columns) > 0, has_skew),
    )
    if len(intervals):
        subset, size = observations.select_rows(intervals), min(len(intervals), _BLOCK_SIZE)
        bounds = np.vstack([np.multiply(subset.bounds, subset.sqrt_weights), np.ones(subset.n)])
        blocks = np.pad(bounds, ((0, 0), (0, -subset.n % size))).reshape(3, -1, size)
        arguments += (
            likelihoods.build_interval_likelihood(blocks.swapaxes(0, 1).copy(), has_skew),
        )
    return CompiledCallback(evaluate_rows, 0, arguments)


def evaluate_rows(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """The inputs are the vector's entries up to the scale slopes, then the weighted residuals."""
    arguments, d = get_arguments(data), int(dimension)
    constants, scale_columns = get_vector(arguments[0]), get_matrix(arguments[2])
    x, gradient, count = carray(inputs, d), carray(outputs, d), SCALE_SLOPES + len(scale_columns)
    point_count, nu_excess = int(constants[_POINT_COUNT]), math.exp(x[NU_EXCESS])
    nu, skew = constants[_NU_OFFSET] + nu_excess, math.tanh(x[SKEW])
    log_sigma = x[LOG_RHO] - math.log1p(1 / nu)
    inverse_scale, skew_jacobian = math.exp(-log_sigma), (1 - skew) * (1 + skew)

    total, dprior_du = evaluate_log_prior(get_matrix(arguments[1]), x[NU_EXCESS])
    log_normalizer, dnormalizer_dnu = compute_log_constant_and_derivative(nu)
    total += point_count * (log_normalizer - log_sigma)
    total += constants[_HAS_PRIORS] * math.log(skew_jacobian)
    dlog_scale, dnu, dskew = -float(point_count), point_count * dnormalizer_dnu, 0.0
    for k in range(len(scale_columns)):
        gradient[SCALE_SLOPES + k] = 0.0
        for i in range(point_count):
            gradient[SCALE_SLOPES + k] -= scale_columns[k, i]
        total += gradient[SCALE_SLOPES + k] * x[SCALE_SLOPES + k]

    capacity = HEADER_SIZE + 2 * min(_BLOCK_SIZE, d - count)
    block, derivatives = np.empty(capacity), np.empty(capacity)
    write_parameters(block, inverse_scale, nu, skew)
    for kind in range(len(arguments) - 3):
        first, stop = (point_count, d - count) if kind else (0, point_count)
        size = min(_BLOCK_SIZE, stop - first)
        residuals, scores = block[HEADER_SIZE:], derivatives[HEADER_SIZE:]
        row_factors = block[HEADER_SIZE + size : HEADER_SIZE + 2 * size]
        for i in range(size):
            row_factors[i] = 1.0
        for start in range(first, stop, _BLOCK_SIZE):
            end, block[BLOCK_INDEX] = min(start + size, stop), (start - first) // _BLOCK_SIZE
            block[ROW_COUNT] = end - start
            source, destination = x[count + start : count + end], gradient[count + start :]
            for i in range(len(source)):
                residuals[i] = source[i]
            for i in range(len(source), size):
                residuals[i] = 0.0
            if len(scale_columns):
                for i in range(size):
                    row_factors[i] = 0.0
                for k in range(len(scale_columns)):
                    add_multiple(row_factors, -x[SCALE_SLOPES + k], scale_columns[k, start:end])
                apply_exp(row_factors)
            likelihood = get_callback(arguments[3 + kind])
            invoke_callback(
                likelihood, block[: HEADER_SIZE + 2 * size], derivatives, carray(value, 1)
            )
            for i in range(len(source)):
                destination[i] = -inverse_scale * scores[i]
            for k in range(len(scale_columns)):
                gradient[SCALE_SLOPES + k] += compute_dot(
                    scale_columns[k, start:end], scores[size:]
                )
            total += value[0]
            dlog_scale += derivatives[DLOGP_DLOG_SCALE]
            dnu, dskew = dnu + derivatives[DLOGP_DNU], dskew + derivatives[DLOGP_DSKEW]
    gradient[LOG_RHO] = dlog_scale
    gradient[NU_EXCESS] = dprior_du + nu_excess * (dnu + dlog_scale / nu / (nu + 1))
    gradient[SKEW] = dskew * skew_jacobian - 2 * skew * constants[_HAS_PRIORS]
    value[0] = total
    return OK if abs(total) < math.inf else NOT_FINITE
