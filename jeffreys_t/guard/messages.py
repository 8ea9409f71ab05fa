"""The text that the reports of all rules share."""

import numpy as np

from jeffreys_t.guard.findings import Finding, NuMinEffect, compute_nu_margin
from jeffreys_t.guard.problem import ProprietyProblem
from jeffreys_t.guard.rank import RankDecomposition
from jeffreys_t.guard.recession import RecessionCone
from jeffreys_t.guard.report import ProprietyReport
from jeffreys_t.guard.tie_patterns import find_majority_response
from jeffreys_t.observations import LEFT, RIGHT, Observations
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.utils.messages import format_list, format_rows
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_LISTED_DEPENDENCIES = 5

UNDECIDED_AT_SMALL_NU = "It is undecided whether the posterior has finite mass near ν = 0."


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" + "s" * (count != 1)


def format_nu_min(nu_min: float) -> str:
    """Format a lower bound on ν for messages and plots.

    The error is at most 0.05 and a suggested bound is at least ν* + 0.1, so the text exceeds ν*.
    """
    return f"{nu_min:.3g}" if nu_min < 100 else f"{nu_min:.1f}".removesuffix(".0")


def is_location_model(observations: Observations) -> bool:
    """Return whether the model is `y ~ 1`, whose hyperplanes are single values."""
    return observations.p == 1 and observations.X.min() == observations.X.max() != 0


def get_fit_noun(observations: Observations) -> str:
    """Return the noun for the fitted values of one β."""
    return "value" if is_location_model(observations) else "hyperplane"


def get_tie_predicate(observations: Observations) -> str:
    """Return the verb phrase for observations that one β fits exactly."""
    if not is_location_model(observations):
        return "lie on one hyperplane"
    return "have the same response" + " minus offset" * (observations.offset is not None)


def describe_unsupported_model(spec: RegressionSpec) -> str:
    """Describe a model to which no rule applies."""
    return (
        f"No propriety conditions are known for the family {type(spec.family).__name__} with the "
        f"parameters {', '.join(spec.parameter_names)}, so the posterior may be improper."
    )


def describe_nu_support(problem: ProprietyProblem, finding: Finding) -> str:
    """Describe why ν is not bounded above the ν* of `finding`."""
    if effect := finding.nu_min_effect:
        return (
            "A lower bound on ν would make it proper, but the bound would determine the result: "
            f"{_describe_nu_min_effect(effect)}."
        )
    if finding.is_suggested_nu_min_too_high:
        return (
            f"An automatic lower bound on ν would be {format_nu_min(finding.suggested_nu_min)}, "
            "so high that the bound would determine the result."
        )
    if finding.has_point_mass:
        return (
            "A lower bound on ν would make it proper, but with so many equal responses, t errors "
            "would shrink every slope towards 0."
        )
    nu_lower = problem.truncate_nu_prior(finding.nu_min).lower
    if finding.nu_min == nu_lower > 0:
        return f"The lower bound on ν, {nu_lower:g}, does not exceed that threshold."
    if not problem.is_nu_unknown:
        return f"nu={nu_lower:g} does not exceed that threshold."
    return f"The support of the prior on ν ({problem.spec.prior}) starts at {nu_lower:g}."


def _describe_nu_min_effect(effect: NuMinEffect) -> str:
    if len(effect.before) == 1:
        statistic, template = "median", "{:.3g}"
    else:
        statistic, template = "95% credible interval", "({:.4g}, {:.4g})"
    return (
        f"raising nu_min from {format_nu_min(effect.nu_min)} to "
        f"{format_nu_min(effect.raised_nu_min)} moves the {statistic} of {effect.parameter} from "
        f"{template.format(*effect.before)} to {template.format(*effect.after)}"
    )


def describe_singularity(
    spec: RegressionSpec, report: ProprietyReport, violation_count: float
) -> str:
    """Describe a support of ν that starts too near the ν* of `report` to be sampled."""
    threshold = report.nu_threshold
    safe_nu = threshold + compute_nu_margin(violation_count)
    return (
        f"ν can be {spec.nu_prior.lower:.6g}, and the posterior is improper at {threshold:.6g}. "
        "So near that threshold, some of its mass lies at values of σ too small to sample, and "
        f"the draws omit it. Keep ν above {format_nu_min(safe_nu)}."
    )


def _format_terms(observations: Observations, column_indices: IndexArray) -> str:
    return format_list(repr(observations.terms[j]) for j in column_indices)


def describe_rank_deficiency(observations: Observations, decomposition: RankDecomposition) -> str:
    """Describe a design matrix with linearly dependent columns."""
    return (
        f"X has {format_count(observations.p, 'column')} but rank {decomposition.rank:,}, so "
        "some coefficients are not identified."
    )


