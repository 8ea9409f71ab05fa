"""Predictions against statsmodels, SciPy and held-out rows, and on unusual input."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from pandas.testing import assert_frame_equal
from scipy import special, stats

import jeffreys_t as jt
from jeffreys_t.design.coordinates import build_obs_coordinate
from tests.datasets import load
from tests.example_fits import FAST_OPTIONS, FIT_OPTIONS, build_frame, get_example_fit, get_nu_draws

SAMPLED = [kind for kind in FIT_OPTIONS if kind not in ("normal", "weighted normal")]


def compute_location_and_scale(fit, new, kind):
    """Return each new row's location and scale under each draw, with the shape (rows, draws)."""
    beta, sigma = fit.draws.pooled["beta"], fit.draws.pooled["sigma"]
    X = np.column_stack([np.ones(len(new)), new.x1, new.x2, new.g == "b", new.g == "c"])
    offset = new[["o"]].to_numpy() * ("offset" in FIT_OPTIONS[kind])
    return X @ beta.T + offset, sigma / np.sqrt(
        new[["w"]].to_numpy() ** ("weights" in FIT_OPTIONS[kind])
    )


def assert_equals_statsmodels(fit, new, prediction, shift=0):
    reference = prediction.summary_frame(alpha=0.1)
    for kind, prefix in (("line", "mean"), ("observation", "obs")):
        expected = (
            reference[["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]].to_numpy() + shift
        )
        np.testing.assert_allclose(fit.predict(new, kind, 0.9), expected, rtol=1e-8)


def test_normal_model_equals_ordinary_least_squares():
    hills, formula = load("MASS/hills"), "time ~ dist + np.log(climb)"
    new = pd.DataFrame({"dist": [3, 10, 500], "climb": [200, 2000, 9e4]})
    fit = jt.fit(formula, hills, family="normal")
    assert_equals_statsmodels(fit, new, smf.ols(formula, hills).fit().get_prediction(new))


def test_weights_and_offset_equal_weighted_least_squares():
    data, new = build_frame(), build_frame(6, seed=1)
    reference = smf.wls("I(y - o) ~ x1 + x2 + g", data, weights=data.w).fit()
    prediction = reference.get_prediction(new, weights=new.w.to_numpy())
    assert_equals_statsmodels(
        get_example_fit("weighted normal"), new, prediction, new[["o"]].to_numpy()
    )


@pytest.mark.parametrize("kind", SAMPLED)
def test_interval_limits_are_quantiles_of_mixture_over_draws(kind):
    fit, new = get_example_fit(kind), build_frame(5, seed=1).assign(x1=[0, 1, 30, 1e3, 1e9])
    locations, scales = compute_location_and_scale(fit, new, kind)
    expected = np.quantile(locations, [0.5, 0.05, 0.95], axis=1).T
    np.testing.assert_allclose(fit.predict(new, "line", 0.9), expected, rtol=1e-10)
    z = (fit.predict(new, ci_prob=0.9).to_numpy().T[..., None] - locations) / scales
    covered = special.stdtr(get_nu_draws(fit), z).mean(axis=2).T
    np.testing.assert_allclose(covered, np.tile([0.5, 0.05, 0.95], (5, 1)), rtol=1e-6)


@pytest.mark.parametrize("nu", [1.5, 4, 30])
def test_intervals_cover_held_out_rows(nu):
    rng, covered = np.random.default_rng(3), []
    for _ in range(12):
        X = rng.normal(size=(1000, 2))
        y = X @ [1, -2] + rng.standard_t(nu, 1000)
        intervals = jt.fit(X[:400], y[:400], **FAST_OPTIONS).predict(X[400:], ci_prob=0.9)
        covered.append(np.mean((intervals.lower < y[400:]) & (y[400:] < intervals.upper)))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("kind", ["t", "weighted normal", "every option", "discrete"])
def test_draws_follow_predictive_distribution(kind):
    fit, new = get_example_fit(kind), build_frame(4, seed=1)
    locations, scales = compute_location_and_scale(fit, new, kind)
    samples = fit.predict_draws(new, random_seed=0)
    assert samples.dims == ("chain", "draw", "obs")
    assert samples.obs.values.tolist() == new.index.tolist()
    assert samples.equals(fit.predict_draws(new, random_seed=0))
    assert not samples.equals(fit.predict_draws(new, random_seed=1))
    np.testing.assert_allclose(fit.predict_draws(new, "line").values.reshape(-1, 4).T, locations)
    z = (samples.values.reshape(-1, 4).T - locations) / scales
    assert stats.kstest(special.stdtr(get_nu_draws(fit), z).ravel(), "uniform").pvalue > 0.001


@pytest.mark.parametrize("family", ["t", "normal"])
@pytest.mark.parametrize("kind", ["observation", "line"])
def test_prediction_of_row_is_independent_of_other_rows(family, kind):
    def compute_distance(values):
        return np.abs(values - 0.3)

    data = build_frame(60)
    formula = "y ~ center(x1) + scale(w) + poly(x2, 2) + bs(o, df=4) + g + compute_distance(x1)"
    fit = jt.fit(formula, data, family=family, **FAST_OPTIONS)
    together = fit.predict(data.drop(columns="y"), kind)
    assert_frame_equal(together, fit.predict(kind=kind), rtol=1e-10)
    for row in (0, 31, 59):
        assert_frame_equal(fit.predict(data.iloc[[row]], kind), together.iloc[[row]], rtol=1e-10)


def test_prediction_is_deterministic_and_has_no_side_effects():
    fit, new = get_example_fit("every option"), build_frame(300, seed=2)
    summary, first, state = fit.summary(), fit.predict(new), np.random.get_state()[1].copy()  # noqa: NPY002
    with ThreadPoolExecutor(3) as pool:
        for repeated in pool.map(fit.predict, [new] * 3):
            assert_frame_equal(repeated, first, check_exact=True)
    fit.predict_draws(new)
    fit.predict().index.name = "changed"
    assert fit.observations.index.name is None
    assert_frame_equal(fit.summary(), summary, check_exact=True)
    assert_frame_equal(new, build_frame(300, seed=2))
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_duplicate_labels_and_missing_value_drop_no_other_row():
    data = build_frame()
    data.iloc[4, data.columns.get_loc("x1")] = np.nan
    complete = data[data.x1.notna().to_numpy()]
    fit = jt.fit("y ~ scale(x1)", data, family="normal", missing="drop")
    reference = smf.ols("y ~ x1", complete.reset_index()).fit()
    assert_equals_statsmodels(fit, None, reference.get_prediction())
    assert fit.predict().index.equals(complete.index)
    assert fit.residuals.index.equals(complete.index)
    with pytest.raises(ValueError, match=r"(?s)x1.*row 2"):
        fit.predict(data)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 7, 2]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 0), ("b", 1)], names=["u", "v"]),
        pd.date_range("2020", periods=3, tz="Europe/Paris"),
        pd.CategoricalIndex(["x", None, "x"], name="chain"),
    ],
    ids=type,
)
def test_index_of_any_type_is_preserved(index):
    fit, new = get_example_fit("t"), build_frame(3)
    assert_frame_equal(fit.predict(new.set_axis(index)), fit.predict(new).set_axis(index))
    samples = fit.predict_draws(new.set_axis(index))
    np.testing.assert_array_equal(samples["obs"], build_obs_coordinate(index))


