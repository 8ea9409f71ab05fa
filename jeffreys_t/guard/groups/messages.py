"""The text of each finding for a model with group effects."""

import numpy as np

from jeffreys_t.group_terms import GroupTerm
from jeffreys_t.guard import constant_scale, messages, scale_model
from jeffreys_t.guard.exact_fit.sparse_design import ColumnSet
from jeffreys_t.guard.findings import Finding
from jeffreys_t.guard.groups.problem import Condition, GroupProblem, Singularity
from jeffreys_t.guard.messages import format_count, format_nu_min
from jeffreys_t.guard.scale_model.problem import ScaleCondition
from jeffreys_t.utils.messages import format_list, format_rows
from jeffreys_t.utils.typing import IndexArray


def format_columns(problem: GroupProblem, columns: ColumnSet) -> str:
    """Format `columns` as the terms of a formula."""
    names: dict[int, list[str]] = {}
    for k, j in columns:
        name = problem.observations.groups[k].column_names[j]
        names.setdefault(k, []).append("1" if name == "Intercept" else name)
    return " + ".join(
        f"({'0 + ' * ('1' not in term_names)}{' + '.join(term_names)} | "
        f"{problem.observations.groups[k].factor})"
        for k, term_names in names.items()
    )


def format_terms(problem: GroupProblem, *term_indices: int) -> str:
    """Format the terms at `term_indices` as in a formula."""
    return format_columns(problem, tuple(c for c in problem.all_columns if c[0] in term_indices))


def count_level_sizes(term: GroupTerm) -> IndexArray:
    """Return the number of observations in each level of `term` that has any."""
    sizes = np.bincount(term.level_indices)
    return sizes[sizes > 0]


def describe_finding(problem: GroupProblem, finding: Finding) -> str:
    """Describe the violation, the incomplete search or the certificate in `finding`."""
    match finding.condition:
        case Condition.DEPENDENT_COVARIATES:
            assert problem.dependent_term_index is not None
            return (
                f"The columns of {format_terms(problem, problem.dependent_term_index)} are zero or "
                "linearly dependent, so the covariance of its effects is not identified."
            )
        case Condition.INFINITE_MASS_AT_SMALL_TAU:
            indices = [k for k, prior in enumerate(problem.tau_priors or ()) if prior.exponent <= 0]
            return (
                f"The prior on the standard deviation τ of {format_terms(problem, *indices)} has "
                "infinite mass near τ = 0, as a flat prior on log τ does. The likelihood is "
                "positive at τ = 0, so the posterior is improper for any data."
            )
        case Condition.INFINITE_MASS_AT_LARGE_TAU:
            return _describe_unidentified_terms(problem)
        case Condition.INFINITE_MASS_AT_LARGE_SIGMA:
            return (
                "The improper priors on σ and τ need more than "
                f"{problem.sum_tail_exponents():g} residual degrees of freedom, and the data have "
                f"{problem.residual_df:g}, so the posterior has infinite mass at large σ and τ."
            )
        case Condition.PERFECT_FIT:
            assert problem.perfect_fit is not None
            return _describe_perfect_fit(problem, problem.perfect_fit)
        case Condition.NU_THRESHOLD_VIOLATED:
            return (
                f"{_describe_fit(problem, problem.worst_singularity)}. The likelihood is unbounded "
                "as σ → 0 there, so the posterior is improper unless "
                f"ν > {finding.nu_threshold:.3g}."
            )
        case Condition.NO_SUFFICIENT_CONDITION:
            has_scale_model = problem.observations.scale_design is not None
            feature = "a model for σ" if has_scale_model else "rounding or censoring"
            return (
                f"{_describe_threshold(problem, finding)}A search found no violation, but no "
                f"sufficient condition is known for group effects with {feature}."
            )
        case Condition.UNDECIDED_AT_SMALL_NU:
            return (
                "A search found no violation. With group effects and no lower bound on ν, it is "
                "undecided whether the posterior has finite mass near ν = 0."
            )
        case Condition.SEARCH_INCOMPLETE:
            return (
                f"{_describe_threshold(problem, finding)}A search found no exact fit by the "
                "coefficients and group effects that violates propriety"
                f"{_format_support(problem, finding)}."
            )
        case Condition.LIGHT_TAILS:
            return "The posterior has finite mass at every limit of the coefficients, σ and τ."
        case Condition.SIGMA_BOUNDED_BY_PRIOR:
            return "The prior bounds σ away from 0, and the posterior of every τ has finite mass."
        case Condition.NU_THRESHOLD_CERTIFIED:
            return (
                f"{_describe_threshold(problem, finding)}No exact fit by the coefficients and "
                f"group effects violates propriety{_format_support(problem, finding)}."
            )
    if isinstance(finding.condition, ScaleCondition):
        assert problem.scale_problem is not None
        return scale_model.RULE.describe_finding(problem.scale_problem, finding)
    return constant_scale.describe_finding(problem.fixed_problem, finding)


