"""Quantiles and draws of a mixture of t distributions, against SciPy and mpmath."""

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from jeffreys_t.numerics.student_t import NORMAL_NU
from jeffreys_t.numerics.t_mixture import StudentTMixture, draw_errors
from jeffreys_t.utils.validation import get_interval_probabilities

PROBABILITIES = get_interval_probabilities(0.95)


def compute_tail_errors(quantiles, locations, sigma, nu, probabilities):
    """Return the relative error of the tail probability at each of `quantiles`."""
    side = np.where(probabilities > 0.5, -1, 1)[:, None]
    tails = special.stdtr(nu, side * (quantiles[:, None] - locations) / sigma).mean(axis=1)
    return np.abs(tails / np.minimum(probabilities, 1 - probabilities) - 1)


@pytest.mark.parametrize("nu", [0.1, 0.5, 1, 2.5, 10, 300, 1e12, NORMAL_NU])
def test_identical_components_match_t_quantiles(nu):
    probabilities = np.array([1e-10, 1e-4, 0.025, 0.4999, 0.5, 0.7, 0.999999])
    mixture = StudentTMixture(np.full(9, 2.0), np.full(9, nu), probabilities)
    actual = mixture.compute_quantiles(np.full((1, 9), 3.0))[:, 0]
    assert compute_tail_errors(actual, 3.0, np.array([2.0]), nu, probabilities).max() < 1e-6
    assert actual[4] == pytest.approx(3, abs=1e-10)


@pytest.mark.parametrize("spread", [0, 0.01, 0.1, 1, 30, 1e4, 1e12])
@pytest.mark.parametrize("typical_nu", [0.1, 1, 30, 1e12])
def test_quantile_error_is_far_below_monte_carlo_error(typical_nu, spread):
    rng = np.random.default_rng(1)
    sigma, nu = rng.lognormal(0, 0.3, 1001), typical_nu * rng.lognormal(0, 0.3, 1001)
    locations = spread * rng.standard_t(4, (1, 1001))
    actual = StudentTMixture(sigma, nu, PROBABILITIES).compute_quantiles(locations)[:, 0]
    for quantile, p in zip(actual, PROBABILITIES, strict=True):

        def compute_component_cdfs(y):
            return special.stdtr(nu, (y - locations[0]) / sigma)

        root = optimize.brentq(
            lambda v, p=p: compute_component_cdfs(np.sinh(v)).mean() - p, -300, 300, xtol=1e-14
        )
        monte_carlo_error = compute_component_cdfs(np.sinh(root)).std() / np.sqrt(len(nu))
        assert abs(compute_component_cdfs(quantile).mean() - p) <= 1e-3 * monte_carlo_error + 1e-11


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(1, 200),
    log_nu=st.floats(-0.5, 8),
    log_gap=st.floats(-2, 7),
    log_unit=st.floats(-100, 100),
    ci_prob=st.sampled_from([0.01, 0.5, 0.95, 0.9999]),
)
def test_bimodal_mixture_quantiles_are_accurate(seed, size, log_nu, log_gap, log_unit, ci_prob):
    rng = np.random.default_rng(seed)
    mode = rng.random(size) < rng.random()
    locations = 10**log_unit * (10**log_gap * mode + rng.standard_cauchy(size))
    sigma = 10**log_unit * rng.lognormal(-3 * mode, 1)
    nu = 10**log_nu * rng.lognormal(mode, 0.3)
    probabilities = get_interval_probabilities(ci_prob)
    actual = StudentTMixture(sigma, nu, probabilities).compute_quantiles(locations[None])[:, 0]
    assert compute_tail_errors(actual, locations, sigma, nu, probabilities).max() < (
        2e-6 if ci_prob < 0.99 else 3e-5
    )
    assert actual[1] < actual[0] < actual[2]


def test_median_lies_between_equal_modes():
    locations = np.repeat([0.0, 1e6], 50)
    mixture = StudentTMixture(np.ones(100), np.full(100, NORMAL_NU), PROBABILITIES)
    actual = mixture.compute_quantiles(locations[None])[:, 0]
    assert 8 < actual[0] < 1e6 - 8
    assert actual[1:] == pytest.approx([special.ndtri(0.05), 1e6 + special.ndtri(0.95)], abs=1e-6)


