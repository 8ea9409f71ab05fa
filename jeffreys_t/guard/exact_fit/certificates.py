"""Upper bounds on the size of an exact fit, for data too large to enumerate every hyperplane."""

import numpy as np
import pandas as pd

from jeffreys_t.guard.exact_fit.points import PointRows, hash_rows
from jeffreys_t.guard.exact_fit.search import enumerate_hyperplanes, estimate_enumeration_cost
from jeffreys_t.guard.precision import ULPS
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.utils.typing import FloatArray, IndexArray

# A sample of this many distinct rows of X beyond its rank shows that the cells are too small.
_MAX_DISTINCT_EXCESS = 50


def certify_by_cells(points: PointRows, max_count: int) -> bool:
    """Try to prove that no hyperplane fits more than `max_count` of `points`.

    A cell is a group of equal rows of X. It has one fitted value, so a hyperplane fits at most
    the rows with its most frequent response.
    """
    X, sample = points.observations.compact_X, points.decomposition.spanning_indices
    if len(np.unique(hash_rows(X[sample]))) == len(sample) > points.rank + _MAX_DISTINCT_EXCESS:
        return False
    cells, cell_hashes = pd.factorize(points.x_hashes)
    if len(cell_hashes) > max_count:
        return False
    representatives = np.empty(len(cell_hashes), np.intp)
    representatives[cells] = points.indices
    for row_slice in iter_row_slices(points.n, X.shape[1]):
        if (X[points.indices[row_slice]] != X[representatives[cells[row_slice]]]).any():
            return False  # A hash collision.
    errors = ULPS * points.standardizer.get_response(points.indices)[1]
    return count_modal_responses(cells, points.y, errors) <= max_count


def count_modal_responses(cells: IndexArray, y: FloatArray, errors: FloatArray) -> int:
    """Count the rows whose `y` is the most frequent in their cell, to within `errors`."""
    order = np.lexsort([y, cells])
    cells, y, errors = cells[order], y[order], errors[order]
    is_new_cell = np.append(True, cells[1:] != cells[:-1])
    is_new_value = is_new_cell | np.append(True, np.diff(y) > errors[1:] + errors[:-1])
    run_lengths = np.diff(np.flatnonzero(is_new_value), append=len(y))
    return int(np.maximum.reduceat(run_lengths, np.flatnonzero(is_new_cell[is_new_value])).sum())


def certify_by_blocks(
    points: PointRows, max_count: int, rounded_ties: list[IndexArray], budget: int
) -> bool:
    """Try to prove that no hyperplane fits more than `max_count` of `points`, within `budget`.

    The bound is the sum of the largest exact fits of disjoint blocks. Enumeration cannot detect
    the rows of `rounded_ties`, so they are counted separately.
    """
    max_block_count = min(max_count, points.n // 2) // max(points.rank, 1)
    for block_count in (max_block_count, max_block_count * 2 // 3, max_block_count // 3):
        block_size = -(-points.n // max(block_count, 1))
        budget -= block_count * estimate_enumeration_cost(block_size, points.rank)
        if block_count < 2 or budget < 0:
            break
        indices, table = points.all_shuffled
        tie_masks = [np.isin(indices, tie) for tie in rounded_ties]
        bound = block_count * points.rank
        for k in range(block_count):
            counts = [mask[k::block_count].sum() for mask in tie_masks]
            counts.append(enumerate_hyperplanes(table[k::block_count]).counts.max())
            bound += int(max(counts)) - points.rank
            if bound > max_count:
                break
        else:
            return True
    return False
