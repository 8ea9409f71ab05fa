"""The data columns of a fit as axes of a grid: which are factors, and the values that they take."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jeffreys_t.design import Design, LinearPredictor
from jeffreys_t.design.table import is_scalar
from jeffreys_t.design.variable import Variable
from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.stats.nesting import LevelCodes, Nesting, find_first_rows
from jeffreys_t.utils.messages import format_list, suggest_name
from jeffreys_t.utils.typing import IndexArray

_MAX_DEFAULT_VALUES = 12  # A numeric column with more values needs `at` to index a table.
_MAX_LISTED_NAMES = 20


class Axis(NamedTuple):
    """The `values` of one column in a grid, and their `labels` in a table."""

    values: pd.Series
    labels: pd.Index

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> Axis:
        values = list(values)
        return cls(pd.Series(values), pd.Index(values, tupleize_cols=False))


@dataclass(frozen=True, eq=False)
class GridColumns:
    """The columns that the location, the scale and the offset of `design` read.

    The first formula that reads a column decides whether it is a factor.
    """

    design: Design
    with_groups: bool = False  # Whether the grouping factors are columns too.
    with_all_formulas: bool = False  # Whether a later formula can make a column a factor.
    free_numbers: Collection[str] = ()  # Numbers that are never `parent_numbers`.

    @cached_property
    def for_all_formulas(self) -> GridColumns:
        """The same columns, with the factors that the scale and the group terms need."""
        return replace(self, with_all_formulas=True)

    @cached_property
    def predictors(self) -> list[LinearPredictor]:
        return [x for x in (self.design.encoding, self.design.scale_encoding) if x is not None]

    @cached_property
    def offset_name(self) -> str | None:
        """The column of `data` that holds the offset: its source column, or "offset"."""
        if self.design.observations.offset is None:
            return None
        is_taken = any("offset" in predictor.data for predictor in self.predictors)
        return self.design.argument_columns.get("offset", "(offset)" if is_taken else "offset")

    @cached_property
    def data(self) -> pd.DataFrame:
        """The training values, with a RangeIndex."""
        columns = {
            name: column.reset_index(drop=True)
            for predictor in self.predictors
            for name, column in predictor.data.items()
        }
        if self.offset_name is not None:
            columns.setdefault(self.offset_name, self.design.observations.offset)
        for term in self.design.observations.groups if self.with_groups else ():
            levels = pd.Categorical.from_codes(term.level_indices, term.levels)
            columns.setdefault(term.factor, levels)
        return pd.DataFrame(columns, pd.RangeIndex(self.design.observations.n), copy=False)

    @cached_property
    def factors(self) -> dict[str, Axis]:
        """The levels of the declared factors, and the observed values of `parent_numbers`."""
        return self._declared_factors | {x: self.list_values(x) for x in self.parent_numbers}

    @cached_property
    def parent_numbers(self) -> dict[str, str]:
        """Each number of the location that is constant within a factor of it, with that factor."""
        declared, names = self._declared_factors, list(self.design.encoding.data)
        numbers = [x for x in names if x not in declared and x not in self.free_numbers]
        return {y: x for x in names if x in declared for y in self._find_parents(x, numbers)}

    @cached_property
    def _declared_factors(self) -> dict[str, Axis]:
        """The levels of each column that is text or Boolean, or that the formula makes a factor."""
        if self.design.formula is None:  # The columns of a matrix are numbers, even if Boolean.
            return {}
        return {name: axis for name in self.data if (axis := self._find_levels(name))}

    @cached_property
    def group_names(self) -> list[str]:
        """The grouping factors that are in `factors` with all their levels, and not as bins."""
        terms = self.design.observations.groups if self.with_groups else ()
        sizes = {name: len(axis.labels) for name, axis in self.factors.items()}
        return list(dict.fromkeys(x.factor for x in terms if sizes.get(x.factor) == len(x.levels)))

    @cached_property
    def nesting(self) -> Nesting:
        """The nesting of `factors`. Other numbers are parents of grouping factors only."""
        parents = Nesting.from_codes({x: self.encode_values(x) for x in self.factors}).parents
        for name in self.group_names:
            parents[name] |= self._find_parents(name, [x for x in self.data if x not in parents])
        return Nesting(parents)

    def _find_parents(self, name: str, numbers: list[str]) -> LevelCodes:
        """Return the code at each level of `name` of the `numbers` that are constant in it."""
        first_rows = find_first_rows(codes := self.encode_values(name))
        rows = first_rows[codes]
        parents = (x for x in numbers if self.data[x].array.equals(self.data[x].array[rows]))
        return {x: pd.factorize(self.data[x])[0][first_rows] for x in parents}

    def select_nesting(self, names: Collection[str]) -> Nesting:
        """Return the nesting among `names` and the factors that an average weights."""
        predictors = self.predictors if self.with_all_formulas else self.predictors[:1]
        return self.nesting.omit_factors(
            set(self.factors).difference(names, *(x.data for x in predictors))
        )

    def decode_values(self, name: str, codes: IndexArray) -> pd.Series:
        """Return the values of the column `name` that have the `codes` of `nesting`."""
        factor = self.factors.get(name)
        values = self.data[name].drop_duplicates() if factor is None else factor.values
        return values.iloc[codes].reset_index(drop=True)

    def resolve_name(self, option: str, name: Any) -> str:
        """Return the column that `name` denotes. It may be written as in the formula: C(dose)."""
        if not isinstance(name, str):
            raise TypeError(f"{option} takes column names, not {type(name).__name__}.")
        if name in self.data:
            return name
        for column_name in self.factors:
            if any(name == x.label for x in self._list_discrete_variables(column_name)):
                return column_name
        names = list(self.data)
        grouping_names = {n for x in self.design.group_encodings for n in x.data_columns}
        hint = " Group effects are set to 0, which describes the population."
        raise ValueError(
            f"{option} names {name!r}, which is not a column of the model's population-level "
            f"terms.{hint if name in grouping_names else suggest_name(name, names)} Those columns "
            f"are: {format_list(map(repr, names), _MAX_LISTED_NAMES) or 'none'}."
        )

    def resolve_names(self, option: str, names: str | Iterable[str] | None) -> list[str]:
        """Apply `resolve_name` to one name, several or None."""
        listed: Any = [] if names is None else [names] if is_scalar(names) else names
        return [self.resolve_name(option, name) for name in listed]

    def read_at(
        self, index_names: list[str], at: Mapping[str, Any] | None
    ) -> tuple[dict[str, Axis], dict[str, Axis]]:
        """Split `at` into the axes that index a table, and the columns that it holds fixed."""
        if len(set(index_names)) < len(index_names):
            raise ValueError(f"A column is named twice in variable and by: {index_names}.")
        if not isinstance(at, Mapping | None):
            raise TypeError(
                'at must map column names to values, as in {"x": [0, 10]}, not be a '
                f"{type(at).__name__}."
            )
        axes: dict[str, Axis] = {}
        fixed: dict[str, Axis] = {}
        for key, values in (at or {}).items():
            name = self.resolve_name("at", key)
            axis = self._read_values(name, [values] if is_scalar(values) else list(values))
            (fixed if is_scalar(values) and name not in index_names else axes)[name] = axis
        return axes, fixed

    def list_values(self, name: str) -> Axis:
        """Return the levels of the factor `name`, or the few distinct values of a number."""
        if name in self._declared_factors:
            return self._declared_factors[name]
        values = self.data[name].drop_duplicates().sort_values()
        if len(values) > _MAX_DEFAULT_VALUES and name not in self.parent_numbers:
            quartiles = self.data[name].quantile([0.25, 0.5, 0.75], interpolation="nearest")
            example = quartiles.drop_duplicates()
            example = example.astype(str) if example.dtype.kind in "mM" else example
            raise ValueError(
                f"{name!r} is numeric, with {len(values):,} distinct values. Choose some, as in "
                f"at={{{name!r}: {example.tolist()}}}."
            )
        return Axis.from_values(values)

    def encode_values(self, name: str, column: pd.Series | None = None) -> IndexArray:
        """Return the index in `list_values(name)` of each observation, or of each of `column`."""
        values = self.list_values(name).values
        column = self.data[name] if column is None else column
        if column.isin(values).all():
            return pd.Index(values, dtype=object).get_indexer(column.astype(object))
        bins, observed_bins = (self._encode_discrete(name, x) for x in (values, column))
        return pd.MultiIndex.from_frame(bins).get_indexer(pd.MultiIndex.from_frame(observed_bins))

    def _read_values(self, name: str, values: list[Any]) -> Axis:
        """Validate the `values` that `at` gives the column `name`."""
        axis = Axis.from_values(values)
        if not values or axis.values.isna().any() or axis.labels.has_duplicates:
            raise ValueError(f"at needs distinct, non-missing values for {name!r}, not {values}.")
        dtype = self.data[name].dtype
        if dtype.kind in "mM":
            axis = Axis.from_values(axis.values.astype(dtype))
        if name in self.factors and axis.labels.isin(self.factors[name].labels).all():
            levels = self.factors[name]
            indices = levels.labels.astype(object).get_indexer(axis.labels.astype(object))
            return Axis(levels.values.iloc[indices].reset_index(drop=True), levels.labels[indices])
        if dtype.kind not in "biufmM" or name in self.parent_numbers:
            known = format_list(map(repr, self.factors[name].labels), _MAX_LISTED_NAMES)
            raise ValueError(f"at gives {name!r} the values {values}, but its levels are {known}.")
        is_finite = axis.values.dtype.kind in "biuf" and np.isfinite(axis.values).all()
        if not (is_finite or dtype.kind in "mM"):
            raise ValueError(f"at needs finite numbers for {name!r}, not {values}.")
        return axis

    @cached_property
    def _variables_by_column(self) -> dict[str, list[Variable]]:
        variables: dict[str, list[Variable]] = {name: [] for name in self.data}
        group_predictors = [x.encoding for x in self.design.group_encodings]
        for predictor in self.predictors + group_predictors * self.with_all_formulas:
            open_names = {x for x in variables if self.with_all_formulas or not variables[x]}
            for variable in predictor.variables.values():
                for name in open_names.intersection(variable.expression.columns.values()):
                    variables[name].append(variable)
        return variables

    def _list_discrete_variables(self, name: str) -> list[Variable]:
        """Return the factors and indicators that are functions of the column `name` alone."""
        return [
            variable
            for variable in self._variables_by_column[name]
            if (variable.levels is not None or variable.is_boolean)
            and len(variable.expression.columns) == 1
        ]

    def _encode_discrete(self, name: str, values: pd.Series) -> pd.DataFrame:
        """Return a column of level codes for each of `_list_discrete_variables(name)`."""
        codes = [
            variable.encode_rows({name: values}, values.index, self.data).ravel()
            for variable in self._list_discrete_variables(name)
        ]
        return pd.DataFrame(dict(enumerate(codes)))

    def _find_levels(self, name: str) -> Axis | None:
        """Return a value of `name` for each of its levels, or None if it is not a factor."""
        column, variables = self.data[name], self._list_discrete_variables(name)
        is_categorical = column.dtype.kind in "bO"
        if not (variables or is_categorical):
            return None
        values = column.drop_duplicates().sort_values(key=pd.Categorical, ignore_index=True)
        codes = self._encode_discrete(name, values)
        bins = combine_codes(codes.to_numpy(np.intp).T, len(values))
        indices = values.index.to_series().groupby(bins).quantile(interpolation="lower").to_numpy()
        if len(indices) == len(values):  # Each value is a level, in the order of the formula.
            return Axis.from_values(values[indices])
        if is_categorical:
            return Axis.from_values(values)
        if name == self.offset_name or len(variables) < len(self._variables_by_column[name]):
            return None
        # The column enters through bins only, and the middle value of a bin represents it.
        labels = values[indices]
        if len(variables) == 1:
            levels = pd.Index([False, True]) if variables[0].is_boolean else variables[0].levels
            labels = pd.Series(levels).iloc[codes[0][indices].astype(int)]
        return Axis(values[indices].reset_index(drop=True), Axis.from_values(labels).labels)
