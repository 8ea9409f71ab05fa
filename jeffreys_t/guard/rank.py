"""The rank of a subset of the rows of X, relative to the rounding error of each column."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import qr
from scipy.linalg.lapack import dtrtri

from jeffreys_t.guard.precision import compute_means, estimate_inherited_errors
from jeffreys_t.numerics.factor_design import FactorDesign
from jeffreys_t.numerics.least_squares import compute_r_factor, iter_row_slices
from jeffreys_t.utils.typing import FloatArray, IndexArray

# A combination of columns is zero if it cancels to this fraction of the magnitude of its terms.
_RANK_TOLERANCE = 2e-14
# Below this condition number, no error inherited from centering can hide a dependency.
_MAX_SAFE_CONDITION = 1e5
_MAX_SORTED_ROW_COUNT = 20_000  # Beyond this, unordered memory access costs more than the search.
_EXTRA_SAMPLE_SIZE = 100  # Rows in the initial sample, in addition to two per column.
_GRID_SAMPLE_SIZE = 100
_PROJECTION_TOLERANCE = 100 * _RANK_TOLERANCE
INDEPENDENCE_TOLERANCE = 1e-9  # Of a standardized row of X, relative to its norm.
_BLOCK_SIZE = 64
_MAX_BLOCK_CANCELLATION = 100


@dataclass(frozen=True)
class RankDecomposition:
    """The row space and the null space of a subset of the rows of X."""

    spanning_indices: IndexArray  # A small subset of the rows that spans the row space.
    columns: IndexArray  # Those that are independent of earlier ones. Absorbed columns come first.
    null_space: FloatArray  # Shape (p, p − rank): a null vector for each dependent column.

    @property
    def rank(self) -> int:
        return len(self.columns)


def subsample_indices(indices: IndexArray, max_count: int) -> IndexArray:
    """Select at most `max_count` of `indices` without replacement, using a fixed seed."""
    if len(indices) <= max_count:
        return indices
    return indices[
        np.random.default_rng(0).choice(len(indices), max_count, replace=False, shuffle=False)
    ]


def sort_rows(X: FloatArray, y: FloatArray) -> IndexArray:
    """Order the row indices by value, so that samples do not depend on row order or on units."""
    if not 0 < len(y) <= _MAX_SORTED_ROW_COUNT:
        return np.arange(len(y))
    values = np.column_stack([X, y])
    values -= values.min(axis=0)
    weights = np.random.default_rng(0).uniform(1, 2, values.shape[1])
    return np.lexsort([y, (values / _compute_column_scales(values) * weights).sum(axis=1)])


def decompose_rank(
    X: FloatArray, indices: IndexArray, absorption: FactorDesign | None = None
) -> RankDecomposition:
    """Decompose `X[indices]`, by contrasts within levels if `X` has an `absorption`."""
    if absorption is None:
        return _decompose_rows(X, indices, indices[:0])
    assert absorption.transform is not None
    anchors, other_X = absorption.find_anchors(indices), absorption.other_X
    pairs = absorption.pair_with_anchors(indices, anchors)
    # A random sample would miss the small levels of another factor.
    seeds = (other_X != 0)[pairs[:, 0]].argmax(axis=0) if len(pairs) else pairs[:, 0]
    row_anchors = anchors[absorption.level_indices]
    within = _decompose_rows(other_X, pairs[:, 0], pairs[seeds, 0], row_anchors)
    is_present, other_columns = anchors >= 0, absorption.other_columns
    columns = np.append(absorption.level_columns[is_present], other_columns[within.columns])
    # Each null vector of the contrasts has the intercepts that cancel it in the anchors.
    anchor_X, transform = other_X[anchors] * is_present[:, None], absorption.transform
    vectors = transform @ np.vstack([-anchor_X @ within.null_space, within.null_space])
    sizes = np.abs(within.null_space)
    magnitudes = abs(transform) @ np.vstack([np.abs(anchor_X) @ sizes, sizes])
    vectors[np.abs(vectors) <= _PROJECTION_TOLERANCE * magnitudes] = 0
    absent_levels = np.flatnonzero(~is_present)
    dependent_columns = np.append(
        absorption.level_columns[absent_levels], np.delete(other_columns, within.columns)
    )
    null_space = np.hstack([transform[:, absent_levels].toarray(), vectors])
    return RankDecomposition(
        np.append(anchors[is_present], within.spanning_indices),
        np.sort(columns),
        null_space.take(dependent_columns.argsort(), axis=1),
    )


def _decompose_rows(
    X: FloatArray, indices: IndexArray, seeds: IndexArray, anchors: IndexArray | None = None
) -> RankDecomposition:
    """Extend a sample of `indices`, with `seeds`, until its null space is that of all `indices`.

    If `anchors` is given, row i stands for `X[i] - X[anchors[i]]`.
    """
    sample = subsample_indices(indices, 2 * X.shape[1] + _EXTRA_SAMPLE_SIZE)
    decomposition = _decompose_sample(X, pd.unique(np.append(sample, seeds)), anchors)
    while decomposition.null_space.size and len(decomposition.spanning_indices) < len(indices):
        new_indices = _find_independent_rows(X, indices, anchors, decomposition.null_space)
        sample = pd.unique(np.append(decomposition.spanning_indices, new_indices))
        if len(sample) == len(decomposition.spanning_indices):
            break
        extended = _decompose_sample(X, sample, anchors)
        if extended.rank <= decomposition.rank:
            break
        decomposition = extended
    return decomposition


def complete_basis(
    X: FloatArray,
    indices: IndexArray,
    full: RankDecomposition,
    absorption: FactorDesign | None = None,
) -> IndexArray:
    """Return a minimal set of rows that raises the rank of `X[indices]` to `full.rank`."""
    added = indices[:0]
    if absorption is not None:
        anchors = absorption.find_anchors(full.spanning_indices)
        added = anchors[(anchors >= 0) & (absorption.find_anchors(indices) < 0)]
        indices = np.append(indices, added)
    partial = decompose_rank(X, indices, absorption)
    if partial.rank >= full.rank:
        return added
    candidates = full.spanning_indices[~np.isin(full.spanning_indices, indices)]
    projections = project_rows(X[candidates], partial.null_space)
    order = sort_by_pivoting(projections[:, projections.any(axis=0)])
    return np.append(added, candidates[order[: full.rank - partial.rank]])


def select_greedy_basis(
    X: FloatArray, order: IndexArray, absorption: FactorDesign | None = None
) -> IndexArray:
    """Return each row in `order` that is linearly independent of those before it.

    `X` has independent, standardized columns, without those of the factor in `absorption`.
    """
    if absorption is None:
        return _select_greedy_rows(X, order)
    anchors = absorption.find_anchors(order)
    rows = absorption.pair_with_anchors(order, anchors)[:, 0]
    selected = _select_greedy_rows(X, rows, anchors[absorption.level_indices])
    return np.append(anchors[anchors >= 0], selected)


def _select_greedy_rows(
    X: FloatArray, order: IndexArray, anchors: IndexArray | None = None
) -> IndexArray:
    basis: list[int] = []
    null_space, start, block_size = np.eye(X.shape[1]), 0, _BLOCK_SIZE
    while null_space.size and start < len(order):
        indices = order[start : start + block_size]
        values, magnitudes = _select_rows(X, indices, anchors)
        norms = np.linalg.norm(magnitudes, axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
        projections = values / norms @ null_space
        start, block_size = start + block_size, min(2 * block_size, _BLOCK_SIZE**2)
        while (
            is_independent := np.linalg.norm(projections, axis=1) > INDEPENDENCE_TOLERANCE
        ).any():
            indices, projections = indices[is_independent], projections[is_independent]
            basis.append(indices[0])
            # A Householder reflection maps the new row to the first axis, which is then dropped.
            normal = projections[0] / np.linalg.norm(projections[0])
            normal[0] += math.copysign(1, normal[0])
            null_space, projections = (
                A[:, 1:] - np.outer(A @ normal, normal[1:] / abs(normal[0]))
                for A in (null_space, projections[1:])
            )
            indices, block_size = indices[1:], _BLOCK_SIZE
    return np.array(basis, np.intp)


def project_rows(X: FloatArray, directions: FloatArray) -> FloatArray:
    """Return X·`directions`, with rounding error set to 0 and each column scaled to at most 1."""
    is_used = directions.any(axis=1)
    X, directions = X.compress(is_used, axis=1), directions[is_used]
    projections = X @ directions
    projections[np.abs(projections) <= _PROJECTION_TOLERANCE * (np.abs(X) @ np.abs(directions))] = 0
    return projections / _compute_column_scales(projections)


def sort_by_pivoting(A: FloatArray) -> IndexArray:
    """Return the row indices of `A` in QR pivot order: a well-conditioned basis comes first."""
    return qr(A.T, mode="r", pivoting=True, check_finite=False)[1].astype(np.intp)


def _compute_column_scales(A: FloatArray) -> FloatArray:
    max_magnitudes = np.abs(A).max(axis=0, initial=0)
    return np.where(max_magnitudes > 0, max_magnitudes, 1)


def _select_rows(
    X: FloatArray, indices: IndexArray, anchors: IndexArray | None
) -> tuple[FloatArray, FloatArray]:
    """Return the rows `indices`, less any `anchors`, and the magnitudes that set their errors."""
    values = X[indices]
    if anchors is None:
        return values, np.abs(values)
    anchor_values = X[anchors[indices]]
    return values - anchor_values, np.abs(values) + np.abs(anchor_values)


def _decompose_sample(
    X: FloatArray, indices: IndexArray, anchors: IndexArray | None
) -> RankDecomposition:
    p = X.shape[1]
    full_rank = RankDecomposition(indices, np.arange(p), np.empty((p, 0)))
    if not p:
        return full_rank
    values, magnitudes = _select_rows(X, indices, anchors)
    scales = _compute_column_scales(magnitudes)
    norms = np.linalg.norm(magnitudes / scales, axis=0).clip(min=1)
    R = compute_r_factor(values / scales, np.ones(len(indices))) / norms
    is_invertible = len(R) == p and np.abs(R.diagonal()).min() > _RANK_TOLERANCE
    if is_invertible and np.abs(dtrtri(R)[0]).max() < _MAX_SAFE_CONDITION:
        return full_rank
    sample = X[subsample_indices(np.arange(len(X)), _GRID_SAMPLE_SIZE)]
    _, errors = estimate_inherited_errors(sample, compute_means(X))
    relative_errors = errors * np.sqrt(np.count_nonzero(magnitudes, axis=0)) / (scales * norms)
    columns, null_space = _orthogonalize_columns(R, _RANK_TOLERANCE + relative_errors)
    return RankDecomposition(indices, columns, null_space / (scales * norms)[:, None])


def _orthogonalize_columns(R: FloatArray, tolerances: FloatArray) -> tuple[IndexArray, FloatArray]:
    """Run Gram–Schmidt on the columns of `R`; return independent columns and a null space.

    Columns are processed from the left, so the later of two duplicates is reported as dependent.
    """
    row_count, p = R.shape
    # Each row holds a vector, and then its coefficients in the columns of `R`.
    vectors, basis = np.hstack([R.T, np.eye(p)]), np.empty((min(p, row_count), row_count + p))
    squared_norms, is_independent, k = np.zeros(p), np.zeros(p, bool), 0

    def remove_projections(values: FloatArray, orthonormal: FloatArray) -> None:
        for _ in range(2):  # One pass loses orthogonality.
            values -= (values[..., :row_count] @ orthonormal[:, :row_count].T) @ orthonormal

    nonzero_columns = np.flatnonzero(R.any(axis=0))
    for start in range(0, len(nonzero_columns), _BLOCK_SIZE):
        columns, first = nonzero_columns[start : start + _BLOCK_SIZE], k
        block = vectors[columns]
        remove_projections(block, basis[:k])
        for j, vector in zip(columns, block, strict=True):
            residual, coefficients = vector[:row_count], vector[row_count:]
            min_norm = np.linalg.norm(residual) / _MAX_BLOCK_CANCELLATION
            remove_projections(vector, basis[first:k])
            error_bound = tolerances @ np.abs(coefficients)
            if first and error_bound < np.linalg.norm(residual) < min_norm:
                remove_projections(vector, basis[:k])
            if (norm := np.linalg.norm(residual)) > error_bound and k < len(basis):
                basis[k], is_independent[j] = vector / norm, True
                squared_norms += basis[k, row_count:] ** 2
                k += 1
            else:  # Zero the coefficients whose contribution is within the error bound.
                coefficients[np.abs(coefficients) <= error_bound * np.sqrt(squared_norms)] = 0
        vectors[columns] = block
    return np.flatnonzero(is_independent), vectors[~is_independent, row_count:].T


def _find_independent_rows(
    X: FloatArray, indices: IndexArray, anchors: IndexArray | None, null_space: FloatArray
) -> IndexArray:
    """Return, for each column of `null_space`, any row with the largest relative projection."""
    max_ratios, best_indices = np.zeros(null_space.shape[1]), np.zeros(null_space.shape[1], np.intp)
    is_used = null_space.any(axis=1)
    null_space, sizes = null_space[is_used], np.abs(null_space[is_used])
    for row_slice in iter_row_slices(len(indices), X.shape[1]):
        values, magnitudes = _select_rows(X, indices[row_slice], anchors)
        magnitudes = magnitudes[:, is_used] @ sizes
        ratios = np.abs(values[:, is_used] @ null_space) / np.where(magnitudes > 0, magnitudes, 1)
        block_max = ratios.max(axis=0)
        best_indices = np.where(
            block_max > max_ratios, indices[row_slice][ratios.argmax(axis=0)], best_indices
        )
        max_ratios = np.maximum(block_max, max_ratios)
    return best_indices[max_ratios > 0]
