"""Quantiles and draws of an equal mixture of t distributions, one component per posterior draw.

SciPy's t CDF is too expensive to call for every row, draw and Newton step. With
u = |z|/√ν, the tail is the density times a factor that is smooth on the whole half-line:

    S(z) = f(z) · √ν·(1 + u²)/(k + u) · g(v) / ν,      v = (u − k)/(u + k)

g is bounded and tends to 1, so a short polynomial for each draw gives S with a small relative
error in any tail. The sum over draws then has no branch or call, and compiles to SIMD code.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jeffreys_t.numerics.interval_probability import compute_log_intervals
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.numerics.student_t import compute_log_density
from jeffreys_t.numerics.t_expansion import expand_cdfs, solve_shift
from jeffreys_t.utils.jit import compile_kernel, compile_simd
from jeffreys_t.utils.typing import FloatArray

_DEGREE = 14
# The nodes include ±1, which makes the CDF continuous at z = 0.
_NODES = -np.cos(np.arange(_DEGREE + 1) * np.pi / _DEGREE)
_TO_POWERS = np.linalg.inv(np.vander(_NODES))
# Row indices of the component table. The polynomial comes last, highest power first.
_INVERSE_SCALE, _TAIL_START, _POWER, _SKEW, _MODE_DENSITY, _POLYNOMIAL = range(6)
# Halley's method cubes the error, so iteration stops after a step this short relative to the
# curvature length of the nearest component.
_STEP_TOLERANCE = 2e-3
# Far in a light tail the density changes on a shorter length, so Halley's term must be small too.
_MAX_CORRECTION = 0.01
# With a radius below this many SDs of the locations, some draw would be outside it.
_MIN_RADIUS_RATIO = 3.0
# These limits are in units of the median σ. Not far outside them, u² overflows.
_MIN_SCALE, _MAX_DISTANCE = 1e-30, 1e110

_LOG_SERIES = tuple(2 / k for k in range(11, 0, -2))
_EXP_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(8, -1, -1))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


class _StartingPoints(NamedTuple):
    """For each probability, its normal quantile, the errors' quantile, and `expand_cdfs` there."""

    probabilities: FloatArray
    normal_quantiles: FloatArray
    error_quantiles: FloatArray
    error_median: float
    radii: FloatArray
    coefficients: FloatArray


class StudentTMixture:
    """The distribution of μ + σ·t for a uniformly selected draw of (μ, σ, ν, skew).

    t is two-piece: its scale is 1 + skew above 0, and 1 − skew below. In each method, `locations`
    has the shape (rows, draws), and σ is divided by `inverse_ratios`, which broadcasts to it.
    """

    def __init__(
        self,
        sigma: FloatArray,
        nu: FloatArray,
        probabilities: FloatArray,
        skew: FloatArray | float = 0.0,
    ) -> None:
        self._scale = float(np.median(sigma))
        # A tiny ν can imply a tiny σ. In its tails, such a component is a rescaled wider one.
        widened = np.maximum(sigma, _MIN_SCALE * self._scale)
        self._components = _tabulate_components(widened, nu, skew)
        self._components[_MODE_DENSITY:] *= np.exp(
            nu * (_compute_log_scale(sigma) - np.log(widened))
        )
        # The quantiles of the errors alone, and their median, give each row's starting points.
        probabilities = np.append(probabilities, 0.5)
        guesses = self._scale * special.ndtri(probabilities)
        start = self._prepare_starts(probabilities, guesses, 0.0, can_expand=False)
        quantiles = self._solve_rows(np.zeros((1, len(sigma))), 1.0, start)[:, 0]
        self._starts = self._prepare_starts(probabilities[:-1], quantiles[:-1], quantiles[-1])

    def compute_quantiles(
        self, locations: FloatArray, inverse_ratios: FloatArray | float = 1.0
    ) -> FloatArray:
        """Return the quantiles, with the shape (probabilities, rows)."""
        return self._solve_rows(locations, inverse_ratios, self._starts)

    def compute_cdf(
        self, values: FloatArray, locations: FloatArray, inverse_ratios: FloatArray | float = 1.0
    ) -> FloatArray:
        """Return the CDF at one of `values` for each row."""
        ratios = self._expand_ratios(inverse_ratios)
        cdf = _compute_cdf(np.array(values), locations, ratios, self._components)
        return np.where(np.isinf(values), values > 0, cdf.clip(0, 1))

    def _prepare_starts(
        self,
        probabilities: FloatArray,
        quantiles: FloatArray,
        median: float,
        can_expand: bool = True,
    ) -> _StartingPoints:
        scalars = self._components[[_INVERSE_SCALE, _POWER, _SKEW, _MODE_DENSITY]]
        radii, coefficients = expand_cdfs(quantiles, *scalars)
        scores, radii = special.ndtri(probabilities), radii if can_expand else np.zeros(len(radii))
        return _StartingPoints(probabilities, scores, quantiles, median, radii, coefficients)

    def _solve_rows(
        self, locations: FloatArray, inverse_ratios: FloatArray | float, starts: _StartingPoints
    ) -> FloatArray:
        ratios, has_common_scale = self._expand_ratios(inverse_ratios), np.all(inverse_ratios == 1)
        return _compute_quantiles(
            locations, ratios, has_common_scale, self._components, starts, self._scale
        )

    def _expand_ratios(self, inverse_ratios: FloatArray | float) -> FloatArray:
        """Return a contiguous array with a column for each draw, and one row or all."""
        return np.atleast_2d(inverse_ratios) * np.ones(self._components.shape[1])


