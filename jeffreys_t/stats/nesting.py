"""Nesting in the data: each level of a nested factor occurs with only one level of its parent."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

type LevelCodes = dict[str, IndexArray]  # For each column, the index of its level in each row.


def find_first_rows(codes: IndexArray) -> IndexArray:
    """Return the index of the first row with each of `codes`."""
    return np.unique(codes, return_index=True)[1]


def find_constant_columns(columns: IndexArray, level_codes: IndexArray) -> IndexArray:
    """Return the indices of `columns`, shaped (columns, rows), that are constant in each level."""
    indices, first_rows = np.arange(len(columns)), find_first_rows(level_codes)[level_codes]
    for rows in iter_row_slices(len(level_codes), max(1, len(columns))):
        is_equal = columns[indices, rows] == columns[np.ix_(indices, first_rows[rows])]
        indices = indices[is_equal.all(axis=1)]
    return indices


class LevelRanges(NamedTuple):
    """Row i is compatible with `counts[i]` successive entries of `levels`, from `starts[i]`."""

    levels: IndexArray
    starts: IndexArray
    counts: IndexArray

    def expand_rows(self) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Return the row, the level and the weight within that row, for each compatible pair.

        A row that is compatible with no level gets an arbitrary one, with the weight NaN.
        """
        repeats = self.counts.clip(min=1)
        row_indices = np.repeat(np.arange(len(repeats)), repeats)
        offsets = (self.starts - repeats.cumsum() + repeats)[row_indices]
        levels = self.levels.take(offsets + np.arange(len(row_indices)), mode="clip")
        return row_indices, levels, np.where(self.counts, 1 / repeats, np.nan)[row_indices]


@dataclass(frozen=True, eq=False)
class Nesting:
    """The parents of each factor, with the parent's level at each level of the factor.

    The parents of a parent are included. Two factors that relabel each other are both parents.
    """

    parents: dict[str, LevelCodes]

    @classmethod
    def from_codes(cls, codes: LevelCodes) -> Self:
        names, columns, parents = list(codes), np.array(list(codes.values())), {}
        for name, level_codes in codes.items():
            indices = find_constant_columns(columns, level_codes)
            first_rows = find_first_rows(level_codes)
            parents[name] = {names[j]: columns[j, first_rows] for j in indices if names[j] != name}
        return cls(parents)

    @cached_property
    def nested_names(self) -> set[str]:
        """The factors that have a parent, and those parents."""
        return self.add_parent_names([name for name, parents in self.parents.items() if parents])

    def omit_factors(self, names: Collection[str]) -> Nesting:
        """Return the nesting among the columns other than `names`."""
        return Nesting(
            {
                name: {parent: codes for parent, codes in parents.items() if parent not in names}
                for name, parents in self.parents.items()
                if name not in names
            }
        )

    def add_parent_names(self, names: Collection[str]) -> set[str]:
        """Return `names` with their parents."""
        return set(names).union(*(self.parents.get(name, ()) for name in names))

    def list_related(self, names: Collection[str]) -> set[str]:
        """Return `names`, their parents, the factors nested in those, and their other parents."""
        lineage = self.add_parent_names(names)
        nested_names = [name for name, parents in self.parents.items() if lineage & set(parents)]
        return lineage | self.add_parent_names(nested_names)

    def add_parent_codes(self, codes: Mapping[str, IndexArray]) -> LevelCodes:
        """Return `codes` with the levels of the parents that it lacks."""
        parent_codes = {
            parent: parent_levels[level_codes]
            for name, level_codes in codes.items()
            for parent, parent_levels in self.parents.get(name, {}).items()
        }
        return parent_codes | dict(codes)

    def match_levels(self, codes: Mapping[str, IndexArray], row_count: int) -> BoolArray:
        """Mark the rows in which `codes`, and the parents that they imply, agree with the data."""
        codes, row_mask = self.add_parent_codes(codes), np.ones(row_count, dtype=bool)
        for name, level_codes in codes.items():
            for parent, parent_levels in self.parents.get(name, {}).items():
                row_mask &= parent_levels[level_codes] == codes[parent]
        return row_mask

    def find_levels(
        self, name: str, level_count: int, codes: LevelCodes, row_count: int
    ) -> LevelRanges:
        """Return the levels of the factor `name` within the parents in each row of `codes`."""
        parents = self.parents.get(name, {})
        columns = [np.append(parents[x], codes[x]) for x in parents if x in codes]
        level_keys, row_keys = np.split(
            combine_codes(columns, level_count + row_count), [level_count]
        )
        levels = np.argsort(level_keys, kind="stable")
        starts, stops = (level_keys[levels].searchsorted(row_keys, x) for x in ("left", "right"))
        return LevelRanges(levels, starts, stops - starts)
