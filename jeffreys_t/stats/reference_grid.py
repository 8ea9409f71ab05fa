"""Grids of new data, and averages of design matrices over each of their cells."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from jeffreys_t.design import LinearPredictor
from jeffreys_t.design.formula import Term
from jeffreys_t.design.limits import MAX_CELLS
from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.stats.grid_columns import Axis, GridColumns
from jeffreys_t.stats.nesting import LevelCodes, Nesting, find_first_rows
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MAX_GRID_ROWS = 10_000_000
BLOCK_SIZE = 2**22  # Rows × columns of the design matrix that is built at one time.
_SIZE_REMEDY = "Use fewer columns in by=, or fewer values with at=."

type MatrixBuilder = Callable[[LinearPredictor, pd.DataFrame], FloatArray]


class GridRows(NamedTuple):
    """New data, and the weight of each row in each cell. A cell's weights sum to 1."""

    frame: pd.DataFrame
    weights: sparse.csr_array  # (cells, rows)


def build_grid_matrix(predictor: LinearPredictor, frame: pd.DataFrame) -> FloatArray:
    """Return the design matrix of `frame`, with NaN in rows that are in an empty cell."""
    columns, index = dict(frame.items()), frame.index
    try:
        X = replace(predictor, crossings=[]).build_matrix(columns, index)
    except ValueError as error:
        raise ValueError(
            f"The model cannot be evaluated on the grid of {format_list(predictor.data)}. "
            f"{error} Set other values with at=."
        ) from None
    for crossing in predictor.crossings:
        codes = (
            predictor.variables[atom].encode_rows(columns, index, predictor.data)
            for atom in crossing.factors
        )
        X[~crossing.is_observed[tuple(codes)]] = np.nan
    return X


