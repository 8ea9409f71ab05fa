import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from scipy import special, stats

from jeffreys_t.builders import student_t_logcdf
from tests.numerics.test_interval_probability import compute_reference_logcdf

Z, NU = np.array([-1e9, -30, -0.4, 2.5, 1e3]), np.array([0.05, 4, 1e12])


@pytest.fixture(scope="module")
def reference_values():
    with mp.workdps(60):
        return np.moveaxis([[compute_reference_logcdf(z, nu) for z in Z] for nu in NU], -1, 0)


@pytest.mark.parametrize("mode", ["NUMBA", "C", "JAX"])
@pytest.mark.filterwarnings("ignore:PyTensor could not link to a BLAS")  # For any C graph.
def test_logcdf_and_gradients_match_mpmath(mode, reference_values):
    value, nu, sigma = inputs = pt.dvectors(3)
    logcdf = student_t_logcdf(value, nu, sigma=sigma)
    outputs = [logcdf, *pt.grad(logcdf.sum(), inputs)]
    z, nus = (grid.ravel() for grid in np.meshgrid(Z, NU))
    actual = pm.compile(inputs, outputs, mode="CVM" if mode == "C" else mode)(2 * z, nus, 2 + 0 * z)
    log_p, dlogp_dz, dlogp_dnu = reference_values.reshape(3, -1)
    expected = [log_p, dlogp_dz / 2, dlogp_dnu, -z * dlogp_dz / 2]
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-300)


def test_arguments_broadcast_and_may_be_infinite():
    values, nus = np.array([-np.inf, -3, 1, np.inf]), np.array([[3], [np.inf]])
    actual = student_t_logcdf(values, nus, mu=1, sigma=2).eval(mode="FAST_COMPILE")
    z = (values - 1) / 2
    np.testing.assert_allclose(actual, [stats.t.logcdf(z, 3), special.log_ndtr(z)], rtol=1e-12)


@pytest.mark.parametrize(("nu", "sigma"), [(0, 1), (-2, 1), (3, 0), (3, -1)])
def test_invalid_parameters_are_rejected(nu, sigma):
    with pytest.raises(ParameterValueError):
        student_t_logcdf(0.5, nu, sigma=sigma).eval(mode="FAST_COMPILE")
