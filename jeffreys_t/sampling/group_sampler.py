"""The modes and sampling methods of a model with group effects."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jeffreys_t.sampling.approximation import GroupApproximation
from jeffreys_t.sampling.groups.modes import GroupMode, find_group_modes
from jeffreys_t.sampling.groups.runs import list_group_methods
from jeffreys_t.sampling.method import MIN_REPORTED_MODE_MASS, Method
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.blas import limit_blas_threads
from jeffreys_t.utils.typing import FloatArray

_APPROXIMATION_DRAWS, _APPROXIMATION_DRAWS_PER_COLUMN = 200, 10


@dataclass(frozen=True, eq=False)
class GroupSampler:
    """The modes of single levels are sampled, but not listed."""

    spec: RegressionSpec
    pilot_settings = SamplerSettings(draws=500, cores=1, is_pilot=True)

    @cached_property
    @limit_blas_threads
    def modes(self) -> list[GroupMode]:
        return find_group_modes(self.spec)

    @cached_property
    def mode_parameters(self) -> list[dict[str, FloatArray]]:
        return [mode.parameters for mode in self.modes]

    def draw_approximate_sample(
        self, draw_count: int, rng: np.random.Generator
    ) -> dict[str, FloatArray]:
        transformed = self.modes[0].transformed
        return transformed.map_to_parameters(
            rng.standard_normal((draw_count, transformed.density.dimension)), rng
        )

    def approximate_main_mode(self) -> GroupApproximation:
        main, *others = self.modes
        parameters, shape = main.parameters, main.target.compute_shape(main.point.vector)
        draw_count = _APPROXIMATION_DRAWS + _APPROXIMATION_DRAWS_PER_COLUMN * len(
            parameters["beta"]
        )
        sample = self.draw_approximate_sample(draw_count, np.random.default_rng(0))
        log_sigma = (
            sample["log_sigma"] if "log_sigma" in sample else np.log(sample["sigma"])[:, None]
        )
        beta_factor, log_sigma_factor = (
            np.linalg.qr((x - x.mean(axis=0)) / np.sqrt(draw_count), mode="r").T
            for x in (sample["beta"], log_sigma)
        )
        min_log_mass = main.log_mass_bounds[0] + math.log(MIN_REPORTED_MODE_MASS) if others else 0
        has_other_mode = any(other.log_mass_bounds[0] > min_log_mass for other in others)
        return GroupApproximation(
            beta=parameters["beta"],
            sigma=float(shape["sigma"]),
            nu=float(shape["nu"]),
            skew=float(shape["skew"]),
            log_sigma=parameters.get("log_sigma", np.log([shape["sigma"]])),
            beta_factor=beta_factor,
            log_sigma_factor=log_sigma_factor,
            is_multimodal=has_other_mode
            or any(x.has_deep_barrier for x in main.target.folded_levels),
            parameters=parameters,
        )

    def list_methods(self, settings: SamplerSettings, rng: np.random.Generator) -> Iterator[Method]:
        observations = self.spec.observations
        settings.check_size(observations.p + sum(term.effect_count for term in observations.groups))
        return list_group_methods(self.modes, settings, rng)
