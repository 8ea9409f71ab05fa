"""Marginal means, pairwise differences and slopes, against statsmodels and against predictions."""

import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from patsy import dmatrix
from scipy import stats
from scipy.interpolate import BSpline

import jeffreys_t as jt

LIMITS = ["median", "lower", "upper"]
SAMPLING = {"draws": 500, "random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def frame():
    """An unbalanced factorial with covariates."""
    rng, n = np.random.default_rng(31), 150
    frame = pd.DataFrame(
        {
            "a": rng.choice(["p", "q", "r"], n, p=[0.5, 0.3, 0.2]),
            "dose": rng.choice([1, 2, 4], n, p=[0.2, 0.3, 0.5]),
            "flag": rng.random(n) < 0.3,
            "x": rng.uniform(1, 9, n),
            "z": rng.normal(size=n),
            "w": rng.uniform(0.5, 2, n),
        },
        index=range(1000, 1000 - n, -1),
    )
    location = (frame.a == "q") * frame.dose + np.sin(frame.x) + frame.flag * frame.z
    return frame.assign(y=location + rng.normal(size=n))


def fit_normal(formula, frame, **options):
    return jt.fit(formula, frame, family="normal", **options)


def build_grid(**values):
    return pd.DataFrame(product(*values.values()), columns=list(values))


def encode_rows(ols, new):
    X = dmatrix(ols.model.data.model_spec, new)
    return pd.DataFrame(np.asarray(X))


def assert_matches_t_test(table, ols, matrix, alpha=0.05):
    test = ols.t_test(np.atleast_2d(matrix))
    expected = np.column_stack([test.effect, test.conf_int(alpha)])
    np.testing.assert_allclose(table[LIMITS], expected, rtol=1e-7, atol=1e-7)
    if "p_positive" in table:
        expected = stats.t.cdf(np.ravel(test.tvalue), ols.df_resid)
        np.testing.assert_allclose(table.p_positive, expected, atol=1e-7)


def test_unbalanced_factorial_matches_statsmodels(frame):
    formula = "y ~ a * C(dose) + flag * z + np.log(x)"
    fit, ols = (
        fit_normal(formula, frame, weights="w"),
        smf.wls(formula, frame, weights=frame.w).fit(),
    )
    grid = build_grid(
        a="pqr", dose=[1, 2, 4], flag=[False, True], x=[frame.x.mean()], z=[frame.z.mean()]
    )
    X = encode_rows(ols, grid)
    means = fit.compute_marginal_means("a", ci_prob=0.8)
    assert (means.index.name, list(means.index), list(means)) == ("a", ["p", "q", "r"], LIMITS)
    assert_matches_t_test(means, ols, X.groupby(grid.a).mean(), alpha=0.2)
    assert_matches_t_test(fit.compute_marginal_means("flag"), ols, X.groupby(grid.flag).mean())

    cells = X.groupby([grid.a, grid.dose]).mean()
    means = fit.compute_marginal_means("C(dose)", by="a")
    pd.testing.assert_index_equal(means.index, cells.index)
    assert_matches_t_test(means, ols, cells)
    pairs = list(product("pqr", [(2, 1), (4, 1), (4, 2)]))
    differences = fit.compare_levels("dose", by="a")
    assert list(differences.index) == [(a, f"{j} - {i}") for a, (j, i) in pairs]
    assert_matches_t_test(
        differences, ols, [cells.loc[a, j] - cells.loc[a, i] for a, (j, i) in pairs]
    )


def test_lists_in_at_add_rows_and_scalars_fix_columns(frame):
    fit = fit_normal("y ~ a * x + flag * z", frame)
    at = {"x": [2, 7.5], "flag": True, "z": 1}
    means = fit.compute_marginal_means("a", at=at)
    new = build_grid(a="pqr", x=[2, 7.5], flag=[True], z=[1])
    assert means.index.names == ["a", "x"]
    np.testing.assert_allclose(means, fit.predict(new, kind="line"))
    differences = fit.compare_levels("a", at=at | {"a": ["r", "p"]})
    assert list(differences.index) == [(2, "p - r"), (7.5, "p - r")]
    np.testing.assert_allclose(differences["median"], means["median"]["p"] - means["median"]["r"])


def test_spline_model_matches_statsmodels(frame):
    fit = fit_normal("y ~ a * bs(x, knots=[3, 6])", frame)
    spline = BSpline(np.r_[[frame.x.min()] * 4, 3, 6, [frame.x.max()] * 4], np.eye(6), 3)

    def build_matrix(a, x, derivative=0):
        return np.hstack([(np.asarray(a) == k)[:, None] * spline(x, derivative) for k in "pqr"])

    ols = sm.OLS(frame.y, build_matrix(frame.a, frame.x)).fit()
    derivatives = pd.DataFrame(build_matrix(frame.a, frame.x, 1), frame.index)
    slopes = fit.compute_slopes("x")
    assert list(slopes.index) == ["x"]
    assert_matches_t_test(slopes, ols, derivatives.mean())
    assert_matches_t_test(fit.compute_slopes("x", by="a"), ols, derivatives.groupby(frame.a).mean())
    values = [frame.x.min(), 3, 5, frame.x.max()]
    expected = [build_matrix(frame.a, np.full(len(frame), x), 1).mean(axis=0) for x in values]
    assert_matches_t_test(fit.compute_slopes("x", at={"x": values}), ols, expected)
    expected = build_matrix(list("pqr"), np.full(3, frame.x.mean()))
    assert_matches_t_test(fit.compute_marginal_means("a"), ols, expected)
    assert_matches_t_test(fit.compare_levels("a"), ols, expected[[1, 2, 2]] - expected[[0, 0, 1]])


@pytest.mark.parametrize(
    ("term", "x", "derivative"),
    [
        ("log(x)", np.geomspace(0.005, 7000, 40), lambda x: 1 / x),
        ("I(x ** 2)", np.arange(40), lambda x: 2 * x),
        ("center(x)", 1.7e9 + np.arange(40.0), np.ones_like),
        ("I(x * 1e9)", np.linspace(-1e-9, 1e-9, 41), lambda x: np.full_like(x, 1e9)),
        ("I((x > 7) * (x + 5))", np.arange(40), lambda x: x >= 7),
        ("I(x + (x > 0))", np.arange(40), np.ones_like),
        ("np.maximum(x - 20, 0)", np.arange(40), lambda x: x >= 20),
    ],
)
def test_slopes_pass_through_transforms(term, x, derivative):
    fit = fit_normal(f"y ~ {term}", {"x": x, "y": np.cos(np.arange(len(x)))})
    expected = fit.summary()["median"].iloc[1] * derivative(x).mean()
    assert fit.compute_slopes("x")["median"].item() == pytest.approx(expected, rel=1e-6)


def test_infinite_slope_is_rejected():
    fit = fit_normal("y ~ sqrt(x)", {"x": np.arange(9), "y": np.cos(np.arange(9))})
    with pytest.raises(ValueError, match="no finite derivative in 'x' at 0"):
        fit.compute_slopes("x")
    slope = fit.compute_slopes("x", at={"x": 4})["median"].item()
    assert slope == pytest.approx(fit.summary()["median"].iloc[1] / 4)


def test_empty_cell_makes_only_dependent_rows_missing(frame):
    frame = frame.query("not (a == 'q' and dose == 2)")
    fit = fit_normal("y ~ a * C(dose)", frame)
    cell_means = frame.groupby(["a", "dose"]).y.mean().unstack()
    with pytest.warns(UserWarning, match="NaN for 'q'") as records:
        means = fit.compute_marginal_means("a")
    assert [record.category for record in records] == [UserWarning]
    np.testing.assert_allclose(means["median"], cell_means.mean(axis=1, skipna=False))
    with pytest.warns(UserWarning, match=r"NaN for \('q', 2\)"):
        means = fit.compute_marginal_means("dose", by="a")
    np.testing.assert_allclose(means["median"].unstack(), cell_means)
    fit = fit_normal("y ~ a * C(dose) + flag + x", frame)
    for table, term in ((fit.compare_levels("flag"), "flag"), (fit.compute_slopes("x"), "x")):
        np.testing.assert_allclose(table.iloc[0], fit.contrast(term))


def test_nested_factor_is_averaged_within_its_parent(frame):
    frame = frame.assign(plot=frame.a + frame.dose.astype(str)).query("plot != 'q2'")
    fit = fit_normal("y ~ a + a:plot", frame)
    expected = frame.groupby(["a", "plot"]).y.mean().groupby("a").mean()
    np.testing.assert_allclose(fit.compute_marginal_means("a")["median"], expected)
    assert fit.compute_marginal_means([])["median"].item() == pytest.approx(expected.mean())


def test_offset_is_held_at_its_mean(frame):
    shifted = fit_normal("I(y - w) ~ a + x", frame).compute_marginal_means("a")
    for offset, name in (("w", "w"), (frame.w, "offset")):
        fit = fit_normal("y ~ a + x", frame, offset=offset)
        np.testing.assert_allclose(fit.compute_marginal_means("a"), shifted + frame.w.mean())
        np.testing.assert_allclose(fit.compute_marginal_means("a", at={name: 0}), shifted)
    with_offset = fit_normal("y ~ x", frame, offset="x").compute_slopes("x")
    np.testing.assert_allclose(with_offset, fit_normal("y ~ x", frame).compute_slopes("x"))


def test_levels_follow_the_order_and_the_bins_of_the_formula(frame):
    fit = fit_normal("y ~ C(a, levels=['r', 'p', 'q'])", frame)
    assert list(fit.compare_levels("a").index) == ["p - r", "q - r", "q - p"]
    fit = fit_normal("y ~ pd.cut(x, [0, 2, 10]) * z", frame)
    parts = [smf.ols("y ~ z", part).fit().params for _, part in frame.groupby(frame.x > 2)]
    slopes = fit.compute_slopes("z", by="x")["median"]
    assert list(map(str, slopes.index)) == ["(0, 2]", "(2, 10]"]
    np.testing.assert_allclose(slopes, [part.z for part in parts])
    mean = fit.compute_marginal_means("z", at={"z": 0})["median"].item()
    assert mean == pytest.approx(np.mean([part.Intercept for part in parts]))


def test_fit_to_arrays_holds_indicators_at_their_means(frame):
    fit = fit_normal(frame[["flag", "dose", "x"]], frame.y)
    new = build_grid(flag=[frame.flag.mean()], dose=[1, 2, 4], x=[frame.x.mean()])
    np.testing.assert_allclose(fit.compute_marginal_means("dose"), fit.predict(new, kind="line"))
    fit = fit_normal(frame[["x", "z"]].to_numpy(), frame.y.to_numpy())
    np.testing.assert_allclose(fit.compute_slopes("x2").iloc[0], fit.contrast("x2"))


def test_additive_model_needs_no_full_factorial():
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({f"f{j}": rng.choice(list("abcd"), 300) for j in range(30)})
    fit = fit_normal("y ~ .", frame.assign(y=rng.normal(size=300)))
    coefficients = fit.summary()["median"].drop("sigma")
    expected = coefficients.Intercept + coefficients.drop("Intercept").sum() / 4
    assert fit.compute_marginal_means("f0")["median"].mean() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("compute_marginal_means", ("doze",), ValueError, "Did you mean 'dose'"),
        ("compute_marginal_means", ("x",), ValueError, r"at=\{'x': \["),
        ("compute_marginal_means", ("a", "a"), ValueError, "named twice"),
        ("compute_marginal_means", ("a", None, [1]), TypeError, "at must map"),
        ("compute_marginal_means", ("a", None, {"a": "s"}), ValueError, "levels are 'p', 'q'"),
        ("compute_marginal_means", ("a", None, {"dose": 3}), ValueError, "unknown level"),
        ("compute_marginal_means", ("a", None, {"x": -1}), ValueError, r"log\(x\) is NaN"),
        ("compute_marginal_means", ("a", None, {"x": "high"}), ValueError, "finite numbers"),
        ("compute_marginal_means", ("a", None, {"x": []}), ValueError, "non-missing"),
        ("compare_levels", ("a", None, {"a": "p"}), ValueError, "0 differences"),
        ("compute_slopes", (["a", "dose"],), TypeError, "column names"),
        ("compute_slopes", ("dose",), ValueError, r"compare_levels\('dose'\)"),
    ],
)
def test_invalid_arguments_are_explained(frame, method, arguments, error, message):
    fit = fit_normal("y ~ a + C(dose) + log(x)", frame)
    with pytest.raises(error, match=message):
        getattr(fit, method)(*arguments)


