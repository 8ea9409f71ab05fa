"""Many columns, against a Gibbs sampler that shares no code with the package."""

from functools import cache

import numpy as np
import pytest

import jeffreys_t as jt

NU = 4


def sample_by_gibbs(X, y, rng, sweeps):
    weights, draws = np.ones(len(y)), []
    for _ in range(sweeps):
        covariance = np.linalg.inv(X.T @ (weights[:, None] * X))
        center = covariance @ (X.T @ (weights * y))
        sigma = np.sqrt(weights @ (y - X @ center) ** 2 / rng.chisquare(len(y) - len(center)))
        beta = center + sigma * np.linalg.cholesky(covariance) @ rng.normal(size=len(center))
        weights = rng.gamma((NU + 1) / 2, 2 / (NU + ((y - X @ beta) / sigma) ** 2))
        draws.append([*beta, sigma])
    return np.array(draws[100:])


@cache
def build_reference():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 80)), rng.standard_t(NU, 1000)
    return X, y, sample_by_gibbs(X, y, rng, 4100)


@pytest.mark.parametrize("sampler", ["tuned", "independence"])
def test_draws_match_independent_gibbs(sampler):
    X, y, expected = build_reference()
    fit = jt.fit(X, y, nu=NU, intercept=False, random_seed=0, sampler=sampler)
    assert (fit.draws.method == "nuts") == (sampler == "tuned")
    actual = np.column_stack(list(fit.draws.pooled.values()))
    # Both runs have about 1,500 effective draws, so a shift's standard error is under 0.04.
    assert np.abs((actual.mean(0) - expected.mean(0)) / expected.std(0)).max() < 0.15
    spreads = np.log(actual.std(0) / expected.std(0))
    assert np.abs(spreads).max() < 0.1
    assert abs(spreads.mean()) < 0.01
