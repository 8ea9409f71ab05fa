"""A plot of the data and the linear predictor, with credible and prediction intervals."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.plots import utils
from jeffreys_t.plots.curves import Curves
from jeffreys_t.plots.predictor_axis import build_bars, check_predictor
from jeffreys_t.plots.utils import DATA_COLOR, LITERAL_TEXT, MODEL_COLOR
from jeffreys_t.stats.grid_columns import GridColumns
from jeffreys_t.stats.outliers import tabulate_influence
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray, IndexArray
from jeffreys_t.utils.validation import get_interval_probabilities

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LINEAR_IQRS = 50
_BAR_HALF_WIDTH, _DODGE_WIDTH = 0.3, 0.8  # The unit is the spacing of levels.
# The palette is Okabe-Ito less the colour of outliers. With more curves, no intervals are drawn.
_CURVE_COLORS = (MODEL_COLOR, "#009E73", "#CC79A7", "#E69F00", DATA_COLOR, "#56B4E9")
_CHARACTERS_PER_EM = 1.7
_MAX_SEARCHED_BARS = 100  # With more, the search for the best position of the legend takes seconds.


def plot_regression(
    fit: FittedModel,
    x: str | None = None,
    ax: Axes | None = None,
    *,
    by: Any = None,
    at: Any = None,
    ci_prob: float = 0.95,
) -> Axes:
    """Implement `Fit.plot`."""
    get_interval_probabilities(ci_prob)
    columns = GridColumns(fit.regression.design, with_groups=True)
    curves = Curves.from_arguments(fit, columns, _select_predictor(columns, x, by, at), by, at)
    credible, curve_count = curves.compute_credible_quantiles(ci_prob), len(curves.labels)
    has_intervals = curve_count <= len(_CURVE_COLORS)
    prediction = curves.compute_prediction_quantiles(ci_prob) if has_intervals else credible[:1]
    y = curves.compute_partial_residuals(credible[0])
    if not (is_shown := np.isfinite(y)).any():
        raise ValueError(f"No observations have the levels in at={at!r}. Choose other levels.")

    ax = utils.ensure_axes(ax)
    colors = np.resize(_CURVE_COLORS, curve_count)
    width = _DODGE_WIDTH / curve_count if curve_count > 1 else 1.0
    shifts = width * (np.arange(curve_count) - (curve_count - 1) / 2)
    shifts *= curves.axis.levels is not None
    grid_x, points = _build_curve_vertices(curves, width)
    for index, (color, shift) in enumerate(zip(colors, shifts, strict=True)):
        label = _label_curve(curves, index) if has_intervals else None
        ax.plot(grid_x + shift, credible[0, index, points], color=color, label=label, zorder=4)
        if has_intervals:
            bands = credible[1:, index, points], prediction[1:, index, points]
            _draw_intervals(ax, grid_x + shift, *bands, color, _has_filled_bands(curves))
    if has_intervals:
        _label_intervals(ax, curves, ci_prob)
    observed_x = (
        curves.axis.observed + shifts[curves.curve_indices] + width * curves.axis.draw_jitter()
    )
    influence = tabulate_influence(fit)
    point_colors = colors[curves.curve_indices] if curve_count > 1 else None
    utils.draw_observations(ax, fit, observed_x, y, influence, point_colors)

    # Under a small ν the prediction interval is far wider than the data, so the axis clips it.
    shown = y[is_shown]
    margin, band = np.ptp(shown) / 2, prediction[np.isfinite(prediction)]
    visible = np.append(shown, band.clip(shown.min() - margin, shown.max() + margin))
    y_label = utils.format_label(fit.regression.design.response)
    y_label += " minus offset" * (fit.observations.offset is not None)
    y_label += ", adjusted" * curves.is_adjusted
    y_label += utils.set_axis_scale(ax, "y", shown, visible, _MAX_LINEAR_IQRS)
    ax.set_ylabel(y_label, **LITERAL_TEXT)
    curves.axis.format_axis(ax)
    line_width = max(20, round(_CHARACTERS_PER_EM * utils.measure_axes(ax)[0]))
    note = textwrap.wrap(_describe_reference(curves, has_intervals), line_width)
    ax.set_xlabel("\n".join([ax.get_xlabel(), *note]), **LITERAL_TEXT)
    has_many_bars = curves.axis.levels is not None and len(curves.axis.levels) > _MAX_SEARCHED_BARS
    utils.add_legend(ax, "upper left" if has_many_bars else "best")
    utils.label_outliers(ax, observed_x, y, influence)
    return ax


def _select_predictor(columns: GridColumns, x: Any, by: Any, at: Any) -> str | None:
    """Validate `x`. By default it is the first free predictor, numeric if possible, or None."""
    names = list(dict.fromkeys(name for p in columns.predictors for name in p.data))
    if x is not None:
        check_predictor("x", x, names)
        return x
    used = [*(by if isinstance(by, list | tuple) else [by]), *(at if isinstance(at, dict) else ())]
    free_names = [name for name in names if name not in used]
    location_names = [name for name in free_names if name in columns.design.predictors]
    return min(location_names or free_names, key=columns.factors.__contains__, default=None)


def _build_curve_vertices(curves: Curves, width: float) -> tuple[FloatArray, IndexArray]:
    """Return the x coordinates of a curve's vertices, and the index of the point at each."""
    coordinates = curves.coordinates
    if curves.x is None:
        return np.array([-0.5, curves.fit.observations.n - 0.5]), np.zeros(2, dtype=int)
    if curves.axis.levels is None:
        return coordinates, np.arange(len(coordinates))
    return build_bars(coordinates, min(_BAR_HALF_WIDTH, 0.45 * width))


