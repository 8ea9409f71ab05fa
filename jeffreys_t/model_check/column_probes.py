"""The matrix of an affine function, recovered exactly from its values.

A dense matrix takes one evaluation for each column. The columns of m levels, of which each row has
one, take 2·log₂ m: each pair of evaluations gives one bit of every row's level.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from jeffreys_t.model_check.graph_analysis import OutsideTheoryError
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

# Evaluating the function at this coefficient makes any offset negligible. Dividing by it is exact.
_PROBE_COEFFICIENT = 2.0**400
# This replaces it for a column so small that the offset is not negligible.
_MAX_PROBE_COEFFICIENT = 2.0**1000
_MIN_DECODED_COLUMNS = 16

type _Entries = tuple[FloatArray, IndexArray, IndexArray]  # Values, rows and columns.


def probe_columns(
    function: Callable[[FloatArray], FloatArray],
    offset: FloatArray,
    partition: Sequence[IndexArray],
) -> sparse.csc_array:
    """Return the A with `function(x)` = `offset` + Ax.

    `partition` splits the column indices into sets. It affects only the time, which is least if no
    row has two nonzero entries in one set.
    """
    column_count = sum(map(len, partition))
    min_value = abs(offset).max(initial=0) / np.finfo(float).eps ** 2

    def evaluate_change(columns: IndexArray, coefficients: FloatArray | float) -> FloatArray:
        x = np.zeros(column_count)
        x[columns] = coefficients
        if not np.isfinite(values := function(x)).all():
            raise OutsideTheoryError("the predictors are too large or not finite")
        return values - offset

    def probe_column(column: IndexArray) -> _Entries:
        for coefficient in (_PROBE_COEFFICIENT, _MAX_PROBE_COEFFICIENT):
            change = evaluate_change(column, coefficient)
            if not abs(change).max(initial=0) < min_value:
                break
        rows = np.flatnonzero(change)
        return change[rows] / coefficient, rows, np.full(len(rows), column)

    entries: list[_Entries] = [(np.empty(0), np.empty(0, np.intp), np.empty(0, np.intp))]
    for columns in partition:
        is_pending = np.ones(len(columns), bool)
        if (levels := _decode_levels(evaluate_change, columns)) is not None:
            change, maxima = evaluate_change(columns, _PROBE_COEFFICIENT), np.zeros(len(columns))
            np.maximum.at(maxima, levels, abs(change))
            is_pending = maxima < min_value
            rows = np.flatnonzero((change != 0) & ~is_pending[levels])
            entries.append((change[rows] / _PROBE_COEFFICIENT, rows, columns[levels[rows]]))
        entries += map(probe_column, columns[is_pending])
    values, *coordinates = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csc_array((values, coordinates), (len(offset), column_count))


def _decode_levels(
    evaluate_change: Callable[[IndexArray, FloatArray], FloatArray], columns: IndexArray
) -> IndexArray | None:
    """Return the index in `columns` of each row's nonzero entry, or None if a row has several."""
    if len(columns) < _MIN_DECODED_COLUMNS:
        return None
    # The weights are random, so that the entries of a row cannot cancel.
    weights = _PROBE_COEFFICIENT * np.random.default_rng(0).uniform(1, 2, len(columns))

    def find_nonzero_rows(mask: BoolArray) -> BoolArray:
        return evaluate_change(columns[mask], weights[mask]) != 0

    levels = np.zeros((), np.intp)
    for bit in range((len(columns) - 1).bit_length()):
        has_bit = (np.arange(len(columns)) >> bit) % 2 == 1
        row_has_bit = find_nonzero_rows(has_bit)
        if np.any(row_has_bit & find_nonzero_rows(~has_bit)):
            return None
        levels = levels + (row_has_bit.astype(np.intp) << bit)
    return levels
