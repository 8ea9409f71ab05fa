"""A rank test of serial correlation in the order of the rows."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.assumptions.sample import CheckResult, ResidualSample
from jeffreys_t.utils.messages import quote_name
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MIN_CORRELATION = 0.1  # At it, a 95% interval of a mean covers 92%.
# The fraction of the changes between adjacent rows that have the same sign in a sorted column.
_MIN_SORTED_RESPONSE_FRACTION, _MIN_SORTED_PREDICTOR_FRACTION = 0.95, 0.8


def check_independence(fit: FittedModel, sample: ResidualSample, level: float) -> CheckResult:
    """Test at `level` for a positive rank correlation of adjacent residuals, the statistic.

    It is NaN if the rows are sorted by the response, which makes any residuals correlated.
    """
    first_rows = np.flatnonzero(np.diff(sample.row_indices) == 1)
    # The rows may be sorted as a whole, or within each cell of the factors.
    subsets = first_rows, first_rows[_mark_same_cell(fit, sample, first_rows)]
    changes = np.diff(sample.observations.y)
    # A response that grows with a sorted predictor, such as time, was not sorted itself.
    if (
        any(
            len(rows) and _is_sorted(changes[rows], _MIN_SORTED_RESPONSE_FRACTION)
            for rows in subsets
        )
        and _find_sorted_predictor(fit, sample, subsets) is None
    ):
        return CheckResult(math.nan)
    scores = (sample.probabilities - 0.5)[sample.ranks]
    products = scores[:, first_rows] * scores[:, first_rows + 1]
    correlation = float(products.mean() / np.square(scores[0]).mean())
    if correlation < _MIN_CORRELATION:
        return CheckResult(correlation)
    # Self-normalized, because a scale that changes along the rows inflates the variance.
    z_score = products.sum(axis=1).mean() / math.sqrt(np.vecdot(products, products).mean())
    if special.ndtr(-z_score) >= level:
        return CheckResult(correlation)
    return CheckResult(
        correlation,
        f"Adjacent rows have correlated errors ({correlation:.2f}), so the intervals are too "
        f"narrow. {_suggest_term(fit, _find_sorted_predictor(fit, sample, subsets))}",
    )


def _mark_same_cell(fit: FittedModel, sample: ResidualSample, first_rows: IndexArray) -> BoolArray:
    """Mark the pairs of adjacent rows that have the same level of every factor."""
    encoding, observations = fit.regression.design.encoding, sample.observations
    columns: list[np.ndarray] = [term.level_indices[:, None] for term in observations.groups]
    columns += [
        observations.X[:, column_slice]
        for term, column_slice in encoding.term_slices.items()
        if all(
            encoding.variables[a].levels is not None or encoding.variables[a].is_boolean
            for a in term
        )
    ]
    has_change = np.zeros(observations.n - 1, dtype=bool)
    for values in columns:
        has_change |= (values[1:] != values[:-1]).any(axis=1)
    return ~has_change[first_rows]


def _find_sorted_predictor(
    fit: FittedModel, sample: ResidualSample, subsets: Sequence[IndexArray]
) -> str | None:
    """Return a numeric predictor that is monotonic from each row in one of `subsets` to the next.

    It must change at least half as often as the response, which a sorted indicator does not.
    """
    response_changes = np.diff(sample.observations.y)
    for name, column in fit.regression.design.predictors.items():
        if column.dtype.kind not in "iufM":
            continue
        values = np.asarray(column.values[sample.row_indices])
        changes = (values[1:] > values[:-1]).astype(float) - (values[1:] < values[:-1])
        for rows in subsets:
            has_changes = 2 * np.count_nonzero(changes[rows]) > np.count_nonzero(
                response_changes[rows]
            )
            if has_changes and _is_sorted(changes[rows], _MIN_SORTED_PREDICTOR_FRACTION):
                return name
    return None


def _is_sorted(changes: FloatArray, min_fraction: float) -> bool:
    counts = (changes > 0).sum(), (changes < 0).sum()
    return bool(max(counts) >= min_fraction * sum(counts))


def _suggest_term(fit: FittedModel, order_name: str | None) -> str:
    """Return the terms that could explain the correlation, given the predictor that is sorted."""
    groups, design = fit.observations.groups, fit.regression.design
    clusters = "If the rows are clustered by a column g, add (1 | g)."
    if order_name is None or design.predictors[order_name].dtype.kind == "M":
        return clusters
    name = quote_name(order_name)
    if groups and all(order_name not in term.column_names for term in groups):
        factor = ":".join(map(quote_name, design.group_encodings[0].level_values))
        return f"If the slope varies between levels, use (1 + {name} | {factor})."
    curvature = f"If the trend is curved, use bs({name}, df=5) for {name}."
    return curvature if groups else f"{curvature} {clusters}"
