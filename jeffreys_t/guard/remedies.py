"""Select and rank the changes that resolve a refusal. docs/remedies.md lists the rules."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jeffreys_t import priors
from jeffreys_t.families import Normal
from jeffreys_t.guard.findings import MAX_AUTOMATIC_THRESHOLD, Finding
from jeffreys_t.guard.problem import ProprietyProblem
from jeffreys_t.guard.remedy_options import Censoring, Rounding, Suggestion
from jeffreys_t.guard.tie_patterns import (
    find_limits,
    infer_resolution,
    is_derived_response,
    is_explained_by_rounding,
)
from jeffreys_t.observations import LEFT
from jeffreys_t.utils.typing import IndexArray

# Below this bound the sampler can fail, and the Jeffreys-rule prior has poor coverage.
_MIN_NU_MIN = 1.0
# Above this bound the t distribution is practically normal.
_MAX_NU_MIN = 30.0
# ν* when a third of the observations are tied: enough to dominate a heavy-tailed fit.
_DOMINANT_TIES_THRESHOLD = 0.5
_MAX_STEPS_IN_IQR = 50
_MIN_UNCENSORED_VALUE_COUNT = 3
_MIN_UNCENSORED_ROWS_PER_PARAMETER = 3


def suggest_for_nu_threshold(problem: ProprietyProblem, finding: Finding) -> list[Suggestion]:
    """Rank the remedies for `finding`, a refusal that a lower bound on ν could resolve."""
    observations, tied_indices = problem.observations, finding.exact_fit_indices
    tied_count, scope = len(tied_indices), finding.shrinking_indices
    scope = np.arange(observations.n) if scope is None else scope
    ties_dominate = tied_count > 0 and (
        finding.nu_min_effect is not None
        or finding.has_point_mass
        or tied_count - observations.p >= _DOMINANT_TIES_THRESHOLD * (len(scope) - tied_count)
    )
    # Such a prior is improper without any ties, so a few of them are not the cause.
    prior_is_cause = problem.log_sigma_exponent < 0
    ties_are_cause = ties_dominate or (tied_count > 0 and not prior_is_cause)
    for_data = _suggest_for_ties(problem, tied_indices, scope) if ties_are_cause else []
    if not ties_dominate:
        for_prior = suggest_default_prior(problem) if prior_is_cause else []
        for_nu = _suggest_nu_bound(problem, finding)
        return [*for_data, *for_nu, *for_prior, *_suggest_normal(problem)]
    suggestions = [*for_data, *_suggest_normal(problem)]
    # With a point mass at a limit, t errors shrink every slope towards 0 at any moderate ν.
    if not find_limits(observations, tied_indices):
        suggestions += _suggest_nu_bound(problem, finding, is_assumption=True)
    separate = Suggestion("If the tied observations are a separate group, model them separately.")
    return [*suggestions, separate]


def _suggest_for_ties(
    problem: ProprietyProblem, tied_indices: IndexArray, scope: IndexArray
) -> list[Suggestion]:
    """Suggest the observation model that explains the ties among the rows `scope`, if any."""
    observations = problem.observations
    responses = observations.y[observations.is_point]
    if is_derived_response(observations, tied_indices):
        return [
            Suggestion(
                "The response is a linear function of the predictors in most observations. If it "
                "was computed from them, remove those predictors."
            )
        ]
    if observations.is_point.all() and len(np.unique(responses)) == 2:
        return [Suggestion("The response has two values: use a binary model, such as logistic.")]
    step = infer_resolution(responses)
    if limits := find_limits(observations, tied_indices):
        return suggest_censoring(problem, limits, step)
    scope_ties = np.searchsorted(scope, tied_indices)
    if not (step and is_explained_by_rounding(observations.select_rows(scope), scope_ties, step)):
        return []
    rounded_problem, options = apply_rounding(problem, step)
    text = f"The responses are recorded in steps of {step:.6g}. If they were rounded, {{action}}."
    return check_suggestion(text, options, rounded_problem)


def suggest_censoring(
    problem: ProprietyProblem, limits: dict[int, float], step: float
) -> list[Suggestion]:
    """Suggest censoring at `limits`, if the remaining observations identify the model."""
    observations = problem.observations
    has_censoring = observations.censored is not None
    sides = np.zeros(observations.n, np.int8)
    if observations.censored is not None:
        sides[:] = observations.censored
    for side, limit in limits.items():
        sides[(observations.y == limit) & (sides == 0)] = side
    responses = observations.y[sides == 0]
    if len(np.unique(responses)) < _MIN_UNCENSORED_VALUE_COUNT:
        return []
    if len(responses) < _MIN_UNCENSORED_ROWS_PER_PARAMETER * (observations.p + 2):
        return []
    censored_problem = problem.replace_spec(observations=replace(observations, censored=sides))
    options = {"censored": Censoring(sides, limits, has_censoring)}
    condition = "If " + " and ".join(
        f"{limit:.15g} is a censoring limit for {'lower' if side == LEFT else 'higher'} values"
        for side, limit in limits.items()
    )
    text = condition + ", {action}, with y the response."
    if censored_problem.recession_cone:  # Under t errors, censoring barely bounds a coefficient.
        return _suggest_normal(censored_problem, text, options)
    suggestions = check_suggestion(text, options, censored_problem)
    suggestions = suggestions or _suggest_normal(censored_problem, text, options)
    # Rounding matters only where it ties a substantial fraction of the uncensored observations.
    is_coarse = _MAX_STEPS_IN_IQR * step >= np.ptp(np.quantile(responses, [0.25, 0.75]))
    if step and is_coarse and 2 * len(np.unique(responses)) <= len(responses):
        rounded_problem, rounding = apply_rounding(censored_problem, step)
        rounded_text = condition + ", and the others were rounded, {action}, with y the response."
        suggestions[:0] = check_suggestion(rounded_text, options | rounding, rounded_problem)
    return suggestions


def apply_rounding(
    problem: ProprietyProblem, step: float
) -> tuple[ProprietyProblem, dict[str, Any]]:
    """Set each zero resolution to `step`; return the changed problem and the keyword."""
    observations = problem.observations
    resolution = np.full(observations.n, step)
    if observations.resolution is not None:
        resolution = np.where(observations.resolution > 0, observations.resolution, step)
    options = {"resolution": step if (resolution == step).all() else Rounding(resolution, step)}
    return problem.replace_spec(observations=replace(observations, resolution=resolution)), options


def suggest_default_prior(problem: ProprietyProblem) -> list[Suggestion]:
    """Suggest the independence Jeffreys prior, if the guard accepts it."""
    prior = priors.Independence() if problem.is_nu_unknown else replace(problem.spec.prior, a=1.0)
    text, options = "To use the independence Jeffreys prior, {action}.", {"prior": "independence"}
    return check_suggestion(text, options, problem.replace_spec(prior=prior))


def suggest_constant_scale(constant_problem: ProprietyProblem) -> list[Suggestion]:
    """Suggest `constant_problem`, which has no scale design, if the guard accepts it."""
    text = "If one σ for all observations is adequate, {action}."
    return check_suggestion(text, {"sigma": None}, constant_problem)


def _suggest_normal(
    problem: ProprietyProblem,
    text: str = "If normal errors are adequate, {action}: ties do not affect them, outliers do.",
    options: dict[str, Any] | None = None,
) -> list[Suggestion]:
    """Suggest normal errors together with `options`, if the guard accepts them."""
    prior = priors.Normal(a=problem.spec.prior.a)
    normal_problem = problem.replace_spec(family=Normal(), prior=prior, nu_min=0.0)
    if normal_problem.decide_verdict().verdict == "improper":
        return []
    return [Suggestion(text, (options or {}) | {"family": "normal"})]


def _suggest_nu_bound(
    problem: ProprietyProblem, finding: Finding, is_assumption: bool = False
) -> list[Suggestion]:
    """Suggest a higher fixed ν or `nu_min`, as prior knowledge if `is_assumption`."""
    bound = _choose_nu_bound(finding)
    options = _get_nu_options(problem, bound) if bound <= _MAX_NU_MIN else {}
    if not options:
        return []
    if "nu" in options:
        return [Suggestion("Fix ν at a higher value: {action}.", options)]
    if is_assumption or finding.nu_threshold >= MAX_AUTOMATIC_THRESHOLD:
        text = f"If you know on other grounds that ν is above {bound:g}, {{action}}."
        return [Suggestion(text, options)]
    return [Suggestion("Give ν a lower bound: {action}.", options)]


def check_suggestion(
    text: str, options: dict[str, Any], changed_problem: ProprietyProblem
) -> list[Suggestion]:
    """Suggest `options`, with a bound on ν if `changed_problem` needs one, unless that is high."""
    finding = changed_problem.decide_verdict()
    is_accepted = finding.verdict != "improper"
    # An automatic bound above ties can still be refused after sampling; an explicit one cannot.
    if is_accepted and finding.nu_threshold <= 0:
        return [Suggestion(text, options)]
    if not finding.depends_on_nu_min:
        return []
    bound = _choose_nu_bound(finding)
    if is_accepted and changed_problem.spec.nu_prior.lower >= bound:
        return [Suggestion(text, options)]
    nu_options = _get_nu_options(changed_problem, bound) if bound < MAX_AUTOMATIC_THRESHOLD else {}
    return [Suggestion(text, options | nu_options)] if nu_options else []


def _choose_nu_bound(finding: Finding) -> float:
    """Choose a bound to one decimal. From 2ν* up, σ is on the scale of the untied residuals."""
    bound = max(_MIN_NU_MIN, 2 * finding.nu_threshold, finding.suggested_nu_min)
    return math.ceil(round(10 * bound, 6)) / 10


def _get_nu_options(problem: ProprietyProblem, bound: float) -> dict[str, Any]:
    """Get the keyword that keeps ν at or above `bound`, or none if the guard would refuse it."""
    nu_prior = problem.spec.nu_prior
    if not problem.is_nu_unknown:
        return {"nu": bound} if bound > nu_prior.lower else {}
    if bound > nu_prior.upper or problem.evaluate_conditions(bound).verdict == "improper":
        return {}
    return {"nu_min": bound}
