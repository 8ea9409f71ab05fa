"""The modes of β and the hyperparameters, with the group effects integrated out.

The ordinary search proposes them, on the model without group terms: once given the effects of the
best mode, which shows what happens within levels, and once without effects, which shows what
happens between them. The modes of single levels are in `level_modes`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from jeffreys_t.group_terms import build_group_design
from jeffreys_t.numerics.multivariate_t import fit_multivariate_t
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.sampling.groups.initialization import (
    convert_dense_maximum,
    iter_within_level_points,
)
from jeffreys_t.sampling.groups.maximization import GroupPoint, maximize_from
from jeffreys_t.sampling.groups.target import GroupTarget
from jeffreys_t.sampling.groups.transformed import TransformedGroupPosterior
from jeffreys_t.sampling.modes.search import Mode, find_local_maxima
from jeffreys_t.sampling.reparameterization.warp_u import build_component
from jeffreys_t.utils.typing import FloatArray, IndexArray

MAX_GROUP_MODES = 4
_MAX_DENSE_MAXIMA = 4  # From each search.
_DRAW_COUNT, _DRAWS_PER_COORDINATE, _SAMPLE_DF = 100, 5, 8.0
_MAX_DUPLICATE_DISTANCE = 4.0  # In standard deviations. NUTS crosses such a barrier by itself.
# Between a dense maximum and a mode that it resembles: shifts of the rows in units of its σ, and
# the ratio of the two scales.
_MAX_TYPICAL_SHIFT, _MAX_ROW_SHIFT, _MAX_SCALE_RATIO = 1.0, 5.0, 2.0
# In log mass: that of a negligible mode, and by how much more the lower bound may fall short.
_MAX_DEFICIT, _DEFICIT_PER_ROOT_EFFECT = 15.0, 2.0


@dataclass(frozen=True, eq=False)
class GroupMode:
    """A local maximum, and the posterior under maps that are fitted there."""

    point: GroupPoint
    transformed: TransformedGroupPosterior

    @property
    def target(self) -> GroupTarget:
        return self.point.target

    @cached_property
    def parameters(self) -> dict[str, FloatArray]:
        return self.target.map_to_parameters(self.point.vector)

    @cached_property
    def row_effects(self) -> FloatArray:
        """Zu."""
        return (
            build_group_design(self.target.observations.groups) @ self.parameters["group_effects"]
        )

    @property
    def _global_indices(self) -> IndexArray:
        """The entries of the vector that tell modes apart: the hyperparameters, then θ."""
        layout = self.target.layout
        return np.r_[layout.hyperparameter_indices, layout.coefficients]

    @cached_property
    def _scores(self) -> FloatArray:
        count = _DRAW_COUNT + _DRAWS_PER_COORDINATE * len(self._global_indices)
        return np.random.default_rng(0).standard_normal((count, self.transformed.density.dimension))

    @cached_property
    def log_mass_bounds(self) -> tuple[float, float]:
        """The variational lower bound, and a generous upper one, up to a constant of all modes."""
        log_weights = (
            self.transformed.density(self._scores)[0] + np.vecdot(self._scores, self._scores) / 2
        )
        low, median, high = np.quantile(
            np.nan_to_num(log_weights, neginf=-1e100), [0.16, 0.5, 0.84]
        )
        margin = high - median + _DEFICIT_PER_ROOT_EFFECT * np.sqrt(self._scores.shape[1])
        lower = float(median) + self.transformed.log_jacobian
        return lower, lower + float(margin)

    @cached_property
    def _sample(self) -> FloatArray:
        records = self.target.record_evaluations(self.transformed.density, self._scores)
        return records.vectors[:, self._global_indices]

    def approximate_in(self, target: GroupTarget) -> tuple[FloatArray, FloatArray]:
        """Return the center and scale factor of `_global_indices`, in the coordinates of `target`."""
        sample, p = self._sample.copy(), target.observations.p
        shifts = self.target.center - target.center + sample[:, -p:] @ self.target.basis.T
        sample[:, -p:] = solve_triangular(target.basis, shifts.T).T
        return fit_multivariate_t(sample, _SAMPLE_DF)

    def is_near(self, other: GroupMode) -> bool:
        """Return whether the center of either mode is a typical value of the other."""
        (first, first_factor), (second, second_factor) = (
            mode.approximate_in(self.target) for mode in (self, other)
        )
        distances = [
            np.linalg.norm(solve_triangular(factor, first - second, lower=True))
            for factor in (first_factor, second_factor)
        ]
        return bool(max(distances) < _MAX_DUPLICATE_DISTANCE)

    def resembles(self, maximum: Mode, offset: FloatArray) -> bool:
        """Return whether this mode explains `maximum`, of the dense model with `offset` as Zu."""
        observations, shape = self.target.observations, self.target.compute_shape(self.point.vector)
        parameters = maximum.target.map_to_all_parameters(maximum.position)
        sigma = maximum.target.compute_theta_scale(maximum.position)
        shifts = observations.X @ (parameters["beta"] - self.parameters["beta"])
        shifts = np.abs(shifts) * maximum.target.sqrt_weights / sigma
        omitted = np.median(np.abs(self.row_effects - offset) * observations.sqrt_weights)
        ratio = np.hypot(shape["sigma"], maximum.target.rounding_sd) / sigma
        ratio = np.hypot(ratio, omitted / sigma)
        return bool(
            np.quantile(shifts, 0.9) < _MAX_TYPICAL_SHIFT
            and shifts.max() < _MAX_ROW_SHIFT
            and 1 / _MAX_SCALE_RATIO < ratio < _MAX_SCALE_RATIO
        )


def find_group_modes(spec: RegressionSpec) -> list[GroupMode]:
    """Return the distinct modes that may hold mass, heaviest first."""
    modes: list[GroupMode] = []

    def add_mode(point: GroupPoint) -> None:
        modes.append(GroupMode(*maximize_from(point)))
        if len(modes) > 1:
            modes.sort(key=lambda mode: -mode.log_mass_bounds[0])

    def search_dense_model(has_effects: bool) -> None:
        reference = modes[0]
        offset = reference.row_effects * has_effects
        for maximum in find_local_maxima(_remove_groups(spec, offset))[:_MAX_DENSE_MAXIMA]:
            if not any(mode.resembles(maximum, offset) for mode in modes):
                add_mode(convert_dense_maximum(maximum, reference.point, has_effects))

    for point in iter_within_level_points(GroupTarget.from_spec(spec)):
        add_mode(point)
    if spec.family.has_heavy_tails or spec.observations.scale_design is not None:
        search_dense_model(has_effects=False)
        search_dense_model(has_effects=True)
    return _select_distinct_modes(modes)


def split_into_components(modes: list[GroupMode]) -> list[TransformedGroupPosterior]:
    """Return a density for each of `modes`, such that their sum is the posterior."""
    if len(modes) == 1:
        return [modes[0].transformed]
    components = []
    for index, mode in enumerate(modes):
        centers, factors = map(
            np.array, zip(*(m.approximate_in(mode.target) for m in modes), strict=True)
        )
        component = build_component(
            mode.target.density, index, mode._global_indices, centers, factors, np.zeros(len(modes))
        )
        components.append(replace(mode.transformed, component=component))
    return components


def _remove_groups(spec: RegressionSpec, row_effects: FloatArray) -> RegressionSpec:
    observations = spec.observations
    offset = row_effects if observations.offset is None else observations.offset + row_effects
    return replace(spec, observations=replace(observations, groups=(), offset=offset))


def _select_distinct_modes(modes: list[GroupMode]) -> list[GroupMode]:
    heaviest, *others = modes
    result = [heaviest]
    for mode in others:
        is_light = mode.log_mass_bounds[1] < heaviest.log_mass_bounds[0] - _MAX_DEFICIT
        if not is_light and not any(each.is_near(mode) for each in result):
            result.append(mode)
    return result[:MAX_GROUP_MODES]
