"""The separate modes of a posterior, by maximization from many initial points."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.modes.initialization import LazyPoint, iter_initial_points, iter_restarts
from jeffreys_t.sampling.modes.laplace import ModeApproximation, approximate_mode
from jeffreys_t.sampling.modes.lbfgs import evaluate_objective, maximize_objective
from jeffreys_t.sampling.modes.subsample import InitialPoint, QRFactors, Subsample
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.threads import map_in_threads
from jeffreys_t.utils.typing import FloatArray, IndexArray

MAX_MODES = 16
TOLERANCE = 0.003  # This and the next seven are differences of log densities.
_COARSE_TOLERANCE = 0.3
_MIN_BARRIER = 1.5  # NUTS crosses a lower barrier by itself.
_IMPASSABLE_BARRIER = 6.0  # No local sampler crosses a higher one reliably.
_MAX_MASS_DEFICIT = 9.0  # A lighter mode changes no interval.
_MAX_OBJECTIVE_DEFICIT = 40.0
_MAX_DEFICIT_PER_ROW = 0.25  # Fitting to all rows gains less than this over a subsample.
_MAX_DUPLICATE_DIFFERENCE = 0.2
_MAX_RETAINED_POINTS = 3
_MAX_SHIFTED_FRACTION, _MAX_SCALE_DIFFERENCE = 0.05, 0.5  # Similar optima differ by less.
_PILOT_NU, _SCALE_PILOT_COUNT = 4.0, 2
_MAX_REFACTORIZATIONS = 6
_MIN_THREADED_COST = 1e7  # The cost is rows × columns².
_FIXED_THETA_CURVATURE = 1e8
_PATH_FRACTIONS = np.array([0.5, 0.25, 0.75, 0.1, 0.9, 0.02, 0.98, 0.002])
_LOG_SIGMA_INCREMENTS = (0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8)
_U_INCREMENT_RATIO = 0.3
OVERFLOW_MESSAGE = (
    "The likelihood overflows at every starting point. Look for values beyond 1e150, and rescale "
    "or remove them."
)


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum of the objective."""

    subsample: Subsample
    position: FloatArray
    objective_value: float

    @property
    def target(self) -> TargetDensity:
        return self.subsample.target

    @cached_property
    def curvature(self) -> QRFactors:
        return self.subsample.factorize_curvature(self.position)

    @cached_property
    def auxiliary_log_volume(self) -> float:
        """The term of the objective that `Subsample.add_log_volume` adds."""
        if not self.target.layout.has_auxiliary:
            return 0.0
        densities = self.subsample.density_with_volume, self.target.density
        with_volume, without = (density(self.position)[0].item() for density in densities)
        return with_volume - without

    @cached_property
    def log_mass(self) -> float:
        """Approximate, and up to a constant that all modes share."""
        log_determinant = np.log(np.abs(np.diag(self.curvature.R)[:-1])).sum()
        return self.objective_value - self.auxiliary_log_volume - log_determinant

    @property
    def skew_sd(self) -> float:
        """The approximate standard deviation of atanh α; 0 for a symmetric family."""
        return float(np.linalg.norm(self.laplace.factor[self.target.layout.skew]))

    @cached_property
    def laplace(self) -> ModeApproximation:
        return approximate_mode(self.subsample, self.position, self.curvature)


def find_modes(spec: RegressionSpec, exact_fit_indices: IndexArray) -> list[Mode]:
    """Return the modes that hold mass, heaviest first. Over `MAX_MODES`, some may be missing."""
    subsample = _center_at_pilot_fit(TargetDensity.from_spec(spec))
    initial_points = iter_initial_points(subsample, exact_fit_indices)
    modes = _add_modes(subsample, [], _select_distinct_points(subsample, initial_points))
    if not modes:
        raise ValueError(OVERFLOW_MESSAGE)
    restarted: list[Mode] = []
    while len(modes) <= MAX_MODES and (pending := [m for m in modes if m not in restarted]):
        restarted.append(pending[0])
        modes = _add_modes(subsample, modes, iter_restarts(subsample, pending[0].position))
    return modes


def find_local_maxima(spec: RegressionSpec) -> list[Mode]:
    """Return the distinct maxima from the initial points, however light, the highest first."""
    subsample = _center_at_pilot_fit(TargetDensity.from_spec(spec))
    points = _select_distinct_points(subsample, iter_initial_points(subsample, np.empty(0, int)))
    return _add_maxima(subsample, [], points)


