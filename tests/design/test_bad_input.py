"""The error for each invalid input names its cause, and a similar valid input is accepted."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from jeffreys_t.design import build_design


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ X", r"no column 'X'\. Did you mean 'x'\?"),
        ("y ~ np.log(flga)", r"no column 'flga'\. Did you mean 'flag'\?"),
        ("yy ~ x", "no column 'yy'"),
        ("y ~ . - q", "no column 'q'"),
        ("y ~ x.real", r"write I\(x\.real\)"),
        ("y ~ lg(x)", r"calls lg.*Did you mean 'log'"),
        ("y ~ factor(k)", r"A factor is C\("),
        ("x + z", 'needs a response, "~" and terms'),
        ("y + z ~ x", "one response"),
        ("y ~ x +", "cannot be read"),
        ("y ~ 0", "no terms"),
        ("y ~ x^2", r"write I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"written \*\*, not \^"),
        ("y ~ 2 * x", r"I\(2 \* x\)"),
        ("y ~ x + offset(z)", "argument offset="),
        ("y ~ log(k)", r"log\(k\) is NaN or infinite in rows 0, 4, 8"),
        ("log(k) ~ x", r"log\(k\) is NaN or infinite in rows 0, 4, 8"),
        ("y ~ I(1e200 * x):I(1e200 * z)", "overflows"),
        ("y ~ poly(k, 4)", "degree must be below 4"),
        ("y ~ I(1)", "reads no column"),
        ("y ~ I(x[:3])", "3 values for 24 rows"),
        ("y ~ C(g, Treatment('q'))", "are invalid for its levels 'a', 'b', 'c'"),
        ("y ~ C(g, 'sum')", "must be a matrix"),
        ("y ~ C(x > 0)", "only one level"),
        ("g ~ x", "text in the response g"),
    ],
)
def test_invalid_formula_is_rejected(data, formula, message):
    with pytest.raises(ValueError, match=message):
        build_design(formula, data)


def test_name_with_operators_requires_backticks(data):
    with pytest.raises(ValueError, match="write `a/b`"):
        build_design("y ~ a/b", data.rename(columns={"x": "a/b"}))


@pytest.mark.parametrize("right_side", ["x", "scale(x)", "poly(x, 2) + g"])
@pytest.mark.parametrize("dtype", ["float64", "Float64", object])
def test_missing_value_is_rejected_or_dropped_by_position(data, right_side, dtype):
    data = data.astype({"x": dtype}).set_axis(["p", "q", "r"] * 8)
    data.iloc[4, 1] = None
    with pytest.raises(ValueError, match=r"column 'x' has 1 \(row q\).*missing=\"drop\""):
        build_design(f"y ~ {right_side}", data)
    weights, row_mask = np.arange(1.0, 25), np.arange(24) != 4
    design = build_design(f"y ~ {right_side}", data, missing="drop", weights=weights)
    observations = design.observations
    assert design.n_dropped == 1
    assert_array_equal(
        observations.X, build_design(f"y ~ {right_side}", data[row_mask]).observations.X
    )
    assert_array_equal(
        [observations.y, observations.weights], [data.y[row_mask], weights[row_mask]]
    )
    assert observations.index.equals(data.index[row_mask])


def test_nan_null_and_masked_values_are_missing(data):
    x = data.x.to_numpy().copy()
    x[3] = np.nan
    unmasked_nan = pd.arrays.FloatingArray(x, np.zeros(24, bool))  # NaN, but not marked as NA.
    columns = (
        unmasked_nan,
        pl.Series(x),
        pl.Series(x).fill_nan(None),
        np.ma.masked_equal(data.k, 3),
    )
    for column in columns:
        with pytest.raises(ValueError, match=r"missing: column 'x' has \d \(rows? 3"):
            build_design("y ~ x", {"y": data.y, "x": column})
    with pytest.raises(ValueError, match=r"missing: column 'x2' has 1 \(row 3\)"):
        build_design(np.c_[data.z, x], data.y)


def test_missing_values_matter_only_in_used_columns(data):
    data["empty"] = np.nan
    assert build_design("y ~ x", data).n_dropped == 0
    with pytest.raises(ValueError, match="'empty' has no values at all"):
        build_design("y ~ x + empty", data, missing="drop")


@pytest.mark.parametrize("name", ["x", "y", "z"])
def test_infinite_value_is_never_dropped(data, name):
    data.loc[7, name] = -np.inf
    with pytest.raises(ValueError, match=r"infinite values in .* row 7"):
        build_design("y ~ x", data, offset="z", missing="drop")
    with pytest.raises(ValueError, match=r"infinite values in .* row 7"):
        build_design(data[["x", "z"]].to_numpy(), data.y)


@pytest.mark.parametrize("right_side", ["v", "np.log(v)", "I(v * 2)", "v:g"])
@pytest.mark.parametrize("text", ["n/a", "1,5", "", "."])
@pytest.mark.parametrize("source", ["x", "k"])
def test_text_among_numbers_does_not_become_a_factor(data, right_side, text, source):
    numbers = (data[source] + 1).astype(object)
    for column in (numbers, numbers.astype(str)):
        column[5] = text
        with pytest.raises(ValueError, match=f"text in column 'v'.*{text!r} in row 5"):
            build_design(f"y ~ {right_side}", data.assign(v=column))


def test_numbers_stored_as_text_are_rejected(data):
    with pytest.raises(ValueError, match="text in column 'v'"):
        build_design("y ~ v", data.assign(v=data.x.astype(str).where(data.k == 0, "n/a")))
    with pytest.raises(ValueError, match=r"stored as text.*write C\("):
        build_design("y ~ v", data.assign(v=data.x.astype(str)))


@pytest.mark.parametrize(
    ("right_side", "levels"),
    [("v", ["4", "6", "8"]), ("v", ["1", "2", "3+"]), ("C(v)", ["1", "2", "?"])],
)
def test_few_numeral_levels_form_a_factor(data, right_side, levels):
    assert build_design(f"y ~ {right_side}", data.assign(v=levels * 8)).observations.p == 3


@pytest.mark.parametrize(
    ("column", "message"),
    [(pd.date_range("2020", periods=24), "dates"), ([1j] * 24, "complex"), ([[1]] * 24, "lists")],
)
def test_unsupported_column_type_is_rejected(data, column, message):
    with pytest.raises(ValueError, match=f"{message}.* in column 'v'"):
        build_design("y ~ v", data.assign(v=column))


@pytest.mark.parametrize(
    ("formula_or_X", "data_or_y", "message"),
    [
        ("y ~ x", {"y": [1, 2, 3], "x": [1, 2]}, "'x' has 2 values, but the data have 3 rows"),
        ("y ~ x", pd.DataFrame({"x": [], "y": []}), "empty"),
        ("y ~ x", {}, "empty"),
        ("y ~ x", pd.DataFrame([[1, 2, 3]], columns=list("xxy")), "several columns named 'x'"),
        ("y ~ x", pl.LazyFrame({"x": [1]}), r"\.collect\(\)"),
        ("y ~ Intercept", {"y": [1, 2], "Intercept": [1, 3]}, "named 'Intercept'"),
        (np.eye(3), [1, 2], "y has 2 values, but the data have 3 rows"),
        (np.eye(3), np.eye(3), "y must be one column"),
        (np.empty((0, 2)), [], "empty"),
        ([[1, 2], [3]], [1, 2], "unequal lengths"),
        ([[1, "a"], [2, 3]], [1, 2], "text in column 'x2'.*use a formula"),
        (pd.Series([1, 2]), pd.Series([1, 2], index=[1, 0]), "different index"),
        (pd.DataFrame({"x": [1]}), "y ~ x", "formula and then its data"),
    ],
)
def test_invalid_data_shape_is_rejected(formula_or_X, data_or_y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_design(formula_or_X, data_or_y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "dorp"}, "Did you mean 'drop'"),
        ({"intercept": "no"}, "True or False"),
        ({"weights": "w"}, "names no column"),
        ({"weights": "k"}, "positive, but are not in rows 0, 4"),
        ({"weights": [1, 2]}, "weights= has 2 values"),
        ({"offset": "g"}, "text in offset="),
        ({"offset": pd.Series(0.0, range(23, -1, -1))}, "different index"),
        ({"resolution": -1}, "negative"),
        ({"resolution": True}, "not a Boolean option"),
        ({"censored": "flag"}, '"none", "left" or "right"'),
    ],
)
def test_invalid_argument_is_rejected(data, options, message):
    with pytest.raises(ValueError, match=message):
        build_design("y ~ x", data, **options)


def test_valid_row_arguments_are_accepted(data):
    sides = ["left", "none", "Right"] * 8
    observations = build_design(
        "y ~ x", data, resolution=np.array(0.5), censored=sides
    ).observations
    assert_array_equal(observations.resolution, np.full(24, 0.5))
    assert_array_equal(observations.censored, [-1, 0, 1] * 8)
    assert build_design("y ~ x", data, censored=["none"] * 24).observations.censored is None


def test_row_values_from_context_are_rejected(data):
    with pytest.raises(ValueError, match="from outside the data"):
        build_design("y ~ I(x * w)", data, context={"w": data.z})
    with pytest.raises(ValueError, match="no column 'w'"):
        build_design("y ~ np.log(w)", data, context={"w": np.ones(24)})


@pytest.mark.parametrize(
    ("right_side", "n", "message"),
    [
        ("x + id", 20_000, "id has 20,000 levels"),
        ("C(a):C(b)", 20_000, r"C\(a\) has 1,900 levels and C\(b\) has 7"),
        ("C(a)", 300_000, "500,000,000 cells"),
        ("poly(x, 5000)", 20_000, "2,000 columns"),
    ],
)
def test_oversized_matrix_is_rejected_before_allocation(right_side, n, message):
    k = np.arange(n)
    frame = pd.DataFrame({"y": k / 2, "x": k / 3, "a": k % 1900, "b": k % 7})
    if "id" in right_side:
        frame["id"] = [f"row{j}" for j in k]
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        build_design(f"y ~ {right_side}", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def test_oversized_interaction_is_rejected_before_expansion():
    frame = pd.DataFrame(np.eye(40)).add_prefix("v")
    with pytest.raises(ValueError, match="more than 2,000 terms"):
        build_design("v0 ~ .**9", frame)
