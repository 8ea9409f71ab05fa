"""The column space of a scale design W: its basis, its leverages and the factors that it spans."""

from functools import cached_property

import numpy as np
import pandas as pd

from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.numerics.indicators import MIN_LARGE_FACTOR_COLUMNS, find_factors
from jeffreys_t.numerics.least_squares import invert_upper, multiply_in_blocks, update_r_factor
from jeffreys_t.utils.typing import FloatArray, IndexArray

_PROBE_SEED = 0x9E3779B97F4A7C15  # Not a seed from which a user would simulate a column.
_SPAN_TOLERANCE = 1e-6
_MIN_SINGULAR_VALUE = 1e-7  # Of a block of `basis`, whose entries are of order 1.


class ScaleSpace:
    """The span of `W` and the constant. A direction v in it sends σ_i to 0 where v_i > 0."""

    def __init__(self, W: FloatArray) -> None:
        self.W, self.n = W, len(W)
        columns = decompose_rank(np.column_stack([np.ones(self.n), W]), np.arange(self.n)).columns
        self.dimension, self._columns = len(columns), columns[1:] - 1

    @cached_property
    def basis(self) -> FloatArray:
        """Orthogonal columns with mean square 1, in which equal rows of W are equal."""
        centered = self.W[:, self._columns] - self.W[:, self._columns].mean(axis=0)
        return whiten_columns(np.column_stack([np.ones(self.n), centered]))

    @cached_property
    def leverages(self) -> FloatArray:
        return np.square(self.basis).sum(axis=1) / self.n

    @property
    def effective_row_count(self) -> float:
        """A lower bound on Σ|v| over the directions with max |v| = 1."""
        return float(1 / self.leverages.max())

    def project_indicator(self, indices: IndexArray) -> FloatArray:
        """Return the direction nearest to the indicator of the rows `indices`."""
        return self.basis @ self.basis[indices].sum(axis=0) / self.n

    @cached_property
    def factors(self) -> list[IndexArray]:
        """The level codes of the finest partitions of the rows whose indicators are directions."""
        columns = [codes for codes in self._column_codes.values() if self._is_spanned(codes)]
        factors, merged_indices = [], set()
        for start, cells in enumerate(columns):
            if start in merged_indices:
                continue
            for j, codes in enumerate(columns):
                if self._is_spanned(pairs := cells * (codes.max() + 1) + codes):
                    cells = pd.factorize(pairs)[0]
                    merged_indices.add(j)
            factors.append(cells)
        return factors

    @property
    def is_factor(self) -> bool:
        """Whether every direction is constant within the levels of one factor."""
        return self.dimension == 1 or any(c.max() + 1 == self.dimension for c in self.factors)

    @property
    def continuous_columns(self) -> list[FloatArray]:
        """The columns of W that are not functions of a spanned factor."""
        pairs = self._column_codes.items()
        return [self.W[:, j] for j, codes in pairs if not self._is_spanned(codes)]

    def certify_support_size(self, min_count: int) -> bool:
        """Try to prove that each direction is nonzero in `min_count` rows, by full-rank blocks."""
        block_size = self.n // min_count
        if block_size < self.dimension:
            return False
        order = np.lexsort(self.W.T)[: block_size * min_count]
        blocks = self.basis[order].reshape(block_size, min_count, -1).swapaxes(0, 1)
        return bool(np.linalg.svdvals(blocks).min() > _MIN_SINGULAR_VALUE)

    @cached_property
    def _column_codes(self) -> dict[int, IndexArray]:
        """The codes of the values of each column. A large factor has a single entry."""
        values: dict[int, np.ndarray] = {j: self.W[:, j] for j in self._columns.tolist()}
        for columns, level_indices in find_factors(self.W):
            if len(columns) >= MIN_LARGE_FACTOR_COLUMNS:
                values = {j: values[j] for j in values.keys() - set(columns.tolist())}
                values[columns[0]] = level_indices
        return {j: pd.factorize(values[j])[0] for j in sorted(values)}

    @cached_property
    def _random_residuals(self) -> FloatArray:
        """A random vector that is orthogonal to every direction, and almost surely to no other."""
        residuals = np.random.default_rng(_PROBE_SEED).standard_normal(self.n)
        return residuals - self.basis @ (residuals @ self.basis) / self.n

    def _is_spanned(self, codes: IndexArray) -> bool:
        """Return whether the indicator of each level in `codes` is a direction."""
        return bool(np.abs(np.bincount(codes, self._random_residuals)).max() < _SPAN_TOLERANCE)


def whiten_columns(A: FloatArray) -> FloatArray:
    """Transform the independent columns of `A` to orthogonal ones with mean square 1."""
    for _ in range(2):  # One pass loses orthogonality.
        R = update_r_factor(np.empty((0, A.shape[1])), A)
        A = multiply_in_blocks(A, invert_upper(R / np.sqrt(len(A))))
    return A


def split_levels(codes: IndexArray) -> list[IndexArray]:
    """Return the row indices of each level in `codes`."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
