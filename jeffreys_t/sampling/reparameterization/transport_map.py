"""A smooth change of variables under which one mode is close to a standard normal distribution.

For a continuous ν, the last coordinate t moves along the mode's profile: a cubic B-spline in t
gives u, and the center and scale of the other coordinates there. The spread of θ also follows σ
and the auxiliary coordinates, which removes their funnels, and a sinh stretches the directions
that few rows constrain, whose tails are heavy. Any such map leaves the posterior exact; a good one
lets NUTS take long steps.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.density.callback import (
    OK,
    CompiledCallback,
    check_finite,
    enumerate_fields,
    get_arguments,
    get_arguments_at,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.density.layout import ParameterLayout, read_layout
from jeffreys_t.sampling.modes.lbfgs import compute_log_rounding_sd, compute_log_theta_scale
from jeffreys_t.sampling.modes.search import Mode
from jeffreys_t.utils.interruption import iter_timed_slices
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_SPACING, _SIMD_WIDTH = 0.5, 16
KNOTS = np.linspace(-8 * _SPACING, 8 * _SPACING, 17, dtype=np.float64)
_LIMIT = KNOTS[-2]
_SEGMENT_COUNT = len(KNOTS) - 3

_LOG_ROUNDING_SD, _LOG_CONSTANT, _IS_TRIANGULAR = range(3)
# The spline's columns are those of a position, then these log scales, counted from the end.
_LOG_SIGMA_SCALE, _THETA_SCALE = -2, -1
# The work array has these rows. `_BASE` is z after the sinh and the loadings' `_MULTIPLIERS`.
_CENTER, _TANGENT, _POSITION, _OFFSET, _BASE, _MULTIPLIERS, _INNER, _WORK_ROWS = range(8)


class _Arguments(NamedTuple):
    density: CompiledCallback
    layout: FloatArray
    constants: FloatArray
    spline: FloatArray
    factor: FloatArray
    tail_parameters: FloatArray
    loadings: FloatArray


_SLOTS = enumerate_fields(_Arguments)


class _ForwardTerms(NamedTuple):
    """What the gradient needs of the map besides the work array."""

    log_jacobian: float  # It includes the log probability of a discrete ν.
    theta_scale: float
    log_sigma_scale: float
    dlog_theta_scale_dlog_sigma: float
    d2u_dt2: float


def build_transport_map(
    mode: Mode, density: CompiledCallback, centers: FloatArray, log_probability: float = 0.0
) -> CompiledCallback:
    """Return `density` times exp(`log_probability`) in the transformed coordinates of `mode`.

    `centers` holds a conditional mode for each of `KNOTS`, or a single one for a fixed ν.
    """
    target, laplace = mode.target, mode.laplace
    layout, log_sigma_sd = target.layout, laplace.factor[-1, -1]
    factor = laplace.factor[:-1].copy()
    factor[layout.theta] /= target.compute_theta_scale(mode.position)
    factor[layout.auxiliary] /= log_sigma_sd
    log_constant = np.linalg.slogdet(factor[:, :-1])[1] + log_probability
    # The two scales follow the Fisher information as ν changes.
    nu = target.nu_lower + np.exp(np.append(centers[:, layout.u], mode.position[layout.u]))
    log_scales = 0.5 * np.log1p([3 / nu, 2 / (nu + 1)]).T
    log_scales = log_scales[:-1] - log_scales[-1] + (math.log(log_sigma_sd), 0)
    arguments = _Arguments(
        density,
        np.array(layout, float),
        np.array([compute_log_rounding_sd(target), log_constant, not np.tril(factor, -1).any()]),
        np.ascontiguousarray(np.hstack([centers, log_scales])),
        factor,
        laplace.tail_parameters,
        laplace.scale_loadings,
    )
    return CompiledCallback(evaluate_transformed, target.continuous_dimension, arguments)


@compile_kernel
def _evaluate_spline(table: FloatArray, t: float, u_index: int, work: FloatArray) -> float:
    """Write each column's value and derivative at t, and return u''. Linear beyond the knots."""
    clipped = min(max(t, -_LIMIT), _LIMIT)
    segment = min(int((clipped + _LIMIT) / _SPACING), _SEGMENT_COUNT - 1)
    x = (clipped + _LIMIT) / _SPACING - segment
    y = 1 - x
    values = (y**3 / 6, x * x * (x / 2 - 1) + 2 / 3, y * y * (y / 2 - 1) + 2 / 3, x**3 / 6)
    derivatives = (-y * y / 2, x * (1.5 * x - 2), y * (2 - 1.5 * y), x * x / 2)
    second_derivatives = (y, 3 * x - 2, 3 * y - 2, x)
    d2u_dx2 = 0.0
    for j in range(table.shape[1]):
        work[_CENTER, j] = work[_TANGENT, j] = 0.0
    for k in range(4):
        row = table[segment + k]
        add_multiple(work[_CENTER], values[k] + derivatives[k] * (t - clipped) / _SPACING, row)
        add_multiple(work[_TANGENT], derivatives[k] / _SPACING, row)
        d2u_dx2 += second_derivatives[k] * row[u_index]
    return d2u_dx2 / _SPACING**2 if t == clipped else 0.0


