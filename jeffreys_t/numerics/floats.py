"""Conversion of narrow floats to the float64 of the same decimals."""

import numpy as np
from numpy.typing import ArrayLike

from jeffreys_t.utils.typing import FloatArray

_POWERS_OF_TEN = np.array([float(10**k) for k in range(23)])  # These are exact in float64.
_WIDENING_CHUNK_SIZE = 2**14  # This keeps the temporary arrays in the CPU cache.


def widen_floats(array: ArrayLike) -> FloatArray:
    """Convert `array` to float64, reading float32 and float16 as their shortest decimals.

    A cast turns float32 0.1 into 0.10000000149, which hides ties and collinearity; this returns
    0.1. A float64 array is returned without a copy, and any other dtype is cast.
    """
    array = np.asarray(array)
    if array.dtype.kind != "f" or array.dtype.itemsize >= 8:
        return np.asarray(array, dtype=np.float64)
    narrow, wide = array.ravel(), np.empty(array.size)
    for start in range(0, array.size, _WIDENING_CHUNK_SIZE):
        chunk = slice(start, start + _WIDENING_CHUNK_SIZE)
        wide[chunk] = _find_shortest_decimals(narrow[chunk])
    return wide.reshape(array.shape)


@np.errstate(over="ignore", invalid="ignore")
def _find_shortest_decimals(narrow: np.ndarray) -> FloatArray:
    """Round each value to more and more digits, until the result converts back to that value."""
    info, wide = np.finfo(narrow.dtype), narrow.astype(np.float64)
    indices = np.flatnonzero(np.isfinite(wide) & (wide != 0))
    magnitudes = np.abs(wide[indices])
    decimals = info.precision - 1 - np.floor(np.log10(magnitudes)).astype(np.intp)
    max_extra_digits = 3
    is_extreme = (np.abs(decimals) + max_extra_digits >= len(_POWERS_OF_TEN)) | (
        magnitudes < info.smallest_normal
    )
    # Formatting is exact at any exponent, but far slower than arithmetic.
    wide[indices[is_extreme]] = narrow[indices[is_extreme]].astype(str).astype(np.float64)
    indices, decimals = indices[~is_extreme], decimals[~is_extreme]
    for _ in range(max_extra_digits + 1):
        multiplier, divisor = _POWERS_OF_TEN[decimals.clip(0)], _POWERS_OF_TEN[(-decimals).clip(0)]
        rounded = np.rint(wide[indices] * multiplier / divisor) * divisor / multiplier
        matches = rounded.astype(narrow.dtype) == narrow[indices]
        wide[indices[matches]] = rounded[matches]
        indices, decimals = indices[~matches], decimals[~matches] + 1
    return wide
