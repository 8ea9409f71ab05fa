"""Select the sets of group-effect columns, and of rows, in which to search for exact fits."""

from collections.abc import Callable
from itertools import combinations, groupby

import numpy as np

from jeffreys_t.guard.exact_fit.points import hash_rows
from jeffreys_t.guard.exact_fit.sparse_design import ColumnSet
from jeffreys_t.utils.typing import BoolArray, FloatArray

# All sets are searched if there are few, or if their number times the row count is small.
_MAX_ENUMERATED_SETS, _MAX_ENUMERATED_ROWS = 16, 2000
_MAX_GREEDY_SETS = 40
_MAX_SCALE_SUBSETS = 100


def select_column_sets(
    columns: ColumnSet, row_count: int, score_columns: Callable[[ColumnSet], float]
) -> list[ColumnSet]:
    """Return every subset of `columns` if that is cheap, and otherwise a linear number of them.

    Those are none, all, each term, and the neighbors on a greedy ascent of `score_columns`.
    """
    if 2 ** len(columns) <= max(_MAX_ENUMERATED_SETS, _MAX_ENUMERATED_ROWS // row_count):
        return [s for size in range(len(columns) + 1) for s in combinations(columns, size)]
    terms = [tuple(term) for _, term in groupby(columns, key=lambda column: column[0])]
    scores = {subset: score_columns(subset) for subset in [(), columns, *terms]}
    while len(scores) < _MAX_GREEDY_SETS:
        best = max(scores, key=scores.__getitem__)
        neighbors = [tuple(sorted({*best} ^ {column})) for column in columns]
        if not (new_sets := [subset for subset in neighbors if subset not in scores]):
            break
        scores |= {subset: score_columns(subset) for subset in new_sets}
    return list(scores)


def list_scale_subsets(scale_design: FloatArray) -> list[BoolArray]:
    """Return masks of rows whose indicator `scale_design` spans, the smallest first."""
    cells = np.unique(hash_rows(scale_design), return_inverse=True)[1]
    cell_count = cells.max() + 1
    if cell_count <= scale_design.shape[1] and cell_count == np.linalg.matrix_rank(scale_design):
        smallest = np.bincount(cells).argsort(kind="stable")[:_MAX_SCALE_SUBSETS]
        return [cells == cell for cell in smallest if cell_count > 1]
    masks = []
    for column in scale_design.T:
        if len(values := np.unique(column)) == 2:
            masks += [column == value for value in values]
    return sorted(masks, key=np.count_nonzero)[:_MAX_SCALE_SUBSETS]
