"""Group-effect terms: the level and the covariates of each observation. Z is never dense."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from jeffreys_t.numerics.extremes import compute_robust_distances
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MAX_COVARIATE_DISTANCE = 100.0  # In median absolute deviations.


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """One term `(columns | factor)`: each level has q effects, normal with a common covariance.

    `(x || g)` is a term for each column, and `(1 | a/b)` is `(1 | a) + (1 | a:b)`.
    """

    factor: str
    column_names: tuple[str, ...]
    levels: pd.Index
    level_indices: IndexArray  # For each observation, its position in `levels`.
    covariates: FloatArray  # Of shape (n, q).

    @property
    def column_count(self) -> int:
        return len(self.column_names)

    @property
    def effect_count(self) -> int:
        return len(self.levels) * self.column_count

    def select_rows(self, rows: IndexArray | BoolArray | slice) -> Self:
        """Return the term for a subset of the observations, with all of its levels."""
        return replace(
            self, level_indices=self.level_indices[rows], covariates=self.covariates[rows]
        )

    def build_design(self) -> sparse.csr_array:
        """Return Z, whose column for a level and a covariate is level × q + covariate."""
        n, q = self.covariates.shape
        columns = self.level_indices[:, None] * q + np.arange(q)
        return sparse.csr_array(
            (self.covariates.ravel(), columns.ravel(), q * np.arange(n + 1)), (n, self.effect_count)
        )

    def compute_leverage_weights(self) -> FloatArray:
        """Return 1 for each row, or less if a covariate is extreme, as a fill value is."""
        distances = np.max([compute_robust_distances(z) for z in self.covariates.T], axis=0)
        return (_MAX_COVARIATE_DISTANCE / distances.clip(min=_MAX_COVARIATE_DISTANCE)) ** 4

    def compute_whitening(self, sqrt_weights: FloatArray) -> FloatArray:
        """Return the upper triangular R with RᵀR = Σ weight·zzᵀ/levels, which scales the prior.

        The weights include `compute_leverage_weights`, or one fill value would set that scale.
        """
        sqrt_weights = sqrt_weights * np.sqrt(self.compute_leverage_weights())
        R = np.linalg.qr(self.covariates * sqrt_weights[:, None], mode="r")
        return R * np.sign(R.diagonal())[:, None] / np.sqrt(len(self.levels))


def build_group_design(terms: Sequence[GroupTerm]) -> sparse.csr_array:
    """Return the Z of all `terms`, with its columns in the order of the draws "group_effects"."""
    return sparse.hstack([term.build_design() for term in terms], format="csr")


def list_sd_labels(terms: Sequence[GroupTerm]) -> list[str]:
    """Return a label for each entry of the draws "group_sd"."""
    return [f"sd({name} | {term.factor})" for term in terms for name in term.column_names]


def list_correlation_labels(terms: Sequence[GroupTerm]) -> list[str]:
    """Return a label for each entry of the draws "group_cor"."""
    return [
        f"cor({first}, {second} | {term.factor})"
        for term in terms
        for first, second in combinations(term.column_names, 2)
    ]


def split_covariance_roots(roots: Sequence[FloatArray]) -> tuple[FloatArray, FloatArray]:
    """Return "group_sd" and "group_cor" from each term's A, of shape (..., q, q), with Σ = AAᵀ."""
    sds = [np.linalg.norm(root, axis=-1) for root in roots]
    units = [root / sd[..., None] for root, sd in zip(roots, sds, strict=True)]
    correlations = [(u @ u.mT)[..., *np.triu_indices(u.shape[-1], 1)] for u in units]
    return np.concatenate(sds, axis=-1), np.concatenate(correlations, axis=-1)


def flatten_roots(roots: Sequence[FloatArray]) -> dict[str, FloatArray]:
    """Return the draws "group_root", the entries of each term's A, if a term is correlated.

    A correlation cannot replace them: it rounds to ±1 if a covariate is far from 0.
    """
    if all(root.shape[-1] == 1 for root in roots):
        return {}
    entries = [root.reshape(*root.shape[:-2], -1) for root in roots]
    return {"group_root": np.concatenate(entries, axis=-1)}


def iter_covariance_roots(
    terms: Sequence[GroupTerm], pooled: Mapping[str, FloatArray]
) -> Iterator[FloatArray]:
    """Yield each term's A, of shape (draws, q, q), from the `pooled` draws.

    Scalar terms, and files before format version 3, have no "group_root".
    """
    root_start = sd_start = pair_start = 0
    for q in (term.column_count for term in terms):
        if "group_root" in pooled:
            yield pooled["group_root"][:, root_start : root_start + q * q].reshape(-1, q, q)
        else:
            sd = pooled["group_sd"][:, sd_start : sd_start + q]
            correlation = np.tile(np.eye(q), (len(sd), 1, 1))
            for first, second in combinations(range(q), 2):
                correlation[:, second, first] = pooled["group_cor"][:, pair_start]
                pair_start += 1
            # Not Cholesky, which fails for a correlation that was rounded to ±1.
            values, vectors = np.linalg.eigh(correlation)
            yield sd[:, :, None] * vectors * np.sqrt(values.clip(0))[:, None]
        root_start, sd_start = root_start + q * q, sd_start + q
