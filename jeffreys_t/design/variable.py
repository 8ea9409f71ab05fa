"""Fit the encoder of one variable of a formula, and apply it to new data."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jeffreys_t.design.allowlist import FactorSpec
from jeffreys_t.design.column_types import (
    as_numbers,
    check_censored_text,
    encode_levels,
    is_numeric,
    is_numeric_text,
    normalize_column,
)
from jeffreys_t.design.expression import Expression, States
from jeffreys_t.design.table import Columns, as_series
from jeffreys_t.utils.messages import format_rows
from jeffreys_t.utils.typing import FloatArray, IndexArray

_REFERENCE_ROW_COUNT = 256
_RELATIVE_TOLERANCE = 1e-10
_ABSOLUTE_TOLERANCE = 1e-12  # Its unit is the median magnitude of the variable.
_FACTOR_REMEDY = " If these are the levels of a factor, write C(...)."


class _Evaluation(NamedTuple):
    """The values of a variable: a numeric matrix, or labels with the arguments of any C(...)."""

    values: FloatArray | pd.Series
    suffixes: tuple[str, ...] = ("",)
    spans_intercept: bool = False
    factor_spec: FactorSpec | None = None
    is_boolean: bool = False


class ReferenceRows(NamedTuple):
    """Training rows on which a variable is re-evaluated, to detect dependence between rows."""

    row_indices: IndexArray  # The extremes of the variable and its columns, then a regular sample.
    extreme_count: int
    values: np.ndarray  # The variable's numbers or level codes in those rows.


@dataclass(frozen=True, eq=False)
class Variable:
    """A factor if it has `levels`; otherwise numbers, with a column for each of `suffixes`."""

    expression: Expression
    states: States
    suffixes: tuple[str, ...]
    spans_intercept: bool
    is_boolean: bool
    levels: pd.Index | None = None
    contrasts: Contrasts | None = None
    reference: ReferenceRows | None = None  # None for an untransformed column.

    @property
    def label(self) -> str:
        return self.expression.atom.label

    @property
    def is_categorical(self) -> bool:
        return self.levels is not None or self.is_boolean

    @property
    def width(self) -> int:
        return len(self.suffixes if self.levels is None else self.levels)

    def encode_rows(self, columns: Columns, index: pd.Index, training: pd.DataFrame) -> np.ndarray:
        """Return the numbers or level codes of new `columns`, given the `training` columns."""
        if self.reference is None:
            return self._compute_values(columns, index)
        row_indices, extreme_count, expected = self.reference
        sample = {x: training[x].iloc[row_indices] for x in self.expression.columns.values()}
        tolerance = _ABSOLUTE_TOLERANCE * np.median(np.abs(expected), axis=0)
        for j in range(extreme_count):  # The row is repeated, as some functions squeeze one row.
            alone = {name: column.iloc[[j, j]] for name, column in sample.items()}
            self._check_values(alone, expected[[j, j]], tolerance)
        values = self._compute_values(columns, index)
        joined = {name: pd.concat([column, columns[name]]) for name, column in sample.items()}
        self._check_values(joined, np.concatenate([expected, values]), tolerance)
        return values

    def _compute_values(self, columns: Columns, index: pd.Index) -> np.ndarray:
        evaluation = _evaluate_variable(self.expression, columns, index, deepcopy(self.states))
        return self._encode_evaluation(evaluation, index)

    def _encode_evaluation(self, evaluation: _Evaluation, index: pd.Index) -> np.ndarray:
        values = evaluation.values
        if self.levels is not None:
            labels = values[:, 0].astype(bool) if evaluation.is_boolean else values
            return encode_levels(labels, self.levels, self.expression.description, index)
        if isinstance(values, pd.Series):
            values = as_numbers(values, self.label, index)[:, None]
        return _require_finite(values, self.expression, index)

    def _check_values(self, columns: Columns, expected: np.ndarray, tolerance: Any) -> None:
        """Raise unless `columns` evaluate to `expected`, whichever other rows are present."""
        columns = {name: column.reset_index(drop=True) for name, column in columns.items()}
        with suppress(ValueError):
            actual = self._compute_values(columns, pd.RangeIndex(len(expected)))
            has_shape = actual.shape == expected.shape
            if has_shape and np.allclose(actual, expected, _RELATIVE_TOLERANCE, tolerance):
                return
        raise ValueError(
            f"The value of {self.label} for a row depends on the other rows, or has changed "
            "since the fit, so it is undefined for new rows. Use center(x), scale(x), poly or bs, "
            "which store statistics of the training data, or compute the term as a column."
        )


def fit_variable(
    expression: Expression, columns: Columns, index: pd.Index, boolean_as_factor: bool = False
) -> tuple[Variable, np.ndarray]:
    """Return the fitted variable, and its training values or level codes."""
    states: States = {}
    evaluation = _evaluate_variable(expression, columns, index, states)
    labels, suffixes, spans_intercept, factor_spec, is_boolean = evaluation
    variable = Variable(expression, states, suffixes, spans_intercept, is_boolean)
    if boolean_as_factor:
        labels = pd.Series(labels[:, 0].astype(bool))
    if isinstance(labels, pd.Series):
        if factor_spec is None and is_numeric_text(labels):
            _check_numeric_text(expression, columns, index)
            as_numbers(labels, expression.description, index, _FACTOR_REMEDY)
        factor_spec = factor_spec or FactorSpec(labels)
        levels = find_levels(labels, factor_spec.levels)
        contrasts = _resolve_contrasts(factor_spec.contrasts, expression.description)
        variable = replace(variable, spans_intercept=True, levels=levels, contrasts=contrasts)
    values = variable._encode_evaluation(evaluation, index)
    if not expression.atom.is_column:
        inputs = (columns[name] for name in expression.columns.values())
        variable = replace(variable, reference=_select_reference_rows(values, inputs))
    return variable, values


def _select_reference_rows(values: np.ndarray, columns: Iterable[pd.Series]) -> ReferenceRows:
    n = len(values)
    ranked = [values.reshape(n, -1)[:, 0], *(c.to_numpy() for c in columns if is_numeric(c))]
    extremes = {row for column in ranked for row in (column.argmin(), column.argmax())}
    row_indices = np.array([*extremes, *range(0, n, -(-n // _REFERENCE_ROW_COUNT))])
    return ReferenceRows(row_indices, len(extremes), values[row_indices])


def evaluate_response(expression: Expression, columns: Columns, index: pd.Index) -> FloatArray:
    try:
        values = _evaluate_variable(expression, columns, index, {}).values
        if isinstance(values, pd.Series):
            values = as_numbers(values, f"the response {expression.atom.label}", index)[:, None]
    except ValueError:
        for name in expression.columns.values():
            check_censored_text(columns[name], name, index)
        raise
    if values.shape[1] != 1:
        raise ValueError(f"The response {expression.atom.label} must be one column.")
    return _require_finite(values, expression, index)[:, 0].astype(np.float64)


def _evaluate_variable(
    expression: Expression, columns: Columns, index: pd.Index, states: States
) -> _Evaluation:
    label = expression.atom.label
    try:
        result = expression.evaluate_source(columns, states)
    except Exception as error:
        _check_numeric_text(expression, columns, index)
        hint = " A power is written **, not ^." if " ^ " in expression.source else ""
        raise ValueError(f"The term {label} cannot be evaluated: {error}{hint}") from error
    evaluated = _convert_result(result, expression, index)
    if len(evaluated.values) != len(index):
        raise ValueError(
            f"The term {label} gives {len(evaluated.values):,} values for {len(index):,} rows. "
            "It must give one value for each row, from that row alone."
        )
    return evaluated


def _convert_result(result: Any, expression: Expression, index: pd.Index) -> _Evaluation:
    """Convert the `result` of an expression to numeric columns or labels."""
    description = expression.description
    if isinstance(result, FactorSpec):
        labels = _require_complete(as_series(result.values, description), description, index)
        return _Evaluation(labels, factor_spec=result)
    if isinstance(result, FactorValues):
        metadata = result.__formulaic_metadata__
        evaluated = _convert_result(result.__wrapped__, expression, index)
        suffixes = tuple(f"[{name}]" for name in metadata.column_names or ()) or evaluated.suffixes
        return evaluated._replace(suffixes=suffixes, spans_intercept=metadata.spans_intercept)
    if isinstance(result, np.ndarray) and result.ndim == 2 and result.shape[1] > 1:
        result = dict(enumerate(result.T))
    if isinstance(result, Mapping | pd.DataFrame):
        matrix = np.column_stack([np.asarray(result[key], dtype=np.float64) for key in result])
        return _Evaluation(matrix, tuple(f"[{key}]" for key in result))
    column = result if expression.atom.is_column else as_series(result, description)
    if column.dtype.kind == "O" and not expression.atom.is_column:
        column = _require_complete(column, description, index)
    if column.dtype.kind == "O":
        return _Evaluation(column)
    if expression.atom.is_column and is_numeric(column):
        numbers = column.to_numpy()  # They are cast to float64 when the matrix is filled.
    else:
        numbers = as_numbers(column, description, index)
    return _Evaluation(numbers[:, None], is_boolean=column.dtype.kind == "b")


def _check_numeric_text(expression: Expression, columns: Columns, index: pd.Index) -> None:
    """Raise if a column that `expression` reads has numbers stored as text."""
    for name in expression.columns.values():
        if is_numeric_text(columns[name]):
            as_numbers(columns[name], f"column {name!r}", index, _FACTOR_REMEDY)


def _require_complete(column: pd.Series, description: str, index: pd.Index) -> pd.Series:
    if len(column) != len(index):
        return column  # The caller reports it.
    if (missing_mask := column.isna().to_numpy()).any():
        raise ValueError(
            f"There is no value of {description} in {format_rows(index, missing_mask)}."
        )
    return normalize_column(column, description, index)


def _require_finite(numbers: FloatArray, expression: Expression, index: pd.Index) -> FloatArray:
    if not expression.atom.is_column and not np.isfinite(numbers).all():
        rows = format_rows(index, ~np.isfinite(numbers).all(axis=1))
        raise ValueError(
            f"The term {expression.atom.label} is NaN or infinite in {rows}, as after the log of "
            "zero or a division by zero. Change the transform, or remove those rows."
        )
    return numbers


def find_levels(labels: pd.Series, order: Any = None) -> pd.Index:
    """Return the observed levels, in the requested `order`, in category order, or sorted."""
    if isinstance(labels.dtype, pd.CategoricalDtype):
        present = labels.cat.categories[np.unique(labels.array.codes)]
    else:
        present = pd.Categorical(labels.unique()).categories
    present = present.astype(object)
    if order is None:
        return present
    requested = pd.Index(list(order), dtype=object).unique()
    return requested[requested.isin(present)]


def _resolve_contrasts(contrasts: Any, description: str) -> Contrasts:
    if contrasts is None:
        return TreatmentContrasts()
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    if isinstance(contrasts, Contrasts):
        return contrasts
    if isinstance(contrasts, dict) or np.ndim(contrasts) == 2:
        return CustomContrasts(contrasts)
    raise ValueError(
        f"The contrasts in {description} must be a matrix with a row for each level, or one of the "
        f"built-in Treatment, Sum, Helmert, Diff and Poly; not {contrasts!r}."
    )
