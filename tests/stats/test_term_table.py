"""Term tests, against statsmodels, published values and importance sampling."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from patsy import dmatrix
from scipy import integrate, linalg, special, stats
from statsmodels.stats.anova import anova_lm

import jeffreys_t as jt
from tests.datasets import load
from tests.references import compute_two_piece_mode

SAMPLING = {"random_seed": 3, "progressbar": False}
STACKLOSS = "stack_loss ~ Air_Flow + Water_Temp + Acid_Conc_"


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(8), 90
    frame = pd.DataFrame(
        {
            "a": rng.choice(["p", "q", "r"], n, p=[0.5, 0.3, 0.2]),
            "dose": rng.choice([1, 2, 4], n, p=[0.25, 0.3, 0.45]),
            "x": rng.uniform(1, 9, n),
            "w": rng.uniform(0.5, 2, n),
        }
    )
    return frame.assign(
        y=0.4 * (frame.a == "q") * frame.dose + np.sin(frame.x) + rng.normal(size=n)
    )


def fit_normal(formula, frame, **options):
    return jt.fit(formula, frame, family="normal", **options)


@pytest.mark.parametrize("formula", ["y ~ a * C(dose) + x", "y ~ a * bs(x, df=4) + dose"])
def test_contour_probabilities_are_type_ii_p_values(frame, formula):
    table = fit_normal(formula, frame, weights="w").test_terms()
    expected = anova_lm(smf.wls(formula, frame, weights=frame.w).fit(), typ=2).loc[table.index]
    assert list(table) == ["df", "log_bayes_factor", "mcse", "contour_probability"]
    np.testing.assert_array_equal(table.df, expected.df)
    np.testing.assert_allclose(table.contour_probability, expected["PR(>F)"], rtol=1e-8)


def test_joint_test_matches_nested_models(frame):
    table = fit_normal("y ~ a * C(dose) + x", frame).test_terms(["dose", "dose : a"])
    nested = anova_lm(*(smf.ols(f, frame).fit() for f in ("y ~ a + x", "y ~ a * C(dose) + x")))
    assert (list(table.index), table.df.item()) == (["C(dose) + a:C(dose)"], 6)
    assert table.contour_probability.item() == pytest.approx(nested["Pr(>F)"][1], rel=1e-8)


def test_main_effect_is_tested_without_its_interactions_in_any_coding(frame):
    expected = fit_normal("y ~ a + C(dose) + x", frame).test_terms().log_bayes_factor
    for formula in ("y ~ a * C(dose) + x", "I(1000 * y) ~ C(a, Sum) * C(dose, Helmert) + scale(x)"):
        actual = fit_normal(formula, frame).test_terms().log_bayes_factor
        np.testing.assert_allclose(actual[:2], expected[:2], rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "formula", "term", "expected"),
    [
        ("attitude", "rating ~ complaints", "complaints", 792717.51),
        ("attitude", "rating ~ privileges", "privileges", 2.1752548),
        ("stackloss", STACKLOSS, "Air_Flow", 503.30250),
        ("stackloss", STACKLOSS, "Water_Temp", 15.155301),
    ],
)
def test_normal_bayes_factor_matches_reference(name, formula, term, expected):
    table = fit_normal(formula, load(f"datasets/{name}")).test_terms(term)
    assert np.exp(table.log_bayes_factor.item()) == pytest.approx(expected, rel=1e-7)


def test_normal_bayes_factor_matches_quadrature_of_the_cauchy_prior():
    x, y = np.array([1.0, 2, -1, 3, 0.5]), np.array([1.2, 1.1, -2, 2, 1.5])

    def compute_likelihood(beta, log_sigma):
        return np.exp(-5 * log_sigma - np.sum((y - beta * x) ** 2) / np.exp(2 * log_sigma) / 2)

    def compute_joint(beta, log_sigma):
        scale = np.exp(log_sigma) / np.sqrt(np.mean(x**2))
        return compute_likelihood(beta, log_sigma) / (np.pi * scale * (1 + (beta / scale) ** 2))

    alternative = integrate.dblquad(compute_joint, -3, 6, -np.inf, np.inf)[0]
    null = integrate.quad(lambda log_sigma: compute_likelihood(0, log_sigma), -3, 6)[0]
    table = fit_normal("y ~ 0 + x", {"x": x, "y": y}).test_terms()
    assert table.log_bayes_factor.item() == pytest.approx(np.log(alternative / null), abs=1e-6)


def test_t_bayes_factors_match_reference():
    table = jt.fit(STACKLOSS, load("datasets/stackloss"), nu_min=1, **SAMPLING).test_terms()
    assert (table.mcse < 0.03).all()
    assert (abs(table.log_bayes_factor[:2] - [7.435, 1.267]) < 4 * table.mcse[:2]).all()


def test_one_outlier_changes_the_conclusion_only_under_normal_errors():
    clean = load("datasets/attitude")
    contaminated = clean.assign(rating=clean.rating.mask(clean.index == 0, 430))
    for data, expected in ((clean, 13.048), (contaminated, 9.724)):
        row = jt.fit("rating ~ complaints", data, nu_min=1, **SAMPLING).test_terms().iloc[0]
        assert row.log_bayes_factor == pytest.approx(expected, abs=4 * row.mcse)
        assert row.contour_probability == 1 / 4000
    row = fit_normal("rating ~ complaints", contaminated).test_terms().iloc[0]
    assert np.exp(row.log_bayes_factor) == pytest.approx(0.155, abs=5e-4)
    assert row.contour_probability > 0.05


@pytest.mark.parametrize(
    "options",
    [{"sigma": "~ x"}, {"family": "skew_t"}, {"event": "observed", "weights": "w"}],
    ids=["scale", "skew", "censored"],
)
def test_bayes_factor_matches_importance_sampling(frame, options):
    """Both marginal likelihoods are integrated from their definitions, with no flat prior on β₁."""
    frame = frame[:30].assign(x=frame.x - 5, observed=frame.y < 1.5, y=frame.y.clip(upper=1.5))
    frame["y"] += 0.1 * np.sin(np.arange(30))
    rng, nu, size = np.random.default_rng(1), 4, 40_000
    X1 = np.column_stack([frame.a == "q", frame.a == "r"]).astype(float)
    weights = frame.w.to_numpy() if "weights" in options else np.ones(30)

    def integrate_model(fit, has_term):
        draws = fit.draws.pooled
        log_sigma = draws["log_sigma"] if "sigma" in options else np.log(draws["sigma"])
        skew = np.arctanh(draws["skew"]) if "skew" in draws else rng.normal(size=4000)
        sample = np.column_stack([skew, log_sigma, draws["beta"]])
        proposal = stats.multivariate_t(sample.mean(axis=0), np.cov(sample.T), df=5, seed=rng)
        values = proposal.rvs(size)
        gamma, beta = np.split(values[:, 1:], [1 + ("sigma" in options)], axis=1)
        if "skew" in draws:
            alpha = np.tanh(values[:, :1].clip(-15, 15))
            log_prior = np.log((1 - alpha[:, 0] ** 2) / 2)
        else:
            alpha, log_prior = 0, stats.norm.logpdf(values[:, 0])
        scale = np.exp(gamma @ np.vander(frame.x, gamma.shape[1], True).T) / np.sqrt(weights)
        z = (frame.y.to_numpy() - beta @ fit.observations.X.T) / scale
        z -= compute_two_piece_mode(nu, alpha)
        terms = stats.t.logpdf(z / (1 + alpha * np.sign(z)), nu) - np.log(scale)
        if "event" in options:
            terms[:, ~frame.observed] = stats.t.logsf(z[:, ~frame.observed], nu)
        if has_term:
            information = (nu + 1) / (nu + 3) / scale**2 / 30
            centered = X1 - (information @ X1 / information.sum(axis=1, keepdims=True))[:, None]
            V = np.einsum("sn,sni,snj->sij", information, centered, centered)
            distance = np.einsum("si,sij,sj->s", beta[:, 1:], V, beta[:, 1:])
            log_prior += np.log(np.sqrt(np.linalg.det(V)) / (2 * np.pi) / (1 + distance) ** 1.5)
        return special.logsumexp(terms.sum(axis=1) + log_prior - proposal.logpdf(values))

    full, null = (jt.fit(f, frame, nu=nu, **options, **SAMPLING) for f in ("y ~ a", "y ~ 1"))
    expected = integrate_model(full, True) - integrate_model(null, False)
    row = full.test_terms().iloc[0]
    assert row.log_bayes_factor == pytest.approx(expected, abs=4 * np.hypot(row.mcse, 0.012))


def test_sampled_results_match_the_closed_form_at_large_nu(frame):
    formula = "y ~ a * C(dose) + x"
    expected = fit_normal(formula, frame).test_terms()
    actual = jt.fit(formula, frame, nu=1e7, **SAMPLING).test_terms()
    np.testing.assert_allclose(actual.contour_probability, expected.contour_probability, atol=0.05)
    assert (abs(actual.log_bayes_factor - expected.log_bayes_factor) < 4 * actual.mcse).all()


@pytest.mark.parametrize(
    ("formula", "options", "note"),
    [
        ("y ~ x + (1 | a:dose)", {"family": "normal"}, "group effects"),
        ("y ~ x", {"family": "normal", "prior": "jeffreys_rule"}, "a = 1, not 2"),
        ("y ~ 0 + x", {"nu": 4}, "no columns"),
    ],
)
def test_missing_bayes_factor_has_a_reason(frame, formula, options, note):
    fit = jt.fit(formula, frame, **options, **SAMPLING)
    row, p_positive = fit.test_terms().loc["x"], fit.probability("x > 0")
    assert np.isnan(row.log_bayes_factor)
    assert note in row.note
    assert row.contour_probability == pytest.approx(2 * min(p_positive, 1 - p_positive), abs=3e-4)
    assert list(fit.test_terms(bayes_factors=False)) == ["df", "contour_probability"]


@pytest.mark.parametrize(
    ("formula", "terms", "message"),
    [
        ("y ~ a + x", "a[T.q]", "testable terms are 'a', 'x'"),
        ("y ~ a + x", [], "empty list"),
        ("y ~ 1", None, "only an intercept"),
    ],
)
def test_invalid_terms_are_explained(frame, formula, terms, message):
    with pytest.raises(ValueError, match=message):
        fit_normal(formula, frame).test_terms(terms)


@pytest.mark.parametrize(
    ("formula", "term", "null", "alternative"),
    [
        ("a:x + C(dose):x", "a:x", "C(dose):x", None),
        ("flag:x + a:x", "a:x", "C(flag):x", None),
        ("0 + a + C(dose)", "a", "C(dose)", None),
        ("0 + a + x", "a", "x", None),
        ("a + a:x + C(dose):x", "a", "C(dose):x", "a + C(dose):x"),
        ("a:C(dose) + a:side", "a:C(dose)", "a * side", None),
        ("C(a, Sum) + x + a:x", "C(a, Sum)", "x", "a + x"),
        ("flag + x + C(flag):x", "flag", "x", "flag + x"),
        (
            "I(x > x.median()) + w + C(x > x.median()):w",
            "w",
            "I(x > x.median())",
            "I(x > x.median()) + w",
        ),
        ("plot + x + a:x", "plot", "a * x", None),
        ("a + x + plot:x", "a", "x", "a + x"),
        ("a * C(dose) * side", ["a", "a:C(dose):side"], "C(dose) * side", None),
    ],
)
def test_term_is_tested_against_the_space_of_the_other_terms(
    frame, formula, term, null, alternative
):
    frame = pd.concat([frame, frame.assign(y=frame.y[::-1].to_numpy())], ignore_index=True)
    frame = frame.assign(flag=frame.w > 1, side=np.resize(list("llrrrll"), len(frame)))
    frame["plot"] = frame.a + frame.side
    null, alternative, full = (
        fit_least_squares(terms, frame) for terms in (null, alternative or formula, formula)
    )
    df = null.df_resid - alternative.df_resid
    expected = stats.f.sf((null.ssr - alternative.ssr) / df / full.scale, df, full.df_resid)
    row = fit_normal(f"y ~ {formula}", frame).test_terms(term).iloc[0]
    assert (row.df, row.contour_probability) == (df, pytest.approx(expected, rel=1e-7))


def fit_least_squares(terms, frame):
    """Regress y on a basis of patsy's matrix, which may have redundant columns."""
    return sm.OLS(frame.y, linalg.orth(dmatrix(terms, frame))).fit()


