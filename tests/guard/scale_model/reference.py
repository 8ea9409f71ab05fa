"""Scale models for the guard's tests, and their ν* by exhaustive search."""

import math
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from tests.guard.cases import build_observations


def build_scale_observations(X, y, W, **row_arguments):
    W = np.array(W, dtype=float)
    terms = tuple(f"w{j}" for j in range(W.shape[1]))
    return replace(build_observations(X, y, **row_arguments), scale_design=W, scale_terms=terms)


def add_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def build_indicators(levels):
    return 1.0 * (np.asarray(levels)[:, None] == np.unique(levels))


def list_rays(W):
    """List the directions at which k − 1 of the conditions v_i = 0 and v_i = v_j hold."""
    rows, k = np.unique(W, axis=0), W.shape[1]
    normals = np.array([*rows, *(a - b for a, b in combinations(rows, 2))])
    minors = normals[np.array([*combinations(range(len(normals)), k - 1)])]
    cofactors = [(-1) ** j * np.linalg.det(np.delete(minors, j, axis=2)) for j in range(k)]
    rays = np.rint(np.column_stack(cofactors) @ W.T).astype(int)
    rays = rays[rays.any(axis=1)]
    rays //= np.gcd.reduce(rays, axis=1, keepdims=True)
    return np.unique(np.vstack([rays, -rays]), axis=0)


def compute_threshold(X, y, W, beta_is_proper=False):
    """Return ν* for small integer data, by counting powers of σ in each level set of each ray."""
    (n, p), y = X.shape, np.asarray(y)

    @cache
    def compute_rank(rows):
        return np.linalg.matrix_rank(X[sorted(rows)]) if rows else 0

    fits = set()
    for basis in map(list, combinations(range(n), p)):
        if compute_rank(frozenset(basis)) == p:
            residuals = y - X @ np.linalg.solve(X[basis], y[basis])
            fits.add(frozenset(np.flatnonzero(np.abs(residuals) < 1e-9).tolist()))
    threshold = 0.0
    for v in list_rays(W):
        growth_rate, shrinking_sets = 0, []
        values = np.unique([0, *v])
        for lower, width in zip(values[:-1], np.diff(values), strict=True):
            rows = frozenset(np.flatnonzero(v > lower).tolist())
            if lower >= 0:
                shrinking_sets.append((width, rows))
            else:
                free_count = 0 if beta_is_proper else p - compute_rank(rows)
                growth_rate += width * (free_count - (n - len(rows)))
        for fit in fits:
            rate = growth_rate + sum(
                width * (len(rows & fit) - compute_rank(rows & fit))
                for width, rows in shrinking_sets
            )
            violation_count = sum(width * len(rows - fit) for width, rows in shrinking_sets)
            if violation_count:
                threshold = max(threshold, rate / violation_count)
            elif rate >= 0:
                return math.inf
    return threshold


def simulate_tied_design(kind, seed):
    """Simulate small integer X, y and W of full rank, which usually have ties."""
    rng = np.random.default_rng(seed)
    while True:
        n = rng.integers(7, 11) + 4 * kind.endswith("factor")
        x, z, levels = rng.integers(0, 6, n), rng.geometric(0.3, n), np.arange(n) % 3
        X = [np.ones((n, 1)), add_intercept(x), add_intercept(levels == 0)][seed % 3]
        W = {
            "factor": build_indicators(levels),
            "line": add_intercept(z if seed % 2 else x),
            "plane": add_intercept(z, x % 2 if seed % 2 else x),
        }[kind]
        if all(np.linalg.matrix_rank(A) == A.shape[1] for A in (X, W)):
            return X, rng.integers(0, rng.integers(4, 12), n), W
