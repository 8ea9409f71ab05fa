"""Rank tests of whether the scale of the errors depends on the predictors."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from jeffreys_t import priors
from jeffreys_t.design.build import encode_scale_formula
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.assumptions.advised_model import AdvisedModel
from jeffreys_t.stats.assumptions.sample import (
    CheckResult,
    ResidualSample,
    build_basis,
    compute_score_p_value,
    quote_atom,
)
from jeffreys_t.utils.messages import quote_name
from jeffreys_t.utils.typing import FloatArray

_MIN_SCALE_RATIO = 1.3  # It moves the tails of a 90% prediction interval by about 2 points.
_MAX_TERM_WIDTH = 60
_MIN_LOG_ARGUMENT = 0.05  # This multiple of the median absolute residual keeps the log finite.
# A further term is suggested if its p-value is below, and its share of the variance above, these.
_SELECTION_LEVEL, _MIN_VARIANCE_FRACTION = 0.01, 0.002
_MAX_SUGGESTED_TERMS = 8
_MAX_ATTEMPTS = 3  # This many formulas are tried until the guard accepts one.


class _Candidate(NamedTuple):
    """A term that `sigma=` could take, with its columns in the rows of the sample."""

    label: str
    columns: FloatArray


def check_constant_scale(
    fit: FittedModel, sample: ResidualSample, level: float, advised: AdvisedModel
) -> CheckResult:
    """Test at `level` whether the size of the residuals depends on a term or on the fitted value.

    The scores are absolute normal scores, as in the Fligner-Killeen test. The statistic is the
    ratio of the largest to the smallest scale along the most significant of those directions.
    """
    observations = sample.observations
    rank_scores = np.abs(special.ndtri(sample.probabilities))
    candidates = list(_iter_model_terms(fit, sample))
    if not candidates or not np.ptp(rank_scores.round(12)):
        return CheckResult(1.0)
    scores = ((rank_scores - rank_scores.mean()) / rank_scores.std())[sample.ranks].mean(axis=0)
    W = observations.scale_design
    fitted_basis = build_basis(np.ones((observations.n, 1)) if W is None else W)
    directions = [candidate.columns for candidate in candidates]
    if len(directions) > 1:
        directions.append(observations.X @ sample.draws.pooled["beta"].mean(axis=0)[:, None])
    # Ranks keep a high-leverage row from deciding a test.
    bases = [build_basis(_rank_columns(columns), fitted_basis) for columns in directions]
    p_values = np.array([compute_score_p_value(basis, scores) for basis in bases])
    deviations = np.abs(sample.z - np.median(sample.z, axis=1, keepdims=True))
    log_sizes = np.log(deviations + _MIN_LOG_ARGUMENT * np.median(deviations)).mean(axis=0)
    ratios = np.exp([np.ptp(basis @ (log_sizes @ basis)) for basis in bases])
    is_violated = (p_values < level / len(bases)) & (ratios >= _MIN_SCALE_RATIO)
    index = np.argmin(p_values - is_violated)
    ratio = float(ratios[index])
    if not is_violated.any():
        return CheckResult(ratio)
    candidates += _iter_log_terms(fit, sample)
    if not _select_terms(candidates, fitted_basis, scores):
        # No single term is significant, so select the terms that span the violated direction.
        scores = bases[index] @ (scores @ bases[index])
        scores /= scores.std()
    qualifier = "" if W is None else " beyond sigma="
    description = f"The error scale varies by a factor of {ratio:.2g}{qualifier}."
    for _ in range(_MAX_ATTEMPTS):
        if not (selected := _select_terms(candidates, fitted_basis, scores)):
            break
        if arguments := _try_scale_terms(fit, selected, advised):
            return CheckResult(ratio, f"{description} Pass {arguments}.")
        # The widest term has the smallest levels, which are the likeliest to be fitted exactly.
        widest = max(reversed(selected), key=lambda candidate: candidate.columns.shape[1])
        candidates = [candidate for candidate in candidates if candidate is not widest]
    return CheckResult(ratio, description)


def _iter_model_terms(fit: FittedModel, sample: ResidualSample) -> Iterator[_Candidate]:
    """Yield each term of the formula, with the terms that it contains, and each grouping factor."""
    design, observations = fit.regression.design, sample.observations
    slices, positions = design.encoding.term_slices, np.arange(observations.p)
    for term in filter(None, slices):
        parts = [term] if len(term) == 1 else [t for t in slices if t and set(t) <= set(term)]
        indices = np.concatenate([positions[slices[part]] for part in parts])
        if 0 < len(indices) <= _MAX_TERM_WIDTH:
            yield _Candidate(" * ".join(map(quote_atom, term)), observations.X[:, indices])
    groups = {term.factor: term for term in observations.groups}
    for encoding in {e.factor: e for e in design.group_encodings}.values():
        group = groups[encoding.factor]
        if len(group.levels) <= _MAX_TERM_WIDTH:
            label = ":".join(f"C({quote_name(name)})" for name in encoding.level_values)
            yield _Candidate(label, np.eye(len(group.levels))[group.level_indices])


def _iter_log_terms(fit: FittedModel, sample: ResidualSample) -> Iterator[_Candidate]:
    """Yield the log of each positive numeric predictor, for a scale that is a power of it."""
    encoding = fit.regression.design.encoding
    atoms = tuple(a for a, variable in encoding.variables.items() if not variable.is_categorical)
    for name in encoding.list_data_columns(atoms):
        column = encoding.data[name]
        if column.dtype.kind in "iuf" and column.min() > 0:
            values = column.iloc[sample.row_indices].to_numpy(float)
            yield _Candidate(f"log({quote_name(name)})", np.log(values)[:, None])


def _rank_columns(columns: FloatArray) -> FloatArray:
    """Replace a single column by its midranks. Several columns code a factor or a spline."""
    if columns.shape[1] > 1:
        return columns
    _, inverse, counts = np.unique(columns[:, 0], return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse, None]


def _select_terms(
    candidates: list[_Candidate], basis: FloatArray, scores: FloatArray
) -> list[_Candidate]:
    """Select terms for `scores` by forward selection, starting from the span of `basis`."""
    selected: list[_Candidate] = []
    while candidates and len(selected) < _MAX_SUGGESTED_TERMS:
        bases = [build_basis(candidate.columns, basis) for candidate in candidates]
        gains = np.array([np.square(scores @ b).sum() for b in bases])
        widths = np.array([b.shape[1] for b in bases])
        is_useful = np.array([compute_score_p_value(b, scores) < _SELECTION_LEVEL for b in bases])
        is_useful &= gains > _MIN_VARIANCE_FRACTION * len(scores)
        # BIC ranks terms whose p-values underflow; rounding lets the first of equivalent terms win.
        is_eligible = widths > 0 if selected else is_useful
        criteria = np.where(is_eligible, gains - math.log(len(scores)) * widths, -np.inf)
        best = int(criteria.round(6).argmax())
        if not is_useful[best]:
            break
        selected.append(candidates[best])
        basis = np.hstack([basis, bases[best]])
    return selected


def _try_scale_terms(fit: FittedModel, selected: list[_Candidate], advised: AdvisedModel) -> str:
    """Return the arguments that add `selected` to `sigma=`, or "" if `fit` would refuse them."""
    design, prior = fit.regression.design, fit.spec.prior
    labels = [design.scale_formula.removeprefix("sigma ~ ")] if design.scale_formula else []
    sigma = "~ " + " + ".join([*labels, *(candidate.label for candidate in selected)])
    arguments = f"sigma={json.dumps(sigma, ensure_ascii=False)}"
    if prior.a != 1:
        arguments += ', prior="independence"'
        prior = priors.Independence() if prior.nu_is_unknown else replace(prior, a=1.0)
    try:
        W, names = encode_scale_formula(design, sigma)
    except ValueError:  # For example, the matrix would exceed the size limit.
        return ""
    return arguments if advised.try_changes(prior=prior, scale_design=W, scale_terms=names) else ""
