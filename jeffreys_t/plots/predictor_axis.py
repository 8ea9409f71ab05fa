"""The x axis of a plot against one data column: numbers, dates or the levels of a factor."""

import math
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from jeffreys_t.design import Design
from jeffreys_t.plots import utils
from jeffreys_t.plots.utils import LITERAL_TEXT
from jeffreys_t.stats.grid_columns import GridColumns
from jeffreys_t.utils.messages import format_list, suggest_name
from jeffreys_t.utils.typing import FloatArray, IndexArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_NUMERIC_LEVELS = 20  # A numeric or date factor with more levels gets a continuous axis.
_CHARACTER_WIDTH, _ROTATED_LABEL_WIDTH = 0.7, 1.8  # The unit is the font size.
_MAX_JITTER = 0.2  # The unit is the spacing of levels.


@dataclass(frozen=True, eq=False)
class PredictorAxis:
    """The coordinate of each observation. A factor's levels are at 0, 1, 2 and so on."""

    label: str
    observed: FloatArray
    levels: pd.Index | None = None
    is_date: bool = False
    is_log: bool = False

    @classmethod
    def from_values(cls, label: str, values: pd.Series, is_log: bool = False) -> Self:
        return cls(label, convert_coordinates(values), None, values.dtype.kind == "M", is_log)

    @classmethod
    def from_column(cls, columns: GridColumns, name: str) -> Self:
        column, factor = columns.data[name], columns.factors.get(name)
        if factor is None or (
            column.dtype.kind in "iufmM" and len(factor.labels) > _MAX_NUMERIC_LEVELS
        ):
            return cls.from_values(name, column, _is_log_transformed(columns.design, name))
        return cls(name, columns.encode_values(name).astype(float), factor.labels)

    def select_levels(self, codes: IndexArray) -> Self:
        """Return the axis of the levels `codes`, in order. Observations of the others are NaN."""
        assert self.levels is not None
        positions = np.full(len(self.levels), np.nan)
        positions[codes] = range(len(codes))
        observed = positions[self.observed.astype(np.intp)]
        return replace(self, observed=observed, levels=self.levels[codes])

    def draw_jitter(self) -> FloatArray:
        """Return an offset for each observation, which separates those of one level."""
        limit = 0.0 if self.levels is None else _MAX_JITTER
        return np.random.default_rng(0).uniform(-limit, limit, len(self.observed))

    def format_axis(self, ax: Axes) -> None:
        """Set the scale, the ticks and the label of the x axis of `ax`."""
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        ax.set_xlabel(utils.format_label(self.label), **LITERAL_TEXT)
        if self.levels is not None:
            _label_levels(ax, self.levels)
        elif self.is_date:
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        elif self.is_log:
            ax.set_xscale("log")
            ax.autoscale_view()
            utils.set_log_x_axis(ax, 7)


def convert_coordinates(values: pd.Series) -> FloatArray:
    """Return `values` as floats: matplotlib's numbers for dates, and days for durations."""
    if values.dtype.kind == "M":
        from matplotlib.dates import date2num

        return date2num(values.dt.tz_localize(None).to_numpy())
    return (values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values).to_numpy(float)


def build_bars(centers: FloatArray, half_width: float) -> tuple[FloatArray, IndexArray]:
    """Return the x coordinates of horizontal bars separated by NaN, and the bar of each."""
    vertices = (centers[:, None] + [-half_width, half_width, np.nan]).ravel()
    return vertices, np.arange(len(vertices)) // 3


def check_predictor(option: str, name: Any, names: list[str]) -> None:
    """Raise unless `name`, the value of `option`, is one of the predictors `names`."""
    if not isinstance(name, str):
        raise TypeError(
            f"{option}= must be a column name, not {type(name).__name__}. Pass axes as ax=."
        )
    if name not in names:
        raise ValueError(
            f"{option}= cannot be {name!r}.{suggest_name(name, names)} "
            f"This fit offers: {format_list(map(repr, names), max_count=20) or 'no predictors'}."
        )


def _is_log_transformed(design: Design, name: str) -> bool:
    pattern = rf"(np\.)?log(2|10)?\(`?{re.escape(name)}`?\)"
    return any(re.fullmatch(pattern, atom.label) for atom in design.encoding.variables)


def _label_levels(ax: Axes, levels: pd.Index) -> None:
    """Label `levels` horizontally if they fit in the axis, and otherwise as many as fit rotated."""
    width = utils.measure_axes(ax)[0]
    labels = [utils.format_label(level) for level in levels]
    needs_rotation = len(labels) * (max(map(len, labels)) + 1) * _CHARACTER_WIDTH > width
    step = math.ceil(len(labels) * _ROTATED_LABEL_WIDTH / width) if needs_rotation else 1
    style: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ticks = range(0, len(labels), step)
    ax.set_xticks(ticks, labels[::step], **(style if needs_rotation else {}), **LITERAL_TEXT)
    ax.set_xlim(-0.5, len(labels) - 0.5)