def draw_errors(
    sigma: FloatArray, nu: FloatArray, row_count: int, rng: np.random.Generator
) -> FloatArray:
    """Draw σ·t(ν) with shape (draws, rows), on the log scale because t overflows for tiny ν."""
    shape, half = (len(nu), row_count), nu[:, None] / 2
    log_weight = np.log(rng.standard_gamma(half + 1, shape) / half)
    log_weight -= rng.standard_exponential(shape) / half
    with np.errstate(over="ignore"):
        return rng.standard_normal(shape) * np.exp(
            _compute_log_scale(sigma)[:, None] - log_weight / 2
        )


def _compute_log_scale(sigma: FloatArray) -> FloatArray:
    """Return log σ, which is finite even for a draw of `sigma` that underflowed to 0."""
    return np.log(np.maximum(sigma, np.finfo(float).smallest_subnormal))


def _tabulate_components(sigma: FloatArray, nu: FloatArray, skew: FloatArray | float) -> FloatArray:
    distinct, inverse_indices = np.unique(nu, return_inverse=True)
    nus = distinct[:, None]
    # k is about where the tail begins. It gives S at least six digits for every ν.
    k = 1 / np.sqrt(1 + nus / 12)
    u = k * (1 + _NODES[:-1]) / (1 - _NODES[:-1])
    z = u * np.sqrt(nus)
    log_tails = np.empty(z.shape)
    for block in iter_row_slices(*z.shape):  # Ctrl-C is handled only between compiled calls.
        values, block_nu = z[block].ravel(), np.repeat(distinct[block], _DEGREE)
        limits = np.zeros(len(values)), np.full(len(values), np.inf)
        log_tails[block] = compute_log_intervals(values, *limits, block_nu)[0].reshape(-1, _DEGREE)
    g = np.exp(log_tails - compute_log_density(z, nus)) * np.sqrt(nus) * (k + u) / (1 + u * u)
    mode_density = np.exp(compute_log_density(0.0, nu))
    polynomials = (np.column_stack([g, np.ones(len(g))]) @ _TO_POWERS.T)[inverse_indices].T
    inverse_scale, skew = 1 / (sigma * np.sqrt(nu)), np.broadcast_to(skew, nu.shape)
    scalars = [inverse_scale, k[inverse_indices, 0], (nu + 1) / 2, skew, mode_density / sigma]
    return np.ascontiguousarray(np.vstack([scalars, polynomials * mode_density / np.sqrt(nu)]))


@partial(compile_kernel, inline="always")
def _compute_inverse_power(t: float, power: float) -> float:
    """Return (1 + t)^−power to nine digits, without the libm calls that would prevent SIMD."""
    bits = np.float64(1 + t).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    fraction = t if exponent == 0 else np.int64(bits - (exponent << 52)).view(np.float64) - 1
    s = fraction / (2 + fraction)
    series = 0.0
    for k in range(len(_LOG_SERIES)):
        series = series * (s * s) + _LOG_SERIES[k]
    x = max(-power * (np.int32(exponent) + s * series * (1 / math.log(2))), -900.0)
    integer_part = np.floor(x + 0.5)
    series = 0.0
    for k in range(len(_EXP_SERIES)):
        series = series * (x - integer_part) + _EXP_SERIES[k]
    return series * np.int64((np.int64(np.int32(integer_part)) + 1023) << 52).view(np.float64)


