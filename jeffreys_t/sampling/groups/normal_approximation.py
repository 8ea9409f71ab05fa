"""The normal approximation of each row's likelihood, and the transport map that it defines."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.groups.layout import PRIMARY, SEPARATE
from jeffreys_t.sampling.groups.target import GroupTarget
from jeffreys_t.sampling.groups.transport import (
    BlockArguments,
    SeparateArguments,
    evaluate_block_map,
    evaluate_separate_map,
)
from jeffreys_t.utils.typing import FloatArray

_MIN_CURVATURE = 0.01  # The unit is the curvature of a row with a small residual.
_MIN_LEVEL_CORRECTION = 0.3
_SOLVER_TOLERANCE = 1e-6
_MAX_SOLVER_STEPS = 300
_MAX_DIRECTIONS = 12  # Each separate term gets at most this many.


class RowApproximation(NamedTuple):
    """A row's log likelihood is about (hη − wη²/2)/ρ², with η as in `GroupTarget.design`."""

    w: FloatArray
    h: FloatArray


def fit_row_approximation(
    target: GroupTarget, density: CompiledCallback, positions: FloatArray
) -> RowApproximation:
    """Regress each row's score on its linear predictor over the pilot `positions` of `density`.

    For a nearly normal predictor the slope is the mean curvature, by Stein's identity.
    """
    n, log_rho = target.observations.n, target.layout.log_rho
    sums, origin, vector_sum = np.zeros((4, n)), None, np.zeros(target.layout.dimension)
    for chunk in iter_row_slices(len(positions), n, 2**20):
        records = target.record_evaluations(density, positions[chunk], has_rows=True)
        predictors = (target.design @ records.vectors.T).T
        origin = predictors[0].copy() if origin is None else origin
        predictors -= origin
        scores = records.scores * np.exp(2 * records.vectors[:, log_rho, None])
        sums += [x.sum(axis=0) for x in (predictors, scores, predictors**2, predictors * scores)]
        vector_sum += records.vectors.sum(axis=0)
    mean, score, square, product = sums / len(positions)
    variances, vector = (square - mean**2).clip(min=1e-300), vector_sum / len(positions)
    raw = (mean * score - product) / variances
    relative_scales = target.compute_row_scales(vector)
    # An outlier with an extreme covariate would otherwise hold most of the map's information.
    spreads = np.maximum(relative_scales**2, variances * np.exp(-2 * vector[log_rho]))
    w = np.maximum(raw, _MIN_CURVATURE / spreads)
    # Outliers have a negative curvature. Leaving it out would make their levels too narrow.
    groups = target.observations.groups
    primary = next(t for t, s in zip(groups, target.layout.terms, strict=True) if s.role == PRIMARY)
    totals = [np.bincount(primary.level_indices, x)[primary.level_indices] for x in (raw, w)]
    w *= (totals[0] / totals[1]).clip(min=_MIN_LEVEL_CORRECTION)
    return RowApproximation(w, w * (origin + mean) + score)