@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]", "category"])
def test_categorical_column_accepts_any_dtype(dtype):
    data, baseline = build_frame(), get_example_fit("normal")
    typed = data.astype({"g": dtype})
    fit = jt.fit("y ~ x1 + x2 + g", typed, family="normal")
    for model, new in ((fit, typed), (fit, data), (baseline, typed)):
        assert_frame_equal(model.predict(new.iloc[1:3]), baseline.predict().iloc[1:3])
    with pytest.raises(ValueError, match=r"'g'.*'z'.*'a', 'b', 'c'"):
        fit.predict(data.assign(g="z").astype({"g": dtype}))


def test_polars_frame_and_dict_are_accepted():
    fit, new = get_example_fit("t"), build_frame(3).reset_index(drop=True)
    for other in (pl.DataFrame(new.to_dict("list")), new.to_dict("list")):
        assert_frame_equal(fit.predict(other), fit.predict(new))


def test_crossed_factors_predict_cell_means_and_reject_empty_cell():
    data = build_frame(60).assign(h=np.resize(["p", "q"], 60))
    data = data[(data.g != "c") | (data.h != "q")]
    fit = jt.fit("y ~ g * h", data, family="normal")
    np.testing.assert_allclose(
        fit.predict(data)["median"], data.groupby(["g", "h"]).y.transform("mean")
    )
    with pytest.raises(ValueError, match="empty cell"):
        fit.predict({"g": "c", "h": "q"})


def test_weights_and_offset_of_new_rows():
    fit, new = get_example_fit("every option"), build_frame(4, seed=1)
    predictors = new[["x1", "x2", "g"]]
    assert_frame_equal(
        fit.predict(predictors, weights=new.w, offset=new.o.to_numpy()), fit.predict(new)
    )
    assert_frame_equal(
        fit.predict(predictors, weights=1, offset=2), fit.predict(new.assign(w=1, o=0)) + 2
    )
    assert_frame_equal(fit.predict(), fit.predict(build_frame()))
    with pytest.raises(ValueError, match="need offset="):
        fit.predict(predictors)


@pytest.mark.parametrize("method", ["predict", "predict_draws"])
def test_new_observation_of_weighted_fit_requires_weights(method):
    predict, new = getattr(get_example_fit("weighted normal"), method), build_frame(4, seed=1)
    without_weights = new.drop(columns="w")
    assert predict(without_weights, "line").equals(predict(new, "line"))
    with pytest.raises(ValueError, match="needs weights=, or a column 'w'"):
        predict(without_weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "lines"}, "Did you mean 'line'"),
        ({"ci_prob": 95}, "between 0 and 1"),
        ({"weights": 2}, "pass the rows too"),
        ({"new": {"x1": [1.0]}}, "no column 'x2'"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        get_example_fit("t").predict(**options)


def test_memory_does_not_grow_with_rows_times_draws():
    X = np.random.default_rng(0).normal(size=(50_000, 2))
    y = X.sum(axis=1) + np.random.default_rng(1).standard_t(4, len(X))
    fit = jt.fit(X[:3000], y[:3000], random_seed=1, progressbar=False)
    fit.predict(X[:1])  # Exclude compilation from the measurement.
    tracemalloc.start()
    try:
        for kind in ("observation", "line"):
            assert len(fit.predict(X, kind)) == 50_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30e6  # Rows × draws would take 1,600 MB.
    with pytest.raises(ValueError, match="in batches"):
        fit.predict_draws(np.tile(X, (3, 1)))


def test_underflowed_sigma_gives_no_nan():
    draws = get_example_fit("t").draws
    sigma, nu = draws["sigma"].copy(), draws["nu"].copy()
    sigma[0, :9], nu[0, :9] = 0, 1e-4
    fit = jt.Fit(
        get_example_fit("t").regression,
        replace(draws, values=draws.values | {"sigma": sigma, "nu": nu}),
    )
    assert np.isfinite(fit.predict()).all(axis=None)
    assert not fit.predict_draws(random_seed=0).isnull().any()
