"""The support and the tail exponents of the priors in a user-defined model."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Variable
from pytensor.tensor import TensorType

from jeffreys_t.distributions.coefficient_priors import FIRST_PRIOR_INPUT, CoefficientsRV
from jeffreys_t.distributions.improper import PowerLaw, WhitenedFlat
from jeffreys_t.distributions.marginalized_nu import MarginalizedNuRV
from jeffreys_t.distributions.nu_priors import NuPriorRV
from jeffreys_t.model_check.graph_analysis import (
    FunctionalForm,
    ModelGraph,
    OutsideTheoryError,
    infer_form,
    is_distribution,
)
from jeffreys_t.utils.typing import FloatArray

type Element = tuple[Variable, int]  # A free variable, and a flat index in it.

_MAX_EXACT_INTEGER = 2**53
_FLAT = (pm.Flat, WhitenedFlat)
_BOUNDED_AND_POSITIVE = (pm.Normal, pm.StudentT, pm.Cauchy, pm.Laplace, pm.Logistic, pm.MvNormal)
_BOUNDED = (*_BOUNDED_AND_POSITIVE, pm.Uniform, pm.TruncatedNormal)


def _get_entry[T](table: Mapping[Any, T], op: Any) -> T | None:
    """Return the entry of `table` for the distribution of `op`, if it has one."""
    return next((entry for key, entry in table.items() if is_distribution(op, key)), None)


def _is_finite(*values: Any) -> bool:
    return all(np.isfinite(value).all() for value in values)


def _is_positive(*values: Any) -> bool:
    return _is_finite(*values) and all(np.all(value > 0) for value in values)


def _is_location_scale(location: Any, scale: Any) -> bool:
    return _is_finite(location) and _is_positive(scale)


def _is_covariance(matrix: Any) -> bool:
    try:
        return _is_finite(matrix, np.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        return False


# Whether the parameters of each distribution's Op are in its domain. Outside it the density is
# NaN or zero everywhere, or has other tails than the ones tabulated below.
_DOMAINS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((*_FLAT, pm.HalfFlat, PowerLaw), _is_finite),
    **dict.fromkeys((pm.Normal, pm.Cauchy, pm.Laplace, pm.Logistic), _is_location_scale),
    **dict.fromkeys((pm.LogNormal, pm.HalfNormal), _is_location_scale),
    **dict.fromkeys((pm.Exponential, pm.HalfCauchy, pm.HalfStudentT, pm.Gamma), _is_positive),
    **dict.fromkeys((pm.Weibull, pm.InverseGamma, pm.Pareto, pm.Beta), _is_positive),
    pm.StudentT: lambda nu, mu, sigma: _is_positive(nu) and _is_location_scale(mu, sigma),
    pm.MvNormal: lambda mu, covariance: _is_finite(mu) and _is_covariance(covariance),
    pm.Uniform: lambda lower, upper: _is_positive(upper - lower),
    # An infinite bound is cast to an extreme integer.
    pm.DiscreteUniform: lambda lower, upper: np.all(
        (lower > -_MAX_EXACT_INTEGER) & (lower <= upper) & (upper < _MAX_EXACT_INTEGER)
    ),
    pm.Categorical: lambda p: np.all(p >= 0) and np.allclose(p.sum(axis=-1), 1),
    pm.TruncatedNormal: lambda mu, sigma, lower, upper: (
        _is_location_scale(mu, sigma) and np.all(lower < upper)
    ),
}


def _has_valid_parameters(op: Any, parameters: list[Any]) -> bool:
    """Test whether `parameters` are in the domain of `op`; true for an unknown distribution."""
    if isinstance(op, NuPriorRV):
        lower, *fields = parameters
        return bool(np.all((lower >= 0) & (lower < inf))) and _is_positive(*fields)
    if isinstance(op, TruncatedRV):
        *base_parameters, lower, upper = parameters
        return bool(np.all(lower < upper)) and _has_valid_parameters(op.base_rv_op, base_parameters)
    is_in_domain = _get_entry(_DOMAINS, op)
    return is_in_domain is None or bool(is_in_domain(*parameters))


class TailBehavior(NamedTuple):
    """The support and tails of a positive x. The density of log x is proportional to
    x^`exponent_at_zero` near 0 and to x^−`exponent_at_infinity` near ∞.

    An exponent is infinite if that tail is bounded or decays faster than any power.
    """

    exponent_at_zero: float = inf
    exponent_at_infinity: float = inf
    lower: float = 0.0
    upper: float = inf

    @property
    def is_proper(self) -> bool:
        return self.exponent_at_zero > 0 and self.exponent_at_infinity > 0

    @property
    def is_pure_power(self) -> bool:
        """Whether both tails follow the same power of x."""
        return self.exponent_at_zero + self.exponent_at_infinity == 0

    def truncate_support(self, lower: float, upper: float = inf) -> TailBehavior:
        """Restrict the support to the interval from `lower` to `upper`."""
        lower, upper = max(lower, self.lower), min(upper, self.upper)
        at_zero = inf if lower > 0 else self.exponent_at_zero
        at_infinity = inf if upper < inf else self.exponent_at_infinity
        return TailBehavior(at_zero, at_infinity, lower, upper)

    def apply_power_tilt(self, power: float) -> TailBehavior:
        """Multiply the density by x^`power`."""
        at_zero, at_infinity, lower, upper = self
        return TailBehavior(at_zero + power, at_infinity - power, lower, upper)

    def apply_power_transform(self, factor: float, power: float) -> TailBehavior:
        """Return the tail behavior of `factor`·x^`power`."""
        at_zero, at_infinity, *bounds = self
        if power < 0:
            at_zero, at_infinity = at_infinity, at_zero
        with np.errstate(divide="ignore"):
            lower, upper = sorted((factor * np.array(bounds) ** power).tolist())
        return TailBehavior(at_zero / abs(power), at_infinity / abs(power), lower, upper)


def _build_interval_tails(lower: float, upper: float) -> TailBehavior | None:
    """Return the tails of a bounded, positive density on an interval; None if `lower` < 0."""
    return TailBehavior(1).truncate_support(lower, upper) if lower >= 0 else None


# Each function takes the Op's parameters, and returns None if the variable need not be positive.
_POSITIVE_TAILS: dict[Any, Callable[..., TailBehavior | None]] = {
    pm.HalfFlat: lambda: TailBehavior(1, -1),
    PowerLaw: lambda power, _: TailBehavior(power + 1, -power - 1),
    pm.HalfNormal: lambda *_: TailBehavior(1),
    pm.Exponential: lambda *_: TailBehavior(1),
    pm.HalfCauchy: lambda *_: TailBehavior(1, 1),
    pm.HalfStudentT: lambda nu, _: TailBehavior(1, nu),
    pm.Gamma: lambda alpha, _: TailBehavior(alpha),
    pm.Weibull: lambda alpha, _: TailBehavior(alpha),
    pm.InverseGamma: lambda alpha, _: TailBehavior(inf, alpha),
    pm.LogNormal: lambda *_: TailBehavior(),
    pm.Pareto: lambda alpha, m: TailBehavior(inf, alpha, m),
    pm.Uniform: _build_interval_tails,
    pm.DiscreteUniform: lambda lower, upper: _build_interval_tails(lower, upper) if lower else None,
    pm.Categorical: lambda p: None if p[0] else _build_interval_tails(*np.flatnonzero(p)[[0, -1]]),
    pm.TruncatedNormal: lambda mu, sigma, lower, upper: _build_interval_tails(lower, upper),
}
# The tails of exp(t), for a real variable t.
_EXPONENTIATED_TAILS = {
    **dict.fromkeys(_FLAT, TailBehavior(0, 0)),
    **dict.fromkeys((pm.Normal, pm.MvNormal), TailBehavior()),
}


def _describe_prior(rv: Variable) -> str:
    title = getattr(rv.owner.op, "_print_name", [rv.owner.op])[0]
    return f"the {title} prior on {repr(rv.name) if rv.name else 'a coefficient'}"


def evaluate_parameters(graph: ModelGraph, rv: Variable) -> list[Any]:
    """Evaluate the prior's parameters, which must be valid constants, and check its transform."""
    if rv in graph.model.free_RVs:
        graph.check_transform(rv)
    if isinstance(rv.owner.op, MarginalizedNuRV):
        return []
    inputs = [x for x in rv.owner.inputs[2:] if isinstance(x.type, TensorType)]
    parameters = [graph.evaluate_constant(x, _describe_prior(rv)) for x in inputs]
    with np.errstate(invalid="ignore"):
        if not _has_valid_parameters(rv.owner.op, parameters):
            raise OutsideTheoryError(
                f"{_describe_prior(rv)} has a parameter that is infinite, NaN or outside its domain"
            )
    return parameters


