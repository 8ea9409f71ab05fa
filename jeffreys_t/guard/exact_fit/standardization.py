"""Centered and scaled rows of [X y], with a bound on the rounding error of each entry."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from jeffreys_t.guard.precision import ULPS, compute_means, estimate_inherited_errors
from jeffreys_t.guard.rank import RankDecomposition
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

# In spreads: a value that the user centered has the rounding error of a larger one.
_CENTERING_ALLOWANCE = 16
_MAX_DECIMAL_DIGITS = 13
_SCREENING_TOLERANCE = 1e-4  # In spreads. Far above the error of the approximate residuals.
_MIN_INTERCEPT_COEFFICIENT = 1e-5


def find_decimal_step(values: FloatArray, magnitudes: FloatArray) -> float:
    """Return the largest power of ten that divides all `values`, or 0 if none has ≤ 13 digits."""
    nonzero = np.sort(magnitudes[magnitudes > 0])
    if not len(nonzero):
        return 1.0
    exponent = np.floor(np.log10(nonzero[len(nonzero) // 2]))
    with np.errstate(all="ignore"):
        steps = 10.0 ** (exponent - np.arange(float(_MAX_DECIMAL_DIGITS)))[:, None]
        deviations = np.abs(values - np.rint(values / steps) * steps)
    is_divisor = (deviations <= ULPS * magnitudes).all(axis=1)
    return float(steps[is_divisor.argmax(), 0]) if is_divisor.any() else 0.0


def round_to_grid(
    values: FloatArray, magnitudes: FloatArray, step: float | FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Round `values` within rounding error of a multiple of `step`; also update `magnitudes`."""
    with np.errstate(over="ignore"):
        multiples = np.rint(values / step) * step
    is_on_grid = np.abs(values - multiples) <= ULPS * magnitudes
    rounded = np.where(is_on_grid, multiples, values)
    return rounded, np.where(is_on_grid, np.abs(multiples), magnitudes)


@dataclass(frozen=True)
class Table:
    """Rows of [X y], and a bound on the rounding error of each entry."""

    values: FloatArray
    error_bounds: FloatArray

    @property
    def X(self) -> FloatArray:
        return self.values[:, :-1]

    @property
    def y(self) -> FloatArray:
        return self.values[:, -1]

    def __getitem__(self, indices: IndexArray | slice) -> Self:
        return type(self)(self.values[indices], self.error_bounds[indices])

    def select_columns(self, columns: IndexArray | slice) -> Self:
        """Return the table of `columns`, the last of which must be y."""
        return type(self)(self.values[:, columns], self.error_bounds[:, columns])

    def add_constant(self) -> Self:
        """Return the table with an exact column of ones before X."""
        values = np.insert(self.values, 0, 1.0, axis=1)
        return type(self)(values, np.insert(self.error_bounds, 0, 0.0, axis=1))

    def drop_shift_errors(self) -> Self:
        """Return the table without the error bounds that a large shift of the data caused."""
        error_bounds = ULPS * (np.abs(self.values) + _CENTERING_ALLOWANCE)
        return type(self)(self.values, np.minimum(self.error_bounds, error_bounds))

    def equilibrate_rows(self) -> Self:
        """Return the table with each row scaled so that its entries of X are at most 1."""
        row_scales = np.abs(self.X).max(axis=1, initial=1, keepdims=True)
        return type(self)(self.values / row_scales, self.error_bounds / row_scales)


