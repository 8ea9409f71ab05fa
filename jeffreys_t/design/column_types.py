"""Validate and convert columns: float32, numbers, factor levels and numeric text."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from jeffreys_t.numerics.floats import widen_floats
from jeffreys_t.utils.messages import format_list, format_rows
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_NUMERAL_LEVELS = 12
_TEXT_SAMPLE_SIZE = 2_000
_NUMERAL = re.compile(r"\s*[-+−]?[$€£]?\s*(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?\s*%?\s*")
# A numeral that can label a class, as "<5", "6" and "7+" do.
_NUMERAL_LEVEL = re.compile(r"\s*([<>≤≥]=?\s*\d+|-?[\d.]*\d|\d+\s*(\+|-\s*\d+|or more))\s*")
_CENSORED_NUMERAL = re.compile(rf"\s*[<>≤≥]=?{_NUMERAL.pattern}")  # <20, >= 5.5
_INFERRED_FLOAT_TYPES = ("floating", "mixed-integer-float", "decimal")
_NARROW_TYPES = (np.float16, np.float32)


def convert_float32_column(column: pd.Series) -> pd.Series:
    """Replace float32 and float16 values, also among objects or categories, by their decimals."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.cat.categories
        if categories.dtype.kind == "f":
            return column.cat.rename_categories(widen_floats(categories.to_numpy()))
    elif column.dtype.type in _NARROW_TYPES:
        return pd.Series(widen_floats(column.to_numpy()), copy=False)
    elif column.dtype == object and not set(map(type, column)).isdisjoint(_NARROW_TYPES):
        return pd.Series([convert_float32_constant(value) for value in column], dtype=object)
    return column


def convert_float32_constant(value: Any) -> Any:
    """Widen a formula's constant as the columns are, so that `x >= cutoff` holds at equality."""
    if isinstance(value, _NARROW_TYPES):
        return float(str(value))
    if isinstance(value, np.ndarray) and value.dtype.type in _NARROW_TYPES:
        return widen_floats(value)
    if type(value) in (list, tuple):
        return type(value)(map(convert_float32_constant, value))
    return value


