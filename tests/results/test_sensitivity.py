"""The sensitivity analysis: its table, refusals and plot."""

import html

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jeffreys_t as jt
from tests.datasets import load
from tests.example_fits import FAST_OPTIONS, build_frame, get_example_fit
from tests.references import REFERENCES

HILLS = next(reference for reference in REFERENCES if reference.dataset == "MASS/hills")


@pytest.fixture(scope="module")
def hills():
    fit = jt.fit(HILLS.formula, load(HILLS.dataset), **FAST_OPTIONS)
    return fit, fit.sensitivity(progressbar=False)


def list_combinations(table):
    return list(dict.fromkeys(zip(table["prior"], table["nu_min"].round(3), strict=True)))


def test_default_varies_prior_and_lower_bound_separately(hills):
    fit, result = hills
    table, actual = result.table, list_combinations(result.table)
    assert {prior for prior, _ in actual} == {str(cls()) for cls in jt.priors.BY_NAME.values()}
    assert [bound for prior, bound in actual if prior == "independence Jeffreys"] == [
        0.132,
        1,
        2,
        4,
    ]
    assert len(table) == 5 * len(actual)
    baseline = table[:5].set_index("parameter")
    np.testing.assert_array_equal(baseline[fit.summary().columns], fit.summary())
    assert not baseline["shift"].any()
    nu = table[table["parameter"] == "nu"]
    assert (nu["lower"] >= nu["nu_min"]).all()
    last, width = table[-5:].set_index("parameter"), baseline["upper"] - baseline["lower"]
    np.testing.assert_allclose(
        last["shift"][:4], ((last["median"] - baseline["median"]) / width)[:4]
    )
    ratios = (
        last["median"]["nu"] / baseline["median"]["nu"],
        baseline["upper"]["nu"] / baseline["lower"]["nu"],
    )
    assert last["shift"]["nu"] == pytest.approx(np.log(ratios[0]) / np.log(ratios[1]))


def test_refusals_are_listed_and_explained(hills):
    fit, result = hills
    assert list_combinations(result.refused) == [("Jeffreys-rule", 0), ("independence Jeffreys", 0)]
    report = jt.check_propriety(HILLS.formula, load(HILLS.dataset), nu_min=0)
    cause = report.reason.splitlines()[0]
    assert report.n_exact == fit.propriety.n_exact == 4
    assert result.refused["reason"].iloc[1].startswith(cause)
    for text in (" ".join(repr(result).split()), html.unescape(result._repr_html_())):
        assert f"independence Jeffreys; ν > 0: {cause}" in text
        assert "Gamma(2, 0.1)" in text


def test_other_lower_bound_matches_reference_posterior(hills):
    table = hills[0].sensitivity(floors=[HILLS.nu_min], ci_prob=0.5).table
    for row in table[5:].itertuples():
        _, *quartiles, _ = HILLS.quantiles[row.parameter]
        # Four standard errors of a quartile from 400 effective draws.
        tolerance = 0.25 * (quartiles[2] - quartiles[0])
        np.testing.assert_allclose([row.lower, row.median, row.upper], quartiles, atol=tolerance)


def test_priors_and_lower_bounds_give_cartesian_product():
    result = get_example_fit("every option").sensitivity(
        iter([jt.priors.Gamma(3, 1, a=0.5)]), np.array([1, 5])
    )
    assert list_combinations(result.table)[1:] == [
        ("Gamma(3, 1), a = 0.5", bound) for bound in (1, 5)
    ]
    assert result.refused.empty
    assert "Refused" not in repr(result)


def test_default_varies_sigma_exponent_if_nu_is_known():
    fit = get_example_fit("weighted normal")
    sigma = fit.sensitivity().table.query("parameter == 'sigma'")
    assert sigma["prior"].tolist() == [f"normal errors, a = {a}" for a in (1, 0.5, 3.5)]
    weighted_ssr = np.sum(build_frame()["w"].to_numpy() * fit.residuals.to_numpy() ** 2)
    expected = np.sqrt(weighted_ssr / stats.chi2.median([35, 34, 40]))
    np.testing.assert_allclose(sigma["median"], expected)
    fixed = get_example_fit("fixed").sensitivity(["jeffreys_rule"]).table
    assert fixed["prior"].unique().tolist() == ["ν fixed at 1, a = 1", "ν fixed at 1, a = 3.5"]


