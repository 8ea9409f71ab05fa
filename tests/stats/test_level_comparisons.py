"""Effect sizes, equivalence, simultaneous intervals, slope differences and group variances."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import jeffreys_t as jt
from tests.datasets import load
from tests.example_fits import (
    FAST_OPTIONS,
    STRUCTURED_MODELS,
    build_grouped_frame,
    get_example_fit,
    get_structured_fit,
)

QUANTILES = ["median", "lower", "upper"]
PROBABILITIES = [0.5, 0.025, 0.975]


@cache
def get_tooth_fit(**options):
    return jt.fit("len ~ supp * C(dose)", load("datasets/ToothGrowth"), **options, **FAST_OPTIONS)


@pytest.mark.parametrize("ci_prob", [0.8, 0.95, 0.99])
def test_simultaneous_intervals_are_tukeys_in_a_balanced_layout(ci_prob):
    cells = load("datasets/ToothGrowth").groupby(["supp", "dose"])["len"]
    expected = stats.tukey_hsd(*(values for _, values in cells)).confidence_interval(ci_prob)
    fit = get_tooth_fit(family="normal")
    table = fit.compare_levels(["supp", "dose"], ci_prob=ci_prob, simultaneous=True)
    assert table.index.name == "supp:dose"
    assert table.index[0] == "(OJ, 1.0) - (OJ, 0.5)"
    earlier, later = np.triu_indices(6, 1)
    np.testing.assert_allclose(table["lower"], expected.low[later, earlier], atol=0.01)
    np.testing.assert_allclose(table["upper"], expected.high[later, earlier], atol=0.01)
    single = fit.compare_levels("supp", simultaneous=True)
    pd.testing.assert_frame_equal(single, fit.compare_levels("supp"))


def test_simultaneous_intervals_cover_the_draws_jointly():
    fit = get_tooth_fit()
    new = pd.DataFrame({"supp": ["OJ", "VC"] * 3, "dose": np.repeat([0.5, 1, 2], 2)})
    means = fit.predict_draws(new, "line").to_numpy().reshape(-1, 3, 2)
    differences = np.diff(means)[..., 0] / fit.draws.pooled["sigma"][:, None]
    table = fit.compare_levels("supp", "dose", standardize=True, simultaneous=True, rope=0.5)
    is_covered = (differences >= table["lower"].to_numpy()) & (
        differences <= table["upper"].to_numpy()
    )
    assert is_covered.all(axis=1).mean() == pytest.approx(0.95, abs=1e-3)
    np.testing.assert_allclose(table["p_rope"], (np.abs(differences) < 0.5).mean(axis=0))


@pytest.mark.parametrize(("row_count", "effect"), [(6, 1), (40, 0.3), (400, 8)])
def test_standardized_difference_inverts_the_noncentral_t(row_count, effect):
    is_treated = np.arange(row_count) % 2 == 1
    y = 1e4 * (np.random.default_rng(0).normal(size=row_count) + effect * is_treated)
    fit = jt.fit("y ~ g", {"y": y, "g": is_treated}, family="normal")
    row = fit.compare_levels("g", standardize=True, rope=(-0.2, 0.4)).iloc[0]
    t = stats.ttest_ind(y[is_treated], y[~is_treated]).statistic
    values = np.array([*row[QUANTILES], -0.2, 0.4])
    cdf = stats.nct.sf(t, row_count - 2, values * np.sqrt(row_count / 4))
    np.testing.assert_allclose(cdf[:3], PROBABILITIES, atol=1e-4)
    assert row["p_rope"] == pytest.approx(cdf[4] - cdf[3], abs=1e-4)


def test_standardized_difference_pools_the_scales_of_both_levels():
    fit = jt.fit("len ~ supp", load("datasets/ToothGrowth"), sigma="~ supp", **FAST_OPTIONS)
    variances = "exp(2 * log_sigma_Intercept) * (1 + exp(2 * log_sigma_supp[T.VC]))"
    np.testing.assert_allclose(
        fit.compare_levels("supp", standardize=True).iloc[0][QUANTILES],
        fit.summarize_expression(f"supp[T.VC] / sqrt({variances} / 2)"),
    )


@pytest.mark.parametrize("family", ["normal", "t"])
@pytest.mark.parametrize("standardize", [False, True])
def test_empty_cells_and_constant_differences_are_outside_the_joint_family(family, standardize):
    tooth = load("datasets/ToothGrowth").iloc[10:].assign(o=np.resize([0.0, 1.0], 50))
    fit = jt.fit("len ~ supp * C(dose)", tooth, family=family, offset="o", **FAST_OPTIONS)
    with pytest.warns(UserWarning, match="no observations"):
        table = fit.compare_levels(
            ["supp", "o"], "dose", standardize=standardize, rope=1, simultaneous=True
        )
    assert table.loc[[1.0, 2.0]].notna().all(axis=None)
    assert table.loc[0.5, "(VC, 0.0) - (OJ, 0.0)"].isna().all()
    constant = table.loc[1.0, "(OJ, 1.0) - (OJ, 0.0)"]["median"]
    assert constant == pytest.approx(
        1 / fit.summary().loc["sigma", "median"] if standardize else 1, rel=1e-3
    )


def test_slope_differences_match_statsmodels():
    iris, formula = load("datasets/iris"), "Sepal_Length ~ Petal_Length * Species"
    table = jt.fit(formula, iris, family="normal").compare_slopes("Petal_Length", by="Species")
    assert list(table.index) == [
        "versicolor - setosa",
        "virginica - setosa",
        "virginica - versicolor",
    ]
    contrasts = np.hstack([np.zeros((3, 4)), [[1, 0], [0, 1], [-1, 1]]])
    expected = smf.ols(formula, iris).fit().t_test(contrasts)
    np.testing.assert_allclose(
        table[QUANTILES], np.column_stack([expected.effect, expected.conf_int()])
    )


def test_invalid_comparison_names_its_cause():
    fit = get_example_fit("normal")
    logged = jt.fit("log(w) ~ g", build_grouped_frame(), family="normal")
    for call, message in [
        *(
            (lambda x=x: fit.compare_levels("g", rope=x), "half-width")
            for x in (-1, (1, 0), "a", True, np.nan)
        ),
        (lambda: logged.compare_levels("g", back_transform=True, rope=0.1), "increasing ratios"),
        (lambda: logged.compare_levels("g", back_transform=True, standardize=True), "not both"),
        (lambda: fit.compare_levels("g", back_transform=True), "cannot invert"),
        (lambda: fit.compare_levels("g", simultaneous="tukey"), "True or False"),
        (
            lambda: fit.compare_levels("x1", at={"x1": range(200)}, simultaneous=True),
            "at most 5,000",
        ),
        (lambda: fit.compare_slopes("x1", by=None), "by must name"),
        (fit.compute_icc, "no group effects"),
        (lambda: fit.predict(group_effects={"g": "new"}), "not a grouping factor"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_icc_is_the_usual_ratio_for_normal_errors():
    fit = jt.fit(
        "strength ~ (1 | batch / cask)", load("lme4/Pastes"), family="normal", **FAST_OPTIONS
    )
    variances = fit.draws.pooled["group_sd"] ** 2
    ratios = variances.T / (variances.sum(axis=1) + fit.draws.pooled["sigma"] ** 2)
    table = fit.compute_icc()
    assert list(table.index) == ["batch", "batch:cask"]
    np.testing.assert_allclose(table, np.quantile(ratios, PROBABILITIES, axis=1).T)


def test_icc_averages_slopes_over_the_observations_for_any_nu():
    sleep = load("lme4/sleepstudy")
    fit = jt.fit("Reaction ~ Days + (1 + Days | Subject)", sleep, nu=1, **FAST_OPTIONS)
    draws = fit.draws.pooled
    (intercept, slope), correlation = draws["group_sd"].T, draws["group_cor"][:, 0]
    variance = intercept**2 + 2 * correlation * intercept * slope * 4.5 + slope**2 * 28.5
    ratios = variance / (variance + (draws["sigma"] / stats.norm.ppf(0.75)) ** 2)
    np.testing.assert_allclose(fit.compute_icc().iloc[0], np.quantile(ratios, PROBABILITIES))


@pytest.mark.parametrize(
    "kind", [kind for kind in STRUCTURED_MODELS if "|" in STRUCTURED_MODELS[kind][0]]
)
def test_icc_of_every_draw_is_a_fraction(kind):
    extremes = get_structured_fit(kind).compute_icc(1 - 1e-12)
    assert ((extremes > 0) & (extremes < 1)).all(axis=None)


def test_each_factor_has_its_own_choice_of_group_effects():
    fit, new = get_structured_fit("normal groups"), pd.DataFrame({"x1": [0.0], "g": "b"})
    draws = fit.draws.pooled
    location = draws["beta"][:, 0] + draws["group_effects"][:, 1]
    actual = fit.predict_draws(new, "line", group_effects={"h": "none"})
    np.testing.assert_allclose(actual.to_numpy().ravel(), location)
    new = new.assign(h="unseen", x2=0.0)
    sd = np.hypot(np.exp(draws["log_sigma"][:, 0]), draws["group_sd"][:, 1])
    actual = fit.predict_cdf(new, 3, group_effects={"g": "fitted", "h": "new"})
    assert actual.item() == pytest.approx(stats.norm.cdf(3, location, sd).mean())
    with pytest.raises(ValueError, match="no effect for the level 'unseen' of h"):
        fit.predict(new, group_effects={"g": "new"})
    with pytest.raises(ValueError, match=r"group_effects\['h'\]='zero' is not known"):
        fit.predict(new, group_effects={"h": "zero"})


def test_icc_and_effect_size_do_not_depend_on_the_units_of_the_weights():
    data = load("nlme/Machines").assign(w=np.tile([1.0, 2, 5], 18))
    options = {"family": "normal", **FAST_OPTIONS}
    formula = "score ~ Machine + (1 | Worker)"
    first, second = (jt.fit(formula, data, weights=data.w * x, **options) for x in (1, 100))
    np.testing.assert_allclose(*(x.compute_icc()["median"] for x in (first, second)), atol=0.05)
    sizes = (x.compare_levels("Machine", standardize=True)["median"] for x in (first, second))
    np.testing.assert_allclose(*sizes, rtol=0.05)
