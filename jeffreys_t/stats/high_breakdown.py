"""Outlier detection by a high-breakdown fit, which bad leverage points cannot mask.

Such points tilt a normal or t fit until their own residuals are small. So this fit starts from the
rows whose predictors are typical, and then adds every row within the prediction interval of the
inliers, in the manner of BACON (Billor, Hadi & Velleman 2000).
"""

import numpy as np
from scipy import special

from jeffreys_t.numerics.least_squares import (
    compute_leverages,
    invert_upper,
)
from jeffreys_t.posterior_distribution.pointwise import find_shortest_residual
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import BoolArray, FloatArray

NORMAL_MAD = special.ndtri(0.75)  # The median absolute deviation of a standard normal.
_TAIL_PROBABILITY = 0.025
_MIN_BONFERRONI_COUNT = 100
_MAX_ITERATIONS = 30
# Excluded rows keep this weight, so that a term that only they identify is still defined.
_EXCLUDED_SQRT_WEIGHT = 1e-5
# These are in units of the scale of the inliers.
_CONVERGENCE_TOLERANCE, _MAX_INITIAL_RESIDUAL = 0.02, 2.5
_HIGH_LEVERAGE_RATIO = 2  # A high leverage is over this multiple of the mean.
_CONCENTRATION_STEPS, _COVARIANCE_RIDGE = 5, 0.01


def compute_outlier_tail(row_count: int) -> float:
    """Return the one-sided tail probability at which 95% of normal samples have no outlier."""
    return _TAIL_PROBABILITY / max(row_count, _MIN_BONFERRONI_COUNT)


def detect_outliers(
    observations: Observations, skew: float = 0.0, min_scale: float = 0.0
) -> tuple[BoolArray, BoolArray]:
    """Mark the rows that the inliers cannot predict, and those of them with high leverage.

    The inliers are two-piece normal with `skew`, and their scale is at least `min_scale`.
    """
    X, sqrt_weights, (n, p) = observations.X, observations.sqrt_weights, observations.X.shape
    distance = compute_mahalanobis_distances(X)
    fit = _fit_typical_rows(observations, distance)
    fit.min_scale = np.maximum(fit.min_scale, min_scale)
    is_inlier = (distance <= 1) & (np.abs(fit.residuals) < _MAX_INITIAL_RESIDUAL * fit.scale)
    # Clear inliers are added first, so that they stabilize the fit before the borderline ones.
    for tail in (_TAIL_PROBABILITY, compute_outlier_tail(n)):
        for _ in range(_MAX_ITERATIONS):
            # The value imputed for a censored row does not reduce the variance of the fit.
            is_informative = is_inlier & fit.is_uncensored
            if (df := is_informative.sum() - p) < 1:
                return np.zeros(n, dtype=bool), np.zeros(n, dtype=bool)
            outlyingness = np.maximum(np.hypot(1, fit.residuals / fit.scale), distance)
            excluded_factors = _EXCLUDED_SQRT_WEIGHT / outlyingness
            fit.update_residuals(np.where(is_inlier, 1.0, excluded_factors))
            fit.set_scale(np.linalg.norm(fit.residuals[is_inlier]) / np.sqrt(is_inlier.sum() - p))
            factors = np.where(is_informative, 1.0, excluded_factors)
            leverage = fit.design.compute_leverages(sqrt_weights, sqrt_weights * factors)
            shortest = find_shortest_residual(fit.recorded_residuals, *fit.bounds)
            cutoff = -special.stdtrit(df, tail)
            cutoffs = np.where(shortest * skew > 0, _stretch_cutoff(cutoff, abs(skew)), cutoff)
            half_width = cutoffs * fit.scale * np.sqrt(1 + leverage)
            is_new_inlier = ~is_inlier & (np.abs(shortest) < half_width)
            if not is_new_inlier.any():
                break
            is_inlier |= is_new_inlier
    has_high_leverage = leverage > _HIGH_LEVERAGE_RATIO * p / fit.is_uncensored.sum()
    return ~is_inlier, ~is_inlier & has_high_leverage


def _stretch_cutoff(cutoff: float, skew: float) -> float:
    """Return the `cutoff` on a two-piece normal's long side, in SDs from its mean."""
    mean = 2 * skew * np.sqrt(2 / np.pi)
    return max(cutoff, ((1 + skew) * cutoff - mean) / np.sqrt(1 + 3 * skew**2 - mean**2))