def _has_filled_bands(curves: Curves) -> bool:
    """Return whether prediction intervals are bands, which are illegible where they overlap."""
    return len(curves.labels) == 1 or curves.axis.levels is not None


def _draw_intervals(
    ax: Axes,
    x: FloatArray,
    credible: FloatArray,
    prediction: FloatArray,
    color: str,
    is_filled: bool,
) -> None:
    ax.fill_between(x, *credible, color=color, alpha=0.3, lw=0)
    if is_filled:
        ax.fill_between(x, *prediction, color=color, alpha=0.12, lw=0)
    else:
        ax.plot(x, prediction.T, color=color, linestyle=":", linewidth=1)


def _label_intervals(ax: Axes, curves: Curves, ci_prob: float) -> None:
    """Label the two intervals of the last curve, so that the legend explains them once."""
    qualifiers = [""]
    if curves.rows.weights is not None:
        qualifiers.append("median weight")
    if curves.population_factors:
        qualifiers.append("new level")
    is_filled = _has_filled_bands(curves)
    credible, prediction = ax.collections[-2:] if is_filled else (ax.collections[-1], ax.lines[-1])
    credible.set_label(f"{100 * ci_prob:g}% credible interval")
    prediction.set_label(f"{100 * ci_prob:g}% prediction interval{', '.join(qualifiers)}")


def _label_curve(curves: Curves, index: int) -> str:
    if curves.labels.names == [None]:
        is_mode = curves.fit.spec.family.has_mode_coefficients
        return "median response" if is_mode else "linear predictor"
    values = curves.labels.to_frame(index=False).astype(object).iloc[index]
    # `legend` omits a label that starts with "_", unless a zero-width space comes first.
    text = ", ".join(_format_setting(name, value) for name, value in values.items())
    return "\u200b" * text.startswith("_") + text


def _describe_reference(curves: Curves, has_legend: bool) -> str:
    """Return the values that the other predictors and the group effects take."""
    parts = []
    if not has_legend:
        parts.append(f"a curve for each {format_list(curves.labels.names)}")
    if curves.held_values:
        parts.append(f"at {format_list(_format_setting(*x) for x in curves.held_values.items())}")
    if names := curves.grid.averaged_names:
        parts.append(f"averaged over {format_list(map(utils.format_label, names))}")
    if curves.population_factors:
        parts.append(f"effects of {format_list(curves.population_factors)} at 0")
    return f"({'; '.join(parts)})" if parts else ""


def _format_setting(name: Any, value: Any) -> str:
    if isinstance(value, float):  # Four significant digits, and two decimals of a year.
        value = round(value, 2) if abs(value) >= 10 else float(f"{value:.4g}")
    return f"{utils.format_label(name)} = {utils.format_label(value)}"
