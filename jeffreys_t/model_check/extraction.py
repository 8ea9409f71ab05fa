"""Extraction of a regression's likelihood, priors and observations from a model's graph."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.graph import Variable

from jeffreys_t import priors
from jeffreys_t.distributions.nu_priors import NuPriorRV
from jeffreys_t.distributions.student_t import StudentTRV, TParameters
from jeffreys_t.model_check.graph_analysis import (
    FunctionalForm,
    ModelGraph,
    OutsideTheoryError,
    infer_form,
    is_distribution,
)
from jeffreys_t.model_check.mean_extraction import MeanStructure
from jeffreys_t.model_check.tail_behavior import (
    Element,
    PositiveVariables,
    TailBehavior,
    has_proper_prior,
)
from jeffreys_t.numerics.student_t import NORMAL_NU
from jeffreys_t.specification.observations import LEFT, RIGHT, Observations
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray

# Above this, the rounding error of a potential's constant term affects the exponent of σ.
_MAX_POTENTIAL = 1e4
# Extracted numbers are rounded, so that an exponent such as 1/2 is exact.
_DECIMAL_COUNT = 10
# A column of W is measured where it changes log σ by this much, far from 0 and from overflow.
_LOG_SCALE_CHANGES = (0.5, 300)
_PROBE_FACTOR, _MAX_PROBE_COUNT = 256, 100
_SCALE_DESIGN_BITS = 44


@dataclass(frozen=True)
class Likelihood:
    """The parameters and the data of a model's observed variables, as vectors over the rows."""

    nu: Variable
    mu: Variable
    sigma: Variable
    skew: Variable
    y: FloatArray
    below: FloatArray  # These two are as in `Observations.bounds`.
    above: FloatArray
    index: pd.Index


def extract_likelihood(graph: ModelGraph) -> Likelihood:
    """Concatenate the model's normal, t and two-piece t likelihoods, censored or not."""
    parts = [_extract_observed_variable(graph, rv) for rv in graph.model.observed_RVs]
    if not parts:
        raise OutsideTheoryError("the model has no observed variable")
    if len(parts) == 1:
        return parts[0]
    *fields, _ = zip(*(vars(part).values() for part in parts), strict=True)
    nu, mu, sigma, skew = (pt.concatenate(tensors) for tensors in fields[:4])
    y, below, above = (np.concatenate(arrays) for arrays in fields[4:])
    pairs = zip(graph.model.observed_RVs, parts, strict=True)
    index = pd.Index([f"{rv.name}[{label}]" for rv, part in pairs for label in part.index])
    return Likelihood(nu, mu, sigma, skew, y, below, above, index)


def _extract_observed_variable(graph: ModelGraph, observed: Variable) -> Likelihood:
    rv = observed
    limits: list[Variable] = []
    if graph.model.rvs_to_transforms.get(observed) is not None:
        raise OutsideTheoryError(f"the observed variable {observed.name!r} has a transform")
    if is_distribution(rv.owner.op, pm.Censored):
        rv, *limits = rv.owner.inputs
    op, inputs = rv.owner.op, rv.owner.inputs[2:]
    if is_distribution(op, pm.Normal):
        t = TParameters(pt.constant(NORMAL_NU), *inputs)
    elif is_distribution(op, pm.StudentT) or type(op) is StudentTRV:
        t = TParameters.from_inputs(inputs)
    else:
        raise OutsideTheoryError(
            f"{observed.name!r} is not a Normal or StudentT variable, or a jt.SkewStudentT"
        )
    response = graph.model.rvs_to_values[observed]
    y = graph.evaluate_constant(response, "the response")
    if not np.isfinite(y).all():
        raise OutsideTheoryError("the response is not finite, as after set_model_data")
    below, above = _read_censoring(graph, response, limits) if limits else (np.zeros(()),) * 2
    if t.bounds:
        below, above = (graph.evaluate_constant(bound, "an interval") for bound in t.bounds)
    size, parameters = rv.owner.inputs[1], (t.nu, t.mu, t.sigma, t.get_skew())
    shapes = [x.shape for x in parameters] + [size] * (not rv_size_is_none(size))
    templates = (np.empty(tuple(graph.evaluate_stored_value(shape))) for shape in shapes)
    y, below, above, *_ = _broadcast_arrays(y, below, above, *templates)
    nu, mu, sigma, skew = (pt.broadcast_to(x, y.shape).ravel() for x in parameters)
    index = graph.get_labels(observed, y.size)
    return Likelihood(nu, mu, sigma, skew, y.flatten(), below.flatten(), above.flatten(), index)