def normalize_column(column: pd.Series, description: str, index: pd.Index) -> pd.Series:
    """Convert a complete `column` to a NumPy dtype where one exists, and reject infinite values."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column
    if not isinstance(column.dtype, np.dtype | pd.StringDtype):
        column = pd.Series(column.to_numpy())
    if column.dtype == object:
        inferred_type = pd.api.types.infer_dtype(column)
        if inferred_type in _INFERRED_FLOAT_TYPES:
            column = column.astype(np.float64)
        elif inferred_type == "date":
            column = pd.to_datetime(column)
        elif inferred_type == "mixed" and not all(map(pd.api.types.is_hashable, column)):
            raise ValueError(
                f"There are lists or other containers in {description}. Give each row one value."
            )
        elif inferred_type != "string":
            column = column.infer_objects()
    if column.dtype.kind == "f" and (is_infinite := np.isinf(column.to_numpy())).any():
        raise ValueError(
            f"There are infinite values in {description}, in {format_rows(index, is_infinite)}. "
            "Correct or remove those rows."
        )
    return column


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def as_numbers(
    column: pd.Series, description: str, index: pd.Index, remedy: str = ""
) -> FloatArray:
    """Return a normalized `column` as float64, possibly a view; raise if it is not numeric."""
    if is_numeric(column):
        return np.asarray(column.to_numpy(), dtype=np.float64)
    if column.dtype.kind in "mM":
        raise ValueError(
            f"There are dates or times in {description}. Convert them to numbers in a unit that "
            "you choose, such as (date - start).dt.days, or make them a factor with C(...)."
        )
    if column.dtype.kind == "c":
        raise ValueError(f"There are complex numbers in {description}, which must be real.")
    is_text = pd.to_numeric(column.astype(str), errors="coerce").isna().to_numpy()
    if is_text.any():
        examples = format_list(map(repr, column[is_text].unique().tolist()), max_count=5)
        raise ValueError(
            f"There is text in {description}, which must be numeric: {examples} in "
            f"{format_rows(index, is_text)}. "
            f'Correct it, or make it missing with pd.to_numeric(..., errors="coerce").{remedy}'
        )
    raise ValueError(
        f"The numbers in {description} are stored as text or categories. "
        f"Convert them with pd.to_numeric.{remedy}"
    )


def check_censored_text(column: pd.Series, name: str, index: pd.Index) -> None:
    """Raise if the response column `name` has text such as "<20", with the code to convert it."""
    if column.dtype.kind != "O":
        return
    limits = [value for value in column.unique() if _CENSORED_NUMERAL.fullmatch(str(value))]
    if limits:
        raise ValueError(
            f"The response column {name!r} has censored values as text: "
            f"{format_list(map(repr, limits), max_count=5)} in "
            f"{format_rows(index, column.isin(limits).to_numpy())}. Removing those rows would bias "
            "the fit. Store each limit as a number, and its side in a column; with pandas:\n"
            f"    text = data[{name!r}].astype(str).str.strip()\n"
            '    sides = {"<": "left", "≤": "left", ">": "right", "≥": "right"}\n'
            '    data["side"] = text.str[0].map(sides).fillna("none")\n'
            f'    data[{name!r}] = pd.to_numeric(text.str.lstrip("<>≤≥= "))\n'
            'Then pass censored="side". Under a decreasing transform, swap "left" and "right".'
        ) from None


def is_numeric_text(column: pd.Series) -> bool:
    """Return whether `column` is mostly numerals as text, except a few levels like "1", "2+"."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    sample = Counter(map(str, column.array[:: max(len(column) // _TEXT_SAMPLE_SIZE, 1)].tolist()))
    numerals = [count for text, count in sample.items() if _NUMERAL.fullmatch(text)]
    if 2 * len(numerals) <= len(sample) and 2 * sum(numerals) <= sample.total():
        return False
    labels = column.unique()
    if len(labels) > min(_MAX_NUMERAL_LEVELS, len(column) / 2):
        return True
    return not all(isinstance(text, str) and _NUMERAL_LEVEL.fullmatch(text) for text in labels)


def cast_to_training_dtype(
    column: pd.Series, training: pd.Series, description: str, index: pd.Index
) -> pd.Series:
    """Convert `column` to the type of the `training` column, on which transforms may depend."""
    if isinstance(training.dtype, pd.CategoricalDtype):
        if not column.isin(training.cat.categories).all():
            observed_levels = training.cat.remove_unused_categories().cat.categories
            encode_levels(column, observed_levels.astype(object), description, index)
        return column.astype(object).astype(training.dtype)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    column = normalize_column(column, description, index)
    if is_numeric(training):
        numbers = as_numbers(column, description, index)
        if training.dtype.kind == "b" and np.isin(numbers, (0, 1)).all():
            return column.astype(bool)
        if training.dtype.kind != "b" and column.dtype.kind == "b":
            return column.astype(np.float64)
    elif all(isinstance(c.dtype, pd.DatetimeTZDtype) for c in (training, column)):
        return column.dt.tz_convert(training.dt.tz)
    elif training.dtype.kind == "O" and column.dtype.kind != "O":
        return column.astype(object)
    return column


def encode_levels(labels: Any, levels: pd.Index, description: str, index: pd.Index) -> IndexArray:
    """Return the index in `levels` of each of `labels`; raise for an unknown level."""
    codes, distinct = pd.factorize(labels if isinstance(labels, pd.Series) else np.ravel(labels))
    distinct = pd.Index(distinct).astype(object)
    positions = levels.get_indexer(distinct)
    if (positions < 0).any():
        raise ValueError(
            f"There is an unknown level in {description}: "
            f"{format_list(map(repr, distinct[positions < 0]))} "
            f"({format_rows(index, positions[codes] < 0)}). "
            f"The known levels are {format_list(map(repr, levels), max_count=20)}."
        )
    return positions[codes]
