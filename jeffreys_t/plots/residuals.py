"""Point estimates of the standardized residuals, and their plots."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jeffreys_t.draws import Draws
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.plots import utils
from jeffreys_t.plots.predictor_axis import PredictorAxis, build_bars, check_predictor
from jeffreys_t.plots.utils import BAND_PROBABILITIES, MAX_LINEAR_IQRS, MODEL_COLOR
from jeffreys_t.posterior_distribution.location_scale import LocationScale, Rows
from jeffreys_t.posterior_distribution.pointwise import StandardizedResiduals
from jeffreys_t.stats.grid_columns import GridColumns
from jeffreys_t.stats.imputation import impute_residuals
from jeffreys_t.stats.outliers import tabulate_influence
from jeffreys_t.utils.typing import FloatArray, IndexArray, Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_QUANTILE_PROBABILITIES = np.array([0.1, 0.5, 0.9])
_MIN_BIN_SIZE, _MAX_BIN_COUNT, _MIN_LEVEL_SIZE = 30, 15, 5
_BIN_COLOR, _BAR_HALF_WIDTH = "#009E73", 0.35


class PointResiduals(NamedTuple):
    """The observations under one value of the parameters, imputed where rounded or censored."""

    z: FloatArray
    y: FloatArray
    fitted: FloatArray
    shape: dict[str, float]


def estimate_residuals(fit: FittedModel, rng: np.random.Generator) -> PointResiduals:
    """Standardize the residuals at the posterior medians.

    The medians of group effects are shrunk, which shrinks the residuals and correlates them with
    the fitted values. So a fit with groups uses one draw, the one with the median σ.
    """
    observations, family, model = fit.observations, fit.spec.family, fit.distribution.location_scale
    if observations.groups:
        index = int(np.argsort(model.sigma)[fit.draws.size // 2])
        model = select_draws(fit, np.array([index]))
        location = model.compute_location(observations)[:, 0]
        scale = np.exp(model.compute_log_scale(observations)[:, 0])
    else:
        location = fit.median_location
        scale = np.median(model.sigma) * np.exp(estimate_log_scale_ratios(fit, observations))
        scale /= observations.sqrt_weights
    shape = {name: float(np.median(model.draws[name])) for name in family.shape_names}
    residuals = observations.adjusted_response - location
    recorded = (residuals / scale)[:, None]
    scales = np.broadcast_to(scale[:, None], recorded.shape)
    z = impute_residuals(
        StandardizedResiduals(observations, recorded, 1 / scales, np.log(scales), family, shape),
        rng,
    )
    y = observations.y + ((z - recorded) * scales)[:, 0]
    offset = 0.0 if observations.offset is None else observations.offset
    return PointResiduals(z[:, 0], y, location + offset, shape)


def select_draws(fit: FittedModel, indices: IndexArray) -> LocationScale:
    """Return the model under the pooled draws `indices`."""
    values = {name: draws[None, indices] for name, draws in fit.draws.pooled.items()}
    return LocationScale(fit.spec, Draws(values))


def estimate_log_scale_ratios(fit: FittedModel, rows: Rows) -> FloatArray:
    """Return the posterior mean of the log of each row's σ over the geometric mean of σ."""
    if rows.scale_design is None:
        return np.zeros(len(rows.X))
    mean_draw = Draws(
        {name: x.mean(axis=(0, 1), keepdims=True) for name, x in fit.draws.values.items()}
    )
    return LocationScale(fit.spec, mean_draw).compute_log_scale_ratio(rows)[:, 0]


def plot_residuals(
    fit: FittedModel, ax: Axes | None = None, *, against: str | None = None, random_seed: Seed = 0
) -> Axes:
    """Implement `Fit.plot_residuals`."""
    residuals = estimate_residuals(fit, np.random.default_rng(random_seed))
    axis = None if against is None else _build_axis(fit, against, residuals)
    ax, influence, z = utils.ensure_axes(ax), tabulate_influence(fit), residuals.z
    if axis is None:
        x, suffix = _draw_quantile_plot(ax, fit, residuals)
    else:
        x, suffix = (
            axis.observed + axis.draw_jitter(),
            _draw_binned_quantiles(ax, fit, residuals, axis),
        )
    utils.draw_observations(ax, fit, x, z, influence)
    if axis is not None:
        axis.format_axis(ax)
    ax.set_ylabel(f"standardized residual{suffix}")
    utils.add_legend(ax, "upper left" if axis is None else "best")
    utils.label_outliers(ax, x, z, influence)
    return ax


