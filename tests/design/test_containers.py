"""Labels, category order and integers survive each kind of container."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jeffreys_t.design import build_design


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("container", ["table", "pandas", "array"])
def test_arrow_dictionary_keeps_its_order(container, ordered):
    size = pd.Categorical(["S", "L", None, "M"] * 3, ["S", "M", "L"], ordered)
    table = pa.table({"size": size, "y": np.arange(12.0)})
    table = pa.concat_tables([table[:5], table[5:]])
    data = {
        "table": table,
        "pandas": table.to_pandas(types_mapper=pd.ArrowDtype),
        "array": {"size": pa.array(size), "y": table["y"]},
    }[container]
    design = build_design("y ~ size", data, missing="drop")
    assert design.observations.terms == ("Intercept", "size[T.M]", "size[T.L]")
    assert_array_equal(design.encode({"size": table["size"][:2]}).X, [[1, 0, 0], [1, 0, 1]])


@pytest.mark.parametrize(
    "convert",
    [
        pl.Series,
        pa.array,
        lambda values: pd.Series(values, dtype="int64[pyarrow]"),
        lambda values: np.ma.masked_equal([value or 0 for value in values], 0),
    ],
)
def test_integers_with_nulls_stay_exact(convert):
    first = 2**55
    data = {"id": convert([first, None, first + 1, first + 2]), "y": np.arange(4.0)}
    terms = build_design("y ~ C(id)", data, missing="drop").observations.terms
    assert terms[1:] == (f"C(id)[T.{first + 1}]", f"C(id)[T.{first + 2}]")


@pytest.mark.parametrize("labels", [["a", "b"], [1, 0], [0.5, 1.5], [("t", 1), ("t", 2)]])
def test_series_row_is_matched_by_label(data, labels):
    X = data[["x", "z"]].set_axis(pd.Index(labels), axis=1)
    design = build_design(X, data.y)
    assert_array_equal(design.encode(X.iloc[3].iloc[::-1]).X, design.observations.X[3:4])
    with pytest.raises(ValueError, match="no column"):
        design.encode(pd.Series({"p": 1.0, "q": 2.0}))


def test_series_without_labels_to_match_is_read_by_position(data):
    X = data[["x", "z"]]
    assert_array_equal(build_design(X, data.y).encode(pd.Series([3, 4])).X, [[1, 3, 4]])
    design = build_design(X.to_numpy(), data.y)
    assert_array_equal(design.encode(X.iloc[0]).X, design.observations.X[:1])


def test_series_is_a_column_for_one_predictor(data):
    X = pd.DataFrame({0: data.x})
    design = build_design(X, data.y)
    assert_array_equal(design.encode(X[0]).X, design.observations.X)
    assert_array_equal(design.encode(X.iloc[2]).X, design.observations.X[2:3])
    with pytest.raises(ValueError, match="no column '0'"):
        design.encode(data.z)