@compile_simd
def _sum_components(
    y: float, locations: FloatArray, inverse_ratios: FloatArray, components: FloatArray
) -> tuple[float, float, float, float, float]:
    """Sum the components at `y`.

    Return the count of `locations` below `y`, the sums of the signed tail probabilities, densities
    and density derivatives, and the largest inverse curvature length.
    """
    below_count = tails = density = derivative = 0.0
    # Bit patterns sort as positive floats do, and an integer maximum vectorizes.
    curvature: Any = 0
    for s in range(len(locations)):
        sign = math.copysign(1.0, y - locations[s])
        side_scale = 1 + sign * components[_SKEW, s]
        inverse_scale = components[_INVERSE_SCALE, s] * inverse_ratios[s] / side_scale
        u = min(abs(y - locations[s]) * inverse_scale, 1e150)
        inverse = 1 / (components[_TAIL_START, s] + u)
        v = (u - components[_TAIL_START, s]) * inverse
        g = 0.0
        for k in range(_DEGREE + 1):
            g = g * v + components[_POLYNOMIAL + k, s]
        kernel = _compute_inverse_power(u * u, components[_POWER, s])
        component_density = components[_MODE_DENSITY, s] * inverse_ratios[s] * kernel
        below_count += 0.5 + 0.5 * sign
        tails -= sign * side_scale * kernel * (1 + u * u) * inverse * g
        density += component_density
        score = 2 * components[_POWER, s] * inverse_scale * sign * u / (1 + u * u)
        derivative -= component_density * score
        curvature = max(curvature, np.float64(inverse * inverse_scale).view(np.int64))
    return below_count, tails, density, derivative, np.int64(curvature).view(np.float64)


@compile_kernel
def _solve_quantile(
    locations: FloatArray,
    inverse_ratios: FloatArray,
    components: FloatArray,
    p: float,
    y: float,
    max_step: float,
    limit: float,
) -> float:
    """Find the `p` quantile by Halley's method from `y`, safeguarded by expansion and bisection."""
    low, high, previous_step = -math.inf, math.inf, math.inf
    while abs(y) < limit:
        below_count, tails, density, derivative, curvature = _sum_components(
            y, locations, inverse_ratios, components
        )
        excess = (below_count - p * len(locations)) + tails  # This order avoids cancellation.
        low, high = (y, high) if excess < 0 else (low, y)
        step = -excess / density
        correction = step * (derivative / density) / 2
        has_converged = (
            abs(step) * curvature < _STEP_TOLERANCE and abs(correction) < _MAX_CORRECTION
        )
        if abs(correction) < 0.5:
            step /= 1 + correction
        if has_converged or y + step == y:
            return y + step
        if high - low == math.inf:
            step = step if abs(step) < max_step else math.copysign(max_step, -excess)
            max_step *= 4
        elif not (low < y + step < high and abs(step) < previous_step / 2):
            step = (low / 2 + high / 2) - y
            if not low < y + step < high:
                return y
        y, previous_step = y + step, abs(step)
    return math.copysign(math.inf, y)


@compile_simd
def _compute_mean_and_spread(values: FloatArray) -> tuple[float, float]:
    """Return the mean and the normal-consistent mean absolute deviation, which avoids overflow."""
    mean = deviation = 0.0
    for s in range(len(values)):
        mean += values[s]
    mean /= len(values)
    for s in range(len(values)):
        deviation += abs(values[s] - mean)
    return mean, deviation / len(values) * math.sqrt(math.pi / 2)


@compile_kernel
def _compute_quantiles(
    locations: FloatArray,
    inverse_ratios: FloatArray,
    has_common_scale: bool,
    components: FloatArray,
    starts: _StartingPoints,
    median_sigma: float,
) -> FloatArray:
    """Solve for each quantile by series, or else from a normal approximation to `locations`."""
    out = np.empty((len(starts.probabilities), len(locations)))
    for i in range(len(locations)):
        row_ratios = inverse_ratios[i % len(inverse_ratios)]
        mean, spread = _compute_mean_and_spread(locations[i])
        ratio = 1.0 if has_common_scale else 1 / _compute_mean_and_spread(row_ratios)[0]
        center, scale = mean + ratio * starts.error_median, ratio * median_sigma + spread
        limit = abs(center) + _MAX_DISTANCE * scale
        for j, p in enumerate(starts.probabilities):
            error, score = starts.error_quantiles[j], starts.normal_quantiles[j]
            if has_common_scale and _MIN_RADIUS_RATIO * spread < starts.radii[j]:
                shift = solve_shift(locations[i], mean, starts.radii[j], starts.coefficients[j])
                out[j, i] = mean + (error + shift)
                if not math.isnan(shift):
                    continue
            distance = math.hypot(ratio * (error - starts.error_median), score * spread)
            start = center + math.copysign(distance, score)
            out[j, i] = _solve_quantile(
                locations[i], row_ratios, components, p, start, (distance + scale) / 4, limit
            )
    return out


@compile_kernel
def _compute_cdf(
    values: FloatArray, locations: FloatArray, inverse_ratios: FloatArray, components: FloatArray
) -> FloatArray:
    out = np.empty(len(values))
    for i in range(len(values)):
        row_ratios = inverse_ratios[i % len(inverse_ratios)]
        sums = _sum_components(values[i], locations[i], row_ratios, components)
        out[i] = (sums[0] + sums[1]) / locations.shape[1]
    return out
