"""The remedies for each violated condition of a model with group effects."""

import math
from dataclasses import replace

import numpy as np

from jeffreys_t.guard import constant_scale, messages, remedies, scale_model
from jeffreys_t.guard.exact_fit.bounds import EMPTY_INDICES
from jeffreys_t.guard.findings import MAX_AUTOMATIC_THRESHOLD, Finding
from jeffreys_t.guard.groups.messages import count_level_sizes, format_terms
from jeffreys_t.guard.groups.problem import Condition, GroupProblem, Singularity
from jeffreys_t.guard.remedy_options import Suggestion
from jeffreys_t.guard.scale_model.problem import ScaleCondition
from jeffreys_t.guard.tie_patterns import find_limits, has_point_mass, infer_resolution

_PROPER_TAU_PRIOR = "Give τ a proper prior, such as pm.HalfNormal or pm.HalfCauchy."
# In steps: the mean absolute residual times the tied fraction. Rounded normal errors give 0.3.
_MAX_TIED_RESIDUAL = 3


def suggest_remedies(problem: GroupProblem, finding: Finding) -> list[Suggestion]:
    """Rank the remedies for `finding`, a refusal of `problem`."""
    match finding.condition:
        case Condition.DEPENDENT_COVARIATES:
            return [Suggestion("Drop the redundant columns from that term.")]
        case Condition.INFINITE_MASS_AT_SMALL_TAU | Condition.INFINITE_MASS_AT_LARGE_SIGMA:
            return [Suggestion(_PROPER_TAU_PRIOR)]
        case Condition.INFINITE_MASS_AT_LARGE_TAU:
            return [Suggestion(text) for text in _describe_large_tau_remedies(problem)]
        case Condition.PERFECT_FIT:
            assert problem.perfect_fit is not None
            return [Suggestion(_describe_perfect_fit_remedy(problem, problem.perfect_fit))]
        case ScaleCondition.RANK_DEFICIENT:
            assert problem.scale_problem is not None
            return scale_model.RULE.suggest_remedies(problem.scale_problem, finding)
    if finding.depends_on_nu_min:
        return _suggest_for_nu_threshold(problem, finding)
    return constant_scale.suggest_remedies(problem.fixed_problem, finding)


def _suggest_for_nu_threshold(problem: GroupProblem, finding: Finding) -> list[Suggestion]:
    """Rank the remedies for a threshold on ν. The shared ones test the ties against X alone."""
    observations, singularity = problem.observations, problem.worst_singularity
    involves_effects = singularity.columns and not has_point_mass(
        observations, singularity.fit.indices
    )
    if finding.condition is not Condition.NU_THRESHOLD_VIOLATED or not involves_effects:
        return remedies.suggest_for_nu_threshold(problem, finding)
    suggestions = remedies.suggest_for_nu_threshold(
        problem, replace(finding, exact_fit_indices=EMPTY_INDICES)
    )
    if finding.nu_threshold >= MAX_AUTOMATIC_THRESHOLD:  # Such a bound would determine the result.
        suggestions.sort(key=lambda suggestion: "family" not in suggestion.options)
    if not singularity.fit.excess:
        return suggestions
    responses = observations.y[observations.is_point]
    if observations.is_point.all() and len(np.unique(responses)) == 2:
        text = "The response has two values: use a binary mixed model, such as logistic."
        return [Suggestion(text), *suggestions]
    step = infer_resolution(responses)
    if limits := find_limits(observations, singularity.fit.indices):
        return [*remedies.suggest_censoring(problem, limits, step), *suggestions]
    if not _is_explained_by_rounding(problem, singularity, step):
        return suggestions
    rounded_problem, options = remedies.apply_rounding(problem, step)
    text = f"The responses are recorded in steps of {step:.6g}. If they were rounded, {{action}}."
    return [*remedies.check_suggestion(text, options, rounded_problem), *suggestions]


def _is_explained_by_rounding(problem: GroupProblem, singularity: Singularity, step: float) -> bool:
    """Return whether errors of the residuals' size, rounded to `step`, could give these ties."""
    projection, fit = problem.get_search(singularity.columns).projection, singularity.fit
    design = projection.design
    residual_size = design.response_spread * np.abs(projection.residuals).mean()
    residual_size *= math.sqrt(design.n / max(design.n - projection.rank, 1))
    tied_fraction = fit.excess / (fit.excess + fit.violation_count)
    return bool(tied_fraction * residual_size <= _MAX_TIED_RESIDUAL * step)


def _describe_large_tau_remedies(problem: GroupProblem) -> list[str]:
    unidentified = problem.unidentified_terms
    assert unidentified is not None
    names = format_terms(problem, *unidentified.term_indices)
    if problem.tau_priors is not None:
        return [_PROPER_TAU_PRIOR, f"Drop the effects of {names}, or make them coefficients."]
    term = problem.observations.groups[unidentified.term_indices[0]]
    texts = [f"Drop {names} from the formula."]
    if len(count_level_sizes(term)) > 1 and not unidentified.omits_censored_levels:
        texts.append(f"Or drop the fixed terms that distinguish the levels of {term.factor!r}.")
    return texts


def _describe_perfect_fit_remedy(problem: GroupProblem, singularity: Singularity) -> str:
    observations = problem.observations
    if singularity.row_mask is not None:
        return "Drop the term of `sigma` that separates these observations, or merge their level."
    if not singularity.columns:
        return messages.describe_perfect_fit_remedy(observations)
    k = max((k for k, _ in singularity.columns), key=lambda k: observations.groups[k].effect_count)
    term, name = observations.groups[k], format_terms(problem, k)
    if count_level_sizes(term).max() == 1:
        return f"Drop {name}: with one observation in each level, its effects duplicate the errors."
    if not observations.is_point.all():
        return f"Drop {name}. If you passed `resolution`, check that it is not too large."
    if sum(observations.groups[i].factor == term.factor for i, _ in singularity.columns) > 1:
        return f"Use fewer effects for each level of {term.factor!r}, such as (1 | {term.factor})."
    return (
        f"Drop {name}. If the response was measured once for each level of {term.factor!r}, also "
        "keep only one row of each level."
    )
