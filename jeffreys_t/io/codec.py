"""Serialize labels, constants and columns as JSON and numeric arrays. Nothing here runs code."""

import datetime as dt
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, EnumType
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from jeffreys_t.design.allowlist import reject_zone_paths

# For each kind of dtype, the one that netCDF stores.
_STORAGE_DTYPES = {"b": np.int8, "f": np.float64, "m": np.int64, "M": np.int64}


class _TextFormat(NamedTuple):
    value_type: type
    to_text: Callable[[Any], str]
    from_text: Callable[[str], Any]


# These tags are part of the saved format: add to them, but never change one.
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_TEXT_FORMATS: dict[str, _TextFormat] = {
    "date": _TextFormat(dt.date, str, dt.date.fromisoformat),
    "time": _TextFormat(dt.time, str, dt.time.fromisoformat),
    "duration": _TextFormat(dt.timedelta, str, pd.Timedelta),
    "decimal": _TextFormat(Decimal, str, Decimal),
    "fraction": _TextFormat(Fraction, str, Fraction),
    "uuid": _TextFormat(UUID, str, UUID),
    "bytes": _TextFormat(bytes, bytes.hex, bytes.fromhex),
}


@dataclass(frozen=True)
class ValueCodec:
    """Represents a value as a JSON scalar or `[tag, *fields]`, with numeric arrays in `arrays`."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    context: Mapping[str, Any] = field(default_factory=dict)

    def serialize_value(self, value: Any) -> Any:
        """Convert `value` to JSON data; raise a TypeError if its type is not supported."""
        serialize_value = self.serialize_value
        match value:
            case Enum():
                return ["enum", type(value).__name__, value.name]
            case None | bool() | int() | float() | str():
                return value
            case _ if value is pd.NA or value is pd.NaT:
                return ["na" if value is pd.NA else "nat"]
            case np.datetime64() | np.timedelta64():
                return serialize_value(pd.Index([value])[0])
            case np.bool_() | np.integer() | np.floating():
                return value.item()
            case dt.datetime():
                return ["timestamp", value.isoformat(), _serialize_zone(value.tzinfo)]
            case pd.Period():
                return ["period", value.ordinal, value.freqstr]
            case pd.Interval():
                return ["interval", *map(serialize_value, (value.left, value.right)), value.closed]
            case range():
                return ["range", value.start, value.stop, value.step]
            case dict():
                return ["dict", *(serialize_value(item) for item in value.items())]
            case np.ndarray() if value.dtype.kind in "biufmM":
                name, kind = f"array_{len(self.arrays)}", value.dtype.kind
                self.arrays[name] = value if kind in "iu" else value.astype(_STORAGE_DTYPES[kind])
                return ["array", name, value.dtype.name]
            case np.ndarray():
                return ["objects", list(value.shape), *map(serialize_value, value.ravel().tolist())]
        for tag, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return [tag, *map(serialize_value, value)]
        for tag, text_format in _TEXT_FORMATS.items():
            if isinstance(value, text_format.value_type):
                return [tag, text_format.to_text(value)]
        raise TypeError(f"an object of type {type(value).__name__}")

    def serialize_column(self, column: pd.Series | pd.Index) -> list[Any]:
        """Convert `column` to JSON data that preserves its dtype."""
        serialize_value, dtype = self.serialize_value, column.dtype
        if isinstance(column, pd.MultiIndex):
            unnamed = column.set_names([None] * column.nlevels)  # A name may be an integer.
            levels = map(unnamed.get_level_values, range(column.nlevels))
            return ["levels", *map(self.serialize_column, levels)]
        if isinstance(column, pd.RangeIndex):
            return serialize_value(range(column.start, column.stop, column.step))
        if isinstance(dtype, pd.CategoricalDtype):
            categories = self.serialize_column(dtype.categories)
            codes = serialize_value(column.array.codes)
            return ["categorical", codes, categories, bool(dtype.ordered)]
        if isinstance(dtype, pd.DatetimeTZDtype):
            times = serialize_value(column.array.tz_convert(None).to_numpy())
            return ["zoned", times, _serialize_zone(dtype.tz)]
        if isinstance(dtype, np.dtype) and dtype.kind != "O":
            return serialize_value(column.to_numpy())
        indices, distinct = pd.factorize(column, use_na_sentinel=False)
        codes = serialize_value(indices.astype(np.int32))
        return ["coded", codes, str(dtype), *map(serialize_value, distinct)]

    def deserialize_value(self, serialized: Any) -> Any:
        """Invert `serialize_value` or `serialize_column`."""
        deserialize_value = self.deserialize_value
        match serialized:
            case None | bool() | int() | float() | str():
                return serialized
            case ["enum", str(name), str(member)]:
                if not isinstance(enum := self.context.get(name), EnumType):
                    raise ValueError(describe_missing_context([name]))
                return enum[member]
            case ["na" | "nat" as tag]:
                return pd.NA if tag == "na" else pd.NaT
            case ["timestamp", str(text), zone]:
                time = pd.Timestamp(text)
                return time if zone is None else time.tz_convert(_deserialize_zone(zone))
            case ["period", int(ordinal), str(frequency)]:
                return pd.Period(ordinal=ordinal, freq=frequency)
            case ["interval", left, right, closed]:
                return pd.Interval(deserialize_value(left), deserialize_value(right), closed)
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["dict", *items]:
                return dict(map(deserialize_value, items))
            case ["array", str(name), str(dtype)]:
                return self.arrays[name].astype(dtype)
            case ["objects", shape, *items]:
                return np.fromiter(map(deserialize_value, items), object).reshape(shape)
            case ["levels", *levels]:
                return pd.MultiIndex.from_arrays([deserialize_value(level) for level in levels])
            case ["categorical", codes, categories, ordered]:
                codes, categories = deserialize_value(codes), deserialize_value(categories)
                return pd.Categorical.from_codes(codes, categories, ordered)
            case ["zoned", times, zone]:
                utc_times = pd.DatetimeIndex(deserialize_value(times), tz="UTC")
                return utc_times.tz_convert(_deserialize_zone(zone))
            case ["coded", codes, str(dtype), *items]:
                labels = np.fromiter(map(deserialize_value, items), object)
                distinct = pd.Index(labels, dtype=object)  # It stays so if `dtype` is unavailable.
                with suppress(TypeError, ImportError, NotImplementedError):
                    distinct = distinct.astype(reject_zone_paths(dtype))
                return distinct.take(deserialize_value(codes))
            case [str(tag), *items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](map(deserialize_value, items))
            case [str(tag), str(text)] if tag in _TEXT_FORMATS:
                return _TEXT_FORMATS[tag].from_text(text)
        raise TypeError(f"{str(serialized)[:60]} is not a stored value")


def describe_missing_context(names: list[str]) -> str:
    example = ", ".join(f"{name!r}: {name}" for name in names)
    return (
        f"This fit uses {', '.join(names)}, which a file cannot hold, because loading never runs "
        f"code from it. If you trust that name, pass it: jt.load(path, context={{{example}}})."
    )


def _serialize_zone(zone: dt.tzinfo | None) -> str | float | None:
    """Return the IANA name of `zone`, or else its fixed offset in seconds."""
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo or pytz.
    name = name or getattr(zone, "_filename", "").partition("zoneinfo/")[2]  # dateutil.
    return name or (zone.utcoffset(None) or dt.timedelta()).total_seconds()


def _deserialize_zone(name: str | float) -> dt.tzinfo:
    return ZoneInfo(name) if isinstance(name, str) else dt.timezone(dt.timedelta(seconds=name))
