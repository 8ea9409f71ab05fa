"""The Jeffreys priors on ν, and the trigamma term of the Fisher information that defines them.

Each function is the only implementation of its formula. `xp` is `pytensor.tensor` for the PyMC
distributions, and NumPy for the sampler.
"""

from typing import Any

import numpy as np

_RECURRENCE_STEPS = 2.0 * np.arange(10)
# Coefficients of x⁻⁴, x⁻⁵, … in the expansion of B(x), accurate to rounding error for x ≥ 20.
_SERIES = np.array([6.0, -12, 14, -12, 22, -60, 30, 276, 38, -4188, 46, 76404])
_POWERS = np.arange(float(len(_SERIES)))


def compute_jeffreys_log_density(nu: Any, p: Any, xp: Any = np) -> Any:
    """Return the unnormalized log π(ν) of the Jeffreys-rule prior for `p` coefficients.

    As in Fonseca, Ferreira & Migon (2008) and Vallejos & Steel (2013), with the trigamma term B,

        π(ν) ∝ √(ν/(ν+3) · B(ν) · ((ν+1)/(ν+3))^p).

    `p` = 0 gives the independence Jeffreys prior.
    """
    log_scale_information = -xp.log1p(3 / nu)  # log(ν/(ν+3))
    log_location_information = -xp.log1p(2 / (nu + 1))  # log((ν+1)/(ν+3))
    log_trigamma_term = compute_log_trigamma_term(nu, xp)
    return 0.5 * (log_scale_information + log_trigamma_term + p * log_location_information)


def compute_log_trigamma_term(nu: Any, xp: Any = np) -> Any:
    """Return log B(ν). nB/4 is the Fisher information for ν when σ is unknown.

    With the trigamma function ψ', the printed form and the stable form are

        B(ν) = ψ'(ν/2) − ψ'((ν+1)/2) − 2(ν+3)/(ν(ν+1)²)
             = R(ν) + R(ν+2) + … + R(ν+18) + B(ν+20),   R(u) = 24(2u+3)/(u²(u+1)(u+2)(u+3)²).

    The printed form cancels to 6/ν⁴, and has no correct digit at ν = 1e6. The stable form follows
    from ψ'(x) = ψ'(x+1) + 1/x². Its terms are positive, and the last is an asymptotic series.
    """
    return xp.log(_compute_scaled_trigamma_term(nu)) - 2 * (xp.log(nu) + xp.log1p(nu))


def compute_log_known_scale_term(nu: Any, xp: Any = np) -> Any:
    """Return log A(ν). nA/4 is the Fisher information for ν when σ is known.

    A(ν) = B(ν) + 8/(ν(ν+1)²(ν+3)), where B is the trigamma term.
    """
    scaled_term = _compute_scaled_trigamma_term(nu) + 8 * nu / (nu + 3)
    return xp.log(scaled_term) - 2 * (xp.log(nu) + xp.log1p(nu))


def _compute_scaled_trigamma_term(nu: Any) -> Any:
    """Return the stable form times ν²(ν+1)², which lies in [4, 6] and so cannot overflow."""
    column = nu[..., None]
    u = column + _RECURRENCE_STEPS
    scaled_steps = 24 * (2 - 1 / (u + 2)) / (u + 1) * (column / u * ((column + 1) / (u + 3))) ** 2
    series = (_SERIES * (1 / (column + 20)) ** _POWERS).sum(axis=-1)  # (ν+20)⁴B(ν+20)
    scaled_remainder = series * (nu / (nu + 20) * ((nu + 1) / (nu + 20))) ** 2
    return scaled_steps.sum(axis=-1) + scaled_remainder
