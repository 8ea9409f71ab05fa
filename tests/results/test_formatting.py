"""The text and HTML representations of a fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt
from tests.example_fits import FAST_OPTIONS, build_frame


def fit_t_sample(true_nu, **options):
    y = np.random.default_rng(4).standard_t(true_nu, 600)
    return jt.fit("y ~ 1", {"y": y}, random_seed=1, progressbar=False, cores=1, **options)


def get_unwrapped_text(fit):
    return " ".join(repr(fit).split())


@pytest.mark.parametrize(
    ("true_nu", "options", "expected_advice"),
    [
        (1, {"nu_min": 3}, "Lower `nu_min`"),
        (0.6, {"prior": "villa_walker"}, 'prior="independence"'),
        (1, {}, None),
        (1, {"nu_min": 0.8}, None),
        (30, {"nu_min": 3}, None),
        (1, {"nu": 3}, None),
    ],
)
def test_repr_notes_nu_concentrated_at_lower_bound(true_nu, options, expected_advice):
    text = get_unwrapped_text(fit_t_sample(true_nu, **options))
    assert ("concentrated at its lower bound" in text) == (expected_advice is not None)
    assert expected_advice is None or expected_advice in text


@pytest.mark.parametrize(
    ("true_nu", "options", "is_bound_influential"),
    [
        (1, {"nu_min": 3}, True),
        (1, {"nu_min": 0.95}, True),
        (1, {"nu_min": 0.6}, False),
        (4, {}, False),
        (4, {"nu": 4}, False),
        (4, {"family": "normal"}, False),
    ],
)
def test_repr_gives_propriety_argument_only_if_bound_is_influential(
    true_nu, options, is_bound_influential
):
    fit = fit_t_sample(true_nu, **options)
    assert (fit.propriety.reason in get_unwrapped_text(fit)) == is_bound_influential
    assert f"Propriety: {fit.propriety.verdict}" in repr(fit)
    assert repr(fit).splitlines()[-1].startswith("Propriety:") != is_bound_influential


@pytest.mark.parametrize("options", [{}, {"nu": 3}, {"family": "normal"}], ids=str)
def test_repr_leads_with_every_row_of_summary(options):
    fit = fit_t_sample(4, **options)
    _, table, *_ = repr(fit).split("\n\n")
    header, *rows = map(str.split, table.splitlines())
    summary = fit.summary()
    assert [row[0] for row in rows] == list(summary.index)
    actual = np.array([row[1:4] for row in rows], float)
    np.testing.assert_allclose(actual, summary[["median", "lower", "upper"]], atol=0.01)
    assert ("r_hat" in header) == ("ess_bulk" in header) == ("family" not in options)
    assert fit._repr_html_().index("<table") < fit._repr_html_().index("Propriety")


def test_repr_does_not_guess_an_unknown_method(tmp_path):
    fit = fit_t_sample(4)
    replace(fit, draws=replace(fit.draws, stats={}, method=None)).save(tmp_path / "fit.nc")
    assert "Gibbs or independence sampler, 4 × 1,000 draws\n" in repr(jt.load(tmp_path / "fit.nc"))


def test_column_names_are_escaped_and_distinct_from_parameters():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40, 3)), columns=["y", "sigma", "<b>x</b>"])
    fit = jt.fit("y ~ sigma + `<b>x</b>`", data, family="normal", **FAST_OPTIONS)
    assert fit.summary().index.is_unique
    assert "<b>x</b>" not in fit._repr_html_()
    assert "&lt;b&gt;x" in fit._repr_html_()


def test_repr_resolves_narrow_interval_far_from_zero():
    y = 1e9 + np.array([0.1, 0.3, 0.2, 0.4, 0.25])
    assert "1000000000.250" in repr(jt.fit("y ~ 1", {"y": y}, family="normal"))


def test_repr_describes_scale_model_skew_and_groups():
    data = build_frame(60).assign(site=np.arange(60) % 10)
    fit = jt.fit("y ~ x1 + (1 | site)", data, sigma="~ x2", family="skew_t", **FAST_OPTIONS)
    assert repr(fit).startswith("Skew-t regression: y ~ x1 + (1 | site), sigma ~ x2\n")
    for phrase in ("10 levels of site", "uniform on skew", "log_sigma rows", "The sd rows"):
        assert phrase in get_unwrapped_text(fit)
    rows = {line.split("  ")[0]: line for line in repr(fit).splitlines()}
    value_counts = {k: len(rows[k].removeprefix(k).split()) for k in fit.summary().index}
    assert [k for k, count in value_counts.items() if count < 7] == ["nu", "sd(Intercept | site)"]


def test_repr_summarizes_a_large_factor_in_one_line():
    data = build_frame(300).assign(site=np.arange(300) % 25)
    fit = jt.fit("y ~ C(site) + x1 + g", data, family="normal", sigma="~ C(site)", **FAST_OPTIONS)
    _, *rows, location, scale = repr(fit).split("\n\n")[1].splitlines()
    expected = ["Intercept", "x1", "g[T.b]", "g[T.c]", "log_sigma_Intercept"]
    assert [row.split()[0] for row in rows] == expected
    max_r_hat = fit.summary().filter(regex=r"^C\(site", axis=0)["r_hat"].max()
    assert location.startswith("C(site): 24 coefficients")
    assert location.endswith(f"r_hat ≤ {max_r_hat:.3f}")
    assert scale.startswith("log_sigma_C(site): 24 coefficients")
    assert location in fit._repr_html_()
    assert "[T.24]" not in fit._repr_html_()


def test_repr_summarizes_the_indicator_columns_of_a_matrix():
    data = build_frame(100).reset_index(drop=True)
    X = pd.get_dummies(np.arange(100) % 25, prefix="site", dtype=float).assign(x1=data.x1)
    _, *rows = repr(jt.fit(X, data.y, family="normal")).split("\n\n")[1].splitlines()
    assert [row.split()[0] for row in rows[:-1]] == ["x1", "sigma"]
    assert rows[-1] == "site_0 to site_24: 25 coefficients in fit.summary()"


def test_contour_probability_at_the_resolution_prints_as_a_bound():
    table = jt.fit("y ~ x1 + o", build_frame(200), random_seed=1).test_terms(bayes_factors=False)
    assert table.loc["x1", "contour_probability"] == 1 / 4000
    for text in (repr(table), repr(table.round(2)), table.loc[["x1"]].to_string()):
        assert text.count("<") == text.count("<0.00025") == 1
    assert "&lt;0.00025" in table._repr_html_()
    assert "<" not in repr(table[["df"]].round()) + repr(table.T) + repr(2 * table)
    conjugate = jt.fit("y ~ x1", build_frame(200), family="normal")
    assert "<" not in repr(conjugate.test_terms())
