"""Grids of new data, and averages of design matrices over each of their cells."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jeffreys_t.design import LinearPredictor
from jeffreys_t.design.formula import Term
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.stats.grid_columns import Axis, GridColumns
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MAX_GRID_ROWS = 10_000_000
_BLOCK_SIZE = 2**22  # Rows × columns of the design matrix that is built at one time.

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
    fixed: dict[str, Axis]  # The columns that are held at one value.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.axes.values())

    @property
    def cell_count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the cells."""
        return build_product_index({name: axis.labels for name, axis in self.axes.items()})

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
        for block in iter_row_slices(len(frame), max(1, means.shape[1]), _BLOCK_SIZE):
            means += weights[:, block] @ build_matrix(part, frame.iloc[block])
        return means

    def average_offset(self) -> FloatArray:
        """Return the mean offset of each cell."""
        if (name := self.columns.offset_name) is None:
            return np.zeros(self.cell_count)
        rows = self.build_rows([name])
        return rows.weights @ rows.frame[name].to_numpy(float)

    def _build_cell_columns(
        self, names: Collection[str], cell_indices: IndexArray
    ) -> dict[str, pd.Series]:
        """Return the values that `axes` and `fixed` give to `names` in each of `cell_indices`."""
        axes = self.axes | self.fixed
        codes = _unravel_indices(cell_indices, [len(axis.labels) for axis in axes.values()])
        return {
            name: axis.values.iloc[axis_codes].reset_index(drop=True)
            for (name, axis), axis_codes in zip(axes.items(), codes, strict=True)
            if name in names
        }

    def _build_weights(self, weights: FloatArray, cell_indices: IndexArray) -> sparse.csr_array:
        coordinates = cell_indices, np.arange(len(weights))
        return sparse.csr_array((weights, coordinates), (self.cell_count, len(weights)))


class ReferenceGrid(Grid):
    """Equal weights on the levels of the other factors, and other numbers at their means."""

    @classmethod
    def from_names(
        cls, columns: GridColumns, names: list[str], at: Mapping[str, Any] | None = None
    ) -> ReferenceGrid:
        """Return a cell for each combination of the columns `names` and of the lists in `at`."""
        listed, fixed = columns.read_at(names, at)
        axes = {name: listed.get(name) or columns.list_values(name) for name in names} | listed
        for name, column in columns.data.items():
            if not (name in axes or name in fixed or name in columns.factors):
                fixed[name] = Axis.from_values([column.mean()])
        return cls(columns, axes, fixed)

    @property
    def averaged_names(self) -> list[str]:
        """The factors over whose levels each cell is averaged."""
        return [x for x in self.columns.factors if x not in self.axes and x not in self.fixed]

    def build_rows(self, names: Collection[str]) -> GridRows:
        factors = {x: self.columns.factors[x].values for x in self.averaged_names if x in names}
        # A nested factor has more levels than its parent, and so follows it.
        factors = dict(sorted(factors.items(), key=lambda item: len(item[1])))
        sizes = [self.cell_count, *map(len, factors.values())]
        _check_row_count(math.prod(sizes), [*self.axes, *factors])
        codes = np.array(_unravel_indices(np.arange(math.prod(sizes)), sizes))
        values = self._build_cell_columns(names, codes[0]) | {
            name: levels.iloc[level_codes].reset_index(drop=True)
            for (name, levels), level_codes in zip(factors.items(), codes[1:], strict=True)
        }
        frame = pd.DataFrame(values, pd.RangeIndex(codes.shape[1]))
        row_mask = self._match_nested_levels(frame, factors)
        kept_codes, weights = pd.DataFrame(codes[:, row_mask].T), np.ones(row_mask.sum())
        for j in range(1, len(sizes)):
            weights /= kept_codes.groupby(list(range(j)))[j].transform("nunique").to_numpy()
        frame = frame[row_mask].reset_index(drop=True)
        return GridRows(frame, self._build_weights(weights, codes[0, row_mask]))

    def _average_part(self, part: LinearPredictor, build_matrix: MatrixBuilder) -> FloatArray:
        """Average once for all cells that differ only along axes that `part` does not use."""
        axes = {name: axis for name, axis in self.axes.items() if name in part.data}
        reduced = replace(self, axes=axes)
        shape = [len(axis.labels) if name in axes else 1 for name, axis in self.axes.items()]
        cell_indices = np.broadcast_to(np.arange(reduced.cell_count).reshape(shape), self.shape)
        return Grid._average_part(reduced, part, build_matrix)[cell_indices.ravel()]

    def _match_nested_levels(self, frame: pd.DataFrame, averaged: Collection[str]) -> BoolArray:
        """Mark the rows in which each of the `averaged` factors has a level of its parent."""
        row_mask = np.ones(len(frame), dtype=bool)
        for parent, child in permutations(self.columns.factors.keys() & set(frame), 2):
            if child not in averaged:
                continue
            pairs = self.columns.data[[parent, child]].drop_duplicates().astype(object)
            is_nested = len(pairs) == len(self.columns.factors[child].values)
            if is_nested and frame[parent].isin(pairs[parent]).all():
                grid_pairs = pd.MultiIndex.from_frame(frame[[parent, child]].astype(object))
                row_mask &= grid_pairs.isin(pd.MultiIndex.from_frame(pairs))
        return row_mask