def build_transport_map(
    target: GroupTarget, rows: RowApproximation, reference: FloatArray
) -> CompiledCallback:
    """Return the density with z in place of the effects.

    Only the map of separate factors depends on the hyperparameters in the vector `reference`.
    """
    layout, design = target.layout, target.design
    weighted = sparse.csr_array(
        (design.data * np.repeat(rows.w, np.diff(design.indptr)), design.indices, design.indptr),
        design.shape,
    )
    gram, linear = (design.T @ weighted).tocsr(), design.T @ rows.h
    products = gram.tocoo()
    (i, j), values = products.coords, products.data
    start, primary_start, b = layout.border.start, layout.border.stop, layout.border_count
    m = next(term.level_count for term in layout.terms if term.role == PRIMARY)
    q = (layout.dimension - primary_start) // m

    level_products, by_border = np.zeros((q, q, m)), np.zeros((b + q * m, b + 1))
    at = (i >= primary_start) & (j >= primary_start)
    column, level = np.divmod(i[at] - primary_start, m)
    level_products[column, (j[at] - primary_start) // m, level] = values[at]
    at = (i >= start) & (j >= start) & (j < primary_start)
    by_border[i[at] - start, j[at] - start], by_border[:, b] = values[at], linear[start:]
    at = (i >= start) & (j < start)
    block = BlockArguments(
        inner=target.density,
        sizes=np.array([layout.log_rho, target.observations.p], dtype=float),
        terms=layout.tabulate_terms(),
        level_products=level_products,
        cross_products=np.ascontiguousarray(by_border[b:].reshape(q, m, b + 1).mT),
        border_products=by_border[:b],
        coupling=np.array([i[at] - start, j[at], values[at]], dtype=float),
    )
    density = CompiledCallback(evaluate_block_map, layout.dimension, block)
    if not layout.has_separate_effects:
        return density
    separate = _approximate_separate_effects(target, gram, linear, reference)
    rho_index = np.array([layout.log_rho], dtype=float)
    arguments = SeparateArguments(density, rho_index, layout.tabulate_terms(SEPARATE), *separate)
    return CompiledCallback(evaluate_separate_map, layout.dimension, arguments)


def _approximate_separate_effects(
    target: GroupTarget, gram: sparse.csr_array, linear: FloatArray, reference: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the last four `SeparateArguments`, from the joint normal at `reference`."""
    from scipy.sparse.linalg import cg

    layout, first = target.layout, target.layout.separate.start
    gram, linear = gram[first:, first:], linear[first:]
    count, primary_start = layout.separate.stop - first, layout.border.stop - first
    # `inverses` holds each M⁻¹, and `conditional` the prior precision of each column.
    inverses, conditional = {}, np.zeros(layout.dimension)
    inverses[layout.coefficients.start] = sparse.csr_array((target.observations.p,) * 2)
    for term in layout.terms:
        inverse = np.linalg.inv(reference[term.factor].reshape(term.column_count, -1))
        inverses[term.effect_start] = sparse.kron(
            inverse, sparse.eye_array(term.level_count), "csr"
        )
        conditional[term.effects] = np.repeat(inverse.diagonal() ** 2, term.level_count)
    prior_root = sparse.block_diag([inverses[start] for start in sorted(inverses)], "csr")
    precision = gram + prior_root.T @ prior_root
    diagonal = precision.diagonal()
    preconditioner = sparse.diags_array(1 / diagonal)

    def solve_normal_equations(right_side: FloatArray) -> FloatArray:
        padded = np.pad(right_side, (0, len(linear) - len(right_side)))
        options = {"rtol": _SOLVER_TOLERANCE, "maxiter": _MAX_SOLVER_STEPS, "M": preconditioner}
        return cg(precision, padded, **options)[0][:count]

    explained = gram[:count, primary_start:].power(2) @ (1 / diagonal[primary_start:])
    precisions = (gram.diagonal()[:count] - explained).clip(min=0)
    sds = (precisions + conditional[layout.separate]) ** -0.5

    # `standardization` inverts the linear part of the map: z = standardization·u.
    separate = [term for term in layout.terms if term.role == SEPARATE]
    inverse_M = sparse.block_diag([inverses[term.effect_start] for term in separate], "csr")
    to_deviation = sparse.diags_array(conditional[layout.separate] ** -0.5) @ inverse_M
    to_prior_mean = sparse.eye_array(count) - to_deviation
    standardization = (
        sparse.diags_array(1 / sds) @ to_deviation
        + sparse.diags_array(sds * precisions) @ to_prior_mean
    )

    # What a factor's levels span of X is confounded with β, and so is wider than the diagonal says.
    p = target.observations.p
    mixes = (
        np.eye(p)
        if p <= _MAX_DIRECTIONS
        else np.linalg.svd(gram[:count, count : count + p].toarray(), full_matrices=False)[2][
            :_MAX_DIRECTIONS
        ]
    )
    confounded = standardization @ np.transpose(
        [solve_normal_equations(np.append(np.zeros(count), mix)) for mix in mixes]
    )
    blocks_by_term = [
        confounded[term.effects.start - first : term.effects.stop - first] for term in separate
    ]
    basis = block_diag(*(np.linalg.qr(block)[0] for block in blocks_by_term)).T
    combinations = basis @ standardization
    covariance = np.array([solve_normal_equations(row) for row in combinations]) @ combinations.T
    variances, rotation = np.linalg.eigh((covariance + covariance.T) / 2)
    means = solve_normal_equations(linear)
    linear_terms = precisions * means + inverse_M @ means * conditional[layout.separate] ** 0.5
    return precisions, linear_terms, rotation.T @ basis, np.sqrt(variances.clip(min=1))
