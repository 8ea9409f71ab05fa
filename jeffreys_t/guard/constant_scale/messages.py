"""The text of each finding under a constant scale."""

import math

from jeffreys_t.guard import messages
from jeffreys_t.guard.constant_scale.problem import Condition, ConstantScaleProblem
from jeffreys_t.guard.findings import Finding
from jeffreys_t.guard.messages import format_count, format_nu_min, get_fit_noun
from jeffreys_t.guard.recession import RecessionCone
from jeffreys_t.priors import JeffreysRule

_THEOREM = "Theorem 1 of Vallejos & Steel, 2013"


def describe_finding(problem: ConstantScaleProblem, finding: Finding) -> str:
    """Describe the violation, the incomplete search or the certificate in `finding`."""
    observations = problem.observations
    match finding.condition:
        case Condition.TOO_FEW_OBSERVATIONS:
            return _describe_too_few_observations(problem)
        case Condition.RANK_DEFICIENT:
            return messages.describe_rank_deficiency(observations, problem.rank_decomposition)
        case Condition.UNBOUNDED_COEFFICIENT:
            assert problem.recession_cone is not None
            return messages.describe_recession_cone(observations, problem.recession_cone)
        case Condition.IMPROPER_NU_TAIL:
            return (
                "The prior on ν has infinite mass at large ν, where the likelihood converges to "
                "the normal likelihood, so the posterior is improper for any data."
            )
        case Condition.PERFECT_FIT:
            return messages.describe_perfect_fit(observations)
        case Condition.NU_THRESHOLD_VIOLATED:
            preface = _describe_jeffreys_rule(problem, finding)
            return preface + _describe_threshold_violation(problem, cites_theorem=not preface)
        case Condition.INFINITE_MASS_AT_SMALL_NU:
            return (
                f"One {get_fit_noun(observations)} fits all but so few uncensored observations "
                "that, under this prior, the posterior has infinite mass near ν = 0."
            )
        case Condition.DEPENDS_ON_SIGMA_MOMENTS:
            return (
                "There are fewer uncensored observations than coefficients, so propriety depends "
                "on the moments of the prior on σ."
            )
        case Condition.UNDECIDED_AT_SMALL_NU:
            return messages.UNDECIDED_AT_SMALL_NU
        case Condition.RECESSION_SEARCH_INCOMPLETE:
            return f"{_describe_threshold(problem)} A search found no higher threshold on ν."
        case Condition.HYPERPLANE_SEARCH_INCOMPLETE:
            return f"{_describe_threshold(problem)} {_describe_required_ties(problem, finding)}"
        case Condition.LIGHT_TAILS:
            return _describe_normal_certificate(problem)
    return _describe_t_certificate(problem, finding)


def _describe_too_few_observations(problem: ConstantScaleProblem) -> str:
    observations, uncensored_count = problem.observations, len(problem.uncensored_indices)
    min_count = max(problem.min_uncensored_count, problem.flat_coefficient_count)
    noun = "observations" if uncensored_count == observations.n else "uncensored observations"
    a = problem.spec.prior.a
    prior_clause = "" if a == 1 else f" under a prior with a = {a:g}"
    return (
        f"There are too few {noun}: σ and {format_count(observations.p, 'coefficient')} need at "
        f"least {min_count:,}{prior_clause}, and the data have {uncensored_count:,}."
    )


def _describe_jeffreys_rule(problem: ConstantScaleProblem, finding: Finding) -> str:
    """Return the sentence that leads a refusal of the untruncated Jeffreys-rule prior, if any."""
    is_jeffreys_rule = isinstance(problem.spec.prior, JeffreysRule) and not problem.beta_is_proper
    if finding.nu_min or not (is_jeffreys_rule and problem.log_sigma_exponent < 0):
        return ""
    return (
        "The Jeffreys-rule prior gives an improper posterior for any data unless ν has a positive "
        f"lower bound ({_THEOREM}). "
    )