def _draw_quantile_plot(
    ax: Axes, fit: FittedModel, residuals: PointResiduals
) -> tuple[FloatArray, str]:
    """Draw all of a Q-Q plot but the points. Return their x, and the suffix of the y label."""
    n, family, z, shape = fit.observations.n, fit.spec.family, residuals.z, residuals.shape
    theoretical = family.compute_quantile((np.argsort(np.argsort(z)) + 0.5) / n, shape)
    ranks = utils.select_ranks(n)
    diagonal = family.compute_quantile((ranks + 0.5) / n, shape)
    # The order statistics of a uniform sample have beta distributions.
    uniform_band = special.betaincinv(ranks + 1, n - ranks, BAND_PROBABILITIES[:, None])
    band = family.compute_quantile(uniform_band, shape)
    ax.plot(diagonal, diagonal, color=MODEL_COLOR)
    ax.fill_between(
        diagonal, *band, color=MODEL_COLOR, alpha=0.15, lw=0, label="95% pointwise band"
    )
    # One scale for both axes keeps the diagonal straight.
    values = np.append(z, theoretical)
    suffix = utils.set_axis_scale(ax, "y", values, values, MAX_LINEAR_IQRS)
    utils.set_axis_scale(ax, "x", values, values if suffix else theoretical, MAX_LINEAR_IQRS)
    ax.set_xlabel(f"theoretical quantile, {family.describe_shape(shape)}{suffix}")
    return theoretical, suffix


def _build_axis(fit: FittedModel, against: str, residuals: PointResiduals) -> PredictorAxis:
    columns, index = GridColumns(fit.regression.design), fit.observations.index
    groups = {term.factor: term for term in fit.observations.groups}
    check_predictor("against", against, ["fitted", "index", *columns.data, *groups])
    if against in columns.data:
        return PredictorAxis.from_column(columns, against)
    if term := groups.get(against):
        return PredictorAxis(against, term.level_indices.astype(float), term.levels)
    if against == "fitted":
        return PredictorAxis("fitted value", residuals.fitted)
    if isinstance(index, pd.DatetimeIndex) and not index.hasnans:
        return PredictorAxis.from_values(str(index.name or "date"), index.to_series())
    return PredictorAxis("observation index", np.arange(len(index), dtype=float))


def _draw_binned_quantiles(
    ax: Axes, fit: FittedModel, residuals: PointResiduals, axis: PredictorAxis
) -> str:
    """Draw quantiles of the model and of bins along `axis`. Return the suffix of the y label."""
    z, x = residuals.z, axis.observed
    lower, median, upper = fit.spec.family.compute_quantile(
        _QUANTILE_PROBABILITIES, residuals.shape
    )
    ax.axhspan(lower, upper, color=MODEL_COLOR, alpha=0.12, lw=0, label="model: 10% to 90%")
    ax.axhline(median, color=MODEL_COLOR, linewidth=1)
    bin_count = min(_MAX_BIN_COUNT, len(z) // _MIN_BIN_SIZE)
    edges = np.quantile(x, np.linspace(0, 1, bin_count + 1)[1:-1])
    bins = pd.DataFrame({"x": x, "z": z}).groupby(
        np.searchsorted(edges, x) if axis.levels is None else x
    )
    is_large = bins.size() >= _MIN_LEVEL_SIZE
    if is_large.sum() > 1:
        quantiles = bins["z"].quantile(_QUANTILE_PROBABILITIES).unstack()[is_large].to_numpy()
        centers = bins["x"].median()[is_large].to_numpy()
        if axis.levels is not None:
            centers, indices = build_bars(centers, _BAR_HALF_WIDTH)
            quantiles = quantiles[indices]
        lines = ax.plot(centers, quantiles, color=_BIN_COLOR, zorder=4)
        lines[0].set_label("data: 10%, 50%, 90%")
    return utils.set_axis_scale(ax, "y", z, np.append(z, [lower, upper]), MAX_LINEAR_IQRS)
