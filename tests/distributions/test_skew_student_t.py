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
from jeffreys_t.distributions.skew_student_t import IntervalSkewStudentT

MU, SIGMA = 1.0, 2.0
VALUES = MU + SIGMA * np.array([-1e6, -9, -0.3, 0, 0.7, 9, 1e6])


def evaluate_tensor(tensor):
    return tensor.eval(mode="FAST_COMPILE")


def compute_reference(values, nu, skew):
    """Return the log density, and the log probability of the tail on the side of each value."""
    z = (values - MU) / SIGMA
    width = np.where(z < 0, 1 - skew, 1 + skew)
    base = stats.norm if nu > 1e14 else stats.t(nu)
    return base.logpdf(z / width) - np.log(SIGMA), np.log(width) + base.logsf(abs(z) / width)


@pytest.mark.parametrize(("nu", "skew"), [(0.3, -0.9), (4, 0.6), (1e20, 0.2), (np.inf, -0.5)])
def test_density_tails_and_quantiles_match_scipy(nu, skew):
    distribution = jt.SkewStudentT.dist(nu, MU, SIGMA, skew)
    values = VALUES if nu < 1e14 else VALUES[1:-1]
    log_density, log_tail = compute_reference(values, nu, skew)
    log_complement = np.log1p(-np.exp(log_tail))
    for function, expected in [
        (pm.logp, log_density),
        (pm.logcdf, np.where(values < MU, log_tail, log_complement)),
        (logccdf, np.where(values < MU, log_complement, log_tail)),
    ]:
        np.testing.assert_allclose(evaluate_tensor(function(distribution, values)), expected, 1e-9)
    probabilities = np.array([1e-12, 0.02, 0.5, 0.9])
    quantiles = pm.icdf(distribution, probabilities)
    actual = evaluate_tensor(pm.logcdf(distribution, quantiles))
    np.testing.assert_allclose(actual, np.log(probabilities), rtol=1e-7)


def test_limits_of_the_support():
    distribution, limits = jt.SkewStudentT.dist(3, skew=0.4), np.array([-np.inf, np.inf])
    assert evaluate_tensor(pm.logcdf(distribution, limits)).tolist() == [-np.inf, 0]
    assert evaluate_tensor(pm.icdf(distribution, np.array([0.0, 1]))).tolist() == limits.tolist()


def test_draws_follow_the_cdf_and_broadcast():
    skews = np.array([-0.8, 0.5])
    distribution = jt.SkewStudentT.dist(2.5, MU, SIGMA, skews, size=(3000, 2))
    assert np.array_equal(evaluate_tensor(support_point(distribution)), np.full((3000, 2), MU))
    draws = pm.draw(distribution, random_seed=1, mode="FAST_COMPILE")
    tails = np.exp(compute_reference(draws, 2.5, skews)[1])
    assert stats.kstest(np.where(draws < MU, tails, 1 - tails), "uniform").pvalue.min() > 1e-3


@pytest.mark.parametrize("parameters", [(0, 0, 1, 0), (3, 0, -1, 0), (3, 0, 1, 1), (3, 0, 1, -2)])
def test_invalid_parameters_are_rejected(parameters):
    for function in (pm.logp, pm.logcdf, pm.icdf):
        with pytest.raises(ParameterValueError), np.errstate(all="ignore"):
            evaluate_tensor(function(jt.SkewStudentT.dist(*parameters), 0.5))


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_interval_probabilities_and_gradients_match_scipy(mode):
    y = np.array([-3, 0.9, 4, 0.5, 2, 3])
    below, above = np.array([[-1, -1, -1, -np.inf, 0, 0], [1, 1, 1, 0, np.inf, 0]])

    def compute_expected(parameters):
        nu, mu, sigma, skew = parameters
        z = (y + np.array([below, above]) - mu) / sigma
        width = 1 + skew * np.sign(z)
        lower, upper = width * (stats.t.cdf(z / width, nu) - 0.5)
        density = stats.t.pdf(z[0] / width[0], nu) / sigma
        return np.log(np.where(below == above, density, upper - lower)).sum()

    parameters, point = pt.dvector(shape=(4,)), np.array([3.5, MU, SIGMA, 0.4])
    logp = pm.logp(IntervalSkewStudentT.dist(*parameters, below, above), y).sum()
    actual, gradient = pm.compile([parameters], [logp, pt.grad(logp, parameters)], mode=mode)(point)
    assert actual == pytest.approx(compute_expected(point), rel=1e-10)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(point, compute_expected), atol=1e-5)
