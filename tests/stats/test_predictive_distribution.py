"""Predictive quantiles, CDFs and densities, and the marginals of conjugate fits."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import integrate, stats

import jeffreys_t as jt
from tests.example_fits import (
    FIT_OPTIONS,
    STRUCTURED_MODELS,
    build_frame,
    build_grouped_frame,
    get_example_fit,
    get_structured_fit,
)

NEW = build_grouped_frame(8, seed=3)


def check_consistency(fit, row, **options):
    """Check that the CDF inverts the quantiles, and that the density integrates to it."""
    probabilities = [1e-6, 0.05, 0.5, 0.8]
    quantiles = fit.predict_quantiles(row, probabilities, **options).iloc[0].to_numpy()
    cdf = fit.predict_cdf(row.iloc[[0] * 4], quantiles, **options)
    np.testing.assert_allclose(cdf, probabilities, rtol=1e-5)
    grid = np.linspace(quantiles[1], quantiles[3], 201)
    density = np.exp(fit.predict_log_density(row.iloc[[0] * 201], grid, **options))
    assert integrate.simpson(density, grid) == pytest.approx(0.75, rel=1e-5)


@pytest.mark.parametrize("kind", [*FIT_OPTIONS, *STRUCTURED_MODELS])
def test_cdf_inverts_quantiles_and_density_integrates_to_it(kind):
    fit = get_example_fit(kind) if kind in FIT_OPTIONS else get_structured_fit(kind)
    check_consistency(fit, NEW.iloc[[2]])
    assert fit.predict_cdf(NEW.iloc[:2], [-np.inf, np.inf]).tolist() == [0, 1]
    assert fit.predict_log_density(NEW, np.inf).eq(-np.inf).all()


def test_conjugate_predictive_distribution_matches_statsmodels():
    data, fit = build_frame(), get_example_fit("weighted normal")
    wls = smf.wls("I(y - o) ~ x1 + x2 + g", data.reset_index(), weights=data.w.values).fit()
    prediction = wls.get_prediction(NEW.reset_index(), weights=NEW.w.values)
    expected = stats.t(wls.df_resid, prediction.predicted_mean + NEW.o.values, prediction.se_obs)
    np.testing.assert_allclose(fit.predict_quantiles(NEW, 0.999)[0.999], expected.ppf(0.999))
    np.testing.assert_allclose(fit.predict_cdf(NEW, 1.5), expected.cdf(1.5))
    np.testing.assert_allclose(fit.predict_log_density(NEW), expected.logpdf(NEW.y))
    np.testing.assert_allclose(fit.predict_log_density(), fit.predict_log_density(data))

    np.testing.assert_allclose(
        fit.get_marginal_distribution("x2").interval(0.9), wls.conf_int(0.1).loc["x2"]
    )
    np.testing.assert_allclose(
        fit.get_marginal_distribution("sigma2").interval(0.9),
        wls.ssr / stats.chi2.ppf([0.95, 0.05], wls.df_resid),
    )
    with pytest.raises(ValueError, match="sigma2"):
        fit.get_marginal_distribution("sigma")
    with pytest.raises(ValueError, match="Only a conjugate fit"):
        get_example_fit("censored normal").get_marginal_distribution("x2")


@pytest.mark.parametrize(("row_count", "ci_prob"), [(3, 0.999), (3, 0.5), (12, 0.95), (5000, 0.9)])
def test_conjugate_hdi_has_equal_densities_at_its_limits(row_count, ci_prob):
    fit = jt.fit("y ~ x1", build_frame(row_count), family="normal")
    table = fit.summary(ci_prob, interval="hdi")
    variance, limits = fit.get_marginal_distribution("sigma2"), table.loc["sigma"].values[1:3]
    assert np.diff(variance.cdf(limits**2)) == pytest.approx(ci_prob)
    assert np.diff(variance.logpdf(limits**2) + np.log(limits)) == pytest.approx(0, abs=1e-7)
    np.testing.assert_allclose(table.loc["x1"], fit.summary(ci_prob).loc["x1"])


@pytest.mark.parametrize(
    ("response", "invert"),
    [
        ("log(`a b`)", np.exp),
        ("np.log10(`a b` + 2)", lambda x: 10**x - 2),
        ("log2(`a b` - 0.5)", lambda x: 2**x + 0.5),
        ("log1p(`a b`)", np.expm1),
    ],
)
def test_back_transform_gives_the_recorded_scale(response, invert):
    data = build_frame().eval("positive = 1 + exp(y / 4)").rename(columns={"positive": "a b"})
    fit, new = jt.fit(f"{response} ~ x1", data, family="normal"), data.iloc[:3]
    np.testing.assert_allclose(fit.predict(new, back_transform=True), invert(fit.predict(new)))
    np.testing.assert_allclose(
        fit.predict_draws(new, back_transform=True, random_seed=0),
        invert(fit.predict_draws(new, random_seed=0)),
    )
    check_consistency(fit, new.iloc[[0]], back_transform=True)
    np.testing.assert_allclose(fit.predict_log_density(new), fit.predict_log_density()[:3])
    np.testing.assert_allclose(
        fit.predict_log_density(new, back_transform=True),
        fit.predict_log_density(new, "a b", back_transform=True),
    )
    assert fit.predict_cdf(new, -3, back_transform=True).eq(0).all()
    assert fit.predict_log_density(new, -3, back_transform=True).eq(-np.inf).all()


@pytest.mark.parametrize("response", ["y", "y - o", "array"])
def test_back_transform_needs_a_logarithm_in_the_formula(response):
    data = build_frame()
    arguments = (data[["x1"]], data.y) if response == "array" else (f"{response} ~ x1", data)
    fit = jt.fit(*arguments, family="normal")
    for method, values in [
        (fit.predict, ()),
        (fit.predict_draws, ()),
        (fit.predict_quantiles, (0.5,)),
        (fit.predict_cdf, (1,)),
        (fit.predict_log_density, (1,)),
    ]:
        with pytest.raises(ValueError, match=r"cannot invert the response y.*log\(y\) ~ x"):
            method(data[["x1"]], *values, back_transform=True)


@pytest.mark.parametrize("response", ["sqrt(w)", "log(w / 2)", "I(y - o)"])
def test_other_transforms_are_refused(response):
    fit = jt.fit(f"{response} ~ x1", build_frame(), family="normal")
    with pytest.raises(ValueError, match="cannot invert"):
        fit.predict(back_transform=True)
    with pytest.raises(ValueError, match="Pass it as value="):
        fit.predict_log_density(NEW)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict(kind="response"), 'kind="observation" for a new response'),
        (lambda fit: fit.predict(kind="mean"), 'kind="line" for the linear predictor'),
        (lambda fit: fit.predict(group_effects="zero"), "'fitted', 'new', 'none'"),
        (lambda fit: fit.predict(back_transform="log"), "True or False"),
        (lambda fit: fit.predict(weight=1), "no option 'weight'"),
        (lambda fit: fit.predict_quantiles(NEW, [5, 95]), "between 0 and 1"),
        (lambda fit: fit.predict_quantiles(NEW, [0.5, np.nan]), "between 0 and 1"),
        (lambda fit: fit.predict_cdf(NEW, [1, 2]), "has 2 values, but the data have 8 rows"),
        (lambda fit: fit.predict_cdf(NEW, "g"), "'g' is missing or not a number"),
        (lambda fit: fit.predict_cdf(None, np.nan), "missing or not a number"),
        (lambda fit: fit.predict_log_density(NEW.drop(columns="y")), "value="),
    ],
)
def test_invalid_arguments_are_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(get_example_fit("normal"))
