"""A plot of survival curves with their credible bands."""

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jeffreys_t.design.table import is_frame, read_frame
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.plots import utils
from jeffreys_t.plots.utils import CURVE_COLORS, LITERAL_TEXT
from jeffreys_t.stats.prediction import PredictionOptions
from jeffreys_t.stats.response_transform import ResponseTransform
from jeffreys_t.stats.survival import predict_survival, resolve_survival_options
from jeffreys_t.utils.typing import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIZE = 100


def plot_survival(
    fit: FittedModel,
    new: Any,
    times: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    ci_prob: float = 0.95,
    **options: Unpack[PredictionOptions],
) -> Axes:
    """Implement `Fit.plot_survival`."""
    rows, transform = resolve_survival_options(fit, new, options)
    if len(rows.X) > len(CURVE_COLORS):
        raise ValueError(
            f"new has {len(rows.X):,} rows, but a plot has at most {len(CURVE_COLORS)} curves. "
            "Pass fewer rows, or plot the table of predict_survival."
        )
    times = _select_times(fit, transform) if times is None else np.unique(times)
    quantiles = predict_survival(fit, new, times, ci_prob, **options).to_numpy()
    curves, ax = np.split(quantiles, len(rows.X)), utils.ensure_axes(ax)
    labels = _label_rows(fit, new, rows.index)
    for curve, label, color in zip(curves, labels, CURVE_COLORS, strict=False):
        ax.plot(times, curve[:, 0], color=color, label=label)
        ax.fill_between(times, curve[:, 1], curve[:, 2], color=color, alpha=0.2, lw=0)
    ax.fill_between([], [], color="0.5", alpha=0.3, label=f"{100 * ci_prob:g}% credible interval")
    ax.set(ylim=(0, 1.02), ylabel="survival probability", xmargin=0)
    label = transform.column if fit.observations.has_bounds is None else "time"
    ax.set_xlabel(utils.format_label(label), **LITERAL_TEXT)
    utils.add_legend(ax)
    return ax


def _select_times(fit: FittedModel, transform: ResponseTransform) -> FloatArray:
    """Return times up to the largest limit, evenly spaced on both scales of `transform`."""
    limits = fit.observations.y + np.array(fit.observations.bounds)
    limits = limits[np.isfinite(limits)]
    responses = np.append(-np.inf, np.linspace(limits.min(), limits.max(), _GRID_SIZE))
    times = transform.invert_values(responses)  # A logarithm maps −∞ to a finite origin.
    times = np.maximum(times[np.isfinite(times)], min(0, times[1]))  # That of log1p is −1.
    return np.union1d(times, np.linspace(times[0], times[-1], _GRID_SIZE))


def _label_rows(fit: FittedModel, new: Any, index: pd.Index) -> list[str]:
    """Label each row by a text index, or else by the predictors in which the rows differ."""
    columns = {}
    if is_frame(new) and pd.api.types.is_integer_dtype(index):
        table, predictors = read_frame(new), fit.regression.design.list_columns()
        columns = {name: table.get_column(name) for name in table.names if name in predictors}
        columns = {name: x for name, x in columns.items() if x.nunique() > 1 or len(x) == 1}
    return [
        ", ".join(f"{name} = {utils.format_label(x.iloc[k])}" for name, x in columns.items())
        or (utils.format_label(label) if len(index) > 1 else "")
        for k, label in enumerate(index)
    ]
