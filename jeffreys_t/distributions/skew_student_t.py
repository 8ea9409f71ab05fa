"""The two-piece t of point, rounded and censored observations, accurate for every ν."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import maybe_resize
from pymc.logprob.abstract import _logprob
from pytensor.tensor import TensorVariable

from jeffreys_t.distributions.ops import QuantileOp
from jeffreys_t.distributions.student_t import (
    compute_log_likelihood,
    prepare_rv_inputs,
    student_t_logcdf,
)
from jeffreys_t.distributions.student_t_ops import LogSkewIntervalProbability, TwoPieceMedian
from jeffreys_t.families import SkewT
from jeffreys_t.numerics.student_t import NORMAL_NU
from jeffreys_t.utils.typing import FloatArray


def _compute_mode(nu: Any, mu: Any, sigma: Any, skew: Any) -> TensorVariable:
    """Compute the mode of the distribution with the median `mu`."""
    return mu - sigma * TwoPieceMedian().apply_elementwise(pt.minimum(nu, NORMAL_NU), skew)


def compute_skew_log_likelihood(
    y: Any, nu: Any, mu: Any, sigma: Any, skew: Any, *bounds: Any
) -> TensorVariable:
    """Compute the log density of `y` or, where `bounds` differ, its log interval probability."""
    residual = y - _compute_mode(nu, mu, sigma, skew)
    log_density = compute_log_likelihood(
        residual / pt.where(residual < 0, 1 - skew, 1 + skew), nu, 0, sigma
    )
    if not bounds:
        return log_density
    log_interval = LogSkewIntervalProbability().apply_elementwise(
        residual, sigma, nu, skew, *bounds
    )
    return pt.where(pt.eq(*bounds), log_density, log_interval)


class _StandardQuantile(QuantileOp):
    """(probability, ν, skew) -> the quantile at μ = 0 and σ = 1."""

    __props__ = ()

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        probability, nu, skew = inputs
        with np.errstate(all="ignore"):  # The caller rejects invalid parameters.
            z = SkewT().compute_quantile(probability, {"nu": nu, "skew": skew})
        # SciPy's quantile of the t at 0 is +∞.
        return np.select([probability == 0, probability == 1], [-np.inf, np.inf], z)[None]


class SkewStudentTRV(SymbolicRandomVariable):
    name = "SkewStudentT"
    extended_signature = "[rng],[size],(),(),(),()->[rng],()"
    _print_name = (name, rf"\operatorname{{{name}}}")

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        rng, size, inputs = prepare_rv_inputs(parameters, size, rng)
        nu, mu, sigma, skew = inputs[2:6]
        options: dict[str, Any] = {"size": inputs[1], "return_next_rng": True}
        next_rng, t = pt.random.t(pt.minimum(nu, NORMAL_NU), 0, 1, rng=rng, **options)
        next_rng, u = pt.random.uniform(-1, 1, rng=next_rng, **options)
        draws = _compute_mode(nu, mu, sigma, skew)
        draws += sigma * abs(t) * pt.where(u < skew, skew + 1, skew - 1)
        return cls(inputs=inputs, outputs=[next_rng, draws])(rng, size, *parameters)


def _check_domain(
    result: Any, nu: Any, sigma: Any, skew: Any, check: Any = check_parameters
) -> TensorVariable:
    return check(result, nu > 0, sigma > 0, abs(skew) < 1, msg="nu > 0, sigma > 0, -1 < skew < 1")


def _compute_logcdf(value: Any, nu: Any, mu: Any, sigma: Any, skew: Any) -> TensorVariable:
    """Compute the log CDF from the tail on the side of `value`, which avoids cancellation."""
    residual = value - _compute_mode(nu, mu, sigma, skew)
    is_below = residual < 0
    width = pt.where(is_below, 1 - skew, 1 + skew)
    distance = pt.where(is_below, residual, -residual)
    log_tail = pt.log(width) + student_t_logcdf(distance, nu, sigma=sigma * width)
    logcdf = pt.where(is_below, log_tail, pt.log1mexp(log_tail))
    return _check_domain(logcdf, nu, sigma, skew)


class SkewStudentT(pm.Continuous):
    """The two-piece Student-t distribution, which `family="skew_t"` uses.

    The density is f(z/(1 + skew·sign z))/σ, where z = (x − mode)/σ and f is the t density with `nu`
    degrees of freedom. The mode is the quantile (1 − skew)/2. It is not `pm.SkewStudentT`, whose
    two tails have different exponents.

    Parameters
    ----------
    nu : tensor_like of float
        The degrees of freedom; infinity gives the two-piece normal distribution.
    mu, sigma : tensor_like of float
        The median and the scale.
    skew : tensor_like of float
        Between −1 and 1. The probability above the mode is (1 + `skew`)/2.

    Examples
    --------
    >>> with pm.Model():
    ...     skew = pm.Uniform("skew", -1, 1)
    ...     y = SkewStudentT("y", nu=4, mu=0, sigma=1, skew=skew, observed=[-0.3, 0.4, 5.0])
    """

    rv_type = SkewStudentTRV
    rv_op = SkewStudentTRV.rv_op

    @classmethod
    def dist(cls, nu: Any, mu: Any = 0, sigma: Any = 1, skew: Any = 0, **options: Any) -> Any:
        parameters = [pt.as_tensor(x).astype("float64") for x in (nu, mu, sigma, skew)]
        return super().dist(parameters, **options)

    def support_point(rv: Any, size: Any, nu: Any, mu: Any, sigma: Any, skew: Any) -> Any:
        return pt.full(size, mu)

    def logp(value: Any, nu: Any, mu: Any, sigma: Any, skew: Any) -> Any:
        logp = compute_skew_log_likelihood(value, pt.minimum(nu, NORMAL_NU), mu, sigma, skew)
        return _check_domain(logp, nu, sigma, skew)

    def logcdf(value: Any, nu: Any, mu: Any, sigma: Any, skew: Any) -> Any:
        return _compute_logcdf(value, nu, mu, sigma, skew)

    def logccdf(value: Any, nu: Any, mu: Any, sigma: Any, skew: Any) -> Any:
        return _compute_logcdf(-value, nu, -mu, sigma, -skew)

    def icdf(value: Any, nu: Any, mu: Any, sigma: Any, skew: Any) -> Any:
        z = _StandardQuantile().apply_elementwise(value, pt.minimum(nu, NORMAL_NU), skew)
        quantile = check_icdf_value(mu + sigma * z, value)
        return _check_domain(quantile, nu, sigma, skew, check_icdf_parameters)


class IntervalSkewStudentTRV(SkewStudentTRV):
    """With the `Observations.bounds` as two more parameters. Draws are not rounded or censored."""

    name = "IntervalSkewStudentT"
    extended_signature = "[rng],[size],(),(),(),(),(),()->[rng],()"
    _print_name = (name, rf"\operatorname{{{name}}}")


@_logprob.register(IntervalSkewStudentTRV)
def _compute_interval_logp(
    op: IntervalSkewStudentTRV, values: Any, rng: Any, size: Any, *parameters: Any, **_: Any
) -> Any:
    return maybe_resize(compute_skew_log_likelihood(values[0], *parameters), size)


class IntervalSkewStudentT(pm.Continuous):
    """The builders' two-piece t for rounded and censored observations."""

    rv_type = IntervalSkewStudentTRV
    rv_op = IntervalSkewStudentTRV.rv_op

    @classmethod
    def dist(cls, *parameters: Any, **options: Any) -> Any:
        return super().dist([pt.as_tensor(x).astype("float64") for x in parameters], **options)

    def support_point(rv: Any, size: Any, nu: Any, mu: Any, *_: Any) -> Any:
        return pt.full(size, mu)
