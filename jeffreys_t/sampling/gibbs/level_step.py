"""The update of the effects of a factor's levels, which the other steps treat as an offset."""

import math
from typing import NamedTuple

import numpy as np

from jeffreys_t.sampling.gibbs.latent_weights import draw_normal_posterior, draw_sqrt_weights
from jeffreys_t.sampling.gibbs.level_conditionals import Levels, subtract_effect, update_each_level
from jeffreys_t.sampling.gibbs.positions import (
    Density,
    Errors,
    compute_errors,
    compute_residuals,
    copy_vector,
)
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class LevelRows(NamedTuple):
    """The rows of one chain, with the point observations first."""

    levels: Levels
    columns: FloatArray  # The whitened columns, then the residuals where θ and the effects are 0.
    scale_columns: FloatArray
    # The chain's density reads these blocks, whose responses have the effects subtracted.
    point_blocks: FloatArray
    interval_blocks: FloatArray


class JointDraw(NamedTuple):
    """The constants of `_draw_jointly`, which needs point observations and symmetric errors."""

    level_count: int  # The number of levels of the largest factor.
    sigma_df: float  # The degrees of freedom of σ given the latent weights.


@compile_kernel
def update_effects(
    density: Density,
    rows: LevelRows,
    bounds: FloatArray | None,
    joint_draw: JointDraw | None,
    position: FloatArray,
    effects: FloatArray,
    rng: np.random.Generator,
) -> None:
    """Update `effects`, and make `density` conditional on them."""
    residuals = _subtract_effects(rows.levels, effects, compute_residuals(rows.columns, position))
    errors = compute_errors(density, rows.scale_columns, position)
    update_each_level(rows.levels, bounds, errors, effects, residuals, rng)
    if joint_draw is not None:
        sigma = _draw_jointly(rows, joint_draw, errors, residuals, position, effects, rng)
        position[density.layout.log_sigma] = math.log(sigma)
    response = _subtract_effects(rows.levels, effects, rows.columns[-1].copy())
    _write_response(response[: rows.levels.point_count], rows.point_blocks)
    _write_response(response[rows.levels.point_count :], rows.interval_blocks)


@compile_kernel
def _subtract_effects(levels: Levels, effects: FloatArray, values: FloatArray) -> FloatArray:
    for level in range(len(effects)):
        subtract_effect(levels, level, effects[level], values)
    return values


@compile_kernel
def _write_response(response: FloatArray, blocks: FloatArray) -> None:
    size = blocks.shape[2]
    for b in range(len(blocks)):
        copy_vector(response[b * size : (b + 1) * size], blocks[b, -1])


@compile_kernel
def _draw_jointly(
    rows: LevelRows,
    joint_draw: JointDraw,
    errors: Errors,
    residuals: FloatArray,
    position: FloatArray,
    effects: FloatArray,
    rng: np.random.Generator,
) -> float:
    """Draw the latent weights, then σ, θ and the largest factor's effects given them. Return σ.

    With two or three rows a level and a small ν, each effect follows one of its rows, and fixes θ
    in the other steps. Given the weights the errors are normal, and centering within the levels
    integrates the effects out. θ[0] shifts all effects, so it is left unchanged.
    """
    levels, (level_count, df) = rows.levels, joint_draw
    sqrt_weights = draw_sqrt_weights(residuals, errors, 1.0, rng)
    centered = rows.columns[1:].copy()
    copy_vector(residuals, centered[-1])
    means, precisions = np.zeros((level_count, len(centered))), np.zeros(level_count)
    for level in range(level_count):
        for k in range(levels.starts[level], levels.starts[level + 1]):
            product = sqrt_weights[levels.rows[k]] ** 2 * levels.values[k]
            precisions[level] += product * levels.values[k]
            for j in range(len(centered)):
                means[level, j] += product * centered[j, levels.rows[k]]
        for j in range(len(centered)):
            means[level, j] /= precisions[level]
            subtract_effect(levels, level, means[level, j], centered[j])

    change, deviation, sigma = draw_normal_posterior(centered, sqrt_weights, errors.sigma, df, rng)
    if not 0 < sigma < math.inf:  # The weights underflowed.
        return errors.sigma
    for j in range(len(change)):
        change[j] += sigma * deviation[j]
        position[1 + j] += change[j]
    for level in range(level_count):
        shift = means[level, -1] + sigma * rng.standard_normal() / math.sqrt(precisions[level])
        for j in range(len(change)):
            shift -= means[level, j] * change[j]
        effects[level] += shift
    return sigma