@pytest.mark.parametrize(
    ("kind", "options", "error", "cause"),
    [
        ("t", {"priors": "gamma"}, TypeError, r"priors=\['gamma'\]"),
        ("t", {"floors": 1}, TypeError, r"floors=\[1\]"),
        ("t", {"priors": ["gama"]}, ValueError, "Did you mean 'gamma'"),
        ("t", {"priors": [jt.priors.Fixed(4)]}, ValueError, "not a prior on ν"),
        ("t", {"floors": [-1]}, ValueError, "nu_min must be"),
        ("t", {"ci_prob": 95}, ValueError, "ci_prob"),
        ("normal", {"floors": [1]}, ValueError, "nu_min=1"),
        ("normal", {"priors": ["gamma"]}, ValueError, "no unknown ν"),
    ],
)
def test_invalid_argument_error_names_cause(kind, options, error, cause):
    with pytest.raises(error, match=cause):
        get_example_fit(kind).sensitivity(**options)


def test_plot_matches_table(hills):
    _, result = hills
    axes = result.plot()
    plt.close(axes[0].figure)
    assert [ax.get_title() for ax in axes] == ["Intercept", "dist", "climb", "sigma", "nu"]
    assert len(axes[0].figure.axes) == 5
    assert axes[-1].get_xscale() == "log"
    rows, (*_, intervals, medians) = result.table.query("parameter == 'dist'"), axes[1].collections
    np.testing.assert_allclose(np.array(intervals.get_segments())[..., 0], rows[["lower", "upper"]])
    np.testing.assert_allclose(medians.get_offsets()[:, 0], rows["median"])
    assert [text.get_text() for text in axes[0].texts] == ["refused"] * 2
    assert axes[0].get_yticklabels()[-1].get_text() == "independence Jeffreys; ν > 0"
    ax = Figure().subplots()
    assert result.plot(["nu"], axes=ax)[0] is ax
    with pytest.raises(ValueError, match="Pass 5 axes"):
        result.plot(axes=ax)
    with pytest.raises(ValueError, match="Did you mean 'climb'"):
        result.plot(["clmb"])


def test_column_names_are_escaped():
    names = ["sigma", "<b>x</b>", "$a^$", "shift", "prior", "a/b", "größe"]
    X = build_frame(60).assign(
        **dict(zip(names, np.random.default_rng(1).normal(size=(7, 60)), strict=True))
    )
    result = jt.fit(X[names], X.y, family="normal").sensitivity()
    assert "<b>x</b>" not in result._repr_html_()
    assert "&lt;b&gt;x" in result._repr_html_()
    assert "`sigma`" in repr(result)
    axes = result.plot(names[1:3], axes=Figure().subplots(1, 2))
    axes[0].figure.draw_without_rendering()
    assert len(result.plot(axes=Figure().subplots(1, 7))) == 7  # Six coefficients and σ.


def test_priors_that_a_model_cannot_take_are_refused():
    data = build_frame(60).assign(site=np.arange(60) % 10)
    fit = jt.fit("y ~ x1 + (1 | site)", data, sigma="~ x2", family="skew_t", **FAST_OPTIONS)
    result = fit.sensitivity(["gamma", "jeffreys_rule", "villa_walker"], progressbar=False)
    assert result.table["prior"].nunique() == 2
    assert [reason.split(",")[0] for reason in result.refused["reason"]] == [
        "The prior has a = 2",
        "A discrete prior on ν is not available with group effects",
    ]
    shifts = result.table.query("parameter in ('Intercept', 'x1')")["shift"]
    assert result._tabulate_medians()["shift"].iloc[1] == round(shifts.abs().max(), 2)
    axes = result.plot(axes=Figure().subplots(1, 7))
    assert [ax.get_title() for ax in axes] == list(fit.summary().index)
