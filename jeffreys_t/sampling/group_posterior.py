"""The interface of the samplers for a model with group effects, and the choice between the two."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jeffreys_t.draws import Draws
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.sampling.convergence import warn_unless_converged
from jeffreys_t.sampling.factor_posterior import FactorPosterior, has_large_factor
from jeffreys_t.sampling.groups.modes import GroupMode, find_group_modes
from jeffreys_t.sampling.groups.sampler import describe_stuck_effects, sample_group_posterior
from jeffreys_t.sampling.posterior import LaplaceApproximation, Posterior, mix_data_into_seed
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.utils.blas import limit_blas_threads
from jeffreys_t.utils.typing import FloatArray
from jeffreys_t.utils.warnings import warn_caller

_APPROXIMATION_DRAWS, _APPROXIMATION_DRAWS_PER_COLUMN = 200, 10
_PILOT_SETTINGS = SamplerSettings(draws=500, cores=1, progressbar=False)
_MAX_MODE_MASS_ERROR = 0.05


def create_posterior(spec: RegressionSpec, exact_fit_indices: tuple[int, ...] = ()) -> Posterior:
    """Return the posterior of `spec`, with the sampler that suits it."""
    if spec.observations.groups:
        return GroupPosterior(spec, exact_fit_indices)
    return (FactorPosterior if has_large_factor(spec) else Posterior)(spec, exact_fit_indices)


@dataclass(frozen=True)
class GroupApproximation(LaplaceApproximation):
    """With the value of every parameter, the group effects and their covariances included."""

    parameters: dict[str, FloatArray]


class GroupPosterior(Posterior):
    """A posterior with group effects. The modes of single levels are sampled, but not listed."""

    @cached_property
    @limit_blas_threads
    def group_modes(self) -> list[GroupMode]:
        return find_group_modes(self.spec)

    @cached_property
    def mode_parameters(self) -> list[dict[str, FloatArray]]:
        return [mode.parameters for mode in self.group_modes]

    def draw_approximate_sample(self, draw_count: int) -> dict[str, FloatArray]:
        transformed, rng = self.group_modes[0].transformed, np.random.default_rng(0)
        return transformed.map_to_parameters(
            rng.standard_normal((draw_count, transformed.density.dimension)), rng
        )

    @limit_blas_threads
    def approximate_main_mode(self) -> GroupApproximation:
        main, *others = self.group_modes
        parameters, shape = main.parameters, main.target.compute_shape(main.point.vector)
        draw_count = _APPROXIMATION_DRAWS + _APPROXIMATION_DRAWS_PER_COLUMN * self.observations.p
        sample = self.draw_approximate_sample(draw_count)
        log_sigma = (
            sample["log_sigma"] if "log_sigma" in sample else np.log(sample["sigma"])[:, None]
        )
        beta_factor, log_sigma_factor = (
            np.linalg.qr((x - x.mean(axis=0)) / np.sqrt(draw_count), mode="r").T
            for x in (sample["beta"], log_sigma)
        )
        return GroupApproximation(
            beta=parameters["beta"],
            sigma=float(shape["sigma"]),
            nu=float(shape["nu"]),
            skew=float(shape["skew"]),
            log_sigma=parameters.get("log_sigma", np.log([shape["sigma"]])),
            beta_factor=beta_factor,
            log_sigma_factor=log_sigma_factor,
            is_multimodal=bool(others)
            or any(x.has_deep_barrier for x in main.target.folded_levels),
            parameters=parameters,
        )

    @limit_blas_threads
    def sample(
        self, settings: SamplerSettings, rng: np.random.Generator, quiet: bool = False
    ) -> Draws:
        settings.check_size(
            self.observations.p + sum(term.effect_count for term in self.observations.groups)
        )
        draws, mass_error = sample_group_posterior(
            self.group_modes, settings, mix_data_into_seed(rng, self.observations)
        )
        if not quiet:
            warn_unless_converged(draws)
            if message := describe_stuck_effects(self.observations.groups, draws):
                warn_caller(message)
            if mass_error > _MAX_MODE_MASS_ERROR:
                warn_caller(
                    "The posterior has separate modes whose probabilities have a Monte Carlo error "
                    f"of {mass_error:.2f}, so credible intervals are approximate. Increase draws."
                )
        return draws

    def draw_pilot_sample(self) -> Draws:
        return self.sample(_PILOT_SETTINGS, np.random.default_rng(0), quiet=True)

    def estimate_log_marginal_likelihood(self, rng: np.random.Generator) -> tuple[float, float]:
        raise ValueError(
            "A model with group effects has no marginal likelihood, because the prior on their "
            "covariance is improper. Compare such models with jt.compare."
        )
