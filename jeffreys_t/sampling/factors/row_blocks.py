"""The rows of a conditional target in blocks that each chain overwrites with its own effects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from jeffreys_t.sampling.density.blocks import choose_block_size, split_into_blocks
from jeffreys_t.sampling.density.callback import CompiledCallback
from jeffreys_t.sampling.density.layout import ParameterLayout
from jeffreys_t.sampling.density.log_posterior import RowGroup, build_log_posterior
from jeffreys_t.sampling.density.target import Rows, TargetDensity
from jeffreys_t.sampling.factors.level_steps import Levels
from jeffreys_t.sampling.factors.sweeps import Workspace
from jeffreys_t.sampling.gibbs.metropolis import Density
from jeffreys_t.utils.typing import FloatArray, IndexArray


@dataclass(frozen=True, eq=False)
class RowBlocks:
    """The point observations come first, then the intervals, each padded to whole blocks."""

    target: TargetDensity
    indicators: sparse.csc_array  # Z.

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """Of the point observations, and of the intervals."""
        point_count = int(self.target.observations.is_point.sum())
        return point_count, self.target.observations.n - point_count

    @property
    def _size(self) -> int:
        return choose_block_size(max(self._counts))

    @property
    def _point_block_count(self) -> int:
        return -(-self._counts[0] // self._size)

    @cached_property
    def cells(self) -> IndexArray:
        """The index of each row in the flattened blocks."""
        is_point, start = self.target.observations.is_point, self._point_block_count * self._size
        return np.where(is_point, is_point.cumsum(), start + (~is_point).cumsum()) - 1

    def _arrange_rows(self, columns: FloatArray) -> FloatArray:
        """Return `columns`, of shape (k, n), with each row at its cell and zeros between."""
        block_count = self.cells.max() // self._size + 1
        arranged = np.zeros((len(columns), block_count * self._size))
        arranged[:, self.cells] = columns
        return arranged

    @cached_property
    def bounds(self) -> FloatArray | None:
        """The weighted limits of each cell, and 1 unless it is padding; None without intervals."""
        if not self.target.has_intervals:
            return None
        data = self.target.observations
        limits = np.multiply(data.bounds, data.sqrt_weights)
        return self._arrange_rows(np.vstack([limits, np.ones(data.n)]))

    @cached_property
    def _levels(self) -> Levels:
        by_cell = np.argsort(self.cells)
        Z = self.indicators[by_cell].sorted_indices()
        rows = by_cell[Z.indices]
        return Levels(
            Z.indptr.astype(np.uintp),  # Unsigned indices need no check for negative values.
            self.cells[rows].astype(np.uintp),
            Z.data * self.target.observations.sqrt_weights[rows],
            self._point_block_count * self._size,
        )

    @cached_property
    def _rows(self) -> Rows:
        return self.target.whiten_rows(slice(None))

    @cached_property
    def columns(self) -> FloatArray:
        """The whitened columns, then the response."""
        return self._arrange_rows(self._rows.columns)

    @cached_property
    def _scale_blocks(self) -> FloatArray:
        columns = np.pad(self._rows.scale_columns, ((0, 1), (0, 0)))
        blocks = split_into_blocks(self._arrange_rows(columns), self._size)
        return blocks if self.target.layout.slope_count else blocks[:0]

    def create_workspace(self) -> tuple[Workspace, tuple[CompiledCallback, CompiledCallback]]:
        """Return arrays for one chain, and its two densities, which the caller must keep alive."""
        columns, scale_blocks = self.columns, self._scale_blocks
        blocks, residuals = split_into_blocks(columns, self._size), columns[-1].copy()
        callback, density = self._build_density(blocks)
        residual_blocks = residuals.reshape(len(blocks), 1, self._size)
        residual_callback, residual_density = self._build_density(residual_blocks)
        workspace = Workspace(
            density,
            residual_density,
            self._levels,
            response=columns[-1],
            blocks=blocks,
            scale_blocks=scale_blocks,
            residuals=residuals,
            inverse_scales=np.empty_like(residuals),
            nu_lower=self.target.nu_lower,
        )
        return workspace, (callback, residual_callback)

    def _build_density(self, blocks: FloatArray) -> tuple[CompiledCallback, Density]:
        """Return the log posterior that reads `blocks`, which have all columns of θ or none."""
        target, scale_blocks, split = self.target, self._scale_blocks, self._point_block_count
        omitted_count = target.p + 1 - blocks.shape[1]
        layout, groups = ParameterLayout(*(index - omitted_count for index in target.layout)), []
        family, (point_count, interval_count) = target.spec.family, self._counts
        if split:
            points = blocks[:split], scale_blocks[:split]
            groups.append(RowGroup.from_blocks(family, point_count, *points))
        if self.bounds is not None:
            bounds = split_into_blocks(self.bounds, self._size)[split:]
            intervals = blocks[split:], scale_blocks[split:], bounds
            groups.append(RowGroup.from_blocks(family, interval_count, *intervals))
        terms = target.global_terms
        terms = terms._replace(linear_term=terms.linear_term[omitted_count:])
        callback = build_log_posterior(layout, target.nu_lower, terms, groups)
        values, log_probabilities = target.compiled_atoms
        return callback, Density(callback.addresses, layout, np.log(values), log_probabilities)
