"""Independence Metropolis sampling from the prior, for up to three residual degrees of freedom.

Such data say almost nothing about ν and the latent weights, so their prior is a good proposal. It
reaches values of ν at which σ is below the rounding error of β, where no local sampler can move.
With N an orthonormal basis of the residual space and V the latent variances, the likelihood
integrated over β and σ is |NᵀVN|^−½ · (yᵀN(NᵀVN)⁻¹Nᵀy)^(−df/2), up to a constant.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, softmax

from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.sampling.density.prior_table import evaluate_log_prior, tabulate_prior
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.method import Budget, SamplingResult, build_draws
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.specification.prior_normalization import ASINH_LOG_EXCESS_RANGE
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray, IndexArray

MAX_RESIDUAL_DF = 3
_GRID_EDGES = np.sinh(np.linspace(*ASINH_LOG_EXCESS_RANGE, 2049))  # Of u.
_MIN_NU = 1e-12  # A smaller ν gives the same clipped variances, and their differences would cancel.
# Log variances are clipped to this far from the largest, which changes nothing above 1e-13.
_MAX_LOG_VARIANCE_RANGE = 60.0
_NEGLIGIBLE_LOADING = 1e-13


@dataclass(frozen=True, eq=False)
class _LatentModel:
    target: TargetDensity

    @cached_property
    def columns(self) -> FloatArray:
        return self.target.whiten_rows(slice(None)).columns

    @cached_property
    def residual_basis(self) -> FloatArray:
        basis = np.linalg.qr(self.columns[:-1].T, mode="complete")[0][:, self.target.p :]
        return np.where(np.abs(basis) > _NEGLIGIBLE_LOADING, basis, 0)

    @property
    def residual_df(self) -> int:
        return self.residual_basis.shape[1]

    @cached_property
    def grid_probabilities(self) -> FloatArray:
        """The prior of each cell of u, reduced at small ν, where the likelihood falls."""
        u = (_GRID_EDGES[1:] + _GRID_EDGES[:-1]) / 2
        log_probabilities = self.compute_log_prior(u) + np.log(np.diff(_GRID_EDGES))
        nu = self.target.nu_lower + np.exp(u)
        return softmax(log_probabilities - (self.residual_df - 1) / 2 * np.log1p(1 / nu))

    def compute_log_prior(self, u: FloatArray) -> FloatArray:
        return _evaluate_prior_table(
            tabulate_prior(self.target.spec.prior, self.target.nu_lower), u
        )

    def draw_u(self, count: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return values of u, and the log ratio of their prior to their proposal density."""
        if self.target.atoms:
            values, log_probabilities = self.target.atoms
            return rng.choice(np.log(values), count, p=softmax(log_probabilities)), np.zeros(count)
        cells = rng.choice(len(self.grid_probabilities), count, p=self.grid_probabilities)
        widths = np.diff(_GRID_EDGES)[cells]
        u = _GRID_EDGES[cells] + widths * rng.random(count)
        return u, self.compute_log_prior(u) - np.log(self.grid_probabilities[cells] / widths)

    def draw_proposals(self, count: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return positions (θ, log σ, u) and their log importance weights."""
        basis, df, shape = (
            self.residual_basis,
            self.target.spec.sigma_df,
            (count, self.columns.shape[1]),
        )
        u, log_weights = self.draw_u(count, rng)
        half_nu = np.maximum(self.target.nu_lower + np.exp(u), _MIN_NU)[:, None] / 2
        log_variances = rng.standard_exponential(shape) / half_nu
        log_variances -= np.log(rng.standard_gamma(half_nu + 1, shape) / half_nu)
        log_unit = log_variances[:, basis.any(axis=1)].max(axis=1)
        log_ratios = log_variances - log_unit[:, None]
        scales = np.exp(log_ratios.clip(-_MAX_LOG_VARIANCE_RANGE, _MAX_LOG_VARIANCE_RANGE) / 2)

        Q, R = np.linalg.qr(scales[..., None] * basis)
        projection = np.broadcast_to(self.columns[-1] @ basis, (count, self.residual_df))
        whitened = np.linalg.solve(R.mT, projection[..., None])[..., 0]
        norms = np.linalg.norm(whitened, axis=1)
        log_weights -= np.log(np.abs(R.diagonal(axis1=1, axis2=2))).sum(axis=1) + df * np.log(norms)
        log_weights += (df - self.residual_df) / 2 * log_unit

        # Normal errors, conditioned on their projection onto the residual space.
        sigma = norms / np.sqrt(rng.chisquare(df, count))
        errors = sigma[:, None] * rng.standard_normal(shape)
        errors += np.matvec(Q, whitened - np.vecmat(errors, Q))
        theta = (self.columns[-1] - scales * errors) @ self.pseudoinverse
        return np.column_stack([theta, np.log(sigma) - log_unit / 2, u]), log_weights

    @cached_property
    def pseudoinverse(self) -> FloatArray:
        return np.linalg.pinv(self.columns[:-1])


def sample_from_prior(
    target: TargetDensity, budget: Budget, settings: SamplerSettings, rng: np.random.Generator
) -> Iterator[SamplingResult]:
    """Yield runs with four times the thinning of the last, until `budget` is used."""
    model, n = _LatentModel(target), target.observations.n
    proposal_cost = 3000 + n * (100 + target.p / 4)
    max_count = budget.count_evaluations(proposal_cost, settings)
    thinning = 4 ** (model.residual_df - 1)
    while True:
        yield _run_chains(model, thinning, settings, rng)
        thinning *= 4
        if thinning * settings.chains * settings.draws > max_count:
            return


def _run_chains(
    model: _LatentModel, thinning: int, settings: SamplerSettings, rng: np.random.Generator
) -> SamplingResult:
    chains = [_run_chain(model, settings.draws, thinning, rng) for _ in range(settings.chains)]
    positions, log_means = map(np.array, zip(*chains, strict=True))
    log_mean = logsumexp(log_means, b=1 / log_means.size)
    error = np.exp(log_means - log_mean).std() / math.sqrt(log_means.size)
    estimate = float(log_mean + model.target.log_normal_constant), float(error)
    return SamplingResult(build_draws(model.target, positions, {}), lambda _: estimate)


def _run_chain(
    model: _LatentModel, draw_count: int, thinning: int, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the positions, and the log of the mean weight of each draw's proposals."""
    position, log_weight = model.draw_proposals(1, rng)
    chain, log_means = [], []
    for run in iter_row_slices(draw_count, thinning * model.columns.shape[1]):
        proposals, log_weights = model.draw_proposals((run.stop - run.start) * thinning, rng)
        log_means.append(logsumexp(log_weights.reshape(-1, thinning), axis=1, b=1 / thinning))
        proposals, log_weights = (
            np.vstack([position, proposals]),
            np.append(log_weight, log_weights),
        )
        states = select_states(log_weights, rng.standard_exponential(len(log_weights)))
        chain.append(proposals[states[thinning::thinning]])
        position, log_weight = proposals[states[-1]], log_weights[states[-1]]
    return np.concatenate(chain), np.concatenate(log_means)


@compile_kernel
def select_states(log_weights: FloatArray, exponentials: FloatArray) -> IndexArray:
    """Return the index of the current state after each proposal; the first is the initial state."""
    states = np.zeros(len(log_weights), np.intp)
    for i in range(1, len(states)):
        is_accepted = log_weights[i] + exponentials[i] > log_weights[states[i - 1]]
        states[i] = i if is_accepted else states[i - 1]
    return states


@compile_kernel
def _evaluate_prior_table(table: FloatArray, u: FloatArray) -> FloatArray:
    values = np.empty(len(u))
    for i in range(len(u)):
        values[i] = evaluate_log_prior(table, u[i])[0]
    return values
