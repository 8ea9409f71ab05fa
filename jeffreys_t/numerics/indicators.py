"""The factors in a design matrix: runs of successive indicator columns that share no row.

They are read from the values, so a matrix of dummy variables is as fast as its formula.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jeffreys_t.utils.typing import FloatArray, IndexArray

MIN_LARGE_FACTOR_COLUMNS = 64  # A smaller factor is as fast in dense columns as by elimination.
_CHUNK_ROWS = 4096


class Factor(NamedTuple):
    """Row i has a 1 in the column `columns[level_indices[i]]`, and 0 in the other `columns`.

    The rows with no 1, those of the reference level, have the index `len(columns)`.
    """

    columns: IndexArray
    level_indices: IndexArray


def find_factors(X: FloatArray) -> list[Factor]:
    """Return the factors of `X`, the largest first. A lone indicator is one; a constant is not."""
    is_one = X == 1
    is_binary = ((X == 0) | is_one).all(axis=0)
    columns = np.flatnonzero(is_binary & is_one.any(axis=0) & ~is_one.all(axis=0))
    if not len(columns):
        return []
    is_one = is_one.take(columns, axis=1)
    # For each indicator, the one after the last earlier indicator with which it shares a row.
    run_starts = np.zeros(len(columns), np.intp)
    for start in range(0, len(X), _CHUNK_ROWS):
        rows, indicators = np.divmod(
            np.flatnonzero(is_one[start : start + _CHUNK_ROWS]), len(columns)
        )
        np.maximum.at(run_starts, indicators[1:], (indicators[:-1] + 1) * (rows[1:] == rows[:-1]))
    factors = []
    for run in _select_longest_runs(np.maximum.accumulate(run_starts)):
        block = is_one[:, run.start : run.stop]
        level_indices = np.where(block.any(axis=1), block.argmax(axis=1), len(run))
        factors.append(Factor(columns[run.start : run.stop], level_indices))
    return factors


def _select_longest_runs(run_starts: IndexArray) -> list[range]:
    """Partition the indicators, longest run first, so that a rare one cannot split a factor."""
    runs, remaining = [], [range(len(run_starts))]
    while remaining:
        if span := remaining.pop():
            stops = np.arange(span.start, span.stop) + 1
            starts = np.maximum(run_starts[span.start : span.stop], span.start)
            longest = (stops - starts).argmax()
            runs.append(run := range(starts[longest], stops[longest]))
            remaining += [range(span.start, run.start), range(run.stop, span.stop)]
    return sorted(runs, key=lambda run: (-len(run), run.start))


def find_constant_combination(X: FloatArray, factors: Sequence[Factor]) -> FloatArray | None:
    """Return β with Xβ = 1, from a column of ones or a factor with no reference level."""
    candidates = [[j] for j in np.flatnonzero((X[0] == 1) & (X[-1] == 1)) if (X[:, j] == 1).all()]
    candidates += [f.columns.tolist() for f in factors if f.level_indices.max() < len(f.columns)]
    return np.isin(np.arange(X.shape[1]), candidates[0]).astype(float) if candidates else None


def find_first_rows(level_indices: IndexArray, order: IndexArray, level_count: int) -> IndexArray:
    """Return, for each level, the first row in `order` that belongs to it, or -1 for none."""
    positions = np.full(level_count, len(order))
    np.minimum.at(positions, level_indices[order], np.arange(len(order)))
    return np.append(order, -1)[positions]


def compute_level_means(
    values: FloatArray, level_indices: IndexArray, weights: FloatArray
) -> FloatArray:
    """Return the weighted mean of the rows of `values` in each level; 0 for an empty level."""
    n, totals = len(values), np.bincount(level_indices, weights)
    fractions = weights / totals[level_indices]
    return sparse.csc_array((fractions, level_indices, np.arange(n + 1)), (len(totals), n)) @ values


def combine_codes(codes: Iterable[IndexArray], row_count: int) -> IndexArray:
    """Return the rank of each row's combination of `codes`, among the combinations that occur."""
    combined = np.zeros(row_count, dtype=np.intp)
    for column in codes:  # Renumbered at each step, so that the product cannot overflow.
        combined = np.unique(combined * (np.ptp(column) + 1) + column, return_inverse=True)[1]
    return combined
