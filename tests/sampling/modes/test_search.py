"""Posteriors with several modes are sampled in their true proportions."""

import numpy as np
import pytest
from scipy import stats

import jeffreys_t as jt
from jeffreys_t.regression import prepare_regression
from tests.datasets import load
from tests.quadrature import (
    build_edges,
    compute_log_jeffreys,
    get_midpoints_and_widths,
    integrate_posterior,
)
from tests.references import PROBABILITIES, assert_quantiles_match
from tests.sampling.tempering import sample_by_tempering

NOISE = stats.norm.ppf((np.arange(20) + 0.5) / 20)


@pytest.mark.parametrize("spread", [1.0, 1.1])
def test_cluster_masses_match_quadrature(spread):
    y = np.concatenate([NOISE, 1000 + spread * NOISE])
    grid = integrate_posterior(y, build_edges(y, 1e-3, 3e3, 12), (1e-3, 2e3), size=40)
    expected = grid.compute_marginal_cdf(0)[np.searchsorted(grid.uppers[0], 500)]
    assert 0.2 < expected < 0.95
    for seed in range(10):
        fit = jt.fit("y ~ 1", {"y": y}, random_seed=seed)
        assert (fit.draws["beta"] < 500).mean() == pytest.approx(expected, abs=0.04)
    assert "2 separate modes" in repr(fit)


def integrate_near_slope(slope, x, y):
    """Return the log mass near `slope`, on a grid of the coefficients, log σ and log ν."""
    offsets, widths = get_midpoints_and_widths(np.sinh(np.linspace(-3, 3, 25)) / 3)
    shift, tilt = (axis.reshape(-1, 1) for axis in np.meshgrid(offsets, offsets))
    squares = (y - slope * x - shift - tilt * x) ** 2
    terms = [
        len(y) * (stats.t.logpdf(0, nu) - np.log(sigma))
        - (nu + 1) / 2 * np.log1p(squares / (nu * sigma**2)).sum(axis=1)
        + compute_log_jeffreys(nu)
        + np.log(nu * np.outer(widths, widths).ravel())
        for sigma in np.geomspace(0.01, 10, 24)
        for nu in np.geomspace(0.05, 0.6, 16)
    ]
    return np.logaddexp.reduce(np.ravel(terms))


def test_masses_of_crossing_lines_match_quadrature():
    rng = np.random.default_rng(0)
    x, noise = np.tile(rng.uniform(-2, 2, 20), 2), rng.permutation(NOISE)
    y = np.concatenate([500 * x[:20] + noise, -500 * x[20:] + 1.05 * noise])
    expected = 1 / (1 + np.exp(integrate_near_slope(-500, x, y) - integrate_near_slope(500, x, y)))
    assert 0.2 < expected < 0.9
    for seed in range(10):
        slopes = jt.fit(x, y, nu_min=0, random_seed=seed).draws["beta"][..., 1]
        assert (slopes > 0).mean() == pytest.approx(expected, abs=0.04)


def test_subsample_search_finds_both_clusters():
    half = np.random.default_rng(0).normal(size=2000)
    fit = jt.fit("y ~ 1", {"y": np.concatenate([half, 1000 - half])}, random_seed=0)
    assert (fit.draws["beta"] < 500).mean() == pytest.approx(0.5, abs=0.04)


def test_either_row_of_a_discordant_pair_may_be_the_outlier():
    y = np.append(np.random.default_rng(0).standard_t(2, 60), [0, 1e3, 0, 1e4])
    fit = jt.fit("y ~ g", {"y": y, "g": ["a"] * 60 + list("bbcc")}, random_seed=0)
    high = fit.draws["beta"].reshape(-1, 3)[:, 1:] > [500, 5000]
    np.testing.assert_allclose(np.bincount(high @ [1, 2]) / len(high), 0.25, atol=0.035)


