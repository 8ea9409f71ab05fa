"""The rate at which the likelihood, integrated over β, grows along a direction of log σ."""

import math
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jeffreys_t.guard.exact_fit.standardization import Standardizer
from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.rank import RankDecomposition, select_greedy_basis
from jeffreys_t.guard.scale_model.scale_space import whiten_columns
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

_DIRECTION_TOLERANCE = 1e-9  # Relative to max |v|.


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
        standardizer, indices = self._standardizer, np.flatnonzero(self.observations.is_point)
        pairs = standardizer.design.pair_with_anchors(indices, standardizer.find_anchors(core))
        table, subspace = standardizer.build_contrasts(pairs), standardizer.solve_exact_fit(core)
        is_implied = subspace.mark_determined_rows(table) & subspace.mark_exact_rows(table)
        return np.union1d(core, pairs[is_implied, 0])

    def list_bases(self, indices: IndexArray) -> list[IndexArray]:
        """List the subsets of the rows `indices` that are a basis of X."""
        subsets = map(np.array, combinations(indices, self.rank))
        return [rows for rows in subsets if len(self._select_greedy_basis(rows)) == self.rank]

    @cached_property
    def _standardizer(self) -> Standardizer:
        observations, indices = self.observations, np.arange(self.observations.n)
        return Standardizer(observations, indices, self.decomposition, observations.absorption)

    @cached_property
    def _whitened_X(self) -> FloatArray:
        return whiten_columns(self._standardizer.full_table.X)

    def _select_greedy_basis(self, order: IndexArray) -> IndexArray:
        return select_greedy_basis(self._whitened_X, order, self.observations.absorption)
