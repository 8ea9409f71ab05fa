"""Rows that lay on one hyperplane until they were rounded for storage, such as imputed rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jeffreys_t.guard.exact_fit.search import EXTREME_RESPONSE, RobustFits, find_outliers
from jeffreys_t.guard.exact_fit.subspace import Table
from jeffreys_t.guard.precision import estimate_storage_errors
from jeffreys_t.numerics.least_squares import invert_upper, multiply_in_blocks, update_r_factor
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MIN_SEPARATION = 30  # The median residual of the other rows, in half-widths of the cluster.
NEGLIGIBLE_WIDTH = 1e-3  # Relative to the median residual, or to the spread of the response.
_MIN_OTHER_FRACTION = 0.1  # Fewer rows are the outliers of a fit whose error is the rounding.
MAX_FALSE_POSITIVE_RATE = 1e-6
_MAX_LEVERAGE = 100
_MAX_ITERATIONS = 8
_MIN_CONCENTRATION = 100  # The 90% quantile of the residuals over the 10%; 13 for normal errors.
_MIN_CONTRACTION = 0.9  # Concentration stops once a step shrinks the width by less.
_MIN_EXPLAINED_FRACTION = 0.9
_RIDGE = 1e-11


@dataclass(frozen=True)
class Cluster:
    """The rows of a table that are much nearer to one hyperplane than the other rows."""

    indices: IndexArray
    beta: FloatArray
    rank: int
    # The absolute residual of every row; infinite where the cluster does not determine the fit.
    distances: FloatArray
    background_distance: float  # The median of `distances` outside the cluster.

    @property
    def half_width(self) -> float:
        return float(self.distances[self.indices].max())

    def is_significant(self, explained_count: int) -> bool:
        """Test whether the rows in excess of `explained_count` are too many to be a coincidence."""
        n, p = len(self.distances), self.rank
        excess_count = len(self.indices) - explained_count
        nearby_count = (self.distances <= 10 * self.half_width).sum() - len(self.indices)
        expected_count = max(n * self.half_width / self.background_distance, nearby_count / 9)
        if excess_count <= expected_count:
            return False
        # Chernoff's bound on the Poisson tail, times the number of hyperplanes through p rows.
        log_tail = excess_count * (1 + math.log(expected_count / excess_count)) - expected_count
        return log_tail + math.log(math.comb(n, p)) < math.log(MAX_FALSE_POSITIVE_RATE)


def propose_clusters(table: Table, fits: RobustFits, min_count: int) -> Iterator[IndexArray]:
    """Yield rows of `table` that may be a cluster of `min_count` or more, from robust `fits`."""
    n, p = table.X.shape
    size = max(min_count, 2 * p + 2)
    starts = [np.abs(fits.residuals[-1]).argsort()[:size]]
    if len(outliers := find_outliers(fits.residuals[0])) >= size:
        starts.append(outliers)
    for indices in starts:
        width = math.inf
        for _ in range(_MAX_ITERATIONS):  # Concentration steps of least trimmed squares.
            distances = fit_rows(table, indices)[1]
            indices = distances.argsort()[:size]
            previous_width, width = width, distances[indices[-1]]
            if width >= _MIN_CONTRACTION * previous_width:
                break
        upper_quantile = np.sort(distances)[n * 9 // 10]
        if upper_quantile > _MIN_CONCENTRATION * width:
            yield np.flatnonzero(distances <= min(math.sqrt(width * upper_quantile), 100 * width))


def find_cluster(
    fit: Callable[[IndexArray], tuple[FloatArray, FloatArray]], indices: IndexArray, rank: int
) -> Cluster | None:
    """Refine the rows `indices` into a well-separated cluster, or return None.

    `fit` is `fit_rows` for a design of this `rank`.
    """
    if len(indices) > rank:  # `indices` may be a sample of the cluster.
        distances = fit(indices)[1]
        indices = np.flatnonzero(np.isfinite(distances) & (distances <= distances[indices].max()))
    for iteration in range(_MAX_ITERATIONS):
        if len(indices) <= rank:
            return None
        beta, distances = fit(indices)
        others = np.delete(distances, indices)
        others = others[np.isfinite(others)]
        if not len(others):
            return None
        inner_distance, outer_distance = np.median(distances[indices]), np.median(others)
        if outer_distance < _MIN_SEPARATION * inner_distance:
            return None
        # Cut where the density of residuals falls to the geometric mean of the two groups'.
        density = math.sqrt(len(indices) / inner_distance * len(others) / outer_distance) / 2
        order = distances.argsort()
        excess_mass = np.arange(len(order)) - density * distances[order]
        updated = np.sort(order[: excess_mass.argmax() + 1])
        if np.array_equal(updated, indices) or iteration == _MAX_ITERATIONS - 1:
            break
        indices = updated
    cluster = Cluster(indices, beta, rank, distances, float(outer_distance))
    return cluster if outer_distance >= _MIN_SEPARATION * cluster.half_width else None


def is_rounded_exact_fit(cluster: Cluster, errors: FloatArray) -> bool:
    """Test whether `errors`, the rounding errors of its rows, explain the width of `cluster`."""
    size, n = len(cluster.indices), len(cluster.distances)
    # A change of units after rounding hides the recorded precision, but not so narrow a minority.
    if cluster.half_width <= NEGLIGIBLE_WIDTH * min(1, np.median(cluster.distances)):
        return True
    if 2 * size > n and (
        cluster.half_width > NEGLIGIBLE_WIDTH or n - size < _MIN_OTHER_FRACTION * n
    ):
        return False
    return is_within_errors(cluster.distances[cluster.indices], errors, cluster.rank)


def is_within_errors(distances: FloatArray, errors: FloatArray, rank: int) -> bool:
    """Test whether the rounding `errors` explain the absolute residuals of a fit of this `rank`."""
    estimation_error = math.sqrt(np.square(errors).mean() * rank / len(errors))
    return bool((distances <= errors + estimation_error).mean() >= _MIN_EXPLAINED_FRACTION)


def estimate_rounding_errors(y: FloatArray, X: FloatArray, slopes: FloatArray) -> FloatArray:
    """Bound the residuals that storage leaves in an exact fit of `y` with `slopes` on `X`."""
    with np.errstate(all="ignore"):
        errors, response_digit_count = estimate_storage_errors(y)
        for column, slope in zip(X.T, np.abs(slopes), strict=True):
            column_errors, digit_count = estimate_storage_errors(column)
            # A predictor counts if it was rounded with the response; short values are exact.
            if digit_count >= max(4, response_digit_count - 1) and (column % 1).any():
                errors = errors + slope * column_errors
    return errors


def fit_rows(table: Table, indices: IndexArray) -> tuple[FloatArray, FloatArray]:
    """Fit the rows `indices` by least squares; return β and the absolute residuals of all rows."""
    p = table.X.shape[1]
    indices = indices[np.abs(table.y[indices]) < EXTREME_RESPONSE]
    # The ridge penalty gives a large leverage to rows whose fit `indices` do not determine.
    R = update_r_factor(_RIDGE * np.eye(p, p + 1), table.values[indices])
    inverse = invert_upper(R[:p, :p])
    beta = inverse @ R[:p, p]
    whitened = multiply_in_blocks(table.X, inverse)
    beta += inverse @ ((table.y - table.X @ beta)[indices] @ whitened[indices])
    error_bounds = table.error_bounds @ np.abs(np.append(beta, 1))
    distances = np.maximum(np.abs(table.y - table.X @ beta), error_bounds / 4)
    distances[np.square(whitened).sum(axis=1) > _MAX_LEVERAGE] = np.inf
    return beta, distances
