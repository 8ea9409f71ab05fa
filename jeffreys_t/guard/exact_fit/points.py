"""The point observations of a data set, and the repeated values among them."""

from functools import cached_property

import numpy as np
import pandas as pd

from jeffreys_t.guard.exact_fit.standardization import Standardizer, round_to_grid
from jeffreys_t.guard.exact_fit.subspace import Table
from jeffreys_t.guard.rank import RankDecomposition
from jeffreys_t.numerics.factor_design import FactorDesign
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_SORT_COLUMNS = 8
_MAX_RESPONSE_GROUPS = 3
_HASH_MULTIPLIER = 0x5851F42D4C957F2D  # That of Knuth's MMIX generator.


class PointRows:
    """The rows `indices` of `observations`, whose rank decomposition is `decomposition`."""

    def __init__(
        self,
        observations: Observations,
        indices: IndexArray,
        decomposition: RankDecomposition,
        absorption: FactorDesign | None = None,
    ) -> None:
        self.observations, self.indices, self.decomposition = observations, indices, decomposition
        self.n, self.rank = len(indices), decomposition.rank
        self.standardizer = Standardizer(observations, indices, decomposition, absorption)

    def shuffle_rows(self, indices: IndexArray) -> tuple[IndexArray, Table]:
        """Return `indices` in a pseudorandom order that depends only on values, and their table."""
        columns = self.decomposition.columns[:_MAX_SORT_COLUMNS]
        keys = [
            *self.observations.X[indices][:, columns].T,
            self.standardizer.get_response(indices)[0],
        ]
        shuffled = np.random.default_rng(0).permutation(indices[np.lexsort(keys)])
        return shuffled, self.standardizer.build_table(shuffled).equilibrate_rows()

    @cached_property
    def all_shuffled(self) -> tuple[IndexArray, Table]:
        return self.shuffle_rows(self.indices)

    @cached_property
    def y(self) -> FloatArray:
        """The responses less their offsets, rounded to their grid if they have one."""
        y, magnitudes = self.standardizer.get_response(self.indices)
        step = self.standardizer.steps[-1]
        return round_to_grid(y, magnitudes, step)[0] if step else y

    @cached_property
    def response_groups(self) -> list[IndexArray]:
        """The rows that share each of the most frequent repeated responses."""
        y = np.sort(self.y)
        repeated, counts = np.unique(y[1:][y[1:] == y[:-1]], return_counts=True)
        most_frequent = repeated[np.argsort(-counts, kind="stable")[:_MAX_RESPONSE_GROUPS]]
        return [self.indices[self.y == value] for value in most_frequent]

    @property
    def has_discrete_response(self) -> bool:
        return bool(self.response_groups or self.standardizer.steps[-1] > 0)

    @cached_property
    def x_hashes(self) -> IndexArray:
        """A hash of each row of X."""
        X, hashes = self.observations.compact_X, np.empty(self.n, np.int64)
        for row_slice in iter_row_slices(self.n, X.shape[1]):
            hashes[row_slice] = hash_rows(X[self.indices[row_slice]])
        return hashes

    @cached_property
    def duplicate_pairs(self) -> IndexArray:
        """Two rows of each group in `find_duplicates`, concatenated."""
        groups = self.find_duplicates(3 * self.rank) if self.response_groups else []
        return np.array([group[:2] for group in groups], np.intp).ravel()

    def find_duplicates(self, max_count: int) -> list[IndexArray]:
        """Return up to `max_count` groups of identical rows of [X y], largest first."""
        keys = 31 * self.x_hashes + hash_rows(self.y[:, None])
        order = keys.argsort()
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        _, first, counts = np.unique(keys[order[repeats]], return_index=True, return_counts=True)
        # Equal counts are ordered by position in `indices`, because the hash depends on the units.
        first_positions = np.minimum.reduceat(np.minimum(order[repeats], order[repeats + 1]), first)
        largest = np.lexsort([first_positions, -counts])
        starts = repeats[first[largest]]
        stops = starts + counts[largest] + 1
        # A hyperplane fits at most one of the groups that share a row of X.
        groups = np.flatnonzero(~pd.Index(self.x_hashes[order[starts]]).duplicated())
        return [self.indices[order[starts[k] : stops[k]]] for k in groups[:max_count]]


def hash_rows(values: FloatArray) -> IndexArray:
    """Return a 64-bit hash of each row of `values`."""
    bits = (values + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
    return (bits ^ (bits >> 31)) @ np.cumprod(np.full(values.shape[1], _HASH_MULTIPLIER))