class CoefficientPrior(NamedTuple):
    """A prior with a bounded density: flat or proper, and positive unless `is_restricted`."""

    is_flat: bool = False
    is_restricted: bool = False


def classify_coefficient_priors(graph: ModelGraph, rv: Variable) -> list[CoefficientPrior]:
    """Return the prior of each element of the coefficients `rv`."""
    size = graph.zero_values[rv].size
    if not isinstance(rv.owner.op, CoefficientsRV):
        return [_classify_prior(graph, rv, graph.zero_values[rv].shape)] * size
    graph.check_transform(rv)
    priors = dict(zip(rv.owner.op.prior_indices, rv.owner.inputs[FIRST_PRIOR_INPUT:], strict=True))
    return [
        _classify_prior(graph, priors[j], ()) if j in priors else CoefficientPrior(is_flat=True)
        for j in range(size)
    ]


def _classify_prior(graph: ModelGraph, rv: Variable, shape: tuple[int, ...]) -> CoefficientPrior:
    op, parameters = rv.owner.op, evaluate_parameters(graph, rv)
    if is_distribution(op, *_FLAT, *_BOUNDED_AND_POSITIVE):
        return CoefficientPrior(is_flat=is_distribution(op, *_FLAT))
    if is_distribution(op, pm.HalfFlat):
        return CoefficientPrior(is_flat=True, is_restricted=True)
    tails = _list_positive_tails(op, parameters, shape) if "float" in rv.type.dtype else None
    has_bounded_tails = tails and all(x.is_proper and x.exponent_at_zero >= 1 for x in tails)
    base_op = op.base_rv_op if isinstance(op, TruncatedRV) else op
    if has_bounded_tails or is_distribution(base_op, *_BOUNDED):
        return CoefficientPrior(is_restricted=True)
    raise OutsideTheoryError(f"{_describe_prior(rv)} is neither flat nor known to be bounded")


