"""Centered and scaled rows of [X y], with a bound on the rounding error of each entry."""

from functools import cached_property

import numpy as np

from jeffreys_t.guard.exact_fit.subspace import CENTERING_ALLOWANCE, AffineSubspace, Table
from jeffreys_t.guard.precision import ULPS, compute_means, estimate_inherited_errors
from jeffreys_t.guard.rank import RankDecomposition, decompose_rank, subsample_indices
from jeffreys_t.numerics.factor_design import FactorDesign
from jeffreys_t.numerics.least_squares import iter_row_slices
from jeffreys_t.specification.observations import Observations
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_DECIMAL_DIGITS = 13
_SCREENING_TOLERANCE = 1e-4  # In spreads. Far above the error of the approximate residuals.
_MIN_INTERCEPT_COEFFICIENT = 1e-5
_SUBSPACE_SAMPLE_SIZE = 500  # In addition to a multiple of the rank.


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


class Standardizer:
    """Builds tables of any rows, with centers and scales estimated from `decomposition`'s sample.

    A column of short decimals is rounded to those decimals, so a shift by 1e8 loses no precision.
    A centered or scaled column of decimals is rounded to its grid likewise.

    Tables omit the factor of any `absorption`, which cancels in the contrast of a pair: its first
    row minus its second. Without one, each row is paired with the origin and is its own contrast.
    """

    def __init__(
        self,
        observations: Observations,
        indices: IndexArray,
        decomposition: RankDecomposition,
        absorption: FactorDesign | None = None,
    ) -> None:
        self.observations, self.absorption = observations, absorption
        self.design = absorption or FactorDesign.from_factor(observations.X)
        # The independent columns of `design.other_X`.
        self.columns = np.flatnonzero(np.isin(self.design.other_columns, decomposition.columns))
        values, magnitudes = self._select_with_magnitudes(decomposition.spanning_indices)
        intercept_columns = (
            indices[:0] if absorption else self._find_intercept_columns(values[:, :-1], indices)
        )
        self.has_intercept = bool(absorption or len(intercept_columns))
        self.center = np.sort(values, axis=0)[(len(values) - 1) // 2] * self.has_intercept
        self.center[intercept_columns] = 0
        distances = np.abs(values - self.center)
        distances[distances <= ULPS * magnitudes] = np.inf
        median_indices = (np.isfinite(distances).sum(axis=0) - 1).clip(min=0) // 2
        spread = np.sort(distances, axis=0)[median_indices, np.arange(len(median_indices))]
        self.spread = np.where(np.isfinite(spread), spread, np.abs(self.center))
        self.spread[self.spread == 0] = 1
        self.steps = np.zeros(len(spread))
        is_shifted = np.abs(self.center) > CENTERING_ALLOWANCE * self.spread
        for j in {*np.flatnonzero(is_shifted), len(self.columns)}:  # The last is the response.
            self.steps[j] = find_decimal_step(values[:, j], magnitudes[:, j])
        means = np.append(compute_means(self.design.other_X)[self.columns], observations.y.mean())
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
        return Table(values / self.spread, ULPS * (magnitudes / self.spread + CENTERING_ALLOWANCE))

    @cached_property
    def full_table(self) -> Table:
        """The table of every observation."""
        return self.build_table(np.arange(self.observations.n))

    def build_contrasts(self, pairs: IndexArray) -> Table:
        """Return the contrast of each of `pairs`."""
        if not self.absorption:
            return self.build_table(pairs[:, 0])
        first, second = self.full_table[pairs[:, 0]], self.full_table[pairs[:, 1]]
        return Table(first.values - second.values, first.error_bounds + second.error_bounds)

    def find_anchors(self, indices: IndexArray) -> IndexArray:
        """Return each level's row in `indices` with the least rounding error, or -1 for none."""
        if not self.absorption:
            return indices[:0]
        errors = self.full_table.error_bounds[indices].sum(axis=1)
        # Equal powers of 2 keep the order of `indices`, which does not depend on the units.
        excess = np.frexp(errors / errors.min(initial=np.inf))[1] // 4
        return self.design.find_anchors(indices[excess.argsort(kind="stable")])

    def pair_rows(self, indices: IndexArray) -> IndexArray:
        """Return pairs whose contrasts span those of all pairs of the rows `indices`."""
        return self.design.pair_with_anchors(indices, self.find_anchors(indices))

    def solve_exact_fit(self, indices: IndexArray) -> AffineSubspace:
        """Return the coefficients of the contrasts for the exactly fitted rows `indices`."""
        if self.absorption:  # A random sample would miss most levels.
            sample = decompose_rank(self.observations.X, indices, self.absorption).spanning_indices
        else:
            sample = subsample_indices(indices, 20 * len(self.columns) + _SUBSPACE_SAMPLE_SIZE)
        return AffineSubspace(self.build_contrasts(self.pair_rows(sample)))

    def get_response(self, indices: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return y − offset, and the magnitude to which its rounding error is proportional."""
        y, offset = self.observations.y[indices], self.observations.offset
        if offset is None:
            return y, np.abs(y)
        return y - offset[indices], np.abs(y) + np.abs(offset[indices])

    def estimate_residuals(self, beta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the residuals of all rows at `beta`, and loose error bounds, without a table."""
        slopes, X = beta / self.spread[:-1], self.design.other_X
        fitted = X @ np.bincount(self.columns, slopes, X.shape[1]) - self.center[:-1] @ slopes
        y = (self.observations.adjusted_response - self.center[-1]) / self.spread[-1]
        centering_errors = 100 * ULPS * np.abs(self.center) / self.spread
        error_bound = np.abs(np.append(beta, 1)) @ (_SCREENING_TOLERANCE + centering_errors)
        return y - fitted, error_bound + _SCREENING_TOLERANCE * np.abs(y)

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
            X = self.observations.X[np.ix_(indices[row_slice], self.columns[columns])]
            if np.abs(X @ coefficients - 1).max() > CENTERING_ALLOWANCE * ULPS:
                return columns[:0]
        return columns

    def _select_with_magnitudes(self, indices: IndexArray) -> tuple[FloatArray, FloatArray]:
        X = self.design.other_X.take(indices, axis=0)
        y, response_magnitudes = self.get_response(indices)
        values = np.column_stack([X if X.shape[1] == len(self.columns) else X[:, self.columns], y])
        magnitudes = np.abs(values)
        magnitudes[:, -1] = response_magnitudes
        return values, magnitudes
