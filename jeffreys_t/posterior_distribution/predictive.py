"""The predictive distribution as an equal mixture with a component for each draw.

The normal effect of a new level is added to the variance of normal errors. With other errors each
draw gets one fixed quantile of that effect, so that no result is simulated.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from jeffreys_t.numerics.row_statistics import compute_log_mean_exp, compute_row_quantiles
from jeffreys_t.numerics.simd_math import compute_exp
from jeffreys_t.numerics.student_t import LOG_SQRT_TWO_PI
from jeffreys_t.numerics.t_mixture import StudentTMixture
from jeffreys_t.posterior_distribution.chunks import map_row_chunks
from jeffreys_t.posterior_distribution.location_scale import (
    LocationScale,
    Rows,
    compute_sqrt_weights,
)
from jeffreys_t.utils.typing import FloatArray

_LABEL = "Predicting"
_QUANTILES_PER_CHUNK = 10
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_MIN_SD_RATIO = 1e-100  # Of a new level's effect to the errors; 0 has no density.


@dataclass(frozen=True, eq=False)
class PredictiveMixture:
    """The distribution of a new response at each of `rows`, less its offset."""

    model: LocationScale
    rows: Rows

    def compute_median_quantiles(self, probabilities: FloatArray) -> FloatArray:
        """Return the posterior quantiles of the median response given the parameters."""

        def compute_chunk(chunk: slice) -> FloatArray:
            median = self.model.compute_location(self.rows, chunk)
            if self._has_new_levels:
                median += self.model.compute_new_level_sd(self.rows, chunk) * self._normal_scores
            return compute_row_quantiles(median, probabilities)

        return map_row_chunks(compute_chunk, *self._shape, _LABEL)

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        mixture = self._build_mixture(probabilities)

        def compute_chunk(chunk: slice) -> FloatArray:
            return mixture.compute_quantiles(*self._compute_components(chunk))

        # Ctrl-C waits for a chunk, whose time is proportional to the number of quantiles.
        row_count, draw_count = self._shape
        row_cost = draw_count * math.ceil(len(probabilities) / _QUANTILES_PER_CHUNK)
        return map_row_chunks(compute_chunk, row_count, row_cost, _LABEL) / self._sqrt_weights

    def compute_cdf(self, values: FloatArray) -> FloatArray:
        mixture, scaled_values = self._build_mixture(np.empty(0)), values * self._sqrt_weights

        def compute_chunk(chunk: slice) -> FloatArray:
            return mixture.compute_cdf(scaled_values[chunk], *self._compute_components(chunk))

        return map_row_chunks(compute_chunk, *self._shape, _LABEL)

    def compute_log_density(self, values: FloatArray) -> FloatArray:
        def compute_chunk(chunk: slice) -> FloatArray:
            inverse_scale = self.model.compute_inverse_scale(self.rows, chunk)
            z = (
                values[chunk, None] - self.model.compute_location(self.rows, chunk)
            ) * inverse_scale
            if self._has_new_levels:
                sd = self.model.compute_new_level_sd(self.rows, chunk) * inverse_scale
                log_density = self._convolve_log_density(z, np.maximum(sd, _MIN_SD_RATIO))
            else:
                log_density = self._compute_error_log_density(z)
            return compute_log_mean_exp(
                log_density - self.model.compute_log_scale(self.rows, chunk)
            )

        return map_row_chunks(compute_chunk, *self._shape, _LABEL)

    def _convolve_log_density(self, z: FloatArray, sd: FloatArray) -> FloatArray:
        """Estimate the log density at `z` of an error plus a normal effect with `sd`.

        Multiple importance sampling from a quantile of each of the two. Either alone would give a
        density with a spike for each draw wherever it is much wider than the other.
        """
        if not self.model.spec.family.has_heavy_tails:
            return _compute_log_normal_density(z, np.hypot(1, sd))
        log_terms = [
            -np.logaddexp(
                -_compute_log_normal_density(effect, sd), -self._compute_error_log_density(error)
            )
            for effect, error in (
                (sd * self._normal_scores, z - sd * self._normal_scores),
                (z - self._error_scores, np.broadcast_to(self._error_scores, z.shape)),
            )
        ]
        return np.logaddexp(*log_terms)

    def _compute_components(self, chunk: slice) -> tuple[FloatArray, FloatArray]:
        """Return each component's mode times √weight, and `model.sigma` over its scale."""
        location = self.model.compute_location(self.rows, chunk)
        inverse_ratio = compute_exp(-self.model.compute_log_scale_ratio(self.rows, chunk))
        if not self.model.spec.family.is_symmetric:
            location += self.model.shape["mode"] / self.model.compute_inverse_scale(
                self.rows, chunk
            )
        if self._has_new_levels:
            sd = self.model.compute_new_level_sd(self.rows, chunk)
            if self.model.spec.family.has_heavy_tails:
                location += sd * self._normal_scores
            else:
                sd *= self.model.compute_inverse_scale(self.rows, chunk)
                inverse_ratio = inverse_ratio / np.hypot(1, sd)
        if self.rows.weights is not None:
            location *= self._sqrt_weights[chunk, None]
        return location, inverse_ratio

    def _build_mixture(self, probabilities: FloatArray) -> StudentTMixture:
        model = self.model
        return model.spec.family.build_mixture(model.sigma, model.shape, probabilities)

    def _compute_error_log_density(self, z: FloatArray) -> FloatArray:
        return self.model.spec.family.compute_log_density(z, self.model.shape)

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.rows.X), self.model.draws.size

    @cached_property
    def _sqrt_weights(self) -> FloatArray:
        return compute_sqrt_weights(self.rows)

    @cached_property
    def _has_new_levels(self) -> bool:
        return self.model.has_new_levels(self.rows)

    @cached_property
    def _normal_scores(self) -> FloatArray:
        return special.ndtri(build_stratified_uniforms(self.model.draws.size))

    @cached_property
    def _error_scores(self) -> FloatArray:
        uniforms = build_stratified_uniforms(self.model.draws.size)
        return self.model.spec.family.compute_quantile(uniforms, self.model.shape)


def build_stratified_uniforms(count: int) -> FloatArray:
    """Return the midpoints of `count` equal parts of (0, 1), in a low-discrepancy order."""
    return (np.argsort(np.argsort(np.arange(count) * _GOLDEN_RATIO % 1)) + 0.5) / count


def _compute_log_normal_density(x: FloatArray, sd: FloatArray) -> FloatArray:
    with np.errstate(over="ignore"):
        return -0.5 * np.square(x / sd) - np.log(sd) - LOG_SQRT_TWO_PI
