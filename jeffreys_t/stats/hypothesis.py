"""Contrasts and other functions of the parameters, and posterior probabilities of hypotheses."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.posterior_distribution.expression import (
    RELATIONS,
    Expression,
    LinearForm,
    Operation,
    iter_nodes,
)
from jeffreys_t.stats.expressions import (
    ParameterLabels,
    describe_missing_term,
    join_events,
    parse_event,
    parse_expression,
)
from jeffreys_t.stats.summary import ESTIMATE_COLUMNS, estimate_expression
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.validation import get_interval_probabilities

_QUOTING_HINT = "A term named sigma or nu, or like a number, goes in backticks, as in `sigma`."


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
        events.append(parse_event(text, labels))
        _check_comparisons(fit, events[-1], text)
    return fit.distribution.compute_probability(join_events(operator.and_, events))


def summarize_expression(fit: FittedModel, text: str, ci_prob: float = 0.95) -> pd.Series:
    """Implement `Fit.summarize_expression`."""
    probabilities = get_interval_probabilities(ci_prob)
    expression = parse_expression(text, ParameterLabels.from_spec(fit.spec))
    _check_expression(fit, expression, text)
    with np.errstate(invalid="ignore"):  # NumPy may interpolate between infinite draws.
        quantiles = fit.distribution.compute_quantiles(expression, probabilities)
    if not np.isfinite(quantiles).all():
        raise ValueError(f"{text!r} overflows, or divides by 0, within its credible interval.")
    return pd.Series(quantiles, ESTIMATE_COLUMNS[:3], name=text)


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


def _check_comparisons(fit: FittedModel, event: Expression, text: str) -> None:
    """Apply `_check_expression` to each comparison in `event`, and refuse a continuous equality."""
    for node in iter_nodes(event):
        if isinstance(node, Operation) and node.function in RELATIONS:
            _check_expression(fit, node.operands[0], text)
            names = {parameter.name for parameter in node.parameters}
            is_discrete = names == {"nu"} and fit.spec.nu_prior.atoms is not None
            if node.function is operator.eq and not is_discrete:
                raise ValueError(
                    f"{text!r} has probability 0, like any single value of a continuous parameter. "
                    'Use a range, such as "-0.1 < x < 0.1", or the credible interval of contrast().'
                )
