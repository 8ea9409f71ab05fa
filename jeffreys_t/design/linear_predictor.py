"""The terms of one formula and their design matrix, on the training data and on new data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import pandas as pd

from jeffreys_t.design.blocks import Block, VariableValues, build_blocks, needs_boolean_factors
from jeffreys_t.design.column_types import cast_to_training_dtype
from jeffreys_t.design.empty_cells import Crossing, drop_empty_cells
from jeffreys_t.design.expression import Expression, list_column_names
from jeffreys_t.design.formula import Atom, Term
from jeffreys_t.design.limits import check_size
from jeffreys_t.design.table import Columns
from jeffreys_t.design.variable import Variable, fit_variable
from jeffreys_t.utils.messages import format_list, format_rows
from jeffreys_t.utils.typing import FloatArray

CHUNK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The right side of a formula, with the transform states, levels and contrasts of training.

    It is independent of the response, and of the parameter that it predicts.
    """

    terms: tuple[Term, ...]
    variables: dict[Atom, Variable]
    blocks: list[Block]  # They are in the order of `terms`.
    crossings: list[Crossing]
    coefficient_names: tuple[str, ...]
    data: pd.DataFrame = field(default_factory=pd.DataFrame)  # The training columns that it reads.

    @property
    def term_slices(self) -> dict[Term, slice]:
        """The columns of the design matrix that each term contributes.

        A term also holds the columns of any lower-order term that the formula omits.
        """
        widths = dict.fromkeys(self.terms, 0)
        for block in self.blocks:
            widths[block.term] += len(block.names)
        bounds = pairwise(accumulate(widths.values(), initial=0))
        return {term: slice(*pair) for term, pair in zip(self.terms, bounds, strict=True)}

    def list_data_columns(self, term: Term) -> list[str]:
        """Return the names of the columns of `data` that `term` reads."""
        return list_column_names(self.variables[atom].expression for atom in term)

    def get_factor_levels(self, term: Term) -> dict[Atom, pd.Index]:
        """Return the levels of each categorical variable of `term`."""
        return {a: levels for a in term if (levels := self.variables[a].levels) is not None}

    def build_matrix(self, columns: Columns, index: pd.Index) -> FloatArray:
        """Return the design matrix of new `columns`, which must have no missing values."""
        check_size(len(index), len(self.coefficient_names), "Pass the new rows in several batches.")
        columns = {
            name: cast_to_training_dtype(columns[name], training, f"column {name!r}", index)
            for name, training in self.data.items()
        }
        values = {a: v.encode_rows(columns, index, self.data) for a, v in self.variables.items()}
        for crossing in self.crossings:
            crossing.check_cells(values, self.variables, index)
        return _fill_matrix(self, values, index)

    def with_training_data(self, columns: Columns, index: pd.Index, X: FloatArray) -> Self:
        """Set `data` to copies of `columns`, or views of `X`, which becomes read-only."""
        X.flags.writeable = False
        positions = {name: j for j, name in enumerate(self.coefficient_names)}
        main_effects = {x[0].label for x in self.terms if len(x) == 1 and x[0].is_column}
        transformed = self.list_data_columns(tuple(x for x in self.variables if not x.is_column))
        arrays = {}
        for name in self.list_data_columns(tuple(self.variables)):
            dtype = columns[name].dtype
            # A term such as C(k) depends on the dtype of k, so a view may not change it.
            can_cast = dtype == np.float64 or (dtype.kind in "iuf" and name not in transformed)
            is_view = name in main_effects and can_cast
            arrays[name] = X[:, positions[name]] if is_view else columns[name].copy()
        data = pd.DataFrame(arrays, index=pd.RangeIndex(len(index)), copy=False)
        data.index = index
        return replace(self, data=data)


def fit_linear_predictor(
    terms: Sequence[Term],
    expressions: Mapping[Atom, Expression],
    columns: Columns,
    index: pd.Index,
    *,
    allow_boolean_factors: bool = True,
    column_limit: tuple[int, str] | None = None,
) -> tuple[LinearPredictor, FloatArray]:
    """Fit the encoding of `terms` to the training `columns`; return it with its design matrix.

    `column_limit` is a maximum number of columns, with the subject of its error message.
    """
    variables, values = {}, {}
    for atom in dict.fromkeys(atom for term in terms for atom in term):
        variables[atom], values[atom] = fit_variable(expressions[atom], columns, index)
    if allow_boolean_factors and needs_boolean_factors(terms, variables):
        for atom in [atom for atom, variable in variables.items() if variable.is_boolean]:
            variables[atom], values[atom] = fit_variable(
                expressions[atom], columns, index, boolean_as_factor=True
            )
    blocks = build_blocks(terms, variables, len(index))
    blocks, crossings = drop_empty_cells(blocks, variables, values)
    names = tuple(name for block in blocks for name in block.names)
    if column_limit and len(names) > column_limit[0]:
        raise ValueError(
            f"{column_limit[1]} has {len(names):,} columns, but the limit is {column_limit[0]}. "
            "Use fewer terms, or factors with fewer levels."
        )
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"Several coefficients would be named {format_list(map(repr, duplicates))}. "
            "Rename the column or the levels that give that name."
        )
    predictor = LinearPredictor(tuple(terms), variables, blocks, crossings, names)
    X = _fill_matrix(predictor, values, index)
    return predictor.with_training_data(columns, index, X), X


def _fill_matrix(predictor: LinearPredictor, values: VariableValues, index: pd.Index) -> FloatArray:
    """Fill the design matrix in chunks of rows, so that no temporary array is large."""
    names, blocks = predictor.coefficient_names, predictor.blocks
    X = np.empty((len(index), len(names)))
    stops = list(accumulate(len(block.names) for block in blocks))
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(X), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            for block, stop in zip(blocks, stops, strict=True):
                X[chunk, stop - len(block.names) : stop] = block.compute_columns(values, chunk)
    if any(len(term) > 1 for term in predictor.terms) and not np.isfinite(X).all():
        is_finite = np.isfinite(X)
        raise ValueError(
            f"The product {names[is_finite.all(axis=0).argmin()]} overflows in "
            f"{format_rows(index, ~is_finite.all(axis=1))}. Rescale its variables."
        )
    return X