def has_proper_prior(graph: ModelGraph, rv: Variable) -> bool:
    """Test whether the prior on `rv` is known to be proper and continuous."""
    evaluate_parameters(graph, rv)
    return is_distribution(rv.owner.op, *_BOUNDED, pm.Beta)


def _infer_positive_tails(op: Any, parameters: list[Any]) -> TailBehavior | None:
    """Return the tails of `op`, or None unless it is a known distribution of a positive scalar."""
    parameter_ndim = int(is_distribution(op, pm.Categorical))
    if any(np.ndim(parameter) != parameter_ndim for parameter in parameters):
        return None
    if isinstance(op, NuPriorRV):
        tails = TailBehavior(op.prior.power_at_lower + 1, -op.prior.power_at_infinity - 1)
        return tails.truncate_support(parameters[0])
    if isinstance(op, MarginalizedNuRV):
        return TailBehavior().truncate_support(*op.transform.nu_values[[0, -1]])
    if isinstance(op, TruncatedRV):
        base = _infer_positive_tails(op.base_rv_op, parameters[:-2])
        # A bound on a discrete variable need not be in its support.
        if not base or is_distribution(op.base_rv_op, pm.DiscreteUniform, pm.Categorical):
            return None
        truncated = base.truncate_support(*parameters[-2:])
        return truncated if truncated.lower < truncated.upper else None
    build_tails = _get_entry(_POSITIVE_TAILS, op)
    return build_tails(*parameters) if build_tails else None


