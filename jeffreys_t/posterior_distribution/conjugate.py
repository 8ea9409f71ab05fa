"""The posterior of the normal model, which needs no draws for linear expressions."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import special

from jeffreys_t.conjugate import NormalPosterior
from jeffreys_t.numerics import student_t
from jeffreys_t.posterior_distribution.base import PosteriorDistribution
from jeffreys_t.posterior_distribution.chunks import map_row_chunks
from jeffreys_t.posterior_distribution.expression import (
    Comparison,
    Expression,
    LinearForm,
    Parameter,
)
from jeffreys_t.posterior_distribution.leave_one_out import (
    REFIT_TOLERANCE,
    PointwiseLoo,
    compute_hat_values,
)
from jeffreys_t.posterior_distribution.location_scale import Rows, compute_sqrt_weights
from jeffreys_t.utils.typing import FloatArray

_SIGMA = Parameter("sigma")
_PROPORTIONALITY_TOLERANCE = 1e-14


class ConjugateDistribution(PosteriorDistribution):
    """Exact for a linear combination of the coefficients, for σ, and for predictions."""

    @cached_property
    def closed_form(self) -> NormalPosterior:
        return NormalPosterior.from_spec(self.regression.spec)

    def compute_quantiles(self, expression: Expression, probabilities: FloatArray) -> FloatArray:
        if expression == LinearForm({_SIGMA: 1.0}):
            return self.closed_form.compute_sigma_quantiles(probabilities)
        if isinstance(expression, LinearForm) and _SIGMA not in expression.weights:
            combination = self._collect_coefficient_weights(expression)
            location = combination[None] @ self.closed_form.coefficients
            scale = self.closed_form.compute_marginal_scale(combination[None])
            quantiles = self._compute_t_quantiles(location, scale, probabilities)
            return quantiles[:, 0] + expression.constant
        return super().compute_quantiles(expression, probabilities)

    def compute_hdi(self, expression: Expression, ci_prob: float) -> FloatArray:
        if expression == LinearForm({_SIGMA: 1.0}):
            return self.closed_form.compute_sigma_hdi(ci_prob)
        if isinstance(expression, LinearForm) and _SIGMA not in expression.weights:
            return self.compute_quantiles(expression, 0.5 + np.array([-0.5, 0.5]) * ci_prob)
        return super().compute_hdi(expression, ci_prob)

    def compute_probability(self, comparisons: Sequence[Comparison]) -> float:
        if interval := _reduce_to_interval(comparisons):
            direction, lower, upper = interval
            if _SIGMA not in direction.weights:
                combination = self._collect_coefficient_weights(direction)
                return self.closed_form.compute_interval_probability(combination, lower, upper)
            if len(direction.weights) == 1:
                return self.closed_form.compute_sigma_probability(lower, upper)
        return super().compute_probability(comparisons)

    def summarize_combinations(
        self, combinations: FloatArray, shifts: FloatArray, probabilities: FloatArray
    ) -> FloatArray:
        posterior = self.closed_form
        location = combinations @ posterior.coefficients + shifts[:, 0]
        scale = posterior.compute_marginal_scale(combinations)
        t = np.divide(location, scale, out=np.where(location > 0, np.inf, -np.inf), where=scale > 0)
        quantiles = self._compute_t_quantiles(location, scale, probabilities)
        return np.vstack([quantiles, special.stdtr(posterior.df, t)])

    def compute_location_quantiles(self, rows: Rows, probabilities: FloatArray) -> FloatArray:
        return self._compute_t_quantiles(*self._compute_marginals(rows, False), probabilities)

    def compute_predictive_quantiles(self, rows: Rows, probabilities: FloatArray) -> FloatArray:
        return self._compute_t_quantiles(*self._compute_marginals(rows, True), probabilities)

    def compute_predictive_cdf(self, rows: Rows, values: FloatArray) -> FloatArray:
        residuals, scale = self._compute_predictive_residuals(rows, values)
        return special.stdtr(self.closed_form.df, residuals / scale)

    def compute_predictive_log_density(self, rows: Rows, values: FloatArray) -> FloatArray:
        residuals, scale = self._compute_predictive_residuals(rows, values)
        with np.errstate(over="ignore"):
            return student_t.compute_log_density(residuals / scale, self.closed_form.df) - np.log(
                scale
            )

    def estimate_loo(self, refit: bool) -> PointwiseLoo:
        """Downdate the fit by each observation, unless that would cause cancellation."""
        observations, posterior = self.regression.observations, self.closed_form
        leverage = compute_hat_values(observations.X, observations.sqrt_weights)
        inverse_scale = observations.sqrt_weights / math.sqrt(posterior.ssr)
        location = observations.X @ posterior.coefficients
        residuals = (observations.adjusted_response - location) * inverse_scale
        lpd = _compute_log_t_density(residuals, (1 + leverage) / posterior.df, posterior.df)
        elpd_loo = np.full(observations.n, np.nan)
        if (df := posterior.df - 1) > 0:
            complement = np.where(leverage < 1 - REFIT_TOLERANCE, 1 - leverage, np.nan)
            ssr_ratio = 1 - residuals * residuals / complement
            ssr_ratio = np.where(ssr_ratio > REFIT_TOLERANCE, ssr_ratio, np.nan)
            squared_scale = ssr_ratio / complement / df
            elpd_loo = _compute_log_t_density(residuals / complement, squared_scale, df)
        log_jacobian, k = np.log(inverse_scale), np.zeros(len(lpd))
        return PointwiseLoo(elpd_loo + log_jacobian, lpd + log_jacobian, k, k, np.isnan(elpd_loo))

    def estimate_log_marginal_likelihood(
        self, nu_min: float, rng: np.random.Generator
    ) -> tuple[float, float]:
        return self.closed_form.log_marginal_likelihood, 0.0

    def _compute_predictive_residuals(
        self, rows: Rows, values: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return `values` minus the location of the predictive t, and its scale."""
        location, scale = self._compute_marginals(rows, True)
        return values - location, scale

    def _compute_marginals(self, rows: Rows, with_error: bool) -> tuple[FloatArray, FloatArray]:
        """Return the location and the scale of the t of Xβ at `rows`, or of a new response."""
        variance_factors = with_error / compute_sqrt_weights(rows) ** 2

        # A chunk has few levels of a large factor, so its product skips most columns.
        def compute_scales(chunk: slice) -> FloatArray:
            return self.closed_form.compute_marginal_scale(rows.X[chunk], variance_factors[chunk])

        location = rows.X @ self.closed_form.coefficients
        return location, map_row_chunks(
            compute_scales, len(location), rows.X.shape[1], "Predicting"
        )

    def _compute_t_quantiles(
        self, location: FloatArray, scale: FloatArray, probabilities: FloatArray
    ) -> FloatArray:
        return location + special.stdtrit(self.closed_form.df, probabilities)[:, None] * scale

    def _collect_coefficient_weights(self, form: LinearForm) -> FloatArray:
        return form.collect_weights("beta", self.regression.observations.p)


