"""Censoring in the recorded units: `upper_bound=` and `event=` under the response's transform."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jeffreys_t.design.column_types import as_numbers, check_censored_text, convert_float32_column
from jeffreys_t.design.expression import Expression
from jeffreys_t.design.row_arguments import read_row_argument
from jeffreys_t.design.table import Columns, Table
from jeffreys_t.specification.observations import LEFT, RIGHT
from jeffreys_t.utils.messages import format_rows
from jeffreys_t.utils.typing import BoolArray, FloatArray

# A midpoint and a width resolve the limits only if the width is below this multiple of the spread.
_MAX_RELATIVE_WIDTH = 1e8


def read_bounds(
    response: Expression, upper_bound: Any, table: Table
) -> tuple[FloatArray, dict[str, pd.Series]]:
    """Return the recorded limits, of shape (2, rows), and a substitute for the response's column.

    An open limit is infinite. The substitute is missing only where both limits are open.
    """
    name, *other_names = set(response.columns.values())
    if other_names:
        raise ValueError(
            f"upper_bound= needs a response of one column, but {response.atom.label} has several. "
            "Compute a column for each limit first, or pass a baseline as offset=."
        )
    check_censored_text(table.get_column(name), name, table.index)
    bounds = np.repeat([[-np.inf], [np.inf]], table.n, axis=1)
    columns = {
        f"column {name!r}": table.get_column(name),
        "upper_bound=": read_row_argument("upper_bound", upper_bound, table),
    }
    for limits, (description, column) in zip(bounds, columns.items(), strict=True):
        if (mask := column.notna().to_numpy()).any():
            values = pd.Series(convert_float32_column(column[mask]).to_numpy()).infer_objects()
            limits[mask] = as_numbers(values, description, table.index[mask])
    lower, upper = bounds
    _reject_rows(
        (upper < lower) | np.isposinf(lower) | np.isneginf(upper),
        table.index,
        f"upper_bound= is below the lower bound {name!r}",
        "Pass equal bounds for a point observation, and NaN for an open limit.",
    )
    substitute = np.select(list(np.isfinite(bounds)), list(bounds), np.nan)
    return bounds, {name: pd.Series(substitute)}


def encode_bounds(
    response: Expression, recorded: FloatArray, arrays: Mapping[str, Any], index: pd.Index
) -> tuple[FloatArray, dict[str, Any]]:
    """Return `y` and the other fields of `Observations` that describe the limits `recorded`.

    The `resolution` and `censored` in `arrays` apply to the rows whose limits are equal.
    """
    lower, upper = _transform_bounds(response, recorded, index)
    _reject_rows(
        np.isinf(lower) & np.isinf(upper),
        index,
        f"{response.atom.label} has no finite limit, as with a lower bound of 0 under a logarithm "
        "and no upper bound,",
        "Remove those rows, or change the transform.",
    )
    has_bounds = lower < upper
    sides = np.select([np.isinf(lower), np.isinf(upper)], [LEFT, RIGHT], 0).astype(np.int8)
    lower, upper = np.where(sides == LEFT, upper, lower), np.where(sides == RIGHT, lower, upper)
    spread = np.ptp(np.quantile(np.unique([lower, upper]), [0.25, 0.75], method="lower"))
    _reject_rows(
        upper - lower > _MAX_RELATIVE_WIDTH * (spread or np.inf),
        index,
        f"The interval up to upper_bound= is over {_MAX_RELATIVE_WIDTH:g} times as wide as the "
        "spread of the other limits",
        "Pass NaN or infinity for an open limit.",
    )
    fields = {"has_bounds": has_bounds, "resolution": upper - lower, "censored": sides}
    for name, values in fields.items():
        if arrays.get(name) is not None:
            values[~has_bounds] = arrays[name][~has_bounds]
    return (lower + upper) / 2, {name: x if x.any() else None for name, x in fields.items()}


def find_response_direction(response: Expression, columns: Columns, y: FloatArray) -> int:
    """Return −1 if `y` decreases in the response's column, which reverses `event=`; else 1."""
    name, *other_names = set(response.columns.values())
    if other_names:  # The whole expression is the time, as in I(end - start).
        return 1
    steps = np.diff(y[columns[name].argsort().to_numpy()])
    if (is_decreasing := (steps < 0).any()) and (steps > 0).any():
        raise ValueError(
            f"event= needs a monotone response, but {response.atom.label} both rises and falls "
            f"in {name!r}. Pass censored=, which gives the side for the transformed response."
        )
    return -1 if is_decreasing else 1


def _transform_bounds(response: Expression, recorded: FloatArray, index: pd.Index) -> FloatArray:
    """Apply `response` to both limits in one call, so that a stateful transform has one state."""
    label, is_finite = response.atom.label, np.isfinite(recorded)
    distinct, inverse = np.unique(recorded[is_finite], return_inverse=True)
    try:
        columns = dict.fromkeys(response.columns.values(), pd.Series(distinct))
        values = np.asarray(response.evaluate_source(columns, {}), float).reshape(len(distinct))
    except Exception as error:
        raise ValueError(f"The response {label} cannot be evaluated: {error}") from error
    is_decreasing = values[-1] < values[0]
    bounds = -recorded if is_decreasing else recorded.copy()
    bounds[is_finite] = values[inverse]
    _reject_rows(
        np.isnan(bounds).any(axis=0),
        index,
        f"{label} is NaN at the lower bound or at upper_bound=",
        "Change the transform, or pass NaN for an open limit.",
    )
    if (values[1:] > values[:-1] if is_decreasing else values[1:] < values[:-1]).any():
        raise ValueError(
            f"upper_bound= needs a monotone response, such as log(y), but {label} both rises and "
            "falls over the limits. Compute a column for each transformed limit first."
        )
    return bounds[::-1] if is_decreasing else bounds


def _reject_rows(mask: BoolArray, index: pd.Index, cause: str, remedy: str) -> None:
    if mask.any():
        raise ValueError(f"{cause} in {format_rows(index, mask)}. {remedy}")
