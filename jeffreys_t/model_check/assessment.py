"""The verdict on a regression extracted from a graph, whose priors need not be those of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from jeffreys_t import priors
from jeffreys_t.design.collinearity import has_constant_in_span
from jeffreys_t.guard import ProprietyReport, TauPrior, assess_propriety
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.model_check.extraction import NuPriorTails
from jeffreys_t.model_check.graph_analysis import OutsideTheoryError
from jeffreys_t.model_check.level_scales import assess_level_scales, embed_report, find_level_tails
from jeffreys_t.model_check.tail_behavior import CoefficientPrior, TailBehavior
from jeffreys_t.specification.families import Normal
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_INFINITE_MASS_AT_SMALL_NU = "the prior on ν has infinite mass near 0"


@dataclass(frozen=True)
class ExtractedRegression:
    """A specification, and the priors that replace its flat ones and its default ones on τ."""

    spec: RegressionSpec
    coefficient_priors: Sequence[CoefficientPrior]
    scale_tails: Sequence[TailBehavior]  # These describe σ, or exp(γ) for each coefficient of W.
    tau_tails: Sequence[TailBehavior]

    @property
    def flat_mask(self) -> BoolArray:
        return np.array([prior.is_flat for prior in self.coefficient_priors])


def assess_regression(regression: ExtractedRegression) -> ProprietyReport:
    """Decide whether `regression` is proper, or raise an `OutsideTheoryError`."""
    if not all(x.is_proper or x.is_pure_power for x in regression.tau_tails):
        raise OutsideTheoryError("the prior on a τ is neither proper nor a pure power")
    regression = _remove_constant_scale_design(regression)
    W = regression.spec.observations.scale_design
    report = _assess_constant_scale(regression) if W is None else _assess_scale_model(regression, W)
    # A multiple of an unrestricted prior dominates a restricted one, but not conversely.
    if report.verdict == "improper" and any(x.is_restricted for x in regression.coefficient_priors):
        raise OutsideTheoryError(
            "a coefficient's prior has a bounded support, and without the bounds the posterior "
            f"is improper ({report.reason.splitlines()[0].rstrip('.:')})"
        )
    return report


def _remove_constant_scale_design(regression: ExtractedRegression) -> ExtractedRegression:
    """Replace a scale design of one constant column by a single σ."""
    spec, W = regression.spec, regression.spec.observations.scale_design
    if W is None or W.shape[1] > 1 or np.ptp(W) or not W.any():
        return regression
    observations = replace(spec.observations, scale_design=None, scale_terms=())
    tails = regression.scale_tails[0].apply_power_transform(1, W[0, 0])
    return replace(regression, spec=replace(spec, observations=observations), scale_tails=[tails])


def _assess_constant_scale(regression: ExtractedRegression) -> ProprietyReport:
    (tails,) = regression.scale_tails
    if tails.is_proper:
        return _assess_with_sigma_power(regression, tails.exponent_at_zero)
    if not tails.is_pure_power:
        raise OutsideTheoryError("the prior on σ is neither proper nor a pure power")
    return _assess_with_power_prior(regression, tails.exponent_at_zero)


def _assess_scale_model(regression: ExtractedRegression, W: FloatArray) -> ProprietyReport:
    observations, tails = regression.spec.observations, regression.scale_tails
    exponents = np.array([(x.exponent_at_zero, x.exponent_at_infinity) for x in tails])
    if np.all(exponents == inf):  # The tails of γ are lighter than exponential, as normal ones are.
        return _assess_with_sigma_power(regression, inf)
    level_tails = find_level_tails(W, tails)
    if level_tails and observations.censored is None and not observations.groups:
        report = _assess_with_sigma_power(regression, inf)
        if report.verdict != "proper":
            return report
        return assess_level_scales(regression.spec, level_tails, regression.flat_mask)
    if not has_constant_in_span(list(W.T), len(W)):
        return _assess_with_known_scales(regression, W.any(axis=1))
    if not exponents.any():
        return _assess_with_power_prior(regression, 0)
    if np.all(exponents >= 0):  # The density of γ is bounded, so the flat prior dominates it.
        report = _assess_with_power_prior(regression, 0)
        if report.verdict != "improper":
            return report
    raise OutsideTheoryError("no conditions are known for these priors on the scales")


def _assess_with_known_scales(regression: ExtractedRegression, mask: BoolArray) -> ProprietyReport:
    """Assess a model whose scales cannot all go to 0 together, which the guard's rules assume.

    The rows outside `mask` have a known scale. Their likelihood is bounded, so they leave a proper
    posterior proper. It is positive near any exact fit, so a singularity at σ = 0 remains.
    """
    report = _assess_with_sigma_power(regression, inf)
    if report.verdict == "improper":  # The violation holds for every value of the scales.
        return report
    groups = regression.spec.observations.groups
    # The default prior on the group covariances depends on the scales of all rows.
    if mask.any() and not mask.all() and len(regression.tau_tails) == len(groups):
        subset = replace(regression, spec=regression.spec.select_rows(mask))
        subset = _remove_constant_scale_design(subset)
        report = assess_regression(subset)
        has_one_scale = subset.spec.observations.scale_design is None
        is_singular = has_one_scale and report.nu_threshold > 0 and report.n_exact > 0
        if report.verdict != "improper" or is_singular:
            return embed_report(report, mask, "an unknown scale")
    raise OutsideTheoryError(
        "the design of log σ does not span the constant, as when some rows have a known scale"
    )


def _assess_with_sigma_power(
    regression: ExtractedRegression, sigma_power: float | None
) -> ProprietyReport:
    """Assess `regression` under the prior on σ that `sigma_power` of `assess_propriety` means."""
    spec, flat_mask, tau_tails = regression.spec, regression.flat_mask, regression.tau_tails
    nu_exponent = 0 if spec.nu_prior.lower else getattr(spec.prior, "power_at_lower", 0)
    if nu_exponent <= -1 and (sigma_power is not None or not flat_mask.all()):
        raise OutsideTheoryError(_INFINITE_MASS_AT_SMALL_NU)

    report = _assess_spec(spec, sigma_power, tau_tails, beta_is_proper=not flat_mask.all())
    if not flat_mask.any() or report.verdict == "improper":
        return report
    # The conditions cover an exponent below −1 only under the prior 1/σ.
    if nu_exponent < -1 and spec.log_sigma_exponent != 0:
        raise OutsideTheoryError(_INFINITE_MASS_AT_SMALL_NU)
    if not flat_mask.all():
        report = _assess_mixed_priors(regression, sigma_power)
    censored = spec.observations.censored
    uncensored_count = spec.observations.n if censored is None else np.sum(censored == 0)
    is_underdetermined = uncensored_count < spec.observations.p
    if report.verdict != "improper" and sigma_power is not None and is_underdetermined:
        raise OutsideTheoryError(
            "with fewer uncensored observations than coefficients, propriety depends on the "
            "moments of the prior on σ"
        )
    return report


def _assess_mixed_priors(
    regression: ExtractedRegression, sigma_power: float | None
) -> ProprietyReport:
    """Assess `regression` when only some of its coefficients have flat priors."""
    spec, flat_mask = regression.spec, regression.flat_mask
    # With σ effectively known, only a direction of recession in these columns is a violation.
    observations = _select_columns(spec, np.flatnonzero(flat_mask)).observations
    observations = replace(observations, groups=(), scale_design=None, scale_terms=())
    report = _assess_spec(RegressionSpec(observations, Normal(), priors.Normal()), inf, ())
    if report.verdict == "improper":
        return report
    # Flat priors on a basis of X dominate, and a proper prior on any other column integrates to 1.
    order, rows = np.argsort(~flat_mask, kind="stable"), np.arange(observations.n)
    basis = np.sort(order[decompose_rank(spec.observations.X[:, order], rows).columns])
    report = _assess_spec(_select_columns(spec, basis), sigma_power, regression.tau_tails)
    if report.verdict != "improper":
        return report
    raise OutsideTheoryError(
        "some coefficients have flat priors, and with flat priors on all the posterior is improper"
    )


def _select_columns(spec: RegressionSpec, indices: IndexArray) -> RegressionSpec:
    observations = spec.observations
    terms = tuple(observations.terms[j] for j in indices)
    observations = replace(observations, X=observations.X[:, indices], terms=terms)
    return replace(spec, observations=observations)


def _assess_with_power_prior(regression: ExtractedRegression, exponent: float) -> ProprietyReport:
    """Assess `regression` under the improper density σ^`exponent` for log σ."""
    spec, prior, a = regression.spec, regression.spec.prior, 1 - exponent / 2
    if isinstance(prior, priors.JeffreysRule) and a != 1 + spec.observations.p / 2:
        # With another exponent the joint prior is not the Jeffreys-rule prior.
        prior = NuPriorTails(0.0, prior.power_at_lower, prior.power_at_infinity)
    spec = replace(spec, prior=replace(prior, a=a))
    return _assess_with_sigma_power(replace(regression, spec=spec), None)


def _assess_spec(
    spec: RegressionSpec,
    sigma_power: float | None,
    tau_tails: Sequence[TailBehavior],
    beta_is_proper: bool = False,
) -> ProprietyReport:
    return assess_propriety(
        spec,
        beta_is_proper=beta_is_proper,
        sigma_power=sigma_power,
        tau_priors=tuple(TauPrior(x.exponent_at_zero, x.is_proper) for x in tau_tails),
        accepts_fit_options=False,
    )