def test_sampled_bayes_factor_uses_the_whole_space_of_the_other_terms(frame):
    expected = fit_normal("y ~ x + a:x + C(dose):x", frame).test_terms("a:x").iloc[0]
    row = jt.fit("y ~ a:x + C(dose):x", frame, nu=1e7, **SAMPLING).test_terms("a:x").iloc[0]
    assert row.log_bayes_factor == pytest.approx(expected.log_bayes_factor, abs=4 * row.mcse)
    assert row.contour_probability == pytest.approx(expected.contour_probability, abs=0.05)


def test_aliased_interactions_have_no_test_in_either_order():
    """On these five cells, the three two-way interactions share one degree of freedom."""
    frame = pd.DataFrame(map(list, ["pux", "pvx", "puy", "qux", "qvy"] * 4), columns=list("abc"))
    frame["y"] = np.cos(np.arange(20))
    for formula in ("y ~ a * b * c", "y ~ c * b * a"):
        table = fit_normal(formula, frame).test_terms().iloc[3:]
        assert (table.df == 0).all()
        assert table.contour_probability.isna().all()
        assert (table.note == "the other terms span this one").all()


def test_exported_tables_keep_the_sign_of_a_bound():
    table = jt.fit("len ~ supp * dose", load("datasets/ToothGrowth"), random_seed=1).test_terms()
    assert "&lt;0.00025" in table.to_html()
    assert all("$<$0.00025" in table.to_latex(escape=escape) for escape in (False, True))
