"""float32 and float64 of the same decimals give the same design."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import jeffreys_t as jt
from jeffreys_t.design import build_design
from jeffreys_t.io.design import deserialize_design, serialize_design
from jeffreys_t.numerics.floats import widen_floats

CONVERTERS = {
    "numpy": lambda values: values,
    "big-endian": lambda values: values.astype(">f4"),
    "masked": np.ma.masked_invalid,
    "list": list,
    "pandas": pd.Series,
    "nullable": lambda values: pd.Series(values, dtype="Float32"),
    "sparse": pd.arrays.SparseArray,
    "pandas arrow": lambda values: pd.Series(values, dtype="float32[pyarrow]"),
    "polars": lambda values: pl.Series(values, nan_to_null=True),
    "arrow": pa.array,
}


def generate_decimals(seed, names):
    """Return 30 positive values of up to 6 significant digits for each name."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.integers(1, 10 ** rng.integers(3, 7), 30) / 10.0 ** rng.integers(1, 9)
        for name in names
    }


def test_widen_floats_matches_shortest_repr():
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, dtype=np.uint32)
    for values in (bits.view(np.float32), (2.0 ** np.arange(-149, 128)).astype(np.float32)):
        assert_array_equal(widen_floats(values), [float(str(value)) for value in values])


def test_widen_floats_round_trips_every_float16():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_array_equal(widen_floats(values).astype(np.float16), values)
    assert_array_equal(widen_floats(np.float16([[0.1, 2.7], [31.4, 0]]).T), [[0.1, 31.4], [2.7, 0]])


def test_widen_floats_does_not_copy_float64():
    values = np.float32([0.1]).astype(np.float64)
    assert widen_floats(values) is values


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("container", CONVERTERS)
def test_float32_columns_give_the_float64_design(container, seed):
    wide = generate_decimals(seed, ["y", "x", "z", "w", "o", "r"])
    wide["x"][0] = np.nan
    narrow = {name: CONVERTERS[container](np.float32(values)) for name, values in wide.items()}
    expected, actual = (
        build_design(
            "y ~ x * log(z)", data, weights="w", offset=data["o"], resolution="r", missing="drop"
        )
        for data in (wide, narrow)
    )
    for name in ("X", "y", "weights", "offset", "resolution"):
        assert_array_equal(getattr(actual.observations, name), getattr(expected.observations, name))
    new = {name: CONVERTERS[container](np.float32(values[1:])) for name, values in wide.items()}
    for design in (expected, deserialize_design(serialize_design(actual))):
        rows = design.encode(new, offset="o")
        for name in ("X", "weights", "offset"):
            assert_array_equal(getattr(rows, name), getattr(expected.observations, name))


@pytest.mark.parametrize("convert", [np.asarray, list, pd.DataFrame, pl.DataFrame])
def test_float32_matrix_gives_the_float64_design(convert):
    y, *columns = generate_decimals(5, "yab").values()
    X = np.column_stack(columns)
    rows = build_design(convert(np.float32(X)), np.float32(y), offset=np.float32(0.1)).observations
    assert_array_equal(rows.X[:, 1:], X)
    assert_array_equal(rows.y, y)
    assert_array_equal(rows.offset, 0.1)


def test_float32_levels_and_constants_match_the_columns():
    dose = np.float32([0.1, 0.3, 0.7] * 3)
    data = pd.DataFrame({"y": range(9), "dose": dose, "group": pd.Categorical(dose), "id": "a"})
    assert build_design("y ~ group", data).observations.terms[1] == "group[T.0.3]"
    assert_array_equal(build_design("y ~ C(dose)", data).encode(data.iloc[1]).X, [[1, 1, 0]])
    design = build_design("y ~ I(dose >= cutoff)", data, context={"cutoff": dose[1]})
    assert_array_equal(design.observations.X[:, 1], [0, 1, 1] * 3)


def test_guard_finds_ties_in_float32():
    x = np.arange(40) / 10
    y = np.round(0.7 + 1.3 * x, 2)
    y[::4] += np.random.default_rng(0).normal(size=10).round(3)
    assert jt.check_propriety(np.float32(x), np.float32(y)).n_exact == 30


@pytest.mark.parametrize("seed", range(10))
def test_combination_computed_in_float32_is_collinear(seed):
    rng = np.random.default_rng(seed)
    a, b, c, y = np.float32(rng.normal(rng.choice([0, 50]), size=(4, rng.choice([12, 500]))))
    a, b = (a.round(2), b.round(2)) if seed % 2 else (a, b)
    data = {"y": y, "a": a, "b": b, "c": c, "total": a / 3 - b}
    with pytest.raises(ValueError, match=r"total is collinear with a, b, to within .* float32"):
        build_design("y ~ a + c + b + total", data)
    data["total"] += np.float32(rng.normal(0, 1e-3, len(y)))
    assert build_design("y ~ a + c + b + total", data).observations.p == 5


def test_ill_conditioned_float32_columns_are_accepted():
    rng = np.random.default_rng(0)
    year = np.float32(2001 + np.arange(30) % 5)
    a, b, y = np.float32(rng.normal(size=(3, 30)))
    data = {"y": y, "year": year, "square": year**2, "a": a, "b": b, "latitude": 51.5 + a / 1e5}
    assert build_design("y ~ year + square + b + latitude", data).observations.p == 5
    a[3] = b[3] = 1e8  # A fill value in both columns.
    assert build_design("y ~ a + b", data).observations.p == 3


@pytest.mark.parametrize("column_count", [2, 5, 30])
def test_float32_proportions_get_no_intercept(column_count):
    rng = np.random.default_rng(column_count)
    amounts, y = rng.gamma(2, size=(90, column_count)).astype("float32"), rng.normal(size=90)
    proportions = amounts / amounts.sum(axis=1, keepdims=True)
    assert build_design(proportions, y).observations.p == column_count
    assert build_design(proportions[:, 1:], y).observations.terms[0] == "Intercept"
