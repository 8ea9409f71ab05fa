"""A design [X Z] in which Z, for group effects and large fixed factors, is stored by level."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jeffreys_t.guard.exact_fit.points import PointRows
from jeffreys_t.guard.exact_fit.standardization import Standardizer
from jeffreys_t.guard.exact_fit.subspace import Table
from jeffreys_t.guard.rank import RankDecomposition, decompose_rank
from jeffreys_t.numerics.indicators import find_factors, find_first_rows
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MAX_SORT_COLUMNS = 4
# In spreads of the response. It covers the rounding error of the elimination.
_MIN_TOLERANCE = 1e-10
_ERROR_BOUND_FACTOR = 8

# Sorted pairs of a term's index and the index of one of its columns.
type ColumnSet = tuple[tuple[int, int], ...]


class EffectBlock(NamedTuple):
    """The columns of Z that share one grouping factor."""

    level_indices: IndexArray
    level_count: int
    covariates: FloatArray  # Of shape (n, q).
    is_fixed: bool = False  # Whether the columns are those of a factor in X.

    @classmethod
    def from_fixed_factor(cls, level_indices: IndexArray) -> EffectBlock:
        """Return the block with a fixed intercept for each level."""
        level_count = int(level_indices.max(initial=0)) + 1
        return cls(level_indices, level_count, np.ones((len(level_indices), 1)), is_fixed=True)

    @property
    def effect_count(self) -> int:
        return self.level_count * self.covariates.shape[1]

    def sum_by_level(self, values: FloatArray) -> FloatArray:
        """Return, for each row, the sum of `values` over its level."""
        return np.bincount(self.level_indices, values, self.level_count)[self.level_indices]

    def build_matrix(self) -> sparse.csr_array:
        """Return these columns of Z."""
        n, q = self.covariates.shape
        columns = self.level_indices[:, None] * q + np.arange(q)
        return sparse.csr_array(
            (self.covariates.ravel(), columns.ravel(), q * np.arange(n + 1)), (n, self.effect_count)
        )


@dataclass(frozen=True, eq=False)
class SparseDesign:
    """The rows `row_indices` of `observations`: standardized [X y], and Z as `factors`.

    An absorbed factor of X is one of `factors`, and its columns are not in `table`.
    """

    observations: Observations
    row_indices: IndexArray
    table: Table
    response_spread: float  # The unit of `table.y`.
    factors: tuple[EffectBlock, ...] = ()  # The one with the most effects is first.

    @classmethod
    def from_observations(
        cls, observations: Observations, decomposition: RankDecomposition
    ) -> Self:
        """Return the design without Z, with the rows sorted so that their order has no effect."""
        keys = [observations.adjusted_response, *observations.X.T[-_MAX_SORT_COLUMNS:]]
        for term in observations.groups:
            keys += [term.covariates[:, -1], term.level_indices]
        if absorption := observations.absorption:
            keys.append(absorption.level_indices)
        indices = np.lexsort(keys)
        standardizer = Standardizer(observations, indices, decomposition, absorption)
        return cls(
            observations, indices, standardizer.build_table(indices), standardizer.spread[-1]
        )

    @classmethod
    def from_points(cls, points: PointRows) -> Self:
        """Return the design of `points`, whose Z has the absorbed factor and X's other factors."""
        standardizer, indices = points.standardizer, points.indices
        X = standardizer.design.other_X[:, standardizer.columns]
        others = [factor for factor in find_factors(X) if len(factor.columns) > 1]
        levels = [standardizer.design.level_indices, *(factor.level_indices for factor in others)]
        factors = tuple(EffectBlock.from_fixed_factor(codes[indices]) for codes in levels)
        columns = [j for factor in others for j in factor.columns]
        table = standardizer.full_table[indices].delete_columns(columns).add_constant()
        return cls(points.observations, indices, table, standardizer.spread[-1], factors)

    @property
    def n(self) -> int:
        return len(self.row_indices)

    @cached_property
    def tolerances(self) -> FloatArray:
        """The largest residual of each row that is zero to rounding error."""
        return _MIN_TOLERANCE + _ERROR_BOUND_FACTOR * self.table.error_bounds.sum(axis=1)

    def mark_rows(self, row_indices: IndexArray) -> BoolArray:
        """Return the mask of this design's rows that are among the observations `row_indices`."""
        return np.isin(self.row_indices, row_indices)

    def select_columns(self, columns: ColumnSet) -> Self:
        """Return the design whose Z has `columns`."""
        terms = self.observations.groups
        covariates: dict[int, list[FloatArray]] = {}
        for k, j in columns:
            levels = terms[k].level_indices
            first = next(i for i, t in enumerate(terms) if np.array_equal(t.level_indices, levels))
            covariates.setdefault(first, []).append(terms[k].covariates[:, j])
        factors, error_bounds = [], self.table.error_bounds.copy()
        for k, values in covariates.items():
            table = self._standardize_covariates(np.stack(values, axis=1))
            error_bounds[:, -1] += table.error_bounds.sum(axis=1)
            level_indices = terms[k].level_indices[self.row_indices]
            factors.append(EffectBlock(level_indices, len(terms[k].levels), table.values))
        if absorption := self.observations.absorption:
            factors.append(
                EffectBlock.from_fixed_factor(absorption.level_indices[self.row_indices])
            )
        factors.sort(key=lambda factor: -factor.effect_count)
        return replace(self, table=Table(self.table.values, error_bounds), factors=tuple(factors))

    def _standardize_covariates(self, Z: FloatArray) -> Table:
        """Read the covariates `Z` of one factor as X is read. The table has no response."""
        indices = self.row_indices
        if np.isin(Z, (0, 1)).all():
            return Table(Z[indices], np.zeros((self.n, 0)))
        observations = replace(self.observations, X=Z)
        table = Standardizer(observations, indices, decompose_rank(Z, indices)).build_table(indices)
        return Table(np.ascontiguousarray(table.X), table.error_bounds[:, :-1])

    def select_rows(self, mask: BoolArray) -> Self:
        """Return the design of the rows in `mask`, which has an entry for each row of this one."""
        if mask.all():
            return self
        indices = np.flatnonzero(mask)
        factors = tuple(
            f._replace(level_indices=f.level_indices[indices], covariates=f.covariates[indices])
            for f in self.factors
        )
        return replace(
            self, row_indices=self.row_indices[indices], table=self.table[indices], factors=factors
        )

    def drop_fixed_factor(self) -> Self:
        """Return the design whose `factors` are only those of the group effects."""
        return replace(self, factors=tuple(f for f in self.factors if not f.is_fixed))

    def compute_fixed_residuals(self, mask: BoolArray) -> FloatArray:
        """Return the residuals of all rows at the β that fits the rows in `mask` without Z."""
        values = self.table.values
        if absorption := self.observations.absorption:
            levels = absorption.level_indices[self.row_indices]
            order = np.argsort(~mask, kind="stable")
            values = values - values[find_first_rows(levels, order, absorption.level_count)[levels]]
        X, y = values[:, :-1], values[:, -1]
        return y - X @ np.linalg.lstsq(X[mask], y[mask])[0]

    def build_matrix(self, first_factor: int = 0) -> sparse.csr_array:
        """Return [X Z], without the factors before the index `first_factor`."""
        blocks = [factor.build_matrix() for factor in self.factors[first_factor:]]
        return sparse.hstack([sparse.csr_array(self.table.X), *blocks], format="csr")
