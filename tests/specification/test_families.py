"""The two-piece t against quadrature, and the names of the families."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

from jeffreys_t.numerics.row_kernel import RowKernel
from jeffreys_t.numerics.two_piece_median import compute_two_piece_median
from jeffreys_t.regression import prepare_regression
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.posterior import Posterior
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.specification.families import Normal, SkewT, StudentT, resolve_family
from tests.example_fits import build_grouped_frame
from tests.references import compute_two_piece_mode

SHAPES = [(0.7, 0.3), (3.0, 0.6), (8.0, -0.95), (1e9, -0.4)]


def integrate_density(lower, upper, nu, skew, with_latent_weight=False):
    def compute_integrand(z):
        u = z / (1 + skew * np.sign(z))
        return stats.t.pdf(u, nu) * ((nu + 1) / (nu + u * u) if with_latent_weight else 1)

    mode = compute_two_piece_mode(nu, skew)
    limits = [(clip(lower - mode, 0), clip(upper - mode, 0)) for clip in (min, max)]
    return sum(integrate.quad(compute_integrand, a, b, epsabs=0)[0] for a, b in limits if a < b)


@pytest.mark.parametrize(("nu", "skew"), SHAPES)
def test_skew_t_matches_quadrature(nu, skew):
    family, shape = SkewT(), {"nu": np.array([nu]), "skew": np.array([skew])}
    probabilities = np.array([0.001, 0.3, 0.5, 0.99])
    quantiles = family.compute_quantile(probabilities, shape)
    np.testing.assert_allclose(family.compute_cdf(quantiles, shape), probabilities)
    masses = [integrate_density(z, quantiles[-1], nu, skew) for z in quantiles[1:]]
    np.testing.assert_allclose(masses, 0.99 - probabilities[1:], rtol=1e-6)
    assert quantiles[2] == pytest.approx(0, abs=1e-12)
    mixture = family.build_mixture(np.array([2.0]), shape, probabilities)
    actual = mixture.compute_quantiles(1 + 2 * family.compute_mode(shape)[None])[:, 0]
    np.testing.assert_allclose(actual, 1 + 2 * quantiles, rtol=1e-5)
    for lower, upper in [(-np.inf, -0.5), (-0.3, 0.2), (0.05, 0.15), (-1, np.inf)]:
        arguments = np.full((1, 1), 0.1), np.array([lower - 0.1]), np.array([upper - 0.1]), shape
        mass, moment = (integrate_density(lower, upper, nu, skew, x) for x in (False, True))
        assert np.exp(family.compute_log_interval(*arguments)) == pytest.approx(mass, rel=1e-6)
        assert family.compute_interval_latent_weight(*arguments) == pytest.approx(moment / mass)


@pytest.mark.parametrize(("nu", "skew"), SHAPES)
def test_skew_t_draws_follow_its_cdf(nu, skew):
    shape = {"nu": np.array([nu]), "skew": np.array([skew])}
    errors = SkewT().draw_errors(np.array([3.0]), shape, 5000, np.random.default_rng(0))[0]
    assert stats.kstest(SkewT().compute_cdf(errors / 3, shape), "uniform").pvalue > 0.001


@pytest.mark.parametrize("nu", [0.01, 0.3, 3.0, 200.0])
@pytest.mark.parametrize("skew", [-0.999, -0.1, 0.0, 0.6])
def test_two_piece_median_and_its_derivatives_match_scipy(nu, skew):
    steps = np.array([1e-6, -1e-6])
    expected = [
        compute_two_piece_mode(nu, skew),
        np.subtract(*compute_two_piece_mode(nu * (1 + steps), skew)) / (2e-6 * nu),
        np.subtract(*compute_two_piece_mode(nu, skew + steps)) / 2e-6,
    ]
    np.testing.assert_allclose(compute_two_piece_median(nu, skew), np.negative(expected), rtol=1e-5)


@pytest.mark.parametrize("base", [StudentT, Normal])
@pytest.mark.parametrize("formula", ["y ~ x1", "y ~ x1 + (1 | h)"])
def test_samplers_refuse_a_subclass_of_a_known_family(base, formula):
    spec = prepare_regression(formula, build_grouped_frame(), "normal").spec
    spec = replace(spec, family=type("Laplace", (base,), {})())
    with pytest.raises(NotImplementedError, match="likelihood of the family Laplace"):
        Posterior(spec).sample(SamplerSettings(), np.random.default_rng(0))


def test_row_loop_takes_the_kernel_of_the_family_and_skips_t_methods():
    kernel = RowKernel(evaluate_points=lambda *_: 0, evaluate_intervals=lambda *_: 0)
    spec = prepare_regression("y ~ x1", build_grouped_frame(), "normal").spec
    spec = replace(spec, family=type("Laplace", (Normal,), {"row_kernel": kernel})())
    target = TargetDensity.from_spec(spec)
    assert [group.likelihood.function for group in target.row_groups] == [kernel.evaluate_points]
    assert not target.is_normal_mixture
    with pytest.raises(NotImplementedError, match="has another row_kernel"):
        Posterior(spec).sample(SamplerSettings(), np.random.default_rng(0))


@pytest.mark.parametrize(("name", "expected"), [("gaussian", Normal()), ("student", StudentT())])
def test_family_names_of_brms_are_accepted(name, expected):
    assert resolve_family(name, "independence", None, 2)[0] == expected
