"""The outlier table, on classic data sets, simulated outliers and clean samples."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import jeffreys_t as jt
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.stats.outliers import tabulate_influence
from tests.datasets import load
from tests.example_fits import FAST_OPTIONS, FIT_OPTIONS, build_frame, get_example_fit

FAMILIES = ["t", "normal"]


def list_flagged_rows(table, column="outlier"):
    return table.index[table[column]].tolist()


def simulate_clean_data(n, p, rng):
    X = rng.normal(size=(n, p - 1))
    return X, X.sum(axis=1) + rng.normal(size=n)


@pytest.mark.parametrize("kind", FIT_OPTIONS)
def test_table_has_expected_columns_for_every_kind_of_fit(kind):
    table = get_example_fit(kind).outliers()
    assert list(table) == ["residual", "weight", "leverage", "pareto_k", "outlier", "bad_leverage"]
    assert table.index.equals(build_frame().index)
    assert np.isfinite(table.iloc[:, :4]).all(axis=None)
    assert table["leverage"].sum() == pytest.approx(5)
    assert (table["outlier"] >= table["bad_leverage"]).all()
    if "normal" in kind:
        np.testing.assert_allclose(table["weight"], 1)
    pd.testing.assert_frame_equal(
        tabulate_influence(get_example_fit(kind)), table.drop(columns="pareto_k")
    )


def test_columns_match_their_definitions():
    data = build_frame()
    fit = jt.fit("y ~ x1", data, weights="w", offset="o", **FAST_OPTIONS)
    draws, table = fit.idata["posterior"], fit.outliers()
    beta, sigma, nu = (draws[name].values.reshape(1600, -1) for name in ("beta", "sigma", "nu"))
    y, x, sqrt_weight = (
        column.to_numpy() for column in (data.y - data.o, data.x1, np.sqrt(data.w))
    )
    z = (y - beta[:, :1] - beta[:, 1:] * x) * sqrt_weight / sigma
    np.testing.assert_allclose(table["residual"], np.median(z, axis=0))
    np.testing.assert_allclose(table["weight"], ((nu + 1) / (nu + z * z)).mean(axis=0))
    ols = sm.OLS(y, np.c_[sqrt_weight, x * sqrt_weight]).fit()
    np.testing.assert_allclose(table["leverage"], ols.get_influence().hat_matrix_diag)


def test_hills_downweights_knock_hill_and_bens_of_jura():
    table = jt.fit(
        "time ~ dist + climb", load("MASS/hills").set_index("rownames"), **FAST_OPTIONS
    ).outliers()
    assert table["weight"].nsmallest(2).index.tolist() == ["Knock Hill", "Bens of Jura"]
    assert table.loc[["Knock Hill", "Bens of Jura"], "outlier"].all()
    assert table.loc[["Knock Hill", "Bens of Jura"], "bad_leverage"].tolist() == [False, True]


@pytest.mark.parametrize("family", FAMILIES)
def test_dinosaurs_are_flagged(family):
    animals = load("MASS/Animals").set_index("rownames")
    table = jt.fit(
        "np.log(brain) ~ np.log(body)", animals, family=family, **FAST_OPTIONS
    ).outliers()
    assert set(list_flagged_rows(table)) - {"Human"} == {
        "Dipliodocus",
        "Triceratops",
        "Brachiosaurus",
    }


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("name", "formula", "rows"),
    [
        ("robustbase/starsCYG", "log_light ~ log_Te", [11, 20, 30, 34]),
        ("robustbase/hbk", "Y ~ X1 + X2 + X3", list(range(1, 11))),
        ("robustbase/wood", "y ~ x1 + x2 + x3 + x4 + x5", [4, 6, 8, 19]),
    ],
)
def test_masked_bad_leverage_points_are_flagged(name, formula, rows, family):
    table = jt.fit(
        formula, load(name).set_index("rownames"), family=family, **FAST_OPTIONS
    ).outliers()
    assert list_flagged_rows(table, "bad_leverage") == rows
    assert table.loc[rows, "residual"].abs().median() < 2.5


@pytest.mark.parametrize("kind", ["point", "rounded", "censored", "weighted", "other units"])
def test_bad_leverage_cluster_is_flagged_and_good_leverage_is_not(kind):
    data = build_frame(100).reset_index(drop=True)
    data.loc[:7, "x1"] += 12
    data.loc[8:9, "x1"] -= 8
    noise = np.random.default_rng(1).normal(size=100)
    data["y"] = 2 * data.x1.where(data.index > 7, 0) + (data.g == "b") + noise
    data, options = {
        "point": (data, {}),
        "rounded": (data.round({"y": 0}), {"resolution": 1}),
        "censored": (
            data.assign(y=data.y.clip(upper=2)),
            {"censored": np.where(data.y > 2, "right", "none")},
        ),
        "weighted": (
            data.assign(y=data.y + 9 * data.o, o=9 * data.o),
            {"weights": "w", "offset": "o"},
        ),
        "other units": (data.assign(x1=data.x1 + 1e8, y=data.y * 1e-8), {}),
    }[kind]
    table = tabulate_influence(
        jt.fit("y ~ x1 + g", data, family="normal", **FAST_OPTIONS, **options)
    )
    assert list_flagged_rows(table, "bad_leverage") == list(range(8))


@given(st.integers(0, 10**6), st.integers(-8, 8), st.integers(-8, 8))
@settings(derandomize=True, database=None, deadline=None, max_examples=15)
def test_bad_leverage_is_invariant_to_units_and_row_order(seed, x_power, y_power):
    rng = np.random.default_rng(seed)
    X, y = simulate_clean_data(50, 3, rng)
    X[:4] += 10
    y[:4] -= 20  # Beyond the error of extrapolating so far, for every seed.
    order = rng.permutation(50)
    transformed = (X[order] + 1e4) * 10.0**x_power, (y + X[:, 0])[order] * -(10.0**y_power)
    first, second = (
        tabulate_influence(jt.fit(*rows, family="normal", **FAST_OPTIONS))[
            "bad_leverage"
        ].to_numpy()
        for rows in ((X, y), transformed)
    )
    assert first[:4].all()
    np.testing.assert_array_equal(first[order], second)


@pytest.mark.parametrize(
    ("family", "n", "p", "repeats"),
    [("t", 30, 3, 15), ("t", 500, 5, 2), ("normal", 12, 3, 80), ("normal", 30, 10, 50)],
)
def test_false_positive_rate_is_at_most_one_percent(family, n, p, repeats):
    rng = np.random.default_rng(n + p)
    fits = (
        jt.fit(*simulate_clean_data(n, p, rng), family=family, **FAST_OPTIONS)
        for _ in range(repeats)
    )
    assert np.mean([tabulate_influence(fit)["outlier"] for fit in fits]) <= 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_extreme_outlier_causes_no_swamping(family):
    X, y = simulate_clean_data(40, 2, np.random.default_rng(0))
    y[3] = 1e15
    assert list_flagged_rows(jt.fit(X, y, family=family, **FAST_OPTIONS).outliers()) == [3]


def test_ties_singletons_and_mostly_censored_levels_are_not_outliers():
    rating = pd.DataFrame({"y": np.repeat([1.0, 2, 3], [20, 160, 20])})
    assert not list_flagged_rows(jt.fit("y ~ 1", rating, family="normal").outliers())
    data = pd.DataFrame({"y": np.random.default_rng(0).normal(size=40), "side": "none"})
    data["g"] = np.repeat(["single", "low", "rest"], [1, 5, 34])
    data.loc[0, "y"], data.loc[1, "y"] = 50.0, 0.5
    data.loc[2:5, ["y", "side"]] = -0.5, "left"
    table = jt.fit("y ~ g", data, family="normal", censored="side", **FAST_OPTIONS).outliers()
    assert not list_flagged_rows(table)
    assert table["leverage"][0] == pytest.approx(1)


def test_censored_row_is_outlier_only_if_its_interval_excludes_location():
    X, y = simulate_clean_data(50, 2, np.random.default_rng(0))
    y[:2], sides = 30.0, ["left", "right"] + ["none"] * 48
    table = jt.fit(X, y, censored=sides, **FAST_OPTIONS).outliers()
    assert list_flagged_rows(table) == [1]
    assert table["residual"][0] == 0
    assert table["weight"][0] == pytest.approx(1, abs=0.02)
    assert table["residual"][1] > 20
    assert table["weight"][1] < 0.01


def test_thinned_draws_approximate_table_for_many_rounded_rows():
    X, y = simulate_clean_data(510, 2, np.random.default_rng(0))
    y[:5] += 8
    rounded = jt.fit(X, y, resolution=1e-3, **FAST_OPTIONS)
    unrounded = jt.Fit(jt.fit(X, y, **FAST_OPTIONS).regression, rounded.draws)
    pd.testing.assert_frame_equal(
        tabulate_influence(rounded), tabulate_influence(unrounded), atol=0.02, rtol=0.02
    )


@pytest.mark.parametrize("method", ["outliers", "loo"])
def test_memory_does_not_grow_with_rows_times_draws(method):
    fit = jt.fit(*simulate_clean_data(2500, 3, np.random.default_rng(0)), nu=8, **FAST_OPTIONS)
    draws = Draws({name: np.repeat(x, 3, axis=0) for name, x in fit.draws.values.items()})
    get_example_fit("t").loo()  # Exclude imports from the measurement.
    tracemalloc.start()
    getattr(jt.Fit(fit.regression, draws), method)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2500 * draws.size * 8 / 10
