"""Fits of one-coefficient models against sums over a grid."""

import numpy as np
import pytest

import jeffreys_t as jt
from tests import exact_priors
from tests.datasets import load
from tests.quadrature import build_edges, compute_log_jeffreys, integrate_posterior

Y = np.random.default_rng(3).standard_t(3, 25)
EDGES, SIGMAS = np.sinh(np.linspace(-3, 3, 121)) / 3, (0.02, 5)
FEW = np.array([-0.7, 0.1, 0.25, 1.3, 6.0])


@pytest.fixture(params=["tuned", "independence"])
def sampler(request):
    return request.param


def fit_location(y, **options):
    return jt.fit("y ~ 1", {"y": y}, random_seed=1, draws=2500, **options)


def assert_agrees(fit, grid):
    grid.assert_matches(fit.draws)
    value, error = fit.regression.posterior.estimate_log_marginal_likelihood(
        np.random.default_rng(0)
    )
    assert error < 0.05
    assert value == pytest.approx(grid.log_marginal_likelihood, abs=4.5 * error + 0.01)


def test_automatic_nu_min_matches_quadrature(sampler):
    y = load("MASS/newcomb")["dat"].to_numpy(float)
    fit = fit_location(y, sampler=sampler)
    assert fit.propriety.floor_is_automatic
    assert_agrees(
        fit, integrate_posterior(y, np.linspace(24, 31, 101), (1.5, 9), nu_min=fit.propriety.nu_min)
    )


def test_untruncated_prior_matches_quadrature(sampler):
    assert_agrees(fit_location(Y, nu_min=0, sampler=sampler), integrate_posterior(Y, EDGES, SIGMAS))


def test_untruncated_prior_with_five_rows_matches_quadrature():
    grid = integrate_posterior(FEW, build_edges(FEW, 1e-12, 1e3, 70), (1e-12, 300), size=90)
    assert_agrees(fit_location(FEW), grid)


@pytest.mark.parametrize("y", [Y, FEW], ids=["25 rows", "5 rows"])
@pytest.mark.parametrize(
    ("options", "grid_options"),
    [
        ({"nu": 1.5}, {"atoms": ([1.5], [1.0])}),
        ({"prior": "villa_walker"}, {"atoms": jt.priors.VillaWalker().atoms()}),
        (
            {"prior": "jeffreys_rule", "nu_min": 1.0},
            {"nu_min": 1.0, "a": 1.5, "log_prior": lambda nu: compute_log_jeffreys(nu, p=1)},
        ),
        ({"prior": jt.priors.Independence(a=0.5), "nu_min": 0.5}, {"nu_min": 0.5, "a": 0.5}),
    ],
    ids=["fixed", "discrete", "jeffreys_rule", "flat in sigma"],
)
def test_other_priors_match_quadrature(y, options, grid_options):
    grid = integrate_posterior(
        y, np.sinh(np.linspace(-6, 6, 241)) / 3, (0.003, 200), size=70, **grid_options
    )
    assert_agrees(fit_location(y, **options), grid)


@pytest.mark.parametrize("family", ["t", "normal"])
@pytest.mark.parametrize("kind", ["rounded", "censored", "both"])
def test_rounded_and_censored_rows_match_quadrature(family, kind):
    y = Y if kind == "censored" else np.round(Y)
    half = 0.0 if kind == "censored" else 0.5
    options = {"resolution": 1} if half else {}
    low, high = y - half, y + half
    if kind != "rounded":
        side = np.select([y <= -1, y >= 1], ["left", "right"], "none")
        y = y.clip(-1, 1)
        low = np.where(side == "left", -np.inf, y - half)
        high = np.where(side == "right", np.inf, y + half)
        options["censored"] = side
    truncation = {"nu_min": 0.5} if family == "t" else {}
    grid_options = {"nu_min": 0.5} if family == "t" else {"atoms": ([1e9], [1.0])}
    grid = integrate_posterior(
        y, EDGES[::2], (0.03, 8), bounds=(low, high), size=36, **grid_options
    )
    assert_agrees(fit_location(y, family=family, **options, **truncation), grid)


def test_weights_and_offset_match_quadrature():
    weights, offset = np.linspace(0.2, 5, len(Y)), np.linspace(100, 900, len(Y))
    grid = integrate_posterior(Y, EDGES, SIGMAS, x=np.sqrt(weights))
    grid.log_marginal_likelihood += np.log(weights).sum() / 2
    assert_agrees(fit_location(Y / np.sqrt(weights) + offset, weights=weights, offset=offset), grid)


@pytest.fixture(scope="module")
def large_sample():
    y = np.round(np.random.default_rng(0).standard_t(5, 3000), 1)
    edges = np.linspace(-0.09, 0.09, 25)
    return y, integrate_posterior(y, edges, (0.85, 1.15), nu_min=0.2, size=240)


def test_large_sample_matches_quadrature(large_sample, sampler):
    y, grid = large_sample
    fit = fit_location(y, nu_min=0.2, sampler=sampler)
    assert (fit.draws.method == "nuts") == (sampler == "tuned")
    if sampler == "tuned":
        assert (fit.draws.stats["n_steps"] == 1).all()
    assert_agrees(fit, grid)


def test_small_resolution_matches_point_observations():
    integrate_posterior(Y, EDGES, SIGMAS).assert_matches(fit_location(Y, resolution=1e-9).draws)


@pytest.mark.parametrize("name", sorted(exact_priors.DENSITIES.keys() - {"jeffreys_rule"}))
def test_continuous_priors_match_quadrature(name):
    prior = jt.priors.BY_NAME[name]()

    @np.vectorize
    def log_prior(nu):
        return float(exact_priors.log_density(prior, nu - prior.lower))

    grid = integrate_posterior(Y, EDGES, SIGMAS, nu_min=prior.lower, log_prior=log_prior)
    # The grid of ν omits a little of the penalized-complexity prior, which concentrates at 2.
    grid.assert_matches(fit_location(Y, prior=name, nu_min=0).draws, tolerance=0.01)
