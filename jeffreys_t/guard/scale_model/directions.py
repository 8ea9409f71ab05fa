"""The rate at which the likelihood, integrated over β, grows along a direction of log σ."""

import math
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jeffreys_t.guard.exact_fit.contrasts import Contrasts
from jeffreys_t.guard.exact_fit.standardization import Standardizer, Table
from jeffreys_t.guard.exact_fit.subspace import AffineSubspace
from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.rank import RankDecomposition, select_greedy_basis, subsample_indices
from jeffreys_t.guard.scale_model.scale_space import whiten_columns
from jeffreys_t.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

_DIRECTION_TOLERANCE = 1e-9  # Relative to max |v|.
_SUBSPACE_SAMPLE_SIZE = 500


class DirectionResult(NamedTuple):
    """A singularity, and the greedy basis of X that determines it."""

    singularity: Singularity
    core_basis: IndexArray  # Of the exactly fitted rows that were given.
    completion: IndexArray  # The other rows of the basis, which a hyperplane can fit too.


class DirectionEvaluator:
    """Evaluates directions for `observations`, whose X has the rank `decomposition`."""

    def __init__(
        self, observations: Observations, decomposition: RankDecomposition, beta_is_proper: bool
    ) -> None:
        self.observations, self.decomposition = observations, decomposition
        self.rank, self.beta_is_proper = decomposition.rank, beta_is_proper
        sides = observations.censored
        # A censored observation's probability does not vanish as its σ goes to infinity.
        self.growth_costs = np.ones(observations.n) if sides is None else 1.0 * (sides == 0)

    def evaluate_direction(self, core: IndexArray, direction: FloatArray) -> DirectionResult:
        """Evaluate `direction` at a hyperplane that fits the point observations `core`.

        A rounded or censored row counts as violated unless it completes the basis, so the
        threshold is a lower bound if there are any.
        """
        v = direction / np.abs(direction).max()
        v[np.abs(v) < _DIRECTION_TOLERANCE] = 0
        order = np.argsort(-v, kind="stable")
        is_fitted = np.zeros(len(v), bool)
        is_fitted[core] = v[core] > 0
        basis = self._select_greedy_basis(np.append(order[is_fitted[order]], order))
        core_basis, completion = basis[is_fitted[basis]], basis[~is_fitted[basis]]
        positive, negative = v.clip(min=0), (-v).clip(min=0)
        rate = v[is_fitted].sum() - v[core_basis].sum() - self.growth_costs @ negative
        if not self.beta_is_proper:  # β spreads in the directions that only growing rows constrain.
            rate += negative[completion].sum()
        is_fitted[completion] = v[completion] > 0
        violation_count = float(positive[~is_fitted].sum())
        tolerance = _DIRECTION_TOLERANCE * np.abs(v).sum()
        if violation_count > 0:
            threshold = float(rate / violation_count) if rate > tolerance else 0.0
        else:
            threshold = math.inf if rate > -tolerance else 0.0
        singularity = Singularity(
            threshold,
            violation_count,
            exact_fit_indices=np.flatnonzero(is_fitted),
            shrinking_indices=np.flatnonzero(v > 0),
            diverging_indices=np.flatnonzero(v < 0),
        )
        return DirectionResult(singularity, core_basis, completion)

    def extend_exact_fit(self, core: IndexArray) -> IndexArray:
        """Return `core` and the point observations on every hyperplane that fits it."""
        if not self.rank:
            return core
        if contrasts := self._contrasts:
            indices = np.flatnonzero(self.observations.is_point)
            pairs = contrasts.absorption.pair_with_anchors(indices, contrasts.find_anchors(core))
            indices, table = pairs[:, 0], contrasts.build_table(pairs)
            subspace = contrasts.solve_exact_fit(core)
        else:
            indices, table = np.arange(self.observations.n), self._table
            sample = subsample_indices(core, 20 * self.rank + _SUBSPACE_SAMPLE_SIZE)
            subspace = AffineSubspace(table[sample])
        is_fitted = np.zeros(self.observations.n, bool)
        is_fitted[indices] = subspace.mark_determined_rows(table) & subspace.mark_exact_rows(table)
        is_fitted &= self.observations.is_point
        is_fitted[core] = True
        return np.flatnonzero(is_fitted)

    def list_bases(self, indices: IndexArray) -> list[IndexArray]:
        """List the subsets of the rows `indices` that are a basis of X."""
        subsets = map(np.array, combinations(indices, self.rank))
        return [rows for rows in subsets if len(self._select_greedy_basis(rows)) == self.rank]

    @cached_property
    def _contrasts(self) -> Contrasts | None:
        if self.observations.absorption is None:
            return None
        return Contrasts(self.observations, np.arange(self.observations.n), self.decomposition)

    @cached_property
    def _table(self) -> Table:
        """Every observation, without the columns of an absorbed factor."""
        if self._contrasts:
            return self._contrasts.row_table
        indices = np.arange(self.observations.n)
        return Standardizer(self.observations, indices, self.decomposition).build_table(indices)

    @cached_property
    def _whitened_X(self) -> FloatArray:
        return whiten_columns(self._table.X)

    def _select_greedy_basis(self, order: IndexArray) -> IndexArray:
        return select_greedy_basis(self._whitened_X, order, self.observations.absorption)
