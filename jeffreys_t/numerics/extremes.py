"""The distance of each value from the bulk of its column, which exposes fill values."""

import numpy as np

from jeffreys_t.utils.typing import FloatArray


def compute_robust_distances(column: FloatArray) -> FloatArray:
    """Return distances from the median in median absolute deviations, both of the distinct values.

    A fill value then counts once however many rows have it, and an indicator has the distance 1.
    """
    values = np.unique(column)
    center = np.median(values)
    return np.abs(column - center) / (np.median(np.abs(values - center)) or 1.0)
