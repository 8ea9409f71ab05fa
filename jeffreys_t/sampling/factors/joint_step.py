"""A joint draw of θ, σ and the effects of the largest factor, given the latent weights.

With two or three rows a level and a small ν, each effect follows one of its rows, and pins θ in the
other updates. Given the weights the errors are normal, and the effects can be integrated out.
"""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.numerics.linear_algebra import (
    factorize_approximately,
    solve_hyperplane,
    solve_upper,
)
from jeffreys_t.sampling.factors.level_steps import Errors, Levels
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class JointRows(NamedTuple):
    """Of symmetric errors and point observations, which fill the first `row_count` cells."""

    columns: FloatArray  # Those of θ but the first, which shifts the effects; then a spare row.
    row_count: int
    level_count: int  # Of the largest factor.
    sigma_df: float  # Given the weights.


@compile_kernel
def update_jointly(
    rows: JointRows,
    levels: Levels,
    errors: Errors,
    residuals: FloatArray,
    theta: FloatArray,
    effects: FloatArray,
    rng: np.random.Generator,
) -> float:
    """Update `theta`, without its first entry, and `effects`. Return the change of log σ."""
    centered, nu = rows.columns.copy(), errors.nu
    p, sqrt_weights = len(centered) - 1, np.zeros(len(residuals))
    for i in range(rows.row_count):
        z = residuals[i] * errors.inverse_scales[i]
        weight = 2 * rng.standard_gamma((nu + 1) / 2) / (nu + z * z)
        sqrt_weights[i], centered[p, i] = math.sqrt(weight) * errors.inverse_scales[i], residuals[i]
    means, precisions = np.zeros((rows.level_count, p + 1)), np.zeros(rows.level_count)
    for level in range(rows.level_count):
        start, stop = levels.starts[level], levels.starts[level + 1]
        for k in range(start, stop):
            product = sqrt_weights[levels.rows[k]] ** 2 * levels.values[k]
            precisions[level] += product * levels.values[k]
            for j in range(p + 1):
                means[level, j] += product * centered[j, levels.rows[k]]
        for j in range(p + 1):
            means[level, j] /= precisions[level]
            for k in range(start, stop):
                centered[j, levels.rows[k]] -= levels.values[k] * means[level, j]

    R, step, remainders = np.empty((p + 1, p + 1)), np.empty(p), np.empty(len(residuals))
    factorize_approximately(centered, sqrt_weights, np.empty(centered.shape), R)
    solve_hyperplane(R, centered, step, remainders)
    square_sum = 0.0
    for i in range(rows.row_count):
        square_sum += (sqrt_weights[i] * remainders[i]) ** 2
    ratio, noise = math.sqrt(square_sum / (2 * rng.standard_gamma(rows.sigma_df / 2))), np.empty(p)
    if not 0 < ratio < math.inf:  # The weights underflowed.
        return 0.0
    for j in range(p):
        noise[j] = ratio * rng.standard_normal()
    solve_upper(R, noise)
    for j in range(p):
        step[j] += noise[j]
        theta[j] += step[j]
    for level in range(rows.level_count):
        change = means[level, p] + ratio * rng.standard_normal() / math.sqrt(precisions[level])
        for j in range(p):
            change -= means[level, j] * step[j]
        effects[level] += change
    return math.log(ratio)