@pytest.mark.parametrize("sigma", [None, "~ z + x + flag"])
def test_skewed_errors_give_averages_of_predicted_medians(frame, sigma):
    frame = frame.assign(y=frame.y + 3 * np.abs(np.tan(np.arange(len(frame)))).clip(0, 3))
    fit = jt.fit("y ~ a * x + flag + z", frame, family="skew_t", sigma=sigma, **SAMPLING)

    def average_draws(new):
        return fit.predict_draws(new, kind="line").mean("obs").values.ravel()

    def assert_matches_draws(row, draws):
        np.testing.assert_allclose(row[LIMITS], np.quantile(draws, [0.5, 0.025, 0.975]), atol=1e-5)

    grid = build_grid(a="pqr", flag=[False, True], x=[frame.x.mean()], z=[frame.z.mean()])
    assert_matches_draws(fit.compute_marginal_means("a").loc["q"], average_draws(grid[2:4]))
    difference = average_draws(grid[grid.flag]) - average_draws(grid[~grid.flag])
    assert_matches_draws(fit.compare_levels("flag").loc["True - False"], difference)
    subset = frame[frame.a == "r"]
    above, below = (average_draws(subset.assign(x=subset.x + step)) for step in (1e-4, -1e-4))
    assert_matches_draws(fit.compute_slopes("x", by="a").loc["r"], (above - below) / 2e-4)


