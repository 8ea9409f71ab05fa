"""The priors on ν as PyMC distributions, derived from the specifications in `jeffreys_t.priors`.

A log density is the specification's formula applied to a tensor. That of the Jeffreys priors is
`compute_jeffreys_log_density` in `numerics/fisher_information.py`.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import maybe_resize
from pymc.distributions.transforms import Interval, _default_transform
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from jeffreys_t import priors
from jeffreys_t.distributions.nu_quantile import NuQuantile
from jeffreys_t.distributions.ops import prepare_rv_inputs, set_title
from jeffreys_t.specification.prior_normalization import (
    check_integrable,
    integrate_log_density,
    is_normalizable,
)
from jeffreys_t.utils.typing import FloatArray

# Integer values of ν up to this are represented by a plain `pm.Categorical`.
_MAX_CATEGORY = 1000


class NuPriorRV(SymbolicRandomVariable):
    """ν from a truncated `prior`. The parameters are `lower` and the prior's `field_names`.

    `start` replaces the median as the support point, as in `improper`.
    """

    prior: priors.ContinuousPrior
    field_names: tuple[str, ...]
    start: float | None

    @classmethod
    def rv_op(
        cls,
        *parameters: TensorVariable,
        prior: priors.ContinuousPrior,
        field_names: tuple[str, ...],
        start: float | None = None,
        size: Any = None,
        rng: Any = None,
    ) -> TensorVariable:
        rng, size, inputs = prepare_rv_inputs(parameters, size, rng)
        next_rng, q = pt.random.uniform(size=inputs[1], rng=rng, return_next_rng=True)
        op = cls(
            inputs=inputs,
            outputs=[next_rng, NuQuantile(prior, field_names).apply_elementwise(q, *inputs[2:])],
            extended_signature=f"[rng],[size]{',()' * len(parameters)}->[rng],()",
        )
        op.prior, op.field_names, op.start = prior, field_names, start
        set_title(op, type(prior).__name__.replace("Independence", "IndependenceJeffreys"))
        return op(rng, size, *parameters)

    def rebuild_rv(self, *parameters: Any, **options: Any) -> TensorVariable:
        return self.rv_op(
            *parameters, prior=self.prior, field_names=self.field_names, start=self.start, **options
        )

    def with_fields(self, values: Sequence[Any]) -> priors.ContinuousPrior:
        """Return the prior with array or tensor `values` as fields, bypassing its validation."""
        specification = copy(self.prior)
        vars(specification).update(zip(self.field_names, values, strict=True))
        return specification

    def compute_log_mass(
        self, lower: Any, values: Sequence[Any], width: Any = np.inf
    ) -> TensorVariable:
        """Compute the log mass from `lower` to `lower` + `width`, in NumPy if all are constants."""
        inputs: list[Any] = [pt.as_tensor(x) for x in (width, lower, *values)]
        xp: Any = pt
        if all(isinstance(x, Constant) for x in inputs):
            xp, inputs = np, [np.asarray(x.data) for x in inputs]
        width, lower, *values = inputs
        specification = self.with_fields([value[..., None] for value in values])
        shift = lower[..., None] - specification.lower
        return pt.as_tensor(
            integrate_log_density(lambda x: specification.log_density(shift + x, xp), width, xp)
        )

    def has_finite_mass(self, lower: TensorVariable) -> TensorVariable:
        """Test whether the prior is normalizable above `lower`."""
        if_truncated, if_whole = (np.array(is_normalizable(self.prior, x)) for x in (1, 0))
        return pt.where(lower > 0, if_truncated, if_whole)

    def check_domain(
        self, result: Any, lower: Any, values: Sequence[Any], check: Any = check_parameters
    ) -> TensorVariable:
        """Return `result`, subject to a check that `lower` >= 0 and all `values` > 0."""
        message = ", ".join(["lower >= 0", *(f"{name} > 0" for name in self.field_names)])
        return check(result, lower >= 0, *(value > 0 for value in values), msg=message)


@_logprob.register(NuPriorRV)
def _compute_logp(
    op: NuPriorRV, nus: Any, rng: Any, size: Any, lower: Any, *values: Any, **_: Any
) -> Any:
    prior, nu = op.with_fields(values), nus[0].astype("float64")
    in_support = (nu >= lower) & (nu > prior.lower) & (nu < np.inf)
    log_density = prior.log_density(pt.where(in_support, nu - prior.lower, 1), pt)
    log_mass = pt.where(op.has_finite_mass(lower), op.compute_log_mass(lower, values), 0)
    logp = pt.where(in_support, log_density - log_mass, -np.inf)
    return maybe_resize(op.check_domain(logp, lower, values), size)


def _compute_log_tail(
    op: NuPriorRV, nu: Any, rng: Any, size: Any, lower: Any, *values: Any, is_upper_tail: bool
) -> Any:
    """Compute log P(ν > nu) or log P(ν ≤ nu) by separate integrals, to avoid cancellation."""
    in_support = (nu > lower) & (nu < np.inf)
    threshold = pt.where(in_support, nu, lower + 1)
    if is_upper_tail:
        log_tail_mass = op.compute_log_mass(threshold, values)
    else:
        log_tail_mass = op.compute_log_mass(lower, values, threshold - lower)
    log_inside = pt.minimum(log_tail_mass - op.compute_log_mass(lower, values), 0)
    log_outside = pt.where(pt.eq(nu > lower, int(is_upper_tail)), -np.inf, 0)
    result = pt.where(in_support, log_inside, log_outside)
    result = check_parameters(result, op.has_finite_mass(lower), msg="lower > 0, for a finite mass")
    return maybe_resize(op.check_domain(result, lower, values), size)


_logcdf.register(NuPriorRV, partial(_compute_log_tail, is_upper_tail=False))
_logccdf.register(NuPriorRV, partial(_compute_log_tail, is_upper_tail=True))


@_icdf.register(NuPriorRV)
def _compute_quantile(op: NuPriorRV, q: Any, rng: Any, size: Any, lower: Any, *values: Any) -> Any:
    lower = op.check_domain(lower, lower, values, check_icdf_parameters)
    nu = NuQuantile(op.prior, op.field_names).apply_elementwise(q, lower, *values)
    return maybe_resize(check_icdf_value(nu, q), size)


@_support_point.register(NuPriorRV)
def _compute_support_point(
    op: NuPriorRV, rv: Any, rng: Any, size: Any, lower: Any, *values: Any
) -> Any:
    if op.start is not None:
        return pt.full(size, op.start)
    if not is_normalizable(op.prior, 0):
        return pt.full(size, lower + 1)
    return _compute_quantile(op, 0.5, rng, size, lower, *values)


@_default_transform.register(NuPriorRV)
def _build_interval_transform(op: NuPriorRV, rv: Any) -> Interval:
    return Interval(bounds_fn=lambda rng, size, lower, *values: (lower, None))


def _as_float64_tensor(value: Any) -> TensorVariable:
    """Convert `value` to a float64 tensor, which is a `Constant` if `value` is constant."""
    tensor = pt.as_tensor(value)
    if isinstance(tensor, Constant):
        return pt.constant(tensor.data, dtype="float64")
    return tensor.astype("float64")


def _parse_nu_prior(prior: str | priors.Prior) -> priors.Prior:
    specification = priors.parse_prior(prior)
    if prior == priors.JeffreysRule.name:
        raise ValueError(
            "The Jeffreys-rule prior needs the number of coefficients: use "
            "jt.JeffreysRule(name, p=...), or pass prior=jt.priors.JeffreysRule(p=...)."
        )
    return specification


def _build_categories(prior: priors.DiscretePrior, lower: float) -> tuple[np.ndarray, FloatArray]:
    """Return the atoms from `lower` up and their probabilities; integer k is put at index k."""
    atoms, probabilities = prior.atoms_above(lower)
    if np.isin(atoms, np.arange(1, _MAX_CATEGORY + 1)).all():
        probabilities = np.bincount(atoms.astype(int), probabilities)
        return np.arange(len(probabilities)), probabilities
    return atoms, probabilities


class _ContinuousNuPrior(pm.Continuous):
    rv_op = NuPriorRV.rv_op

    @classmethod
    def _build_distribution(
        cls, prior: Any, lower: Any, fields: dict[str, Any], **options: Any
    ) -> Any:
        lower, *values = map(_as_float64_tensor, (lower, *fields.values()))
        if isinstance(lower, Constant):
            if not np.all((lower.data >= 0) & (lower.data < np.inf)):
                raise ParameterValueError(f"lower must be finite and >= 0, not {lower.data}.")
            lower = _as_float64_tensor(np.maximum(lower.data, prior.lower))
        elif prior.lower > 0:
            lower = pt.where(lower < 0, lower, pt.maximum(lower, prior.lower))
        return super().dist([lower, *values], prior=prior, field_names=tuple(fields), **options)


class NuPrior(_ContinuousNuPrior):
    """Any prior on the degrees of freedom ν from `jeffreys_t.priors`, normalized above `lower`.

    A reference prior has infinite mass when `lower` is 0. It then has a log density, up to a
    constant, but no CDF, quantiles or draws. A discrete prior becomes a `pm.Categorical`; if its
    values are not integers, ν is a `pm.Deterministic` of one named `{name}_index`.

    Parameters
    ----------
    prior : str or jeffreys_t.priors.Prior
        A prior's name or specification. Its exponent `a` applies to σ and is ignored here.
    lower : tensor_like of float
        The lower bound on ν, 0 for none.

    Examples
    --------
    >>> with pm.Model():
    ...     nu = NuPrior("nu", prior="penalised_complexity")
    """

    rv_op = NuPriorRV.rv_op

    def __new__(cls, name: str, prior: Any = "independence", lower: Any = 0, **options: Any) -> Any:
        specification = _parse_nu_prior(prior)
        if isinstance(specification, priors.DiscretePrior):
            atoms, probabilities = _build_categories(specification, lower)
            if atoms.dtype.kind == "f":
                index = pm.Categorical(f"{name}_index", probabilities, **options)
                return pm.Deterministic(name, pt.as_tensor(atoms)[index], dims=options.get("dims"))
        return super().__new__(cls, name, specification, lower, **options)

    @classmethod
    def dist(cls, prior: Any = "independence", lower: Any = 0, **options: Any) -> Any:
        specification = _parse_nu_prior(prior)
        if not isinstance(specification, priors.DiscretePrior):
            if isinstance(lower, Real):
                check_integrable(specification, float(lower))
            return cls._build_distribution(specification, lower, {}, **options)
        atoms, probabilities = _build_categories(specification, lower)
        index = pm.Categorical.dist(probabilities, **options)
        return pt.as_tensor(atoms)[index] if atoms.dtype.kind == "f" else index


class IndependenceJeffreys(_ContinuousNuPrior):
    r"""The independence Jeffreys prior on the degrees of freedom ν of a Student-t regression.

    π(ν) ∝ √(νB(ν)/(ν+3)) on ν > `lower`, where B(ν) = ψ'(ν/2) − ψ'((ν+1)/2) − 2(ν+3)/(ν(ν+1)²)
    and ψ' is the trigamma function (Fonseca, Ferreira & Migon 2008). It assumes flat priors on β
    and log σ. Its tail decays like ν⁻², so it has no mean.

    Parameters
    ----------
    lower : tensor_like of float
        The lower bound on ν, 0 for none. Tied data need one, which `check_model` reports.

    Examples
    --------
    >>> with pm.Model():
    ...     nu = IndependenceJeffreys("nu", lower=0.5)
    """

    rv_op = NuPriorRV.rv_op

    @classmethod
    def dist(cls, lower: Any = 0, **options: Any) -> Any:
        return cls._build_distribution(priors.Independence(), lower, {}, **options)


class JeffreysRule(_ContinuousNuPrior):
    """The Jeffreys-rule prior on the degrees of freedom ν of a Student-t regression.

    The density of `IndependenceJeffreys` times ((ν+1)/(ν+3))^(p/2), normalized on ν > `lower`.
    With a flat prior on β and σ^−(p+1) on σ, as the rule requires, the posterior is improper unless
    `lower` exceeds p/(n−p) (Vallejos & Steel 2013), or more on tied data: run `check_model`.

    Parameters
    ----------
    p : tensor_like of float
        The number of coefficients, the intercept included.
    lower : tensor_like of float
        The lower bound on ν, 0 for none.

    Examples
    --------
    >>> with pm.Model():
    ...     nu = JeffreysRule("nu", p=3, lower=0.5)
    """

    rv_op = NuPriorRV.rv_op

    @classmethod
    def dist(cls, p: Any, lower: Any = 0, **options: Any) -> Any:
        p = _as_float64_tensor(p)
        if isinstance(p, Constant) and not np.all((p.data > 0) & (p.data < np.inf)):
            raise ParameterValueError(f"p, the number of coefficients, must be > 0, not {p.data}.")
        return cls._build_distribution(priors.JeffreysRule(), lower, {"p": p}, **options)
