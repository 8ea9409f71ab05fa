"""The t of point, rounded and censored observations, with optional skewness, for every ν."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import maybe_resize
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from jeffreys_t.distributions.ops import ArrayOp, prepare_rv_inputs, set_title
from jeffreys_t.distributions.student_t_ops import (
    LogIntervalProbability,
    LogNormalizingConstant,
    TwoPieceMedian,
)
from jeffreys_t.numerics.student_t import NORMAL_NU
from jeffreys_t.specification.families import SkewT
from jeffreys_t.utils.typing import FloatArray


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


class _StandardQuantile(ArrayOp):
    """(probability, ν, skew) -> the quantile at μ = 0 and σ = 1."""

    __props__ = ()

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        probability, nu, skew = inputs
        with np.errstate(all="ignore"):  # The caller rejects invalid parameters.
            z = SkewT().compute_quantile(probability, {"nu": nu, "skew": skew})
        # SciPy's quantile of the t at 0 is +∞.
        return np.select([probability == 0, probability == 1], [-np.inf, np.inf], z)[None]


class TParameters(NamedTuple):
    """The parameters of a t with the median `mu`. It is symmetric if `skew` is None."""

    nu: Any
    mu: Any
    sigma: Any
    skew: Any = None
    bounds: Sequence[Any] = ()  # These are `Observations.bounds`, if there are intervals.

    @classmethod
    def from_inputs(cls, inputs: Sequence[Any]) -> Self:
        """Read the parameters of a `StudentTRV`."""
        nu, mu, sigma, *optional = inputs
        skew = optional.pop(0) if len(optional) in (1, 3) else None
        return cls(nu, mu, sigma, skew, optional)

    @property
    def finite_nu(self) -> Any:
        """ν, with `NORMAL_NU` in place of infinity."""
        return pt.minimum(self.nu, NORMAL_NU)

    def get_skew(self) -> Any:
        """Return the skewness, which is 0 for a symmetric t."""
        return pt.constant(np.float64(0)) if self.skew is None else self.skew

    def compute_mode(self) -> Any:
        if self.skew is None:
            return self.mu
        return self.mu - self.sigma * TwoPieceMedian().apply_elementwise(self.finite_nu, self.skew)

    def compute_log_likelihood(self, y: Any) -> TensorVariable:
        """Compute the log density of `y` or, where `bounds` differ, its interval's log mass."""
        nu, sigma, skew, bounds = self.finite_nu, self.sigma, self.skew, self.bounds
        residual = y - self.compute_mode()
        z = residual / sigma
        if skew is not None:
            z = z / pt.where(residual < 0, 1 - skew, 1 + skew)
        log_constant = Blockwise(LogNormalizingConstant(), signature="()->()")(nu) - pt.log(sigma)
        log_density = log_constant - 0.5 * (nu + 1) * pt.log1p(z**2 / nu)
        if not bounds:
            return log_density
        shape_parameters = [nu] if skew is None else [nu, skew]
        op = LogIntervalProbability(is_skewed=skew is not None)
        log_mass = op.apply_elementwise(residual, sigma, *shape_parameters, *bounds)
        return pt.where(pt.eq(*bounds), log_density, log_mass)

    def check_domain(self, result: Any, check: Any = check_parameters) -> TensorVariable:
        conditions = self.nu > 0, self.sigma > 0, abs(self.get_skew()) < 1
        return check(result, *conditions, msg="nu > 0, sigma > 0, -1 < skew < 1")


class StudentTRV(SymbolicRandomVariable):
    """Parameters ν, μ, σ, any skewness and any two bounds. Draws are not rounded or censored."""

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        rng, size, inputs = prepare_rv_inputs(parameters, size, rng)
        t = TParameters.from_inputs(inputs[2:])
        options: dict[str, Any] = {"size": inputs[1], "return_next_rng": True}
        next_rng, z = pt.random.t(t.finite_nu, 0, 1, rng=rng, **options)
        if t.skew is not None:
            next_rng, u = pt.random.uniform(-1, 1, rng=next_rng, **options)
            z = abs(z) * pt.where(u < t.skew, t.skew + 1, t.skew - 1)
        op = cls(
            inputs=inputs,
            outputs=[next_rng, t.compute_mode() + t.sigma * z],
            extended_signature=f"[rng],[size]{',()' * len(parameters)}->[rng],()",
        )
        title = "StudentT" if t.skew is None else "SkewStudentT"
        set_title(op, f"Interval{title}" if t.bounds else title)
        return op(rng, size, *parameters)


@_logprob.register(StudentTRV)
def _compute_logp(op: StudentTRV, values: Any, rng: Any, size: Any, *inputs: Any, **_: Any) -> Any:
    t = TParameters.from_inputs(inputs)
    return maybe_resize(t.check_domain(t.compute_log_likelihood(values[0])), size)


def _compute_log_tail(
    op: StudentTRV, value: Any, rng: Any, size: Any, *inputs: Any, is_upper_tail: bool
) -> Any:
    """Compute log P(Y > `value`) or log P(Y ≤ `value`).

    Both come from the tail on `value`'s side of the mode, which avoids cancellation.
    """
    t = TParameters.from_inputs(inputs)
    residual, skew = value - t.compute_mode(), t.get_skew()
    is_below = residual < 0
    width = pt.where(is_below, 1 - skew, 1 + skew)
    distance = pt.where(is_below, residual, -residual)
    log_tail = pt.log(width) + student_t_logcdf(distance, t.nu, sigma=t.sigma * width)
    result = pt.where(~is_below if is_upper_tail else is_below, log_tail, pt.log1mexp(log_tail))
    return maybe_resize(t.check_domain(result), size)


_logcdf.register(StudentTRV, partial(_compute_log_tail, is_upper_tail=False))
_logccdf.register(StudentTRV, partial(_compute_log_tail, is_upper_tail=True))


@_icdf.register(StudentTRV)
def _compute_quantile(op: StudentTRV, q: Any, rng: Any, size: Any, *inputs: Any) -> Any:
    t = TParameters.from_inputs(inputs)
    z = _StandardQuantile().apply_elementwise(q, t.finite_nu, t.get_skew())
    quantile = check_icdf_value(t.mu + t.sigma * z, q)
    return maybe_resize(t.check_domain(quantile, check_icdf_parameters), size)


@_support_point.register(StudentTRV)
def _get_median(op: StudentTRV, rv: Any, rng: Any, size: Any, nu: Any, mu: Any, *_: Any) -> Any:
    return pt.full(size, mu)


class StudentT(pm.Continuous):
    """The builders' t. Unlike `pm.StudentT`, it is accurate at the large ν of Jeffreys tails."""

    rv_op = StudentTRV.rv_op

    @classmethod
    def dist(
        cls, nu: Any, mu: Any, sigma: Any, skew: Any = None, bounds: Any = (), **options: Any
    ) -> Any:
        parameters = [x for x in (nu, mu, sigma, skew, *bounds) if x is not None]
        return super().dist([pt.as_tensor(x).astype("float64") for x in parameters], **options)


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

    rv_op = StudentTRV.rv_op

    @classmethod
    def dist(cls, nu: Any, mu: Any = 0, sigma: Any = 1, skew: Any = 0, **options: Any) -> Any:
        return StudentT.dist(nu, mu, sigma, skew, **options)
