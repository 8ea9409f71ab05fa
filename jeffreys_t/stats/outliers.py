"""Outlier and influence diagnostics for each observation."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.numerics.row_statistics import compute_row_medians
from jeffreys_t.observations import Observations
from jeffreys_t.posterior_distribution.chunks import map_row_chunks
from jeffreys_t.posterior_distribution.leave_one_out import compute_hat_values
from jeffreys_t.posterior_distribution.location_scale import LocationScale
from jeffreys_t.posterior_distribution.pointwise import StandardizedResiduals, map_residuals
from jeffreys_t.posterior_distribution.psis import (
    choose_tail_length,
    compute_smoothed_loo,
    estimate_psis_loo,
)
from jeffreys_t.stats.high_breakdown import NORMAL_MAD, compute_outlier_tail, detect_outliers
from jeffreys_t.utils.typing import FloatArray

# The latent weight of a rounded or censored row is expensive, and with many such rows it varies
# little between draws. So above this count, the draws are thinned.
_MAX_UNTHINNED_INTERVAL_COUNT, _THINNED_DRAW_COUNT = 500, 500


def tabulate_outliers(fit: FittedModel) -> pd.DataFrame:
    """Implement `Fit.outliers`."""
    model = fit.distribution.location_scale
    if _needs_thinning(fit.observations):
        table, pareto_k = tabulate_influence(fit), estimate_psis_loo(model)[2]
    else:
        tail_length = choose_tail_length(fit.draws)

        def summarize_chunk(residuals: StandardizedResiduals) -> FloatArray:
            k = compute_smoothed_loo(residuals.compute_log_likelihood(), tail_length)[2]
            return np.vstack([_summarize_residuals(residuals), k])

        summaries = map_residuals(summarize_chunk, model, "Residuals")
        table, pareto_k = _build_table(fit, model, summaries[:-1]), summaries[-1]
    table.insert(3, "pareto_k", pareto_k)
    return table


def tabulate_influence(fit: FittedModel) -> pd.DataFrame:
    """Return the table of `Fit.outliers` without its expensive column, `pareto_k`."""
    model = fit.distribution.location_scale
    if _needs_thinning(fit.observations):
        step = max(1, fit.draws.size // _THINNED_DRAW_COUNT)
        model = LocationScale(fit.spec, fit.draws.select_draws(slice(None, None, step)))
    return _build_table(fit, model, map_residuals(_summarize_residuals, model, "Residuals"))


def _needs_thinning(observations: Observations) -> bool:
    return bool((~observations.is_point).sum() > _MAX_UNTHINNED_INTERVAL_COUNT)


def _build_table(fit: FittedModel, model: LocationScale, summaries: FloatArray) -> pd.DataFrame:
    """Return `tabulate_influence` from the `summaries` that `_summarize_residuals` computes."""
    observations, (residual, weight, shortest) = fit.observations, summaries
    # Each side of a skewed error's mode is judged on its own scale.
    skew, mode = (float(np.median(model.shape.get(name, 0.0))) for name in ("skew", "mode"))
    size, shortest_size = (
        np.abs(z) / (1 + np.sign(z) * skew) for z in (residual - mode, shortest - mode)
    )
    # One extreme outlier makes ν tiny, and then σ is far below the spread of the inliers.
    robust_scale = max(1.0, np.median(size) / NORMAL_MAD)
    residual_df, tail = observations.n - observations.p, compute_outlier_tail(observations.n)
    cutoff = -special.stdtrit(residual_df, tail) * robust_scale
    conditional = condition_on_scales_and_effects(model)
    # The residuals of small levels are shrunk towards 0, and would give too small a scale.
    min_scale = float(np.median(model.sigma)) if observations.groups else 0.0
    is_outlier, is_bad_leverage = detect_outliers(conditional, skew, min_scale)
    columns = {
        "residual": residual,
        "weight": weight,
        "leverage": compute_hat_values(conditional.X, conditional.sqrt_weights),
        "outlier": is_outlier | (shortest_size > cutoff),
        "bad_leverage": is_bad_leverage,
    }
    return pd.DataFrame(columns, index=observations.index.copy())


def condition_on_scales_and_effects(model: LocationScale) -> Observations:
    """Move the estimated scale model into the weights, and the group effects into the offset."""
    observations = model.spec.observations
    weights, offset = observations.weights, observations.offset
    if (W := observations.scale_design) is not None:
        log_ratio = (W - W.mean(axis=0)) @ model.draws.pooled["log_sigma"].mean(axis=0)
        weights = np.square(observations.sqrt_weights * np.exp(-log_ratio))
    if observations.groups:
        rows = replace(observations, X=np.broadcast_to(0.0, observations.X.shape))
        effects = map_row_chunks(
            lambda chunk: compute_row_medians(model.compute_location(rows, chunk)),
            observations.n,
            model.draws.size,
            "Group effects",
        )
        offset = effects if offset is None else offset + effects
    return replace(observations, weights=weights, offset=offset, scale_design=None, groups=())


def _summarize_residuals(residuals: StandardizedResiduals) -> FloatArray:
    """Return each row's median residual, mean latent weight and median shortest residual.

    This reorders each row of `residuals.z`.
    """
    observations, weight = residuals.observations, residuals.compute_latent_weights().mean(axis=1)
    if observations.is_point.all():
        median = shortest = compute_row_medians(residuals.z)
    else:
        shortest = compute_row_medians(residuals.compute_shortest_residuals())
        median = compute_row_medians(residuals.z)
    if observations.censored is not None:
        median = np.where(observations.censored, shortest, median)
    return np.array([median, weight, shortest])
