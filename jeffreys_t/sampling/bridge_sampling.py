"""The normalizing constant of a density from its draws, by bridge sampling (Meng & Wong 1996)."""

import math

import numpy as np
from scipy.special import expit, logsumexp

from jeffreys_t.numerics.diagnostics import compute_diagnostics
from jeffreys_t.numerics.multivariate_t import fit_multivariate_t
from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.nuts import NutsRun
from jeffreys_t.utils.typing import FloatArray, IndexArray

_CLUSTER_DF, _PROPOSAL_DF_PER_DIMENSION = 4, 10
_MIN_DRAWS_PER_DIMENSION = 5  # In a cluster.
_BRACKET_MARGIN = 50


def estimate_log_constant(
    density: CompiledCallback, run: NutsRun, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the log constant and its Monte Carlo error, with a proposal fitted to early draws."""
    from scipy.stats import multivariate_t

    split = run.positions.shape[1] // 4
    training, held_out = (
        run.positions[:, :split].reshape(-1, density.dimension),
        run.positions[:, split:],
    )
    # The coordinates are nearly independent, and their correlations would mostly be noise.
    proposal = multivariate_t(
        training.mean(axis=0),
        np.diag(training.var(axis=0)),
        df=_PROPOSAL_DF_PER_DIMENSION * density.dimension,
    )
    proposed = proposal.rvs(held_out[..., 0].size, random_state=rng)
    at_draws = proposal.logpdf(held_out.reshape(proposed.shape)).reshape(held_out.shape[:2])
    return _solve_bridge_equation(
        run.log_densities[:, split:] - at_draws, density(proposed)[0] - proposal.logpdf(proposed)
    )


def estimate_by_clusters(
    target: TargetDensity, positions: FloatArray, labels: IndexArray, rng: np.random.Generator
) -> tuple[float, float]:
    """As `estimate_log_constant`, for untransformed `positions`, with a t for each of `labels`."""
    from scipy.stats import multivariate_t

    split, d = positions.shape[1] // 4, target.continuous_dimension
    training, held_out = np.concatenate(positions[:, :split]), np.concatenate(positions[:, split:])
    labels = labels[:, :split].ravel()
    large_labels = np.flatnonzero(np.bincount(labels) > _MIN_DRAWS_PER_DIMENSION * d)
    clusters = [training[labels == k, :d] for k in large_labels] or [training[:, :d]]
    weights = np.array([len(cluster) for cluster in clusters]) / sum(map(len, clusters))
    components = [fit_multivariate_t(cluster, _CLUSTER_DF) for cluster in clusters]
    standard = multivariate_t(np.zeros(d), df=_CLUSTER_DF)
    sizes = rng.multinomial(len(held_out), weights)
    proposed = np.vstack(
        [
            location + standard.rvs(size, random_state=rng).reshape(size, d) @ factor.T
            for (location, factor), size in zip(components, sizes, strict=True)
        ]
    )
    if target.atoms:  # Proposed from the prior, whose probabilities cancel in the ratio.
        u = rng.choice(
            np.log(target.atoms.values), len(held_out), p=np.exp(target.atoms.log_probabilities)
        )
        proposed = np.column_stack([proposed, u])

    def compute_log_ratios(values: FloatArray) -> FloatArray:
        terms = [
            standard.logpdf(np.linalg.solve(factor, (values[:, :d] - location).T).T)
            - np.linalg.slogdet(factor)[1]
            for location, factor in components
        ]
        return target.density(values)[0] - logsumexp(terms, axis=0, b=weights[:, None])

    at_draws = compute_log_ratios(held_out).reshape(len(positions), -1)
    return _solve_bridge_equation(at_draws, compute_log_ratios(proposed))


def _solve_bridge_equation(at_draws: FloatArray, at_proposals: FloatArray) -> tuple[float, float]:
    """Solve from log(density/proposal) at the draws (chain, draw) and at as many proposals."""
    from scipy.optimize import brentq

    def compute_imbalance(estimate: float) -> float:
        return expit(at_proposals - estimate).mean() - expit(estimate - at_draws).mean()

    estimate = brentq(
        compute_imbalance, at_draws.min() - _BRACKET_MARGIN, at_draws.max() + _BRACKET_MARGIN
    )
    from_draws, from_proposals = expit(estimate - at_draws), expit(at_proposals - estimate)
    variance = from_draws.var() / compute_diagnostics(from_draws[None])[0, 0]
    variance += from_proposals.var() / at_proposals.size
    return estimate, math.sqrt(variance) / from_draws.mean()