def test_group_effects_give_the_population(frame):
    frame = frame.assign(site=np.arange(len(frame)) % 10).eval("y = y + site")
    fit = jt.fit("y ~ a + x + (1 | site)", frame, family="normal", **SAMPLING)
    new = build_grid(a="pqr", x=[frame.x.mean()])
    expected = fit.predict(new, kind="line", group_effects="none")
    np.testing.assert_allclose(fit.compute_marginal_means("a"), expected)
    with pytest.raises(ValueError, match="describes the population"):
        fit.compute_marginal_means("a", by="site")


def test_scale_predictor_has_no_effect_under_symmetric_errors(frame):
    fit = jt.fit("y ~ dose", frame, sigma="~ z + flag + C(dose)", family="normal", **SAMPLING)
    assert (fit.compute_slopes("z") == 0).all(axis=None)
    assert (fit.compare_levels("flag") == 0).all(axis=None)
    np.testing.assert_allclose(fit.compute_slopes("dose").iloc[0], fit.contrast("dose"))


@pytest.mark.parametrize(
    ("formula", "sigma"),
    [
        ("y ~ a * dose", "~ C(dose)"),
        ("y ~ a * I(x > 6)", "~ x"),
        ("y ~ a * I(x > 6)", "~ I(x > 3)"),
        ("y ~ a + plot", "~ field"),
        ("y ~ a + field", "~ I(a + plot)"),
    ],
)
def test_scale_formula_does_not_change_the_grid(frame, formula, sigma):
    frame = frame.assign(
        plot=frame.dose.map("p{}".format), field=np.where(frame.dose > 1, "u", "v")
    )
    fit = jt.fit(formula, frame, sigma=sigma, family="normal", **SAMPLING)
    values = {"dose": [frame.dose.mean()], "x": [2, 7], "plot": ["p1", "p2", "p4"], "field": "uv"}
    grid = build_grid(a="pqr", **values)
    draws = fit.predict_draws(grid, kind="line").values.reshape(-1, 3, len(grid) // 3)
    expected = np.median(draws.mean(axis=2), axis=0)
    np.testing.assert_allclose(fit.compute_marginal_means("a")["median"], expected)


@pytest.mark.parametrize("method", ["compute_marginal_means", "compare_levels", "compute_slopes"])
def test_grid_size_is_checked_before_allocation(frame, method):
    fit = fit_normal("y ~ x + z + w", frame)
    at = {"x": np.arange(3000), "z": np.arange(3000), "w": [1, 2]}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="18,000,000 rows, but the limit is 10,000,000"):
            getattr(fit, method)("x", at=at)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_grid_size_counts_the_coefficients():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"g": np.arange(1200) % 600} | {x: rng.normal(size=1200) for x in "xy"})
    with pytest.raises(ValueError, match="1,200,000 rows × 601 coefficients"):
        fit_normal("y ~ C(g) + x", frame).compute_marginal_means("g", at={"x": np.arange(2000)})
