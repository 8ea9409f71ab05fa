"""Diagnostic plots: latent weights, and a posterior predictive check."""

from typing import TYPE_CHECKING

import numpy as np

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.plots import utils
from jeffreys_t.plots.residuals import estimate_residuals, select_draws
from jeffreys_t.plots.utils import (
    BAND_PROBABILITIES,
    DATA_COLOR,
    LITERAL_TEXT,
    MAX_LINEAR_IQRS,
    MODEL_COLOR,
)
from jeffreys_t.stats.outliers import tabulate_influence
from jeffreys_t.utils.typing import FloatArray, IndexArray, Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REPLICATE_COUNT = 400
_BATCH_SIZE = 2**19  # Replicates × rows.
_MAX_SIMULATED_ERROR = 1e200  # Outside any axis limits, and small enough not to overflow.


def plot_weights(fit: FittedModel, ax: Axes | None = None) -> Axes:
    """Implement `Fit.plot_weights`."""
    ax = utils.ensure_axes(ax)
    influence = tabulate_influence(fit)
    leverage, weight = influence["leverage"].to_numpy(), influence["weight"].to_numpy()
    mean_leverage = fit.observations.p / fit.observations.n
    ax.axhline(1, color="0.7", linewidth=0.8)
    ax.axvline(2 * mean_leverage, color=MODEL_COLOR, linestyle=":", label="twice the mean leverage")
    utils.draw_observations(ax, fit, leverage, weight, influence)
    max_weight = max(weight.max(), 1)
    ax.set(xlim=(0, None), ylim=(-0.08 * max_weight, 1.1 * max_weight))
    ax.set(xlabel="leverage", ylabel="latent weight")
    utils.add_legend(ax)
    utils.label_outliers(ax, leverage, weight, influence)
    return ax


def plot_predictive(fit: FittedModel, ax: Axes | None = None, *, random_seed: Seed = 0) -> Axes:
    """Implement `Fit.plot_predictive`."""
    ax = utils.ensure_axes(ax)
    observations, rng = fit.observations, np.random.default_rng(random_seed)
    y, label = observations.y, "observed"
    if not observations.is_point.all():
        y, label = estimate_residuals(fit, rng).y, "observed, with intervals imputed"
    ranks = utils.select_ranks(observations.n)
    probabilities = (ranks + 0.5) / observations.n
    draw_indices = rng.integers(fit.draws.size, size=_REPLICATE_COUNT)
    replicates = np.vstack(
        [
            np.sort(_simulate_responses(fit, draw_indices[batch], rng))[:, ranks]
            for batch in iter_row_slices(_REPLICATE_COUNT, observations.n, _BATCH_SIZE)
        ]
    )
    median, *band = np.quantile(replicates, [0.5, *BAND_PROBABILITIES], axis=0, method="nearest")
    ax.set_yscale("logit")
    ax.plot(median, probabilities, color=MODEL_COLOR, label="posterior predictive median")
    ax.fill_betweenx(
        probabilities, *band, color=MODEL_COLOR, alpha=0.2, lw=0, label="95% pointwise band"
    )
    ax.plot(np.sort(y)[ranks], probabilities, ".", color=DATA_COLOR, markersize=5, label=label)

    suffix = utils.set_axis_scale(ax, "x", y, np.append(y, median), MAX_LINEAR_IQRS)
    tail_ticks = np.array([0.25, *10.0 ** -np.arange(1, np.log10(2 * observations.n))])
    ticks = [0.5, *tail_ticks, *(1 - tail_ticks)]
    ax.set_yticks(ticks, [f"{100 * tick:.10g}%" for tick in ticks], **LITERAL_TEXT)
    ax.set_yticks([], minor=True)
    ax.set_xlabel(utils.format_label(fit.regression.design.response) + suffix, **LITERAL_TEXT)
    ax.set_ylabel("empirical CDF (logit scale)")
    utils.add_legend(ax, "upper left")
    return ax


def _simulate_responses(
    fit: FittedModel, draw_indices: IndexArray, rng: np.random.Generator
) -> FloatArray:
    """Simulate every observation in its fitted levels, with a row for each of `draw_indices`."""
    observations, model = fit.observations, select_draws(fit, draw_indices)
    errors = fit.spec.family.draw_errors(model.sigma, model.draws.pooled, observations.n, rng)
    errors = errors.clip(-_MAX_SIMULATED_ERROR, _MAX_SIMULATED_ERROR)
    errors *= np.exp(model.compute_log_scale_ratio(observations).T) / observations.sqrt_weights
    errors += model.compute_location(observations).T
    return errors + (observations.y - observations.adjusted_response)
