"""A posterior that is known through its draws."""

import numpy as np
from scipy import special

from jeffreys_t.posterior_distribution.base import PosteriorDistribution
from jeffreys_t.posterior_distribution.leave_one_out import (
    PointwiseLoo,
    check_propriety_margin,
    compute_hat_values,
    find_essential_rows,
    find_essential_scale_rows,
)
from jeffreys_t.posterior_distribution.level_integration import LevelIntegrator
from jeffreys_t.posterior_distribution.location_scale import LocationScale, Rows
from jeffreys_t.posterior_distribution.predictive import PredictiveMixture
from jeffreys_t.posterior_distribution.psis import (
    choose_tail_length,
    compute_k_threshold,
    compute_smoothed_loo,
    estimate_psis_loo,
)
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.threads import map_in_threads
from jeffreys_t.utils.typing import FloatArray

MAX_GROUP_REFITS = 8
# Above this Pareto k the weights have no variance, and a row's group effects are integrated out.
_MAX_PLAIN_K, _INTEGRATED_DRAW_COUNT = 0.5, 1000


class SampledDistribution(PosteriorDistribution):
    """The empirical distribution of the draws, whose predictive distribution is a mixture."""

    def compute_location_quantiles(self, rows: Rows, probabilities: FloatArray) -> FloatArray:
        return PredictiveMixture(self.location_scale, rows).compute_median_quantiles(probabilities)

    def compute_predictive_quantiles(self, rows: Rows, probabilities: FloatArray) -> FloatArray:
        return PredictiveMixture(self.location_scale, rows).compute_quantiles(probabilities)

    def compute_predictive_cdf(self, rows: Rows, values: FloatArray) -> FloatArray:
        return PredictiveMixture(self.location_scale, rows).compute_cdf(values)

    def compute_predictive_log_density(self, rows: Rows, values: FloatArray) -> FloatArray:
        return PredictiveMixture(self.location_scale, rows).compute_log_density(values)

    def estimate_loo(self, refit: bool) -> PointwiseLoo:
        observations = self.regression.observations
        leverage = compute_hat_values(observations.X, observations.sqrt_weights)
        check_propriety_margin(self.regression, leverage)
        elpd_loo, lpd, influence_k = estimate_psis_loo(self.location_scale)
        pareto_k = influence_k.copy()
        if observations.groups:
            self._integrate_influential_rows(elpd_loo, pareto_k)
        needs_refit = find_essential_rows(observations, leverage)
        needs_refit |= find_essential_scale_rows(self.regression)
        if refit:
            is_unreliable = pareto_k > compute_k_threshold(self.draws.size)
            if observations.groups:
                is_unreliable[np.argsort(-pareto_k)[MAX_GROUP_REFITS:]] = False
            needs_refit |= is_unreliable
        return PointwiseLoo(elpd_loo, lpd, pareto_k, influence_k, needs_refit)

    def refit_without_row(self, row_index: int) -> float:
        """Estimate `elpd_loo` of a row of a model with group effects, from a fit of the others."""
        rng = np.random.default_rng(row_index)
        draws = self.regression.posterior.drop_row(row_index).sample(SamplerSettings(), rng)
        full, reduced = (
            LevelIntegrator(LocationScale(self.regression.spec, x)).compute_log_likelihood(
                row_index
            )
            for x in (self.draws, draws)
        )
        return _solve_bridge_equation(full, reduced)

    def _integrate_influential_rows(self, elpd_loo: FloatArray, pareto_k: FloatArray) -> None:
        """Replace the entries of rows that dominate their level's effects, in place."""
        step = max(1, self.draws.size // _INTEGRATED_DRAW_COUNT)
        draws = self.draws.select_draws(slice(None, None, step))
        integrator = LevelIntegrator(LocationScale(self.regression.spec, draws))
        is_singleton = (integrator.level_sizes == 1).any(axis=0)
        if not (indices := np.flatnonzero(is_singleton | (pareto_k > _MAX_PLAIN_K))).size:
            return
        tail_length = choose_tail_length(draws)

        def estimate_row(index: int) -> FloatArray:
            return compute_smoothed_loo(integrator.compute_log_likelihood(index)[None], tail_length)

        results = map_in_threads(estimate_row, indices.tolist(), "Integrating effects")
        elpd_loo[indices], _, pareto_k[indices] = np.hstack(results)

    def estimate_log_marginal_likelihood(
        self, nu_min: float, rng: np.random.Generator
    ) -> tuple[float, float]:
        posterior = self.regression.posterior
        if nu_min != self.regression.nu_min:
            posterior = posterior.replace_nu_min(nu_min)
        return posterior.estimate_log_marginal_likelihood(rng)


def _solve_bridge_equation(full: FloatArray, reduced: FloatArray) -> float:
    """Return log p(y_i | y_−i) from row i's log likelihood under draws with and without the row.

    This is Meng and Wong's bridge estimator. The mean under `reduced` alone would be too low for an
    outlier, which needs a larger σ or a smaller ν than those draws reach.
    """
    from scipy import optimize

    shift = np.log(len(full) / len(reduced))

    def compute_imbalance(log_density: float) -> float:
        return special.logsumexp(special.log_expit(reduced + shift - log_density)) - (
            special.logsumexp(special.log_expit(log_density - shift - full))
        )

    values = np.concatenate([full, reduced])
    values = values[np.isfinite(values)]
    margin = 1 + abs(shift) + np.log(len(values))
    return optimize.brentq(
        compute_imbalance, values.min() - margin, values.max() + margin, maxiter=2000
    )
