"""A weighted subsample of the rows, on which robust fits and curvatures are cheap."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from jeffreys_t.numerics.least_squares import compute_leverages
from jeffreys_t.numerics.linear_algebra import (
    factorize_interruptibly,
    solve_hyperplane,
    solve_upper,
)
from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.density.target import Rows, TargetDensity
from jeffreys_t.sampling.modes.lbfgs import ModeObjective, build_objective
from jeffreys_t.sampling.modes.volume import add_log_volume
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

_MIN_SIZE, _ROWS_PER_COLUMN = 250, 30
_MAX_SMALL_SIZE = 700  # Up to here, comparing the optima of a subsample costs more than it saves.
_EXCLUDED_SQRT_WEIGHT = 1e-12  # A row outside `inlier_mask` gets this.
_MIN_SQRT_WEIGHT = 1e-130
_MAX_REWEIGHTINGS, _MAX_SCALE_RATIO = 8, 0.95
_MAX_LOG_RESIDUAL, _BISECTION_COUNT = 350.0, 13


class QRFactors(NamedTuple):
    """The factors of the weighted columns and residuals. `Q` holds one column in each row."""

    Q: FloatArray
    R: FloatArray


class InitialPoint(NamedTuple):
    """A position, and the R factor with which `maximize_objective` starts from it."""

    position: FloatArray
    R: FloatArray


@dataclass(frozen=True, eq=False)
class Subsample:
    """All rows of small data. Of large data, a sample that favors rows of high leverage."""

    target: TargetDensity
    indices: IndexArray
    sqrt_counts: FloatArray  # Each row represents the square of this many rows.

    @classmethod
    def from_target(cls, target: TargetDensity) -> Self:
        data, slope_count = target.observations, target.layout.slope_count
        size = max(_MIN_SIZE, _ROWS_PER_COLUMN * (data.p + slope_count))
        if data.n <= max(size, _MAX_SMALL_SIZE):
            return cls(target, np.arange(data.n), np.ones(data.n))
        leverages = compute_leverages(data.X, target.sqrt_weights, target.basis)
        if data.scale_design is not None:
            slope_basis = target.scale_basis[:, :-1] / math.sqrt(data.n)
            leverages += compute_leverages(data.scale_design, np.ones(data.n), slope_basis)
        probabilities = np.minimum(1, size / 2 * (1 / data.n + leverages / (data.p + slope_count)))
        # Nearly all rows may be censored or share one response. The others set the scale.
        response = data.adjusted_response
        is_informative = response != np.median(response[:: data.n // size])
        if data.censored is not None:
            is_informative &= data.censored == 0
        min_probability = min(1, size / 4 / max(1, is_informative.sum()))
        probabilities = np.maximum(probabilities, min_probability * is_informative)
        # Systematic sampling in the order of the response keeps the size of every cluster.
        order = np.argsort(response)
        is_selected = np.diff(np.floor(np.cumsum(probabilities[order]) + 0.5), prepend=0) > 0
        indices = np.sort(order[is_selected])
        return cls(target, indices, probabilities[indices] ** -0.5)

    @cached_property
    def rows(self) -> Rows:
        return self.target.whiten_rows(self.indices)

    @property
    def columns(self) -> FloatArray:
        return self.rows.columns

    @property
    def has_all_rows(self) -> bool:
        return len(self.indices) == self.target.observations.n

    @cached_property
    def restricted(self) -> Subsample:
        """These rows as the whole data of another posterior, in the same coordinates."""
        target = replace(self.target, spec=self.target.spec.select_rows(self.indices))
        return Subsample(target, np.arange(len(self.indices)), np.ones(len(self.indices)))

    @cached_property
    def density_with_volume(self) -> CompiledCallback:
        return self.add_log_volume(self.target.density)

    @property
    def objective(self) -> ModeObjective:
        """What the search maximizes. Not cached, since a copy must not inherit its addresses."""
        return build_objective(self.target, self.density_with_volume)

    def add_log_volume(self, density: CompiledCallback) -> CompiledCallback:
        """Return `density` plus the change of θ's log volume with the auxiliary coordinates."""
        return add_log_volume(density, self.target, self.rows, self.sqrt_counts)

    @cached_property
    def _extreme_value_weights(self) -> FloatArray:
        sizes = np.abs(self.columns[-1])
        typical = np.median(sizes) or 1.0
        return (typical / np.maximum(sizes, typical)).clip(min=_MIN_SQRT_WEIGHT)

    def fit_inliers(self, inlier_mask: BoolArray, fraction: float, nu: float) -> InitialPoint:
        """Fit the rows of `inlier_mask`, then reweight all rows.

        The result fits about `fraction` of the rows well, and `nu` tolerates the rest.
        """
        p, size = self.target.p, len(self.indices)
        rank = min(size - 1, p + int(fraction * (size - p)))
        # A fill value such as 1e36 would move the fit even at the weight of an excluded row.
        excluded = _EXCLUDED_SQRT_WEIGHT * self._extreme_value_weights
        sqrt_weights = np.where(inlier_mask, self.sqrt_counts, excluded)
        theta, scale, R = _reweight_rows(
            self.columns, self.sqrt_counts, sqrt_weights, rank, self.target.rounding_sd
        )
        return InitialPoint(self.target.build_position(theta, scale, nu), R)

    def solve_least_squares(self, sqrt_weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the least-squares θ under `sqrt_weights`, and R."""
        R = self.factorize_rows(sqrt_weights).R
        theta = R[:-1, -1].copy()
        solve_upper(R, theta)
        return theta, R

    def compute_sqrt_weights(self, position: FloatArray) -> FloatArray:
        """Return the square root of each row's weight in the curvature of θ at `position`."""
        target = self.target
        sqrt_weights = self.sqrt_counts * target.compute_latent_weights(position, self.rows) ** 0.5
        if target.layout.has_skew:
            variance = 1 - target.compute_skew(position) ** 2 + target.min_skew_variance
            sqrt_weights /= math.sqrt(min(1, variance))
        return sqrt_weights / target.compute_row_scales(position, self.rows)

    def factorize_curvature(self, position: FloatArray) -> QRFactors:
        return self.factorize_rows(self.compute_sqrt_weights(position))

    def factorize_rows(self, sqrt_weights: FloatArray) -> QRFactors:
        Q, R = np.empty_like(self.columns), np.empty((len(self.columns),) * 2)
        factorize_interruptibly(self.columns, sqrt_weights, Q, R, has_q=True)
        return QRFactors(Q, R)


def _reweight_rows(
    columns: FloatArray,
    sqrt_counts: FloatArray,
    sqrt_weights: FloatArray,
    rank: int,
    rounding_sd: float,
) -> tuple[FloatArray, float, FloatArray]:
    """Iterate Cauchy weights, scaled by the residual of this `rank`, while that decreases."""
    p, n = len(columns) - 1, len(sqrt_weights)
    Q, R = np.empty((p + 1, n)), np.zeros((p + 1, p + 1))
    theta, residuals, scale = np.empty(p), np.empty(n), math.inf
    for _ in range(_MAX_REWEIGHTINGS):
        factorize_interruptibly(columns, sqrt_weights, Q, R, has_q=False)
        previous = scale
        scale = _update_weights(
            R, columns, sqrt_counts, rank, rounding_sd, theta, residuals, sqrt_weights
        )
        if scale > _MAX_SCALE_RATIO * previous:
            break
    return theta, scale, R


@compile_kernel
def _update_weights(
    R: FloatArray,
    columns: FloatArray,
    sqrt_counts: FloatArray,
    rank: int,
    rounding_sd: float,
    theta: FloatArray,
    residuals: FloatArray,
    sqrt_weights: FloatArray,
) -> float:
    """Solve `R`, write the last three arguments, and return the scale of the Cauchy weights."""
    solve_hyperplane(R, columns, theta, residuals)
    scale = math.hypot(_find_order_statistic(residuals, rank), rounding_sd)
    for i in range(len(residuals)):
        variance = min(1 + (residuals[i] / scale) ** 2, _MIN_SQRT_WEIGHT**-2)
        sqrt_weights[i] = sqrt_counts[i] / math.sqrt(variance)
    return scale


@compile_kernel
def _find_order_statistic(residuals: FloatArray, rank: int) -> float:
    """Return the absolute residual of this `rank` to 10%, or the first nonzero one above it."""
    zero_count = 0
    for i in range(len(residuals)):
        zero_count += residuals[i] == 0
    low, high = -_MAX_LOG_RESIDUAL, _MAX_LOG_RESIDUAL
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        bound, count = math.exp(middle), 0
        for i in range(len(residuals)):
            count += abs(residuals[i]) <= bound
        low, high = (low, middle) if count > max(rank, zero_count) else (middle, high)
    return math.exp(high)
