"""Limited-memory BFGS in compiled code: a search for modes makes hundreds of small optimizations.

The objective is the density times the volume of the other parameters given ν. The density alone
has singularities of no mass at σ = 0, and its maximum has too small a σ when p is large.
"""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.numerics.linear_algebra import (
    add_multiple,
    compute_dot,
    solve_transposed_upper,
    solve_upper,
)
from jeffreys_t.sampling.density.callback import OK, CompiledCallback, invoke_callback
from jeffreys_t.sampling.density.layout import ParameterLayout
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.utils.interruption import iter_step_ranges
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_MEMORY = 6
_MAX_ITERATIONS, _MAX_BACKTRACKS = 150, 30
_OPERATIONS_PER_ROW = 100  # An interval observation costs this, plus 1 for each column.
_ARMIJO_FRACTION, _BACKTRACK_FACTOR = 1e-3, 0.3
_MAX_SECANT_SCALE_CHANGE = 0.9  # Curvature that was measured at a very different scale misleads.


class ModeObjective(NamedTuple):
    """The addresses of a log density, which the caller keeps alive, and its volume's constants."""

    addresses: tuple[int, int]
    layout: ParameterLayout
    row_count: float
    nu_lower: float
    log_rounding_sd: float


def build_objective(target: TargetDensity, density: CompiledCallback) -> ModeObjective:
    """Return the objective for `density`, a function of the positions of `target`."""
    n, log_sd = float(target.observations.n), compute_log_rounding_sd(target)
    return ModeObjective(density.addresses, target.layout, n, target.nu_lower, log_sd)


def compute_log_rounding_sd(target: TargetDensity) -> float:
    return math.log(target.rounding_sd or 1e-300)


@compile_kernel
def compute_log_theta_scale(log_sigma: float, log_rounding_sd: float) -> tuple[float, float]:
    """Return log √(σ² + rounding_sd²), the scale of θ's spread, and its derivative in log σ."""
    ratio = math.exp(-2 * abs(log_sigma - log_rounding_sd))
    derivative = (1 if log_sigma > log_rounding_sd else ratio) / (1 + ratio)
    return max(log_sigma, log_rounding_sd) + 0.5 * math.log1p(ratio), derivative


@compile_kernel
def evaluate_objective(
    objective: ModeObjective, position: FloatArray, gradient: FloatArray
) -> float:
    """Return the log density plus the log volume given ν, and write `gradient`."""
    value, layout = np.empty(1), objective.layout
    if invoke_callback(objective.addresses, position, gradient, value) != OK:
        return -math.inf
    p, scale_count = layout.p, layout.skew_start - layout.p + 1
    log_scale, derivative = compute_log_theta_scale(
        position[layout.log_sigma], objective.log_rounding_sd
    )
    nu_excess = math.exp(position[layout.u])
    nu = objective.nu_lower + nu_excess
    gradient[layout.log_sigma] += p * derivative
    gradient[layout.u] -= nu_excess / (nu + 3) * (p / (nu + 1) + 1.5 * scale_count / nu)
    log_variances = p * math.log1p(2 / (nu + 1)) + scale_count * math.log1p(3 / nu)
    return value[0] + p * log_scale + 0.5 * log_variances


@compile_kernel
def estimate_u_variance(objective: ModeObjective, u: float) -> float:
    """Approximate the posterior variance of u, from the information on ν and from the prior."""
    nu_excess = math.exp(u)
    nu = objective.nu_lower + nu_excess
    return 1 / (0.5 + objective.row_count * (nu_excess / nu) ** 2 / (1 + nu * (1.3 + nu / 1.5)))


@compile_kernel
def estimate_skew_variance(row_count: float, nu: float, skew: float) -> float:
    """Approximate the variance of atanh α given θ, from its information and from the prior."""
    return 1 / (2 + 3 * row_count * (nu + 1) / (nu + 3) * (1 - skew * skew))


@compile_kernel
def _apply_preconditioner(
    objective: ModeObjective, R: FloatArray, x: FloatArray, is_nu_free: bool, v: FloatArray
) -> None:
    """Multiply `v` by an approximation of the inverse Fisher information at `x`."""
    p, skew_start, log_sigma, u = objective.layout
    n, nu_excess = objective.row_count, math.exp(x[u])
    nu = objective.nu_lower + nu_excess
    solve_transposed_upper(R, v[:p])
    solve_upper(R, v[:p])
    variance = math.exp(2 * compute_log_theta_scale(x[log_sigma], objective.log_rounding_sd)[0])
    for j in range(p):
        v[j] *= variance
    information = 2 * n * nu / (nu + 3)
    for j in range(p, skew_start):
        v[j] /= information
    for j in range(skew_start, log_sigma):
        v[j] *= estimate_skew_variance(n, nu, math.tanh(x[j]))
    if is_nu_free:
        dlog_sigma_du = nu_excess / nu / (nu + 1)
        v[u] = (v[u] + dlog_sigma_du * v[log_sigma]) * estimate_u_variance(objective, x[u])
        v[log_sigma] = v[log_sigma] / information + dlog_sigma_du * v[u]
    else:
        v[log_sigma], v[u] = v[log_sigma] / information, 0.0


