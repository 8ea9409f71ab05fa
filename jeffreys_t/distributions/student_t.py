"""The t likelihood of point, rounded and censored observations, accurate for every ν."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.utils import normalize_size_param

from jeffreys_t.distributions.ops import set_title
from jeffreys_t.distributions.student_t_ops import LogIntervalProbability, LogNormalizingConstant
from jeffreys_t.numerics.student_t import NORMAL_NU


def student_t_logcdf(value: Any, nu: Any, mu: Any = 0.0, sigma: Any = 1.0) -> TensorVariable:
    """Compute the log CDF of a Student-t distribution, with gradients in every argument.

    Unlike `pm.logcdf` of a `pm.StudentT`, it is accurate in the far tails and at huge ν,
    and has a gradient in ν under JAX. It has no second derivatives.

    Parameters
    ----------
    value : tensor_like of float
        The evaluation point. For the log of the upper tail, negate `value` and `mu`.
    nu : tensor_like of float
        The degrees of freedom; infinity gives the normal distribution.
    mu, sigma : tensor_like of float
        The location and the scale.

    Examples
    --------
    >>> with pm.Model():
    ...     nu = IndependenceJeffreys("nu", lower=1)
    ...     below_limit = pm.Potential("below_limit", student_t_logcdf(-2.0, nu))
    """
    residual = pt.as_tensor(value).astype("float64") - mu
    is_infinite = pt.isinf(residual)
    finite_logcdf = LogIntervalProbability().apply_elementwise(
        pt.where(is_infinite, 0, residual), sigma, pt.minimum(nu, NORMAL_NU), -np.inf, 0
    )
    logcdf = pt.where(is_infinite, pt.minimum(residual, 0), finite_logcdf)
    return check_parameters(logcdf, pt.gt(nu, 0), pt.gt(sigma, 0), msg="nu > 0, sigma > 0")


def compute_log_likelihood(y: Any, nu: Any, mu: Any, sigma: Any, *bounds: Any) -> TensorVariable:
    """Compute the log density of `y` or, where `bounds` differ, its log interval probability."""
    log_constant = Blockwise(LogNormalizingConstant(), signature="()->()")(nu) - pt.log(sigma)
    log_density = log_constant - 0.5 * (nu + 1) * pt.log1p(((y - mu) / sigma) ** 2 / nu)
    if not bounds:
        return log_density
    return pt.where(
        pt.eq(*bounds),
        log_density,
        LogIntervalProbability().apply_elementwise(y - mu, sigma, nu, *bounds),
    )


def prepare_rv_inputs(parameters: Sequence[Any], size: Any, rng: Any) -> tuple[Any, Any, list[Any]]:
    """Return the normalized `rng` and `size`, and the inner inputs for scalar `parameters`."""
    rng, size = normalize_rng_param(rng), normalize_size_param(size)
    if rv_size_is_none(size):
        size = implicit_size_from_params(*parameters, ndims_params=[0] * len(parameters))
    return rng, size, [rng, size.type(), *(parameter.type() for parameter in parameters)]


class StudentTRV(SymbolicRandomVariable):
    """Parameters ν, μ, σ and, optionally, `bounds`. Draws are neither rounded nor censored."""

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        rng, size, inputs = prepare_rv_inputs(parameters, size, rng)
        nu, mu, sigma = inputs[2:5]
        op = cls(
            inputs=inputs,
            outputs=list(pt.random.t(nu, mu, sigma, size=inputs[1], rng=rng, return_next_rng=True)),
            extended_signature=f"[rng],[size]{',()' * len(parameters)}->[rng],()",
        )
        title = "StudentT" if len(parameters) == 3 else "IntervalStudentT"
        set_title(op, title)
        return op(rng, size, *parameters)


@_logprob.register(StudentTRV)
def _compute_logp(
    op: StudentTRV, values: Any, rng: Any, size: Any, *parameters: Any, **_: Any
) -> Any:
    return compute_log_likelihood(values[0], *parameters)


@_support_point.register(StudentTRV)
def _get_support_point(
    op: StudentTRV, rv: Any, rng: Any, size: Any, nu: Any, mu: Any, *_: Any
) -> Any:
    return pt.full(size, mu)


class StudentT(pm.Continuous):
    """A replacement for `pm.StudentT` that is accurate at the large ν of Jeffreys tails."""

    rv_op = StudentTRV.rv_op

    @classmethod
    def dist(cls, *parameters: Any, **options: Any) -> Any:
        return super().dist([pt.as_tensor(x).astype("float64") for x in parameters], **options)
