"""Refusals of scale models through the public calls, and the fits that their remedies give."""

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt
from jeffreys_t.guard.scale_model.scale_space import ScaleSpace
from jeffreys_t.regression import prepare_regression
from tests.datasets import load


def assert_converged(fit):
    bulk_ess, _, rhat = fit.draws.diagnostics
    assert bulk_ess.min() > 300
    assert rhat.max() < 1.02


@pytest.mark.parametrize("family", ["normal", "t", "skew_t"])
def test_exactly_fitted_level_is_named_and_remedies_are_accepted(family):
    formula, cars = "mpg ~ wt + hp + qsec + drat", load("datasets/mtcars")
    with pytest.raises(jt.ImproperPosteriorError, match=r"'C\(gear\)\[T.5\]' has 5 obs") as error:
        jt.fit(formula, cars, family=family, sigma="~ C(gear)")
    merge, constant = error.value.report.remedies
    assert "merge this level" in merge.description
    assert constant.options == {"sigma": None}
    for sigma in ("~ I(gear > 3)", None):
        assert (
            prepare_regression(formula, cars, family, sigma=sigma).propriety.verdict != "improper"
        )


@pytest.mark.parametrize(
    ("sigma", "expected"),
    [
        ("~ wt + I(2 * wt)", "'I(2 * wt)' is a multiple of 'wt'"),
        ("~ wt + C(carb)", "the level 'C(carb)[T."),
        ("~ C(carb > 6, Sum)", "has 1 observation"),
        ("~ I(carb < 8)", "the reference level"),
    ],
)
def test_error_names_the_term(sigma, expected):
    report = prepare_regression("mpg ~ wt", load("datasets/mtcars"), sigma=sigma).propriety
    assert report.verdict == "improper"
    assert expected in report.reason


@pytest.fixture(scope="module")
def rounded_arms():
    """Two arms of rounded normal responses, of which three quarters of the first are tied."""
    rng = np.random.default_rng(3)
    y = np.append([4] * 4 + [5] * 31 + [6] * 5, rng.normal(8, 4, 60).round())
    return pd.DataFrame({"y": y, "arm": ["a"] * 40 + ["b"] * 60})


def test_each_remedy_for_ties_in_a_level_gives_a_converged_fit(rounded_arms):
    with pytest.raises(jt.ImproperPosteriorError, match="31 of the 40 observations") as error:
        jt.fit("y ~ arm", rounded_arms, sigma="~ arm")
    remedies = [remedy.options for remedy in error.value.report.remedies if remedy.options]
    assert remedies[0] == {"resolution": 1}
    assert {"resolution", "family", "nu_min", "sigma"} == {name for o in remedies for name in o}
    for options in remedies:
        fit = jt.fit("y ~ arm", rounded_arms, **{"sigma": "~ arm", "random_seed": 0} | options)
        assert fit.summary().loc["Intercept"].iloc[0] == pytest.approx(5, abs=0.15)
        assert_converged(fit)


def test_nu_near_the_threshold_of_a_level_warns(rounded_arms):
    # ν* = 30/9, and the level's 9 other rows, not all 69, set the decay.
    regression = prepare_regression("y ~ arm", rounded_arms, sigma="~ arm", nu=3.35)
    with pytest.warns(UserWarning, match="Keep ν above 3.67"):
        regression.raise_if_improper()


def test_automatic_bound_that_determines_a_scale_is_refused():
    rng = np.random.default_rng(0)
    y = np.concatenate([np.zeros(55), rng.standard_cauchy(45), rng.standard_cauchy(100)])
    data = pd.DataFrame({"y": y, "arm": np.repeat(["a", "b"], 100)})
    with pytest.raises(jt.ImproperPosteriorError, match="moves the median of log_sigma_"):
        jt.fit("y ~ arm", data, sigma="~ arm")


@pytest.mark.parametrize(
    ("data", "formula", "sigma", "family"),
    [
        ("datasets/InsectSprays", "count ~ spray", "~ spray", "t"),
        (
            "datasets/stackloss",
            "stack_loss ~ Air_Flow + Water_Temp + Acid_Conc_",
            "~ Air_Flow",
            "t",
        ),
        ("datasets/cars", "dist ~ speed", "~ speed", "skew_t"),
    ],
)
def test_sampler_converges_at_the_automatic_bound(data, formula, sigma, family):
    fit = jt.fit(formula, load(data), sigma=sigma, family=family, random_seed=0)
    assert fit.propriety.floor_is_automatic
    assert_converged(fit)


@pytest.mark.parametrize("first_cell", range(4))
def test_every_cell_of_an_interaction_beside_another_factor_is_checked(first_cell):
    cells = (np.arange(2000) // 500 + first_cell) % 4
    data = {"a": cells // 2, "b": cells % 2, "c": np.arange(2000) % 2}
    x, y = np.random.default_rng(0).normal(size=(2, 2000))
    y[:500] = 1 + x[:500]
    space = ScaleSpace(np.column_stack([data["a"], data["c"], data["b"], data["a"] * data["b"]]))
    assert sorted(codes.max() + 1 for codes in space.factors) == [2, 4]
    report = jt.check_propriety("y ~ x", data | {"x": x, "y": y}, sigma="~ a + c + b + a:b")
    assert (report.nu_threshold, report.exact_positions) == (np.inf, tuple(range(500)))
