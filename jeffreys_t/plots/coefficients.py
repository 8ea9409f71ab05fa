"""A forest plot of the coefficients of several fits."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.plots import utils
from jeffreys_t.plots.utils import DATA_COLOR, HIGHLIGHT_COLOR, LITERAL_TEXT, MODEL_COLOR
from jeffreys_t.stats.expressions import describe_missing_term
from jeffreys_t.stats.summary import summarize_posterior
from jeffreys_t.utils.progress import track_progress
from jeffreys_t.utils.typing import FloatArray, IndexArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Bbox

_COLORS = (MODEL_COLOR, HIGHLIGHT_COLOR, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", DATA_COLOR)
_MARKERS = "osD^v"
_MAX_MAGNITUDE_RATIO = 10  # Within a panel.
_PANEL_GAP = 2.4  # In units of the font size.
_MAX_LABEL_COUNT = 200  # More would overlap in the tallest figure.
_GROUP_HEIGHT = 0.7  # Of the intervals of one term, as a fraction of the spacing of terms.


@track_progress("Plotting")
def plot_coefficients(
    fits: Mapping[Any, FittedModel],
    ax: "Axes | None" = None,
    *,
    terms: Sequence[str] | None = None,
    ci_prob: float = 0.95,
) -> "Axes":
    """Plot the posterior median and credible interval of each coefficient under each fit.

    Each coefficient is in its own units. Those that differ over tenfold in magnitude go in separate
    panels, which fill the returned axes and are its `child_axes`.

    Parameters
    ----------
    fits
        A mapping from a name to a fit. The fits may have different terms.
    ax
        The axes to draw on. By default, those of a new figure.
    terms
        The terms to show, from the top of each panel. By default, all. Of more than 200, only
        some are labelled.
    ci_prob
        The probability of each equal-tailed credible interval.
    """
    if not (
        isinstance(fits, Mapping)
        and fits
        and all(isinstance(fit, FittedModel) for fit in fits.values())
    ):
        raise TypeError('Pass fits by name, as in plot_coefficients({"t": fit, "normal": other}).')
    tables = [_summarize_coefficients(fit, ci_prob) for fit in fits.values()]
    terms = _select_terms(tables, terms)
    quantiles = np.array([table.reindex(terms) for table in tables])  # (fit, term, quantile)
    panels = _group_by_magnitude(np.nanmax(np.abs(quantiles), axis=(0, 2)))

    height = 1 + 0.35 * len(panels) + len(terms) * (0.25 + 0.1 * len(fits))
    ax = utils.ensure_axes(ax, float(np.clip(height, 3, 40)))
    axes = [ax] if len(panels) == 1 else _split_axes(ax, [len(indices) for indices in panels])
    step = math.ceil(len(terms) / _MAX_LABEL_COUNT)
    for panel_ax, indices in zip(axes, panels, strict=True):
        handles = _draw_panel(panel_ax, quantiles[:, indices], [terms[k] for k in indices], step)
    ax.set_xlabel(f"posterior median and {100 * ci_prob:g}% credible interval", **LITERAL_TEXT)
    # The names are set afterwards, because `legend` omits a label that starts with "_".
    location: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    legend = ax.legend(handles, ["fit"] * len(fits), frameon=False, fontsize="small", **location)
    for text, name in zip(legend.get_texts(), fits, strict=True):
        text.set(text=utils.format_label(name), **LITERAL_TEXT)
    return ax


def _group_by_magnitude(magnitudes: FloatArray) -> list[IndexArray]:
    """Return the indices in each panel, with the panels in the order of their first terms."""
    panels, is_free = [], np.ones(len(magnitudes), dtype=bool)
    while is_free.any():
        mask = is_free & (_MAX_MAGNITUDE_RATIO * magnitudes >= magnitudes[is_free].max())
        panels.append(np.flatnonzero(mask))
        is_free &= ~mask
    return sorted(panels, key=min)


def _split_axes(ax: Axes, term_counts: list[int]) -> list[Axes]:
    """Fill `ax` with stacked child axes, whose heights are proportional to `term_counts`."""
    ax.set(xticks=[], yticks=[], frame_on=False)
    children = [ax.inset_axes((0, 0, 1, 1)) for _ in term_counts]
    for index, child in enumerate(children):
        child.set_axes_locator(partial(_locate_panel, ax, term_counts, index))
        child.spines[["top", "right"]].set_visible(False)
    return children


def _locate_panel(parent: Axes, term_counts: list[int], index: int, *_: Any) -> Bbox:
    """Return the position of a panel, with a gap for tick labels at any size of `parent`."""
    from matplotlib.transforms import Bbox

    gap = min(_PANEL_GAP / utils.measure_axes(parent)[1], 0.8 / len(term_counts))
    term_height = (1 - gap * len(term_counts)) / sum(term_counts)
    bottom = 1 - gap * index - term_height * sum(term_counts[: index + 1])
    box = Bbox.from_bounds(0, bottom, 1, term_height * term_counts[index])
    return box.transformed(parent.transAxes - parent.figure.transSubfigure)


def _draw_panel(ax: Axes, quantiles: FloatArray, terms: list[str], step: int) -> list[Any]:
    """Draw `quantiles`, of shape (fit, term, quantile), and label every `step`th term.

    Return a legend handle for each fit.
    """
    positions, handles = np.arange(len(terms)), []
    ax.axvline(0, color="0.6", linewidth=0.8)
    for position in positions[:: max(2, step)]:
        ax.axhspan(position - 0.5, position + 0.5, color="0.95", linewidth=0, zorder=0)
    for index, (median, lower, upper) in enumerate(quantiles.transpose(0, 2, 1)):
        y = positions + _GROUP_HEIGHT * ((index + 0.5) / len(quantiles) - 0.5)
        color, marker = _COLORS[index % len(_COLORS)], _MARKERS[index % len(_MARKERS)]
        ax.hlines(y, lower, upper, color, linewidth=1.8)
        handles += ax.plot(median, y, marker, color=color, markersize=5)
    ax.set_yticks(positions[::step], map(utils.format_label, terms[::step]), **LITERAL_TEXT)
    ax.set_ylim(len(terms) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=7)
    # Plain ticks, because a shared power of ten would be written over the next panel.
    ax.xaxis.set_major_formatter("{x:g}")
    return handles


def _summarize_coefficients(fit: FittedModel, ci_prob: float) -> pd.DataFrame:
    """Return the median and the credible interval of each coefficient, indexed by its term."""
    terms = list(fit.observations.terms)
    summary = summarize_posterior(fit, ci_prob)
    return summary.iloc[: len(terms)][["median", "lower", "upper"]].set_axis(terms)


def _select_terms(tables: list[pd.DataFrame], requested: Sequence[str] | None) -> list[str]:
    """Validate `requested` against the terms in `tables`, which are the default."""
    available = list(dict.fromkeys(term for table in tables for term in table.index))
    if requested is None:
        return available
    terms = [requested] if isinstance(requested, str) else list(requested)
    for term in terms or [""]:
        if term not in available:
            raise ValueError(describe_missing_term(term, available))
    return terms
