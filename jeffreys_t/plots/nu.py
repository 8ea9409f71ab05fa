"""A plot of the prior and the posterior of ν."""

from typing import TYPE_CHECKING, cast

import numpy as np

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.guard import format_nu_min
from jeffreys_t.plots import utils
from jeffreys_t.plots.utils import DATA_COLOR, HIGHLIGHT_COLOR, MODEL_COLOR
from jeffreys_t.priors import ContinuousPrior
from jeffreys_t.specification.prior_normalization import compute_log_mass, is_normalizable
from jeffreys_t.specification.regression_spec import TruncatedNuPrior
from jeffreys_t.utils.typing import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BIN_COUNT = 2000
_MAX_TICK_COUNT = 14
# The axis includes this range of ν, where the support does, and a margin in log ν around the draws.
_REFERENCE_RANGE, _LOG_MARGIN = (0.2, 50), 0.5


def plot_nu(fit: FittedModel, ax: Axes | None = None) -> Axes:
    """Implement `Fit.plot_nu`."""
    if not fit.nu_is_unknown:
        raise ValueError(f"This fit has no unknown ν to plot ({fit.spec.prior}).")
    nu_prior, nu_draws = fit.spec.nu_prior, fit.draws.pooled["nu"]
    ax = utils.ensure_axes(ax)
    if nu_prior.atoms:
        _draw_probability_masses(ax, *nu_prior.atoms, nu_draws)
    else:
        _draw_densities(ax, nu_prior, nu_draws)
    if nu_prior.nu_min:
        label = f"lower bound, {format_nu_min(nu_prior.nu_min)}"
        ax.axvline(nu_prior.nu_min, color=HIGHLIGHT_COLOR, linestyle=":", label=label)
    utils.set_log_x_axis(ax, _MAX_TICK_COUNT)
    ax.set(ylim=(0, None), xlabel="degrees of freedom ν (smaller means heavier tails)")
    utils.add_legend(ax)
    return ax


def _draw_probability_masses(
    ax: Axes, atoms: FloatArray, prior_masses: FloatArray, nu_draws: FloatArray
) -> None:
    posterior_masses = [np.mean(nu_draws == atom) for atom in atoms]
    ax.vlines(atoms, 0, posterior_masses, MODEL_COLOR, linewidth=3, label="posterior")
    ax.plot(atoms, prior_masses, "o", color=DATA_COLOR, fillstyle="none", label="prior")
    ax.set_ylabel("probability")


def _draw_densities(ax: Axes, nu_prior: TruncatedNuPrior, nu_draws: FloatArray) -> None:
    """Draw the prior density of log ν and a kernel estimate of its posterior density."""
    from scipy.ndimage import gaussian_filter1d

    log_draws = np.log(nu_draws)
    smallest, q1, q3, largest = np.quantile(log_draws, [0.002, 0.25, 0.75, 0.998])
    left = min(smallest - _LOG_MARGIN, np.log(_REFERENCE_RANGE[0]))
    right = max(largest + _LOG_MARGIN, np.log(_REFERENCE_RANGE[1]))
    edges = np.linspace(np.log(nu_prior.lower) if nu_prior.lower else left, right, _BIN_COUNT + 1)
    bin_width, grid = edges[1] - edges[0], np.exp((edges[1:] + edges[:-1]) / 2)
    # Silverman's rule. The filter reflects at the lower bound, so no mass is lost there.
    bandwidth = 0.9 * (q3 - q1) / 1.34 * len(nu_draws) ** -0.2
    histogram = np.histogram(log_draws, edges)[0] / (len(nu_draws) * bin_width)
    posterior_density = gaussian_filter1d(histogram, max(bandwidth / bin_width, 1))
    ax.fill_between(grid, posterior_density, color=MODEL_COLOR, alpha=0.3, lw=0, label="posterior")
    ax.plot(grid, posterior_density, color=MODEL_COLOR)

    prior = cast(ContinuousPrior, nu_prior.prior)
    log_prior, label = prior.log_density(grid - prior.lower) + np.log(grid), "prior"
    if is_normalizable(prior, nu_prior.nu_min):
        prior_density = np.exp(log_prior - compute_log_mass(prior, nu_prior.nu_min))
    else:
        prior_density = np.exp(log_prior - log_prior.max())
        prior_density /= prior_density.sum() * bin_width
        label = "prior (improper; normalized to this range)"
    ax.plot(grid, prior_density, color=DATA_COLOR, linestyle="--", label=label)
    # A quantile replaces the maximum, because a prior density may be unbounded.
    max_density = max(posterior_density.max(), np.quantile(prior_density, 0.98))
    bound_margin = 0.2 if nu_prior.lower else 0.0
    ax.set(xlim=np.exp([edges[0] - bound_margin, right]), ylim=(0, 1.08 * max_density))
    ax.set_ylabel("density of log ν")