@dataclass(frozen=True, eq=False)
class ObservationGrid(Grid):
    """Equal weights on the observations, in which `at` replaces the values of its columns."""

    subset_names: list[str]  # The leading `axes`, whose levels select observations.

    @classmethod
    def from_names(
        cls, columns: GridColumns, names: list[str], at: Mapping[str, Any] | None = None
    ) -> ObservationGrid:
        """Return a cell for each combination of the columns `names` and of the lists in `at`."""
        listed, fixed = columns.read_at(names, at)
        subsets = {name: columns.list_values(name) for name in names if name not in listed}
        return cls(columns, subsets | listed, fixed, list(subsets))

    def build_rows(self, names: Collection[str]) -> GridRows:
        data, subset_indices = self.columns.data, np.zeros(len(self.columns.data), dtype=int)
        for name in self.subset_names:
            subset_indices *= len(self.axes[name].labels)
            subset_indices += self.columns.encode_values(name)
        copy_count = math.prod(self.shape[len(self.subset_names) :])
        _check_row_count(len(data) * copy_count, ["the observations", *self.axes])
        row_indices, copy_indices = np.divmod(np.arange(len(data) * copy_count), copy_count)
        cell_indices = subset_indices[row_indices] * copy_count + copy_indices
        frame = data[list(names)].iloc[row_indices].reset_index(drop=True)
        replaced_names = set(names) - set(self.subset_names)
        for name, values in self._build_cell_columns(replaced_names, cell_indices).items():
            frame[name] = values
        weights = 1 / np.bincount(cell_indices)[cell_indices]
        return GridRows(frame, self._build_weights(weights, cell_indices))


def build_product_index(labels: Mapping[str, pd.Index]) -> pd.Index:
    """Return every combination of `labels`, as a MultiIndex if there are several names."""
    if not labels:
        return pd.RangeIndex(1)
    index = pd.MultiIndex.from_product(list(labels.values()), names=list(labels))
    return index if len(labels) > 1 else index.get_level_values(0)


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


def _unravel_indices(indices: IndexArray, sizes: list[int]) -> list[IndexArray]:
    """As `np.unravel_index`, which is limited to 64 axes."""
    codes = []
    for size in reversed(sizes):
        indices, remainder = np.divmod(indices, size)
        codes.append(remainder)
    return codes[::-1]


def _check_row_count(row_count: int, names: list[str]) -> None:
    if row_count > _MAX_GRID_ROWS:
        raise ValueError(
            f"The grid of {format_list(names)} would have {row_count:,} rows, but the limit is "
            f"{_MAX_GRID_ROWS:,}. Use fewer columns in by=, or fewer values with at=."
        )
