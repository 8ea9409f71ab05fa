"""The search for ties when X has an absorbed factor, whose intercepts each fit a modal residual."""

import numpy as np
import pandas as pd

from jeffreys_t.guard.exact_fit.points import PointRows
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.sparse_design import SparseDesign
from jeffreys_t.guard.exact_fit.sparse_fits import find_sparse_fits
from jeffreys_t.guard.exact_fit.sparse_search import (
    confirm_exact_rows,
    search_coefficients,
    subtract_level_modes,
)
from jeffreys_t.guard.rank import select_greedy_basis, subsample_indices
from jeffreys_t.utils.typing import IndexArray

_REFINEMENT_SAMPLE_SIZE, _REFINEMENT_BUDGET = 800, 4_000_000
_MAX_REFINEMENTS, _MAX_REFINED_COLUMNS = 4, 120


def find_factor_ties(points: PointRows, candidate_fits: tuple[IndexArray, ...]) -> list[IndexArray]:
    """Return the rows of each tie found by the search that group effects use, or by duplicates."""
    projection, standardizer = Projection(SparseDesign.from_points(points)), points.standardizer
    fits = find_sparse_fits(projection, projection, points.response_groups, candidate_fits)
    if fits and 0 < len(standardizer.columns) <= _MAX_REFINED_COLUMNS:
        fits[0] = _refine_fit(points, projection, fits[0])
    ties = [fit.design.row_indices for fit in fits]
    groups = points.find_duplicates(3 * points.rank) if points.response_groups else []
    max_excess = max((fit.excess for fit in fits), default=0)
    if sum(len(group) - 1 for group in groups[: points.rank]) > max_excess:
        # One hyperplane fits all groups of identical rows whose rows of X are independent.
        X, first_rows = standardizer.full_table.X, np.array([group[0] for group in groups])
        basis = set(select_greedy_basis(X, first_rows, standardizer.absorption).tolist())
        ties.append(np.concatenate([group for group in groups if group[0] in basis]))
    return ties


def _refine_fit(points: PointRows, projection: Projection, fit: Projection) -> Projection:
    """Alternate a search of the contrasts with the rows of `fit`, and the modal step."""
    standardizer, indices, design = points.standardizer, points.indices, projection.design
    rows, tolerance = standardizer.full_table[indices], float(np.median(design.tolerances))
    sample = subsample_indices(indices, _REFINEMENT_SAMPLE_SIZE)
    sample = pd.unique(np.append(sample, points.decomposition.spanning_indices))
    for _ in range(_MAX_REFINEMENTS):
        previous, members = fit, fit.design.row_indices
        anchors = standardizer.design.find_anchors(np.append(members, indices))
        pairs = standardizer.design.pair_with_anchors(sample, anchors)
        table, seed = standardizer.build_contrasts(pairs), np.isin(pairs[:, 0], members)
        for beta in search_coefficients(table, [np.flatnonzero(seed)], _REFINEMENT_BUDGET):
            residuals = subtract_level_modes(design.factors[0], rows.y - rows.X @ beta, tolerance)
            mask = np.abs(residuals) <= tolerance
            if mask.sum() > fit.design.n and (larger := confirm_exact_rows(projection, mask)):
                fit = larger if larger.excess > fit.excess else fit
        if fit is previous:
            break
    return fit
