"""`check_model` on scale models, skewed errors, group effects and several observed variables."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import jeffreys_t as jt
from tests.datasets import load
from tests.model_check.test_check import add_power_law, summarize_report

SPRAYS = load("datasets/InsectSprays").astype({"spray": "category"})
DYESTUFF = load("lme4/Dyestuff").astype({"Batch": "category"})
SLEEP = load("lme4/sleepstudy").query("Subject < 335")
ARM = np.repeat([0, 1], [6, 9])
UNTIED = np.random.default_rng(0).normal(size=15)
TIED = np.append([2, 2, 2, 2, 1, 5], UNTIED[6:])  # In the first arm, s = 4 and r = 1.


def check_two_arms(sigma, y=TIED, nu=lambda: jt.IndependenceJeffreys("nu"), arm=ARM):
    with pm.Model() as model:
        mu, scale = pm.Flat("mu", shape=2)[arm], sigma()[arm]
        pm.StudentT("y", nu(), mu=mu, sigma=scale, observed=y)
    return jt.check_model(model)


def add_flat_scales():
    return pt.exp(pm.Flat("log_sigma", shape=2))


def add_tilted_scales():
    sigma = pm.HalfFlat("sigma", shape=2)
    pm.Potential("jeffreys", -pt.log(sigma).sum())
    return sigma


@pytest.mark.parametrize(
    ("sigma", "threshold"),
    [
        (add_flat_scales, 3 / 2),
        (add_tilted_scales, 3 / 2),
        (lambda: pm.HalfFlat("sigma", shape=2), 1),
        (lambda: pm.HalfNormal("sigma", [1, 5]), 1),
        (lambda: pt.sqrt(pm.Exponential("variance", 1, shape=2)), 1 / 2),
        (lambda: pt.stack([pm.Gamma("first", 2.5, 1), pm.LogNormal("second")]), 1 / 4),
        (lambda: pt.stack([pm.LogNormal("first"), pm.HalfCauchy("second", 1)]), None),
        (lambda: pm.LogNormal("sigma", shape=2), None),
        (lambda: pm.Uniform("sigma", 0.1, 9, shape=2), None),
    ],
)
def test_two_arms_have_the_threshold_of_their_scale_priors(sigma, threshold):
    """ν* = (s − r − b)/(n − s) in the tied arm, under a prior like σ^(b − 1)."""
    report = check_two_arms(sigma)
    assert report.verdict == ("improper" if threshold else "proper")
    if threshold:
        assert report.nu_threshold == pytest.approx(threshold)
        assert set(report.exact_positions) >= {0, 1, 2, 3}
        assert check_two_arms(sigma, nu=lambda: threshold + 0.01).verdict == "proper"


def test_union_of_levels_with_a_shared_mean_decides():
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", shape=2)[np.repeat([0, 1], 5)]
        y = [0, 0, 0, 1, 3, 0, 0, 0, 2, 7]
        pm.StudentT("y", 0.6, mu=pm.Flat("mu"), sigma=sigma, observed=y)
    report = jt.check_model(model)
    assert (report.verdict, report.nu_threshold) == ("improper", (6 - 1 - 2) / 4)


@pytest.mark.parametrize(
    ("sigma", "min_count"),
    [
        (lambda: pm.HalfNormal("sigma", shape=2), 1),
        (add_flat_scales, 2),
        (lambda: pm.HalfFlat("sigma", shape=2), 3),
    ],
)
def test_small_arm_needs_rows_according_to_its_prior(sigma, min_count):
    for count in range(max(min_count - 1, 1), min_count + 1):
        report = check_two_arms(sigma, UNTIED, lambda: 4, (np.arange(15) < count).astype(int))
        assert report.verdict == ("proper" if count == min_count else "improper")


@pytest.mark.parametrize("level_count", [1, 2, 3])
def test_levels_that_share_a_threshold_multiply_their_masses(level_count):
    """Each level has ν* = (5 − 1 − 1)/2 and, independently of the others, the mass 1/(ν − ν*)."""
    levels = np.repeat(np.arange(level_count), 7)
    y = np.tile([3, 3, 3, 3, 3, 1, 8.5], level_count) + levels
    for shape, expected in (level_count, "improper"), (level_count + 0.5, "proper"):
        with pm.Model() as model:
            mu, sigma = pm.Flat("mu", shape=level_count), pm.Exponential("s", 1, shape=level_count)
            nu = 1.5 + pm.Gamma("excess", shape, 1)
            pm.StudentT("y", nu, mu=mu[levels], sigma=sigma[levels], observed=y)
        assert jt.check_model(model).verdict == expected


def test_levels_tied_at_different_values_of_one_mean_add_their_masses():
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", shape=2)[np.repeat([0, 1], 6)]
        y = [0, 0, 0, 0, 1, 3, 9, 9, 9, 9, 2, 7]
        pm.StudentT("y", 1 + pm.Gamma("excess", 2, 1), mu=pm.Flat("mu"), sigma=sigma, observed=y)
    assert jt.check_model(model).verdict == "proper"


def check_with_known_scale(y, levels, sigma, has_effects):
    """Check a model with one row of known scale in each of three levels, before the rows `y`."""
    with pm.Model() as model:
        mu = pm.Flat("mu") + pt.zeros(3)
        if has_effects:
            mu += pm.HalfCauchy("tau", 1) * pm.Normal("z", shape=3)
        pm.StudentT("known", 0.6, mu=mu, sigma=[1, 2, 3], observed=[0.3, -1.1, 2.6])
        pm.StudentT("y", 0.6, mu=mu[levels], sigma=sigma(), observed=y)
    return jt.check_model(model)


@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize(
    ("sigma", "exponent"), [(lambda: pt.exp(pm.Flat("s")), 0), (lambda: pm.HalfNormal("s"), 1)]
)
def test_rows_with_a_known_scale_neither_add_nor_remove_a_singularity(sigma, exponent, has_effects):
    for levels in np.arange(9) % 3, np.arange(9) % 2:
        assert check_with_known_scale(UNTIED[:9], levels, sigma, has_effects).verdict == "proper"
    report = check_with_known_scale([4] * 7 + [1, 6], np.zeros(9, int), sigma, has_effects)
    assert (report.verdict, report.nu_threshold) == ("improper", (7 - 1 - exponent) / 2)
    assert report.exact_positions == tuple(range(3, 10))


def test_coefficient_that_only_known_scales_identify_is_not_refused():
    with pm.Model() as model:
        mu = pm.Flat("mu", shape=2) + pm.HalfNormal("tau") * pm.Normal("z", shape=2)
        pm.Normal("known", mu[0], 1, observed=0.4)
        pm.Normal("y", mu[1], pt.exp(pm.Flat("log_sigma")), observed=UNTIED)
    assert jt.check_model(model).verdict == "unknown"


def test_one_observed_variable_for_each_arm():
    with pm.Model() as model:
        nu = pm.Exponential("nu", 1 / 29) + 0.5
        for k, name in enumerate(["drug", "placebo"]):
            mu, sigma = pm.Normal(f"{name}_mu"), pm.HalfNormal(f"{name}_sigma")
            pm.StudentT(name, nu, mu=mu, sigma=sigma, observed=TIED[k == ARM])
    report = jt.check_model(model)
    assert summarize_report(report) == ("improper", 4, 1, 0.5)
    assert report.exact_rows == tuple(f"drug[{i}]" for i in range(4))


@pytest.mark.filterwarnings("ignore:For backward compatibility")  # pandas, to Bambi.
def test_bambi_distributional_model():
    formula, flat = bmb.Formula("count ~ spray", "sigma ~ spray"), bmb.Prior("Flat")
    report = jt.check_model(bmb.Model(formula, SPRAYS, family="t"))
    assert report.verdict == "proper"  # Normal priors on γ outweigh the ties.
    flat_priors = {"Intercept": flat, "spray": flat}
    model = bmb.Model(formula, SPRAYS, family="t", priors=flat_priors | {"sigma": flat_priors})
    assert summarize_report(jt.check_model(model))[::2] == ("improper", pytest.approx(4 / 7))


def check_skewed_model(skew):
    with pm.Model() as model:
        mu, nu = pm.Flat("mu"), jt.IndependenceJeffreys("nu")
        jt.SkewStudentT("y", nu, mu, add_power_law(-1), skew(), observed=TIED)
    return jt.check_model(model)


def test_skewness_needs_a_proper_prior():
    for skew in (
        lambda: 0.3,
        lambda: pm.Uniform("skew", -1, 1),
        lambda: 2 * pm.Beta("skew", 0.5, 0.5) - 1,
        lambda: pt.tanh(pm.Normal("skew")),
    ):
        assert summarize_report(check_skewed_model(skew)) == ("improper", 4, 3 / 11, 0)
    for skew in (lambda: pt.tanh(pm.Flat("skew")), lambda: pm.Uniform("skew", 1, 2), lambda: 1.0):
        assert check_skewed_model(skew).verdict == "unknown"


def add_centered_effects(tau, count):
    return pm.Normal("effects", pm.Flat("mu"), tau, shape=count)


def add_noncentered_effects(tau, count):
    return pm.Flat("mu") + tau * pm.Normal("z", shape=count)


def check_one_way_model(tau, level_count=6, effects=add_noncentered_effects):
    levels = np.arange(30) % level_count
    with pm.Model() as model:
        mu = effects(tau(), level_count)[levels]
        pm.Normal("y", mu, add_power_law(-1), observed=DYESTUFF.Yield)
    return jt.check_model(model)


@pytest.mark.parametrize("effects", [add_centered_effects, add_noncentered_effects])
@pytest.mark.parametrize(
    ("tau", "min_level_count"),
    [
        (lambda: pm.HalfCauchy("tau", 1), 1),
        (lambda: pm.Gamma("precision", 1, 1) ** -0.5, 1),
        (lambda: pm.HalfFlat("tau"), 3),
        (lambda: pt.sqrt(pm.HalfFlat("variance")), 4),
        (lambda: pt.exp(pm.Flat("log_tau")), 11),
    ],
)
def test_one_way_model_needs_levels_according_to_its_prior(tau, min_level_count, effects):
    """The conditions of Hobert and Casella (1996); a flat log τ is improper for any count."""
    if min_level_count > 1:
        assert check_one_way_model(tau, min_level_count - 1, effects).verdict == "improper"
    if min_level_count < 11:
        assert check_one_way_model(tau, min_level_count, effects).verdict == "proper"


def add_tilted_tau():
    tau = pm.HalfFlat("tau")
    pm.Potential("tilt", -pt.log(tau))
    return tau


def test_potential_changes_the_prior_on_tau():
    assert check_one_way_model(add_tilted_tau).verdict == "improper"


@pytest.mark.parametrize(
    "components",
    [
        {"tau": lambda: pt.exp(pm.Flat("log_tau")) + 1e-9},
        {"tau": lambda: pt.maximum(pm.HalfFlat("tau"), 1e-200)},
        {"tau": lambda: pm.HalfFlat("first") * pm.HalfFlat("second")},
        {"tau": lambda: pm.Normal("tau")},
        {"tau": lambda: -pm.HalfNormal("tau"), "effects": add_centered_effects},
        {"effects": lambda tau, count: pm.Flat("mu") + tau * pm.Cauchy("z", 0, 1, shape=count)},
        {"effects": lambda tau, count: pm.Flat("mu") + tau * pm.Normal("z", 1, shape=count)},
        {"effects": lambda tau, count: add_noncentered_effects(tau, count) + tau},
        {"effects": lambda tau, count: np.tri(count) @ add_noncentered_effects(tau, count)},
    ],
)
def test_other_hierarchies_give_unknown(components):
    arguments = {"tau": lambda: pm.HalfFlat("tau")} | components
    assert check_one_way_model(**arguments).verdict == "unknown"


@pytest.mark.filterwarnings("ignore:For backward compatibility")  # pandas, to Bambi.
@pytest.mark.parametrize("noncentered", [False, True])
def test_bambi_group_effects(noncentered):
    def check_bambi_model(formula, data, **options):
        return jt.check_model(bmb.Model(formula, data, noncentered=noncentered, **options))

    assert check_bambi_model("Reaction ~ Days + (Days | Subject)", SLEEP).verdict == "proper"
    flat_tau = {"1|Batch": bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfFlat"))}
    flat_tau["Intercept"] = bmb.Prior("Flat")
    two_batches = DYESTUFF[:10].astype({"Batch": str})
    report = check_bambi_model("Yield ~ (1 | Batch)", two_batches, priors=flat_tau)
    assert report.verdict == "improper"
    tied = pd.DataFrame({"g": np.arange(20) // 4}).assign(
        y=lambda d: np.sqrt(d.g + 2) + (d.index % 4 == 0) * np.log(d.index + 2)
    )
    report = check_bambi_model("y ~ (1 | g)", tied, family="t")
    assert (report.verdict, report.nu_threshold) == ("improper", pytest.approx((15 - 5 - 1) / 5))


@pytest.mark.parametrize(
    "effects",
    [
        lambda covariance: pm.MvNormal("u", 0, covariance, shape=(8, 2)),
        lambda covariance: pm.Normal("z", shape=(8, 2)) @ pt.linalg.cholesky(covariance).T,
        lambda covariance: (pt.linalg.cholesky(covariance) @ pm.Normal("z", shape=(2, 8))).T,
    ],
)
def test_group_covariance_matches_check_propriety(effects):
    levels = pd.factorize(SLEEP.Subject)[0] % 8
    data, X = SLEEP.assign(level=levels), np.column_stack([np.ones(len(SLEEP)), SLEEP.Days])
    y = data.Reaction.round(-1)

    def check_handwritten_model(convert_sigma):
        with pm.Model() as model:
            sigma, beta = add_power_law(-1), pm.Flat("beta", shape=2)
            covariance = jt.GroupCovariance("covariance", convert_sigma(sigma), levels, X)
            mu = X @ beta + (X * effects(covariance)[levels]).sum(axis=1)
            pm.StudentT("y", 0.1, mu=mu, sigma=sigma, observed=y)
        return jt.check_model(model)

    expected = jt.check_propriety("y ~ Days + (Days | level)", data.assign(y=y), nu=0.1)
    assert expected.verdict == "improper"
    assert summarize_report(check_handwritten_model(lambda x: x)) == summarize_report(expected)
    assert check_handwritten_model(pt.sqrt).verdict == "unknown"


@pytest.mark.parametrize(
    ("formula", "data", "options"),
    [
        ("count ~ spray", SPRAYS, {"sigma": "~ spray", "family": "skew_t"}),
        ("foodexp ~ income", load("quantreg/engel"), {"sigma": "~ income", "weights": "income"}),
        ("Yield ~ 1 + (1 | Batch)", DYESTUFF, {"family": "skew_t", "resolution": 5}),
        ("Reaction ~ Days + (Days | Subject)", SLEEP, {"sigma": "~ Days"}),
        ("Reaction ~ Days + (Days || Subject)", SLEEP, {}),
    ],
    ids=["level scales", "continuous scale", "rounded groups", "groups and scale", "two terms"],
)
def test_builder_model_matches_its_attached_report(formula, data, options):
    model = jt.student_t_regression(formula, data, **options)
    assert summarize_report(jt.check_model(model)) == pytest.approx(
        summarize_report(model.propriety)
    )
