"""Write a DataTree to a netCDF file atomically, and read it back with the same attributes."""

import json
import os
import stat
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr

from jeffreys_t.io.schema import JSON_ATTRIBUTE

# xarray or HDF5 interprets these, and any name with a leading underscore such as `_FillValue`.
_RESERVED_ATTRIBUTES = {
    *("add_offset", "scale_factor", "missing_value", "calendar", "dtype", "coordinates", "bounds"),
    *("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", JSON_ATTRIBUTE),
}


def write_tree(tree: xr.DataTree, path: Path) -> None:
    """Replace `path` with a file that holds `tree`, or raise and leave it unchanged."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no directory {target.parent}.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}, which is a directory. Add a file name.")
    try:
        groups = {name: _encode_group(group) for name, group in tree.to_dict().items()}
        # The file is built in memory, because HDF5 crashes the interpreter after a failed write.
        content = xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf")
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"fit.idata holds something that netCDF cannot: {error}") from error
    try:
        _replace_file(target, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def read_tree(path: Path) -> xr.DataTree:
    with path.open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf", decode_cf=False) as tree:
                groups = tree.load().to_dict()
            return xr.DataTree.from_dict({k: _decode_group(group) for k, group in groups.items()})
        except MemoryError:
            raise
        except Exception as error:  # HDF5's errors are of many kinds.
            raise ValueError(
                f"{path} cannot be read as a saved fit: it is truncated, damaged, or not a "
                f"netCDF-4 file. Get a complete copy, or save the fit again. ({error})"
            ) from error


def _replace_file(target: Path, content: memoryview) -> None:
    """Write `content` to a temporary file that is never more readable than `target`; rename it."""
    status = target.stat() if target.exists() else None
    initial_mode = 0o666 if status is None else status.st_mode & 0o600
    temporary = target.with_name(f".{uuid4().hex}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=initial_mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if status is not None:
            _copy_permissions(status, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(status.st_mode)
    if path.stat().st_gid != status.st_gid:
        try:
            os.chown(path, -1, status.st_gid)
        except OSError:  # The group permissions must not pass to another group.
            mode &= ~stat.S_IRWXG
    path.chmod(mode)


def _encode_group(group: xr.Dataset) -> xr.Dataset:
    group = group.copy()
    group.attrs = _encode_attributes(group.attrs)
    for name, variable in group.variables.items():
        variable.attrs = _encode_attributes(variable.attrs, is_time=variable.dtype.kind in "mM")
        is_numeric = variable.dtype.kind in "biuf" and variable.ndim and variable.size
        # This also discards an encoding from another file, which may round or truncate values.
        variable.encoding = {"fletcher32": True} if is_numeric and name in group.data_vars else {}
    return group


def _decode_group(group: xr.Dataset) -> xr.Dataset:
    group, literal_attributes = group.copy(), {}
    for name, variable in group.variables.items():
        # A variable with a checksum is never scaled, masked or a date. Version 1 wrote the user's
        # CF attributes on it unescaped, so they must be hidden from the decoder.
        if variable.encoding.get("fletcher32"):
            literal_attributes[name] = {
                key: variable.attrs.pop(key)
                for key, value in list(variable.attrs.items())
                if not _is_added_by_xarray(key, value)
            }
    # Nanoseconds, the default unit, cannot represent a date before 1678.
    group = xr.decode_cf(group, decode_times=xr.coders.CFDatetimeCoder(time_unit="us")).load()
    group.attrs = _decode_attributes(group.attrs)
    for name, variable in group.variables.items():
        variable.attrs = _decode_attributes(variable.attrs | literal_attributes.get(name, {}))
    return group


def _is_added_by_xarray(name: Hashable, value: Any) -> bool:
    if name == "_FillValue":
        return bool(np.isnan(value))
    return name == "coordinates" or (name == "dtype" and value == "bool")


def _encode_attributes(attributes: Mapping[Any, Any], is_time: bool = False) -> dict[Any, Any]:
    """Move each attribute that netCDF or xarray would reject or alter into one JSON attribute."""
    native, escaped = dict(attributes), {}
    for name, value in attributes.items():
        is_reserved = name in _RESERVED_ATTRIBUTES or str(name).startswith("_")
        is_time_unit = name == "units" and (is_time or "since" in str(value))
        # netCDF has no nested, null or Boolean attribute, and drops the brackets of a short list.
        is_short_list = isinstance(value, list) and len(value) < 2
        if is_reserved or is_time_unit or is_short_list or isinstance(value, dict | bool | None):
            with suppress(TypeError):  # The writer then names the attribute that it cannot hold.
                escaped[name] = json.loads(json.dumps(value, default=_convert_numpy_value))
                del native[name]
    return native | ({JSON_ATTRIBUTE: json.dumps(escaped)} if escaped else {})


def _convert_numpy_value(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON cannot hold an object of type {type(value).__name__}.")
    return value.tolist()


def _decode_attributes(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    native = dict(attributes)
    escaped = json.loads(native.pop(JSON_ATTRIBUTE, "{}"))
    return native | escaped
