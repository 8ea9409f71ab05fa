"""Contrasts and other functions of the parameters, and posterior probabilities of hypotheses."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.posterior_distribution.expression import Comparison, Expression, LinearForm
from jeffreys_t.stats.expressions import (
    Event,
    describe_missing_term,
    parse_comparisons,
    parse_expression,
)
from jeffreys_t.stats.labels import ParameterLabels
from jeffreys_t.stats.summary import ESTIMATE_COLUMNS, estimate_expression
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import FloatArray
from jeffreys_t.utils.validation import get_interval_probabilities

_QUOTING_HINT = "A term named sigma or nu, or like a number, goes in backticks, as in `sigma`."
# The posterior quantiles at which a function of one linear form is checked for monotonicity.
_PROBE_PROBABILITIES = special.ndtr(np.linspace(-6, 6, 2001))


def compute_contrast(
    fit: FittedModel, combination: str | Mapping[str, float] | ArrayLike, ci_prob: float = 0.95
) -> pd.Series:
    """Implement `Fit.contrast`."""
    probabilities = get_interval_probabilities(ci_prob)
    labels = ParameterLabels.from_spec(fit.spec)
    if isinstance(combination, str):
        name, contrast = combination, _parse_contrast(combination, labels)
    else:
        name, contrast = None, _convert_weights(combination, labels)
    if not contrast.weights:
        raise ValueError(f"The contrast gives no coefficient any weight. {_QUOTING_HINT}")
    return pd.Series(estimate_expression(fit, contrast, probabilities), ESTIMATE_COLUMNS, name=name)


def compute_probability(fit: FittedModel, statement: str, *more: str) -> float:
    """Implement `Fit.probability`."""
    labels, events = ParameterLabels.from_spec(fit.spec), []
    for text in (statement, *more):
        events += (parsed := parse_comparisons(text, labels))
        for comparison in _iter_comparisons(parsed):
            _check_comparison(fit, comparison, text)
    comparisons = list(_iter_comparisons(events))
    if all(isinstance(event, Comparison) for event in events):
        return fit.distribution.compute_probability(comparisons)
    if fit.spec.is_conjugate and (probability := _sum_over_intervals(fit, events)) is not None:
        return probability
    mask = _evaluate_events(events, lambda x: x.relation(x.expression.evaluate_draws(fit.draws), 0))
    return float(mask.mean())


def summarize_expression(fit: FittedModel, text: str, ci_prob: float = 0.95) -> pd.Series:
    """Implement `Fit.summarize_expression`."""
    probabilities = get_interval_probabilities(ci_prob)
    expression = parse_expression(text, ParameterLabels.from_spec(fit.spec))
    _check_expression(fit, expression, text)
    quantiles = _transform_quantiles(fit, expression, probabilities)
    if quantiles is None:
        with np.errstate(invalid="ignore"):  # Interpolation between infinite draws.
            quantiles = fit.distribution.compute_quantiles(expression, probabilities)
    if not np.isfinite(quantiles).all():
        raise ValueError(f"{text!r} overflows, or divides by 0, within its credible interval.")
    return pd.Series(quantiles, ESTIMATE_COLUMNS[:3], name=text)


def _transform_quantiles(
    fit: FittedModel, expression: Expression, probabilities: FloatArray
) -> FloatArray | None:
    """Return closed-form quantiles of a monotonic function of one linear form; otherwise None."""
    form, *others = (form for form in _iter_linear_forms(expression) if form.weights)
    if not fit.spec.is_conjugate or any(other != form for other in others):
        return None
    if len(form.weights) == 1:  # σ has a closed form only by itself.
        ((parameter, weight),) = form.weights.items()
        argument, constant = LinearForm({parameter: 1.0}), form.constant
    else:
        argument, weight, constant = form, 1.0, 0.0

    @np.errstate(all="ignore")
    def evaluate_node(node: Expression, at_probabilities: FloatArray) -> Any:
        if not isinstance(node, LinearForm):
            return node.function(*(evaluate_node(x, at_probabilities) for x in node.operands))
        if not node.weights:
            return node.constant
        return weight * fit.distribution.compute_quantiles(argument, at_probabilities) + constant

    values = evaluate_node(expression, _PROBE_PROBABILITIES)
    if (values[1:] >= values[:-1]).all():
        return evaluate_node(expression, probabilities)
    return (
        evaluate_node(expression, 1 - probabilities) if (values[1:] <= values[:-1]).all() else None
    )


def _iter_linear_forms(expression: Expression) -> Iterator[LinearForm]:
    if isinstance(expression, LinearForm):
        yield expression
    else:
        for operand in expression.operands:
            yield from _iter_linear_forms(operand)


def _iter_comparisons(events: list[Event]) -> Iterator[Comparison]:
    for event in events:
        if isinstance(event, Comparison):
            yield event
        else:
            for alternative in event.alternatives:
                yield from _iter_comparisons(alternative)


def _evaluate_events(events: list[Event], evaluate_comparison: Callable[[Comparison], Any]) -> Any:
    """Return whether all `events` occur, given the truth value or mask of each comparison."""
    masks = [
        evaluate_comparison(event)
        if isinstance(event, Comparison)
        else np.any([_evaluate_events(x, evaluate_comparison) for x in event.alternatives], axis=0)
        for event in events
    ]
    return np.all(masks, axis=0)


def _sum_over_intervals(fit: FittedModel, events: list[Event]) -> float | None:
    """Add the probabilities of the intervals in which `events` occur, if they bound one form."""
    comparisons = list(_iter_comparisons(events))
    forms = [x.expression for x in comparisons if isinstance(x.expression, LinearForm)]
    if len(forms) < len(comparisons):
        return None
    direction = forms[0].weights
    pivot = next(iter(direction))
    factors = [form.weights.get(pivot, 0.0) / direction[pivot] for form in forms]
    if not all(
        form.weights.keys() == direction.keys()
        and all(math.isclose(form.weights[key], factor * x) for key, x in direction.items())
        for form, factor in zip(forms, factors, strict=True)
    ):
        return None
    limits = [-form.constant / factor for form, factor in zip(forms, factors, strict=True)]
    total = 0.0
    for lower, upper in pairwise([-math.inf, *sorted(set(limits)), math.inf]):
        truth_values = {
            id(comparison): comparison.relation(factor if limit <= lower else -factor, 0)
            for comparison, factor, limit in zip(comparisons, factors, limits, strict=True)
        }
        if _evaluate_events(events, lambda x, values=truth_values: values[id(x)]):  # type: ignore[misc]
            bounds = [
                Comparison(LinearForm(direction, -limit), relation)
                for limit, relation in ((lower, operator.gt), (upper, operator.lt))
                if math.isfinite(limit)
            ]
            total += fit.distribution.compute_probability(bounds)
    return min(total, 1.0)


def _parse_contrast(text: str, labels: ParameterLabels) -> LinearForm:
    contrast = parse_expression(text, labels)
    if not isinstance(contrast, LinearForm):
        raise ValueError(f"A contrast must be linear in the coefficients, and {text!r} is not.")
    if others := contrast.parameters - set(labels.coefficients.values()):
        names = " or ".join(sorted({parameter.name for parameter in others}))
        raise ValueError(f"A contrast combines coefficients, not {names}. {_QUOTING_HINT}")
    return contrast


def _convert_weights(combination: Any, labels: ParameterLabels) -> LinearForm:
    """Convert a mapping from terms to weights, or a vector of weights, to a linear form."""
    terms = list(labels.coefficients)
    if isinstance(combination, Mapping | pd.Series):
        combination = _sort_weights(combination, terms)
    try:
        weights = np.asarray(combination, dtype=float)
    except TypeError, ValueError:
        weights = np.array(np.nan)
    if weights.shape != (len(terms),) or not np.isfinite(weights).all():
        raise ValueError(
            f"A contrast needs a finite number for each of the {len(terms)} terms, in the order of "
            'summary(). To name only some, pass text such as "x1 - x2", or a mapping.'
        )
    pairs = zip(labels.coefficients.values(), weights.tolist(), strict=True)
    return LinearForm({parameter: weight for parameter, weight in pairs if weight})


def _sort_weights(weights: Mapping[str, Any] | pd.Series, terms: Sequence[str]) -> list[Any]:
    """Return `weights` in the order of `terms`, with 0 for a term that has none."""
    indices = {f"`{term}`": k for k, term in enumerate(terms)}
    indices |= {term: k for k, term in enumerate(terms)}
    by_index = {}
    for name, weight in weights.items():
        if name not in indices:
            raise ValueError(describe_missing_term(name, terms))
        if indices[name] in by_index:
            raise ValueError(f"The contrast gives {name!r} two weights.")
        by_index[indices[name]] = weight
    return [by_index.get(k, 0.0) for k in range(len(terms))]


def _check_expression(fit: FittedModel, expression: Expression, text: str) -> None:
    """Raise unless `expression` has parameters, all of them in `fit`, and a value in each draw."""
    names = {parameter.name for parameter in expression.parameters}
    if not names:
        raise ValueError(
            f"{text!r} has a comparison or an expression with no parameter in it. {_QUOTING_HINT}"
        )
    if missing := names - set(fit.spec.parameter_names):
        others = format_list(map(repr, ParameterLabels.from_spec(fit.spec).auxiliary))
        raise ValueError(
            f"This fit has no unknown {' or '.join(sorted(missing))} ({fit.spec.prior}). Besides "
            f"the coefficients it has {others}. {_QUOTING_HINT}"
        )
    with np.errstate(invalid="ignore"):
        undefined_count = np.isnan(expression.evaluate_draws(fit.draws)).sum()
    if undefined_count:
        raise ValueError(
            f"{text!r} is undefined in {undefined_count:,} of {fit.draws.size:,} draws, as after "
            "the log or the root of a negative value. Use a function that is defined for every "
            "value of the parameters."
        )


def _check_comparison(fit: FittedModel, comparison: Comparison, text: str) -> None:
    _check_expression(fit, comparison.expression, text)
    names = {parameter.name for parameter in comparison.expression.parameters}
    is_discrete = names == {"nu"} and fit.spec.nu_prior.atoms is not None
    if comparison.relation is operator.eq and not is_discrete:
        raise ValueError(
            f"{text!r} has probability 0, like any single value of a continuous parameter. "
            'Use a range, such as "-0.1 < x < 0.1", or the credible interval of contrast().'
        )
