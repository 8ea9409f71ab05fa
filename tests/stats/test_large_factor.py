"""The results of a fit with many levels, which avoid dense products, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jeffreys_t as jt
from jeffreys_t.numerics import factor_design
from jeffreys_t.stats import reference_grid
from tests.example_fits import FAST_OPTIONS

LEVEL_COUNT, FORMULA = 50, "y ~ x + g"


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    levels, x = rng.permutation(400) % LEVEL_COUNT, rng.normal(size=400)
    y = x + rng.normal(size=LEVEL_COUNT)[levels] / 4 + rng.standard_t(6, 400)
    x[:3], y[3:6] = 25, 1e6
    return pd.DataFrame({"x": x, "y": y, "g": pd.Categorical(levels), "w": rng.uniform(1, 2, 400)})


@pytest.fixture(scope="module")
def fit(frame):
    return jt.fit(FORMULA, frame, nu=3, **FAST_OPTIONS)


def test_normal_results_match_statsmodels(frame):
    frame = frame.iloc[6:]
    fit = jt.fit(FORMULA, frame, family="normal", weights="w", **FAST_OPTIONS)
    expected = smf.wls(FORMULA, frame, weights=frame["w"]).fit()
    intervals = expected.get_prediction().conf_int(obs=True)
    np.testing.assert_allclose(fit.predict()[["lower", "upper"]], intervals)
    hat = np.square(np.linalg.qr(expected.model.wexog)[0]).sum(axis=1)
    np.testing.assert_allclose(fit.outliers()["leverage"], hat)
    p_value = expected.compare_f_test(smf.wls("y ~ x", frame, weights=frame["w"]).fit())[1]
    assert fit.test_terms("g")["contour_probability"].item() == pytest.approx(p_value)


def test_quantiles_match_dense_product_with_the_draws(fit, frame):
    beta, X = fit.draws.pooled["beta"], fit.observations.X
    np.testing.assert_allclose(fit.fitted, np.median(beta @ X.T, axis=0))
    means = beta[:, :1] + beta[:, 1:2] * frame["x"].mean() + np.pad(beta[:, 2:], [(0, 0), (1, 0)])
    expected = np.quantile(means, [0.5, 0.025, 0.975], axis=0).T
    np.testing.assert_allclose(fit.compute_marginal_means("g"), expected)
    last = fit.compare_levels("g").loc["49 - 48"]
    assert last["median"] == pytest.approx(np.median(means[:, 49] - means[:, 48]))
    assert last["p_positive"] == np.mean(means[:, 49] > means[:, 48])


def test_outliers_do_not_depend_on_the_elimination(fit, monkeypatch):
    actual = fit.outliers()
    assert actual["bad_leverage"][:3].all()
    assert actual["outlier"][:6].all()
    monkeypatch.setattr(factor_design, "MIN_FACTOR_COLUMNS", 1000)
    pd.testing.assert_frame_equal(actual, fit.outliers())


def test_grid_grows_with_the_sum_of_points_and_levels(fit, monkeypatch):
    monkeypatch.setattr(reference_grid, "_MAX_GRID_ROWS", 2 * LEVEL_COUNT)
    monkeypatch.setattr(reference_grid, "BLOCK_SIZE", 7 * LEVEL_COUNT)
    beta, x = fit.draws.pooled["beta"], np.linspace(-2, 2, 30)
    means = beta[:, 0] + x[:, None] * beta[:, 1] + beta[:, 2:].sum(axis=1) / LEVEL_COUNT
    actual = fit.compute_marginal_means("x", at={"x": x})["median"]
    np.testing.assert_allclose(actual, np.median(means, axis=1))
