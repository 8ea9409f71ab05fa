"""A rank test of whether high-leverage rows attract the fit away from the other rows."""

import math

import numpy as np
from scipy import special

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.assumptions.advised_model import AdvisedModel
from jeffreys_t.stats.assumptions.sample import (
    CheckResult,
    ResidualSample,
    build_basis,
    compute_score_p_value,
)
from jeffreys_t.stats.high_breakdown import compute_mahalanobis_distances
from jeffreys_t.stats.outliers import tabulate_influence
from jeffreys_t.utils.messages import format_rows
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MIN_CORRELATION = 0.2
_MAX_COLUMN_COUNT = 20


def check_leverage(
    fit: FittedModel, sample: ResidualSample, level: float, _: AdvisedModel
) -> CheckResult:
    """Test at `level` whether the residuals of rows with typical predictors still have a trend.

    The statistic is the multiple correlation of their normal scores with the predictors. A bad
    leverage point that the fit downweights leaves no such trend, and is not a violation.
    """
    X = sample.observations.X[:, _select_columns(sample.observations.X)]
    is_typical = compute_mahalanobis_distances(X) <= 1
    scores = special.ndtri(sample.probabilities)[sample.ranks].mean(axis=0)[is_typical]
    basis = build_basis(X[is_typical])
    correlation = min(1.0, float(np.linalg.norm(scores @ basis)) / math.sqrt(len(scores)))
    if correlation < _MIN_CORRELATION or compute_score_p_value(basis, scores) >= level:
        return CheckResult(correlation)
    is_bad_leverage = tabulate_influence(fit)["bad_leverage"].to_numpy()
    if not is_bad_leverage.any():
        return CheckResult(correlation)
    rows = format_rows(fit.observations.index, is_bad_leverage)
    return CheckResult(
        correlation,
        f"Bad leverage points bias the fit: {rows}. "
        "Correct or drop them (see fit.outliers()), or transform the predictors.",
    )


def _select_columns(X: FloatArray) -> IndexArray:
    """Return the columns with more than two values, or the most heavy-tailed of many."""
    ordered = np.sort(X.T)
    is_continuous = ((ordered > ordered[:, :1]) & (ordered < ordered[:, -1:])).any(axis=1)
    indices = np.flatnonzero(is_continuous)
    interquartile_ranges = ordered[indices, 3 * len(X) // 4] - ordered[indices, len(X) // 4]
    order = np.argsort(interquartile_ranges / np.ptp(ordered[indices], axis=1))
    return indices[order[:_MAX_COLUMN_COUNT]]
