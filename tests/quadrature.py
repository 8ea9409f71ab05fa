"""Posteriors of one-coefficient models on a grid, from SciPy and the published formulas."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from tests.references import PROBABILITIES, assert_quantiles_match


def compute_log_jeffreys(nu, p=0):
    """Return log π(ν) by the published formula, or by its leading term where that cancels."""
    x = np.minimum(nu, 500)
    information = special.polygamma(1, x / 2) - special.polygamma(1, (x + 1) / 2)
    information = (information - 2 * (x + 3) / (x * (x + 1) ** 2)) * (x / nu) ** 4
    return 0.5 * np.log(nu / (nu + 3) * information * ((nu + 1) / (nu + 3)) ** p)


def get_midpoints_and_widths(edges):
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges)


def build_edges(centers, min_offset, max_offset, count):
    """Return cell edges that are spaced geometrically around each of `centers`."""
    offsets = np.geomspace(min_offset, max_offset, count)
    return np.unique(np.add.outer(np.unique(centers), np.concatenate([-offsets, offsets])))


@dataclass
class Grid:
    """Masses on cells of (β, log σ, ν), and the upper edge of each cell."""

    mass: np.ndarray
    uppers: tuple
    log_marginal_likelihood: float

    def compute_marginal_cdf(self, axis):
        return np.cumsum(self.mass.sum(axis=tuple({0, 1, 2} - {axis})))

    def assert_matches(self, draws, tolerance=0.004):
        values = draws["beta"][..., 0], draws["sigma"], draws.values.get("nu")
        for axis in range(2 + (len(self.uppers[2]) > 1)):
            below = self.compute_marginal_cdf(axis)
            at = np.searchsorted(below, PROBABILITIES)
            at = at[below[at] < 0.995]
            assert_quantiles_match(values[axis], below[at], self.uppers[axis][at], tolerance)


def integrate_posterior(
    y, beta_edges, sigma_range, *, x=1.0, nu_min=0.0, log_prior=compute_log_jeffreys, a=1.0,
    atoms=None, bounds=None, size=48,
):  # fmt: skip
    """Integrate y = xβ + σε. `atoms` are (values, masses) of ν; `bounds` are interval limits."""
    beta, beta_width = get_midpoints_and_widths(beta_edges)
    sigma_edges = np.linspace(*np.log(sigma_range), size + 1)
    log_sigma, sigma_width = get_midpoints_and_widths(sigma_edges)
    if atoms is None:
        nu_edges = np.sinh(np.linspace(-3, 3.3, size + 1))
        nu, nu_uppers = (
            nu_min + np.exp(get_midpoints_and_widths(nu_edges)[0]),
            nu_min + np.exp(nu_edges[1:]),
        )
        fine = np.linspace(-30, 30, 121)
        total = np.exp(log_prior(nu_min + np.exp(fine)) + fine).sum() * (fine[1] - fine[0])
        nu_mass = np.exp(log_prior(nu)) * (nu - nu_min) * np.diff(nu_edges) / total
    else:
        nu, nu_mass = map(np.array, atoms)
        nu_uppers = nu
    low, high = (y, y) if bounds is None else bounds
    rows, counts = np.unique(
        np.column_stack(np.broadcast_arrays(x, low, high)), axis=0, return_counts=True
    )
    scale = np.exp(log_sigma)[:, None]
    log_mass = np.zeros((len(beta), size, len(nu))) + (2 - 2 * a) * log_sigma[:, None]
    for (slope, *limits), count in zip(rows, counts, strict=True):
        z, top = ((limit - slope * beta)[:, None, None] / scale for limit in limits)
        if limits[0] == limits[1]:
            term = stats.t.logpdf(0, nu) - (nu + 1) / 2 * np.log1p(z * z / nu) - np.log(scale)
        else:
            flip = np.where(z + top > 0, -1, 1)
            probability = np.abs(special.stdtr(nu, flip * top) - special.stdtr(nu, flip * z))
            term = np.log(np.maximum(probability, 1e-300))
        log_mass += count * term
    mass = np.exp(log_mass - log_mass.max()) * np.einsum("i,j,k", beta_width, sigma_width, nu_mass)
    uppers = beta_edges[1:], np.exp(sigma_edges[1:]), nu_uppers
    return Grid(mass / mass.sum(), uppers, np.log(mass.sum()) + log_mass.max())
