"""The outermost map: from nearly standard normal variables to the hyperparameters.

The first variables are correlated by a triangular factor. Each hyperparameter is then a monotone
curve in its normal score. A quadratic tail suits a density that falls exponentially, and a
logarithmic tail the much steeper side of a log scale, where leapfrog steps would diverge.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray
from scipy.special import ndtri

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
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
from jeffreys_t.sampling.groups.layout import DIAGONAL, GroupLayout
from jeffreys_t.utils.jit import compile_inline
from jeffreys_t.utils.typing import FloatArray

_MIN_SIGNIFICANT_CORRELATION = 3.0  # The unit is the standard error.
_MIN_EIGENVALUE = 0.01
_MIN_SIGNIFICANT_SKEWNESS = 0.5  # Below it, a logarithmic tail would only fit the pilot's noise.
# The linear term has at least this fraction of a curve's average slope, so that no tail is flat.
_MIN_LINEAR_FRACTION, _MIN_SKEWED_LINEAR_FRACTION = 0.25, 0.08


class HyperparameterArguments(NamedTuple):
    """The arguments of `evaluate_hyperparameter_map`."""

    inner: CompiledCallback
    template: FloatArray  # This inner vector holds the values of the constant entries.
    constraints: FloatArray  # Each row holds an index, its constraint and `GroupLayout.is_angle`.
    curves: FloatArray  # Each row multiplies 1, s, softplus(s)², −softplus(−s)² and asinh(s).
    factor: FloatArray  # It correlates the hyperparameters' scores and the border's z.
    border_start: FloatArray


_SLOTS = enumerate_fields(HyperparameterArguments)


@compile_inline
def _evaluate_curve(curve: FloatArray, s: float) -> tuple[float, float, float]:
    """Return the value of `curve` at the normal score `s`, and its first two derivatives."""
    right = max(s, 0.0) + math.log1p(math.exp(-abs(s)))  # This is softplus(s).
    left, sigmoid, radius = right - s, math.exp(s - right), math.hypot(1, s)
    value = curve[0] + curve[1] * s + curve[2] * right**2 - curve[3] * left**2
    first = curve[1] + 2 * (curve[2] * right * sigmoid + curve[3] * left * (1 - sigmoid))
    second = 2 * curve[2] * sigmoid * (sigmoid + right * (1 - sigmoid))
    second -= 2 * curve[3] * (1 - sigmoid) * (1 - sigmoid + left * sigmoid)
    value += curve[4] * math.asinh(s)
    return value, first + curve[4] / radius, second - curve[4] * s / radius**3


def evaluate_hyperparameter_map(
    dimension: int, inputs: Any, outputs: Any, value: Any, data: Any
) -> int:
    """Read the hyperparameters, then z if any; without z, the effects are at their mean."""
    arguments, d = get_arguments(data), int(dimension)
    x = get_vector(arguments[_SLOTS.template]).copy()
    constraints = get_matrix(arguments[_SLOTS.constraints])
    curves, factor = get_matrix(arguments[_SLOTS.curves]), get_matrix(arguments[_SLOTS.factor])
    t, gradient, x_bar = carray(inputs, d), carray(outputs, d), np.empty(len(x))
    border_start = int(get_vector(arguments[_SLOTS.border_start])[0])
    count, z_start = len(constraints), len(x) - d
    # The border's z follow the hyperparameters in `t`, and the separate effects' z in `x`.
    border_count, separate_count = len(factor) - count, border_start - z_start - count
    for i in range(len(factor), d):
        x[z_start + i - border_count * (i - len(factor) < separate_count)] = t[i]
    for i in range(border_count):
        x[border_start + i] = compute_dot(factor[count + i], t)

    raw, derivatives, log_jacobian = np.empty(count), np.empty((2, count)), 0.0
    for j in range(count):
        s = compute_dot(factor[j], t)
        raw[j], derivatives[0, j], derivatives[1, j] = _evaluate_curve(curves[j], s)
        log_jacobian += math.log(derivatives[0, j])
        index, constraint = int(constraints[j, 0]), int(constraints[j, 1])
        x[index] = raw[j]
        if constraint == DIAGONAL:
            x[index], log_jacobian = math.exp(raw[j]), log_jacobian + raw[j]
        elif constraints[j, 2]:
            x[index] = x[constraint] * math.tanh(raw[j])
            x[constraint] /= math.cosh(raw[j])
            log_jacobian += math.log(x[constraint])
        elif constraint >= 0:
            x[index] *= math.hypot(1, x[constraint])
            log_jacobian += math.log(math.hypot(1, x[constraint]))

    status = invoke_callback(get_callback(arguments[_SLOTS.inner]), x, x_bar, carray(value, 1))
    if status != OK:
        return status
    value[0] += log_jacobian
    for i in range(len(factor)):
        gradient[i] = 0.0
    for i in range(len(factor), d):
        gradient[i] = x_bar[z_start + i - border_count * (i - len(factor) < separate_count)]
    for i in range(border_count):
        add_multiple(gradient, x_bar[border_start + i], factor[count + i])
    for j in range(count - 1, -1, -1):
        index, constraint = int(constraints[j, 0]), int(constraints[j, 1])
        raw_bar = x_bar[index]
        if constraint == DIAGONAL:
            raw_bar = raw_bar * x[index] + 1
        elif constraints[j, 2]:
            tanh, cosh = math.tanh(raw[j]), math.cosh(raw[j])
            remainder_bar = x_bar[constraint] + 1 / x[constraint]
            raw_bar = x[constraint] * (x_bar[index] / cosh - remainder_bar * tanh)
            x_bar[constraint] = x_bar[index] * tanh + remainder_bar / cosh
            x[constraint] *= cosh
        elif constraint >= 0:
            square = 1 + x[constraint] ** 2
            x_bar[constraint] += (raw_bar * x[index] + 1) * x[constraint] / square
            raw_bar *= math.sqrt(square)
        s_bar = raw_bar * derivatives[0, j] + derivatives[1, j] / derivatives[0, j]
        add_multiple(gradient, s_bar, factor[j])
    return check_finite(value[0], gradient)


class HyperparameterMap(NamedTuple):
    """The `curves` and the `factor` of `HyperparameterArguments`."""

    curves: FloatArray
    factor: FloatArray

    def wrap_density(
        self, inner: CompiledCallback, layout: GroupLayout, has_z: bool = True
    ) -> CompiledCallback:
        """Return the density of the normal scores; unless `has_z`, of the hyperparameters'."""
        count = len(self.curves)
        factor = np.eye(count + layout.border_count * has_z)
        size = min(len(factor), len(self.factor))
        factor[:size, :size] = self.factor[:size, :size]
        constraints = layout.hyperparameter_indices, layout.constraints, layout.is_angle
        arguments = HyperparameterArguments(
            inner,
            layout.template,
            np.column_stack(constraints).astype(float),
            np.ascontiguousarray(self.curves),
            factor,
            np.array([layout.border.start], dtype=float),
        )
        dimension = count + (layout.dimension - layout.separate.start) * has_z
        return CompiledCallback(evaluate_hyperparameter_map, dimension, arguments)

    def map_positions(self, positions: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the unconstrained hyperparameters and the border's z at each of `positions`."""
        scores = positions.copy()
        size = min(len(self.factor), positions.shape[1])
        scores[:, :size] = positions[:, :size] @ self.factor[:size, :size].T
        count = len(self.curves)
        return np.vecdot(_expand_scores(scores[:, :count]), self.curves), scores[:, count:]


def build_affine_map(center: FloatArray, covariance: FloatArray) -> HyperparameterMap:
    """Return the map under which a normal distribution is standard."""
    sds = np.sqrt(covariance.diagonal())
    curves = np.column_stack([center, sds, np.zeros((len(sds), 3))])
    return HyperparameterMap(curves, np.linalg.cholesky(covariance / np.outer(sds, sds)))


def fit_hyperparameter_map(values: FloatArray, border_z: FloatArray) -> HyperparameterMap:
    """Fit the map to pilot draws of the unconstrained hyperparameters and of the border's z."""
    from scipy.optimize import nnls

    draw_count = len(values)
    scores = ndtri((np.arange(draw_count) + 0.5) / draw_count)
    basis = _expand_scores(scores)[:, 1:]
    centered, curves = basis - basis.mean(axis=0), []
    for column in np.sort(values, axis=0).T:
        deviations, sd = column - column.mean(), column.std() + 1e-9
        skewness = np.mean((deviations / sd) ** 3) / _MIN_SIGNIFICANT_SKEWNESS
        is_skewed = abs(skewness) > 1
        is_allowed = [True, skewness > -1, skewness < 1, is_skewed]
        min_slope = sd * (_MIN_SKEWED_LINEAR_FRACTION if is_skewed else _MIN_LINEAR_FRACTION)
        slopes = nnls(centered * is_allowed, deviations - min_slope * scores)[0]
        slopes[0] += min_slope
        curves.append([column.mean() - basis.mean(axis=0) @ slopes, *slopes])
    ranks = np.hstack([values, border_z]).argsort(axis=0).argsort(axis=0)
    correlation = scores[ranks].T @ scores[ranks] / (scores @ scores)
    correlation[np.abs(correlation) < _MIN_SIGNIFICANT_CORRELATION / math.sqrt(draw_count)] = 0
    eigenvalues, vectors = np.linalg.eigh(correlation)
    factor = np.linalg.cholesky((vectors * eigenvalues.clip(min=_MIN_EIGENVALUE)) @ vectors.T)
    # The hyperparameters can explain a variance of z above 1, which the map has not allowed for.
    count = values.shape[1]
    factor[count:] /= factor.diagonal()[count:, None].clip(min=0.2)
    return HyperparameterMap(np.array(curves), factor)


def _expand_scores(scores: FloatArray) -> FloatArray:
    right, left = np.logaddexp(0, scores), np.logaddexp(0, -scores)
    functions = np.ones_like(scores), scores, right**2, -(left**2), np.arcsinh(scores)
    return np.stack(functions, axis=-1)
