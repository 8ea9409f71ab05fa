"""Draws with group effects, against Stan, quadrature and statsmodels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import jeffreys_t as jt
from jeffreys_t.regression import prepare_regression
from jeffreys_t.sampling.groups.modes import split_into_components
from tests.datasets import load
from tests.references import GROUP_REFERENCES, PROBABILITIES, assert_quantiles_match


def simulate_levels(row_count, level_count, tau=1.0, nu=4, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "w"])
    data["g"], data["h"] = np.arange(row_count) % level_count, rng.integers(7, size=row_count)
    errors = rng.normal(size=row_count) if nu is None else rng.standard_t(nu, row_count)
    return data.assign(y=data["x"] + tau * rng.normal(size=level_count)[data["g"]] + errors)


def shift_curves(transformed, shift):
    hyperparameter_map = transformed.hyperparameter_map
    return hyperparameter_map._replace(curves=hyperparameter_map.curves + shift)


def assert_matches_grid(draws, edges, mass):
    cdf = np.cumsum(mass) / mass.sum()
    indices = np.searchsorted(cdf, PROBABILITIES)
    assert_quantiles_match(draws, cdf[indices], edges[1:][indices], 0.003)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (x | g)", {"family": "normal"}),
        ("y ~ x + (x * w | g)", {"family": "normal"}),
        ("y ~ x + (x | g) + (0 + w | g) + (w | h)", {}),
        (
            "y ~ x + (1 | g)",
            {
                "family": "skew_t",
                "sigma": "~ w",
                "weights": np.linspace(1, 3, 120),
                "resolution": np.arange(120) % 3 / 10,
                "censored": np.where(np.arange(120) % 17 == 9, "right", "none"),
            },
        ),
    ],
)
def test_gradient_matches_finite_differences(formula, options):
    data = simulate_levels(120, 60 if "sigma" in options else 20, tau=30)
    data.loc[:1, "y"] += [25, 50]
    mode = prepare_regression(formula, data, **options).posterior.sampler.modes[0]
    transformed = mode.transformed
    if not transformed.is_marginal:  # With the weight of a second, nearby mode.
        nearby = replace(
            transformed, hyperparameter_map=shift_curves(transformed, [0.3, 0, 0, 0, 0])
        )
        transformed = split_into_components([mode, replace(mode, transformed=nearby)])[0]
    curved = shift_curves(transformed, [0, 0, 0.01, 0.02, 0.05])
    density, rng = replace(transformed, hyperparameter_map=curved).density, np.random.default_rng(0)
    position, directions = (
        rng.normal(size=density.dimension),
        rng.normal(size=(6, density.dimension)),
    )
    directions[:3, len(curved.curves) :] = 0
    forward, backward = (density(position + step * directions)[0] for step in (1e-5, -1e-5))
    expected = (forward - backward) / 2e-5
    np.testing.assert_allclose(directions @ density(position)[1][0], expected, atol=1e-4)


@pytest.mark.parametrize("reference", GROUP_REFERENCES, ids=lambda reference: reference.dataset)
def test_draws_match_stan(reference):
    data = load(reference.dataset)
    fit = jt.fit(reference.formula, data, nu_min=reference.nu_min, draws=2000, random_seed=0)
    draws = [np.atleast_3d(x) for name, x in fit.draws.values.items() if name != "group_effects"]
    assert list(fit.summary().index) == list(reference.quantiles)
    for j, quantiles in enumerate(reference.quantiles.values()):
        assert_quantiles_match(np.concatenate(draws, 2)[..., j], PROBABILITIES, quantiles, 0.01)


def test_unbalanced_normal_one_way_model_matches_quadrature():
    data = simulate_levels(40, 6, nu=None).drop([0, 6, 12, 18, 24, 30, 1, 7])
    fit = jt.fit("y ~ 1 + (1 | g)", data, family="normal", draws=4000, random_seed=0)
    y, g, n = data["y"].to_numpy(), data["g"].to_numpy(), len(data)
    edges = np.linspace(0, 9, 1501)  # The prior is flat in asinh(√(n/levels)·τ/σ).
    ratios = np.sinh((edges[1:] + edges[:-1]) / 2) / np.sqrt(n / 6)
    precisions = np.linalg.inv(np.eye(n) + ratios[:, None, None] ** 2 * (g[:, None] == g))
    information = precisions.sum(axis=(1, 2))
    means = precisions.sum(axis=1) @ y / information
    squares = y @ precisions @ y - information * means**2
    mass = np.sqrt(np.linalg.det(precisions) / information / squares ** (n - 1))
    ratio_draws = fit.draws["group_sd"][..., 0] / fit.draws["sigma"]
    assert_matches_grid(np.arcsinh(ratio_draws * np.sqrt(n / 6)), edges, mass)
    conditionals = {
        "beta": stats.t(n - 1, means, np.sqrt(squares / (n - 1) / information)).cdf,
        "sigma": lambda sigma: stats.chi2.sf(squares / sigma**2, n - 1),
    }
    for name, compute_cdf in conditionals.items():
        draws = fit.draws[name].reshape(fit.draws.shape)
        quantiles = np.quantile(draws, PROBABILITIES)
        probabilities = [np.average(compute_cdf(x), weights=mass) for x in quantiles]
        assert_quantiles_match(draws, probabilities, quantiles, 0.001)


def test_correlated_term_matches_importance_sampling_from_the_prior():
    """Ψ has the scalar prior on each eigenvalue, times Π |λᵢ − λⱼ|/(λᵢ + λⱼ), and uniform axes."""
    rng, cells, count = np.random.default_rng(0), np.arange(5 * 3).repeat(2), 200_000
    y = rng.normal(size=15)[cells] + rng.normal(size=30)
    data = {"g": cells // 3, "c": np.array(list("abc"))[cells % 3], "y": y}
    fit = jt.fit("y ~ 0 + c + (0 + c | g)", data, family="normal", draws=2000, random_seed=0)
    eigenvalues = np.sinh(rng.uniform(0, 6, (count, 3))) ** 2
    axes = np.linalg.qr(rng.normal(size=(count, 3, 3)))[0]
    means = y.reshape(5, 3, 2).mean(axis=2)
    projections = np.square((means - means.mean(axis=0)) @ axes).sum(axis=1)
    squares = np.square(y - means.ravel()[cells]).sum()
    squares += 2 * (projections / (1 + eigenvalues)).sum(axis=1)
    others = np.roll(eigenvalues, 1, axis=1)
    factors = np.abs(eigenvalues - others) / (eigenvalues + others) / (1 + eigenvalues) ** 2
    weights, sigma = (
        factors.prod(axis=1) / squares**13.5,
        np.sqrt(squares / rng.chisquare(27, count)),
    )
    covariances = (axes * eigenvalues[:, None]) @ axes.mT / 2
    sds = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
    for draws, expected in (
        (fit.draws["sigma"], sigma),
        (fit.draws["group_sd"][..., 2], sigma * sds[:, 2]),
        (fit.draws["group_cor"][..., 2], covariances[:, 1, 2] / sds[:, 1] / sds[:, 2]),
    ):
        quantiles = np.quantile(expected, PROBABILITIES, weights=weights, method="inverted_cdf")
        assert_quantiles_match(draws, PROBABILITIES, quantiles, 0.015)


def test_large_normal_fit_agrees_with_statsmodels():
    data = simulate_levels(3000, 200, nu=None)
    data["y"] += data["x"] * np.random.default_rng(1).normal(0, 0.6, 200)[data["g"]]
    expected = smf.mixedlm("y ~ x + w", data, groups="g", re_formula="~x").fit()
    draws = jt.fit("y ~ x + w + (x | g)", data, family="normal", random_seed=0).draws.pooled
    # The two differ by O(1/levels), and the medians have a Monte Carlo error of 0.03 SD.
    for name, estimate in (
        ("beta", expected.fe_params),
        ("sigma", np.sqrt(expected.scale)),
        ("group_sd", np.sqrt(np.diag(expected.cov_re))),
        ("group_effects", np.concatenate(list(expected.random_effects.values()))),
    ):
        assert (np.abs(np.median(draws[name], axis=0) - estimate) < 0.2 * draws[name].std(0)).all()
    np.testing.assert_allclose(draws["beta"].std(axis=0), expected.bse_fe, rtol=0.07)


def test_two_row_levels_get_their_modes_in_the_true_proportions():
    data, gaps = simulate_levels(400, 200, tau=30), np.array([10, 25, 50, 90])
    data.loc[:3, "y"] += gaps
    draws = jt.fit("y ~ x + (1 | g)", data, nu_min=1, random_seed=0).draws
    sample = {name: x[::20].reshape(200, -1) for name, x in draws.pooled.items()}
    grid = np.linspace(-200, 200, 2001)
    for level in range(len(gaps)):
        x, y = data.loc[data["g"] == level, ["x", "y"]].to_numpy().T
        residuals = y - sample["beta"] @ [np.ones(2), x]
        mass = stats.norm.pdf(grid, 0, sample["group_sd"])
        for residual in residuals.T:
            mass *= stats.t.pdf(residual[:, None], sample["nu"], grid, sample["sigma"])
        midpoint = residuals.mean()
        expected = np.mean(mass[:, grid < midpoint].sum(axis=1) / mass.sum(axis=1))
        assert_quantiles_match(draws["group_effects"][..., level], [expected], [midpoint], 0.01)


@pytest.mark.parametrize(("formula", "tau"), [("y ~ x + (x | g)", 0), ("y ~ x + (1 | g)", 1000)])
def test_no_divergence_at_extreme_variance_ratios(formula, tau):
    fit = jt.fit(formula, simulate_levels(200, 20, tau), random_seed=0)
    assert fit.draws.divergences == 0
    assert np.median(fit.draws["group_sd"][..., 0]) == pytest.approx(tau, rel=0.4, abs=0.4)


def test_slope_variance_near_its_bound_does_not_diverge():
    formula, data = "mAch ~ sector * cses + (cses | school)", load("mlmRev/Hsb82")
    fit = jt.fit(formula, data, chains=2, random_seed=0)
    assert fit.draws.divergences == 0
    assert fit.draws.stats["n_steps"].mean() < 8


def test_row_order_units_and_centering_leave_the_posterior_unchanged():
    data, formula = simulate_levels(150, 15), "y ~ x + (x | g)"
    changed = data.sample(frac=1, random_state=0).eval("x = 1e3 * x + 5e4\ny = y / 1e6 + 1")
    first, second = (jt.fit(formula, x, random_seed=0).draws for x in (data, changed))
    for name, factor in (("beta", 1e9), ("group_sd", 1e9), ("sigma", 1e6), ("nu", 1)):
        expected, actual = (np.atleast_3d(draws[name])[..., -1] for draws in (first, second))
        assert_quantiles_match(factor * actual, [0.5], [np.median(expected)], 0.035)


def test_sampled_fit_survives_save_and_load(tmp_path):
    data = simulate_levels(100, 10)
    fit = jt.fit("y ~ x + (x | g)", data, sigma="~ w", family="skew_t", random_seed=0)
    fit.save(tmp_path / "fit.nc")
    loaded = jt.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    pd.testing.assert_frame_equal(loaded.predict(data), fit.predict(data))