def _reduce_to_interval(
    comparisons: Sequence[Comparison],
) -> tuple[LinearForm, float, float] | None:
    """Return the one linear form that `comparisons` bound, and its limits; otherwise None."""
    first = comparisons[0].expression
    if not isinstance(first, LinearForm):
        return None
    pivot = max(first.weights, key=lambda parameter: abs(first.weights[parameter]))
    direction = {key: weight / first.weights[pivot] for key, weight in first.weights.items()}
    lower, upper = -math.inf, math.inf
    for comparison in comparisons:
        form = comparison.expression
        if not isinstance(form, LinearForm) or form.weights.keys() != direction.keys():
            return None
        factor = form.weights[pivot]
        if not all(
            math.isclose(form.weights[key], factor * weight, rel_tol=_PROPORTIONALITY_TOLERANCE)
            for key, weight in direction.items()
        ):
            return None
        limit = -form.constant / factor
        is_lower_limit = comparison.relation(factor, 0)
        lower, upper = (max(lower, limit), upper) if is_lower_limit else (lower, min(upper, limit))
    return LinearForm(direction), lower, upper


def _compute_log_t_density(
    residuals: FloatArray, squared_scale: FloatArray, df: float
) -> FloatArray:
    z = residuals / np.sqrt(squared_scale)
    return student_t.compute_log_density(z, df) - 0.5 * np.log(squared_scale)
