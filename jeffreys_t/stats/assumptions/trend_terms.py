"""The terms that can explain serial correlation: splines and random slopes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jeffreys_t.design.allowlist import ALLOWLIST
from jeffreys_t.design.formula import INTERCEPT
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.specification.observations import Observations
from jeffreys_t.stats.assumptions.sample import build_basis, quote_atom
from jeffreys_t.utils.messages import quote_name
from jeffreys_t.utils.typing import FloatArray, IndexArray

_SPLINE_DF, _MAX_PREDICTOR_COUNT = 5, 20


class TrendTerm(NamedTuple):
    """A replacement in the formula, with an orthonormal `basis` of its columns in a sample."""

    description: str
    basis: FloatArray | sparse.csr_array
    build_changes: Callable[[], dict[str, Any]]  # Returns the changed fields of `Observations`.


def iter_trend_terms(fit: FittedModel, rows: IndexArray) -> Iterator[list[TrendTerm]]:
    """Yield a spline, each random slope, and each such pair, for every numeric predictor."""
    encoding = fit.regression.design.encoding
    indices = {
        term[0]: columns.start
        for term, columns in encoding.term_slices.items()
        if len(term) == 1 == columns.stop - columns.start
        and not encoding.variables[term[0]].is_categorical
    }
    for atom, index in list(indices.items())[:_MAX_PREDICTOR_COUNT]:
        label, x = quote_atom(atom), fit.observations.X[:, index]
        slopes = list(_iter_slopes(fit, label, x, rows))
        yield from ([slope] for slope in slopes)
        # A spline of x would be collinear with another function of x, such as its square.
        other_names = encoding.list_data_columns(tuple(a for a in encoding.variables if a != atom))
        is_shared = not set(other_names).isdisjoint(encoding.list_data_columns((atom,)))
        if not is_shared and len(np.unique(x[rows])) > _SPLINE_DF:
            spline = _build_spline(fit.observations, label, index, rows)
            yield [spline]
            yield from ([spline, slope] for slope in slopes)


def _build_spline(
    observations: Observations, label: str, column_index: int, rows: IndexArray
) -> TrendTerm:
    """Replace a column of X by its spline."""
    x = observations.X[:, column_index]

    def compute_columns(values: FloatArray) -> FloatArray:
        return np.column_stack([*ALLOWLIST["bs"](values, df=_SPLINE_DF, _state={}).values()])

    def build_changes() -> dict[str, Any]:
        X = np.hstack([np.delete(observations.X, column_index, axis=1), compute_columns(x)])
        return {"X": X, "terms": tuple(f"x{j}" for j in range(X.shape[1]))}

    basis = build_basis(compute_columns(x[rows]))
    return TrendTerm(f"bs({label}, df={_SPLINE_DF}) for {label}", basis, build_changes)


def _iter_slopes(
    fit: FittedModel, label: str, x: FloatArray, rows: IndexArray
) -> Iterator[TrendTerm]:
    """Add a slope in `x` to each grouping factor that has only an intercept."""
    groups = fit.observations.groups
    encodings = {encoding.factor: encoding for encoding in fit.regression.design.group_encodings}
    for term in groups:
        names = [name for t in groups if t.factor == term.factor for name in t.column_names]
        _, first_rows, levels = np.unique(
            term.level_indices[rows], return_index=True, return_inverse=True
        )
        centered = x[rows] - x[rows[first_rows]][levels]  # Exactly 0 where x is constant.
        if names != [INTERCEPT] or not centered.any():
            continue
        centered -= (np.bincount(levels, centered) / np.bincount(levels))[levels]
        norms = np.sqrt(np.bincount(levels, np.square(centered))).clip(min=np.finfo(float).tiny)
        basis = sparse.csr_array((centered / norms[levels], (np.arange(len(rows)), levels)))
        covariates = np.column_stack([term.covariates, x])
        extended = replace(term, column_names=(*names, label), covariates=covariates)
        changes = {"groups": tuple(extended if t is term else t for t in groups)}
        factor = ":".join(map(quote_name, encodings[term.factor].level_values))
        yield TrendTerm(f"(1 + {label} | {factor}) for (1 | {factor})", basis, changes.copy)