def _list_positive_tails(
    op: Any, parameters: list[Any], shape: tuple[int, ...]
) -> list[TailBehavior] | None:
    """Return the tails of each element of a variable with `shape`, or None unless all are known."""
    if np.prod(shape) == 1:
        rows = [[parameter.squeeze()[()] for parameter in parameters]]
    elif op.ndim_supp or is_distribution(op, pm.Categorical):
        return None
    else:
        rows = [[np.broadcast_to(x, shape)[i] for x in parameters] for i in np.ndindex(shape)]
    tails = [x for row in rows if (x := _infer_positive_tails(op, row))]
    return tails if len(tails) == len(rows) else None


def is_positive_variable(graph: ModelGraph, rv: Variable) -> bool:
    """Test whether `rv` has a known distribution on the positive numbers."""
    if is_distribution(rv.owner.op, *_EXPONENTIATED_TAILS):
        return False
    parameters, shape = evaluate_parameters(graph, rv), graph.zero_values[rv].shape
    return bool(_list_positive_tails(rv.owner.op, parameters, shape))


class PositiveVariables:
    """Positive unknowns x with known `tails`: the elements of `rvs`, or their exponentials."""

    def __init__(self, graph: ModelGraph, rvs: Sequence[Variable]) -> None:
        self.graph, self.rvs = graph, rvs
        self.forms: dict[Variable, FunctionalForm] = {}  # Each is a function of log x.
        self.tails: dict[Element, TailBehavior] = {}
        for rv in rvs:
            op, zeros = rv.owner.op, graph.zero_values[rv]
            parameters = evaluate_parameters(graph, rv)
            tails: list[TailBehavior] | None
            if exponentiated := _get_entry(_EXPONENTIATED_TAILS, op):
                self.forms[rv], tails = FunctionalForm.AFFINE, [exponentiated] * zeros.size
            else:
                self.forms[rv] = FunctionalForm.POWER
                tails = _list_positive_tails(op, parameters, zeros.shape)
            if not tails:
                raise OutsideTheoryError(f"the tails of {_describe_prior(rv)} are not known")
            self.tails |= {(rv, index): x for index, x in enumerate(tails)}
        self.labels = [label for rv in rvs for label in graph.label_elements(rv)]

    def infer_form(self, expression: Variable) -> FunctionalForm:
        """Infer the form of `expression` as a function of log x."""
        return infer_form(expression, self.forms)

    def convert_logarithms(self, log_x: FloatArray) -> dict[Variable, Any]:
        """Return the values of `rvs` at `log_x`."""
        values, start = {}, 0
        for rv in self.rvs:
            zeros = self.graph.zero_values[rv]
            part, start = log_x[start : start + zeros.size].reshape(zeros.shape), start + zeros.size
            values[rv] = part if self.forms[rv] is FunctionalForm.AFFINE else np.exp(part)
        return values

    def evaluate_at_one_and_two(self, expression: Variable) -> np.ndarray:
        """Evaluate `expression` at x = 1, and then with each x in turn at 2."""
        function, count = self.graph.compile_expression(expression), len(self.tails)
        points = np.log(2) * np.eye(count + 1, count, -1)
        return np.array([function(self.convert_logarithms(log_x)) for log_x in points])