def _format_support(problem: GroupProblem, finding: Finding) -> str:
    if not problem.spec.family.has_heavy_tails:
        return ""
    return f" with ν ≥ {format_nu_min(problem.truncate_nu_prior(finding.nu_min).lower)}"


def _describe_threshold(problem: GroupProblem, finding: Finding) -> str:
    if finding.nu_threshold <= 0:
        return ""
    if finding.nu_threshold > problem.worst_singularity.threshold:
        cause = "Censored observations are the main constraint on some coefficients"
    else:
        cause = _describe_fit(problem, problem.worst_singularity, lists_rows=False)
    return f"{cause}, so propriety requires ν > {finding.nu_threshold:.3g}. "


def _describe_fit(problem: GroupProblem, singularity: Singularity, lists_rows: bool = True) -> str:
    observations, fit, mask = problem.observations, singularity.fit, singularity.row_mask
    subject = "The coefficients alone"
    if singularity.columns:
        subject = (
            f"The coefficients and the effects of {format_columns(problem, singularity.columns)}"
        )
    scope = f"the {observations.n:,} observations"
    if mask is not None:
        scope = f"{format_count(int(mask.sum()), 'observation')} with a separate σ"
    rows = f" ({format_rows(observations.index, fit.indices)})" * bool(
        lists_rows and len(fit.indices)
    )
    return (
        f"{subject}, of rank {fit.rank:,}, fit {fit.rank + fit.excess:,} of {scope} exactly{rows}"
    )


def _describe_unidentified_terms(problem: GroupProblem) -> str:
    unidentified = problem.unidentified_terms
    assert unidentified is not None
    names = format_terms(problem, *unidentified.term_indices)
    term = problem.observations.groups[unidentified.term_indices[0]]
    consequence = "the posterior has infinite mass at large values of the standard deviation τ."
    if unidentified.omits_censored_levels:
        assert problem.observations.censored is not None
        is_uncensored = np.bincount(term.level_indices, problem.observations.censored == 0) > 0
        levels = term.levels[np.unique(term.level_indices[~is_uncensored[term.level_indices]])]
        return (
            f"The levels {format_list(levels)} of {names} have only censored observations, and "
            f"too few other levels remain, so {consequence}"
        )
    if exponent := problem.sum_tail_exponents(unidentified.term_indices):
        return (
            f"The effects of {names} add {unidentified.rank_increase} to the rank of X, and this "
            f"improper prior on τ needs more than {exponent:g}, so {consequence}"
        )
    if len(count_level_sizes(term)) == 1:
        cause = f"{term.factor!r} has one level, so the columns of X span the effects of {names}"
    else:
        cause = f"The columns of X span the effects of {names}"
    return f"{cause}. The likelihood does not depend on their variance, so {consequence}"


def _describe_perfect_fit(problem: GroupProblem, singularity: Singularity) -> str:
    observations, mask = problem.observations, singularity.row_mask
    if not singularity.columns:
        return messages.describe_perfect_fit(observations)
    scope = f"all {observations.n:,} observations"
    if mask is not None:
        scope = f"all observations with a separate σ ({format_rows(observations.index, mask)})"
    manner = "exactly" if observations.is_point.all() else "to within their rounding or censoring"
    names = format_columns(problem, singularity.columns)
    text = f"The coefficients and the effects of {names} fit {scope} {manner}"
    for k, _ in singularity.columns:
        term = observations.groups[k]
        if (max_size := int(count_level_sizes(term).max())) <= term.column_count:
            size = format_count(max_size, "observation")
            text += f", because no level of {term.factor!r} has more than {size}"
            break
    return f"{text}, so the posterior has infinite mass near σ = 0."