def _describe_threshold_violation(problem: ConstantScaleProblem, cites_theorem: bool) -> str:
    observations, singularity = problem.observations, problem.worst_singularity
    if isinstance(singularity, RecessionCone):
        return messages.describe_recession_cone(observations, singularity)
    if len(singularity.exact_fit_indices):
        return messages.describe_ties(
            observations, singularity.exact_fit_indices, singularity.threshold
        )
    n, violation_count = observations.n, int(singularity.violation_count)
    if not observations.is_point.all():
        noun = get_fit_noun(observations)
        cause = f"One {noun} fits all but {violation_count:,} of the {n:,} observations"
    elif messages.is_location_model(observations):
        cause = f"The intercept can fit any one of the {n:,} observations exactly"
    else:
        cause = f"A hyperplane fits {n - violation_count:,} of any {n:,} observations exactly"
    citation = f" ({_THEOREM})" if cites_theorem else ""
    return (
        f"{cause}, and this prior has so much mass near σ = 0 that the posterior is improper "
        f"unless ν > {singularity.threshold:.3g}{citation}."
    )


def _describe_threshold(problem: ConstantScaleProblem) -> str:
    """Describe the highest ν* found and its cause."""
    observations, singularity = problem.observations, problem.worst_singularity
    threshold = singularity.threshold
    suffix = f", so propriety requires ν > {threshold:.3g}." if threshold > 0 else "."
    if isinstance(singularity, RecessionCone):
        direction = messages.describe_direction(observations, singularity)
        return f"Censored observations are the main constraint on {direction}{suffix}"
    if tied_count := len(singularity.exact_fit_indices):
        return f"{tied_count:,} observations {messages.get_tie_predicate(observations)}{suffix}"
    if threshold > 0:
        return f"The prior has much mass near σ = 0{suffix}"
    return "A search found no ties."


def _describe_required_ties(problem: ConstantScaleProblem, finding: Finding) -> str:
    """Describe the undetected ties that would make the posterior improper."""
    bounds, hyperplane = problem.exact_fit_bounds, problem.worst_hyperplane
    nu, noun = problem.compute_threshold_limit(finding.nu_min), get_fit_noun(problem.observations)
    required_count, determiner = bounds.compute_max_exact_count(nu) + 1, "one"
    if (
        required_count <= hyperplane.exact_fit_count
    ):  # The violated intervals keep its threshold low.
        interval_count = int(hyperplane.violation_count) - (
            bounds.point_count - hyperplane.exact_fit_count
        )
        required_count, determiner = (
            bounds.compute_max_exact_count(nu, interval_count) + 1,
            "such a",
        )
    if not hyperplane.exact_fit_count < required_count <= bounds.point_count:
        return f"A search found no {noun} that violates propriety with ν ≥ {format_nu_min(nu)}."
    premise = f"With ν ≥ {format_nu_min(nu)}" if nu else "With no lower bound on ν"
    preposition = "at" if messages.is_location_model(problem.observations) else "on"
    return (
        f"{premise}, it would take {required_count:,} observations {preposition} {determiner} "
        f"{noun} to make the posterior improper."
    )


def _describe_normal_certificate(problem: ConstantScaleProblem) -> str:
    if problem.beta_is_proper or problem.log_sigma_exponent > 0:
        return "The data and the priors bound every parameter."
    if not problem.observations.is_point.all():
        return "The data bound every coefficient, and bound σ away from 0."
    return "X has full rank and the fit is not exact."


def _describe_t_certificate(problem: ConstantScaleProblem, finding: Finding) -> str:
    nu_lower = problem.truncate_nu_prior(finding.nu_min).lower
    support, noun = f"ν ≥ {format_nu_min(nu_lower)}", get_fit_noun(problem.observations)
    if finding.nu_threshold > 0:
        return f"{_describe_threshold(problem)} {support} is proved to be sufficient."
    if problem.log_sigma_exponent == math.inf:
        return "The prior bounds σ away from 0, so ties do not affect propriety."
    if not problem.observations.is_point.any():
        return "The rounded or censored observations bound σ away from 0."
    if nu_lower > 0:
        return f"No {noun} fits enough observations exactly to violate propriety with {support}."
    max_count = format_count(problem.exact_fit_bounds.compute_max_exact_count(0), "observation")
    return f"No {noun} fits more than {max_count} exactly, so ν needs no lower bound."
