"""The arguments that give each row a value: weights, offset, resolution, censored and event."""

from typing import Any

import numpy as np
import pandas as pd

from jeffreys_t.design.column_types import as_numbers, normalize_column
from jeffreys_t.design.table import Table, is_scalar
from jeffreys_t.observations import LEFT, RIGHT
from jeffreys_t.utils.messages import format_list, format_rows
from jeffreys_t.utils.typing import FloatArray

_SIDES = {"none": 0, "left": LEFT, "right": RIGHT}


def read_row_argument(option: str, argument: Any, table: Table) -> pd.Series:
    """Read `argument` as a column name, an array, or a scalar to broadcast."""
    if isinstance(argument, str):
        if argument not in table.names:
            raise ValueError(
                f"{option}={argument!r} names no column. Pass a value for each row, or one of "
                f"the columns {format_list(map(repr, table.names), max_count=20)}."
            )
        return table.get_column(argument)
    if isinstance(argument, bool):
        raise ValueError(
            f"{option}={argument} is not a Boolean option. Pass a column's name or an array."
        )
    return table.align_column(
        np.full(table.n, argument) if is_scalar(argument) else argument, f"{option}="
    )


def validate_row_argument(option: str, column: pd.Series, index: pd.Index) -> Any:
    """Validate the complete `column` of `option`, and return it as a new array."""
    if option == "censored":
        return _parse_censoring(column, index)
    if option == "event":
        return _convert_event(column, index)
    description = f"{option}="
    values: FloatArray = as_numbers(
        normalize_column(column, description, index), description, index
    ).copy()
    if option == "weights" and (is_invalid := values <= 0).any():
        raise ValueError(
            f"Weights must be positive, but are not in {format_rows(index, is_invalid)}. "
            "To give a row no weight, remove it."
        )
    if option == "resolution" and (is_invalid := values < 0).any():
        raise ValueError(
            "The resolution is the width of a recorded interval, 0 for an exact value, "
            f"but it is negative in {format_rows(index, is_invalid)}."
        )
    return values


def _parse_censoring(column: pd.Series, index: pd.Index) -> np.ndarray | None:
    """Convert "none", "left" and "right" to censoring sides, or None if no row is censored."""
    codes, distinct = pd.factorize(column)
    labels = [str(label).strip().casefold() for label in distinct]
    is_unknown = np.array([label not in _SIDES for label in labels])
    if is_unknown.any():
        raise ValueError(
            'censored= must hold "none", "left" or "right", but it has '
            f"{format_list(map(repr, distinct[is_unknown].tolist()), max_count=5)} in "
            f"{format_rows(index, is_unknown[codes])}. "
            "For a status that is True or 1 where the event was observed, as a death is, pass "
            "event=status instead of censored=. Only where True or 1 marks a censored row, pass "
            'censored=np.where(is_censored, "right", "none"), or "left" for a detection limit.'
        )
    sides = np.array([_SIDES[label] for label in labels], dtype=np.int8)[codes]
    return sides if sides.any() else None


def _convert_event(column: pd.Series, index: pd.Index) -> np.ndarray | None:
    """Convert an event indicator to censoring sides, or None if every event was observed."""
    codes, distinct = pd.factorize(column)
    statuses = distinct.tolist()
    is_invalid = np.array([status not in (0, 1) for status in statuses])
    if is_invalid.any():
        if set(statuses) <= {1, 2}:
            advice = "If 1 is censored and 2 is the event, as in R's Surv, pass event=status == 2"
        else:
            advice = "Pass event=status == value, with the value that marks an observed event"
        raise ValueError(
            "event= must be True or 1 where the event was observed, and False or 0 where the "
            f"response is right-censored, but it has "
            f"{format_list(map(repr, statuses), max_count=5)}, "
            f"with other values in {format_rows(index, is_invalid[codes])}. {advice}, after "
            "removing any rows whose status is missing."
        )
    sides = np.array([0 if status else RIGHT for status in statuses], dtype=np.int8)[codes]
    return sides if sides.any() else None
