"""Integrals of a continuous prior above `nu_min`, for NumPy and PyTensor alike.

They are taken in v, where ν = nu_min + exp(sinh v). In v every prior is smooth and decays rapidly
in both tails, so one fixed quadrature rule suffices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jeffreys_t.priors import ContinuousPrior, Prior

# ν − nu_min runs from 1e-144 to 1e39.
ASINH_LOG_EXCESS_RANGE = (-6.5, 5.2)

_MAX_OMITTED_FRACTION = 1e-9
# A finite upper limit shifts the nodes, which gives a second estimate of the mass.
_COMPARISON_UPPER = 1e30
_LOG_MASS_TOLERANCE = 1e-7

_PANEL_COUNT = 64
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_NODES = ((np.arange(_PANEL_COUNT)[:, None] + (_ROOTS + 1) / 2) / _PANEL_COUNT).ravel()
_LOG_WEIGHTS = np.log(np.tile(_WEIGHTS, _PANEL_COUNT) / (2 * _PANEL_COUNT))


def integrate_log_density(
    log_density: Callable[[Any], Any], width: Any = np.inf, xp: Any = np
) -> Any:
    """Compute log ∫ exp(log_density(x)) dx over 0 < x < `width`, with nodes on x's last axis."""
    start, stop = ASINH_LOG_EXCESS_RANGE
    length = xp.minimum(xp.arcsinh(xp.log(width)), stop) - start
    v = start + length[..., None] * _NODES
    terms = log_density(xp.exp(xp.sinh(v))) + xp.sinh(v) + xp.log(xp.cosh(v)) + _LOG_WEIGHTS
    max_term = terms.max(axis=-1)
    return max_term + xp.log(xp.exp(terms - max_term[..., None]).sum(axis=-1) * length)


def is_normalizable(prior: ContinuousPrior, nu_min: float) -> bool:
    """Test whether `prior` has finite mass above `nu_min`."""
    is_finite_at_lower = max(nu_min, prior.lower) > 0 or prior.power_at_lower > -1
    return is_finite_at_lower and prior.power_at_infinity < -1


def compute_log_mass(prior: ContinuousPrior, nu_min: float, upper: Any = np.inf) -> Any:
    """Compute the log integral of the unnormalized density from `nu_min` to `upper`."""
    nu_min = max(nu_min, prior.lower)
    width = np.asarray(upper, dtype=float) - nu_min
    return integrate_log_density(lambda x: prior.log_density(nu_min - prior.lower + x), width)


def check_integrable(prior: Prior, nu_min: float) -> None:
    """Raise a ValueError if the quadrature rule is inaccurate for `prior` above `nu_min`."""
    if not (isinstance(prior, ContinuousPrior) and is_normalizable(prior, nu_min) and nu_min >= 0):
        return
    log_mass = compute_log_mass(prior, nu_min)
    min_excess = np.exp(np.sinh(ASINH_LOG_EXCESS_RANGE[0]))
    log_density = prior.log_density(max(nu_min - prior.lower, 0) + min_excess)
    if log_density + np.log(min_excess) - log_mass > np.log(_MAX_OMITTED_FRACTION):
        raise ValueError(
            f"The prior {prior} has mass within 1e-144 of its lower bound, where it cannot be "
            "normalized. Pass a larger nu_min (in jt.NuPrior, lower)."
        )
    if abs(log_mass - compute_log_mass(prior, nu_min, _COMPARISON_UPPER)) > _LOG_MASS_TOLERANCE:
        raise ValueError(
            f"The prior {prior} is too narrow above {nu_min:g} to be normalized. "
            "Widen it, or fix ν."
        )
