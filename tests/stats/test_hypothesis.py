"""Contrasts, probabilities, fitted values and residuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jeffreys_t as jt
from jeffreys_t.stats.expressions import ParameterLabels, parse_expression
from tests.example_fits import FAST_OPTIONS, FIT_OPTIONS, build_frame, get_example_fit

TERMS = [
    *("x", "x1", "x10", "a", "b", "a/b", "a b", "ab", "größe", "<b>x</b>", "sigma", "2020", "and"),
    *("g[T.a-b]", "x:g[T.a-b]", "I(x ** 2)", "I(x > 2)", "log(`a/b`)", "Air.Flow", "_1", "lambda"),
]


def parse_weights(text):
    form = parse_expression(text, ParameterLabels.from_names(TERMS, ["beta", "sigma"]))
    assert form.constant == 0
    assert {parameter.name for parameter in form.parameters} <= {"beta"}
    return form.collect_weights("beta", len(TERMS))


@pytest.fixture(scope="module")
def least_squares():
    return smf.ols("y ~ x1 + x2 + g", build_frame().reset_index()).fit()


@pytest.mark.parametrize(
    "combination",
    [
        "x1 - 2*x2",
        "-(4 * x2 - x1 * 2) / 2",
        {"x2": -2, "x1": 1},
        pd.Series({"x2": -2, "x1": 1}),
        [0, 1, -2, 0, 0],
    ],
    ids=["text", "brackets", "mapping", "series", "vector"],
)
def test_normal_contrast_equals_t_test(combination, least_squares):
    test = least_squares.t_test("x1 - 2*x2")
    expected = [*test.effect, *test.conf_int(0.1)[0], stats.t.cdf(test.tvalue.item(), 35)]
    np.testing.assert_allclose(
        get_example_fit("normal").contrast(combination, 0.9), expected, rtol=1e-9
    )


def test_normal_probabilities_are_exact_in_far_tails_too(least_squares):
    fit, test = get_example_fit("normal"), least_squares.t_test("x1 - x2")
    marginal = stats.t(35, test.effect.item(), test.sd.item())
    variance = stats.invgamma(35 / 2, scale=least_squares.ssr / 2)
    for statements, expected in {
        ("x1 > x2",): marginal.sf(0),
        ("x1 >= x2 + 9",): marginal.sf(9),
        ("x2 - 9 > x1",): marginal.cdf(-9),
        ("-0.1 < x1 - x2 < 0.3",): marginal.cdf(0.3) - marginal.cdf(-0.1),
        ("3 * x2 < 3 * x1", "x1 < x2 + 1 and x1 < x2 + 2"): marginal.cdf(1) - marginal.cdf(0),
        ("1 < x1 - x2 < 0",): 0,
        ("sigma < 1.5",): variance.cdf(2.25),
        ("sigma > 9",): variance.sf(81),
        ("-1 < sigma < 0.5",): variance.cdf(0.25),
    }.items():
        assert fit.probability(*statements) == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize("kind", FIT_OPTIONS)
def test_contrasts_and_probabilities_agree_with_draws(kind):
    fit = get_example_fit(kind)
    posterior = fit.idata.posterior
    x1, x2, b = (posterior.beta.sel(term=term).values for term in ("x1", "x2", "g[T.b]"))
    assert fit.probability("x1 > x2", "g[T.b] < 0") == np.mean((x1 > x2) & (b < 0))
    assert fit.probability("x1 > sigma / 2") == np.mean(x1 > posterior.sigma.values / 2)
    assert fit.probability("x1 * x2 > 0.8") == np.mean(x1 * x2 > 0.8)
    assert fit.probability("1 < 2 * (x1 / x2) - 1 < 2") == np.mean(abs(x1 / x2 - 1.25) < 0.25)
    np.testing.assert_allclose(fit.contrast("x1"), fit.summary().loc["x1"].iloc[:4], rtol=1e-12)
    if not fit.spec.is_conjugate:
        expected = [*np.quantile(x1 - x2 + 0.1, [0.5, 0.1, 0.9]), np.mean(x1 - x2 > -0.1)]
        np.testing.assert_allclose(fit.contrast("x1 - x2 + 0.1", 0.8), expected, rtol=1e-10)
    if fit.nu_is_unknown:
        assert fit.probability("nu <= 3") == np.mean(posterior.nu.values <= 3)


def test_discrete_nu_distinguishes_strict_and_weak_inequality():
    fit = get_example_fit("discrete")
    at_two = fit.probability("nu == 2")
    assert at_two == np.mean(fit.draws["nu"] == 2) > 0
    assert fit.probability("nu <= 2") - fit.probability("ν < 2") == pytest.approx(at_two)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(TERMS), st.integers(-9, 9), st.booleans()), min_size=1),
    st.sampled_from(["", " "]),
)
def test_parser_recovers_weights_of_labels_with_special_characters(parts, space):
    expected, pieces = np.zeros(len(TERMS)), []
    for term, weight, quoted in parts:
        expected[TERMS.index(term)] += weight
        name = f"`{term}`" if quoted or term in ("sigma", "2020", "and") else term
        pieces.append(f"{weight}{space}*{space}{name}")
    assert parse_weights(f"{space}+{space}".join(pieces)).tolist() == expected.tolist()


def test_whitespace_in_label_is_optional_unless_ambiguous():
    actual = parse_weights("I(x**2) + 2 * a b + 3 * ab + 4 * I(x>2)")
    assert [actual[TERMS.index(t)] for t in ("I(x ** 2)", "a b", "ab", "I(x > 2)")] == [1, 2, 3, 4]


def test_term_named_sigma_is_distinct_from_scale():
    data = build_frame().assign(sigma=lambda d: -d.x1)
    fit = jt.fit("y ~ sigma", data, family="normal")
    assert fit.probability("sigma > 0") == 1
    assert fit.probability("`sigma` > 0") == fit.contrast({"sigma": 1})["p_positive"] < 0.01
    with pytest.raises(ValueError, match="backticks"):
        fit.contrast("sigma")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x3 > 0", "no term 'x3'"),
        ("g[T.z] > 0", r"no term 'g\[T.z\]'"),
        ("Sigma > 1", "no term 'Sigma'"),
        ("x1", "Cannot parse"),
        ("", "Cannot parse"),
        ("x1 // 2 > 0", "Cannot parse"),
        ("x1 x2 > 0", "Cannot parse"),
        ("x1 / 0 > 0", "finite"),
        ("x1 > 1e999", "finite"),
        ("x1 > 0,5", "','|,5"),
        ("x1 = 0", "Cannot parse"),
        ("x1 == 0", "probability 0"),
        ("nu == 2", "probability 0"),
        ("x1 > x1", "no parameter"),
        ("x1 > 0 or x2", "Cannot parse"),
        ("print('hello') > 0", "no term"),
        ("x1.real > 0", "no term"),
        ("_1 > 0", "no term"),
        pytest.param("(" * 500 + "x1" + ")" * 500 + "> 0", "Cannot parse", id="deep"),
    ],
)
def test_invalid_statement_raises(statement, message):
    with pytest.raises(ValueError, match=message):
        get_example_fit("t").probability(statement)


@pytest.mark.parametrize("kind", ["normal", "fixed"])
def test_probability_of_fixed_nu_raises(kind):
    with pytest.raises(ValueError, match="no unknown nu"):
        get_example_fit(kind).probability("nu < 2")


@pytest.mark.parametrize(
    ("combination", "message"),
    [
        ([1, -1], "each of the 5 terms"),
        ([0, 1, np.nan, 0, 0], "finite"),
        ({"x1": "one"}, "finite"),
        ({"X1": 1}, "Did you mean 'x1'"),
        (pd.Series([1, 2], ["x1", "x1"]), "two weights"),
        ("x1 - x1", "no coefficient"),
        ("x1 > x2", "Cannot parse"),
        ("x1 * x2", "must be linear"),
        ("1 / x2", "must be linear"),
    ],
)
def test_invalid_contrast_raises(combination, message):
    with pytest.raises(ValueError, match=message):
        get_example_fit("t").contrast(combination)


def test_normal_fitted_values_and_residuals_equal_least_squares(least_squares):
    np.testing.assert_allclose(
        get_example_fit("normal").fitted, least_squares.fittedvalues, rtol=1e-9
    )
    np.testing.assert_allclose(get_example_fit("normal").residuals, least_squares.resid, rtol=1e-9)


@pytest.mark.parametrize("kind", ["t", "every option", "weighted normal"])
def test_fitted_values_are_copies_of_median_linear_predictor(kind):
    fit, data = get_example_fit(kind), build_frame()
    modified = fit.fitted
    modified.iloc[:] = 0
    np.testing.assert_allclose(fit.fitted, fit.predict(data, "line")["median"])
    np.testing.assert_allclose(fit.fitted + fit.residuals, data.y)
    assert fit.fitted.index.equals(data.index)


def test_fitted_values_are_invariant_to_shifts_of_predictors():
    data = build_frame()
    shifted = jt.fit(
        "y ~ x1 + x2 + g", data.assign(x1=data.x1 + 1e4, x2=data.x2 - 3e4), **FAST_OPTIONS
    )
    intervals = get_example_fit("t").predict(kind="line")
    assert (
        (shifted.fitted - intervals["median"]).abs() < 0.1 * (intervals.upper - intervals.lower)
    ).all()
