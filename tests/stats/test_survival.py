"""Survival probabilities and their plot."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jeffreys_t as jt
from tests.example_fits import (
    FAST_OPTIONS,
    build_frame,
    build_grouped_frame,
    build_interval_frame,
    get_example_fit,
    get_structured_fit,
)


@pytest.fixture(scope="module")
def fit():
    return jt.fit("log(lower) ~ x", build_interval_frame(), upper_bound="upper", **FAST_OPTIONS)


def test_normal_limits_are_those_of_the_noncentral_t():
    data, new = build_frame(), pd.DataFrame({"x1": [1.0]})
    ols = smf.ols("y ~ x1", data).fit()
    prediction = ols.get_prediction(new)
    t = (prediction.predicted_mean[0] - 3) / prediction.se_mean[0]
    ratio = prediction.se_mean[0] / np.sqrt(ols.scale)
    noncentralities = [
        optimize.brentq(lambda x, p=p: stats.nct.sf(t, ols.df_resid, x) - p, t - 3, t + 3)
        for p in (0.5, 0.05, 0.95)
    ]
    fit = jt.fit("y ~ x1", data, family="normal", draws=5000, random_seed=1)
    actual = fit.predict_survival(new, 3, ci_prob=0.9).loc[0, 3]
    assert_allclose(actual, stats.norm.cdf(ratio * np.array(noncentralities)), atol=0.005)


def test_times_are_in_the_recorded_units(fit):
    new = pd.DataFrame({"x": [-1, 1]}, pd.Index(["low", "high"], name="dose"))
    table = fit.predict_survival(new, [0, 10, np.inf])
    assert table.index.names == ["dose", "time"]
    draws = fit.draws.pooled
    expected = stats.t.sf(np.log(10), draws["nu"], draws["beta"].sum(axis=1), draws["sigma"])
    assert_allclose(table.loc["high", 10], np.quantile(expected, [0.5, 0.025, 0.975]))
    assert_allclose(table.loc["low"].iloc[[0, 2]], [[1, 1, 1], [0, 0, 0]])
    on_log_scale = fit.predict_survival(new, np.log(10), back_transform=False)
    assert_allclose(on_log_scale, table.xs(10, level="time"))


@pytest.mark.parametrize("kind", ["weighted normal", "skewed", "scale model", "normal groups"])
def test_survival_is_one_half_at_the_limits_of_the_median(kind):
    is_structured = kind != "weighted normal"
    fit = get_structured_fit(kind) if is_structured else get_example_fit(kind)
    new = build_grouped_frame().iloc[[3]]
    for group_effects in ("fitted", "new"):
        times = fit.predict(new, "line", group_effects=group_effects).iloc[0]
        actual = fit.predict_survival(new, times, group_effects=group_effects)
        assert_allclose(np.diag(actual), 0.5, atol=0.02)
    quartile = fit.predict_quantiles(new, 0.25).iloc[0]
    assert fit.predict_survival(new, quartile)["median"].item() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("times", [[], "lower", [1, np.nan], [[1, 2]], None], ids=str)
def test_invalid_times_are_rejected(fit, times):
    with pytest.raises(ValueError, match="times must be"):
        fit.predict_survival({"x": [0]}, times)


def test_plot_shows_the_table_from_time_zero(fit):
    plt.switch_backend("agg")
    new = {"x": [-1, 1]}
    ax = fit.plot_survival(new)
    assert [line.get_label() for line in ax.lines] == ["x = -1", "x = 1"]
    times, medians = ax.lines[1].get_data()
    assert (times[0], times[-1]) == pytest.approx((0, build_interval_frame().max(axis=None)))
    assert_allclose(medians[::20], fit.predict_survival(new, times[::20]).loc[1, "median"])
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="at most 6 curves"):
        fit.plot_survival(None)


def test_regression_plot_draws_each_interval_between_its_recorded_limits(fit):
    plt.switch_backend("agg")
    ax = fit.plot("x", back_transform=True)
    (segments,) = (x for x in ax.collections if x.get_label() == "interval-censored")
    expected = build_interval_frame().dropna().query("lower > 0")[["lower", "upper"]]
    assert_allclose(np.array(segments.get_segments())[:, :, 1], expected)
    assert ax.get_ylabel().startswith("lower to upper bound")
    plt.close(ax.figure)


def test_plot_starts_at_zero_after_log1p():
    plt.switch_backend("agg")
    ax = jt.fit("log1p(w) ~ x1", build_frame(), family="normal").plot_survival({"x1": [0]})
    assert ax.lines[0].get_xdata()[0] == 0
    plt.close(ax.figure)