@compile_kernel
def _apply_map(
    arguments: np.ndarray, layout: ParameterLayout, z: FloatArray, work: FloatArray
) -> _ForwardTerms:
    """Fill `work`, up to the row `_INNER`, with the position at `z` and its intermediate values."""
    table, factor = get_matrix(arguments[_SLOTS.spline]), get_matrix(arguments[_SLOTS.factor])
    tails = get_vector(arguments[_SLOTS.tail_parameters])
    constants = get_vector(arguments[_SLOTS.constants])
    loadings = get_matrix(arguments[_SLOTS.loadings])
    center, position, offset, base = work[_CENTER], work[_POSITION], work[_OFFSET], work[_BASE]
    p, _, log_sigma, u = layout
    d2u_dt2 = 0.0
    if len(z) > u:
        d2u_dt2 = _evaluate_spline(table, z[u], u, work)
    else:
        for j in range(len(center)):
            center[j] = table[0, j]
    log_sigma_scale = math.exp(center[_LOG_SIGMA_SCALE])
    position[log_sigma], position[u] = center[log_sigma] + log_sigma_scale * z[log_sigma], center[u]
    log_scale, derivative = compute_log_theta_scale(
        position[log_sigma], constants[_LOG_ROUNDING_SD]
    )
    log_scale += center[_THETA_SCALE]
    theta_scale = math.exp(log_scale)
    log_jacobian = p * log_scale + (u - p) * center[_LOG_SIGMA_SCALE]
    log_jacobian += constants[_LOG_CONSTANT]
    if len(z) > u:
        log_jacobian += math.log(work[_TANGENT, u])

    for j in range(u):
        base[j] = z[j]
        if j < p and tails[j]:
            base[j] = math.sinh(tails[j] * z[j]) / tails[j]
            log_jacobian += math.log(math.cosh(tails[j] * z[j]))
    for j in range(p, log_sigma):
        offset[j] = log_sigma_scale * compute_dot(factor[j, p:], base[p:])
    for j in range(p if p < log_sigma else 0):
        log_multiplier = compute_dot(loadings[j], offset[p:])
        work[_MULTIPLIERS, j] = math.exp(log_multiplier)
        base[j] *= work[_MULTIPLIERS, j]
        log_jacobian += log_multiplier
    is_triangular = constants[_IS_TRIANGULAR] > 0
    for j in range(p):
        start = j - j % _SIMD_WIDTH if is_triangular else 0
        offset[j] = theta_scale * compute_dot(factor[j, start:], base[start:])
    for j in range(log_sigma):
        position[j] = center[j] + offset[j]
    return _ForwardTerms(log_jacobian, theta_scale, log_sigma_scale, derivative, d2u_dt2)


