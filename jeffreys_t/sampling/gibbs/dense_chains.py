"""The Gibbs chains of a design with dense columns: their steps, proposals and tempering."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np
from scipy.linalg import block_diag

from jeffreys_t.numerics.multivariate_t import fit_multivariate_t
from jeffreys_t.sampling.bridge_sampling import estimate_by_clusters
from jeffreys_t.sampling.convergence import REFERENCE_DRAW_COUNT, compute_run_length_factor
from jeffreys_t.sampling.density.layout import ParameterLayout
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.gibbs.chains import Chain, GibbsChains
from jeffreys_t.sampling.gibbs.hamiltonian import Metric
from jeffreys_t.sampling.gibbs.latent_weights import LatentRows
from jeffreys_t.sampling.gibbs.metropolis import (
    ARCHIVE_DF,
    METROPOLIS_STEPS_PER_SWEEP,
    SKEW_STEPS_PER_SWEEP,
    Archive,
    ModeFactors,
    Proposals,
    find_nearest_mode,
)
from jeffreys_t.sampling.gibbs.sweeps import Steps
from jeffreys_t.sampling.method import Budget, SamplingResult, build_draws
from jeffreys_t.sampling.modes.search import Mode, count_separated_modes
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.typing import FloatArray, IndexArray

_ARCHIVE_SIZE = 100  # Draws of each chain in one round of the warm-up.
_WARMUP_ROUNDS = 3
_MAX_CENSORED_FRACTION = 0.15
_CENSORED_SD_FACTOR = 3
_MAX_SKEWED_MIXTURE_NU = 0.6
_LEAPFROG_COUNT = 12
MAX_RIDGE_NU = 0.3  # Up to here, a mode can lie in a ridge that untempered chains do not enter.
_UNTEMPERED_FRACTION = 0.2  # Of the budget.
# Closest near 1: the ridges vanish once power × (ν + 1) is below 1.
_POWERS = np.array([1, 0.93, 0.85, 0.72, 0.52, 0.33])
# R-hat and ESS can pass on a short run that has not yet entered a ridge.
_MIN_OPERATIONS = 2e8
# A skewed model with a ν above this has no ridges, and uses this sampler for its steps in α.
_MAX_SKEWED_RIDGE_NU, _MIN_SKEWED_OPERATIONS = 1.0, 1e7


def _has_useful_weights(mode: Mode) -> bool:
    """Return whether the symmetric normal mixture is close enough to improve on other steps."""
    target = mode.target
    if target.layout.has_skew and target.compute_nu(mode.position) > _MAX_SKEWED_MIXTURE_NU:
        return False
    censored = target.observations.censored
    is_mostly_uncensored = censored is None or np.mean(censored != 0) < _MAX_CENSORED_FRACTION
    sigma = math.exp(mode.position[target.layout.log_sigma])
    return bool(is_mostly_uncensored and sigma > target.rounding_sd)


def estimate_sweep_cost(mode: Mode, power_count: int = 1) -> float:
    """Return the approximate number of operations in one sweep near `mode`."""
    target = mode.target
    n, p, evaluation_cost = target.observations.n, target.p, target.evaluation_cost
    cost = METROPOLIS_STEPS_PER_SWEEP * evaluation_cost
    if target.layout.has_auxiliary:
        step_count = _LEAPFROG_COUNT + 1 + SKEW_STEPS_PER_SWEEP * target.layout.has_skew
        cost += step_count * (evaluation_cost + 20 * target.layout.dimension)
    if not _has_useful_weights(mode):
        return power_count * cost
    cost += (
        (3 if _needs_slice_step(target) else 1) * evaluation_cost
        + n * (40 + p * p / 8)
        + 15 * p * p
    )
    return power_count * cost + _count_pivots(target) * evaluation_cost + p * p * (35 + n / 2)


def _get_min_operations(mode: Mode) -> float:
    target = mode.target
    is_smooth = target.layout.has_skew and target.compute_nu(mode.position) > _MAX_SKEWED_RIDGE_NU
    return _MIN_SKEWED_OPERATIONS if is_smooth else _MIN_OPERATIONS


def _needs_slice_step(target: TargetDensity) -> bool:
    return target.has_intervals or target.layout.has_skew


def _count_pivots(target: TargetDensity) -> int:
    return 1 if target.has_intervals else 8 + target.p


def sample_by_gibbs(
    modes: list[Mode], budget: Budget, settings: SamplerSettings, rng: np.random.Generator
) -> Iterator[SamplingResult]:
    """Yield runs of doubling length until `budget` is used.

    Tempering is added at once where ν is so small that a mode could hide from untempered chains,
    and otherwise when they are too far from convergence for the rest of the budget.
    """
    target = modes[0].target
    operations = budget.count_evaluations(target.evaluation_cost, settings) * target.evaluation_cost
    chains, run_length_factor = _DenseChains(modes, settings, rng), math.inf
    tempered_cost = estimate_sweep_cost(modes[0], len(_POWERS)) * settings.chains * settings.draws
    if target.compute_nu(modes[0].position) > MAX_RIDGE_NU or 4 * tempered_cost > operations:
        for result in chains.iter_doublings(operations * _UNTEMPERED_FRACTION):
            yield result
        run_length_factor = compute_run_length_factor(result.draws)
    if run_length_factor > 1 / _UNTEMPERED_FRACTION:
        chains.add_tempering()
    yield from chains.iter_doublings(operations)


class _DenseChains(GibbsChains):
    """Chains that start at each of `modes` in turn, and share their proposals."""

    def __init__(
        self, modes: list[Mode], settings: SamplerSettings, rng: np.random.Generator
    ) -> None:
        self.mode, self.is_multimodal = modes[0], count_separated_modes(modes) > 1
        self.target = target = modes[0].target
        factors = np.array([np.linalg.qr(mode.laplace.factor.T, mode="r").T for mode in modes])
        positions = np.array([mode.position for mode in modes])
        self.mode_factors = ModeFactors(
            positions, np.ascontiguousarray(factors), np.linalg.inv(factors)
        )
        latent_rows = _build_latent_rows(self.mode) if _has_useful_weights(self.mode) else None
        steps = Steps(latent_rows=latent_rows)
        chains = [
            Chain(target, target.density, position, steps, generator)
            for position, generator in zip(cycle(positions), rng.spawn(settings.chains))
        ]
        warmup_lengths = [_ARCHIVE_SIZE] * _WARMUP_ROUNDS
        # A request for fewer draws gets the same thinning, and so takes less time.
        fraction = min(1, settings.chains * settings.draws / REFERENCE_DRAW_COUNT)
        super().__init__(
            chains, settings, warmup_lengths, fraction * _get_min_operations(self.mode)
        )
        noise = rng.standard_normal((1, _ARCHIVE_SIZE + 4 * target.p, target.layout.dimension))
        self.fit_proposals(positions[0] + noise @ block_diag(factors[0], 1.0).T)

    @property
    def sweep_cost(self) -> float:
        return estimate_sweep_cost(self.mode, len(self.chains[0].powers))

    def add_tempering(self) -> None:
        """Add the powers at which σ keeps some degrees of freedom, if any, and start again."""
        powers = _POWERS[_POWERS * (self.target.spec.sigma_df + self.target.p) > self.target.p + 2]
        if len(powers) > 1:
            for chain in self.chains:
                chain.add_tempering(powers)
            self.states = None

    def build_result(self, states: FloatArray) -> SamplingResult:
        labels = _label_by_mode(self.mode_factors, states)
        masses = np.bincount(labels.ravel()) / labels.size if self.is_multimodal else np.ones(1)
        draws = build_draws(self.target, states, {}, tuple(masses.tolist()))
        return SamplingResult(draws, partial(estimate_by_clusters, self.target, states, labels))

    def fit_proposals(self, states: FloatArray) -> None:
        positions, layout, d = (
            np.concatenate(states),
            self.target.layout,
            self.target.continuous_dimension,
        )
        location, factor = fit_multivariate_t(positions[:, :d], ARCHIVE_DF)
        archive = Archive(positions, location, factor.copy(), np.linalg.inv(factor))
        proposals = Proposals(archive, self.mode_factors, _fit_skew_direction(layout, positions))
        metric = None
        if layout.has_auxiliary:
            labels = _label_by_mode(self.mode_factors, states).ravel()
            metric = Metric(_fit_within_mode_axes(positions[:, :d], labels), _LEAPFROG_COUNT)
        for chain in self.chains:
            chain.steps = chain.steps._replace(metric=metric, proposals=proposals)


def _fit_skew_direction(layout: ParameterLayout, positions: FloatArray) -> FloatArray:
    """Return the regression of θ on σα, which is empty for a symmetric family."""
    if not layout.has_skew:
        return np.empty(0)
    shifts = np.exp(positions[:, layout.log_sigma]) * np.tanh(positions[:, layout.skew_start])
    return np.linalg.lstsq((shifts - shifts.mean())[:, None], positions[:, layout.theta])[0][0]


def _build_latent_rows(mode: Mode) -> LatentRows:
    target = mode.target
    rows, extra_sds = target.whiten_rows(slice(None)), np.empty(0)
    if _needs_slice_step(target):
        below, above = target.observations.bounds
        extra_sds = (above - below) * target.sqrt_weights / math.sqrt(12)
        # Censored rows get little weight: just enough to identify a term that only they inform.
        is_censored = np.isinf(extra_sds)
        residuals = target.compute_residuals(mode.position, rows)[is_censored]
        extra_sds[is_censored] = np.hypot(residuals, target.compute_theta_scale(mode.position))
        extra_sds[is_censored] *= _CENSORED_SD_FACTOR * math.sqrt(is_censored.sum())
    return LatentRows(*rows, extra_sds**2, _count_pivots(target), target.spec.sigma_df)


def _fit_within_mode_axes(positions: FloatArray, labels: IndexArray) -> FloatArray:
    """Return the transposed factor of the pooled covariance: a trajectory stays in one mode."""
    deviations = positions.copy()
    for label in np.unique(labels):
        deviations[labels == label] -= np.median(positions[labels == label], axis=0)
    return fit_multivariate_t(deviations, ARCHIVE_DF)[1].T.copy()


def _label_by_mode(mode_factors: ModeFactors, positions: FloatArray) -> IndexArray:
    find = partial(find_nearest_mode, mode_factors.positions, mode_factors.inverse_factors)
    work = np.empty(positions.shape[-1] - 1)
    return np.array([[find(position, work) for position in chain] for chain in positions])
