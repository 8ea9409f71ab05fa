"""Save a fit as one netCDF file: the groups of `idata`, and a group that restores the fit.

docs/storage.md describes the format. It holds numbers and JSON only, so loading runs no code.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jeffreys_t.design.coordinates import build_obs_coordinate
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.guard import ProprietyReport
from jeffreys_t.io import schema
from jeffreys_t.io.codec import ValueCodec, describe_missing_context
from jeffreys_t.io.design import deserialize_design, serialize_design
from jeffreys_t.io.netcdf import read_tree, write_tree
from jeffreys_t.priors import Prior
from jeffreys_t.regression import Regression
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.specification.families import Family


def save_model(fit: FittedModel, path: str | os.PathLike[str]) -> None:
    """Implement `Fit.save`."""
    tree = fit.idata.copy()
    if schema.GROUP in tree:
        raise ValueError(
            f"The name {schema.GROUP!r} is reserved in a saved file. Rename it in fit.idata."
        )
    parts = {"design": serialize_design(fit.regression.design), "fit": _serialize_fit(fit)}
    tree[schema.GROUP] = xr.DataTree.from_dict(parts)
    checksum = _compute_checksum(parts)
    tree[schema.GROUP].attrs = {"format_version": schema.VERSION, "sha256": checksum}
    schema.check_group(tree.children[schema.GROUP])  # Never write a file that `load` would reject.
    write_tree(tree, Path(path).expanduser())


def load_model(
    path: str | os.PathLike[str], context: Mapping[str, Any] | None
) -> tuple[Regression, Draws, xr.DataTree]:
    """Read the regression, the draws and the inference data from the file at `path`."""
    if not isinstance(context, Mapping | None):
        raise TypeError('context= must map names to objects, as in context={"f": f}.')
    tree = read_tree(Path(path).expanduser())
    parts = _read_verified_parts(tree, path)
    with _report_format_errors(path):
        schema.check_group(tree.children[schema.GROUP])
    design = deserialize_design(parts["design"], context)
    with _report_format_errors(path):
        family, prior, report, draws = _deserialize_fit(parts["fit"], context or {})
    idata, regression = tree.drop_nodes(schema.GROUP), Regression(design, family, prior, report)
    if tree[schema.GROUP].attrs["format_version"] == 1:
        idata = _replace_obs_positions(idata, design.observations.index)
        names = regression.spec.parameter_names  # Version 1 also stored draws of a known ν.
        draws = replace(draws, values={name: draws[name] for name in names})
    return regression, draws, idata


@contextmanager
def _report_format_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or needs a newer jeffreys_t: {error!r}.") from error


def _replace_obs_positions(idata: xr.DataTree, index: pd.Index) -> xr.DataTree:
    """Migrate from version 1, in which `obs` held the positions of the fitted rows."""
    positions, labels = np.arange(len(index)), build_obs_coordinate(index)
    groups = idata.to_dict()
    for name, group in groups.items():
        is_positional = "obs" in group.indexes and np.array_equal(group["obs"], positions)
        # ArviZ reserves the prefix for new rows, which have always had their own labels.
        if is_positional and not name.startswith("/predictions"):
            groups[name] = group.assign_coords(obs=("obs", labels, group["obs"].attrs))
    return xr.DataTree.from_dict(groups)


def _serialize_fit(fit: FittedModel) -> xr.Dataset:
    prior, codec = fit.regression.prior, ValueCodec()
    stored_name = schema.PRIOR_NAMES.get(type(prior))
    record: dict[str, Any] = {
        "family": schema.FAMILY_KEYS[type(fit.spec.family)],
        "prior_class": stored_name or type(prior).__name__,
        "prior_is_ours": stored_name is not None,
    }
    for name, part, attributes in (
        ("prior", prior, schema.get_prior_fields(type(prior))),
        ("propriety", fit.propriety, schema.REPORT_FIELDS),
        ("draws", fit.draws, schema.DRAWS_FIELDS),
    ):
        try:
            record[name] = {
                key: codec.serialize_value(getattr(part, attribute))
                for key, attribute in attributes.items()
            }
        except TypeError as error:
            raise ValueError(f"The fit's {name} holds {error}, which cannot be saved.") from None
    record["draws"] |= {
        key: codec.serialize_value(fit.draws[name])
        for key, name in schema.PARAMETERS.items()
        if name in fit.draws.values
    }
    arrays = {  # Arrays share dimensions where they can, because each one is slow to write.
        name: ([f"axis_{j}_of_{size}" for j, size in enumerate(array.shape)], array)
        for name, array in codec.arrays.items()
    }
    return xr.Dataset(arrays, attrs={"fit": json.dumps(record)})


def _deserialize_fit(
    dataset: xr.Dataset, context: Mapping[str, Any]
) -> tuple[Family, Prior, ProprietyReport, Draws]:
    record = json.loads(dataset.attrs["fit"])
    codec = ValueCodec({str(k): array.to_numpy() for k, array in dataset.items()}, context)

    def deserialize_fields(name: str, attributes: Mapping[str, str]) -> dict[str, Any]:
        keys = (key for key in record[name] if key in attributes)
        return {attributes[key]: codec.deserialize_value(record[name][key]) for key in keys}

    name = record["prior_class"]
    prior_class = schema.PRIOR_CLASSES[name] if record["prior_is_ours"] else context.get(name)
    if not (isinstance(prior_class, type) and issubclass(prior_class, Prior)):
        raise ValueError(f"{describe_missing_context([name])} It must be the prior's class.")
    prior_fields = {key: key for key in record["prior"]} | schema.get_prior_fields(prior_class)
    prior = prior_class(**deserialize_fields("prior", prior_fields))
    draws_fields = deserialize_fields("draws", schema.DRAWS_FIELDS)
    if "method" not in draws_fields and (stats := draws_fields["stats"]):  # Version 3 added it.
        draws_fields["method"] = "independence" if "accepted" in stats else "nuts"
    return (
        schema.FAMILIES[record.get("family", "t")].from_prior(prior),
        prior,
        ProprietyReport(**deserialize_fields("propriety", schema.REPORT_FIELDS)),
        Draws(deserialize_fields("draws", schema.PARAMETERS), **draws_fields),
    )


def _compute_checksum(parts: Mapping[str, xr.Dataset]) -> str:
    """Hash the attributes and arrays of `parts`, because HDF5 does not detect a changed byte."""
    digest = hashlib.sha256()
    for _, dataset in sorted(parts.items()):
        for _, value in sorted(dataset.attrs.items()):
            digest.update(str(value).encode(errors="replace"))
        for _, array in sorted(dataset.variables.items()):
            digest.update(np.ascontiguousarray(array.values, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _read_verified_parts(tree: xr.DataTree, path: Any) -> dict[str, xr.Dataset]:
    """Return the package's subgroups of `tree`, after checking the version and checksum."""
    group = tree.children.get(schema.GROUP)
    if group is None or "format_version" not in group.attrs:
        raise ValueError(
            f"{path} is a netCDF file, but not one that fit.save wrote. If it holds ArviZ's "
            "groups alone, open it with arviz.from_netcdf."
        )
    version = group.attrs["format_version"]
    if not any(np.array_equal(version, supported) for supported in range(1, schema.VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, but this jeffreys_t reads versions up to "
            f"{schema.VERSION}. Upgrade jeffreys_t."
        )
    parts = {name: node.to_dataset(inherit=False) for name, node in group.children.items()}
    if parts.keys() != schema.PARTS or _compute_checksum(parts) != group.attrs.get("sha256"):
        raise ValueError(
            f"{path} is damaged: it does not match its checksum. Get a complete copy, or save the "
            "fit again."
        )
    return parts
