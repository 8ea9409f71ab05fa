"""A first fit of a model with group effects, by reweighted least squares."""

from typing import NamedTuple

import numpy as np

from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.groups.hyperparameters import HyperparameterMap, build_affine_map
from jeffreys_t.sampling.groups.layout import DIAGONAL, LOG_RHO, NU_EXCESS
from jeffreys_t.sampling.groups.level_modes import find_level_modes
from jeffreys_t.sampling.groups.normal_approximation import RowApproximation, build_transport_map
from jeffreys_t.sampling.groups.target import GroupTarget
from jeffreys_t.utils.typing import FloatArray

_INITIAL_NU = 4.0
_WIDE_LOG_FACTOR = 9.0  # Effects this free follow their levels, as fixed effects would.
_EXTREME_RESPONSE = 1e3  # In median absolute deviations.
_WITHIN_LEVEL_ROUNDS, _MAX_ROUNDS = 3, 8
_MAX_CHANGE = 1.0  # Of a hyperparameter in one round, since the weights are those of the last.
_MIN_SAMPLED_EFFECTS = 100
_CENSORED_WEIGHT = 0.5
_CURVATURE_STEP, _MIN_CURVATURE = 1e-3, 1.0


class InitialFit(NamedTuple):
    target: GroupTarget  # With the levels that have several modes folded.
    vector: FloatArray
    transport: CompiledCallback
    hyperparameter_map: HyperparameterMap


def fit_initial_model(target: GroupTarget) -> InitialFit:
    """Alternate between the weights of the rows and the best hyperparameters under them."""
    vector, values = _fit_within_levels(target)
    is_exact = target.has_exact_transport
    for _ in range(1 if is_exact else _MAX_ROUNDS):
        vector, _ = find_level_modes(target, vector)
        transport = build_transport_map(target, _reweight_rows(target, vector), vector)
        previous = values
        values, covariance = _optimize_hyperparameters(target, transport, values, is_exact)
        vector = _compute_mean_vector(target, transport, values)
        if (np.abs(values - previous) < np.sqrt(covariance.diagonal()).clip(min=0.03)).all():
            break
    vector, folded_levels = find_level_modes(target, vector)
    rows = _reweight_rows(target, vector)
    target = target.fold_levels(folded_levels) if folded_levels else target
    transport = build_transport_map(target, rows, vector)
    return InitialFit(target, vector, transport, build_affine_map(values, covariance))


def _fit_within_levels(target: GroupTarget) -> tuple[FloatArray, FloatArray]:
    """Return a vector and its hyperparameters. A σ from the total spread fails when τ ≫ σ."""
    layout, y = target.layout, target.response
    values = np.where(layout.constraints == DIAGONAL, _WIDE_LOG_FACTOR, 0.0)
    values[layout.hyperparameter_indices == NU_EXCESS] = np.log(_INITIAL_NU)
    spread = _estimate_scale(y - np.median(y))
    w = 1 / (
        1 + np.square(np.minimum(np.abs(y - np.median(y)) / (_EXTREME_RESPONSE * spread), 1e100))
    )
    values[LOG_RHO], scale = np.log(spread), spread
    vector = layout.constrain_hyperparameters(values)
    for _ in range(_WITHIN_LEVEL_ROUNDS if target.spec.family.has_heavy_tails else 1):
        transport = build_transport_map(target, RowApproximation(w, w * y), vector)
        vector = _compute_mean_vector(target, transport, values)
        residuals = y - target.design @ vector
        # Levels with few rows are fitted exactly, and say nothing of the scale.
        scale = _estimate_scale(residuals[np.abs(residuals) > 1e-6 * np.abs(residuals).mean()])
        w = 1 / (1 + np.square(np.minimum(np.abs(residuals) / scale, 1e100)) / _INITIAL_NU)
    if (resolution := target.observations.resolution) is not None:
        scale = np.hypot(scale, np.median(resolution * target.observations.sqrt_weights) / 4)
    values[LOG_RHO] = np.log(scale * 1.3)
    for term in layout.terms:
        q = term.column_count
        for a, effects in enumerate(vector[term.effects].reshape(q, -1)):
            ratio = _estimate_scale(effects - np.median(effects)) / np.exp(values[LOG_RHO])
            values[layout.hyperparameter_indices == term.factor_start + a * (q + 1)] = np.log(
                max(ratio, 1)
            )
    head = slice(layout.separate.start)
    vector[head] = layout.constrain_hyperparameters(values)[head]
    return vector, values


