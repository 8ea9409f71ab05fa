"""Bayesian R², against its definition."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jeffreys_t as jt

SAMPLING = {"random_seed": 5, "progressbar": False}


def build_frame(noise=1.0, n=80):
    rng = np.random.default_rng(12)
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "error"])
    frame = frame.assign(g=np.arange(n) % 8, w=rng.uniform(0.5, 2, n))
    return frame.assign(y=3 + frame.x + noise * frame.error)


@pytest.mark.parametrize("noise", [1e-4, 1, 1000])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + C(g) + x", "y ~ 0 + x"])
def test_normal_quantiles_have_their_probability_under_the_draws(formula, noise):
    frame = build_frame(noise, n=20)
    fit = jt.fit(formula, frame, family="normal", weights="w", draws=25_000, **SAMPLING)
    location = fit.draws.pooled["beta"] @ fit.observations.X.T
    location -= np.average(location, axis=1, weights=frame.w, keepdims=True)
    variance = location**2 @ frame.w.to_numpy() / 19
    draws = variance / (variance + fit.draws.pooled["sigma"] ** 2)
    fractions = [(draws < limit).mean() for limit in fit.compute_r2(ci_prob=0.8)]
    np.testing.assert_allclose(fractions, [0.5, 0.1, 0.9], atol=0.006)


def test_normal_result_does_not_depend_on_the_draws():
    fits = [jt.fit("y ~ x", build_frame(), family="normal", random_seed=k) for k in (1, 2)]
    pd.testing.assert_series_equal(*(fit.compute_r2() for fit in fits), check_exact=True)
    assert (jt.fit("y ~ 1", build_frame(), family="normal").compute_r2() == 0).all()


def test_t_result_resists_an_outlier():
    frame = build_frame()
    expected = jt.fit("y ~ x", frame, family="normal").compute_r2()["median"]
    frame.loc[0, "y"] = 1e3
    fit = jt.fit("y ~ x", frame, **SAMPLING)
    draws = fit.draws.pooled
    variance = draws["beta"][:, 1] ** 2 * frame.x.var()
    spread = draws["sigma"] * stats.t.ppf(0.75, draws["nu"]) / stats.norm.ppf(0.75)
    actual = fit.compute_r2()["median"]
    assert actual == pytest.approx(np.median(variance / (variance + spread**2)))
    assert actual == pytest.approx(expected, abs=0.1)
    assert jt.fit("y ~ x", frame, family="normal").compute_r2()["median"] < 0.1


def test_scale_model_and_group_effects_follow_the_definition():
    frame = build_frame().eval("y = y + g")
    fit = jt.fit("y ~ x + (1 | g)", frame, sigma="~ z", family="normal", **SAMPLING)
    draws = fit.draws.pooled
    fixed, effects = draws["beta"] @ fit.observations.X.T, draws["group_effects"][:, frame.g]
    residual = np.exp(2 * draws["log_sigma"] @ fit.observations.scale_design.T).mean(axis=1)
    total, fixed, effects = (x.var(axis=1, ddof=1) for x in (fixed + effects, fixed, effects))
    assert fit.compute_r2()["median"] == pytest.approx(np.median(total / (total + residual)))
    population = fit.compute_r2(group_effects="none")["median"]
    assert population == pytest.approx(np.median(fixed / (fixed + effects + residual)))
