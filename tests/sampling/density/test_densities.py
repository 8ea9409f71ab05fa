"""The compiled densities against the PyMC model, and their gradients against finite differences."""

from functools import cache

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import stats

from jeffreys_t.builders import build_model
from jeffreys_t.model_check.precision import compile_unoptimized
from jeffreys_t.numerics.linear_algebra import factorize_approximately, factorize_qr
from jeffreys_t.regression import prepare_regression

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 5)) * [1, 10, 0.1, 1, 1] + 3
Y = X.sum(axis=1) + RNG.standard_t(3, 300)
OPTIONS = {
    "point observations": {"nu_min": 0},
    "all options": {
        "prior": "jeffreys_rule",
        "nu_min": 0.7,
        "weights": RNG.uniform(0.2, 3, 300),
        "offset": RNG.normal(size=300),
        "resolution": RNG.choice([0, 0.5], 300),
        "censored": RNG.choice(["none", "none", "left", "right"], 300),
    },
}


@cache
def build_mode_and_model(kind):
    regression = prepare_regression(X, Y, **OPTIONS[kind])
    model = build_model(regression)
    untransformed = remove_value_transforms(model)
    values = [untransformed.rvs_to_values[untransformed[name]] for name in ("beta", "sigma", "nu")]
    logp = untransformed.logp()
    gradient = pt.concatenate([x.ravel() for x in pt.grad(logp, values)])
    function = compile_unoptimized(values, [logp, gradient])
    return regression.posterior.dense.modes[0], function


@pytest.mark.parametrize("kind", OPTIONS)
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(0, 99), st.floats(-3, 4), st.floats(-8, 4), st.floats(-5, 25))
def test_kernel_matches_pymc_model(kind, seed, log_distance, log_sigma, u):
    mode, model = build_mode_and_model(kind)
    target = mode.target
    theta = np.random.default_rng(seed).normal(size=target.p) * np.exp(log_distance)
    position = np.append(theta, (log_sigma, u))
    parameters = target.map_to_parameters(position)
    beta, sigma, nu = (parameters[name] for name in ("beta", "sigma", "nu"))
    logp, dlogp = model(beta, sigma, nu)
    (value,), (gradient,) = target.density(position)
    jacobian = np.linalg.slogdet(target.basis)[1] + log_sigma + u
    assert value == pytest.approx(logp + jacobian, rel=1e-8)
    expected = [*dlogp[:-2] @ target.basis, dlogp[-2] * sigma + 1, dlogp[-1] * np.exp(u) + 1]
    np.testing.assert_allclose(gradient, expected, atol=1e-7 * np.abs(expected).max())


def iter_reparameterizations():
    pair = np.append(RNG.standard_t(2, 20), [0, 30, 5])
    groups = {"y": pair, "g": ["a"] * 20 + list("bbc")}
    for options in ({}, {"prior": "villa_walker"}, {"resolution": 2.0}):
        posterior = prepare_regression("y ~ g", groups, **options).posterior
        assert len(posterior.dense.modes) == 2
        yield posterior.dense.transformed


def test_reparameterized_gradients_match_finite_differences():
    for posterior in iter_reparameterizations():
        steps = 1e-6 * np.eye(posterior.density.dimension)
        for radius in (0.5, 1, 2.5):
            z = radius * posterior.draw_initial_position(RNG)
            differences = (posterior.density(z + steps)[0] - posterior.density(z - steps)[0]) / 2e-6
            np.testing.assert_allclose(
                posterior.density(z)[1][0], differences, rtol=1e-5, atol=1e-5
            )


def test_extreme_outliers_and_small_sigma_do_not_overflow():
    y = np.append(Y[:-40], 10.0 ** np.arange(20, 60))
    target = prepare_regression(X, y, nu=0.5).posterior.dense.modes[0].target
    positions = np.array([[0, 0, 0, 0, 0, 0, s, np.log(0.5)] for s in (0.0, -40.0)])
    beta, sigma = target.map_to_parameters(positions).values()
    residuals = y - beta @ target.observations.X.T
    expected = stats.t.logpdf(residuals, 0.5, scale=sigma[:, None]).sum(axis=1)
    np.testing.assert_allclose(target.density(positions)[0] - target.log_jacobian, expected)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 999))
def test_weighted_determinant_is_accurate_for_extreme_weights(seed):
    rng = np.random.default_rng(seed)
    square, logs = rng.normal(size=(5, 5)), rng.uniform(-500, 0, 5)
    Q, R = np.empty((5, 5)), np.empty((5, 5))
    factorize_qr(square, np.exp(logs), Q, R)
    expected = np.linalg.slogdet(square)[1] + logs.sum()
    assert np.log(np.abs(np.diag(R))).sum() == pytest.approx(expected, abs=1e-9)
    np.testing.assert_allclose(Q @ Q.T, np.eye(5), atol=1e-12)


@pytest.mark.parametrize("span", [1, 200])
def test_approximate_factor_solves_square_system_for_extreme_weights(span):
    rng = np.random.default_rng(span)
    columns, sqrt_weights = rng.normal(size=(6, 5)), np.exp(rng.uniform(-span, 0, 5))
    work, R = np.empty((6, 6)), np.zeros((6, 6))
    factorize_approximately(
        np.column_stack([columns, np.eye(6)[-1]]), np.append(sqrt_weights, 1), work, R
    )
    expected = np.linalg.solve(columns[:-1].T, columns[-1])
    np.testing.assert_allclose(np.linalg.solve(R[:-1, :-1], R[:-1, -1]), expected, rtol=1e-7)


def test_negligible_values_of_discrete_nu_get_no_transport_map():
    y = np.random.default_rng(0).standard_t(4, 20_000)
    posterior = prepare_regression(np.ones((len(y), 1)), y, prior="villa_walker").posterior
    assert posterior.approximate_main_mode().nu in (3, 4, 5)
    assert len(posterior.dense.transformed.maps) <= 3
