"""The modes of the dense coefficients, the scale and ν, with the levels' effects integrated out.

Differences between the rows of a level are free of its effect. The ordinary search finds their
local maxima, and stochastic EM moves from each to a mode of the real posterior.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.factors.conditional import ConditionalTarget, State
from jeffreys_t.sampling.factors.design import LevelDesign
from jeffreys_t.sampling.gibbs.level_conditionals import estimate_log_volume
from jeffreys_t.sampling.gibbs.level_step import update_effects
from jeffreys_t.sampling.gibbs.positions import Density, compute_errors, compute_residuals
from jeffreys_t.sampling.modes.differences import (
    estimate_typical_sigma,
    iter_difference_maxima,
    take_differences,
)
from jeffreys_t.sampling.modes.initialization import (
    MAX_OUTLIER_WEIGHT,
    MIN_REGIME_FRACTION,
    iter_restarts,
)
from jeffreys_t.sampling.modes.lbfgs import build_objective, maximize_objective
from jeffreys_t.sampling.modes.search import (
    OVERFLOW_MESSAGE,
    TOLERANCE,
    Mode,
    is_near_any,
)
from jeffreys_t.sampling.modes.subsample import Subsample
from jeffreys_t.specification.observations import Observations
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import BoolArray, FloatArray

_INITIAL_NU, _MAX_INITIAL_NU = 4.0, 30.0
_MAX_INITIAL_POINTS = 4  # From each model of the differences.
_MAX_ROW_SHIFT = 5.0  # Between two fits of one mode, in units of σ.
_MAX_RESTARTED_MODES = 3
_VOLUME_DRAW_COUNT = 200
_MIN_ROUNDS, _MAX_ROUNDS, _ITERATIONS_PER_ROUND = 2, 30, 6
_INITIAL_EFFECT_DRAWS = 15  # Each level must jump to its inliers before σ can stay small.
_MAX_DRIFT = 3.0  # Of log σ in one round, times √n.
# In log mass: that of a negligible mode, and about four standard errors of the estimates.
_MAX_DEFICIT, _DEFICIT_PER_ROOT_COLUMN = 25.0, 3.0


@dataclass(frozen=True, eq=False)
class FactorMode:
    """A typical draw of the effects in one mode, and the other parameters' mode given those."""

    conditional: ConditionalTarget

    @cached_property
    def dense_mode(self) -> Mode:
        subsample = Subsample.from_target(self.conditional.target)
        return Mode(subsample, self.conditional.initial_position, math.nan)

    @cached_property
    def log_mass(self) -> float:
        """Approximate, and up to a constant that all modes share."""
        value = self.estimate_log_marginal_density(np.random.default_rng(0))
        return value + np.linalg.slogdet(self.dense_mode.laplace.factor)[1]

    def estimate_log_marginal_density(self, rng: np.random.Generator) -> float:
        """Return the log density of `dense_mode`, with the effects integrated out."""
        conditional, position = self.conditional, self.dense_mode.position
        target, (columns, scale_columns) = conditional.target, conditional.rows
        density = Density.from_target(target, target.density)
        log_volume = estimate_log_volume(
            conditional.levels,
            conditional.bounds,
            compute_errors(density, scale_columns, position),
            compute_residuals(columns, position),
            _VOLUME_DRAW_COUNT,
            rng,
        )
        return target.density(position)[0].item() + log_volume

    @cached_property
    def is_outlier(self) -> BoolArray:
        target = self.conditional.target
        rows = target.whiten_rows(slice(None))
        return target.compute_latent_weights(self.dense_mode.position, rows) < MAX_OUTLIER_WEIGHT

    @property
    def parameters(self) -> dict[str, FloatArray]:
        effects = np.zeros_like(self.conditional.center.effects)
        return self.conditional.map_to_parameters(self.dense_mode.position, effects)

    def is_near(self, state: State) -> bool:
        """Return whether `state` has similar scales, and a similar fit within levels."""
        target, design = self.conditional.target, self.conditional.design
        shift = state.dense - self.conditional.center.dense
        shift[0] = 0  # The effects absorb the first column.
        position = np.append(np.linalg.solve(target.basis, shift), state.tail)
        if target.atoms:  # The sampler moves between the values of a discrete ν.
            position[target.layout.u] = self.dense_mode.position[target.layout.u]
        if not is_near_any(self.dense_mode.subsample, self.dense_mode.position, position[None]):
            return False
        # A few rows of high leverage can make a mode too. The sampler jumps in rare columns.
        shifts = target.observations.X @ np.where(design.is_rare, 0, shift) * target.sqrt_weights
        scale = target.compute_theta_scale(self.dense_mode.position)
        return bool(np.abs(shifts).max() < _MAX_ROW_SHIFT * scale)

    def iter_restarts(self) -> Iterator[State]:
        """Yield states that fit the outliers which hold much of the information on some term."""
        effects = np.zeros_like(self.conditional.center.effects)
        for point in iter_restarts(self.dense_mode.subsample, self.dense_mode.position):
            yield self.conditional.map_to_state(point.position, effects)