@pytest.mark.parametrize(("rows", "others"), [(6, 1600), (8, 400), (100, 3000)])
def test_bimodal_factor_level_has_equal_masses(rows, others):
    rng = np.random.default_rng(0)
    half = rng.normal(size=rows // 2)
    y = np.concatenate([half, 20 - half, rng.standard_t(3, others)])
    g = np.append(np.zeros(rows), 1 + np.arange(others) % 4)
    level = jt.fit("y ~ 0 + C(g)", {"y": y, "g": g}, random_seed=0).draws["beta"][..., 0]
    assert (level > 10).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n", "p", "fraction"), [(200, 10, 0.3), (1000, 20, 0.2), (1000, 6, 0.3)])
@pytest.mark.parametrize("has_outlying_response", [True, False])
def test_masked_leverage_points_do_not_hide_the_main_mode(
    n, p, fraction, seed, has_outlying_response
):
    rng, bad = np.random.default_rng(seed), slice(int(fraction * n))
    X, direction = rng.normal(size=(n, p - 1)), stats.uniform_direction(p - 1).rvs(random_state=rng)
    slopes = 0 * direction if has_outlying_response else 300 * direction
    y = X @ slopes + rng.normal(size=n)
    X[bad] += 10 * direction
    y[bad] += 1000 * has_outlying_response
    actual = prepare_regression(X, y, nu_min=0.1).posterior.approximate_main_mode().beta[1:]
    np.testing.assert_allclose(actual, slopes, atol=1)


@pytest.mark.parametrize("seed", range(4))
def test_search_finds_precise_minority_hyperplane(seed):
    rng = np.random.default_rng(seed)
    X, y, slopes = rng.normal(size=(2000, 4)), rng.normal(size=2000), rng.normal(size=4)
    y[:800] = X[:800] @ slopes + y[:800] / 100
    actual = prepare_regression(X, y, nu_min=0.1).posterior.approximate_main_mode().beta[1:]
    np.testing.assert_allclose(actual, slopes, atol=0.01)


def test_more_modes_than_the_search_lists_are_all_sampled():
    y = np.append(np.random.default_rng(0).standard_t(2, 100), [0, 1e4] * 6)
    data = {"y": y, "g": ["a"] * 100 + list("bbccddeeffgg")}
    is_high = jt.fit("y ~ g", data, nu=2, random_seed=0).draws["beta"].reshape(-1, 7)[:, 1:] > 5000
    np.testing.assert_allclose(is_high.mean(axis=0), 0.5, atol=0.08)
    assert len(np.unique(is_high, axis=0)) == 64


def simulate_crossing_regimes(p, seed):
    """Return X, y and the coefficients of a majority of 52% to 60% of the 2,000 rows."""
    rng = np.random.default_rng([p, seed])
    X = rng.normal(size=(2000, p - 1))
    coefficients = rng.normal(size=(2, p - 1)) * 100 / np.sqrt(2 * p)
    is_majority = np.arange(2000) < (1040, 1080, 1120, 1160, 1200)[seed % 5]
    y = np.where(is_majority, *(coefficients @ X.T)) + rng.normal(size=2000)
    return X, y, coefficients[0]


@pytest.mark.parametrize("p", [6, 10, 20])
def test_crossing_regimes_give_the_majority(p):
    for seed in range(10):
        X, y, expected = simulate_crossing_regimes(p, seed)
        actual = prepare_regression(X, y).posterior.approximate_main_mode().beta[1:]
        np.testing.assert_allclose(actual, expected, atol=0.4)


@pytest.mark.parametrize("seed", range(5))
def test_dense_cluster_at_the_edge_is_found_in_any_row_order(seed):
    rng = np.random.default_rng(0)
    y = np.append(rng.exponential(0.002, 1100), rng.uniform(size=1900))
    at_cluster = stats.t.logpdf(y, *stats.t.fit(y, 0.3, loc=0.001, scale=0.003)).sum()
    assert at_cluster > stats.norm.logpdf(y, y.mean(), y.std()).sum() + 20
    mode = prepare_regression("y ~ 1", {"y": np.random.default_rng(seed).permutation(y)}).posterior
    assert mode.approximate_main_mode().beta[0] == pytest.approx(0.001, abs=0.001)


def test_mostly_censored_data_give_the_tobit_mode():
    rng = np.random.default_rng(0)
    x = rng.poisson(2, 3000).astype(float)
    y = np.maximum(np.round(-70 + 2 * x + 25 * rng.normal(size=3000)), 0)
    posterior = prepare_regression(
        x, y, censored=np.where(y == 0, "left", "none"), resolution=1
    ).posterior
    assert 10 < posterior.approximate_main_mode().sigma < 50


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("robustbase/hbk", "Y ~ X1 + X2 + X3"),
        ("robustbase/starsCYG", "log_light ~ log_Te"),
        ("MASS/mammals", "brain ~ body"),
    ],
)
def test_bad_leverage_points_match_independent_tempering(name, formula):
    fit = jt.fit(formula, load(name), draws=2500, random_seed=0)
    data, nu_min = fit.observations, fit.propriety.nu_min
    tempered = sample_by_tempering(data.X, data.y, nu_min, 8000, np.random.default_rng(0))
    tempered[..., -2:] = np.exp(tempered[..., -2:]) + np.array([0, nu_min])
    for actual, expected in zip(
        fit.draws.stack_scalars(), np.moveaxis(tempered, -1, 0), strict=True
    ):
        assert_quantiles_match(
            actual, PROBABILITIES, np.quantile(expected, PROBABILITIES), tolerance=0.02
        )
