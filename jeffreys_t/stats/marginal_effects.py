"""Marginal means, their pairwise differences, and average slopes: contrasts on a grid.

An array of effects has a row (c, shift) for each cell, which stands for cᵀβ + shift, and has a NaN
if it is not estimable. The shift has one column, or one for each draw if Xβ is the mode.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from jeffreys_t.design import LinearPredictor
from jeffreys_t.design.formula import Term
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.numerics.differentiation import differentiate_rows
from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.numerics.row_statistics import map_row_chunks
from jeffreys_t.stats.grid_columns import GridColumns
from jeffreys_t.stats.reference_grid import (
    Grid,
    ObservationGrid,
    ReferenceGrid,
    build_grid_matrix,
    build_index,
    check_table_size,
)
from jeffreys_t.stats.summary import ESTIMATE_COLUMNS
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray, IndexArray
from jeffreys_t.utils.validation import get_interval_probabilities
from jeffreys_t.utils.warnings import warn_caller

_MAX_PAIRS = 50_000

type ColumnNames = str | Iterable[str] | None
type ColumnValues = Mapping[str, Any] | None


def compute_marginal_means(
    fit: FittedModel,
    variable: ColumnNames,
    by: ColumnNames = None,
    at: ColumnValues = None,
    ci_prob: float = 0.95,
) -> pd.DataFrame:
    """Implement `Fit.compute_marginal_means`."""
    columns = GridColumns(fit.regression.design)
    names = [*columns.resolve_names("by", by), *columns.resolve_names("variable", variable)]
    table = estimate_marginal_means(fit, ReferenceGrid.from_names(columns, names, at), ci_prob)
    return _check_estimability(table)


def estimate_marginal_means(fit: FittedModel, grid: Grid, ci_prob: float) -> pd.DataFrame:
    """Tabulate the average location in each cell of `grid`, or NaN if it is not estimable."""
    table = _tabulate_effects(fit, _average_location(fit, grid).__getitem__, grid.index, ci_prob)
    return table.drop(columns="p_positive")


def compare_levels(
    fit: FittedModel,
    variable: str,
    by: ColumnNames = None,
    at: ColumnValues = None,
    ci_prob: float = 0.95,
) -> pd.DataFrame:
    """Implement `Fit.compare_levels`."""
    columns = GridColumns(fit.regression.design)
    name = columns.resolve_name("variable", variable)
    grid = ReferenceGrid.from_names(columns, [*columns.resolve_names("by", by), name], at)
    earlier_cells, later_cells = _list_pairs(grid, name)
    # Terms that the variable does not affect cancel, even those that have empty cells.
    terms = _list_terms(fit.regression.design.encoding, grid.nesting.list_related([name]))
    effects = _average_location(fit, grid, terms)

    def subtract_pairs(chunk: slice) -> FloatArray:
        return effects[later_cells[chunk]] - effects[earlier_cells[chunk]]

    cell_labels = grid.label_cells()
    levels = cell_labels.pop(name)
    pairs = zip(later_cells, earlier_cells, strict=True)
    labels = {other: values[earlier_cells] for other, values in cell_labels.items()}
    labels[name] = pd.Index([f"{levels[later]} - {levels[earlier]}" for later, earlier in pairs])
    table = _tabulate_effects(fit, subtract_pairs, build_index(labels), ci_prob)
    return _check_estimability(table)


def compute_slopes(
    fit: FittedModel,
    variable: str,
    by: ColumnNames = None,
    at: ColumnValues = None,
    ci_prob: float = 0.95,
) -> pd.DataFrame:
    """Implement `Fit.compute_slopes`."""
    columns, predictor = GridColumns(fit.regression.design), fit.regression.design.encoding
    name = columns.resolve_name("variable", variable)
    if name in columns.factors or columns.data[name].dtype.kind not in "biuf":
        raise ValueError(
            f"{name!r} is a factor, a date or constant within a factor's levels, so it has no "
            f"slope. compare_levels({name!r}) gives the differences between its values."
        )
    if isinstance(at, Mapping):  # A slope is estimable between the values of a parent number.
        numbers = [x for x in at if x in columns.parent_numbers and columns.data[x].nunique() > 2]
        columns = GridColumns(columns.design, free_numbers=numbers)
    grid = ObservationGrid.from_names(columns, columns.resolve_names("by", by), at)
    differentiate = partial(_differentiate_matrix, name)
    X = grid.average_matrix(predictor, _list_terms(predictor, {name}), differentiate)
    shifts = float(name == columns.offset_name) + _average_error_median(fit, grid, name)
    effects = np.hstack([X, shifts])
    index = grid.index if grid.axes else pd.Index([name])
    return _check_estimability(_tabulate_effects(fit, effects.__getitem__, index, ci_prob))


def _list_pairs(grid: Grid, name: str) -> tuple[IndexArray, IndexArray]:
    """Return the earlier and the later of each pair of cells that differ only along `name`."""
    other_positions = grid.positions[[other != name for other in grid.axes]]
    strata = combine_codes(other_positions, grid.cell_count)
    sizes = np.bincount(strata)
    if not 1 <= (pair_count := (sizes * (sizes - 1) // 2).sum()) <= _MAX_PAIRS:
        is_nested = not pair_count and len(grid.axes[name].labels) > 1
        raise ValueError(
            f"The {len(grid.axes[name].labels):,} value(s) of {name!r} give {pair_count:,} "
            f"differences, but there must be from 1 to {_MAX_PAIRS:,}. "
            + (
                f"Remove the factors that are nested in {name!r} from by= and at=."
                if is_nested
                else "List the values to compare in at=."
            )
        )
    cells = np.split(np.argsort(strata, kind="stable"), sizes.cumsum()[:-1])
    earlier, later = np.transpose([pair for part in cells for pair in combinations(part, 2)])
    return earlier, later


def _list_terms(predictor: LinearPredictor, names: set[str]) -> list[Term]:
    return [x for x in predictor.terms if not names.isdisjoint(predictor.list_data_columns(x))]


def _average_location(fit: FittedModel, grid: Grid, terms: list[Term] | None = None) -> FloatArray:
    X = grid.average_matrix(fit.regression.design.encoding, terms)
    return np.hstack([X, grid.average_offset()[:, None] + _average_error_median(fit, grid)])


def _average_error_median(
    fit: FittedModel, grid: Grid, derivative_name: str | None = None
) -> FloatArray:
    """Average the median of the errors, or its derivative in a column, over each cell of `grid`.

    The result has the shape (cells, draws), for an observation of median weight. It is a column
    of 0 unless the coefficients describe the mode, as those of a loaded skew-t fit may.
    """
    draws, predictor = fit.draws.pooled, fit.regression.design.scale_encoding
    scale_names = [] if predictor is None else list(predictor.data)
    if not fit.spec.family.has_mode_coefficients or derivative_name not in (None, *scale_names):
        return np.zeros((grid.cell_count, 1))
    check_table_size(grid, fit.draws.size, "draws")
    median = -fit.spec.family.compute_mode(draws) / np.median(fit.observations.sqrt_weights)
    if predictor is None:
        return np.broadcast_to(median * draws["sigma"], (grid.cell_count, fit.draws.size))
    rows, gamma = grid.adapt_factors().build_rows(scale_names), draws["log_sigma"].T
    W = build_grid_matrix(predictor, rows.frame)
    if derivative_name is not None:
        dW = _differentiate_matrix(derivative_name, predictor, rows.frame)
    means, weights = np.zeros((grid.cell_count, fit.draws.size)), rows.weights.tocsc()
    for chunk in iter_row_slices(len(W), fit.draws.size):
        sigma = np.exp(W[chunk] @ gamma)
        values = sigma if derivative_name is None else sigma * (dW[chunk] @ gamma)
        means += weights[:, chunk] @ values
    return means * median


def _differentiate_matrix(name: str, predictor: LinearPredictor, frame: pd.DataFrame) -> FloatArray:
    """Return the derivative of the design matrix of `frame` in its column `name`."""
    frame, training = frame.copy(), predictor.data[name].to_numpy(float)
    x = frame[name].to_numpy(float)

    def evaluate_matrix(values: FloatArray) -> FloatArray:
        frame[name] = values
        return build_grid_matrix(predictor, frame)

    derivatives = differentiate_rows(evaluate_matrix, x, training.min(), training.max())
    if (is_infinite := np.isinf(derivatives).any(axis=1)).any():
        raise ValueError(
            f"The model has no finite derivative in {name!r} at {x[is_infinite][0]:g}. Choose "
            "other values with at=, or use compare_levels for a finite difference."
        )
    return derivatives


def _tabulate_effects(
    fit: FittedModel, select_rows: Callable[[slice], FloatArray], index: pd.Index, ci_prob: float
) -> pd.DataFrame:
    """Summarize the rows of a table, of which `select_rows` builds one chunk at a time."""
    probabilities = get_interval_probabilities(ci_prob)

    def summarize_chunk(chunk: slice) -> FloatArray:
        effects = select_rows(chunk)
        table = np.full((len(ESTIMATE_COLUMNS), len(effects)), np.nan)
        if (is_estimable := ~np.isnan(effects).any(axis=1)).any():
            X, shifts = np.split(effects[is_estimable], [fit.observations.p], axis=1)
            table[:, is_estimable] = fit.distribution.summarize_combinations(
                X, shifts, probabilities
            )
        return table

    row_cost = max(fit.draws.size, fit.observations.p)
    table = map_row_chunks(summarize_chunk, len(index), row_cost, "Computing effects")
    return pd.DataFrame(table.T, index, ESTIMATE_COLUMNS)


def _check_estimability(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table`, with a warning if it has rows that depend on an empty cell."""
    if len(labels := table.index[table["median"].isna()]):
        warn_caller(
            f"The result is NaN for {format_list(map(repr, labels))}, which would need a "
            "combination of levels that has no observations. Put the crossed factors in by= to "
            "see the other combinations, or fit without their interaction. If a nested factor "
            "repeats its labels in each parent, give its levels distinct labels.",
            UserWarning,
        )
    return table