class _ReweightedFit:
    """Weighted least squares, with residuals multiplied by the square roots of the weights.

    A rounded or censored response is imputed from the fitted normal distribution, truncated to its
    interval. Its quantile there is drawn once, so that the iteration converges.
    """

    def __init__(self, observations: Observations, factors: FloatArray) -> None:
        self.observations, sqrt_weights = observations, observations.sqrt_weights
        self.design = observations.factor_design
        self.bounds = observations.bounds[0] * sqrt_weights, observations.bounds[1] * sqrt_weights
        self.is_uncensored = np.isfinite(self.bounds).all(axis=0)
        self.probabilities = np.random.default_rng(0).random((~observations.is_point).sum())
        # On a coarse grid most residuals may be 0, which does not make the next value an outlier.
        spacings = np.diff(np.unique(observations.y))
        self.min_scale = (spacings.min() / 2 if len(spacings) else 1e-100) * np.median(sqrt_weights)
        self.recorded_residuals = self.residuals = observations.adjusted_response * sqrt_weights
        self.scale = np.inf
        self.update_residuals(factors)

    def set_scale(self, scale: float) -> None:
        self.scale = max(scale, self.min_scale)

    def update_residuals(self, factors: FloatArray) -> None:
        """Refit, with the square root of each row's weight multiplied by `factors`."""
        response = self.observations.adjusted_response
        sqrt_weights, is_interval = self.observations.sqrt_weights, ~self.observations.is_point
        # This starts from the response: an extreme outlier leaves rounding error in residuals.
        imputed = response + (self.residuals - self.recorded_residuals) / sqrt_weights
        fitted = self.design.compute_fitted(imputed, sqrt_weights * factors)
        self.recorded_residuals = (response - fitted) * sqrt_weights
        self.residuals = self.recorded_residuals.copy()
        if is_interval.any() and self.scale < np.inf:
            lower, upper = (
                (self.recorded_residuals + bound)[is_interval] / self.scale for bound in self.bounds
            )
            z = _compute_truncated_normal_quantiles(lower, upper, self.probabilities)
            self.residuals[is_interval] = self.scale * z


def _fit_typical_rows(observations: Observations, distance: FloatArray) -> _ReweightedFit:
    """Fit a Cauchy M-estimator to the rows whose robust `distance` is at most 1."""
    is_typical = distance <= 1
    factors = np.where(is_typical, 1.0, _EXCLUDED_SQRT_WEIGHT / np.maximum(distance, 1))
    fit = _ReweightedFit(observations, factors)
    # The median of the residuals, apart from the p that the fit can make 0.
    probability = min(1.0, (is_typical.sum() + observations.p) / (2 * is_typical.sum()))
    for _ in range(_MAX_ITERATIONS):
        previous_scale, previous_residuals = fit.scale, fit.residuals
        fit.set_scale(np.quantile(np.abs(fit.residuals[is_typical]), probability) / NORMAL_MAD)
        fit.update_residuals(factors / np.hypot(1, fit.residuals / (NORMAL_MAD * fit.scale)))
        change = np.abs(fit.residuals - previous_residuals)[is_typical].max()
        if max(change, abs(fit.scale - previous_scale)) < _CONVERGENCE_TOLERANCE * fit.scale:
            break
    return fit


def _compute_truncated_normal_quantiles(
    lower: FloatArray, upper: FloatArray, probabilities: FloatArray
) -> FloatArray:
    """Return standard normal quantiles on intervals that may be far in a tail or very narrow."""
    sign = np.where(lower + upper > 0, -1.0, 1.0)
    log_lower, log_upper = special.log_ndtr(np.sort([sign * lower, sign * upper], axis=0))
    log_cdf = np.logaddexp(log_lower + np.log1p(-probabilities), log_upper + np.log(probabilities))
    return np.clip(sign * special.ndtri_exp(log_cdf), lower, upper)


def compute_mahalanobis_distances(X: FloatArray) -> FloatArray:
    """Return robust Mahalanobis distances, scaled so that 1 is the 97.5% point of normal rows.

    Indicators and other columns that are mostly one value have no robust scale, and are skipped.
    """
    columns = []
    for index in np.flatnonzero(2 * np.count_nonzero(X, axis=0) >= len(X)):
        column = X[:, index]
        centered = column - np.median(column)
        scale = np.median(np.abs(centered)) / NORMAL_MAD
        if scale > 0 and np.ptp(np.abs(centered)) > 0:
            columns.append(centered / scale)
    if not columns:
        return np.zeros(len(X))
    Z, df = np.array(columns), len(columns)
    squared_distance = np.square(Z).sum(axis=0)
    is_inlier = squared_distance <= np.median(squared_distance)
    expected_median = special.chdtri(df, 0.5) / special.chdtri(df, _TAIL_PROBABILITY)
    for _ in range(_CONCENTRATION_STEPS):
        # Without the ridge, collinear inliers would put every other row at an infinite distance.
        covariance = np.cov(Z, aweights=is_inlier, ddof=0) + _COVARIANCE_RIDGE * np.eye(df)
        Z -= Z.mean(axis=1, where=is_inlier, keepdims=True)
        whitening = invert_upper(np.linalg.cholesky(covariance, upper=True))
        squared_distance = compute_leverages(Z.T, np.ones(len(X)), whitening)
        squared_distance *= expected_median / np.median(squared_distance)
        is_inlier = squared_distance <= 1
    return np.sqrt(squared_distance)
