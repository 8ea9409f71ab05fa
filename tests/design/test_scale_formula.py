"""`sigma=` is encoded as the main formula is."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jeffreys_t as jt
from jeffreys_t.design import build_design


@pytest.mark.parametrize("prefix", ["~", "sigma ~ ", ""])
@pytest.mark.parametrize(
    "terms", ["g + x", "0 + g", "0 + flag", "C(k, Sum) * center(x)", "poly(z, 2)", "I(~flag)"]
)
def test_scale_matrix_equals_that_of_the_main_formula(data, prefix, terms):
    design = build_design("y ~ z", data, sigma=prefix + terms)
    expected = build_design(f"y ~ {terms}", data).observations
    assert design.observations.scale_terms == expected.terms
    assert_array_equal(design.observations.scale_design, expected.X)
    assert_allclose(design.encode(data[3:6]).scale_design, expected.X[3:6], atol=1e-14)


@pytest.mark.parametrize("sigma", [None, "~ 1", "1", "sigma ~ x - x"])
def test_intercept_alone_is_a_constant_scale(data, sigma):
    design = build_design("y ~ x", data, sigma=sigma)
    assert design.observations.scale_design is None
    assert design.scale_formula is None


def test_dot_omits_the_response_row_arguments_and_grouping_columns(data):
    design = build_design("y ~ z + (1 | g:k)", data, sigma="~ .", weights="x", intercept=False)
    assert design.observations.scale_terms == ("Intercept", "z", "flag", "h[T.v]")


def test_missing_rows_are_dropped_from_both_formulas(data):
    data.loc[0, "x"] = data.loc[1, "z"] = np.nan
    with pytest.raises(ValueError, match=r"missing.*'x'.*'z'"):
        build_design("y ~ x", data, sigma="z")
    design = build_design("y ~ center(x)", data, sigma="center(z)", missing="drop")
    assert_allclose(design.observations.X[:, 1], data.x[2:] - data.x[2:].mean())
    assert_allclose(design.observations.scale_design[:, 1], data.z[2:] - data.z[2:].mean())


def test_scale_formula_names_the_columns_of_an_array(data):
    design = build_design(data[["z", "x"]].to_numpy(), data.y, sigma="~ log(x2)")
    assert_allclose(design.observations.scale_design[:, 1], np.log(data.x))
    assert_allclose(design.encode([0, np.e]).scale_design, [[1, 1]])


def test_new_rows_need_scale_columns_only_for_the_scale(data):
    design = build_design("y ~ x", data, sigma="g")
    assert design.encode({"x": [1.0]}, with_scale=False).scale_design is None
    with pytest.raises(ValueError, match="no column 'g'"):
        design.encode({"x": [1.0]})
    with pytest.raises(ValueError, match="unknown level"):
        design.encode({"x": [1.0], "g": ["d"]})


@pytest.mark.parametrize(
    ("sigma", "message"),
    [
        *[(value, "must be the right side") for value in ("", "~", "y ~ x", 2.0, np.ones(24))],
        ("~ 0 + x", "needs an intercept"),
        ("~ 0", "has no terms"),
        ("~ (1 | g)", r"cannot have the group term \(1 \| g\).*C\(g\)"),
        ("~ abs(y)", "response column 'y'"),
        ("~ xx", "no column 'xx'"),
        ("~ log(z)", r"In sigma=: The term log\(z\) is NaN"),
        ("~ I(x * 1e200)", "Change the units"),
    ],
)
def test_invalid_scale_formula_is_rejected(data, sigma, message):
    with pytest.raises(ValueError, match=message):
        jt.check_propriety("y ~ x", data, sigma=sigma)


def test_scale_may_depend_on_the_baseline_of_a_difference(data):
    assert build_design("y - x ~ z", data, sigma="x").observations.scale_terms == ("Intercept", "x")


def test_float32_collinearity_is_rejected(data):
    data = data.astype({"x": "f4", "z": "f4"}).assign(total=lambda frame: frame.x + frame.z)
    with pytest.raises(ValueError, match="rounding error of float32"):
        build_design("y ~ 1", data, sigma="x + z + total")


def test_prior_with_another_exponent_is_rejected(data):
    with pytest.raises(ValueError, match="sigma= needs a = 1"):
        jt.check_propriety("y ~ x", data, sigma="g", prior="jeffreys_rule")
