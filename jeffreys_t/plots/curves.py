"""The numbers behind `Fit.plot`: curves on a reference grid, and the partial residuals."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from jeffreys_t.design import NewRows
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.plots.predictor_axis import PredictorAxis, convert_coordinates
from jeffreys_t.specification.group_terms import GroupTerm
from jeffreys_t.specification.observations import Observations
from jeffreys_t.stats.grid_columns import GridColumns
from jeffreys_t.stats.marginal_effects import estimate_marginal_means
from jeffreys_t.stats.nesting import find_first_rows
from jeffreys_t.stats.reference_grid import ReferenceGrid, build_index
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray, IndexArray
from jeffreys_t.utils.validation import get_interval_probabilities

_MAX_GRID_SIZE, _MIN_GRID_SIZE = 200, 20  # A curve has up to twice this many points.
_MAX_CURVE_COUNT = 200
_MAX_DISTINCT_VALUES = 5  # A numeric column in `by` with more is shown at its quartiles.


@dataclass(frozen=True, eq=False)
class Curves:
    """A curve along `x` for each combination of the other axes of `grid`.

    Arrays of quantiles have the shape (3, curves, points), and exclude the offset. They are NaN at
    a point that `grid` lacks, such as a nested level on the curve of another parent.
    """

    fit: FittedModel
    grid: ReferenceGrid  # `x` is its last axis.
    x: str | None
    axis: PredictorAxis

    @classmethod
    def from_arguments(
        cls, fit: FittedModel, columns: GridColumns, x: str | None, by: list[Any], at: Any
    ) -> Self:
        names = columns.resolve_names("by", by)
        listed, fixed = columns.read_at([*names, x] if x else names, at)
        x_values = listed.pop(x, None) if x else None
        values = {name: axis.values.iloc[0] for name, axis in fixed.items()}
        values |= {name: _select_curve_values(columns, name) for name in names}
        values |= {name: axis.values for name, axis in listed.items()}
        # One level of a grouping factor is a curve too, with only its own observations.
        names = list(dict.fromkeys([*names, *listed, *filter(fixed.get, columns.group_names)]))
        curve_count = ReferenceGrid.from_names(columns, names, values).cell_count
        if curve_count > _MAX_CURVE_COUNT:
            raise ValueError(
                f"{format_list(names)} would give {curve_count:,} curves, but the limit is "
                f"{_MAX_CURVE_COUNT}. Use fewer columns in by=, or choose values with at=."
            )
        if x is None:
            axis = PredictorAxis("observation index", np.arange(fit.observations.n, dtype=float))
        else:
            axis, size = PredictorAxis.from_column(columns, x), _MAX_GRID_SIZE // curve_count
            if x_values is None:
                values[x] = _select_axis_values(columns, x, axis, max(size, _MIN_GRID_SIZE))
            elif axis.levels is None:
                raise ValueError(f"at= cannot set {x!r}, which is on the x axis and has no levels.")
            else:
                values[x] = x_values.values
                axis = axis.select_levels(columns.encode_values(x, x_values.values))
        grid = ReferenceGrid.from_names(columns, [*names, x] if x else names, values)
        curves = cls(fit, grid, x, axis)
        # An average over an empty cell is not estimable, so its factors get their own curves.
        if np.isnan(curves.rows.X).any() and (crossed := _list_crossed_names(fit, grid)):
            return cls.from_arguments(fit, columns, x, [*by, *crossed], at)
        return curves

    @cached_property
    def labels(self) -> pd.Index:
        """The values that identify each curve."""
        cells, labels = find_first_rows(self._cell_curves), self.grid.label_cells()
        return build_index({name: labels[name][cells] for name in labels if name != self.x})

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
        columns, cell_count, positions = self.grid.columns, self.grid.cell_count, []
        for (name, axis), cell_positions in zip(
            self.grid.axes.items(), self.grid.positions, strict=True
        ):
            if name == self.x:
                continue
            if name in columns.factors:
                level_positions = np.full(len(columns.factors[name].labels), -1)
                level_positions[columns.encode_values(name, axis.values)] = range(len(axis.values))
                codes = level_positions[columns.encode_values(name)]
            else:
                observed, values = map(convert_coordinates, (columns.data[name], axis.values))
                codes = np.abs(observed[:, None] - values).argmin(axis=1)
            positions.append(np.append(cell_positions, codes))
        keys = combine_codes(positions, cell_count + self.fit.observations.n)
        indices = pd.Index(np.unique(keys[:cell_count])).get_indexer(keys[cell_count:])
        return np.where(np.isnan(self.axis.observed), -1, indices)

    @cached_property
    def held_values(self) -> dict[str, Any]:
        """The value of each predictor that is held fixed."""
        columns = self.grid.columns
        names = {name for predictor in columns.predictors for name in predictor.data}
        values = {name: axis.labels[0] for name, axis in self.grid.fixed.items() if name in names}
        numeric_names = (name for name in self.grid.free_names if name not in columns.factors)
        return values | {name: columns.data[name].mean() for name in numeric_names}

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
        factors = dict.fromkeys(term.factor for term in self.fit.observations.groups)
        return [factor for factor in factors if factor not in self._fitted_level_indices]

    @cached_property
    def rows(self) -> NewRows:
        """The mean row of each cell, at the median weight, in a new level of the other groups."""
        design, weights = self.fit.regression.design, self.fit.observations.weights
        grid, cell_count = self.grid.adapt_factors(), self.grid.cell_count
        terms: list[GroupTerm] = []
        for predictor in design.group_encodings:
            encoding = predictor.encoding
            if set(encoding.data) <= set(grid.columns.data):
                covariates = grid.average_matrix(encoding)
            else:
                training = encoding.build_matrix(dict(encoding.data.items()), encoding.data.index)
                covariates = np.tile(training.mean(axis=0), (cell_count, 1))
            new_indices = np.full(cell_count, len(predictor.level_values))
            terms += predictor.build_terms(
                covariates, self._fitted_level_indices.get(predictor.factor, new_indices)
            )
        return NewRows(
            self.grid.average_matrix(design.encoding),
            pd.RangeIndex(cell_count),
            None if weights is None else np.full(cell_count, np.median(weights)),
            None,
            grid.average_matrix(design.scale_encoding) if design.scale_encoding else None,
            tuple(terms),
        )

    def compute_credible_quantiles(self, ci_prob: float) -> FloatArray:
        """Return the marginal means, plus the effects of any fitted levels."""
        if self._fitted_level_indices:
            return self._compute_quantiles(self._omit_other_groups(self.rows), ci_prob, False)
        means = estimate_marginal_means(self.fit, self.grid, ci_prob).to_numpy().T
        return self._arrange_cells(means - self.grid.average_offset())

    def compute_prediction_quantiles(self, ci_prob: float) -> FloatArray:
        """Return the prediction intervals of `rows`."""
        return self._compute_quantiles(self.rows, ci_prob, True)

    def compute_partial_residuals(self, medians: FloatArray) -> FloatArray:
        """Move each observation to its curve in `medians`; NaN if it has none.

        It keeps its residual, rescaled to the σ of the curve, and its effects of other groups.
        The shape is (3, n): the response, and the limits of an interval-censored one.
        """
        fit, observations = self.fit, self.fit.observations
        bounds = np.where(observations.is_interval_censored, observations.bounds, 0)
        responses = observations.adjusted_response + np.vstack([np.zeros(observations.n), bounds])
        if not self.is_adjusted:
            return np.where(self.curve_indices < 0, np.nan, responses)
        location = fit.median_location
        if observations.groups:
            rows = self._omit_other_groups(observations)
            location = fit.distribution.compute_location_quantiles(rows, np.array([0.5]))[0]
        model = fit.distribution.location_scale
        curve_ratios = self._arrange_cells(model.estimate_log_scale_ratio(self.rows))
        log_ratios = self._interpolate_curves(curve_ratios)
        log_ratios -= model.estimate_log_scale_ratio(observations)
        ratios = np.exp(np.nan_to_num(log_ratios))  # The σ of a curve may not be estimable.
        residuals = (responses - fit.median_location) * ratios
        return self._interpolate_curves(medians) + (fit.median_location - location) + residuals

    def _interpolate_curves(self, values: FloatArray) -> FloatArray:
        """Return `values`, of shape (curves, points), at each observation."""
        result = np.full(self.fit.observations.n, np.nan)
        for index, curve in enumerate(values):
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
        return self._arrange_cells(quantiles)

    def _arrange_cells(self, values: FloatArray) -> FloatArray:
        """Replace the last axis of `values`, the cells of `grid`, by the curves and the points."""
        result = np.full((*values.shape[:-1], len(self.labels), len(self.coordinates)), np.nan)
        result[..., self._cell_curves, self.grid.positions[-1] if self.x else 0] = values
        return result

    @cached_property
    def _cell_curves(self) -> IndexArray:
        """The curve of each cell of `grid`."""
        positions = self.grid.positions[[name != self.x for name in self.grid.axes]]
        return combine_codes(positions, self.grid.cell_count)

    @cached_property
    def _fitted_level_indices(self) -> dict[str, IndexArray]:
        """The level in each cell of the grouping factors that `grid` sets or identifies."""
        columns, cell_count, nested = self.grid.columns, self.grid.cell_count, {}
        codes = columns.nesting.add_parent_codes(self.grid.encode_cells(columns.group_names))
        for name in set(columns.group_names) - set(codes):
            # A set parent, such as a worker, and other factors may identify one nested level.
            # An unobserved combination gets the code `size`, which is a new level.
            if (parents := columns.nesting.parents[name]).keys() & codes & {*columns.group_names}:
                size, known = len(columns.factors[name].labels), self.grid.encode_cells(parents)
                levels = columns.nesting.find_levels(name, size, known | codes, cell_count)
                if levels.counts.max() == 1:
                    nested[name] = np.where(levels.counts, levels.expand_rows()[1], size)
        codes, level_indices = codes | nested, {}
        for term in self.fit.observations.groups:
            if term.factor in codes and term.factor in columns.group_names:
                # The levels of a group term may be in another order than those of `columns`.
                first_rows = find_first_rows(columns.encode_values(term.factor))
                indices = np.append(term.level_indices[first_rows], len(term.levels))
                level_indices[term.factor] = indices[codes[term.factor]]
        return level_indices

    def _omit_other_groups[T: (NewRows, Observations)](self, rows: T) -> T:
        terms = (
            replace(term, covariates=term.covariates * (term.factor in self._fitted_level_indices))
            for term in rows.groups
        )
        return replace(rows, groups=tuple(terms))


def _select_curve_values(columns: GridColumns, name: str) -> pd.Series:
    """Return the levels of a factor in `by`, or the distinct values or quartiles of a number."""
    column = columns.data[name]
    is_factor = name in columns.factors and name not in columns.parent_numbers
    if is_factor or column.nunique() <= _MAX_DISTINCT_VALUES:
        return columns.list_values(name).values
    return column.quantile([0.25, 0.5, 0.75], interpolation="nearest").drop_duplicates()


def _select_axis_values(columns: GridColumns, x: str, axis: PredictorAxis, size: int) -> pd.Series:
    """Return the values of `x` at which to evaluate a curve, in the order of `axis`."""
    column = columns.data[x]
    # A number that another formula makes a factor can take only its observed values.
    if factor := columns.factors.get(x) or columns.for_all_formulas.factors.get(x):
        values = factor.values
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
    crossed.update(*(parents for parents in grid.nesting.parents.values() if len(parents) > 1))
    return [name for name in grid.averaged_names if name in crossed]
