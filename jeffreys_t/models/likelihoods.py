"""The PyMC likelihood of each error family. A new family registers one function here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch

import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from jeffreys_t import families
from jeffreys_t.distributions.marginalized_nu import MarginalizedNu
from jeffreys_t.distributions.nu_priors import NuPrior
from jeffreys_t.distributions.skew_student_t import (
    IntervalSkewStudentT,
    SkewStudentT,
    compute_skew_log_likelihood,
)
from jeffreys_t.distributions.student_t import StudentT, compute_log_likelihood
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.sampling.posterior import LaplaceApproximation


@dataclass(frozen=True)
class LikelihoodInputs:
    """What a family needs to add its variables to the model."""

    spec: RegressionSpec
    approximation: LaplaceApproximation  # For the initial values of the shape parameters.
    y: TensorVariable
    mu: TensorVariable
    scale: TensorVariable
    bounds: tuple[TensorVariable, ...]  # As in `Observations.bounds`; empty without intervals.
    dim: str  # The name of the dimension of the observations.


@singledispatch
def add_likelihood(family: families.Family, inputs: LikelihoodInputs) -> None:
    """Add the shape parameters of `family` and the observed `y` to the model in context."""
    raise NotImplementedError(f"No PyMC likelihood is registered for family={family.name!r}.")


@add_likelihood.register
def _add_student_t(family: families.StudentT, inputs: LikelihoodInputs) -> None:
    parameters = inputs.mu, inputs.scale, *inputs.bounds
    nu = _add_nu(family, inputs, lambda nu: compute_log_likelihood(inputs.y, nu, *parameters))
    StudentT("y", nu, *parameters, observed=inputs.y, dims=inputs.dim)


@add_likelihood.register
def _add_normal(family: families.Normal, inputs: LikelihoodInputs) -> None:
    if inputs.bounds:  # `pm.Normal` has no interval probabilities.
        _add_student_t(family, inputs)
    else:
        pm.Normal("y", inputs.mu, inputs.scale, observed=inputs.y, dims=inputs.dim)


@add_likelihood.register
def _add_skew_t(family: families.SkewT, inputs: LikelihoodInputs) -> None:
    parameters = inputs.mu, inputs.scale, pm.Uniform("skew", -1, 1), *inputs.bounds
    nu = _add_nu(family, inputs, lambda nu: compute_skew_log_likelihood(inputs.y, nu, *parameters))
    distribution = IntervalSkewStudentT if inputs.bounds else SkewStudentT
    distribution("y", nu, *parameters, observed=inputs.y, dims=inputs.dim)


def _add_nu(
    family: families.StudentT,
    inputs: LikelihoodInputs,
    compute_pointwise: Callable[[TensorVariable], TensorVariable],
) -> TensorVariable:
    """Return ν, adding an unknown one. A discrete one is marginalized by `compute_pointwise`."""
    families.check_builtin_family(family)  # An unregistered subclass is dispatched here too.
    if family.nu is not None:
        return family.get_nu({})
    nu_prior = inputs.spec.nu_prior
    if nu_prior.atoms is None:
        return NuPrior("nu", nu_prior.prior, nu_prior.nu_min, start=inputs.approximation.nu)
    log_likelihood = compute_pointwise(pt.as_tensor(nu_prior.atoms[0])[:, None]).sum(axis=1)
    return MarginalizedNu("nu", *nu_prior.atoms, log_likelihood, type(nu_prior.prior).__name__)
