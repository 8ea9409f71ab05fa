"""The entry points: the rule for the default prior, and the assessment of other priors on τ."""

from collections.abc import Sequence

from jeffreys_t.guard.groups.messages import describe_finding
from jeffreys_t.guard.groups.problem import GroupProblem, TauPrior
from jeffreys_t.guard.groups.remedies import suggest_remedies
from jeffreys_t.guard.report import ProprietyReport
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.regression_spec import RegressionSpec


def is_applicable(spec: RegressionSpec) -> bool:
    """Return whether `spec` has group effects."""
    return bool(spec.observations.groups)


RULE = ProprietyRule(is_applicable, GroupProblem, describe_finding, suggest_remedies)


def assess_scale_priors(
    spec: RegressionSpec,
    tau_exponents: Sequence[float],
    is_tau_prior_proper: Sequence[bool],
    *,
    beta_is_proper: bool,
    sigma_power: float | None,
) -> ProprietyReport:
    """Decide whether a hand-written model with scalar group terms has a proper posterior.

    Parameters
    ----------
    tau_exponents
        For each term, the b for which the prior density of τ is like τ^(b − 1) near 0: 0 if flat
        in log τ, 1 if flat in τ, 2 if flat in τ², and infinity if it decays faster than any power.
    is_tau_prior_proper
        For each term, whether that prior has finite mass at large τ. If not, it is the same power
        there.
    beta_is_proper, sigma_power
        As in `assess_propriety`.
    """
    terms = spec.observations.groups
    if not terms or any(term.column_count > 1 for term in terms):
        raise ValueError("spec must have at least one group term, and one column in each.")
    priors = zip(terms, tau_exponents, is_tau_prior_proper, strict=True)
    tau_priors = tuple(TauPrior(exponent, is_proper) for _, exponent, is_proper in priors)
    problem = GroupProblem(spec, beta_is_proper, sigma_power, tau_priors=tau_priors)
    return RULE.build_report(problem, problem.decide_verdict(), accepts_fit_options=False)
