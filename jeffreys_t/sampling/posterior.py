"""The interface of the samplers: the modes, draws and marginal likelihood of one posterior."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from jeffreys_t.conjugate import NormalPosterior
from jeffreys_t.draws import Draws
from jeffreys_t.observations import Observations
from jeffreys_t.prior_normalization import check_integrable
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.sampling.attempt import MIN_REPORTED_MODE_MASS, SamplingResult
from jeffreys_t.sampling.convergence import warn_unless_converged
from jeffreys_t.sampling.factors.initialization import FactorMode, find_factor_modes
from jeffreys_t.sampling.fallback import Method, list_methods, run_fallback_sequence
from jeffreys_t.sampling.modes.search import MAX_MODES, Mode, count_separated_modes, find_modes
from jeffreys_t.sampling.reparameterization.transformed_posterior import TransformedPosterior
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.blas import limit_blas_threads
from jeffreys_t.utils.typing import FloatArray
from jeffreys_t.utils.warnings import warn_caller

_PILOT_BUDGET_FRACTION = 0.15
_BRIDGE_SETTINGS = SamplerSettings(draws=2000, prefers_independence=True)


@dataclass(frozen=True)
class LaplaceApproximation:
    """The parameters at the heaviest mode. Each factor times its transpose is about a covariance.

    In a scale model, `sigma` is the geometric mean of the rows' scales. `nu` is set even if fixed.
    """

    beta: FloatArray
    sigma: float
    nu: float
    skew: float
    log_sigma: FloatArray  # The coefficients of a scale model; otherwise log σ alone.
    beta_factor: FloatArray
    log_sigma_factor: FloatArray
    is_multimodal: bool


@dataclass(frozen=True, eq=False)
class Posterior:
    """A posterior that the guard has passed. `exact_fit_indices` are its tied rows."""

    spec: RegressionSpec
    exact_fit_indices: tuple[int, ...] = ()

    @property
    def observations(self) -> Observations:
        return self.spec.observations

    @cached_property
    def modes(self) -> list[Mode]:
        return find_modes(self.spec, np.array(self.exact_fit_indices, dtype=int))

    @cached_property
    @limit_blas_threads
    def factor_modes(self) -> list[FactorMode]:
        """The modes with the effects of the largest factor integrated out."""
        return find_factor_modes(self.spec)

    @cached_property
    def transformed(self) -> TransformedPosterior:
        return TransformedPosterior.from_modes(self.modes[:MAX_MODES])

    @limit_blas_threads
    def approximate_main_mode(self) -> LaplaceApproximation:
        main, *others = self.modes
        target, position, factor = main.target, main.position, main.laplace.factor
        layout, scale_indices = target.layout, target.scale_indices
        # Marginal over the auxiliary coordinates, with the directions of the conditional factor.
        conditional = factor[layout.theta, layout.theta]
        coupling = np.linalg.solve(conditional, factor[layout.theta, layout.auxiliary])
        inflation = np.linalg.cholesky(np.eye(layout.p) + coupling @ coupling.T)
        min_log_mass = main.log_mass + math.log(MIN_REPORTED_MODE_MASS)
        values = target.map_to_all_parameters(position)
        return LaplaceApproximation(
            beta=values["beta"],
            sigma=float(values["sigma"]),
            nu=float(values["nu"]),
            skew=float(values["skew"]),
            log_sigma=values["log_sigma"],
            beta_factor=target.basis @ conditional @ inflation,
            log_sigma_factor=target.scale_basis @ np.linalg.qr(factor[scale_indices].T, "r").T,
            is_multimodal=any(other.log_mass > min_log_mass for other in others),
        )

    @cached_property
    def mode_parameters(self) -> list[dict[str, FloatArray]]:
        """The value of each parameter at each mode, the heaviest first."""
        return [mode.target.map_to_parameters(mode.position) for mode in self.modes]

    def draw_approximate_sample(self, draw_count: int) -> dict[str, FloatArray]:
        """Draw from the normal approximation in the transformed coordinates, with a fixed seed."""
        rng, transformed = np.random.default_rng(0), self.transformed
        zs = rng.standard_normal((draw_count, transformed.density.dimension))
        return transformed.target.map_to_parameters(transformed.map_to_positions(zs, rng)[0])

    def replace_nu_min(self, nu_min: float) -> Self:
        """Return the posterior under another `nu_min`. The caller must guard a lower one."""
        return replace(self, spec=replace(self.spec, nu_min=nu_min))

    def drop_row(self, position: int) -> Self:
        """Return the posterior without one row, under the same `nu_min`. The caller guards it."""
        spec = self.spec.select_rows(np.arange(self.observations.n) != position)
        indices = tuple(i - (i > position) for i in self.exact_fit_indices if i != position)
        return replace(self, spec=spec, exact_fit_indices=indices)

    @limit_blas_threads
    def sample(
        self, settings: SamplerSettings, rng: np.random.Generator, quiet: bool = False
    ) -> Draws:
        """Draw from the posterior. Unless `quiet`, warn if no method converged."""
        rng = mix_data_into_seed(rng, self.observations)
        if self.spec.is_conjugate:
            conjugate = NormalPosterior.from_spec(self.spec)
            return conjugate.draw(settings.chains, settings.draws, rng)
        methods = self._list_methods(settings.prefers_independence)
        return self._run_sampler(methods, settings, rng, quiet).draws

    def draw_pilot_sample(self) -> Draws:
        """Sample on one core within a small budget, with a fixed seed and no warning."""
        methods = self._list_methods(True, _PILOT_BUDGET_FRACTION)
        return run_fallback_sequence(
            methods, SamplerSettings(cores=1), np.random.default_rng(0)
        ).draws

    def sort_rows(self) -> Self:
        """Return the same posterior with its rows in an order that depends on their values only."""
        rows = self.observations
        absorption = rows.absorption
        columns = [*absorption.other_X.T, absorption.level_indices] if absorption else rows.X.T
        keys = [*columns, *(() if rows.scale_design is None else rows.scale_design.T)]
        keys += [
            column for term in rows.groups for column in (*term.covariates.T, term.level_indices)
        ]
        order = np.lexsort([*keys, rows.sqrt_weights, *rows.bounds, rows.adjusted_response])
        indices = np.sort(np.argsort(order)[list(self.exact_fit_indices)])
        return replace(
            self, spec=self.spec.select_rows(order), exact_fit_indices=tuple(indices.tolist())
        )

    @limit_blas_threads
    def estimate_log_marginal_likelihood(self, rng: np.random.Generator) -> tuple[float, float]:
        """Return the log marginal likelihood against dβ dlog σ (or dβ dγ), and its MCSE."""
        if self.spec.is_conjugate:
            return NormalPosterior.from_spec(self.spec).log_marginal_likelihood, 0.0
        check_integrable(self.spec.prior, self.spec.nu_prior.nu_min)
        rng = mix_data_into_seed(rng, self.observations)
        methods = list_methods(self.modes, lambda: self.transformed, prefers_independence=True)
        result = self._run_sampler(methods, _BRIDGE_SETTINGS, rng, quiet=False)
        assert result.estimate_log_marginal_likelihood, "Only the factor sampler has no estimate."
        return result.estimate_log_marginal_likelihood(rng)

    def _list_methods(
        self, prefers_independence: bool, budget_fraction: float = 1.0
    ) -> Iterator[Method]:
        return list_methods(
            self.modes,
            lambda: self.transformed,
            prefers_independence,
            budget_fraction,
            lambda: self.factor_modes,
        )

    def _run_sampler(
        self,
        methods: Iterator[Method],
        settings: SamplerSettings,
        rng: np.random.Generator,
        quiet: bool,
    ) -> SamplingResult:
        result = run_fallback_sequence(methods, settings, rng)
        if quiet:
            return result
        warn_unless_converged(result.draws)
        # Gibbs chains reach unlisted modes by pivoting.
        can_miss_modes = len(self.modes) > MAX_MODES and result.draws.method == "nuts"
        if can_miss_modes and count_separated_modes(self.modes) > MAX_MODES / 2:
            warn_caller(
                f"The posterior has more than {MAX_MODES} separate modes, and the draws cover "
                "only the heaviest found. The usual cause is many factor levels whose rows fall "
                "into two distant halves, so that either half may be the outliers. Those "
                "levels' intervals are too narrow: merge such levels, or correct their rows."
            )
        return result


def mix_data_into_seed(rng: np.random.Generator, observations: Observations) -> np.random.Generator:
    """Return a generator seeded by `rng` and by the data.

    Fits to different data under one seed would otherwise have correlated draws, and the difference
    of their draws would have too small a spread.
    """
    arrays = (
        observations.X,
        observations.adjusted_response,
        observations.sqrt_weights,
        *observations.bounds,
    )
    checksums = [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]
    return np.random.default_rng([*rng.integers(2**32, size=4).tolist(), *checksums])