def count_separated_modes(modes: list[Mode]) -> int:
    """Count the modes that an impassable barrier separates from all higher ones."""
    ranked = sorted(modes, key=lambda mode: -mode.objective_value)
    return sum(
        all(_measure_barrier(mode, higher) > _IMPASSABLE_BARRIER for higher in ranked[:k])
        for k, mode in enumerate(ranked)
    )


def _center_at_pilot_fit(target: TargetDensity) -> Subsample:
    """Center at a robust fit, which avoids cancellation, and whiten with its row scales."""

    def fit_all_rows(subsample: Subsample) -> InitialPoint:
        return subsample.fit_inliers(np.ones(len(subsample.indices), dtype=bool), 0.5, _PILOT_NU)

    subsample = Subsample.from_target(target)
    subsample = replace(subsample, target=target.move_center(fit_all_rows(subsample).position))
    for _ in range(_SCALE_PILOT_COUNT if target.layout.slope_count else 0):
        pilot = fit_all_rows(subsample)
        _maximize_from(subsample, pilot, is_nu_free=False, tolerance=_COARSE_TOLERANCE)
        subsample = Subsample.from_target(subsample.target.move_center(pilot.position))
    return subsample


def _add_maxima(
    subsample: Subsample, modes: list[Mode], initial_points: Iterable[InitialPoint]
) -> list[Mode]:
    """Return `modes` and the new maxima from `initial_points`, the highest first."""
    maxima = list(modes)
    for point in initial_points:
        _maximize_at_initial_nu(subsample, point)
        value = _maximize_from(subsample, point)
        if value > -math.inf and not any(_is_duplicate(m, point.position, value) for m in maxima):
            maxima.append(Mode(subsample, point.position, value))
    return sorted(maxima, key=lambda mode: -mode.objective_value)


def _add_modes(
    subsample: Subsample, modes: list[Mode], initial_points: Iterable[InitialPoint]
) -> list[Mode]:
    """Maximize from each point, and keep the maxima that a barrier separates from higher ones."""
    result: list[Mode] = []
    for mode in _add_maxima(subsample, modes, initial_points):
        if result and mode.objective_value < result[0].objective_value - _MAX_OBJECTIVE_DEFICIT:
            break
        if all(_measure_barrier(mode, higher) > _MIN_BARRIER for higher in result):
            result.append(mode)
    result.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in result if mode.log_mass > result[0].log_mass - _MAX_MASS_DEFICIT]


def _select_distinct_points(
    subsample: Subsample, lazy_points: Iterable[LazyPoint]
) -> Iterator[InitialPoint]:
    """Yield the points that lead to distinct optima on the subsample, which is cheaper.

    A subsample can lack a mode at a small ν that all rows have. So the best few optima at their
    initial ν, by the objective on all rows, are kept too.
    """
    initial_points = _compute_points(subsample, list(lazy_points))
    if subsample.has_all_rows:
        yield from initial_points
        return
    target, restricted, objective = subsample.target, subsample.restricted, subsample.objective
    shrinkage = math.sqrt(len(subsample.indices) / target.observations.n)
    optima, gradient = np.empty((0, target.layout.dimension)), np.empty(target.layout.dimension)
    candidates, best_value = [], -math.inf
    for position, R in initial_points:
        initial = position.copy()
        if not target.has_intervals:  # A subsample may hold too few uncensored rows.
            _maximize_at_initial_nu(restricted, InitialPoint(position, R * shrinkage))
        optimum = position.copy()
        _maximize_from(restricted, InitialPoint(optimum, R * shrinkage))
        if not is_near_any(subsample, optimum, optima):
            optima = np.vstack([optima, optimum])
            value = evaluate_objective(objective, optimum, gradient)
            best_value = max(best_value, value)
            yield InitialPoint(position, R)
            # The caller has now moved `position`, on all rows perhaps to a different, lower mode.
            if evaluate_objective(objective, position, gradient) < value - _MIN_BARRIER:
                yield InitialPoint(optimum.copy(), R)
        elif _has_small_nu(target, initial):
            pair = (
                (evaluate_objective(objective, each, gradient), InitialPoint(each, R))
                for each in (initial, position)
                if not is_near_any(subsample, each, optimum[None])
            )
            candidates += sorted(pair, key=lambda candidate: -candidate[0])[:1]
    candidates.sort(key=lambda candidate: -candidate[0])
    for value, point in candidates[:_MAX_RETAINED_POINTS]:
        if value > best_value - _MAX_DEFICIT_PER_ROW * target.observations.n:
            yield point


