"""The matrix that a formula or arrays give, against formulaic, patsy and plain NumPy."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import matrix_rank
from numpy.testing import assert_allclose, assert_array_equal

from jeffreys_t.design import build_design
from tests.datasets import load

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PATSY_VARIABLES = [
    "x",
    "np.log(z)",
    "I(x ** 2)",
    "center(z)",
    "g",
    "C(h, Sum)",
    "C(k)",
    "bs(x, df=4)",
]


def generate_formulas(atoms):
    term = st.lists(st.sampled_from(atoms), min_size=1, max_size=3, unique=True).map(":".join)
    right_side = st.lists(term, min_size=1, max_size=4).map(" + ".join)
    return st.tuples(right_side, st.sampled_from(["", " - 1"])).map("".join)


def simulate_factorial_data(seed, cell_fraction=1.0):
    """Simulate eight rows in each cell of g × h × k, or in a random fraction of the cells."""
    rng = np.random.default_rng(seed)
    cells = pd.MultiIndex.from_product([list("bca"), list("uv"), [3, 1, 2]], names=list("ghk"))
    frame = cells[rng.random(18) < cell_fraction].repeat(8).to_frame(index=False)
    return frame.assign(**{name: rng.uniform(1, 3, len(frame)) for name in "xyz"})


def build_matrix(right_side, frame, **options):
    return build_design(f"y ~ {right_side}", frame, **options).observations.X


def assert_same_span(actual, expected):
    assert (
        matrix_rank(actual) == matrix_rank(expected) == matrix_rank(np.hstack([actual, expected]))
    )


@seeded
@given(generate_formulas([*PATSY_VARIABLES, "poly(z, 2)", "scale(x)"]))
def test_names_and_values_match_formulaic(right_side):
    frame = simulate_factorial_data(0)
    observations = build_design(f"y ~ {right_side}", frame).observations
    expected = formulaic.model_matrix(right_side, frame)
    assert observations.terms == tuple(expected.columns)
    assert_allclose(observations.X, expected.to_numpy(float), atol=1e-13)


@seeded
@given(generate_formulas(PATSY_VARIABLES))
def test_column_space_matches_patsy(right_side):
    frame = simulate_factorial_data(1)
    assert_same_span(build_matrix(right_side, frame), np.asarray(patsy.dmatrix(right_side, frame)))


@seeded
@given(
    st.sampled_from(["g*h", "g:C(k) - 1", "g*h*C(k)", "g/C(k)", "x*g*C(k, Sum)", "g:h:C(k)"]),
    st.integers(0, 99),
)
def test_empty_cells_drop_columns_and_preserve_the_column_space(right_side, seed):
    frame = simulate_factorial_data(seed, cell_fraction=0.7)
    design = build_design(f"y ~ {right_side}", frame)
    X = design.observations.X
    assert matrix_rank(X) == X.shape[1]
    assert_same_span(X, np.asarray(patsy.dmatrix(right_side, frame)))
    assert_array_equal(design.encode(frame).X, X)


@pytest.mark.parametrize("right_side", ["g / cr(x, df=3) / h", "cr(x, df=3):g:h"])
def test_empty_baseline_cell_under_a_basis_that_spans_the_intercept_drops_columns(right_side):
    frame = simulate_factorial_data(0)
    frame = frame[(frame.g != frame.g.min()) | (frame.h != frame.h.min())]
    X = build_matrix(right_side, frame)
    cell_count = frame.groupby(["g", "h"], observed=True).ngroups
    assert matrix_rank(X) == X.shape[1] == 3 * cell_count


def test_diamonds_matrix_matches_patsy():
    diamonds, formula = load("ggplot2/diamonds")[::10], "np.log(price) ~ cut * color + carat"
    observations = build_design(formula, diamonds).observations
    y, X = patsy.dmatrices(formula, diamonds, return_type="dataframe")
    assert_array_equal(observations.X, X[list(observations.terms)])
    assert observations.p == X.shape[1]
    assert_array_equal(observations.y, y.iloc[:, 0])


@pytest.mark.parametrize(
    "dtype", [object, "string[python]", "string[pyarrow]", "large_string[pyarrow]", "category"]
)
def test_a_grouping_column_may_have_any_text_dtype(data, dtype):
    if "pyarrow" in str(dtype):
        pytest.importorskip("pyarrow")
    typed = data.astype({"g": dtype})
    expected = np.column_stack([np.ones(24), data.g == "b", data.g == "c"])
    assert_array_equal(build_matrix("g", typed), expected)
    assert_array_equal(build_design("y ~ g", typed).encode(data).X, expected)
    assert_array_equal(build_design("y ~ g", data).encode(typed).X, expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.astype(object),
        lambda d: d.to_dict("list"),
        lambda d: pl.DataFrame(d.to_dict("list")),
        lambda d: pl.DataFrame(d.to_dict("list")).cast(
            {"g": pl.Enum(list("abcq")), "h": pl.Categorical, "k": pl.UInt8}
        ),
    ],
)
def test_every_kind_of_frame_gives_the_same_design(data, convert):
    formula = "y ~ np.log(x) * g + h + C(k) + flag + z"
    expected, design = build_design(formula, data), build_design(formula, convert(data))
    assert design.observations.terms == expected.observations.terms
    assert_array_equal(design.observations.X, expected.observations.X)
    assert_array_equal(expected.encode(convert(data)).X, expected.observations.X)


def test_category_order_is_preserved_and_unused_levels_are_dropped(data):
    data["g"] = pd.Categorical(data.g, ["unused", "c", "a", "b", "other"])
    assert build_design("y ~ g", data).observations.terms == ("Intercept", "g[T.a]", "g[T.b]")


def test_integer_and_boolean_arithmetic_uses_floats(data):
    small = data.assign(k=(data.k * 40).astype("int8"), other=data.z > 0)
    X = build_matrix("I(k * k) + k:I(k) + np.log1p(k) + I(flag + other) + I(-flag) - 1", small)
    k, flag = data.k * 40.0, data.flag * 1.0
    assert_array_equal(X.T, [k * k, np.log1p(k), flag + (data.z > 0), -flag, k * k])


def test_integers_in_a_factor_name_their_levels_as_integers(data):
    assert build_design("y ~ C(k // 2)", data).observations.terms[1] == "C(k // 2)[T.1]"


@pytest.mark.parametrize("spline", ["cr(x, df=4)", "cc(x, df=4)"])
def test_spline_that_spans_the_intercept_drops_a_column(data, spline):
    X = build_matrix(spline, data)
    assert matrix_rank(X) == X.shape[1] == 4
    assert_same_span(X, np.asarray(patsy.dmatrix(spline, data)))


@pytest.mark.parametrize("name", ["sigma", "a/b", "größe", "<b>x</b>", "µg", "yield", "a.b", "C"])
def test_quoted_name_works_as_term_and_as_argument(data, name):
    frame = data.rename(columns={"x": name})
    design = build_design(f"y ~ `{name}` + np.log(`{name}`)", frame)
    assert design.observations.terms[1] == name
    assert_array_equal(design.encode(frame).X[:, 1:].T, [data.x, np.log(data.x)])


@pytest.mark.parametrize("name", ["größe", "µg", "a.b", "log"])
def test_names_that_need_no_backticks(data, name):
    X = build_matrix(f"{name} + log({name})", data.rename(columns={"x": name}))
    assert_array_equal(X[:, 1:].T, [data.x, np.log(data.x)])


def test_dot_excludes_the_response_and_row_arguments(data):
    design = build_design("np.exp(y) ~ . - g - h", data, weights="x", offset="z")
    assert design.observations.terms == ("Intercept", "k", "flag")
    assert_array_equal(design.observations.y, np.exp(data.y))
    assert_array_equal(design.observations.weights, data.x)


def test_response_is_parsed_as_arithmetic(data):
    assert_array_equal(build_design("y - z ~ x", data).observations.y, data.y - data.z)


def test_arrays_get_an_intercept_unless_they_span_one(data):
    X, y = data[["x", "z"]].to_numpy(), data.y.to_numpy()

    def get_terms(X, **options):
        return build_design(X, y, **options).observations.terms

    assert_array_equal(build_design(X, y).observations.X, np.c_[np.ones(24), X])
    assert get_terms(X) == get_terms(X + 1e8) == get_terms(X * 1e-8) == ("Intercept", "x1", "x2")
    assert get_terms(X, intercept=False) == ("x1", "x2")
    assert get_terms(np.c_[X, np.full(24, 3)]) == ("x1", "x2", "x3")
    assert get_terms(pd.get_dummies(data.g)) == ("a", "b", "c")
    assert get_terms(data.x) == ("Intercept", "x")


def test_intercept_detection_reads_every_chunk():
    X = np.eye(2)[np.arange(10_000) % 2]
    assert build_design(X, np.arange(10_000)).observations.p == 2
    X[9_000] = 0
    assert build_design(X, np.arange(10_000)).observations.p == 3


def test_design_and_input_share_no_mutable_state(data):
    def double_inplace(values):
        values *= 2
        return values

    before, state = data.copy(deep=True), np.random.get_state()[1].copy()  # noqa: NPY002
    options = {"weights": "x", "context": {"double_inplace": double_inplace}}
    design = build_design("y ~ z + double_inplace(`x`) + g + k", data, **options)
    design.encode(data)
    pd.testing.assert_frame_equal(data, before)
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    data.iloc[0] = data.iloc[1]
    assert design.observations.y[0] == before.y[0]
    assert design.observations.weights[0] == before.x[0]
    assert design.predictors.iloc[0].tolist() == before.loc[0, ["z", "x", "g", "k"]].tolist()


def test_input_arrays_stay_writeable_and_unshared():
    X, y, weights = np.eye(4)[:, :2].copy(), np.arange(4.0), np.ones(4)
    observations = build_design(X, y, intercept=False, weights=weights).observations
    for original, stored in [
        (X, observations.X),
        (y, observations.y),
        (weights, observations.weights),
    ]:
        assert original.flags.writeable
        assert not np.shares_memory(original, stored)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize("as_frame", [False, True])
def test_large_data_are_copied_once(dtype, as_frame):
    table = (np.random.default_rng(0).random((200_000, 11)) * 1000).astype(dtype)
    frame = pd.DataFrame(table, columns=list("yabcdefghij"))
    tracemalloc.start()
    build_design(*(("y ~ .", frame) if as_frame else (table[:, 1:], table[:, 0])))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * table.nbytes
