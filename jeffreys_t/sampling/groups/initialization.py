"""Initial points for the modes of a model with group effects."""

from collections.abc import Iterator

import numpy as np

from jeffreys_t.numerics.least_squares import compute_r_factor, invert_upper
from jeffreys_t.sampling.groups.layout import DIAGONAL, LOG_RHO, NU_EXCESS, SKEW
from jeffreys_t.sampling.groups.maximization import GroupPoint, compute_mean_vector
from jeffreys_t.sampling.groups.normal_approximation import RowApproximation, build_transport_map
from jeffreys_t.sampling.groups.target import GroupTarget
from jeffreys_t.sampling.modes.search import Mode
from jeffreys_t.utils.typing import FloatArray

_INITIAL_NU = 4.0
_WIDE_LOG_FACTOR = 9.0  # Effects this free follow their levels, as fixed effects would.
_EXTREME_RESPONSE = 1e3  # In median absolute deviations.
_WITHIN_LEVEL_ROUNDS = 3
# In robust standard deviations of a column's effects. The last includes every level.
_EFFECT_CUTOFFS = 15.0, 300.0, np.inf
_MIN_OUTLYING_EFFECT = 4.0
_MAX_SPREAD_POINTS = 6


def iter_within_level_points(target: GroupTarget) -> Iterator[GroupPoint]:
    """Yield a fit within levels, with each plausible standard deviation of its effects.

    An outlying level gives two modes: its effect is large, or all of its rows are outliers.
    """
    layout = target.layout
    vector, values = _fit_within_levels(target)
    candidates = {
        term.factor_start + a * (term.column_count + 1): _list_spreads(effects, vector[LOG_RHO])
        for term in layout.terms
        for a, effects in enumerate(vector[term.effects].reshape(term.column_count, -1))
    }
    smallest, largest = ({k: spreads[i] for k, spreads in candidates.items()} for i in (0, -1))
    choices = [smallest]
    if target.spec.family.has_heavy_tails:
        singles = [smallest | {k: x} for k, spreads in candidates.items() for x in spreads]
        for choice in (largest, *singles):
            if choice not in choices:
                choices.append(choice)
    for choice in choices[:_MAX_SPREAD_POINTS]:
        values = values.copy()
        for index, spread in choice.items():
            values[layout.hyperparameter_indices == index] = spread
        yield _build_point(target, values, vector)


def convert_dense_maximum(maximum: Mode, reference: GroupPoint, has_effects: bool) -> GroupPoint:
    """Return the point at a maximum of the model without group terms.

    If `has_effects`, that model had the effects of `reference` as an offset.
    """
    dense, layout = maximum.target, reference.target.layout
    observations, parameters = (
        layout.spec.observations,
        dense.map_to_all_parameters(maximum.position),
    )
    # Whitening by the inliers keeps them well conditioned beside an extreme value in X.
    latent_weights = dense.compute_latent_weights(maximum.position, dense.whiten_rows(slice(None)))
    R = compute_r_factor(observations.X, observations.sqrt_weights * np.sqrt(latent_weights))
    target = GroupTarget(layout, parameters["beta"], invert_upper(R))

    nu, vector = parameters["nu"], np.zeros(layout.dimension)
    log_sigma, *slopes = np.linalg.solve(target.scale_basis.coefficients.T, parameters["log_sigma"])
    vector[LOG_RHO] = log_sigma + np.log1p(1 / nu)
    vector[NU_EXCESS] = np.log(max(nu - layout.nu_offset, nu / 10))
    vector[SKEW] = np.arctanh(parameters["skew"].clip(-0.99, 0.99))
    vector[layout.scale_slopes] = slopes
    values = vector[layout.hyperparameter_indices]
    if has_effects:
        is_factor = layout.hyperparameter_indices >= layout.scale_slopes.stop
        values[is_factor] = reference.values[is_factor]
        values[layout.constraints == DIAGONAL] += reference.vector[LOG_RHO] - vector[LOG_RHO]
        for term in layout.terms:
            vector[term.effects] = reference.vector[term.effects]
    else:  # The effects start as large as the errors.
        row_counts = [
            observations.n / t.level_count for t in layout.terms for _ in range(t.column_count)
        ]
        values[layout.constraints == DIAGONAL] = np.log(row_counts) / 2
    return _build_point(target, values, vector)


def _build_point(target: GroupTarget, values: FloatArray, vector: FloatArray) -> GroupPoint:
    """Return the point with the hyperparameters `values`, and the rest of `vector`."""
    result, start = target.layout.constrain_hyperparameters(values), target.layout.separate.start
    result[start:] = vector[start:]
    return GroupPoint(target, result, values)


def _fit_within_levels(target: GroupTarget) -> tuple[FloatArray, FloatArray]:
    """Return a vector and its hyperparameters. A σ from the total spread fails when τ ≫ σ."""
    layout, y = target.layout, target.response
    values = np.where(layout.constraints == DIAGONAL, _WIDE_LOG_FACTOR, 0.0)
    values[layout.hyperparameter_indices == NU_EXCESS] = np.log(_INITIAL_NU)
    deviations = y - np.median(y)
    scale = _estimate_scale(deviations)
    w = _compute_cauchy_weights(deviations, _EXTREME_RESPONSE * scale)
    values[LOG_RHO] = np.log(scale)
    vector = layout.constrain_hyperparameters(values)
    for _ in range(_WITHIN_LEVEL_ROUNDS if target.spec.family.has_heavy_tails else 1):
        transport = build_transport_map(target, RowApproximation(w, w * y), vector)
        vector = compute_mean_vector(target, transport, values)
        sizes = np.abs(y - target.design @ vector)
        # Levels with few rows are fitted exactly, and say nothing of the scale.
        scale = _estimate_scale(sizes[sizes > 1e-6 * np.average(sizes, weights=w)])
        w = _compute_cauchy_weights(sizes, np.sqrt(_INITIAL_NU) * scale)
    if (resolution := target.observations.resolution) is not None:
        scale = np.hypot(scale, np.median(resolution * target.observations.sqrt_weights) / 4)
    values[LOG_RHO] = vector[LOG_RHO] = np.log(scale * 1.3)
    return vector, values


def _list_spreads(effects: FloatArray, log_rho: float) -> list[float]:
    """Return log(sd/ρ) of `effects` without their outliers, then with more and more of those."""
    sizes, rho = np.abs(effects - np.median(effects)), np.exp(log_rho)
    robust_sd = max(_estimate_scale(sizes), rho)
    spreads, previous_cutoff = [robust_sd], _MIN_OUTLYING_EFFECT
    for cutoff in _EFFECT_CUTOFFS:
        included = sizes[sizes <= cutoff * robust_sd]
        if included.max(initial=0) > previous_cutoff * robust_sd:
            spreads.append(np.sqrt(np.square(included).mean()))
        previous_cutoff = cutoff
    return np.log(np.maximum(spreads, robust_sd) / rho).tolist()


def _compute_cauchy_weights(residuals: FloatArray, scale: float) -> FloatArray:
    return 1 / (1 + np.square(np.minimum(np.abs(residuals) / scale, 1e100)))


def _estimate_scale(residuals: FloatArray) -> float:
    """Return a robust standard deviation that ties at zero do not make zero."""
    sizes = np.abs(residuals[residuals != 0])
    return float(1.48 * np.median(sizes)) if len(sizes) else 1.0