def _compute_points(subsample: Subsample, lazy_points: list[LazyPoint]) -> list[InitialPoint]:
    """On wide data use threads, in which points that need no comparison are maximized too."""

    def compute_point(lazy_point: LazyPoint) -> InitialPoint:
        point = lazy_point()
        if subsample.has_all_rows:
            _maximize_at_initial_nu(subsample, point)
            _maximize_from(subsample, point)
        return point

    if subsample.columns.size * len(subsample.columns) < _MIN_THREADED_COST:
        return [lazy_point() for lazy_point in lazy_points]
    return map_in_threads(compute_point, lazy_points, "Finding the modes")


def is_near_any(subsample: Subsample, position: FloatArray, others: FloatArray) -> bool:
    """Return whether one of `others` has similar scales, and fits most rows within half of σ."""
    layout, differences = subsample.target.layout, others - position
    shifts = np.abs(differences[:, layout.theta] @ subsample.columns[:-1])
    is_shifted = shifts > subsample.target.compute_theta_scale(position) / 2
    is_near = is_shifted.mean(axis=1) < _MAX_SHIFTED_FRACTION
    is_near &= (np.abs(differences[:, layout.p : layout.u]) < _MAX_SCALE_DIFFERENCE).all(axis=1)
    if subsample.target.atoms:  # Maximization cannot change a discrete ν.
        is_near &= differences[:, layout.u] == 0
    return bool(is_near.any())


def _has_small_nu(target: TargetDensity, position: FloatArray) -> bool:
    return target.compute_nu(position) < target.nu_lower + 1


def _maximize_at_initial_nu(subsample: Subsample, point: InitialPoint) -> None:
    """Fit the other parameters to the initial ν, where a poor scale would lead to another mode.

    The initial scale is poor if ν is small, and if the initial fit takes intervals for points.
    """
    target, (position, R) = subsample.target, point
    if target.layout.slope_count:
        fixed = R * _FIXED_THETA_CURVATURE
        maximize_objective(subsample.objective, fixed, position, False, _COARSE_TOLERANCE)
    if not target.atoms and (target.has_intervals or _has_small_nu(target, position)):
        _maximize_from(subsample, point, is_nu_free=False, tolerance=_COARSE_TOLERANCE)


def _maximize_from(
    subsample: Subsample, point: InitialPoint, is_nu_free: bool = True, tolerance: float = TOLERANCE
) -> float:
    """Move `point.position` to a local maximum, and return the objective there."""
    objective, (position, R) = subsample.objective, point
    is_nu_free = is_nu_free and not subsample.target.atoms
    value = maximize_objective(objective, R, position, is_nu_free, tolerance)
    # The curvature in θ changes with the auxiliary coordinates, by orders of magnitude at times.
    for _ in range(_MAX_REFACTORIZATIONS if objective.layout.has_auxiliary else 0):
        if value == -math.inf:
            break
        previous, R = value, subsample.factorize_curvature(position).R
        value = maximize_objective(objective, R, position, is_nu_free, tolerance)
        if value < previous + 10 * tolerance:
            break
    return value


def _is_duplicate(mode: Mode, position: FloatArray, objective_value: float) -> bool:
    if abs(objective_value - mode.objective_value) > _MAX_DUPLICATE_DIFFERENCE:
        return False
    shift = mode.curvature.R[:-1, :-1] @ (position - mode.position)[mode.target.layout.theta]
    return math.sqrt(shift @ shift) < mode.target.compute_theta_scale(mode.position) / 2


def _measure_barrier(low: Mode, high: Mode) -> float:
    """Return how far the objective falls below `low` on the best of a few paths to `high`.

    A path first raises σ and ν, which smooths the density, and then follows a straight line.
    """
    objective, layout = low.subsample.objective, low.target.layout
    gradient, direction = np.empty(layout.dimension), np.zeros(layout.dimension)
    direction[layout.log_sigma] = 1
    direction[layout.u] = 0 if low.target.atoms else _U_INCREMENT_RATIO
    line = low.position + _PATH_FRACTIONS[:, None] * (high.position - low.position)
    barrier, lowest_on_ascent = math.inf, low.objective_value
    for increment in _LOG_SIGMA_INCREMENTS:
        values = [
            evaluate_objective(objective, position + increment * direction, gradient)
            for position in (low.position, *line)
        ]
        lowest_on_ascent = min(lowest_on_ascent, values[0])
        barrier = min(barrier, low.objective_value - min(lowest_on_ascent, *values))
        if barrier < _MIN_BARRIER or low.objective_value - lowest_on_ascent > barrier:
            break
    return barrier
