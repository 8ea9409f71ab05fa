"""The guard's verdicts for hand-written priors on the standard deviation τ of group effects."""

import math

import numpy as np
import pandas as pd
import pytest

from jeffreys_t.guard import TauPrior, assess_propriety
from jeffreys_t.specification.families import resolve_family
from jeffreys_t.specification.regression_spec import RegressionSpec
from tests.guard.cases import read_observations


def assess_frame(frame, exponents, is_proper, formula="y ~ 1 + (1 | g)", nu=None, **options):
    observations = read_observations(frame, formula)
    family, prior = resolve_family("t" if nu else "normal", "independence", nu, observations.p)
    spec = RegressionSpec(observations, family, prior)
    tau_priors = tuple(map(TauPrior, exponents, is_proper, strict=True))
    return assess_propriety(spec, tau_priors=tau_priors, accepts_fit_options=False, **options)


def simulate_frame(level_count, row_count=24):
    indices, y = np.arange(row_count), np.random.default_rng(0).normal(size=row_count)
    return pd.DataFrame({"g": indices % level_count, "h": indices // 8, "y": y})


def compute_log_likelihood(frame, tau):
    """Return the normal one-way log likelihood at σ = 1, integrated over the intercept."""
    covariance = np.eye(len(frame)) + tau**2 * np.equal.outer(*2 * [frame.g.to_numpy()])
    precision, y = np.linalg.inv(covariance), frame.y.to_numpy()
    rss = y @ precision @ y - (precision @ y).sum() ** 2 / precision.sum()
    return -(np.linalg.slogdet(covariance)[1] + np.log(precision.sum()) + rss) / 2


@pytest.mark.parametrize("exponent", [1, 2])
@pytest.mark.parametrize("level_count", [2, 3, 4])
def test_flat_priors_match_the_tail_of_the_likelihood(level_count, exponent):
    frame = simulate_frame(level_count)
    decay = (compute_log_likelihood(frame, 1e2) - compute_log_likelihood(frame, 1e3)) / np.log(10)
    expected = "proper" if round(decay) > exponent else "improper"
    assert assess_frame(frame, [exponent], [False]).verdict == expected
    assert assess_frame(frame, [exponent], [True]).verdict == "proper"


def test_flat_prior_on_log_tau_is_always_improper():
    report = assess_frame(simulate_frame(8), [0], [False], beta_is_proper=True, sigma_power=1)
    assert report.verdict == "improper"
    assert "(1 | g)" in report.reason
    assert "pm.HalfNormal" in report.remedies[0].description
    assert not any(remedy.options for remedy in report.remedies)


def test_proper_prior_on_beta_saves_one_level():
    assert assess_frame(simulate_frame(2), [1], [False], beta_is_proper=True).verdict == "proper"


def test_nested_terms_must_pass_together():
    frame = simulate_frame(3).assign(g=np.arange(24) // 6, h=np.arange(24) // 6 % 3)
    formula = "y ~ 1 + (1 | g) + (1 | h)"
    assert assess_frame(frame, [2, 1], [False, False], formula).verdict == "improper"
    assert assess_frame(frame, [2, 1], [False, True], formula).verdict == "proper"


def test_singleton_levels_need_a_proper_prior_on_sigma():
    frame = simulate_frame(24)
    assert assess_frame(frame, [1], [True]).verdict == "improper"
    assert assess_frame(frame, [1], [True], sigma_power=1).verdict == "proper"


def test_half_normal_priors_lower_the_threshold_without_removing_it():
    frame = simulate_frame(4)
    frame.loc[:15, "y"] = 0
    # X alone has the excess 15, less 1 for each of σ and τ; with the effects it is 12, less 1.
    report = assess_frame(frame, [1], [True], nu=1.5, sigma_power=1)
    assert (report.verdict, report.nu_threshold) == ("improper", 13 / 8)
    assert assess_frame(frame, [1], [True], nu=1.7, sigma_power=1).verdict == "proper"
    assert assess_frame(frame, [math.inf], [True], nu=1, sigma_power=1).nu_threshold == 11 / 8
    assert assess_frame(frame, [1], [True], nu=0.5, sigma_power=math.inf).verdict == "proper"
