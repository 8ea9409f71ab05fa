"""X as sparse indicators Z of levels and a few dense columns D, so that Xβ = Zα + Dδ.

The two parts overlap: each factor has a column of Z for its reference level too, and D starts with
a shift of all levels. A flat prior on (α, δ) is flat on β, and the likelihood is constant along the
redundant directions, so a Markov chain in (α, δ) gives draws of β. It mixes better for them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from jeffreys_t.numerics.indicators import Factor, find_constant_combination
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import BoolArray, FloatArray

_MIN_SPARSE_LEVELS = 20  # A smaller factor is cheaper as dense columns.
MAX_RARE_ROWS = 30  # A level with more rows is nearly normal, and needs no update of its own.
_BACKFITTING_PASSES = 12
_MAX_CONTRACTION = 0.5  # Of the error of backfitting in one pass, as of a Gibbs sweep.


@dataclass(frozen=True, eq=False)
class LevelDesign:
    """Z = X·`level_map`, and D = X·`dense_map`."""

    sparse_factors: list[sparse.csc_array]  # The leading columns of Z, which D leaves out.
    levels: sparse.csc_array  # Z: those factors, then the other columns that are mostly 0.
    level_map: sparse.csc_array
    dense: FloatArray
    dense_map: sparse.csc_array

    @classmethod
    def from_observations(cls, observations: Observations) -> Self:
        """Make the largest factor sparse, and other large ones that are nearly orthogonal to it."""
        factors, p = observations.factors, observations.p
        constant = find_constant_combination(observations.X, factors)
        sparse_parts: list[tuple[sparse.csc_array, sparse.csc_array]] = []
        rare_parts, is_dense = [], np.ones(p, dtype=bool)
        for factor in factors:
            levels, level_map = _encode_levels(factor, constant, p)
            if not sparse_parts or (
                len(factor.columns) >= _MIN_SPARSE_LEVELS
                and _measure_contraction([*(Z for Z, _ in sparse_parts), levels]) < _MAX_CONTRACTION
            ):
                sparse_parts.append((levels, level_map))
                is_dense[factor.columns] = False
            else:
                is_rare = np.diff(levels.indptr) <= MAX_RARE_ROWS
                rare_parts.append((levels[:, is_rare], level_map[:, is_rare]))
        if constant is None:
            shift = sparse_parts[0][1].sum(axis=1)
        else:
            shift = constant
            is_dense[np.flatnonzero(constant)[0]] = False
        identity = sparse.eye_array(p, format="csc")
        dense_map = sparse.hstack([sparse.csc_array(shift[:, None]), identity[:, is_dense]], "csc")
        X, used = observations.X, np.flatnonzero(shift)
        others = np.setdiff1d(
            np.flatnonzero(is_dense), np.concatenate([f.columns for f in factors])
        )
        rare = others[np.count_nonzero(X[:, others], axis=0) <= MAX_RARE_ROWS]
        rare_parts.append((sparse.csc_array(X[:, rare]), identity[:, rare]))
        dense = np.column_stack([X[:, used] @ shift[used], X[:, is_dense]])
        parts = zip(*sparse_parts, *rare_parts, strict=True)
        levels, level_map = (sparse.hstack(part, "csc") for part in parts)
        return cls([Z for Z, _ in sparse_parts], levels, level_map, dense, dense_map)

    @cached_property
    def is_rare(self) -> BoolArray:
        """The mask of the columns of D that are also columns of Z."""
        return np.count_nonzero(self.dense, axis=0) <= MAX_RARE_ROWS

    def regress_on_levels(self, columns: FloatArray, weights: FloatArray) -> FloatArray:
        """Return C such that `columns` − Z·C is nearly orthogonal to the sparse factors."""
        factors, residuals = self.sparse_factors, columns.copy()
        passes = _BACKFITTING_PASSES if len(factors) > 1 else 1
        total = np.sum([_backfit_once(factors, residuals, weights) for _ in range(passes)], axis=0)
        return np.pad(total, ((0, self.levels.shape[1] - len(total)), (0, 0)))

    def map_to_coefficients(self, effects: FloatArray, dense: FloatArray) -> FloatArray:
        """Return β for each row of `effects` (α) and of `dense` (δ)."""
        return (self.level_map @ effects.T + self.dense_map @ dense.T).T


def _encode_levels(
    factor: Factor, constant: FloatArray | None, p: int
) -> tuple[sparse.csc_array, sparse.csc_array]:
    """Return the columns of Z and of `level_map`, with the reference level if X spans that."""
    columns, level_indices = factor
    levels = sparse.eye_array(len(columns) + 1, format="csr")[level_indices].tocsc()
    level_map = sparse.eye_array(p, format="csc")[:, columns]
    if constant is None or level_indices.max() < len(columns):
        return levels[:, :-1], level_map
    reference = sparse.csc_array((constant - level_map.sum(axis=1))[:, None])
    return levels, sparse.hstack([level_map, reference], "csc")


def _backfit_once(
    factors: list[sparse.csc_array], residuals: FloatArray, weights: FloatArray
) -> FloatArray:
    """Subtract the weighted means of each factor's levels from `residuals`, and return them."""
    means = []
    for Z in factors:
        means.append(Z.T @ (weights[:, None] * residuals) / (Z.T @ weights)[:, None])
        residuals -= Z @ means[-1]
    return np.vstack(means)


def _measure_contraction(factors: list[sparse.csc_array]) -> float:
    """Return the rate of backfitting, by power iteration: 0 for balanced factors, 1 for nested."""
    rng, weights = np.random.default_rng(0), np.ones(factors[0].shape[0])
    error = np.sum([Z @ rng.standard_normal((Z.shape[1], 1)) for Z in factors], axis=0)
    norms = []
    for _ in range(_BACKFITTING_PASSES):
        _backfit_once(factors, error, weights)
        norms.append(np.linalg.norm(error))
    has_converged = norms[-1] < 1e-6 * len(weights) ** 0.5
    return 0.0 if has_converged else float(norms[-1] / norms[-2])
