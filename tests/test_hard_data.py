"""Under defaults, fits of real and ill-conditioned data converge or are correctly refused."""

import numpy as np
import pytest
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jeffreys_t as jt
from jeffreys_t.guard.exact_fit import ties
from tests.datasets import load
from tests.guard.cases import simulate_imputed
from tests.references import PROBABILITIES, assert_quantiles_match

AFFAIRS = "affairs ~ age + yearsmarried + religiousness + rating"
REAL_DATA_FORMULAS = {
    "AER/CPS1985": "wage ~ education + experience + gender",
    "carData/Davis": "weight ~ height * sex",
    "carData/Duncan": "prestige ~ income + education + type",
    "datasets/BOD": "demand ~ Time",
    "datasets/cars": "dist ~ speed",
    "datasets/InsectSprays": "count ~ spray",
    "datasets/iris": "Sepal_Length ~ .",
    "datasets/LifeCycleSavings": "sr ~ .",
    "datasets/longley": "Employed ~ .",
    "datasets/mtcars": "mpg ~ wt + C(carb)",
    "datasets/OrchardSprays": "decrease ~ treatment + C(rowpos) + C(colpos)",
    "datasets/PlantGrowth": "weight ~ group",
    "datasets/pressure": "pressure ~ temperature",
    "datasets/quakes": "stations ~ mag + depth",
    "datasets/sleep": "extra ~ C(group) + C(ID)",
    "datasets/swiss": "Fertility ~ .",
    "datasets/trees": "Volume ~ Girth + Height",
    "datasets/warpbreaks": "breaks ~ wool * tension",
    "datasets/women": "weight ~ height",
    "MASS/Animals": "log(brain) ~ log(body)",
    "MASS/Boston": "medv ~ .",
    "MASS/cement": "y ~ .",
    "robustbase/aircraft": "Y ~ .",
    "robustbase/coleman": "Y ~ .",
    "robustbase/salinity": "Y ~ .",
    "robustbase/wood": "y ~ .",
}


def fit_and_assert_converged(*arguments, **options):
    fit = jt.fit(*arguments, random_seed=0, **options)
    table = fit.summary()
    assert not fit.draws.divergences
    assert table["r_hat"].max() < 1.01
    assert table[["ess_bulk", "ess_tail"]].min(axis=None) > 400
    return fit


def simulate_data(nu, n=80):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 2))
    return X, X @ [1, -2] + rng.standard_t(nu, n)


@pytest.mark.parametrize("name", REAL_DATA_FORMULAS)
def test_real_data_fit_converges(name):
    fit_and_assert_converged(REAL_DATA_FORMULAS[name], load(name, labels=False))


@pytest.mark.parametrize("nu", [0.5, 1, 1e9])
@pytest.mark.parametrize("singleton_count", [0, 3])
def test_slope_is_recovered_for_any_nu_and_singleton_dummies(nu, singleton_count):
    X, y = simulate_data(nu)
    slope = (
        fit_and_assert_converged(np.hstack([X, np.eye(len(y))[:, :singleton_count]]), y)
        .summary()
        .loc["x2"]
    )
    assert abs(slope["median"] + 2) < slope["upper"] - slope["lower"] < 1.2


def test_extreme_response_does_not_bias_slopes():
    X, y = simulate_data(4)
    y[5] = 1e15
    np.testing.assert_allclose(
        fit_and_assert_converged(X, y).summary()["median"].iloc[1:3], [1, -2], atol=0.35
    )


@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1), (-1e8, 1), (1e-8, 1), (0, 1e8), (0, 1e-8)])
def test_posterior_is_equivariant_under_shift_and_scale(column, shift, scale):
    data = np.column_stack(simulate_data(3))
    before = jt.fit(data[:, :2], data[:, 2], draws=10_000, random_seed=1).draws
    data[:, column] = data[:, column] * scale + shift
    after = fit_and_assert_converged(data[:, :2], data[:, 2]).draws
    slope, sigma = after["beta"][..., 1] * (scale if column == 0 else 1 / scale), after["sigma"]
    pairs = (slope, before["beta"][..., 1]), (sigma / (scale if column else 1), before["sigma"])
    for actual, expected in (*pairs, (after["nu"], before["nu"])):
        assert_quantiles_match(
            actual, PROBABILITIES, np.quantile(expected, PROBABILITIES), tolerance=0.01
        )


ACCEPTED_TIES = {
    "stackloss": lambda: ("stack_loss ~ .", load("datasets/stackloss", labels=False)),
    "phones": lambda: ("calls ~ year", load("MASS/phones")),
    "hills": lambda: ("time ~ dist + climb", load("MASS/hills")),
    "newcomb": lambda: ("dat ~ 1", load("MASS/newcomb")),
    "rating": lambda: ("y ~ 1", {"y": np.repeat([1, 2, 3], [44, 106, 50])}),
}
REFUSED_TIES = {
    "affairs": lambda: (AFFAIRS, load("AER/Affairs")),
    "hours": lambda: ("hushrs ~ 1", load("wooldridge/cps91")),
    "zeros": lambda: (
        "y ~ 1",
        {"y": np.append(np.zeros(225), np.random.default_rng(0).normal(size=276))},
    ),
}


@pytest.mark.parametrize("case", ACCEPTED_TIES)
def test_automatic_nu_min_resolves_moderate_ties(case):
    report = fit_and_assert_converged(*ACCEPTED_TIES[case]()).propriety
    assert report.floor_is_automatic
    assert report.nu_min > report.nu_threshold > 0
    assert jt.student_t_regression(*ACCEPTED_TIES[case]()).propriety == report