def test_quantiles_are_accurate_with_extreme_locations():
    locations = np.random.default_rng(0).normal(size=1000)
    locations[:3] = 1e60, -1e35, 1e20
    sigma, nu = np.ones(1000), np.full(1000, 3.0)
    actual = StudentTMixture(sigma, nu, PROBABILITIES).compute_quantiles(locations[None])[:, 0]
    assert compute_tail_errors(actual, locations, sigma, nu, PROBABILITIES).max() < 1e-6


def test_quantiles_at_large_location_are_accurate_to_one_ulp():
    mixture = StudentTMixture(np.ones(8), np.full(8, 4.0), PROBABILITIES)
    actual = mixture.compute_quantiles(np.full((1, 8), 1e15))[:, 0]
    assert actual - 1e15 == pytest.approx(special.stdtrit(4, PROBABILITIES), abs=np.spacing(1e15))


def test_overflowing_quantile_is_infinite():
    actual = StudentTMixture(np.ones(8), np.full(8, 0.002), PROBABILITIES).compute_quantiles(
        np.zeros((1, 8))
    )[:, 0]
    assert actual.tolist() == pytest.approx([0, -np.inf, np.inf], abs=1e-9)


def compute_reference_cdf(y, sigma, nu):
    square = (mpmath.mpf(y) / sigma) ** 2
    tail = float(mpmath.betainc(nu / 2, 0.5, 0, nu / (nu + square), regularized=True)) / 2
    return tail if y < 0 else 1 - tail


def test_tails_are_accurate_for_tiny_nu_and_sigma():
    sigma, nu = np.array([1, 1, 1, 1e-250, 1e-310]), np.array([3, 3, 3, 0.002, 0.001])
    probabilities = np.array([0.08, 0.2, 0.9])
    actual = StudentTMixture(sigma, nu, probabilities).compute_quantiles(np.zeros((1, 5)))[:, 0]
    cdf_values = [
        np.mean([compute_reference_cdf(y, *component) for component in zip(sigma, nu, strict=True)])
        for y in actual
    ]
    assert cdf_values == pytest.approx(probabilities, rel=2e-6)


@pytest.mark.parametrize(("sigma", "nu"), [(2, NORMAL_NU), (2, 3), (2, 0.1), (1e-250, 0.002)])
def test_draw_errors_matches_t_distribution(sigma, nu):
    errors = draw_errors(np.array([sigma]), np.array([nu]), 20_000, np.random.default_rng(0))[0]
    for y in (-1e100, -30, -1, 1e-200, 3):
        p = compute_reference_cdf(y, sigma, nu) if nu < 10 else special.ndtr(y / sigma)
        assert stats.binomtest(int((errors < y).sum()), len(errors), p).pvalue > 0.001


@pytest.mark.parametrize("max_skew", [0, 0.9])
@pytest.mark.parametrize("typical_nu", [0.3, 3, 1e12])
@pytest.mark.parametrize("scale_spread", [0, 0.5])
def test_two_piece_quantiles_are_accurate_across_the_series_radius(
    scale_spread, typical_nu, max_skew
):
    rng = np.random.default_rng(0)
    sigma, nu = 1e-40 * rng.lognormal(0, 0.05, 200), typical_nu * rng.lognormal(0, 0.1, 200)
    skew, probabilities = max_skew * rng.uniform(0.5, 1, 200), np.array([1e-5, 0.1, 0.5, 0.975])
    locations = 1e-40 * np.geomspace(1e-3, 1, 40)[:, None] * rng.uniform(-1, 1, 200)
    inverse_ratios = rng.lognormal(0, scale_spread, locations.shape)
    mixture = StudentTMixture(sigma, nu, probabilities, skew)
    for p, quantiles in zip(
        probabilities, mixture.compute_quantiles(locations, inverse_ratios), strict=True
    ):
        z = (quantiles[:, None] - locations) * inverse_ratios / sigma
        tail = (1 + skew * np.sign(z)) * special.stdtr(nu, -np.abs(z) / (1 + skew * np.sign(z)))
        cdf = np.where(z < 0, tail, 1 - tail).mean(axis=1)
        np.testing.assert_allclose(cdf, p, rtol=0, atol=1e-6 * min(p, 1 - p) + 1e-9)
        np.testing.assert_allclose(
            mixture.compute_cdf(quantiles, locations, inverse_ratios), cdf, 1e-6
        )
