"""The table of posterior medians, credible intervals and convergence diagnostics."""

import operator

import numpy as np
import pandas as pd

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.numerics.diagnostics import compute_diagnostics
from jeffreys_t.numerics.row_statistics import compute_row_quantiles
from jeffreys_t.posterior_distribution.chunks import map_row_chunks
from jeffreys_t.posterior_distribution.expression import (
    Comparison,
    Expression,
    LinearForm,
    Parameter,
)
from jeffreys_t.stats.labels import ParameterLabels
from jeffreys_t.utils.typing import FloatArray
from jeffreys_t.utils.validation import check_choice, get_interval_probabilities

ESTIMATE_COLUMNS = ["median", "lower", "upper", "p_positive"]
_DIAGNOSTIC_COLUMNS = ["ess_bulk", "ess_tail", "r_hat"]


def summarize_posterior(
    fit: FittedModel, ci_prob: float = 0.95, interval: str = "eti"
) -> pd.DataFrame:
    """Implement `Fit.summary`. `interval` is "eti" for equal tails, or "hdi" for the shortest."""
    probabilities = get_interval_probabilities(ci_prob)
    parameters = ParameterLabels.from_spec(fit.spec).parameters
    estimates = [
        estimate_expression(fit, LinearForm({parameter: 1.0}), probabilities, interval)
        for parameter in parameters.values()
    ]
    table = np.hstack([estimates, _collect_diagnostics(fit, list(parameters.values()))])
    return pd.DataFrame(table, list(parameters), ESTIMATE_COLUMNS + _DIAGNOSTIC_COLUMNS)


def summarize_group_effects(fit: FittedModel, ci_prob: float = 0.95) -> pd.DataFrame:
    """Implement `Fit.summarize_group_effects`."""
    probabilities = get_interval_probabilities(ci_prob)
    if not fit.observations.groups:
        raise ValueError(
            "This fit has no group effects. Add a term such as (1 | group) to the formula."
        )
    labels = [
        (term.factor, level, column)
        for term in fit.observations.groups
        for level in term.levels
        for column in term.column_names
    ]
    effects = fit.draws.pooled["group_effects"]

    def summarize_chunk(chunk: slice) -> FloatArray:
        values = effects[:, chunk].T.copy()
        return np.vstack([compute_row_quantiles(values, probabilities), (values > 0).mean(axis=1)])

    table = map_row_chunks(summarize_chunk, len(labels), fit.draws.size, "Group effects")
    # Levels in order of appearance keep the index sorted, so that `.loc` needs no `sort_index`.
    codes, levels = zip(
        *(pd.Series(part, dtype=object).factorize() for part in zip(*labels, strict=True)),
        strict=True,
    )
    index = pd.MultiIndex(
        [level.infer_objects() for level in levels], codes, names=["factor", "level", "column"]
    )
    return pd.DataFrame(table.T, index, ESTIMATE_COLUMNS).iloc[np.lexsort(codes[::-1])]


def estimate_expression(
    fit: FittedModel, expression: Expression, probabilities: FloatArray, interval: str = "eti"
) -> FloatArray:
    """Return the `ESTIMATE_COLUMNS` of `expression`, at `get_interval_probabilities`."""
    check_choice("interval", interval, ("eti", "hdi"))
    quantiles = fit.distribution.compute_quantiles(expression, probabilities)
    if interval == "hdi":
        ci_prob = round(float(probabilities[2] - probabilities[1]), 15)
        quantiles[1:] = fit.distribution.compute_hdi(expression, ci_prob)
    p_positive = fit.distribution.compute_probability([Comparison(expression, operator.gt)])
    return np.append(quantiles, p_positive)


def _collect_diagnostics(fit: FittedModel, parameters: list[Parameter]) -> FloatArray:
    """Return the `_DIAGNOSTIC_COLUMNS` of each of `parameters`."""
    if fit.spec.is_conjugate:  # Closed forms have no Monte Carlo error to diagnose.
        return np.full((len(parameters), len(_DIAGNOSTIC_COLUMNS)), np.nan)
    scalars = [
        Parameter(name, indices)
        for name, values in fit.draws.monitored_values.items()
        for indices in np.ndindex(values.shape[2:])
    ]
    diagnostics = dict(zip(scalars, fit.draws.diagnostics.T, strict=True))
    for derived in set(parameters) - set(scalars):
        values = derived.get_draws(fit.draws).reshape(1, *fit.draws.shape)
        diagnostics[derived] = compute_diagnostics(values)[:, 0]
    return np.array([diagnostics[parameter] for parameter in parameters])
