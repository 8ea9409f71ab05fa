"""Independence Metropolis sampling from the transport map."""

import numpy as np
import pytest
from scipy import stats

import jeffreys_t as jt
from jeffreys_t.regression import prepare_regression
from jeffreys_t.sampling.density.batch_likelihood import build_batch_likelihood
from jeffreys_t.sampling.map_proposals import sample_from_map
from jeffreys_t.sampling.settings import SamplerSettings
from tests.references import PROBABILITIES, assert_quantiles_match

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(700, 3)), RNG.standard_t(3, 700)


@pytest.mark.parametrize(
    "options",
    [{}, {"weights": RNG.uniform(1, 9, 700)}, {"family": "skew_t"}, {"resolution": 0.5}],
)
def test_batch_likelihood_completes_the_density(options):
    mode = prepare_regression(X, Y, **options).posterior.dense.modes[0]
    target, layout = mode.target, mode.target.layout
    positions = mode.position + np.random.default_rng(1).normal(size=(150, layout.dimension))
    positions[:50, layout.u] = np.linspace(-8, 40, 50)  # At a huge ν the product rounds.
    positions[50:100, layout.log_sigma] = np.linspace(-200, 20, 50)  # At a tiny σ it overflows.
    actual = target.global_density(positions)[0] + build_batch_likelihood(target)(positions)
    np.testing.assert_allclose(actual, target.density(positions)[0], rtol=1e-8)


@pytest.mark.parametrize("row_count", [40, 700])
def test_draws_match_the_closed_form_at_a_huge_nu_for_any_cores(row_count):
    x, y = X[:row_count], np.sin(Y[:row_count])
    options = {"nu": 1e12, "intercept": False, "random_seed": 0, "sampler": "independence"}
    one, three = (jt.fit(x, y, cores=k, **options) for k in (1, 3))
    assert "independence Metropolis" in str(one)
    np.testing.assert_array_equal(one.draws["beta"], three.draws["beta"])
    beta, (square_sum,), *_ = np.linalg.lstsq(x, y)
    df = row_count - 3
    scale = np.sqrt(square_sum / df * np.linalg.inv(x.T @ x)[0, 0])
    expected = stats.t.ppf(PROBABILITIES, df, beta[0], scale)
    assert_quantiles_match(one.draws["beta"][..., 0], PROBABILITIES, expected)
    expected = np.sqrt(square_sum / stats.chi2.isf(PROBABILITIES, df))
    assert_quantiles_match(one.draws["sigma"], PROBABILITIES, expected)


def test_statistics_are_those_of_a_metropolis_step():
    draws = jt.fit(X, Y, random_seed=0, sampler="independence").draws
    statistics = draws.stats
    assert statistics["accepted"].mean() == pytest.approx(
        statistics["acceptance_rate"].mean(), abs=0.02
    )
    has_moved = np.diff(draws["sigma"]) != 0
    assert has_moved[statistics["accepted"][:, 1:]].all()
    np.testing.assert_array_equal(np.diff(statistics["log_weight"]) != 0, has_moved)
    # The weights have a mean of 1 under the proposal, and so their inverses under the posterior.
    assert np.exp(-statistics["log_weight"]).mean() == pytest.approx(1, abs=0.05)


def test_poor_map_is_refused():
    y = np.random.default_rng(2).standard_t(0.4, 25)
    transformed = prepare_regression(X[:25], y).posterior.dense.transformed
    assert not list(sample_from_map(transformed, SamplerSettings(), np.random.default_rng(0)))


def test_nuts_takes_over_where_proposals_do_not_apply():
    y = np.append(Y[:20], 1000 + Y[:20])  # Two modes.
    assert "NUTS" in str(jt.fit("y ~ 1", {"y": y}, nu=0.8, random_seed=0, sampler="independence"))
