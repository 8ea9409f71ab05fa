"""Select the sets of group-effect columns in which to search for exact fits."""

from collections.abc import Callable
from itertools import combinations, groupby

from jeffreys_t.guard.exact_fit.sparse_design import ColumnSet

# All sets are searched if there are few, or if their number times the row count is small.
_MAX_ENUMERATED_SETS, _MAX_ENUMERATED_ROWS = 16, 2000
_MAX_GREEDY_SETS = 40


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
        # Making every improving change at once saves a round for each.
        improving = {c for c, s in zip(columns, neighbors, strict=True) if scores[s] > scores[best]}
        combined = tuple(sorted({*best} ^ improving))
        scores[combined] = score_columns(combined)
    return list(scores)
