"""The posterior of the normal model, in closed form."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse, special

from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.numerics.student_t import LOG_SQRT_TWO_PI
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.specification.families import check_builtin_family
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import FloatArray

_DRAW_BLOCK_SIZE = 2**19
_MAX_SPARSE_DENSITY = 0.03  # Above this fraction of nonzero entries, a dense product is faster.


@dataclass(frozen=True, eq=False)
class NormalPosterior:
    """σ² ~ InvGamma(df/2, ssr/2), and β | σ ~ Normal(coefficients, σ²·factor·factorᵀ).

    So c'β has a t distribution with `df` degrees of freedom, location c'`coefficients` and scale
    `scale`·‖c'`factor`‖.
    """

    coefficients: FloatArray
    factor: FloatArray
    ssr: float
    df: float
    log_marginal_likelihood: float  # Against the measure dβ dlog σ.

    @classmethod
    def from_spec(cls, spec: RegressionSpec) -> Self:
        """Solve the weighted least-squares problem of `spec`."""
        check_builtin_family(spec.family)
        observations = spec.observations
        X, y = observations.X, observations.adjusted_response
        sqrt_weights = observations.sqrt_weights
        design = observations.factor_design
        coefficients, factor = design.solve_least_squares(y, sqrt_weights)
        # One step of iterative refinement undoes the cancellation from a large mean of y.
        residuals = y - X @ coefficients
        step = design.solve_least_squares(residuals, sqrt_weights)[0]
        ssr = float(np.square((residuals - X @ step) * sqrt_weights).sum())
        residual_df = observations.n - observations.p
        df = spec.sigma_df
        log_marginal_likelihood = (
            np.log(sqrt_weights).sum()
            + np.log(np.abs(np.diag(factor))).sum()
            - residual_df * LOG_SQRT_TWO_PI
            + math.lgamma(df / 2)
            - df / 2 * math.log(ssr / 2)
            - math.log(2)
        )
        return cls(coefficients + step, factor, ssr, df, float(log_marginal_likelihood))

    @property
    def scale(self) -> float:
        """The residual standard error when a = 1."""
        return math.sqrt(self.ssr / self.df)

    def compute_interval_probability(
        self, combination: FloatArray, lower: float, upper: float
    ) -> float:
        """Return P(`lower` < c'β < `upper`) for the vector c = `combination`."""
        location = combination @ self.coefficients
        t = (np.array([lower, upper]) - location) / self.compute_marginal_scale(combination)
        return _subtract_tails(special.stdtr(self.df, t), special.stdtr(self.df, -t))

    def compute_sigma_quantiles(self, probabilities: FloatArray) -> FloatArray:
        """Return quantiles of σ."""
        return np.sqrt(self.ssr / special.chdtri(self.df, probabilities))

    def compute_sigma_hdi(self, probability: float) -> FloatArray:
        """Return the interval of σ with `probability` whose limits have equal densities."""
        from scipy import optimize

        def compute_limits(lower_tail: float) -> FloatArray:
            return self.compute_sigma_quantiles(np.array([lower_tail, lower_tail + probability]))

        def compare_log_densities(lower_tail: float) -> float:
            sigma = compute_limits(lower_tail)
            return np.diff(-(self.df + 1) * np.log(sigma) - self.ssr / sigma**2 / 2)[0]

        # The density is skewed to the right, so the lower tail is the smaller one.
        bracket = np.finfo(float).tiny, (1 - probability) / 2
        return compute_limits(
            optimize.brentq(compare_log_densities, *bracket, xtol=1e-300, maxiter=2000)
        )

    def compute_sigma_probability(self, lower: float, upper: float) -> float:
        """Return P(`lower` < σ < `upper`)."""
        chi2 = [self.ssr / limit / limit if limit > 0 else math.inf for limit in (lower, upper)]
        return _subtract_tails(special.chdtrc(self.df, chi2), special.chdtr(self.df, chi2))

    def draw(self, chains: int, draws: int, rng: np.random.Generator) -> Draws:
        """Draw independent samples of β and σ."""
        sigma = np.sqrt(self.ssr / rng.chisquare(self.df, (chains, draws)))
        p = len(self.factor)
        beta = np.empty((chains * draws, p))
        for row_slice in iter_row_slices(len(beta), p, _DRAW_BLOCK_SIZE):
            deviations = rng.standard_normal(beta[row_slice].shape) @ self._compact_factor.T
            beta[row_slice] = self.coefficients + sigma.ravel()[row_slice, None] * deviations
        return Draws({"beta": beta.reshape(chains, draws, p), "sigma": sigma}, method="conjugate")

    @cached_property
    def _compact_factor(self) -> FloatArray | sparse.csr_array:
        """`factor`, as a sparse array if the block elimination of a large factor left it sparse."""
        is_sparse = np.count_nonzero(self.factor) < _MAX_SPARSE_DENSITY * self.factor.size
        return sparse.csr_array(self.factor) if is_sparse else self.factor

    def compute_marginal_scale(
        self, combinations: FloatArray, variance_factor: FloatArray | float = 0.0
    ) -> FloatArray:
        """Return the scale of the t distribution of c'β + σε√`variance_factor` for each row c."""
        # A contrast has few terms, and the whole factor may have millions of entries.
        is_used = np.atleast_2d(combinations).any(axis=0)
        factor = self._compact_factor
        if is_used.mean() <= 0.5:
            combinations, factor = combinations[..., is_used], factor[is_used]
        squared_norm = np.square(combinations @ factor).sum(axis=-1)
        return self.scale * np.sqrt(squared_norm + variance_factor)


def _subtract_tails(cdf: FloatArray, survival: FloatArray) -> float:
    """Return the probability between two limits from the smaller tails, to avoid cancellation."""
    return max(0.0, float(survival[0] - survival[1] if survival[0] < 0.5 else cdf[1] - cdf[0]))