@pytest.mark.parametrize("case", REFUSED_TIES)
def test_ties_with_influential_nu_min_are_refused(case):
    arguments = REFUSED_TIES[case]()
    for call in (jt.fit, jt.student_t_regression):
        with pytest.raises(jt.ImproperPosteriorError, match="determine the result") as refusal:
            call(*arguments)
        assert refusal.value.report == jt.check_propriety(*arguments)


def test_influential_nu_min_is_removed_without_ties():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 2)), rng.normal(size=300)
    y[:90] = X[:90] @ [1, -1] + y[:90] / 2000
    fit = fit_and_assert_converged(X, y)
    assert fit.propriety.nu_min == 0


@pytest.mark.parametrize("decimal_count", [4, 6])
def test_rounding_imputed_responses_does_not_change_the_posterior(decimal_count):
    X, y = simulate_imputed(400, 3, 120)
    expected, actual = (
        fit_and_assert_converged(X[:, 1:], values) for values in (y, y.round(decimal_count))
    )
    assert actual.propriety.nu_min == expected.propriety.nu_min == pytest.approx(117 / 280 + 0.1)
    reference = np.quantile(expected.draws["sigma"], PROBABILITIES)
    assert_quantiles_match(actual.draws["sigma"], PROBABILITIES, reference, tolerance=0.03)


@pytest.mark.parametrize("decimal_count", [5, 16])
@pytest.mark.parametrize("options", [{}, {"nu_min": 0}, {"nu": 0.3}])
def test_exact_fit_at_a_mode_is_passed_to_the_guard(monkeypatch, decimal_count, options):
    monkeypatch.setattr(ties, "propose_clusters", lambda *_: [])
    monkeypatch.setattr(ties.TieSearch, "_find_exact_ties", lambda *_: [])
    X, y = simulate_imputed(400, 3, 120)
    report = jt.check_propriety(X[:, 1:], y.round(decimal_count), **options)
    assert report.exact_positions == tuple(range(120))
    assert (report.verdict == "improper") == bool(options)


def test_ill_conditioned_design_has_the_posterior_of_its_orthogonal_form():
    year = np.arange(1960.0, 2000)
    data = {"x": year, "y": np.sin(year / 9) + np.random.default_rng(3).normal(0, 0.2, 40)}
    expected, actual = (
        jt.fit(f"y ~ {terms}", data, family="normal").summary().loc["sigma", "median"]
        for terms in ("poly(x, 4)", "poly(x, 4, raw=True)")
    )
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("unit", [1e-140, 1e100])
def test_sigma_scales_with_extreme_units(unit):
    X, y = simulate_data(4)
    assert fit_and_assert_converged(X, y * unit).summary().loc[
        "sigma", "median"
    ] / unit == pytest.approx(1, abs=0.3)


def test_rounded_data_need_no_nu_min():
    rating = {"y": np.repeat([1, 2, 3, 4, 5], [10, 30, 120, 60, 20])}
    for arguments in (("y ~ 1", rating), ("weight ~ height * sex", load("carData/Davis"))):
        assert fit_and_assert_converged(*arguments, resolution=1).propriety.nu_min == 0


def sample_tobit_posterior(X, y, draw_count=20_000):
    """Return importance draws of (β, log σ) and their weights, for a flat prior and y ≥ 0."""

    def compute_loss(parameters):
        beta, log_sigma = parameters[..., :-1], parameters[..., -1:]
        z = (y - beta @ X.T) / np.exp(log_sigma)
        censored_term = special.log_ndtr(z[..., y == 0]).sum(axis=-1)
        return (z[..., y > 0] ** 2 / 2 + log_sigma).sum(axis=-1) - censored_term

    mode = optimize.minimize(compute_loss, np.append(np.zeros(X.shape[1]), 2)).x
    covariance = np.linalg.inv(approx_hess(mode, compute_loss))
    proposal = stats.multivariate_t(mode, covariance, df=8, seed=0)
    draws = proposal.rvs(draw_count)
    return draws, special.softmax(-compute_loss(draws) - proposal.logpdf(draws))


def test_censored_normal_fit_matches_tobit_posterior():
    data = load("AER/Affairs")
    side = np.where(data["affairs"] == 0, "left", "none")
    fit_and_assert_converged(AFFAIRS, data, censored=side)
    fit = fit_and_assert_converged(AFFAIRS, data, censored=side, family="normal")
    reference, weights = sample_tobit_posterior(fit.observations.X, fit.observations.y)
    reference_ess = 1 / np.square(weights).sum()
    assert reference_ess > 10_000
    quantiles = np.quantile(reference, PROBABILITIES, 0, weights=weights, method="inverted_cdf")
    # Three standard errors of a probability under the reference, whose variance is at most 1/4.
    reference_error = 3 * np.sqrt(0.25 / reference_ess)
    draws = np.dstack([fit.draws["beta"], np.log(fit.draws["sigma"])])
    for j, expected in enumerate(quantiles.T):
        assert_quantiles_match(draws[..., j], PROBABILITIES, expected, reference_error)


@pytest.mark.parametrize("family", ["t", "normal"])
def test_fully_censored_level_is_refused(family):
    data = {"y": np.append(simulate_data(4)[1], [-9] * 4), "g": ["a"] * 80 + ["low"] * 4}
    with pytest.raises(jt.ImproperPosteriorError, match=r"g\[T.low\]"):
        jt.fit("y ~ g", data, family=family, censored=["none"] * 80 + ["left"] * 4)
