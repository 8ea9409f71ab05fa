"""The exact fits of a sparse design [X Z], to float64 precision or to the recorded precision."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from jeffreys_t.guard.exact_fit.clusters import (
    MAX_FALSE_POSITIVE_RATE,
    NEGLIGIBLE_WIDTH,
    estimate_rounding_errors,
    find_cluster,
    fit_rows,
    is_rounded_exact_fit,
    is_within_errors,
    propose_clusters,
)
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.search import EXTREME_RESPONSE, compute_robust_fits
from jeffreys_t.guard.exact_fit.sparse_design import SparseDesign
from jeffreys_t.guard.exact_fit.sparse_search import (
    MAX_BORDER_RANK,
    backfit_robustly,
    confirm_exact_rows,
    find_exact_rows,
    sample_contrasts,
    subtract_level_modes,
)
from jeffreys_t.guard.exact_fit.subspace import Table
from jeffreys_t.guard.precision import estimate_storage_errors
from jeffreys_t.guard.rank import subsample_indices
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_SAMPLE_SIZE = 1000
# A cluster of a third of the rows holds 1 in 10 contrasts of two rows, and 1 in 30 of three.
_CONTRASTS_PER_MEMBER = (10, 30)
_MIN_EXCESS_COUNT = 5  # In a proposed cluster, beyond the rank and the rows near it by chance.
_WIDTH_FACTOR = 4  # The half-width of a proposed cluster, over its median residual.


def find_sparse_fits(
    projection: Projection,
    full_projection: Projection,
    seeds: Sequence[IndexArray],
    candidate_fits: Sequence[IndexArray],
    known_excess: int = 0,
) -> list[Projection]:
    """Return the projection of the rows of each exact fit found in `projection.design`.

    Parameters
    ----------
    full_projection
        That of the model with all its effects. A cluster as wide as its residuals is only a set
        of rows that share an effect which `projection` omits.
    seeds
        Sets of observations that X alone may fit exactly.
    candidate_fits
        Further sets of observations to test.
    known_excess
        The largest number of rows beyond its rank in an exact fit that the caller knows.
    """
    design, max_width = projection.design, np.abs(full_projection.residuals).mean() / _WIDTH_FACTOR
    seed_masks, masks = ([*map(design.mark_rows, sets)] for sets in (seeds, candidate_fits))
    results = [find_exact_rows(projection, [mask for mask in seed_masks if mask.any()])]
    results += [confirm_exact_rows(projection, mask) for mask in masks]
    fits = [fit for fit in results if fit]
    for indices in [*map(np.flatnonzero, masks), *_propose_clusters(projection, max_width)]:
        excess = max([known_excess, *(fit.excess for fit in fits)])
        if len(indices) > excess and (
            fit := _verify_cluster(projection, indices, max_width, excess)
        ):
            fits.append(fit)
    return fits


def _verify_cluster(
    projection: Projection, indices: IndexArray, max_width: float, known_excess: int
) -> Projection | None:
    """Return a fit at the recorded precision near rows `indices`, if it exceeds `known_excess`."""
    design = projection.design
    fit = partial(_fit_rows, projection, _estimate_response_errors(design, design.row_indices))
    cluster = find_cluster(fit, indices, 0)
    if cluster is None or cluster.half_width > max_width:
        return None
    members = Projection(design.select_rows(np.isin(np.arange(design.n), cluster.indices)))
    cluster = replace(cluster, rank=members.rank)
    if not cluster.is_significant(members.rank + known_excess):
        return None
    errors = _estimate_residual_errors(members.design)
    return members if is_rounded_exact_fit(cluster, errors) else None


def is_rounded_perfect_fit(projection: Projection, mask: BoolArray) -> bool:
    """Test whether the rows in `mask` are fitted to their recorded precision, unlike the others."""
    design = projection.design.select_rows(mask)
    if mask.all() or not design.observations.is_point[design.row_indices].all():
        return False
    subset = Projection(design)
    distances = np.abs(subset.residuals)
    width, background = distances.max(), np.median(np.abs(projection.residuals[~mask]))
    return (
        width < NEGLIGIBLE_WIDTH * background
        and (width / background) ** subset.excess < MAX_FALSE_POSITIVE_RATE
        and is_within_errors(distances, _estimate_residual_errors(design), subset.rank)
    )


def _propose_clusters(projection: Projection, max_width: float) -> Iterator[IndexArray]:
    """Yield the rows near a robust fit of the contrasts, with the modal effects of each level."""
    design, rng = projection.design, np.random.default_rng(0)
    sample = subsample_indices(np.arange(design.n), _SAMPLE_SIZE)
    response_error = np.median(_estimate_response_errors(design, design.row_indices[sample]))
    if _WIDTH_FACTOR * response_error > max_width:
        return
    if projection.border_rank > MAX_BORDER_RANK:
        residuals, A = backfit_robustly(projection), np.empty((design.n, 0))
        values = residuals[sample, None]
    else:
        residuals = design.table.y
        A, values = sample_contrasts(projection, rng)
    if len(values) <= 2 * values.shape[1]:
        return
    # Rounding errors can cancel, so a smaller residual is no evidence of a narrower cluster.
    error_bounds = np.zeros(values.shape)
    error_bounds[:, -1] = response_error
    table = Table(values, _WIDTH_FACTOR * (error_bounds + np.median(design.tolerances)))
    bounded = table.equilibrate_rows()  # A miscoded predictor would determine the robust fits.
    factor, fits = design.factors[0], compute_robust_fits(bounded)
    proposals = (propose_clusters(bounded, fits, len(values) // k) for k in _CONTRASTS_PER_MEMBER)
    for indices in chain.from_iterable(proposals):
        beta, distances = fit_rows(table, indices)
        width = _WIDTH_FACTOR * float(np.median(distances[indices]))
        if width > max_width:
            continue
        if factor.covariates.shape[1] > 1:  # A slope through two rows amplifies their errors.
            width = min(_WIDTH_FACTOR * width, max_width)
        distances = np.abs(subtract_level_modes(factor, residuals - A @ beta, width))
        near_count, nearby_count = np.searchsorted(np.sort(distances), [width, 3 * width])
        if near_count - projection.rank >= nearby_count - near_count + _MIN_EXCESS_COUNT:
            yield np.flatnonzero(distances < width)


def _fit_rows(
    projection: Projection, response_errors: FloatArray, indices: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """As `clusters.fit_rows`, with no β. A row that only adds to the rank has a typical error."""
    design = projection.design
    indices = indices[np.abs(design.table.y[indices]) < EXTREME_RESPONSE]
    distances = np.abs(projection.extrapolate_fit(indices))
    return np.empty(0), np.maximum(distances, np.maximum(response_errors, design.tolerances) / 2)


def _estimate_response_errors(design: SparseDesign, row_indices: IndexArray) -> FloatArray:
    with np.errstate(all="ignore"):
        errors, _ = estimate_storage_errors(design.observations.y[row_indices])
    return errors / design.response_spread


def _estimate_residual_errors(design: SparseDesign) -> FloatArray:
    """Bound the residuals that rounding leaves, for slopes of 1 in standardized units."""
    observations, indices = design.observations, design.row_indices
    X = observations.absorption.other_X if observations.absorption else observations.X
    columns = np.hstack([X[indices], *(term.covariates[indices] for term in observations.groups)])
    spreads = columns.std(axis=0)
    slopes = design.response_spread / np.where(spreads > 0, spreads, np.inf)
    errors = estimate_rounding_errors(observations.y[indices], columns, slopes)
    return errors / design.response_spread + design.tolerances