def _estimate_scale(residuals: FloatArray) -> float:
    """Return a robust standard deviation that ties at zero do not make zero."""
    sizes = np.abs(residuals[residuals != 0])
    return float(1.48 * np.median(sizes)) if len(sizes) else 1.0


def _compute_mean_vector(
    target: GroupTarget, transport: CompiledCallback, values: FloatArray
) -> FloatArray:
    position = target.layout.constrain_hyperparameters(values)
    return target.record_evaluations(transport, position[None]).vectors[0]


def _reweight_rows(target: GroupTarget, vector: FloatArray) -> RowApproximation:
    """Return the approximation with the latent weights at `vector` as curvatures."""
    observations, shape = target.observations, target.compute_shape(vector)
    records = target.record_evaluations(target.density, vector[None], has_rows=True)
    scales = (
        target.scale_basis.compute_relative_scales(vector[target.layout.scale_slopes])
        * shape["sigma"]
    )
    if observations.resolution is not None:
        scales = np.hypot(scales, observations.resolution * observations.sqrt_weights / np.sqrt(12))
    rho = np.exp(vector[LOG_RHO])
    weights = target.spec.family.compute_latent_weight(records.residuals[0] / scales, shape)
    if observations.censored is not None:
        is_met = observations.censored * records.residuals[0] < 0
        weights = np.where(is_met, _CENSORED_WEIGHT, weights)
    w = np.maximum(weights, 1e-200) * (rho / scales) ** 2
    return RowApproximation(w, w * (target.design @ vector) + rho**2 * records.scores[0])


def _optimize_hyperparameters(
    target: GroupTarget, transport: CompiledCallback, values: FloatArray, is_exact: bool
) -> tuple[FloatArray, FloatArray]:
    """Maximize the mean log density over a few fixed z, a lower bound on their marginal one.

    At z = 0 alone it would favor a tiny σ and ν, where one row of each level is fitted exactly.
    """
    from scipy.optimize import minimize

    count, n = len(values), target.observations.n
    density = build_affine_map(values, np.eye(count)).wrap_density(
        transport, target.layout, not is_exact
    )
    pair_count = 1 if is_exact else -(-_MIN_SAMPLED_EFFECTS // density.dimension)
    positions = np.random.default_rng(0).standard_normal((pair_count, density.dimension))
    positions = positions if is_exact else np.vstack([positions, -positions])

    def compute_loss(step: FloatArray) -> tuple[float, FloatArray]:
        positions[:, :count] = step
        log_densities, gradients = density(positions)
        if not np.isfinite(log_densities).all():
            return 1e300, np.zeros(count)
        return -log_densities.mean() / n, -gradients[:, :count].mean(axis=0) / n

    limit = 20 * _MAX_CHANGE if is_exact else _MAX_CHANGE
    options = {"gtol": 0.05 / n, "ftol": 0.0, "maxfun": 60}
    bounds = [(-limit, limit)] * count
    step = minimize(
        compute_loss, np.zeros(count), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    gradients = np.array([compute_loss(step + _CURVATURE_STEP * row)[1] for row in np.eye(count)])
    hessian = n * (gradients - compute_loss(step)[1]) / _CURVATURE_STEP
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    return values + step, (axes / curvatures.clip(min=_MIN_CURVATURE)) @ axes.T