def describe_column_remedies(
    observations: Observations, decomposition: RankDecomposition
) -> list[str]:
    """Describe each linear dependency in `decomposition` and how to remove it."""
    dependent_indices = np.setdiff1d(np.arange(observations.p), decomposition.columns)
    is_zero = np.count_nonzero(decomposition.null_space, axis=0) == 1
    is_interaction = np.array([":" in observations.terms[j] for j in dependent_indices])
    descriptions = []
    for mask, remedy in (
        (~is_interaction, "Drop any such term. Centering, for example, maps a constant to zero."),
        (
            is_interaction,
            "In an interaction this indicates an empty cell: merge levels, or drop the "
            "interaction.",
        ),
    ):
        if len(zero_indices := dependent_indices[is_zero & mask]):
            verb = "is" if len(zero_indices) == 1 else "are"
            terms = _format_terms(observations, zero_indices)
            descriptions.append(f"{terms} {verb} zero in every observation. {remedy}")
    nonzero_indices = dependent_indices[~is_zero]
    null_vectors = decomposition.null_space.T[~is_zero][:_MAX_LISTED_DEPENDENCIES]
    for j, null_vector in zip(nonzero_indices, null_vectors, strict=False):
        other_indices = np.setdiff1d(np.flatnonzero(null_vector), j)
        relation = _describe_relation(observations.X, j, other_indices)
        descriptions.append(
            f"{observations.terms[j]!r} is {relation} "
            f"{_format_terms(observations, other_indices)}: drop one of them."
        )
    if len(unlisted_indices := nonzero_indices[_MAX_LISTED_DEPENDENCIES:]):
        descriptions.append(f"The same applies to {_format_terms(observations, unlisted_indices)}.")
    return descriptions


def _describe_relation(X: FloatArray, column_index: int, other_indices: IndexArray) -> str:
    if len(other_indices) > 1:
        return "a combination of"
    is_equal = np.array_equal(X[:, column_index], X[:, other_indices[0]])
    return "equal to" if is_equal else "a multiple of"


def _has_constant_response(observations: Observations) -> bool:
    return observations.offset is None and bool(np.ptp(observations.y) == 0)


def describe_perfect_fit(observations: Observations) -> str:
    """Describe a hyperplane that fits all `observations`."""
    count = format_count(observations.n, "observation")
    consequence = "the posterior has infinite mass near σ = 0."
    if not observations.is_point.all():
        return (
            f"One {get_fit_noun(observations)} is consistent with all {count}: it passes through "
            f"every rounding or censoring interval and every point observation, so {consequence}"
        )
    if _has_constant_response(observations):
        return (
            f"The response is {observations.y[0]:.15g} in every observation, so the fit is exact "
            f"and {consequence}"
        )
    return (
        f"The fit is exact: all {count} {get_tie_predicate(observations)}, to rounding error, so "
        f"{consequence}"
    )


def describe_perfect_fit_remedy(observations: Observations) -> str:
    """Describe the change to the formula or data that removes an exact fit of all observations."""
    if not observations.is_point.all():
        return (
            "Use fewer terms, or more precisely recorded responses. If you passed `resolution`, "
            "check that it is not too large."
        )
    if _has_constant_response(observations):
        return "Check that the response is the intended column."
    return "If the response was computed from the predictors, remove those predictors."


def describe_direction(observations: Observations, cone: RecessionCone) -> str:
    """Name the coefficients that diverge in `cone`."""
    columns = cone.column_indices
    if len(columns) == 1:
        return f"the coefficient of {_format_terms(observations, columns)}"
    zero_columns = columns[~observations.X[np.ix_(cone.row_indices, columns)].any(axis=0)]
    if len(zero_columns) == len(columns) - 1:
        return f"the reference level (for {_format_terms(observations, zero_columns)})"
    return f"a combination of {_format_terms(observations, columns)}"


def describe_recession_cone(observations: Observations, cone: RecessionCone) -> str:
    """Describe the infinite mass as β diverges in `cone`."""
    direction = describe_direction(observations, cone)
    rows = format_rows(observations.index, cone.row_indices)
    if cone.violation_count:
        return (
            f"Censored observations are the main constraint on {direction} ({rows}). Its "
            f"divergence contradicts only {format_count(cone.violation_count, 'observation')}, so "
            f"the posterior is improper unless ν > {cone.threshold:.3g}."
        )
    sides = frozenset(np.asarray(observations.censored)[cone.row_indices].tolist())
    labels = {frozenset([LEFT]): "left-censored", frozenset([RIGHT]): "right-censored"}
    return (
        f"Only {labels.get(sides, 'censored')} observations ({rows}) constrain {direction}, and "
        "the likelihood does not decrease as it diverges."
    )


def describe_ties(observations: Observations, tied_indices: IndexArray, threshold: float) -> str:
    """Describe the exact fit of `tied_indices`, whose ν* is `threshold`."""
    point_count = int(observations.is_point.sum())
    noun = "observations" if point_count == observations.n else "point observations"
    predicate = get_tie_predicate(observations)
    value = find_majority_response(observations, tied_indices)
    if value is not None and (observations.y[tied_indices] == value).all():
        suffix = "" if is_location_model(observations) else f" and {predicate}"
        predicate = f"have the response {value:.15g}{suffix}"
    rows = format_rows(observations.index, tied_indices)
    return (
        f"{len(tied_indices):,} of the {point_count:,} {noun} {predicate} ({rows}). The likelihood "
        f"is unbounded as σ → 0 at that {get_fit_noun(observations)}, so the posterior is "
        f"improper unless ν > {threshold:.3g}."
    )
