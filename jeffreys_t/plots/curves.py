"""The numbers behind `Fit.plot`: curves on a reference grid, and the partial residuals."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jeffreys_t.design import NewRows
from jeffreys_t.design.table import is_scalar
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.group_terms import GroupTerm
from jeffreys_t.observations import Observations
from jeffreys_t.plots.predictor_axis import PredictorAxis, convert_coordinates
from jeffreys_t.plots.residuals import estimate_log_scale_ratios
from jeffreys_t.stats.grid_columns import GridColumns
from jeffreys_t.stats.marginal_effects import estimate_marginal_means
from jeffreys_t.stats.reference_grid import ReferenceGrid, build_product_index
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray, IndexArray
from jeffreys_t.utils.validation import get_interval_probabilities

_MAX_GRID_SIZE, _MIN_GRID_SIZE = 200, 20  # Half of the points on a curve.
_MAX_CURVE_COUNT = 200
_MAX_DISTINCT_VALUES = 5  # A numeric column in `by` with more is shown at its quartiles.


class GroupLevels(NamedTuple):
    """Some levels of a grouping factor."""

    factor: str
    levels: pd.Index


@dataclass(frozen=True, eq=False)
class Curves:
    """A curve along `x` for each combination of the other axes of `grid`, within each group level.

    Arrays of quantiles have the shape (3, curves, points), and exclude the offset.
    """

    fit: FittedModel
    grid: ReferenceGrid
    x: str | None
    axis: PredictorAxis
    group: GroupLevels | None  # Fitted levels with their own curves, unless `grid` has the factor.

    @classmethod
    def from_arguments(
        cls, fit: FittedModel, columns: GridColumns, x: str | None, by: Any, at: Any
    ) -> Self:
        by = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        group, grid_by, grid_at = _split_group_arguments(fit, columns, by, at)
        names = columns.resolve_names("by", grid_by)
        listed, fixed = columns.read_at([*names, x] if x else names, grid_at)
        if x in listed:
            raise ValueError(f"at= cannot set {x!r}, which is on the x axis.")
        values = {name: axis.values.iloc[0] for name, axis in fixed.items()}
        values |= {name: _select_curve_values(columns, name) for name in names}
        values |= {name: axis.values for name, axis in listed.items()}
        names = list(dict.fromkeys([*names, *listed]))
        curve_count = math.prod(len(values[name]) for name in names) * (
            len(group.levels) if group else 1
        )
        if curve_count > _MAX_CURVE_COUNT:
            raise ValueError(
                f"{format_list([group.factor, *names] if group else names)} would give "
                f"{curve_count:,} curves, but the limit is {_MAX_CURVE_COUNT}. Use fewer columns "
                "in by=, or choose values with at=."
            )
        if x is None:
            axis = PredictorAxis("observation index", np.arange(fit.observations.n, dtype=float))
        else:
            axis, size = PredictorAxis.from_column(columns, x), _MAX_GRID_SIZE // curve_count
            values[x] = _select_axis_values(columns, x, axis, max(size, _MIN_GRID_SIZE))
        grid = ReferenceGrid.from_names(columns, [*names, x] if x else names, values)
        curves = cls(fit, grid, x, axis, group)
        # An average over an empty cell is not estimable, so its factors get their own curves.
        if np.isnan(curves.rows.X).any() and (crossed := _list_crossed_names(fit, grid)):
            return cls.from_arguments(fit, columns, x, [*by, *crossed], at)
        return curves

    @cached_property
    def labels(self) -> pd.Index:
        """The values that identify each curve."""
        labels = {name: axis.labels for name, axis in self.grid.axes.items() if name != self.x}
        return build_product_index(
            ({self.group.factor: self.group.levels} if self.group else {}) | labels
        )

    @cached_property
    def coordinates(self) -> FloatArray:
        """The position of each point of a curve on the x axis."""
        if self.x is None:
            return np.zeros(1)
        if self.axis.levels is not None:
            return np.arange(len(self.axis.levels), dtype=float)
        return convert_coordinates(self.grid.axes[self.x].values)

    @cached_property
    def curve_indices(self) -> IndexArray:
        """The curve of each observation, by its level or its nearest value; -1 if it has none."""
        columns, indices = self.grid.columns, np.zeros(self.fit.observations.n, dtype=np.intp)
        if self.group:
            term = self._group_terms[self.group.factor]
            indices += self.group.levels.get_indexer(term.levels)[term.level_indices]
        for name, axis in self.grid.axes.items():
            if name == self.x:
                continue
            if name in columns.factors:
                positions = pd.Index(axis.values, dtype=object).get_indexer(
                    columns.factors[name].values.astype(object)
                )
                codes = positions[columns.encode_values(name)]
            else:
                observed, values = map(convert_coordinates, (columns.data[name], axis.values))
                codes = np.abs(observed[:, None] - values).argmin(axis=1)
            indices = np.where((indices < 0) | (codes < 0), -1, indices * len(axis.labels) + codes)
        return indices

    @cached_property
    def held_values(self) -> dict[str, Any]:
        """The value of each predictor that is held fixed."""
        names = {name for predictor in self.grid.columns.predictors for name in predictor.data}
        return {name: axis.labels[0] for name, axis in self.grid.fixed.items() if name in names}

    @property
    def is_adjusted(self) -> bool:
        """Whether some observations have other predictor values than their curve."""
        axes, data = self.grid.axes, self.grid.columns.data
        numeric_names = axes.keys() - {self.x, *self.grid.columns.factors}
        is_on_grid = all(data[name].isin(axes[name].values).all() for name in numeric_names)
        return bool(self.held_values or self.grid.averaged_names or not is_on_grid)

    @property
    def population_factors(self) -> list[str]:
        """The grouping factors whose effects the curves omit."""
        return [factor for factor in self._group_terms if factor not in self._fitted_level_indices]

    @cached_property
    def rows(self) -> NewRows:
        """The mean row of each point, at the median weight, in a new level of the other groups."""
        design, observations, grid = self.fit.regression.design, self.fit.observations, self.grid
        level_count = len(self.group.levels) if self.group else 1
        cells = np.tile(np.arange(grid.cell_count), level_count)
        W = grid.average_matrix(design.scale_encoding)[cells] if design.scale_encoding else None
        weights = observations.weights
        terms: list[GroupTerm] = []
        for predictor in design.group_encodings:
            encoding = predictor.encoding
            if set(encoding.data) <= set(grid.columns.data):
                covariates = grid.average_matrix(encoding)[cells]
            else:
                training = encoding.build_matrix(dict(encoding.data.items()), encoding.data.index)
                covariates = np.tile(training.mean(axis=0), (len(cells), 1))
            new_indices = np.full(len(cells), len(predictor.level_values))
            terms += predictor.build_terms(
                covariates, self._fitted_level_indices.get(predictor.factor, new_indices)
            )
        return NewRows(
            grid.average_matrix(design.encoding)[cells],
            pd.RangeIndex(len(cells)),
            None if weights is None else np.full(len(cells), np.median(weights)),
            None,
            W,
            tuple(terms),
        )

    def compute_credible_quantiles(self, ci_prob: float) -> FloatArray:
        """Return the marginal means, plus the effects of any fitted levels."""
        if self._fitted_level_indices:
            return self._compute_quantiles(self._omit_other_groups(self.rows), ci_prob, False)
        means = estimate_marginal_means(self.fit, self.grid, ci_prob).to_numpy().T
        return (means - self.grid.average_offset()).reshape(3, len(self.labels), -1)

    def compute_prediction_quantiles(self, ci_prob: float) -> FloatArray:
        """Return the prediction intervals of `rows`."""
        return self._compute_quantiles(self.rows, ci_prob, True)

    def compute_partial_residuals(self, medians: FloatArray) -> FloatArray:
        """Move each observation to its curve in `medians`; NaN if it has none.

        It keeps its residual, rescaled to the σ of the curve, and its effects of other groups.
        """
        fit, observations = self.fit, self.fit.observations
        if not self.is_adjusted:
            return np.where(self.curve_indices < 0, np.nan, observations.adjusted_response)
        location = fit.median_location
        if observations.groups:
            rows = self._omit_other_groups(observations)
            location = fit.distribution.compute_location_quantiles(rows, np.array([0.5]))[0]
        log_ratios = self._interpolate_curves(estimate_log_scale_ratios(fit, self.rows))
        log_ratios -= estimate_log_scale_ratios(fit, observations)
        residuals = (observations.adjusted_response - fit.median_location) * np.exp(log_ratios)
        return self._interpolate_curves(medians) + (fit.median_location - location) + residuals

    def _interpolate_curves(self, values: FloatArray) -> FloatArray:
        """Return `values`, which has one for each point, at each observation."""
        result = np.full(self.fit.observations.n, np.nan)
        for index, curve in enumerate(values.reshape(len(self.labels), -1)):
            mask = self.curve_indices == index
            result[mask] = np.interp(self.axis.observed[mask], self.coordinates, curve)
        return result

    def _compute_quantiles(self, rows: NewRows, ci_prob: float, is_predictive: bool) -> FloatArray:
        arrays = [rows.X, rows.scale_design, *(term.covariates for term in rows.groups)]
        mask = np.isfinite(np.hstack([x for x in arrays if x is not None])).all(axis=1)
        weights, W = (None if x is None else x[mask] for x in (rows.weights, rows.scale_design))
        groups = tuple(term.select_rows(mask) for term in rows.groups)
        estimable = NewRows(rows.X[mask], rows.index[mask], weights, None, W, groups)
        distribution, quantiles = self.fit.distribution, np.full((3, len(mask)), np.nan)
        compute = (
            distribution.compute_predictive_quantiles
            if is_predictive
            else distribution.compute_location_quantiles
        )
        quantiles[:, mask] = compute(estimable, get_interval_probabilities(ci_prob))
        return quantiles.reshape(3, len(self.labels), -1)

    @cached_property
    def _group_terms(self) -> dict[str, GroupTerm]:
        return {term.factor: term for term in self.fit.observations.groups}

    @cached_property
    def _fitted_level_indices(self) -> dict[str, IndexArray]:
        """For each grouping factor that the curves include, its level at each of `rows`."""
        level_count, cell_count = len(self.group.levels) if self.group else 1, self.grid.cell_count
        labels = {self.group.factor: self.group.levels.repeat(cell_count)} if self.group else {}
        cells = np.tile(np.arange(cell_count), level_count)
        for name in self.grid.axes.keys() & self.grid.columns.factors & self._group_terms.keys():
            labels[name] = self.grid.index.get_level_values(name)[cells]
        return {name: self._group_terms[name].levels.get_indexer(x) for name, x in labels.items()}

    def _omit_other_groups[T: (NewRows, Observations)](self, rows: T) -> T:
        terms = (
            replace(term, covariates=term.covariates * (term.factor in self._fitted_level_indices))
            for term in rows.groups
        )
        return replace(rows, groups=tuple(terms))


def _split_group_arguments(
    fit: FittedModel, columns: GridColumns, by: list[Any], at: Any
) -> tuple[GroupLevels | None, list[Any], Any]:
    """Return the levels of a grouping factor in `by` or `at`, and those arguments without it."""
    settings = at if isinstance(at, dict) else {}
    for term in fit.observations.groups:
        factor, levels = term.factor, term.levels
        if factor in columns.data or factor not in [*by, *settings]:
            continue
        if factor in settings:
            value = settings[factor]
            levels = pd.Index([value] if is_scalar(value) else list(value)).unique()
            if levels.empty or not levels.isin(term.levels).all():
                raise ValueError(
                    f"at gives {factor!r} the values {levels.tolist()}, but its levels are "
                    f"{format_list(map(repr, term.levels))}."
                )
            at = {name: value for name, value in settings.items() if name != factor}
        return GroupLevels(factor, levels), [name for name in by if name != factor], at
    return None, by, at


def _select_curve_values(columns: GridColumns, name: str) -> pd.Series:
    """Return the levels of a factor in `by`, or the distinct values or quartiles of a number."""
    column = columns.data[name]
    if name in columns.factors or column.nunique() <= _MAX_DISTINCT_VALUES:
        return columns.list_values(name).values
    return column.quantile([0.25, 0.5, 0.75], interpolation="nearest").drop_duplicates()


def _select_axis_values(columns: GridColumns, x: str, axis: PredictorAxis, size: int) -> pd.Series:
    """Return the values of `x` at which to evaluate a curve, in the order of `axis`."""
    column = columns.data[x]
    if x in columns.factors:
        values = columns.factors[x].values
        return values if axis.levels is not None else values.sort_values()
    ranks = np.linspace(0, len(column) - 1, size).round().astype(int)
    quantiles = column.sort_values().iloc[ranks].drop_duplicates()
    if column.dtype.kind not in "iuf":
        return quantiles
    # Even spacing covers sparse regions, and quantiles resolve dense ones.
    spacing = np.geomspace if axis.is_log else np.linspace
    values = np.union1d(spacing(column.min(), column.max(), size), quantiles.to_numpy(float))
    # A function of an integer may not accept a fraction.
    return pd.Series(np.unique(values.round()) if column.dtype.kind in "iu" else values)


def _list_crossed_names(fit: FittedModel, grid: ReferenceGrid) -> list[str]:
    """Return the factors that `grid` averages over, and whose crossing has an empty cell."""
    encoding = fit.regression.design.encoding
    crossed = {n for x in encoding.crossings for n in encoding.list_data_columns(tuple(x.factors))}
    return [name for name in grid.averaged_names if name in crossed]
