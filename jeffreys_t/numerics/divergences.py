"""Kullback–Leibler divergences between t distributions, which define two of the priors."""

from typing import Any

import numpy as np

from jeffreys_t.numerics.fisher_information import compute_log_trigamma_term
from jeffreys_t.numerics.student_t import (
    NORMAL_NU,
    compute_log_constant,
    compute_log_density,
    differentiate_log_constant,
)
from jeffreys_t.utils.typing import FloatArray

# Coefficients of ν⁻², ν⁻³, …, used where the closed form suffers cancellation.
_SERIES = (3 / 4, 3 / 2, 17 / 8, 29 / 10, 61 / 12, 145 / 14, 273 / 16)
_MIN_SERIES_NU = 200.0
_QUADRATURE_STEP, _QUADRATURE_LIMIT = 0.05, 60


def compute_divergence_from_normal(nu_excess: Any, xp: Any = np) -> tuple[Any, Any]:
    """Return KL(unit-variance t_ν ‖ N(0, 1)) and its derivative in ν, at ν = 2 + `nu_excess`."""
    nu = 2 + nu_excess
    closed_form = (
        compute_log_constant(nu, xp) - (nu + 1) * differentiate_log_constant(nu) - 0.5 / nu
    )
    closed_form = closed_form + 0.5 * xp.log1p(2 / nu_excess)
    series = sum(c * (1 / nu) ** (k + 2) for k, c in enumerate(_SERIES))
    trigamma_term = xp.exp(compute_log_trigamma_term(nu, xp))
    derivative = (nu + 1) * trigamma_term / 4 - 3 / nu / (nu + 1) / nu_excess
    return xp.where(nu < _MIN_SERIES_NU, closed_form, series), derivative


def compute_divergence(nu: FloatArray | float, other_nu: FloatArray | float) -> FloatArray:
    """Return KL(t_nu ‖ t_other_nu), where ν = ∞ denotes the normal distribution."""
    # The trapezoid rule converges geometrically in t, where z = sinh t.
    t = np.arange(-_QUADRATURE_LIMIT, _QUADRATURE_LIMIT, _QUADRATURE_STEP)
    log_p, log_q = (
        compute_log_density(np.sinh(t), np.minimum(df, NORMAL_NU)[..., None])
        for df in (nu, other_nu)
    )
    return _QUADRATURE_STEP * np.sum(np.exp(log_p) * (log_p - log_q) * np.cosh(t), axis=-1)