def evaluate_transformed(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    arguments, z, gradient = get_arguments(data), carray(inputs, length), carray(outputs, length)
    layout = read_layout(get_vector(arguments[_SLOTS.layout]))
    p, _, log_sigma, u = layout
    factor = get_matrix(arguments[_SLOTS.factor])
    tails = get_vector(arguments[_SLOTS.tail_parameters])
    work = np.empty((_WORK_ROWS, u + 3))
    terms = _apply_map(arguments, layout, z, work)
    tangent, offset, inner = work[_TANGENT], work[_OFFSET], work[_INNER, : u + 1]
    density = get_callback(arguments[_SLOTS.density])
    status = invoke_callback(density, work[_POSITION, : u + 1], inner, carray(value, 1))
    if status != OK:
        return status
    value[0] += terms.log_jacobian
    dlogp_dt = compute_dot(inner[:log_sigma], tangent) if len(z) > u else 0.0

    for j in range(u):
        gradient[j] = 0.0
    for j in range(p):
        add_multiple(gradient, terms.theta_scale * inner[j], factor[j])
    # From here on, the auxiliary part of `inner` is the total derivative in the offsets.
    loadings = get_matrix(arguments[_SLOTS.loadings])
    for j in range(p if p < log_sigma else 0):
        add_multiple(inner[p:], gradient[j] * work[_BASE, j] + 1, loadings[j])
        gradient[j] *= work[_MULTIPLIERS, j]
    for j in range(p, log_sigma):
        add_multiple(gradient[p:], terms.log_sigma_scale * inner[j], factor[j, p:])
    for j in range(p):
        if tails[j]:
            gradient[j] *= math.cosh(tails[j] * z[j])
            gradient[j] += tails[j] * math.tanh(tails[j] * z[j])
    dlogp_dlog_scale = compute_dot(inner[:p], offset) + p
    dlogp_dlog_sigma = inner[log_sigma] + dlogp_dlog_scale * terms.dlog_theta_scale_dlog_sigma
    gradient[log_sigma] += dlogp_dlog_sigma * terms.log_sigma_scale

    if len(z) > u:
        dlogp_dlog_sd = u - p + compute_dot(inner[p:log_sigma], offset[p:])
        dlogp_dlog_sd += dlogp_dlog_sigma * terms.log_sigma_scale * z[log_sigma]
        dlogp_dt += dlogp_dlog_scale * tangent[_THETA_SCALE] + dlogp_dlog_sigma * tangent[log_sigma]
        dlogp_dt += dlogp_dlog_sd * tangent[_LOG_SIGMA_SCALE]
        gradient[u] = dlogp_dt + inner[u] * tangent[u] + terms.d2u_dt2 / tangent[u]
    return check_finite(value[0], gradient)


def apply_transport_map(
    transport_map: CompiledCallback, zs: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the position and log Jacobian at each row of `zs`, for a `build_transport_map`."""
    density: Any = transport_map.arguments[_SLOTS.density]
    zs, out = np.ascontiguousarray(zs), np.empty((len(zs), density.dimension + 1))
    for rows in iter_timed_slices(len(zs)):
        write_positions(transport_map.addresses, zs[rows], out[rows])
    return out[:, :-1].copy(), out[:, -1]


@compile_kernel
def write_positions(addresses: tuple[int, int], zs: FloatArray, out: FloatArray) -> None:
    arguments = get_arguments_at(addresses[1])
    layout = read_layout(get_vector(arguments[_SLOTS.layout]))
    work = np.empty((_WORK_ROWS, layout.u + 3))
    for i in range(len(zs)):
        out[i, layout.u + 1] = _apply_map(arguments, layout, zs[i], work).log_jacobian
        for j in range(layout.u + 1):
            out[i, j] = work[_POSITION, j]
