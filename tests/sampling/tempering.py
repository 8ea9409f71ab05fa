"""Parallel tempering with differential-evolution moves, independent of the package."""

import numpy as np
from scipy import special

from tests.quadrature import compute_log_jeffreys


def sample_by_tempering(X, y, nu_min, sweeps, rng, walkers=32, min_power=0.2):
    """Return draws of (β, log σ, log(ν − nu_min)), of shape (walker, draw, p + 2)."""
    (n, p), powers = X.shape, np.geomspace(1, min_power, 8)[:, None]

    def compute_log_terms(x):
        nu = nu_min + np.exp(x[..., -1].clip(-20, 12))
        z = (y - x[..., :p] @ X.T) / np.exp(x[..., p : p + 1].clip(-60, 60))
        likelihood = -n * (special.betaln(nu / 2, 0.5) + np.log(nu) / 2 + x[..., p])
        likelihood -= (nu + 1) / 2 * np.log1p(z * z / nu[..., None]).sum(axis=-1)
        is_inside = (x[..., -1] > -20) & (x[..., -1] < 12) & (np.abs(x[..., p]) < 60)
        return likelihood, np.where(is_inside, compute_log_jeffreys(nu) + x[..., -1], -np.inf)

    subsets = [rng.permutation(n)[: p + 2] for _ in range(len(powers) * walkers)]
    beta = np.array([np.linalg.lstsq(X[rows], y[rows])[0] for rows in subsets])
    scale = np.log(np.median(np.abs(y - beta @ X.T), axis=1))
    x = np.column_stack([beta, scale, rng.normal(size=len(beta))]).reshape(len(powers), walkers, -1)
    likelihood, prior = compute_log_terms(x)
    half, draws = walkers // 2, []
    for sweep in range(sweeps):
        active, others = (slice(half), slice(half, None))[:: (-1) ** sweep]
        pool = x[:, others]
        jump = pool[:, rng.permutation(half)] - pool[:, rng.permutation(half)]
        trial = x[:, active] + jump * rng.choice([1, 0.6, 0.3, 0.1], (len(powers), half, 1))
        new_likelihood, new_prior = compute_log_terms(trial)
        log_ratio = powers * (new_likelihood - likelihood[:, active]) + new_prior - prior[:, active]
        is_accepted = log_ratio > np.log(rng.random(log_ratio.shape))
        for state, new in ((x, trial), (likelihood, new_likelihood), (prior, new_prior)):
            state[:, active][is_accepted] = new[is_accepted]
        cold, hot = slice(sweep // 2 % 2, -1, 2), slice(sweep // 2 % 2 + 1, None, 2)
        log_ratio = (powers[cold] - powers[hot]) * (likelihood[hot] - likelihood[cold])
        is_swapped = log_ratio > np.log(rng.random(log_ratio.shape))
        for state in (x, likelihood, prior):
            state[cold][is_swapped], state[hot][is_swapped] = (
                state[hot][is_swapped],
                state[cold][is_swapped],
            )
        draws.append(x[0].copy())
    return np.stack(draws[sweeps // 4 :], axis=1)