def _read_censoring(graph: ModelGraph, response: Variable, limits: list[Variable]) -> Any:
    """Return the `below` and `above` of a `response` that `pm.Censored` has at `limits`."""
    for limit in limits:
        graph.evaluate_constant(limit, "a censoring limit")
    # PyMC decides which rows are censored by comparing the stored values.
    value, lower, upper = _broadcast_arrays(*map(graph.evaluate_stored_value, (response, *limits)))
    if not np.all((lower <= value) & (value <= upper) & (lower < upper)):
        raise OutsideTheoryError("some responses are not within their censoring limits")
    return np.where(value == lower, -inf, 0), np.where(value == upper, inf, 0)


def _broadcast_arrays(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return np.broadcast_arrays(*arrays)
    except ValueError:
        shapes = format_list(dict.fromkeys(array.shape for array in arrays))
        raise OutsideTheoryError(f"the likelihood's shapes do not broadcast: {shapes}") from None


@dataclass(frozen=True)
class NuPriorTails(priors.ContinuousPrior):
    """A prior on ν specified by its support and tail exponents, which suffice for the guard."""

    title = "user-defined"
    lower: float = 0.0
    power_at_lower: float = 0.0
    power_at_infinity: float = -inf

    def __post_init__(self) -> None:
        """Skip the validation of parameters: an exponent may be negative or infinite."""


def _extract_scalar(values: FloatArray | np.float64, description: str) -> float:
    """Return the finite value that all elements of `values` share after rounding."""
    values = np.round(values, _DECIMAL_COUNT)
    if not np.isfinite(values).all() or np.ptp(values):
        raise OutsideTheoryError(f"{description} is not one finite number")
    return float(values.flat[0])


def _extract_power(x: PositiveVariables, nu: Variable) -> tuple[float, float]:
    """Return (c, k) such that `nu`, of the form POWER, is c·x^k."""
    at_one, at_two = values = x.evaluate_at_one_and_two(nu)
    name = x.rvs[0].name
    if not np.all((values > 0) & (values < inf)) or np.allclose(at_one, at_two, atol=0):
        raise OutsideTheoryError(f"ν is not a positive multiple of a power of {name!r}")
    _extract_scalar(at_one / at_one.max(), "ν")
    power = _extract_scalar(np.log2(at_two / at_one), f"the power of {name!r} in ν")
    return float(at_one.max()), power


def extract_nu_prior(graph: ModelGraph, nu: Variable) -> tuple[priors.Prior, float]:
    """Return the prior on `nu` and the lower bound of its support."""
    if not graph.find_free_variables(nu):
        nu_values = np.unique(graph.evaluate_constant(nu, "ν"))
        if len(nu_values) != 1 or not 0 < nu_values[0] < inf:
            raise OutsideTheoryError("ν is not one positive, finite number")
        return priors.Normal() if nu_values[0] >= NORMAL_NU else priors.Fixed(nu_values.item()), 0.0
    x = PositiveVariables(graph, graph.find_free_variables(nu))
    if len(x.tails) > 1:
        raise OutsideTheoryError("ν depends on more than one free variable")
    (rv,), (tails,) = x.rvs, x.tails.values()
    if x.infer_form(nu) is FunctionalForm.POWER:
        factor, power = _extract_power(x, nu)
        if isinstance(rv.owner.op, NuPriorRV) and factor == power == 1:
            return replace(rv.owner.op.prior, a=1.0), float(tails.lower)
        tails, shift = tails.apply_power_transform(factor, power), 0.0
    else:
        error = OutsideTheoryError(f"ν is neither a power nor a shift of {rv.name!r}")
        is_affine = infer_form(nu, {rv: FunctionalForm.AFFINE}) is FunctionalForm.AFFINE
        if not (is_affine and x.forms[rv] is FunctionalForm.POWER):
            raise error
        at_one, at_two = (_extract_scalar(value, "ν") for value in x.evaluate_at_one_and_two(nu))
        intercepts = graph.compile_expression(nu)({})
        shift = float(intercepts.min())
        if not (at_two > at_one and shift == intercepts.max() >= 0 and tails.exponent_at_zero > 0):
            raise error
        tails = tails.apply_power_transform(at_two - at_one, 1)
    nu_min = shift + tails.lower
    power_at_lower = 0.0 if tails.lower else tails.exponent_at_zero - 1
    return NuPriorTails(nu_min, power_at_lower, -tails.exponent_at_infinity - 1), nu_min


def check_skewness(graph: ModelGraph, skew: Variable) -> None:
    """Raise unless `skew` is in (−1, 1) with positive probability under a proper prior.

    The posterior is then proper exactly if that of the symmetric model is.
    """
    values = {}
    for rv in graph.find_free_variables(skew):
        if not has_proper_prior(graph, rv):
            raise OutsideTheoryError(f"the prior on {rv.name!r}, in the skewness, may be improper")
        values[rv] = graph.evaluate_constant(support_point(rv), f"the center of {rv.name!r}")
    if infer_form(skew, dict.fromkeys(values, FunctionalForm.CONSTANT)) is FunctionalForm.OTHER:
        raise OutsideTheoryError("the skewness depends on a random variable outside the model")
    if not np.all(abs(graph.compile_expression(skew)(values)) < 1):
        raise OutsideTheoryError("the skewness is not between −1 and 1 at the center of its prior")


def extract_tilted_tails(x: PositiveVariables) -> dict[Element, TailBehavior]:
    """Return the tails of each element of `x`, times the powers in the model's potentials."""
    exponents = np.zeros(len(x.tails))
    for potential in x.graph.model.potentials:
        form = x.infer_form(potential)
        if form not in (FunctionalForm.CONSTANT, FunctionalForm.AFFINE):
            raise OutsideTheoryError(f"the potential {potential.name!r} is not a power of σ or τ")
        at_one, *at_two = x.evaluate_at_one_and_two(potential)
        if not np.all(abs(at_one) < (inf if form is FunctionalForm.CONSTANT else _MAX_POTENTIAL)):
            raise OutsideTheoryError(f"the potential {potential.name!r} is too large or not finite")
        exponents += [(value - at_one).sum() / np.log(2) for value in at_two]
    return {
        element: tails.apply_power_tilt(_extract_scalar(exponent, "the power in a potential"))
        for (element, tails), exponent in zip(x.tails.items(), exponents, strict=True)
    }


def extract_log_scale(x: PositiveVariables, scale: Variable) -> tuple[FloatArray, FloatArray]:
    """Return (c, W) such that the vector `scale` is c·exp(W·log x)."""
    error = OutsideTheoryError("the scale is not a positive multiple of a power of its unknowns")
    if x.infer_form(scale) not in (FunctionalForm.CONSTANT, FunctionalForm.POWER):
        raise error
    function, count = x.graph.compile_expression(scale), len(x.tails)
    factors = function(x.convert_logarithms(np.zeros(count)))
    if not np.all((factors > 0) & (factors < inf)):
        raise error
    W, (min_change, max_change) = np.zeros((len(factors), count)), _LOG_SCALE_CHANGES
    for k, unit_vector in enumerate(np.eye(count)):
        step = 1.0
        for _ in range(_MAX_PROBE_COUNT):
            with np.errstate(all="ignore"):
                changes = np.log(function(x.convert_logarithms(step * unit_vector)) / factors)
            if min_change <= (size := abs(changes).max()) < max_change:
                spacing = 2 ** (np.floor(np.log2(size)) - _SCALE_DESIGN_BITS)
                W[:, k] = np.round(changes / spacing) * spacing / step  # Rounding makes ½ exact.
                break
            step *= _PROBE_FACTOR if size < min_change else 1 / _PROBE_FACTOR
    return factors, W


def build_observations(
    likelihood: Likelihood, mean: MeanStructure, scale_factors: FloatArray, **scale_model: Any
) -> Observations:
    """Assemble the observations, with the row arguments that the likelihood implies."""
    below, above = likelihood.below, likelihood.above
    with np.errstate(over="ignore"):
        weights = (scale_factors.max() / scale_factors) ** 2
    if not np.isfinite(weights).all():
        raise OutsideTheoryError("the weights are too large")
    resolution = 2 * np.minimum(-below, above)
    is_symmetric = (below == -above) | (below == -inf) | (above == inf)
    if not np.all(is_symmetric & (resolution >= 0) & (resolution < inf)):
        raise OutsideTheoryError("an interval is neither a rounding nor a censoring interval")
    censored = np.select([below == -inf, above == inf], [LEFT, RIGHT]).astype(np.int8)
    return Observations(
        mean.X,
        likelihood.y,
        mean.terms,
        likelihood.index,
        weights=weights if np.ptp(scale_factors) else None,
        offset=mean.offset.copy() if mean.offset.any() else None,
        resolution=resolution if resolution.any() else None,
        censored=censored if censored.any() else None,
        groups=tuple(group.term for group in mean.groups),
        **scale_model,
    )
