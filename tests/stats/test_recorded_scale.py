"""Effects, means and leave-one-out on the recorded scale of a transformed response."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import integrate, stats

import jeffreys_t as jt
from tests.datasets import load
from tests.example_fits import FAST_OPTIONS, build_frame, get_example_fit, get_structured_fit

QUANTILES = ["median", "lower", "upper"]
PROBABILITIES = [0.5, 0.025, 0.975]


@cache
def get_wage_fits(response="np.log(wage)"):
    wages = load("AER/CPS1985")
    formula = f"{response} ~ education + experience + I(experience**2) + gender"
    return jt.fit(formula, wages, family="normal", random_seed=1), smf.ols(formula, wages).fit()


@pytest.mark.parametrize("response", ["np.log(wage)", "np.log10(wage)"])
def test_ratio_matches_statsmodels(response):
    ols = get_wage_fits()[1]
    options = {"back_transform": True, "rope": (0.8, 1.25)}
    row = get_wage_fits(response)[0].compare_levels("gender", **options).loc["male / female"]
    estimate, se = ols.params["gender[T.male]"], ols.bse["gender[T.male]"]
    posterior = stats.t(ols.df_resid, estimate, se)
    np.testing.assert_allclose(row[QUANTILES], np.exp(posterior.ppf(PROBABILITIES)))
    assert row["p_rope"] == pytest.approx(np.diff(posterior.cdf(np.log([0.8, 1.25])))[0])
    assert row["p_positive"] == pytest.approx(posterior.sf(0))


def test_shifted_logarithm_gives_differences_of_medians():
    fit = get_wage_fits("np.log1p(wage)")[0]
    new = load("AER/CPS1985")[["education", "experience"]].mean().to_dict()
    new = pd.DataFrame(new | {"gender": ["female", "male"]})
    np.testing.assert_allclose(
        fit.compute_marginal_means("gender", back_transform=True),
        fit.predict(new, "line", back_transform=True),
    )
    differences = fit.predict_draws(new, "line", back_transform=True).diff("obs")
    row = fit.compare_levels("gender", back_transform=True).loc["male - female"]
    np.testing.assert_allclose(row[QUANTILES], np.quantile(differences, PROBABILITIES))


@pytest.mark.parametrize("variable", ["x1", "o", "x2"])
def test_slope_matches_finite_differences_of_predictions(variable):
    data = build_frame().eval("y = exp(y / 3)")
    options = {"offset": "o", "sigma": "~ x2", "family": "normal", **FAST_OPTIONS}
    fit = jt.fit("log2(y + 1) ~ x1 * g + I(x1**2)", data, **options)
    table = fit.compute_slopes(variable, by="g", back_transform=True)
    for level, rows in data.groupby("g"):
        lower, upper = (
            fit.predict_draws(
                rows.eval(f"{variable} = {variable} + {h}"), "line", back_transform=True
            )
            for h in (-1e-5, 1e-5)
        )
        expected = np.quantile((upper - lower).mean("obs") / 2e-5, PROBABILITIES)
        np.testing.assert_allclose(table.loc[level, QUANTILES], expected, rtol=1e-6)


def test_lognormal_mean_matches_statsmodels():
    fit, ols = get_wage_fits()
    new = load("AER/CPS1985").iloc[:4]
    expected = np.exp(ols.predict(new) + ols.scale / 2)
    np.testing.assert_allclose(fit.predict_mean(new)["median"], expected, rtol=3e-4)
    np.testing.assert_allclose(
        fit.predict_mean(new, back_transform=False), fit.predict(new, "line")
    )
    np.testing.assert_allclose(
        get_wage_fits("np.log2(wage)")[0].predict_mean(new), fit.predict_mean(new)
    )


@pytest.mark.parametrize(("row_count", "scale"), [(8, 1.0), (200, 3.0), (30, 1e-6)])
def test_lognormal_mean_interval_matches_quadrature(row_count, scale):
    data = build_frame(row_count).eval(f"y = exp({scale} * y / 2)")
    fit = jt.fit("log(y) ~ x1", data, family="normal", weights="w", offset=0.3)
    wls = smf.wls("np.log(y) ~ x1", data, weights=data.w).fit()
    prediction = wls.get_prediction(pd.DataFrame({"x1": [0.5]}))
    location, leverage = prediction.predicted_mean[0], prediction.var_pred_mean[0] / wls.scale
    variance = stats.invgamma(wls.df_resid / 2, scale=wls.ssr / 2)
    limits = np.log(fit.predict_mean({"x1": 0.5}, weights=2, offset=0.3).iloc[0].to_numpy())
    uniforms = np.linspace(1e-9, 1 - 1e-9, 20_001)
    v = variance.ppf(uniforms)[:, None]
    cdf = integrate.trapezoid(
        stats.norm.cdf(limits, location + v / 4, np.sqrt(v * leverage)), uniforms, axis=0
    )
    np.testing.assert_allclose(cdf, PROBABILITIES, atol=1e-4)


def test_lognormal_mean_includes_the_variance_of_new_levels():
    sleep = load("lme4/sleepstudy")
    fit = jt.fit("log(Reaction) ~ Days + (1 | Subject)", sleep, family="normal", **FAST_OPTIONS)
    draws = fit.draws.pooled
    log_mean = draws["beta"] @ [1, 3] + (draws["sigma"] ** 2 + draws["group_sd"][:, 0] ** 2) / 2
    actual = fit.predict_mean({"Days": 3, "Subject": 0}, group_effects="new").iloc[0]
    np.testing.assert_allclose(actual, np.exp(np.quantile(log_mean, PROBABILITIES)))


def test_skewed_mean_matches_quadrature():
    fit = get_structured_fit("skewed")
    shape = {"nu": np.array([1.8, 3.0, 50.0]), "skew": np.array([0.6, -0.3, 0.9])}

    def compute_moment(z):
        return z * np.exp(fit.spec.family.compute_log_density(np.full(3, z), shape))

    expected = sum(
        integrate.quad_vec(compute_moment, 0, x)[0] * np.sign(x) for x in (-np.inf, np.inf)
    )
    np.testing.assert_allclose(fit.spec.family.compute_mean(shape), expected, rtol=1e-5)
    draws = fit.draws.pooled
    means = draws["beta"][:, 0] + draws["sigma"] * fit.spec.family.compute_mean(draws)
    np.testing.assert_allclose(
        fit.predict_mean({"x1": 0}).iloc[0], np.quantile(means, PROBABILITIES)
    )


def test_missing_mean_is_an_error_with_its_reason():
    data = build_frame()
    for fit, message in [
        (jt.fit("log(w) ~ x1", data, nu=30, **FAST_OPTIONS), "w has no mean.*any ν"),
        (get_example_fit("fixed"), "no mean if ν ≤ 1.*probability 1"),
        (jt.fit("time ~ dist + climb", load("MASS/hills"), **FAST_OPTIONS), "nu_min=2"),
        (jt.fit("sqrt(w) ~ x1", data, family="normal"), "^The recorded units.*cannot invert"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict_mean()


@pytest.mark.parametrize(
    ("response", "derivative"),
    [
        ("log(w)", "1 / w"),
        ("np.log10(2 * w + 1)", "2 / (2 * w + 1) / log(10)"),
        ("sqrt(w)", "0.5 / sqrt(w)"),
        ("I(-1 / w)", "1 / w**2"),
        ("I((w**-0.5 - 1) / 3)", "w**-1.5 / 6"),
        ("I(w ** (1 / 3))", "w ** (-2 / 3) / 3"),
        ("np.arcsinh(w / 2)", "1 / sqrt(4 + w**2)"),
        ("log(5 - w)", "1 / (5 - w)"),
    ],
)
def test_compare_adds_the_jacobian(response, derivative):
    data = build_frame()
    fits = {x: jt.fit(f"{x} ~ x1", data, family="normal", draws=100) for x in (response, "w")}
    expected = fits[response].loo().elpd + np.log(data.eval(derivative)).sum()
    table = jt.compare(fits)
    assert table.loc[response, "elpd"] == pytest.approx(expected)
    assert table.loc["w", "elpd"] == pytest.approx(fits["w"].loo().elpd)
    assert table.loc[response, "p"] == pytest.approx(fits[response].loo().p)
    cells = jt.build_table(fits | {"other": get_wage_fits()[0]}, elpd=True).loc["elpd (SE)"]
    assert cells[response] == "{elpd:z.1f} ({se:.1f})".format(**table.loc[response])
    assert cells["other"].startswith(f"{get_wage_fits()[0].loo().elpd:.1f}")


def test_censored_rows_have_no_jacobian():
    data = build_frame().assign(event=lambda d: d.w < 2.5)
    options = {"family": "normal", "event": "event", **FAST_OPTIONS}
    fits = {x: jt.fit(f"{x} ~ x1", data, **options) for x in ("log(w)", "w")}
    expected = fits["log(w)"].loo().elpd - np.log(data.w[data.event]).sum()
    assert jt.compare(fits).loc["log(w)", "elpd"] == pytest.approx(expected)
    fits["log(1 / w)"] = jt.fit("log(1 / w) ~ x1", data, **options)
    assert jt.compare(fits).loc["log(1 / w)", "elpd"] == pytest.approx(expected, abs=0.5)
    options |= {"event": None, "censored": np.where(data.event, "none", "right")}
    with pytest.raises(ValueError, match="censored differently"):  # The censored side is reversed.
        jt.compare(fits | {"reciprocal": jt.fit("I(1 / w) ~ x1", data, **options)})


def test_intervals_are_the_same_events_on_both_scales():
    data = build_frame().eval("lower = floor(2 * w - 0.5)").eval("upper = lower + 1")
    options = {"family": "normal", "upper_bound": "upper", **FAST_OPTIONS}
    fits = {x: jt.fit(f"{x} ~ x1", data, **options) for x in ("log(lower)", "lower")}
    assert jt.compare(fits).loc["log(lower)", "elpd"] == pytest.approx(
        fits["log(lower)"].loo().elpd
    )


def test_incomparable_transforms_are_refused():
    data = build_frame().assign(count=np.arange(40))
    for responses, compare, message in [
        (("y", "I(y**2)"), jt.compare, "differ in rows"),
        (("w", "log(count + 1)"), jt.compare, "differ in rows"),
        (("count", "sqrt(count)"), jt.compare, "infinite derivative in row row 0"),
        (("w", "log(w)"), lambda fits: jt.log_bayes_factor(*fits.values()), "jt.compare accepts"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare({x: jt.fit(f"{x} ~ x1", data, family="normal", draws=100) for x in responses})


@pytest.mark.parametrize("back_transform", [False, True])
def test_slopes_are_compared_over_the_same_rows(back_transform):
    cars = load("datasets/mtcars")
    fit = jt.fit("log(mpg) ~ C(am) + log(wt)", cars, family="normal", random_seed=1)
    actual = fit.compare_slopes("wt", "am", back_transform=back_transform).loc["1 - 0", QUANTILES]
    intercept, am, wt = fit.draws.pooled["beta"].T
    x = cars[["wt"]].to_numpy()
    expected = (np.exp(intercept) * np.expm1(am) * wt * x ** (wt - 1)).mean(axis=0) * back_transform
    np.testing.assert_allclose(actual, np.quantile(expected, PROBABILITIES), 1e-6, 1e-9)
