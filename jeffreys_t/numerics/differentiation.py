"""Numerical derivatives of functions that may have bounds, kinks and jumps, as transforms do."""

from collections.abc import Callable

import numpy as np

from jeffreys_t.utils.typing import FloatArray

_RELATIVE_STEPS = 2.0 ** np.array([-18, -25, -32])  # The unit is the range of the argument.
# This second-order difference uses x + h, x + 2h and x + 3h, and not x, where there may be a jump.
_STENCIL = {1: -2.5, 2: 4.0, 3: -1.5}
_ROUNDING_ERROR = 100 * np.finfo(float).eps
_MIN_RELATIVE_LENGTH = 2.0**-8
_DIVERGENCE_RATIO, _MIN_DIVERGENT_VALUE = 2, 1e-3


def differentiate_rows(
    function: Callable[[FloatArray], FloatArray], x: FloatArray, lower: float, upper: float
) -> FloatArray:
    """Return the derivative of row i of the matrix `function(x)` in x[i]; ∞ where it diverges.

    It is the derivative from the right, or from the left near `upper`, so that `function` is
    evaluated only between `x` and [`lower`, `upper`]. Of several steps, each element takes the
    longest that agrees with the shorter ones to within their rounding error.
    """
    lengths = np.full(len(x), upper - lower or abs(upper) or 1.0)
    if lower > 0 or upper < 0:  # A logarithm varies on the scale of x itself.
        lengths = np.clip(np.abs(x), lengths * _MIN_RELATIVE_LENGTH, lengths)
    steps = np.maximum(
        2 ** np.floor(np.log2(lengths)) * _RELATIVE_STEPS[:, None], np.spacing(abs(x))
    )
    directions = np.where(x + max(_STENCIL) * steps[0] > upper, -1.0, 1.0)
    estimates, errors = [], []
    for step in steps:
        values = [function(x + multiple * directions * step) for multiple in _STENCIL]
        pairs = zip(_STENCIL.values(), values, strict=True)
        estimate = sum(weight * (value - values[0]) for weight, value in pairs)
        estimates.append(estimate / (directions * step)[:, None])
        magnitude = np.abs(values[0]) + (np.abs(x) + lengths)[:, None] * np.abs(estimates[-1])
        errors.append(_ROUNDING_ERROR * magnitude / step[:, None])
    derivatives, error = estimates[-1], errors[-1]
    is_divergent = np.abs(derivatives) > error
    for k in reversed(range(len(steps) - 1)):
        is_divergent &= np.abs(estimates[k + 1]) > _DIVERGENCE_RATIO * np.abs(estimates[k])
        # Rounding error also grows as the step shrinks, but it is negligible at the longest.
        is_divergent &= (
            np.abs(estimates[k])
            > _MIN_DIVERGENT_VALUE * np.abs(values[0]).max(axis=0) / lengths[:, None]
        )
        agrees = np.abs(estimates[k] - derivatives) <= error
        derivatives = np.where(agrees, estimates[k], derivatives)
        error = np.where(agrees, errors[k], error)
    return np.where(is_divergent, np.inf, derivatives)