@dataclass(frozen=True, eq=False)
class Grid(ABC):
    """Cells, each of which is an average over rows of new data, and a row of a table."""

    columns: GridColumns
    axes: dict[str, Axis]  # The columns that index the cells, the last varying fastest.
    fixed: dict[str, Axis]  # The columns that `at` holds at one value.
    positions: IndexArray  # Each cell's index along each of `axes`, shaped (axes, cells).

    @property
    def cell_count(self) -> int:
        return self.positions.shape[1]

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the cells."""
        return build_index(self.label_cells())

    @cached_property
    def nesting(self) -> Nesting:
        return self.columns.select_nesting(self.axes | self.fixed)

    def label_cells(self) -> dict[str, pd.Index]:
        """Return the label of each cell along each axis."""
        pairs = zip(self.axes.items(), self.positions, strict=True)
        return {name: axis.labels[positions] for (name, axis), positions in pairs}

    def adapt_factors(self) -> Self:
        """Return the same cells, for averages of the scale design or of group covariates."""
        return replace(self, columns=self.columns.for_all_formulas)

    def encode_cells(self, names: Collection[str]) -> LevelCodes:
        """Return the level in each cell of those factors in `names` that `axes` or `fixed` set."""
        return {
            name: self.columns.encode_values(name, axis.values)[positions]
            for name, axis, positions in self._iter_settings()
            if name in names and name in self.columns.factors
        }

    @abstractmethod
    def build_rows(self, names: Collection[str]) -> GridRows:
        """Return the rows over which to average a function of the columns `names`."""

    def average_matrix(
        self,
        predictor: LinearPredictor,
        terms: Iterable[Term] | None = None,
        build_matrix: MatrixBuilder = build_grid_matrix,
    ) -> FloatArray:
        """Return the mean of the design matrix in each cell, with 0 outside `terms`.

        Each term is averaged over its own factors only, so that the grid of an additive model
        grows with the sum of the numbers of levels and not with their product.
        """
        check_table_size(self, len(predictor.coefficient_names), "coefficients")
        terms_by_factors = defaultdict(list)
        for term in predictor.terms if terms is None else terms:
            factor_names = self.columns.factors.keys() & predictor.list_data_columns(term)
            terms_by_factors[frozenset(factor_names)].append(term)
        means = np.zeros((self.cell_count, len(predictor.coefficient_names)))
        for similar_terms in terms_by_factors.values():
            part, column_mask = _select_terms(predictor, similar_terms)
            means[:, column_mask] = self._average_part(part, build_matrix)
        return means

    def _average_part(self, part: LinearPredictor, build_matrix: MatrixBuilder) -> FloatArray:
        """Return the mean of the design matrix of `part` in each cell."""
        frame, weights = self.build_rows(list(part.data))
        means = np.zeros((self.cell_count, len(part.coefficient_names)))
        for block in iter_row_slices(len(frame), max(1, means.shape[1]), BLOCK_SIZE):
            means += weights[:, block] @ build_matrix(part, frame.iloc[block])
        return means

    def average_offset(self) -> FloatArray:
        """Return the mean offset of each cell."""
        if (name := self.columns.offset_name) is None:
            return np.zeros(self.cell_count)
        rows = self.build_rows([name])
        return rows.weights @ rows.frame[name].to_numpy(float)

    def _iter_settings(self) -> Iterator[tuple[str, Axis, IndexArray]]:
        """Yield each column of `axes` and `fixed`, with the position of each cell along it."""
        yield from zip(self.axes, self.axes.values(), self.positions, strict=True)
        for name, axis in self.fixed.items():
            yield name, axis, np.zeros(self.cell_count, dtype=np.intp)

    def _build_cell_columns(
        self, names: Collection[str], cell_indices: IndexArray
    ) -> dict[str, pd.Series]:
        """Return the values that `axes` and `fixed` give to `names` in each of `cell_indices`."""
        return {
            name: axis.values.iloc[positions[cell_indices]].reset_index(drop=True)
            for name, axis, positions in self._iter_settings()
            if name in names
        }

    def _build_weights(self, weights: FloatArray, cell_indices: IndexArray) -> sparse.csr_array:
        coordinates = cell_indices, np.arange(len(weights))
        return sparse.csr_array((weights, coordinates), (self.cell_count, len(weights)))


class ReferenceGrid(Grid):
    """Equal weights on the levels of the other factors, and other numbers at their means.

    A nested factor sets its parents, and is averaged over the levels within them.
    """

    @classmethod
    def from_names(
        cls, columns: GridColumns, names: list[str], at: Mapping[str, Any] | None = None
    ) -> ReferenceGrid:
        """Return a cell for each combination of the columns `names` and of the lists in `at`.

        It omits the combinations of a nested level with another parent than its own.
        """
        listed, fixed = columns.read_at(names, at)
        axes = {name: listed.get(name) or columns.list_values(name) for name in names} | listed
        sizes = {name: len(axis.labels) for name, axis in axes.items()}
        grid = cls(columns, {}, fixed, np.empty((0, 1), dtype=np.intp))
        nested_names = columns.select_nesting(axes | fixed).nested_names
        grid = grid._select_nested_cells(nested_names)
        for name, axis in axes.items():
            size = sizes.pop(name)
            later_size = math.prod(k for x, k in sizes.items() if x not in nested_names)
            _check_row_count(grid.cell_count * size * later_size, list(axes))
            earlier, positions = np.divmod(np.arange(grid.cell_count * size), size)
            positions = np.vstack([grid.positions[:, earlier], positions])
            grid = cls(columns, grid.axes | {name: axis}, fixed, positions)
            grid = grid._select_nested_cells(nested_names)
        return grid

    @property
    def free_names(self) -> list[str]:
        """The columns of the formulas that are set neither directly nor by a nested factor."""
        set_names = self.columns.nesting.add_parent_names(self.axes | self.fixed)
        names = dict.fromkeys(x for predictor in self.columns.predictors for x in predictor.data)
        return [name for name in names if name not in set_names]

    @property
    def averaged_names(self) -> list[str]:
        """The factors over whose levels each cell is averaged."""
        return [name for name in self.free_names if name in self.columns.factors]

    def build_rows(self, names: Collection[str]) -> GridRows:
        codes = self.nesting.add_parent_codes(self.encode_cells(self.nesting.nested_names))
        # A parent number follows its factor. With two values it is also weighted like a factor.
        factors, numbers = self.columns.factors, self.columns.parent_numbers
        set_names = {*codes, *self.axes, *self.fixed}
        sources = {x: y for x, y in numbers.items() if len(factors[x].labels) > 2}
        lineage = self.nesting.add_parent_names([sources.get(x, x) for x in {*names} - set_names])
        lineage -= {*set_names, *sources}
        # A nested factor has at least as many levels as its parents, and so follows them.
        sizes = {x: len(axis.labels) for x, axis in factors.items() if x in lineage}
        averaged_names = sorted(sizes, key=sizes.__getitem__)
        cell_indices, weights = np.arange(self.cell_count), np.ones(self.cell_count)
        for name in averaged_names:
            levels = self.nesting.find_levels(name, sizes.pop(name), codes, len(weights))
            later_size = math.prod(k for x, k in sizes.items() if not self.nesting.parents.get(x))
            _check_row_count(int(levels.counts.sum()) * later_size, [*self.axes, *averaged_names])
            row_indices, level_codes, level_weights = levels.expand_rows()
            codes = {x: column[row_indices] for x, column in codes.items()} | {name: level_codes}
            cell_indices, weights = cell_indices[row_indices], weights[row_indices] * level_weights
        codes = self.nesting.add_parent_codes(codes)
        values = {x: self.columns.decode_values(x, codes[x]) for x in names if x in codes}
        values |= self._build_cell_columns(names, cell_indices)
        means = {name: self.columns.data[name].mean() for name in names if name not in values}
        frame = pd.DataFrame(values | means, pd.RangeIndex(len(weights)))
        return GridRows(frame, self._build_weights(weights, cell_indices))

    def _select_nested_cells(self, nested_names: Collection[str]) -> ReferenceGrid:
        """Return the cells in which the levels of `nested_names` occur together in the data."""
        codes = self.encode_cells(nested_names)
        is_valid = self.nesting.match_levels(codes, self.cell_count)
        _check_nested_levels(is_valid, list(codes))
        return replace(self, positions=self.positions[:, is_valid])

    def _average_part(self, part: LinearPredictor, build_matrix: MatrixBuilder) -> FloatArray:
        """Average once for all cells that differ only along axes that do not affect `part`."""
        related_names = self.nesting.list_related(list(part.data))
        axes = {name: axis for name, axis in self.axes.items() if name in related_names}
        positions = self.positions[[name in axes for name in self.axes]]
        cell_indices = combine_codes(positions, self.cell_count)
        reduced = replace(self, axes=axes, positions=positions[:, find_first_rows(cell_indices)])
        return Grid._average_part(reduced, part, build_matrix)[cell_indices]


@dataclass(frozen=True, eq=False)
class ObservationGrid(Grid):
    """Equal weights on the observations, in which `at` replaces the values of its columns.

    A level in `at` also replaces its parents, and excludes the nested levels of other parents.
    """

    subset_names: list[str]  # The leading `axes`, whose levels select observations.
    row_indices: IndexArray  # The observation in each row of the grid.
    cell_indices: IndexArray  # The cell of each row.

    @classmethod
    def from_names(
        cls, columns: GridColumns, names: list[str], at: Mapping[str, Any] | None = None
    ) -> ObservationGrid:
        """Return a cell for each observed combination of `names`, with each value in `at`."""
        listed, fixed = columns.read_at(names, at)
        subsets = {name: columns.list_values(name) for name in names if name not in listed}
        axes, n = subsets | listed, len(columns.data)
        copies = ReferenceGrid.from_names(columns, list(listed), at)
        _check_row_count(n * copies.cell_count, ["the observations", *axes])
        row_indices, copy_indices = np.divmod(np.arange(n * copies.cell_count), copies.cell_count)
        nesting = columns.select_nesting(axes | fixed)
        observed = {
            x: columns.encode_values(x)[row_indices] for x in {*nesting.nested_names, *subsets}
        }
        replaced = nesting.add_parent_codes(copies.encode_cells(nesting.nested_names))
        codes = observed | {x: replaced[x][copy_indices] for x in replaced if x not in subsets}
        is_valid = nesting.match_levels(codes, len(row_indices))
        _check_nested_levels(is_valid, list(replaced))
        positions = [*(codes[x] for x in subsets), *copies.positions[:, copy_indices]]
        row_positions = np.array(positions, np.intp).reshape(-1, len(is_valid))[:, is_valid]
        cell_indices = combine_codes(row_positions, row_positions.shape[1])
        cell_positions = row_positions[:, find_first_rows(cell_indices)]
        return cls(
            columns, axes, fixed, cell_positions, list(subsets), row_indices[is_valid], cell_indices
        )

    def build_rows(self, names: Collection[str]) -> GridRows:
        frame = self.columns.data[list(names)].iloc[self.row_indices].reset_index(drop=True)
        replaced_names = set(names) - set(self.subset_names)
        codes = self.nesting.add_parent_codes(self.encode_cells(self.nesting.nested_names))
        for name in replaced_names & set(codes):
            frame[name] = self.columns.decode_values(name, codes[name][self.cell_indices])
        for name, values in self._build_cell_columns(replaced_names, self.cell_indices).items():
            frame[name] = values
        weights = 1 / np.bincount(self.cell_indices)[self.cell_indices]
        return GridRows(frame, self._build_weights(weights, self.cell_indices))


def build_index(labels: Mapping[str, pd.Index]) -> pd.Index:
    """Return the `labels` of each row of a table, as a MultiIndex if there are several names."""
    if not labels:
        return pd.RangeIndex(1)
    index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels))
    return index if len(labels) > 1 else index.get_level_values(0)


def check_table_size(grid: Grid, column_count: int, column_name: str) -> None:
    """Raise if an array with `column_count` values for each cell of `grid` is too large."""
    if grid.cell_count * column_count > MAX_CELLS:
        raise ValueError(
            f"The grid of {format_list(grid.axes)} has {grid.cell_count:,} rows × {column_count:,} "
            f"{column_name}, but the limit is {MAX_CELLS:,} values. {_SIZE_REMEDY}"
        )


def _select_terms(
    predictor: LinearPredictor, terms: list[Term]
) -> tuple[LinearPredictor, BoolArray]:
    """Return the predictor of `terms` alone, and the mask of its columns in the full matrix."""
    term_set, atoms = set(terms), dict.fromkeys(atom for term in terms for atom in term)
    blocks = [block for block in predictor.blocks if block.term in term_set]
    names = dict.fromkeys(name for term in terms for name in predictor.list_data_columns(term))
    part = LinearPredictor(
        tuple(terms),
        {atom: predictor.variables[atom] for atom in atoms},
        blocks,
        [x for x in predictor.crossings if atoms.keys() >= set(x.factors)],
        tuple(name for block in blocks for name in block.names),
        predictor.data[list(names)],
    )
    return part, np.isin(predictor.coefficient_names, part.coefficient_names)


def _check_row_count(row_count: int, names: list[str]) -> None:
    if row_count > _MAX_GRID_ROWS:
        raise ValueError(
            f"The grid of {format_list(names)} would have at least {row_count:,} rows, but the "
            f"limit is {_MAX_GRID_ROWS:,}. {_SIZE_REMEDY}"
        )


def _check_nested_levels(is_valid: BoolArray, names: list[str]) -> None:
    if not is_valid.any():
        raise ValueError(
            f"The levels that at gives {format_list(map(repr, names))} do not occur together: the "
            "factors are nested in the data. Set only the nested factor, which sets its parents."
        )
