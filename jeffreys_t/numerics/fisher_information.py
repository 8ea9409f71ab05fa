"""The Fisher information terms for ν, for NumPy and PyTensor alike.

    B(ν) = ψ'(ν/2) − ψ'((ν+1)/2) − 2(ν+3)/(ν(ν+1)²)
    A(ν) = B(ν) + 8/(ν(ν+1)²(ν+3))

In this form, terms of size 2/ν² cancel to 6/ν⁴. The recurrence of ψ' turns B into ten positive
terms and an asymptotic series at ν + 20, which are accurate for every ν without a branch.
"""

from typing import Any

import numpy as np

_STEPS = 2.0 * np.arange(10)
# Coefficients of x⁻⁴, x⁻⁵, … in the expansion of B(x), accurate to rounding error for x ≥ 20.
_SERIES = np.array([6.0, -12, 14, -12, 22, -60, 30, 276, 38, -4188, 46, 76404])
_POWERS = np.arange(float(len(_SERIES)))


def _compute_scaled_information(nu: Any) -> Any:
    """Return ν²(ν+1)²B(ν), which lies in [4, 6] and so neither overflows nor underflows."""
    column = nu[..., None]
    u = column + _STEPS
    terms = 24 * (2 - 1 / (u + 2)) / (u + 1) * (column / u * ((column + 1) / (u + 3))) ** 2
    series = (_SERIES * (1 / (column + 20)) ** _POWERS).sum(axis=-1)
    return terms.sum(axis=-1) + series * (nu / (nu + 20) * ((nu + 1) / (nu + 20))) ** 2


def compute_log_information(nu: Any, xp: Any = np) -> Any:
    """Return log B(ν). nB/4 is the Fisher information for ν when σ is unknown."""
    return xp.log(_compute_scaled_information(nu)) - 2 * (xp.log(nu) + xp.log1p(nu))


def compute_known_scale_log_information(nu: Any, xp: Any = np) -> Any:
    """Return log A(ν). nA/4 is the Fisher information for ν when σ is known."""
    return xp.log(_compute_scaled_information(nu) + 8 * nu / (nu + 3)) - 2 * (
        xp.log(nu) + xp.log1p(nu)
    )