class Standardizer:
    """Builds tables of any rows, with centers and scales estimated from `decomposition`'s sample.

    A column of short decimals is rounded to those decimals, so a shift by 1e8 loses no precision.
    A centered or scaled column of decimals is rounded to its grid likewise.
    """

    def __init__(
        self, observations: Observations, indices: IndexArray, decomposition: RankDecomposition
    ) -> None:
        self.observations, self.columns = observations, decomposition.columns
        values, magnitudes = self._select_with_magnitudes(decomposition.spanning_indices)
        intercept_columns = self._find_intercept_columns(values[:, :-1], indices)
        self.has_intercept = len(intercept_columns) > 0
        self.center = np.sort(values, axis=0)[(len(values) - 1) // 2] * self.has_intercept
        self.center[intercept_columns] = 0
        distances = np.abs(values - self.center)
        distances[distances <= ULPS * magnitudes] = np.inf
        median_indices = (np.isfinite(distances).sum(axis=0) - 1).clip(min=0) // 2
        spread = np.sort(distances, axis=0)[median_indices, np.arange(len(median_indices))]
        self.spread = np.where(np.isfinite(spread), spread, np.abs(self.center))
        self.spread[self.spread == 0] = 1
        self.steps = np.zeros(len(spread))
        is_shifted = np.abs(self.center) > _CENTERING_ALLOWANCE * self.spread
        for j in {*np.flatnonzero(is_shifted), decomposition.rank}:  # The last is the response.
            self.steps[j] = find_decimal_step(values[:, j], magnitudes[:, j])
        means = np.append(compute_means(observations.X)[self.columns], observations.y.mean())
        grid_steps, self.inherited_errors = estimate_inherited_errors(values, means)
        self.inherited_errors[self.steps > 0] = 0
        if observations.resolution is not None:  # Interval widths are not on an estimated grid.
            grid_steps[-1] = 0
        if self.has_intercept:
            self.steps = np.where(self.steps > 0, self.steps, grid_steps)

    def build_table(self, indices: IndexArray) -> Table:
        """Standardize the rows `indices` of [X y]."""
        values, magnitudes = self._select_with_magnitudes(indices)
        values -= self.center
        magnitudes += np.abs(self.center)
        if self.inherited_errors.any():
            # An estimated grid spacing has an error too, which grows with the distance.
            magnitudes += self.inherited_errors / ULPS * (1 + np.abs(values) / (4 * self.spread))
        j = np.flatnonzero(self.steps)
        values[:, j], magnitudes[:, j] = round_to_grid(
            values[:, j], magnitudes[:, j], self.steps[j]
        )
        return Table(values / self.spread, ULPS * (magnitudes / self.spread + _CENTERING_ALLOWANCE))

    def get_response(self, indices: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return y − offset, and the magnitude to which its rounding error is proportional."""
        y, offset = self.observations.y[indices], self.observations.offset
        if offset is None:
            return y, np.abs(y)
        return y - offset[indices], np.abs(y) + np.abs(offset[indices])

    def iter_approximate_residuals(
        self, beta: FloatArray, indices: IndexArray
    ) -> Iterator[tuple[IndexArray, FloatArray, FloatArray]]:
        """Yield chunks of `indices`, their residuals at `beta`, and conservative error bounds."""
        weights = np.append(-beta, 1)
        centering_errors = 100 * ULPS * np.abs(self.center) / self.spread
        error_bound = np.abs(weights) @ (_SCREENING_TOLERANCE + centering_errors)
        for row_slice in iter_row_slices(len(indices), len(weights)):
            values = self._select_values(indices[row_slice]) - self.center
            distance = np.abs(values[:, -1]) / self.spread[-1]
            residuals = values @ (weights / self.spread)
            yield indices[row_slice], residuals, error_bound + _SCREENING_TOLERANCE * distance

    def _find_intercept_columns(self, sample: FloatArray, indices: IndexArray) -> IndexArray:
        """Return the columns, if any, that combine to 1 in every row and so permit centering."""
        ones, scales = np.ones(len(sample)), np.abs(sample).max(axis=0)
        columns = np.flatnonzero((sample == sample[0]).all(axis=0))
        if not len(columns):
            coefficients = np.linalg.lstsq(sample / scales, ones)[0]
            columns = np.flatnonzero(np.abs(coefficients) > _MIN_INTERCEPT_COEFFICIENT)
        coefficients = (
            np.linalg.lstsq(sample[:, columns] / scales[columns], ones)[0] / scales[columns]
        )
        for row_slice in iter_row_slices(len(indices), len(columns) + 1):
            sums = (
                self.observations.X[np.ix_(indices[row_slice], self.columns[columns])]
                @ coefficients
            )
            if np.abs(sums - 1).max() > _CENTERING_ALLOWANCE * ULPS:
                return columns[:0]
        return columns

    def _select_values(self, indices: IndexArray) -> FloatArray:
        X = self.observations.X.take(indices, axis=0)
        independent_columns = X if X.shape[1] == len(self.columns) else X[:, self.columns]
        return np.column_stack([independent_columns, self.get_response(indices)[0]])

    def _select_with_magnitudes(self, indices: IndexArray) -> tuple[FloatArray, FloatArray]:
        values = self._select_values(indices)
        magnitudes = np.abs(values)
        magnitudes[:, -1] = self.get_response(indices)[1]
        return values, magnitudes
