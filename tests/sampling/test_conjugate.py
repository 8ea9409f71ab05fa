"""The normal model's closed forms."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jeffreys_t as jt
from tests.datasets import load
from tests.references import PROBABILITIES, assert_quantiles_match


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("datasets/longley", "Employed ~ ."),
        ("datasets/stackloss", "stack_loss ~ ."),
        ("datasets/warpbreaks", "breaks ~ wool * tension"),
    ],
)
def test_intervals_and_tests_equal_least_squares(name, formula, weighted):
    data = load(name, labels=False)
    weights = np.linspace(0.3, 4, len(data)) if weighted else None
    fit = jt.fit(formula, data, family="normal", weights=weights)
    observations, table = fit.observations, fit.summary(0.9).iloc[:-1]
    expected = sm.WLS(observations.y, observations.X, weights if weighted else 1.0).fit()
    np.testing.assert_allclose(table["median"], expected.params, rtol=1e-8)
    np.testing.assert_allclose(table[["lower", "upper"]], expected.conf_int(0.1), rtol=1e-8)
    two_sided = 2 * np.minimum(table["p_positive"], 1 - table["p_positive"])
    np.testing.assert_allclose(two_sided, expected.pvalues, rtol=1e-8, atol=1e-15)


def test_centered_simple_regression_matches_textbook_formulas():
    cars = load("datasets/cars").iloc[:12]
    fit = jt.fit("dist ~ center(speed)", cars, family="normal", draws=20_000, random_seed=0)
    ols = stats.linregress(cars["speed"], cars["dist"])
    ssr = np.square(cars["dist"] - ols.intercept - ols.slope * cars["speed"]).sum()
    variance = stats.invgamma(10 / 2, scale=ssr / 2)
    np.testing.assert_allclose(
        fit.summary().loc["sigma"].iloc[:3] ** 2, variance.ppf([0.5, 0.025, 0.975])
    )
    assert fit.summary().loc["Intercept", "median"] == pytest.approx(cars["dist"].mean())
    variance_draws = fit.draws["sigma"] ** 2
    assert variance_draws.mean() == pytest.approx(
        ssr / (12 - 4), abs=4.5 * variance.std() / variance_draws.size**0.5
    )
    slope = stats.t(10, ols.slope, ols.stderr)
    assert_quantiles_match(fit.draws["beta"][..., 1], PROBABILITIES, slope.ppf(PROBABILITIES))


@pytest.mark.parametrize(
    ("x", "y", "verdict"),
    [
        ([1, 2, 4], [1, 3, 2], "proper"),
        ([1, 2], [1, 3], "improper"),
        ([2, 2, 2, 2], [1, 3, 2, 5], "improper"),
        ([1, 2, 4, 5], [3, 5, 9, 11], "improper"),
    ],
    ids=["three rows", "two rows", "x is constant", "no residuals"],
)
def test_propriety_verdict_of_simple_regression(x, y, verdict):
    assert jt.check_propriety("y ~ center(x)", {"x": x, "y": y}, family="normal").verdict == verdict


def test_large_factor_equals_least_squares():
    rng = np.random.default_rng(3)
    levels, x = rng.permutation(600) % 200, rng.normal(size=600)
    data = {"g": levels, "x": x, "y": 1e4 + levels + x + rng.normal(size=600)}
    weights = rng.uniform(0.5, 2, 600)
    fit = jt.fit("y ~ C(g) + x", data, family="normal", weights=weights, random_seed=0)
    assert fit.observations.absorption is not None
    expected, table = sm.WLS(data["y"], fit.observations.X, weights).fit(), fit.summary(0.9)[:-1]
    np.testing.assert_allclose(table[["lower", "upper"]], expected.conf_int(0.1), atol=1e-8)
    draws = (fit.draws["beta"].reshape(4000, -1) - expected.params) / expected.bse
    correlations = expected.cov_params() / np.outer(expected.bse, expected.bse)
    np.testing.assert_allclose(draws.T @ draws / 4000, correlations, atol=6 * np.sqrt(2 / 4000))
