"""Nonlinear expressions, and statements with `or`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import jeffreys_t as jt


@pytest.fixture(scope="module")
def frame():
    frame = pd.DataFrame(
        np.random.default_rng(4).normal(size=(25, 4)), columns=["x", "exp", "u", "y"]
    )
    return frame.assign(u=np.exp(frame.u), y=frame.y + 0.2 * frame.x)


@pytest.fixture(scope="module")
def fit(frame):
    return jt.fit("y ~ x + exp + log(u)", frame, family="normal", random_seed=1)


@pytest.fixture(scope="module")
def ols(frame):
    return smf.ols("y ~ x + exp + np.log(u)", frame).fit()


def test_monotonic_functions_are_exact(fit, ols):
    test = ols.t_test("x - exp")
    contrast = np.append(test.effect, test.conf_int(0.1))
    actual = fit.summarize_expression("100 * (np.exp(x - exp) - 1)", ci_prob=0.9)
    assert list(actual.index) == ["median", "lower", "upper"]
    np.testing.assert_allclose(actual, 100 * np.expm1(contrast))
    actual = fit.summarize_expression("1 / exp(x - exp)", ci_prob=0.9)
    np.testing.assert_allclose(actual, np.exp(-contrast[[0, 2, 1]]))
    variance = stats.invgamma.ppf([0.5, 0.025, 0.975], ols.df_resid / 2, scale=ols.ssr / 2)
    np.testing.assert_allclose(fit.summarize_expression("(-2 * sigma)**2"), 4 * variance)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("-x / (2 * log(u))", lambda x, log_u, sigma: -x / (2 * log_u)),
        ("abs(x)", lambda x, log_u, sigma: abs(x)),
        ("1 / x", lambda x, log_u, sigma: 1 / x),
        ("sqrt(x**2 + log(2)) / sigma", lambda x, log_u, sigma: (x**2 + np.log(2)) ** 0.5 / sigma),
    ],
)
def test_other_functions_use_the_draws(fit, text, function):
    draws = fit.draws.pooled
    values = function(draws["beta"][:, 1], draws["beta"][:, 3], draws["sigma"])
    expected = np.quantile(values, [0.5, 0.025, 0.975])
    np.testing.assert_allclose(fit.summarize_expression(text), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log(x)", "undefined in"),
        ("exp(1e6 * x)", "overflows"),
        ("x + log(-1)", "Cannot parse"),
        ("x + 10 ** 10 ** 10", "Cannot parse"),
        ("x^2", r"written \*\*"),
        ("2 + 2", "no parameter"),
        ("nu + x", "no unknown nu"),
        ("x > 0", "Cannot parse"),
        ("print(x)", "no term"),
    ],
)
def test_invalid_expressions_are_explained(fit, text, message):
    with pytest.raises(ValueError, match=message):
        fit.summarize_expression(text)


def test_or_is_exact_for_one_contrast(fit, ols):
    marginal = stats.t(ols.df_resid, ols.params.x, ols.bse.x)
    actual = fit.probability("x < -0.1 or 2 * x > 0.6 or 0.2 < x < 0.5")
    assert actual == pytest.approx(marginal.cdf(-0.1) + marginal.sf(0.2), rel=1e-9)
    actual = fit.probability("x < 0 or -x < -0.3", "x < 0.4")
    assert actual == pytest.approx(marginal.cdf([0, 0.3, 0.4]) @ [1, -1, 1], rel=1e-9)


def test_or_has_the_precedence_of_python(fit):
    _, x, z, _ = fit.draws.pooled["beta"].T
    is_small = fit.draws.pooled["sigma"] < 1
    expected = ((x > 0.2) | ((z > 0) & is_small)).mean()
    assert fit.probability("x > 0.2 or exp > 0 and sigma < 1") == expected
    expected = (((abs(x) > 0.2) | (z > 0)) & is_small).mean()
    assert fit.probability("(abs(x) > 0.2 or exp > 0) and sigma < 1") == expected
