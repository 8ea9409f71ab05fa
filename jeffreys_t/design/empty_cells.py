"""Empty cells of crossed factors: the aliased columns, and new rows in those cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import numpy as np
import pandas as pd

from jeffreys_t.design.blocks import Block, VariableValues, compute_row_products
from jeffreys_t.design.formula import Atom
from jeffreys_t.design.variable import Variable
from jeffreys_t.utils.messages import format_rows
from jeffreys_t.utils.typing import BoolArray, FloatArray

_PIVOT_TOLERANCE = 1e-9  # Relative to the squared norm of the column.


@dataclass(frozen=True, eq=False)
class Crossing:
    """The combinations of the levels of `factors` that occur in the training data."""

    factors: tuple[Atom, ...]
    is_observed: BoolArray  # An axis for each factor.

    def check_cells(
        self, values: VariableValues, variables: Mapping[Atom, Variable], index: pd.Index
    ) -> None:
        """Raise if a row of `values` is in a cell without training observations."""
        in_empty_cell = ~self.is_observed[tuple(values[atom] for atom in self.factors)]
        if in_empty_cell.any():
            cell = " and ".join(
                f"{atom.label} = {levels[values[atom][in_empty_cell.argmax()]]!r}"
                for atom in self.factors
                if (levels := variables[atom].levels) is not None
            )
            raise ValueError(
                f"No training row has {cell}, so the mean of that empty cell is not "
                f"estimable. Remove {format_rows(index, in_empty_cell)}, or fit without "
                "the interaction."
            )


def drop_empty_cells(
    blocks: Sequence[Block], variables: Mapping[Atom, Variable], values: VariableValues
) -> tuple[list[Block], list[Crossing]]:
    """Drop each interaction column that earlier columns span on the observed cells."""
    blocks, crossings = list(blocks), []
    for position, block in enumerate(blocks):
        factors = _get_factors(block)
        if len(factors) < 2:
            continue
        is_observed = np.zeros([variables[atom].width for atom in factors], dtype=bool)
        is_observed[tuple(values[atom] for atom in factors)] = True
        if is_observed.all():
            continue
        cells = dict(zip(factors, np.nonzero(is_observed), strict=True))
        margins = {
            j: _evaluate_on_cells(other, cells, int(is_observed.sum()))
            for j, other in enumerate(blocks[: position + 1])
            if set(_get_factors(other)) <= set(factors)
            and _get_numeric_names(other) == _get_numeric_names(block)
        }
        block_ends = np.cumsum([table.shape[1] for table in margins.values()])
        masks = np.split(
            _find_independent_columns(np.hstack(list(margins.values()))), block_ends[:-1]
        )
        # Empty cells of a three-way table can also alias its two-way terms. Collinear main
        # effects are retained, so that the guard reports them.
        for j, independent in zip(margins, masks, strict=True):
            if len(_get_factors(blocks[j])) > 1 and not independent.all():
                mask, previous = _expand_mask(independent, blocks[j]), blocks[j].column_mask
                blocks[j] = replace(
                    blocks[j], column_mask=mask if previous is None else mask & previous
                )
        if not all(independent.all() for independent in masks):
            crossings.append(Crossing(factors, is_observed))
    return blocks, crossings


def _get_factors(block: Block) -> tuple[Atom, ...]:
    return tuple(coded.atom for coded in block.coded_variables if coded.coding is not None)


def _get_numeric_names(block: Block) -> set[tuple[str, ...]]:
    return {coded.names for coded in block.coded_variables if coded.coding is None}


def _evaluate_on_cells(block: Block, cells: VariableValues, cell_count: int) -> FloatArray:
    coded = (
        coded.coding[cells[coded.atom]]
        for coded in block.coded_variables
        if coded.coding is not None
    )
    return reduce(compute_row_products, coded, np.ones((cell_count, 1)))


def _expand_mask(mask: BoolArray, block: Block) -> BoolArray:
    """Expand a `mask` over the products of factor columns to all columns of `block`."""
    sizes = [len(coded.names) for coded in block.coded_variables]
    shape = [1 if coded.coding is None else len(coded.names) for coded in block.coded_variables]
    return np.broadcast_to(mask.reshape(shape, order="F"), sizes).reshape(prod(sizes), order="F")


def _find_independent_columns(matrix: FloatArray) -> BoolArray:
    """Mark the columns outside the span of earlier ones, by Cholesky without pivoting.

    LAPACK's pivoting would choose by size, and so drop main effects in place of interactions.
    """
    gram = matrix.T @ matrix
    factor = np.zeros_like(gram)
    for j in range(len(gram)):
        residual = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        if residual[0] > _PIVOT_TOLERANCE * gram[j, j]:
            factor[j:, j] = residual / np.sqrt(residual[0])
    return factor.diagonal() > 0
