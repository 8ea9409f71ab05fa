"""The coordinates of every xarray result and PyMC model."""

import datetime as dt

import numpy as np
import pandas as pd

from jeffreys_t.specification.group_terms import list_correlation_labels, list_sd_labels
from jeffreys_t.specification.observations import Observations


def build_obs_coordinate(index: pd.Index) -> pd.Index:
    """Return the labels of `index`, duplicates included, in a dtype that netCDF and PyMC accept.

    Numbers, strings, durations and dates without a time zone keep their values. Any other label,
    such as a tuple or a period, becomes its `str`. Positions are never substituted: xarray would
    align them with the labels of other rows.
    """
    if not _has_numeric_dtype(index):
        labels = index.tolist()
        index = pd.Index(labels, tupleize_cols=False)  # This infers the dtype from the values.
        if all(type(label) is dt.date for label in labels):
            index = pd.Index(np.array(labels, dtype="datetime64[D]"))
        if not _has_numeric_dtype(index):
            # HDF5 strings cannot contain NUL.
            index = pd.Index([str(label).replace("\0", r"\0") for label in labels], dtype=object)
    return pd.Index(index.to_numpy(), dtype=index.dtype, name="obs", copy=True)


def _has_numeric_dtype(index: pd.Index) -> bool:
    return isinstance(index.dtype, np.dtype) and index.dtype.kind in "biufmM"


def list_coordinates(observations: Observations) -> dict[str, list[str]]:
    """Return the labels along the dim of each vector parameter."""
    groups = observations.groups
    return {
        "term": list(observations.terms),
        "scale_term": list(observations.scale_terms),
        "group_column": list_sd_labels(groups),
        "group_pair": list_correlation_labels(groups),
        "group_effect": [
            f"{column} | {term.factor}[{level}]"
            for term in groups
            for level in term.levels
            for column in term.column_names
        ],
    }
