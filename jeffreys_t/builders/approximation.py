"""Initial values for a model that is improper under flat priors, and so has no mode search."""

import numpy as np
from scipy import linalg

from jeffreys_t.sampling.approximation import GroupApproximation, LaplaceApproximation
from jeffreys_t.specification.group_terms import list_correlation_labels
from jeffreys_t.specification.regression_spec import RegressionSpec

_RIDGE = 1e-6  # It is relative to a column's norm, and leaves unidentified directions wide.
_INITIAL_NU_EXCESS = 4.0


def approximate_by_least_squares(spec: RegressionSpec) -> LaplaceApproximation:
    """Return a ridge fit with a constant scale and no group effects, for any rank of X."""
    observations, sqrt_weights = spec.observations, spec.observations.sqrt_weights
    X, y = observations.X * sqrt_weights[:, None], observations.adjusted_response * sqrt_weights
    inverse = _invert_ridge_factor(X)
    beta = inverse @ (inverse.T @ (X.T @ y))
    sigma = float(np.median(np.abs(y - X @ beta)) or y.std() or 1)
    W = observations.scale_design
    W = np.ones((observations.n, 1)) if W is None else W
    scale_inverse = _invert_ridge_factor(W)
    approximation = LaplaceApproximation(
        beta=beta,
        sigma=sigma,
        nu=min(spec.nu_prior.lower + _INITIAL_NU_EXCESS, spec.nu_prior.upper),
        skew=0.0,
        log_sigma=scale_inverse @ (scale_inverse.T @ W.sum(axis=0)) * np.log(sigma),
        beta_factor=sigma * inverse,
        log_sigma_factor=scale_inverse,
        is_multimodal=False,
    )
    if not (groups := observations.groups):
        return approximation
    parameters = {
        "group_sd": np.concatenate([sigma / np.abs(t.covariates).max(axis=0) for t in groups]),
        "group_cor": np.zeros(len(list_correlation_labels(groups))),
        "group_effects": np.zeros(sum(term.effect_count for term in groups)),
    }
    return GroupApproximation(**vars(approximation), parameters=parameters)


def _invert_ridge_factor(matrix: np.ndarray) -> np.ndarray:
    """Return R⁻¹, where RᵀR is `matrix`ᵀ·`matrix` plus a small ridge."""
    norms = np.linalg.norm(matrix, axis=0)
    ridge = np.diag(_RIDGE * np.where(norms > 0, norms, 1))
    R = np.linalg.qr(np.vstack([matrix, ridge]), mode="r")
    return linalg.solve_triangular(R, np.eye(len(R)))
