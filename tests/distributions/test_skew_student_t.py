"""The two-piece t against SciPy's t, in PyTensor's Python backend unless a test names another."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from pymc.logprob.basic import logccdf
from pymc.logprob.utils import ParameterValueError
from scipy import optimize, stats

import jeffreys_t as jt
from jeffreys_t.distributions.student_t import StudentT
from tests.references import compute_two_piece_mode

MU, SIGMA = 1.0, 2.0
VALUES = MU + SIGMA * np.array([-1e6, -9, -0.3, 0, 0.7, 9, 1e6])


def evaluate_tensor(tensor):
    return tensor.eval(mode="FAST_COMPILE")


def compute_reference(values, nu, skew):
    """Return the log density, the log tail probability, and whether that is the lower tail."""
    z = (values - MU) / SIGMA - compute_two_piece_mode(min(nu, 1e14), skew)
    width = np.where(z < 0, 1 - skew, 1 + skew)
    base = stats.norm if nu > 1e14 else stats.t(nu)
    log_tail = np.log(width) + base.logsf(abs(z) / width)
    return base.logpdf(z / width) - np.log(SIGMA), log_tail, z < 0


@pytest.mark.parametrize(("nu", "skew"), [(0.3, -0.9), (4, 0.6), (1e20, 0.2), (np.inf, -0.5)])
def test_density_tails_and_quantiles_match_scipy(nu, skew):
    distribution = jt.SkewStudentT.dist(nu, MU, SIGMA, skew)
    values = VALUES if nu < 1e14 else VALUES[1:-1]
    log_density, log_tail, is_below = compute_reference(values, nu, skew)
    log_complement = np.log1p(-np.exp(log_tail))
    for function, expected in [
        (pm.logp, log_density),
        (pm.logcdf, np.where(is_below, log_tail, log_complement)),
        (logccdf, np.where(is_below, log_complement, log_tail)),
    ]:
        np.testing.assert_allclose(evaluate_tensor(function(distribution, values)), expected, 1e-9)
    probabilities = np.array([1e-12, 0.02, 0.5, 0.9])
    quantiles = pm.icdf(distribution, probabilities)
    actual = evaluate_tensor(pm.logcdf(distribution, quantiles))
    np.testing.assert_allclose(actual, np.log(probabilities), rtol=1e-7)


def test_omitted_skewness_gives_the_symmetric_t():
    distribution, reference = StudentT.dist(3, MU, SIGMA), stats.t(3, MU, SIGMA)
    for function, argument, compute_expected in [
        (pm.logp, VALUES, reference.logpdf),
        (pm.logcdf, VALUES, reference.logcdf),
        (logccdf, VALUES, reference.logsf),
        (pm.icdf, np.array([0.01, 0.7]), reference.ppf),
    ]:
        actual = evaluate_tensor(function(distribution, argument))
        np.testing.assert_allclose(actual, compute_expected(argument), rtol=1e-9)


def test_distribution_can_be_censored_and_truncated():
    distribution, values = jt.SkewStudentT.dist(4, MU, SIGMA, 0.6), np.array([3.0, 9.0])
    log_density, log_tail, _ = compute_reference(values, 4, 0.6)
    censored = pm.logp(pm.Censored.dist(distribution, None, 9), values)
    np.testing.assert_allclose(evaluate_tensor(censored), [log_density[0], log_tail[1]])
    truncated = pm.logp(pm.Truncated.dist(distribution, lower=3), values)
    np.testing.assert_allclose(evaluate_tensor(truncated), log_density - log_tail[0])


def test_limits_of_the_support():
    distribution, limits = jt.SkewStudentT.dist(3, skew=0.4), np.array([-np.inf, np.inf])
    assert evaluate_tensor(pm.logcdf(distribution, limits)).tolist() == [-np.inf, 0]
    assert evaluate_tensor(pm.icdf(distribution, np.array([0.0, 1]))).tolist() == limits.tolist()


def test_draws_follow_the_cdf_and_broadcast():
    skews = np.array([-0.8, 0.5])
    distribution = jt.SkewStudentT.dist(2.5, MU, SIGMA, skews, size=(3000, 2))
    assert np.array_equal(evaluate_tensor(support_point(distribution)), np.full((3000, 2), MU))
    draws = pm.draw(distribution, random_seed=1, mode="FAST_COMPILE")
    _, log_tails, is_below = compute_reference(draws, 2.5, skews)
    probabilities = np.where(is_below, np.exp(log_tails), -np.expm1(log_tails))
    assert stats.kstest(probabilities, "uniform").pvalue.min() > 1e-3


@pytest.mark.parametrize("parameters", [(0, 0, 1, 0), (3, 0, -1, 0), (3, 0, 1, 1), (3, 0, 1, -2)])
def test_invalid_parameters_are_rejected(parameters):
    for function in (pm.logp, pm.logcdf, pm.icdf):
        with pytest.raises(ParameterValueError), np.errstate(all="ignore"):
            evaluate_tensor(function(jt.SkewStudentT.dist(*parameters), 0.5))


def test_hessian_matches_differences_of_the_reference():
    values, point, steps = VALUES[1:-1], np.array([2.5, -0.45]), 1e-3 * np.eye(2)
    shape = pt.dvector(shape=(2,))
    logp = pm.logp(jt.SkewStudentT.dist(shape[0], MU, SIGMA, shape[1]), values).sum()
    rows = pt.stack([pt.grad(pt.grad(logp, shape)[k], shape) for k in range(2)])

    def compute_difference(center, step):
        upper, lower = (compute_reference(values, *(center + x))[0].sum() for x in (step, -step))
        return upper - lower

    differences = [
        [compute_difference(point + a, b) - compute_difference(point - a, b) for a in steps]
        for b in steps
    ]
    expected = np.divide(differences, 4e-6)
    np.testing.assert_allclose(rows.eval({shape: point}, mode="FAST_COMPILE"), expected, rtol=1e-4)


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_interval_probabilities_and_gradients_match_scipy(mode):
    y = np.array([-3, 0.9, 4, 0.5, 2, 3])
    below, above = np.array([[-1, -1, -1, -np.inf, 0, 0], [1, 1, 1, 0, np.inf, 0]])

    def compute_expected(parameters):
        nu, mu, sigma, skew = parameters
        z = (y + np.array([below, above]) - mu) / sigma - compute_two_piece_mode(nu, skew)
        width = 1 + skew * np.sign(z)
        lower, upper = width * (stats.t.cdf(z / width, nu) - 0.5)
        density = stats.t.pdf(z[0] / width[0], nu) / sigma
        return np.log(np.where(below == above, density, upper - lower)).sum()

    parameters, point = pt.dvector(shape=(4,)), np.array([3.5, MU, SIGMA, 0.4])
    logp = pm.logp(StudentT.dist(*parameters, bounds=(below, above)), y).sum()
    actual, gradient = pm.compile([parameters], [logp, pt.grad(logp, parameters)], mode=mode)(point)
    assert actual == pytest.approx(compute_expected(point), rel=1e-10)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(point, compute_expected), atol=1e-5)
