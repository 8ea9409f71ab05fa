"""The likelihood of an observation, with the effects of its levels integrated out.

An observation in a small level largely determines that level's effects, so importance sampling
cannot remove it. Integrating the effects out first leaves weights that vary little between draws.
The integral is along one line, the direction in which the observation moves the effects under
normal errors. Any direction that does not depend on the effects gives a valid estimate.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jeffreys_t.numerics.row_statistics import compute_log_mean_exp
from jeffreys_t.posterior_distribution.location_scale import LocationScale
from jeffreys_t.posterior_distribution.pointwise import StandardizedResiduals, compute_residuals
from jeffreys_t.posterior_distribution.sampled import build_stratified_uniforms
from jeffreys_t.utils.typing import FloatArray, IndexArray

# An observation's smallest level is integrated out, and any other up to the first size.
_SMALL_LEVEL_SIZE, _MAX_LEVEL_SIZE = 8, 100
# The quadrature is importance sampling from Cauchy proposals, at equally spaced quantiles.
_NODES_PER_PROPOSAL, _PROPOSAL_INFLATION, _MAX_ROW_PROPOSALS = 12, 1.5, 4
_RELATIVE_RIDGE = 1e-12


@dataclass(frozen=True, eq=False)
class LevelIntegrator:
    """Integrates over the effects of one observation's levels, under each draw of `model`."""

    model: LocationScale

    @cached_property
    def level_sizes(self) -> FloatArray:
        """The row count of each row's level, by (term, row); ∞ where the term does not enter."""
        sizes = []
        for term in self.model.spec.observations.groups:
            row_counts = np.bincount(term.level_indices)[term.level_indices]
            sizes.append(np.where(term.covariates.any(axis=1), row_counts, np.inf))
        return np.array(sizes)

    def compute_log_likelihood(self, row_index: int) -> FloatArray:
        """Return the integrated log likelihood of the observation `row_index` under each draw."""
        sizes, groups = self.level_sizes[:, row_index], self.model.spec.observations.groups
        max_size = np.clip(sizes.min(), _SMALL_LEVEL_SIZE, _MAX_LEVEL_SIZE)
        if not (term_indices := np.flatnonzero(sizes <= max_size)).size:
            return compute_residuals(self.model, np.array([row_index])).compute_log_likelihood()[0]
        levels = [groups[k].level_indices for k in term_indices]
        members = np.flatnonzero(np.any([x == x[row_index] for x in levels], axis=0))
        members = np.append(row_index, members[members != row_index])
        residuals = compute_residuals(self.model, members)
        slopes, prior_mean = self._compute_line(residuals, term_indices)
        nodes, log_weights = _build_quadrature(residuals.z, slopes, prior_mean, self._unit_nodes)
        log_terms = log_weights - np.square(nodes - prior_mean) / 2
        for k in range(1, len(members)):
            log_terms += residuals.compute_shifted_log_likelihood(k, slopes[k] * nodes)
        with_row = log_terms + residuals.compute_shifted_log_likelihood(0, slopes[0] * nodes)
        return compute_log_mean_exp(with_row.T) - compute_log_mean_exp(log_terms.T)

    def _compute_line(
        self, residuals: StandardizedResiduals, term_indices: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the decrease of each residual per unit of t, and the prior mean of t.

        t is the distance along the line from the drawn effects, and has a prior SD of 1.
        """
        designs, scores = [], []
        for k in term_indices:
            term, draws = residuals.observations.groups[k], self.model.term_draws[k]
            level = term.level_indices[0]
            covariates = term.covariates * (term.level_indices == level)[:, None]
            designs.append(covariates @ draws.covariance_root)
            scores.append(np.matvec(self._inverse_roots[k], draws.effects[level].T))
        design = np.concatenate(designs, axis=2) * residuals.inverse_scale.T[:, :, None]
        information = design[:, 1:].mT @ design[:, 1:]
        diagonal = 1 + _RELATIVE_RIDGE * np.linalg.trace(information)
        precision = information + diagonal[:, None, None] * np.eye(design.shape[2])
        direction = np.linalg.solve(precision, design[:, 0, :, None])[:, :, 0]
        direction /= np.linalg.norm(direction, axis=1, keepdims=True)
        return np.matvec(design, direction).T, -np.vecdot(np.hstack(scores), direction)

    @cached_property
    def _inverse_roots(self) -> list[FloatArray]:
        return [np.linalg.pinv(draws.covariance_root) for draws in self.model.term_draws]

    @cached_property
    def _unit_nodes(self) -> FloatArray:
        """Standard Cauchy quantiles. Their offset varies by draw, so that errors average out."""
        offsets = build_stratified_uniforms(self.model.draws.size)
        uniforms = (np.arange(_NODES_PER_PROPOSAL)[:, None] + offsets) / _NODES_PER_PROPOSAL
        return np.tan(np.pi * (uniforms - 0.5))


def _build_quadrature(
    z: FloatArray, slopes: FloatArray, prior_mean: FloatArray, unit_nodes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return nodes in t and their log weights up to a constant, with the shape (nodes, draws).

    Heavy tails can put a mode at the prior mean, at a single row or at the draw itself. Light tails
    put it at the least-squares value, with or without the first row. Each gets a proposal.
    """
    row_subsets = [slice(None), slice(1, None), slice(0)]
    row_subsets += [slice(k, k + 1) for k in range(min(len(z), _MAX_ROW_PROPOSALS))]
    precisions = [1 + np.square(slopes[subset]).sum(axis=0) for subset in row_subsets]
    centers = [
        (prior_mean + (slopes[subset] * z[subset]).sum(axis=0)) / precision
        for subset, precision in zip(row_subsets, precisions, strict=True)
    ]
    centers.append(np.zeros(len(prior_mean)))
    widths = _PROPOSAL_INFLATION / np.sqrt([*precisions, precisions[0]])
    proposals = list(zip(centers, widths, strict=True))
    nodes = np.vstack([center + width * unit_nodes for center, width in proposals])
    density = sum(width / (width**2 + np.square(nodes - center)) for center, width in proposals)
    return nodes, -np.log(density)