def find_factor_modes(spec: RegressionSpec) -> list[FactorMode]:
    """Return the distinct modes that may hold mass, heaviest first."""
    data, rng = spec.observations, np.random.default_rng(0)
    design = LevelDesign.from_observations(data)
    effects, origin = np.zeros(design.levels.shape[1]), np.zeros(design.dense.shape[1])
    target = ConditionalTarget.from_state(spec, design, State(effects, origin, origin[:0])).target
    modes: list[FactorMode] = []

    def add_mode(state: State) -> None:
        if (mode := _run_em(spec, design, state, modes, rng)) is not None:
            modes.append(mode)

    def search_differences(is_outlier: BoolArray) -> None:
        differences = _take_differences(data, design, effects, is_outlier, rng)
        for beta, sigma, nu in iter_difference_maxima(differences, _MAX_INITIAL_POINTS):
            add_mode(State(effects, np.append(0, beta), _build_tail(target, sigma, nu)))

    no_outliers = np.zeros(data.n, dtype=bool)
    typical_sigma = estimate_typical_sigma(
        _take_differences(data, design, effects, no_outliers, rng)
    )
    add_mode(State(effects, origin, _build_tail(target, typical_sigma, _INITIAL_NU)))
    if modes:  # The effects of other factors can now be subtracted.
        effects = modes[0].conditional.center.effects
    if spec.family.has_heavy_tails:
        search_differences(no_outliers)
        for mode in sorted(modes, key=lambda mode: -mode.is_outlier.sum())[:1]:
            if mode.is_outlier.mean() > MIN_REGIME_FRACTION:  # They may be a second regime.
                search_differences(mode.is_outlier)
    if not modes:
        raise ValueError(OVERFLOW_MESSAGE)
    for known in _select_heaviest(modes)[: _MAX_RESTARTED_MODES * spec.family.has_heavy_tails]:
        for state in known.iter_restarts():
            add_mode(state)
    return _select_heaviest(modes)


def _select_heaviest(modes: list[FactorMode]) -> list[FactorMode]:
    if len(modes) == 1:
        return modes  # Its mass, which is expensive, is not needed.
    modes = sorted(modes, key=lambda mode: -mode.log_mass)
    deficit = _MAX_DEFICIT + _DEFICIT_PER_ROOT_COLUMN * math.sqrt(modes[0].conditional.target.p)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - deficit]


def _build_tail(target: TargetDensity, sigma: float, nu: float) -> FloatArray:
    return target.build_position(np.zeros(target.p), sigma, min(nu, _MAX_INITIAL_NU))[target.p :]


def _take_differences(
    data: Observations,
    design: LevelDesign,
    effects: FloatArray,
    is_outlier: BoolArray,
    rng: np.random.Generator,
) -> Observations:
    """Return differences within the largest factor, after subtracting the others' `effects`."""
    indicators = design.sparse_factors[0]
    others = slice(indicators.shape[1], None)
    y = data.adjusted_response - design.levels[:, others] @ effects[others]
    return take_differences(data, design.dense, y, indicators, is_outlier, rng)


def _run_em(
    spec: RegressionSpec,
    design: LevelDesign,
    state: State,
    known_modes: list[FactorMode],
    rng: np.random.Generator,
) -> FactorMode | None:
    """Alternate draws of the effects with maximization.

    Return None on reaching one of `known_modes`, or if the density overflows.
    """
    mode = FactorMode(ConditionalTarget.from_state(spec, design, state))
    for round_count in range(1, _MAX_ROUNDS + 1):
        conditional, target = mode.conditional, mode.conditional.target
        rows, callback = conditional.create_level_rows()
        density, objective = (
            Density.from_target(target, callback),
            build_objective(target, callback),
        )
        position, effects = conditional.initial_position, np.zeros_like(state.effects)
        initial_log_sigma = position[target.layout.log_sigma]
        # The iterations below 0 only draw the effects.
        for iteration in range(-_INITIAL_EFFECT_DRAWS * (round_count == 1), _ITERATIONS_PER_ROUND):
            update_effects(density, rows, conditional.bounds, None, position, effects, rng)
            if iteration < 0:
                continue
            R = mode.dense_mode.curvature.R
            if maximize_objective(objective, R, position, not target.atoms, TOLERANCE) == -math.inf:
                return None
            state = conditional.map_to_state(position.copy(), effects)
            if any(known.is_near(state) for known in known_modes):
                return None
        weights = conditional.compute_latent_weights(position, effects)
        mode = FactorMode(ConditionalTarget.from_state(spec, design, state, weights))
        log_sigma_change = position[target.layout.log_sigma] - initial_log_sigma
        drift = abs(log_sigma_change) * math.sqrt(spec.observations.n)
        if round_count >= _MIN_ROUNDS and drift < _MAX_DRIFT:
            break
    return mode
