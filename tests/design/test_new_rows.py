"""New rows are encoded as in training and independently of each other, or rejected."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jeffreys_t.design import build_design

CONTEXT = {"hinge": lambda v, at: np.maximum(v - at, 0), "knot": 1.5}


@pytest.mark.parametrize(
    "right_side",
    [
        "1",
        "center(x) * g + scale(z) + flag",
        "poly(x, 3):h + bs(z, df=5)",
        "cr(x, df=3) + cc(z, df=3, constraints='center')",
        "C(k, Helmert) + C(g, levels=['c', 'b', 'a']) + I(~flag)",
        "hinge(x, knot) + scale(hinge(z, 0)) + I(center(x) * center(z))",
        "pd.cut(x, [0, knot, 3]) + np.where(z > 0, 'up', 'down')",
    ],
)
def test_single_row_is_encoded_as_in_training(data, right_side):
    design = build_design(f"y ~ {right_side}", data, context=CONTEXT)
    X, new = design.observations.X, data.drop(columns="y")
    assert_allclose(design.encode(new[::-1]).X, X[::-1], atol=1e-14)
    for row in (0, 7, 23):
        assert_allclose(design.encode(new.iloc[[row]]).X, X[[row]], atol=1e-14)


def test_transforms_use_the_training_rows_statistics(data):
    X = build_design("y ~ center(x) + scale(z)", data).encode({"x": [10], "z": [-7]}).X
    assert_allclose(X, [[1, 10 - data.x.mean(), (-7 - data.z.mean()) / data.z.std()]])


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I(x / x.max())",
        "I(x > x.median())",
        "I(x.clip(upper=x.quantile(0.999)))",
        "I(x.rank())",
        "I(x.shift().fillna(0))",
        "I(x.groupby(g).transform('mean'))",
        "I(g.astype('category').cat.codes)",
        "pd.cut(x, 3)",
        "pd.qcut(x, 3)",
    ],
)
def test_row_dependent_term_fits_but_rejects_new_rows(term):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"y": 0.0, "x": rng.normal(size=3000), "g": list("abc") * 1000})
    design = build_design(f"y ~ {term}", frame)
    for new in (frame[:1], frame[:2990]):
        with pytest.raises(ValueError, match="depends on the other rows"):
            design.encode(new)


def test_constants_are_copied_and_a_changed_function_is_detected(data):
    edges, settings = [0, 1.5, 3], {"power": 2}
    context = {"edges": edges, "raise_to_power": lambda v: v ** settings["power"]}
    design = build_design("y ~ pd.cut(x, edges) + raise_to_power(x)", data, context=context)
    edges[1] = 1.1
    assert_array_equal(design.encode(data).X, design.observations.X)
    settings["power"] = 3
    with pytest.raises(ValueError, match=r"raise_to_power\(x\).*has changed since the fit"):
        design.encode(data)


@pytest.mark.parametrize("right_side", ["g", "C(g)", "x:g"])
@pytest.mark.parametrize("level", ["unused", "new"])
@pytest.mark.parametrize("dtype", [object, pd.CategoricalDtype(["a", "unused", "b", "c"])])
def test_unknown_level_error_lists_the_training_levels(data, right_side, level, dtype):
    design = build_design(f"y ~ {right_side}", data.astype({"g": dtype}))
    with pytest.raises(ValueError, match=rf"g.: '{level}' \(row 1\).*levels are 'a', 'b', 'c'\."):
        design.encode({"g": ["a", level], "x": 1})


def test_row_in_an_empty_cell_is_rejected(data):
    in_empty_cell = (data.g == "a") & (data.h == "v")
    assert build_design("y ~ g + h", data[~in_empty_cell]).encode(data).X.shape == (24, 4)
    with pytest.raises(ValueError, match=r"No training row has g = 'a' and h = 'v'.*rows 3, 9"):
        build_design("y ~ g * h", data[~in_empty_cell]).encode(data)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"z": [1]}, "no column 'x'"),
        ({"x": []}, "no rows"),
        ({"x": [1, None]}, r"missing: column 'x' has 1 \(row 1\)"),
        ({"x": [1, np.inf]}, "infinite values in column 'x', in row 1"),
        ({"x": [1, "n/a"]}, "text in column 'x'"),
        ({"x": [1, -1]}, "NaN or infinite in row 1"),
    ],
)
def test_invalid_new_row_is_never_dropped(data, new, message):
    with pytest.raises(ValueError, match=message):
        build_design("y ~ log(x)", data).encode(new)


def test_new_rows_keep_their_order_and_labels(data):
    design = build_design("y ~ center(x) + g", data)
    rows = design.encode(data.iloc[[5, 2, 5]].set_axis(["q", "p", "q"]))
    assert rows.index.tolist() == ["q", "p", "q"]
    assert_array_equal(rows.X, design.observations.X[[5, 2, 5]])
    row = design.encode(data.iloc[5])
    assert row.index.tolist() == [5]
    assert_array_equal(row.X, design.observations.X[[5]])


def test_new_times_are_read_in_the_training_zone(data):
    data["t"] = pd.date_range("2020", periods=24, freq="h", tz="Asia/Tokyo")
    X = build_design("y ~ I(t.dt.hour)", data).encode({"t": data.t.dt.tz_convert("UTC")}).X
    assert_array_equal(X[:, 1], np.arange(24))


def test_new_rows_for_arrays(data):
    unnamed = build_design(data[["x", "z"]].to_numpy(), data.y)
    named = build_design(data[["x", "z"]], data.y)
    for design in (unnamed, named):
        assert_array_equal(design.encode([[2, 3], [4, 5]]).X, [[1, 2, 3], [1, 4, 5]])
        assert_array_equal(design.encode([2, 3]).X, [[1, 2, 3]])
        with pytest.raises(ValueError, match="has 3 columns, but the fit's X had 2"):
            design.encode(np.eye(3))
    for new in ({"z": 3, "x": 2}, pd.Series({"z": 3, "x": 2})):
        assert_array_equal(named.encode(new).X, [[1, 2, 3]])
    assert_array_equal(build_design(data.x, data.y).encode(7).X, [[1, 7]])


def test_weights_and_offset_default_to_the_training_columns(data):
    design = build_design("y ~ k", data, weights="x", offset="z")
    rows = design.encode(data)
    assert_array_equal([rows.weights, rows.offset], [data.x, data.z])
    rows = design.encode({"k": [1, 2]}, offset=3)
    assert rows.weights is None
    assert_array_equal(rows.offset, [3, 3])
    with pytest.raises(ValueError, match="need offset=, or a column 'z'"):
        design.encode({"k": [1]})


def test_design_can_be_pickled(data):
    design = build_design("y ~ scale(x) + bs(z, df=4) + C(g, Sum) * h", data, context={"np": np})
    assert_array_equal(pickle.loads(pickle.dumps(design)).encode(data).X, design.observations.X)


def test_raw_polynomial_encodes_a_single_row(data):
    design = build_design("y ~ poly(x, 3, raw=True)", data)
    assert design.encode({"x": 2}).X.tolist() == [[1, 2, 4, 8]]
