"""Chains of the Gibbs sampler: warm-up, tempering, extension, and marginal likelihood."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.numerics.multivariate_t import fit_multivariate_t
from jeffreys_t.sampling.bridge_sampling import estimate_by_clusters
from jeffreys_t.sampling.convergence import compute_run_length_factor
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.gibbs.hamiltonian import INITIAL_STEP_SIZE, LEAPFROG_COUNT, Metric
from jeffreys_t.sampling.gibbs.latent_weights import LatentRows
from jeffreys_t.sampling.gibbs.metropolis import (
    ARCHIVE_DF,
    METROPOLIS_STEPS_PER_SWEEP,
    SKEW_STEPS_PER_SWEEP,
    Archive,
    Density,
    ModeFactors,
    find_nearest_mode,
)
from jeffreys_t.sampling.gibbs.sweeps import run_sweeps
from jeffreys_t.sampling.method import Budget, SamplingResult, build_draws
from jeffreys_t.sampling.modes.search import Mode, count_separated_modes
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import FloatArray, IndexArray

_ARCHIVE_SIZE = 100  # For each chain.
_WARMUP_ROUNDS = 3
_MAX_CENSORED_FRACTION = 0.15
_CENSORED_SD_FACTOR = 3
_MAX_SKEWED_MIXTURE_NU = 0.6
_ADAPTATION_RATE = 0.1
MAX_RIDGE_NU = 0.3  # Up to here, a mode can lie in a ridge that untempered chains do not enter.
_UNTEMPERED_FRACTION = 0.2  # Of the budget.
# Closest near 1: the ridges vanish once power × (ν + 1) is below 1.
_POWERS = np.array([1, 0.93, 0.85, 0.72, 0.52, 0.33])
_OPERATIONS_PER_CALL = 2e8  # Ctrl-C and the progress bar wait for a compiled call to return.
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
        step_count = LEAPFROG_COUNT + 1 + SKEW_STEPS_PER_SWEEP * target.layout.has_skew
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
    chains, run_length_factor = _Chains(modes, settings, rng, operations), math.inf
    tempered_cost = estimate_sweep_cost(modes[0], len(_POWERS)) * settings.chains * settings.draws
    if target.compute_nu(modes[0].position) > MAX_RIDGE_NU or 4 * tempered_cost > operations:
        for result in chains.iter_results(operations * _UNTEMPERED_FRACTION):
            yield result
        run_length_factor = compute_run_length_factor(result.draws)
    if run_length_factor > 1 / _UNTEMPERED_FRACTION:
        chains.add_tempering()
    yield from chains.iter_results(operations)


class _Chains:
    """The state of all chains, and the operations that they have used."""

    def __init__(
        self,
        modes: list[Mode],
        settings: SamplerSettings,
        rng: np.random.Generator,
        total_operations: float,
    ) -> None:
        self.mode, self.settings, self.total_operations = modes[0], settings, total_operations
        self.is_multimodal = count_separated_modes(modes) > 1
        self.positions: FloatArray | None = None  # The draws so far; None before a warm-up.
        self.target = target = modes[0].target
        values, log_probabilities = target.compiled_atoms
        self.density = Density(
            target.density.addresses, target.layout, np.log(values), log_probabilities
        )
        self.rows = _build_latent_rows(self.mode) if _has_useful_weights(self.mode) else None
        factors = np.array([np.linalg.qr(mode.laplace.factor.T, mode="r").T for mode in modes])
        positions = np.array([mode.position for mode in modes])
        self.mode_factors = ModeFactors(
            positions, np.ascontiguousarray(factors), np.linalg.inv(factors)
        )
        noise = rng.standard_normal((1, _ARCHIVE_SIZE + 4 * target.p, target.layout.dimension))
        self._set_archive(positions[0] + noise @ block_diag(factors[0], 1.0).T)
        self.powers = np.ones(1)
        self.states = positions[np.arange(settings.chains) % len(modes), None]
        self.step_sizes = np.full((settings.chains, len(_POWERS)), INITIAL_STEP_SIZE)
        self.generators = rng.spawn(settings.chains)
        self.operation_count, self.thinning = 0.0, 1

    @property
    def sweep_cost(self) -> float:
        """Of all chains together."""
        return self.settings.chains * estimate_sweep_cost(self.mode, len(self.powers))

    def add_tempering(self) -> None:
        """Add the powers at which σ keeps some degrees of freedom, if any, and start again."""
        powers = _POWERS[_POWERS * (self.target.spec.sigma_df + self.target.p) > self.target.p + 2]
        if len(powers) > 1:
            self.powers, self.states = powers, np.repeat(self.states, len(powers), axis=1)
            self.positions = None

    def iter_results(self, max_operations: float) -> Iterator[SamplingResult]:
        """Yield the draws so far, and again after each doubling within `max_operations`."""
        draw_count = self.settings.draws
        if self.positions is None:
            self._warm_up(max_operations)
            self.positions = self._run_chains(draw_count)
        while True:
            yield self._build_result(self.positions)
            cost = self.thinning * self.sweep_cost * draw_count
            if self.operation_count + cost > 1.1 * max_operations:
                return
            self._set_archive(self.positions)
            latest = self._run_chains(draw_count)
            # The earlier half may precede the discovery of a narrow mode.
            yield self._build_result(latest)
            self.positions = np.hstack([self.positions, latest])[:, 1::2]
            self.thinning *= 2

    def _warm_up(self, max_operations: float) -> None:
        """Choose the thinning of the first run, and fit the proposals."""
        run_cost = self.sweep_cost * self.settings.draws
        # Halved from the maximum, so that the last doubling uses the whole budget.
        self.thinning = max(1, int(0.9 * (max_operations - self.operation_count) / run_cost))
        while self.thinning > max(1, 2 * _get_min_operations(self.mode) / run_cost):
            self.thinning //= 2
        for _ in range(_WARMUP_ROUNDS):
            self._set_archive(self._run_chains(_ARCHIVE_SIZE, _ADAPTATION_RATE))

    def _build_result(self, positions: FloatArray) -> SamplingResult:
        labels = _label_by_mode(self.mode_factors, positions)
        masses = np.bincount(labels.ravel()) / labels.size if self.is_multimodal else np.ones(1)
        draws = build_draws(self.target, positions, {}, tuple(masses.tolist()))
        return SamplingResult(draws, partial(estimate_by_clusters, self.target, positions, labels))

    def _set_archive(self, positions: FloatArray) -> None:
        archive = np.concatenate(positions)
        d = self.target.continuous_dimension
        location, factor = fit_multivariate_t(archive[:, :d], ARCHIVE_DF)
        layout, direction = self.target.layout, np.empty(0)
        if layout.has_skew:
            shifts = np.exp(archive[:, layout.log_sigma]) * np.tanh(archive[:, layout.skew_start])
            shifts -= shifts.mean()
            direction = np.linalg.lstsq(shifts[:, None], archive[:, layout.theta])[0][0]
        self.archive = Archive(archive, location, factor.copy(), np.linalg.inv(factor), direction)
        self.metric_axes = np.empty((0, 0))
        if layout.has_auxiliary:
            labels = _label_by_mode(self.mode_factors, positions).ravel()
            self.metric_axes = _fit_within_mode_axes(archive[:, :d], labels)

    def _run_chains(self, draw_count: int, adaptation_rate: float = 0.0) -> FloatArray:
        out = np.empty((len(self.states), draw_count, self.states.shape[-1]))
        metric = Metric(self.metric_axes, adaptation_rate) if len(self.metric_axes) else None
        advance = partial(
            run_sweeps,
            self.density,
            self.rows,
            self.archive,
            self.mode_factors,
            metric,
            self.powers,
        )
        thinnings = [self.thinning] * len(out)
        # No sweeps: compile in this thread, since Ctrl-C does not reach those of the pool.
        advance(self.states[0], self.step_sizes[0], self.thinning, self.generators[0], out[0, :0])
        runs = iter_row_slices(
            draw_count, self.thinning, int(_OPERATIONS_PER_CALL / self.sweep_cost)
        )
        with (
            ThreadPoolExecutor(min(len(out), self.settings.usable_cores)) as pool,
            show_progress_bar(
                "Gibbs sampling", int(self.total_operations), self.settings.progressbar
            ) as show_progress,
        ):
            show_progress(int(self.operation_count))
            for run in runs:
                arguments = self.states, self.step_sizes, thinnings, self.generators, out[:, run]
                list(pool.map(advance, *arguments))
                self.operation_count += (run.stop - run.start) * self.thinning * self.sweep_cost
                show_progress(int(self.operation_count))
        return out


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
    pivot_count = _count_pivots(target)
    return LatentRows(*rows, extra_sds**2, pivot_count, target.nu_lower, target.spec.sigma_df)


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
