"""Pointwise likelihoods, latent weights and the vectorized PSIS, against SciPy and ArviZ."""

import warnings

import arviz as az
import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import jeffreys_t as jt
from jeffreys_t.posterior_distribution.location_scale import LocationScale
from jeffreys_t.posterior_distribution.pointwise import compute_residuals
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.stats.psis import compute_k_threshold, compute_smoothed_loo
from tests.example_fits import FAST_OPTIONS, FIT_OPTIONS, build_frame, get_example_fit, get_nu_draws


def standardize_bounds(fit):
    """Return each row's standardized limits and its scale, with the shape (draws, rows)."""
    data, beta, sigma = fit.observations, fit.draws.pooled["beta"], fit.draws.pooled["sigma"]
    scale = sigma[:, None] / data.sqrt_weights
    location = beta @ data.X.T + (0 if data.offset is None else data.offset)
    return *((data.y + bound - location) / scale for bound in data.bounds), scale


@pytest.mark.parametrize("kind", FIT_OPTIONS)
def test_extended_idata_matches_scipy_likelihood_and_arviz_loo(kind):
    fit = jt.Fit(get_example_fit(kind).regression, get_example_fit(kind).draws)
    idata = fit.extend_idata()
    assert idata is fit.idata
    lower, upper, scale = standardize_bounds(fit)
    errors = stats.t(np.minimum(get_nu_draws(fit)[:, None], 1e13))
    probability = np.where(
        lower > 0, errors.sf(lower) - errors.sf(upper), errors.cdf(upper) - errors.cdf(lower)
    )
    expected = np.where(lower == upper, errors.pdf(lower) / scale, probability)
    actual = idata["log_likelihood"]["y"]
    assert actual.dims == idata["posterior_predictive"]["y"].dims == ("chain", "draw", "obs")
    np.testing.assert_allclose(np.exp(actual).values.reshape(-1, 40), expected, rtol=1e-7)

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About a high k.
        arviz_loo = az.loo(idata, pointwise=True)
    k = fit.outliers()["pareto_k"].to_numpy()
    has_tail = np.ptp(actual.values, axis=(0, 1)) > np.log(1.5)
    np.testing.assert_allclose(k[has_tail], arviz_loo.pareto_k[has_tail], atol=1e-8)
    if not fit.spec.is_conjugate:
        actual_loo = fit.loo(refit=False)
        np.testing.assert_allclose(actual_loo.elpd_i, arviz_loo.elpd_i, atol=1e-10)
        for name in ("elpd", "se", "p", "good_k", "n_samples", "n_data_points", "kind"):
            assert actual_loo[name] == pytest.approx(arviz_loo[name])


def test_extended_idata_gives_uniform_loo_pit():
    rng = np.random.default_rng(0)
    data = build_frame(200).assign(y=lambda d: d.x1 + d.o + rng.standard_t(8, 200) / np.sqrt(d.w))
    fit = jt.fit("y ~ x1", data, weights="w", offset="o", **FAST_OPTIONS)
    first = fit.extend_idata()["posterior_predictive"]["y"].copy()
    assert first.equals(fit.extend_idata()["posterior_predictive"]["y"])
    assert stats.kstest(az.loo_pit(fit.idata)["y"], "uniform").pvalue > 0.05


def test_latent_weight_of_interval_matches_quadrature():
    fit = get_example_fit("every option")
    nu = 2.5  # Above 2 the mixing density is bounded, as the quadrature requires.
    first_draw = {name: values[:1, :1] for name, values in fit.draws.values.items()}
    draw = Draws(first_draw | {"nu": np.array([[nu]])})
    lower, upper, _ = (values[0] for values in standardize_bounds(fit))
    mixing = stats.gamma(nu / 2, scale=2 / nu)

    def compute_moments(weight):
        probability = special.ndtr(upper * weight**0.5) - special.ndtr(lower * weight**0.5)
        return np.outer([1, weight], probability * mixing.pdf(weight))

    mass, moment = integrate.quad_vec(compute_moments, 0, np.inf)[0]
    assert set(fit.observations.censored) == {-1, 0, 1}
    residuals = compute_residuals(LocationScale(fit.spec, draw), slice(None))
    np.testing.assert_allclose(residuals.compute_latent_weights()[:, 0], moment / mass, rtol=1e-6)


@given(st.integers(0, 10**6), st.integers(30, 900), st.floats(0.1, 5), st.floats(-500, 500))
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
def test_vectorized_psis_matches_arviz(seed, draws, spread, level):
    values = level - spread * np.random.default_rng(seed).normal(size=(3, draws)) ** 2
    tail = int(3 * draws**0.5 if draws > 225 else draws / 5)
    elpd, k, p = array_stats.loo(values[:, None])
    # ArviZ reports a high k even for weights that are nearly equal.
    k[(k > compute_k_threshold(draws)) & (np.ptp(values, axis=1) < np.log(1.5))] = 0
    np.testing.assert_allclose(compute_smoothed_loo(values, tail), [elpd, elpd + p, k], atol=1e-9)


def test_psis_gives_zero_k_for_constant_and_infinite_k_for_zero_likelihood():
    noise = np.random.default_rng(0).normal(size=1000)
    values = np.array([np.zeros(1000), -1e-12 * np.exp(5 * noise), -1e6 * noise**2, noise])
    values[3, 0] = -np.inf
    elpd_loo, _, k = compute_smoothed_loo(values, 90)
    np.testing.assert_allclose(elpd_loo[:2], 0, atol=1e-6)
    assert k.tolist() == [0, 0, np.inf, np.inf]


def test_log_prior_lets_arviz_detect_an_informative_prior_on_nu():
    prior = jt.priors.Gamma(shape=50, rate=2)
    idata = jt.fit("y ~ x1", build_frame(), prior=prior, random_seed=1).extend_idata()
    expected = stats.gamma(50, scale=0.5).logpdf(idata["posterior"]["nu"])
    assert np.ptp(idata["log_prior"]["nu"].values - expected) < 1e-9
    sensitivity = az.psense_summary(idata)["prior"]
    assert sensitivity["nu"] > 0.05 > sensitivity["beta[x1]"]


def test_log_prior_of_a_discrete_nu_is_its_mass():
    fit = get_example_fit("discrete")
    masses = dict(zip(*fit.spec.nu_prior.atoms, strict=True))
    expected = np.vectorize(masses.get)(fit.draws["nu"])
    np.testing.assert_allclose(np.exp(fit.extend_idata()["log_prior"]["nu"]), expected)
