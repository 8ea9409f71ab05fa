"""Interval censoring by `upper_bound=`: its encoding, estimates, storage and remedies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jeffreys_t as jt
from jeffreys_t.design import build_design
from tests.example_fits import FAST_OPTIONS, build_interval_frame

INF, NAN = np.inf, np.nan
LIMITS = pd.DataFrame({"a": [1, 2, NAN, 4, 0, 3, -INF], "b": [2, 2, 3, NAN, 5, INF, 9]})


def get_limits(design):
    return design.observations.y + np.array(design.observations.bounds)


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float64", "object"])
def test_open_limits_are_censored_and_equal_limits_are_points(dtype):
    design = build_design("a ~ .", LIMITS.astype(dtype), upper_bound="b")
    assert_array_equal(get_limits(design), [LIMITS.a.fillna(-INF), LIMITS.b.fillna(INF)])
    assert np.flatnonzero(design.observations.is_point).tolist() == [1]
    assert np.flatnonzero(design.observations.is_interval_censored).tolist() == [0, 4]
    assert design.observations.terms == ("Intercept",)


@pytest.mark.parametrize(("response", "sign"), [("log(a)", 1), ("I(-log(a))", -1)])
def test_both_limits_get_the_transform(response, sign):
    actual = get_limits(build_design(f"{response} ~ 1", LIMITS, upper_bound="b"))
    expected = [[1, 2, 0, 4, 0, 3, 0], [2, 2, 3, INF, 5, INF, 9]]
    assert_allclose(np.exp(sign * actual[::sign]), expected)


def test_stateful_transform_has_one_state_for_both_limits():
    limits = get_limits(build_design("center(a) ~ 1", LIMITS, upper_bound="b"))
    assert_allclose(np.ptp(limits[:, [0, 1, 4]], axis=0), [1, 0, 5], atol=1e-12)


def test_arrays_take_an_upper_bound():
    design = build_design(np.arange(7.0), LIMITS.a.to_numpy(), upper_bound=LIMITS.b.to_numpy())
    assert_array_equal(get_limits(design), [LIMITS.a.fillna(-INF), LIMITS.b.fillna(INF)])


def test_row_with_two_open_limits_is_missing():
    data = LIMITS.assign(b=LIMITS.b.mask(LIMITS.index == 2))
    with pytest.raises(ValueError, match=r"missing.*'a' has 1"):
        build_design("a ~ 1", data, upper_bound="b")
    design = build_design("a ~ 1", data, upper_bound="b", missing="drop")
    assert_array_equal(get_limits(design)[1], [2, 2, INF, 5, INF, 9])


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        ("a", {"upper_bound": 3}, "below the lower bound 'a' in row 3"),
        ("a", {"upper_bound": LIMITS.b.fillna(1e30)}, "times as wide.* row 3"),
        ("a", {"upper_bound": ["n/a", *LIMITS.b[1:]]}, "text in upper_bound="),
        ("a", {"event": np.ones(7)}, "event= or upper_bound="),
        ("a - b", {}, "one column"),
        ("I((a - 3)**2)", {}, "monotone"),
        ("log(a - 0.5)", {}, "NaN at the lower bound.* row 4"),
        ("log(a)", {"upper_bound": LIMITS.b.replace(5, NAN)}, "no finite limit.* row 4"),
    ],
)
def test_invalid_limits_are_rejected(response, options, message):
    with pytest.raises(ValueError, match=message):
        build_design(f"{response} ~ 1", LIMITS, **{"upper_bound": "b", **options})


@pytest.mark.parametrize("nu", [np.inf, 4])
def test_estimates_agree_with_maximum_likelihood(nu):
    data = build_interval_frame(600)
    errors = stats.norm if np.isinf(nu) else stats.t(nu)
    with np.errstate(divide="ignore"):
        limits = np.log([data.lower, data.upper.fillna(INF)])

    def compute_deviance(theta):
        z = (limits - theta[0] - theta[1] * data.x.to_numpy()) / np.exp(theta[2])
        return -np.log(errors.cdf(z[1]) - errors.cdf(z[0]) + 1e-300).sum()

    estimate = optimize.minimize(compute_deviance, [2, 0, 0], method="Nelder-Mead").x
    options = {"family": "normal"} if np.isinf(nu) else {"nu": nu}
    summary = jt.fit(
        "log(lower) ~ x", data, upper_bound="upper", random_seed=1, **options
    ).summary()
    errors_in_sd = (summary["median"] - [*estimate[:2], np.exp(estimate[2])]) / (
        (summary["upper"] - summary["lower"]) / 4
    )
    assert errors_in_sd.abs().max() < 0.2


def test_fit_is_saved_and_printed_with_its_intervals(tmp_path):
    data = build_interval_frame()
    fit = jt.fit("log(lower) ~ x", data, upper_bound="upper", **FAST_OPTIONS)
    fit.save(tmp_path / "fit.nc")
    loaded = jt.load(tmp_path / "fit.nc")
    count = ((data.lower > 0) & data.upper.notna()).sum()
    assert repr(loaded) == repr(fit)
    assert f"{count} interval-censored" in repr(loaded)
    assert "rounded" not in repr(loaded)
    assert jt.build_table([loaded]).loc["Interval-censored", "(1)"] == str(count)
    pd.testing.assert_frame_equal(loaded.outliers(), fit.outliers())
    with pytest.raises(ValueError, match="lower bound, which has no density"):
        loaded.predict_log_density(data)


def test_wide_interval_is_not_an_outlier():
    data = build_interval_frame()
    fit = jt.fit("lower ~ x", data, upper_bound=data.upper.fillna(99999), **FAST_OPTIONS)
    expected = jt.fit("lower ~ x", data, upper_bound="upper", **FAST_OPTIONS)
    assert_allclose(fit.summary()["median"][:3], expected.summary()["median"][:3], rtol=0.1)
    assert fit.outliers()["residual"].abs().max() < 10


@pytest.mark.parametrize("option", ["resolution", "censored"])
def test_remedies_for_tied_points_keep_the_intervals(option):
    rng = np.random.default_rng(2)
    y = rng.normal(size=200)
    y = (0.4 * y).round() if option == "resolution" else y.clip(min=0.6)
    data = pd.DataFrame({"y": y, "upper": y + np.append(np.tile([1, NAN], 5), np.zeros(190))})
    report = jt.check_propriety("y ~ 1", data, upper_bound="upper")
    remedy = next(remedy for remedy in report.remedies if option in remedy.options)
    source = {"resolution": "resolution=1", "censored": 'np.where(y == 0.6, "left", "none")'}
    assert source[option] in remedy.description
    options = {"upper_bound": "upper", **remedy.options}
    assert jt.check_propriety("y ~ 1", data, **options).verdict != "improper"
    design = build_design("y ~ 1", data, upper_bound="upper", **{option: options[option]})
    assert_allclose(get_limits(design)[:, :10], [y[:10], data.upper[:10].fillna(INF)])
    assert not design.observations.is_point[10:][y[10:] == y.min()].any()


def test_compare_matches_intervals_from_zero_under_a_logarithm():
    data, options = build_interval_frame(), {"upper_bound": "upper", "family": "normal"}
    fits = {y: jt.fit(f"{y} ~ x", data, **options, **FAST_OPTIONS) for y in ("lower", "log(lower)")}
    table = jt.compare(fits)
    for response, fit in fits.items():  # The probability of an interval has no Jacobian.
        assert table.loc[response, "elpd"] == pytest.approx(fit.loo().elpd, abs=0.5)


def test_current_status_data_are_refused_with_the_cause():
    data = pd.DataFrame({"lower": [1, NAN, 3, NAN] * 10, "upper": [NAN, 2, NAN, 4] * 10})
    report = jt.check_propriety("lower ~ 1", data, upper_bound="upper")
    assert report.verdict == "improper"
    assert "two finite limits" in report.remedies[0].description


@pytest.mark.parametrize("response", ["log(t)", "I(-log(t))", "log(1 / t)"])
def test_event_censors_the_same_side_as_an_open_upper_bound(response):
    data = pd.DataFrame({"t": [3.0, 1, 4, 2, 4], "died": [1, 0, 1, 1, 0]}, index=[9, 7, 5, 3, 1])
    actual = build_design(f"{response} ~ 1", data, event="died")
    expected = build_design(f"{response} ~ 1", data, upper_bound=data.t.where(data.died == 1))
    np.testing.assert_array_equal(actual.observations.censored, expected.observations.censored)
    with pytest.raises(ValueError, match="event= needs a monotone response"):
        build_design("I((t - 2)**2) ~ 1", data, event="died")