@compile_kernel
def _compute_max_norm(values: FloatArray) -> float:
    norm = 0.0
    for value in values:
        norm = max(norm, abs(value))
    return norm


def maximize_objective(
    objective: ModeObjective, R: FloatArray, x: FloatArray, is_nu_free: bool, tolerance: float
) -> float:
    """Update `x` until the predicted gain is below `tolerance`, and return the objective there.

    RᵀR/σ² approximates the curvature in θ.
    """
    vectors, scalars = np.empty((4 + 2 * _MEMORY, len(x))), np.empty((2, _MEMORY))
    value, pair_count, small_gain_count = math.nan, 0, 0
    cost = objective.row_count * (len(x) + _OPERATIONS_PER_ROW) + R.size
    for start, stop in iter_step_ranges(_MAX_ITERATIONS, cost):
        state = value, pair_count, small_gain_count
        is_finished, value, pair_count, small_gain_count = _run_iterations(
            objective, R, x, is_nu_free, tolerance, start, stop, vectors, scalars, *state
        )
        if is_finished:
            break
    return value


@compile_kernel
def _run_iterations(
    objective: ModeObjective,
    R: FloatArray,
    x: FloatArray,
    is_nu_free: bool,
    tolerance: float,
    start: int,
    stop: int,
    vectors: FloatArray,
    scalars: FloatArray,
    value: float,
    pair_count: int,
    small_gain_count: int,
) -> tuple[bool, float, int, int]:
    """Return whether the search has ended, and the last three arguments of the next call."""
    d, p, u = len(x), objective.layout.p, objective.layout.u
    gradient, trial, trial_gradient, step = vectors[0], vectors[1], vectors[2], vectors[3]
    steps, gradient_changes = vectors[4:], vectors[4 + _MEMORY :]
    curvatures, alphas = scalars[0], scalars[1]
    if start == 0:
        value = evaluate_objective(objective, x, gradient)
    if not value > -math.inf:
        return True, value, 0, 0
    for _ in range(start, stop):
        for j in range(d):
            step[j] = gradient[j]
        oldest = max(0, pair_count - _MEMORY)
        for m in range(pair_count - 1, oldest - 1, -1):
            k = m % _MEMORY
            alphas[k] = compute_dot(steps[k], step) / curvatures[k]
            add_multiple(step, -alphas[k], gradient_changes[k])
        _apply_preconditioner(objective, R, x, is_nu_free, step)
        for m in range(oldest, pair_count):
            k = m % _MEMORY
            correction = alphas[k] - compute_dot(gradient_changes[k], step) / curvatures[k]
            add_multiple(step, correction, steps[k])
        gain = compute_dot(step, gradient)
        small_gain_count = small_gain_count + 1 if gain < tolerance else 0
        if small_gain_count == 2 or not gain > 0:
            return True, value, 0, 0

        length, trial_value = 1 / max(1.0, _compute_max_norm(step[p:])), -math.inf
        for _ in range(_MAX_BACKTRACKS):
            for j in range(d):
                trial[j] = x[j] + length * step[j]
            trial_value = evaluate_objective(objective, trial, trial_gradient)
            is_sufficient = trial_value >= value + _ARMIJO_FRACTION * length * gain
            if is_sufficient or (small_gain_count and trial_value > -math.inf):
                break
            length *= _BACKTRACK_FACTOR
        if not trial_value > value:
            if small_gain_count or not pair_count:
                return True, value, 0, 0
            pair_count = 0
            continue

        k = pair_count % _MEMORY
        for j in range(d):
            steps[k, j], gradient_changes[k, j] = trial[j] - x[j], gradient[j] - trial_gradient[j]
            x[j], gradient[j] = trial[j], trial_gradient[j]
        curvatures[k], value = compute_dot(steps[k], gradient_changes[k]), trial_value
        is_local = _compute_max_norm(steps[k, p:u]) < _MAX_SECANT_SCALE_CHANGE
        pair_count = pair_count + 1 if curvatures[k] > 0 and is_local else 0
    return False, value, pair_count, small_gain_count
