"""Empty cells of crossed factors: the aliased columns, and new rows in those cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd

from jeffreys_t.design.blocks import Block, VariableValues
from jeffreys_t.design.formula import Atom
from jeffreys_t.design.variable import Variable
from jeffreys_t.utils.messages import format_rows
from jeffreys_t.utils.typing import BoolArray, FloatArray

_PIVOT_TOLERANCE = 1e-9  # It is relative to the squared norm of the column.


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
    masks, crossings = [np.ones(len(block.names), bool) for block in blocks], []
    # The columns of a basis such as cr(x) add up to 1, so its terms span those without it.
    spanning = {atom for atom in variables if variables[atom].spans_intercept}
    for position, block in enumerate(blocks):
        if len(factors := tuple(block.codings)) < 2:
            continue
        is_observed = np.zeros([variables[atom].width for atom in factors], dtype=bool)
        is_observed[tuple(values[atom] for atom in factors)] = True
        if is_observed.all():
            continue
        margins = {
            j: other
            for j, other in enumerate(blocks[: position + 1])
            if other.codings.keys() <= block.codings.keys()
            and other.numeric_indices.keys() ^ block.numeric_indices.keys() <= spanning
        }
        cells = dict(zip(factors, np.nonzero(is_observed), strict=True))
        gram = _compute_gram(list(margins.values()), cells, variables)
        is_independent = _find_independent_columns(gram)
        if not is_independent.all():
            crossings.append(Crossing(factors, is_observed))
        stops = np.cumsum([len(other.names) for other in margins.values()])
        for j, mask in zip(margins, np.split(is_independent, stops[:-1]), strict=True):
            # Empty cells of a three-way table can also alias its two-way terms. Collinear main
            # effects are retained, so that the guard reports them.
            if len(blocks[j].codings) > 1:
                masks[j] &= mask
    return list(map(Block.select_columns, blocks, masks, strict=True)), crossings


def _compute_gram(
    blocks: Sequence[Block], cells: VariableValues, variables: Mapping[Atom, Variable]
) -> FloatArray:
    """Return the inner products of the columns of `blocks`, with one row for each of `cells`.

    The columns of a numeric variable count as orthonormal, and the constant as their sum.
    """
    cell_count, columns = len(next(iter(cells.values()))), []
    for block in blocks:
        multipliers = (coding[cells[atom]] for atom, coding in block.codings.items())
        columns.append(prod(multipliers, start=np.ones((cell_count, len(block.names)))))
    gram = (matrix := np.hstack(columns)).T @ matrix
    for atom in {atom for block in blocks for atom in block.numeric_indices}:
        width = variables[atom].width
        basis = np.column_stack([np.eye(width), np.ones(width)])
        indices = [x.numeric_indices.get(atom, np.full(len(x.names), width)) for x in blocks]
        vectors = basis[:, np.concatenate(indices)]
        gram *= vectors.T @ vectors
    return gram


def _find_independent_columns(gram: FloatArray) -> BoolArray:
    """Mark the columns outside the span of earlier ones, by Cholesky without pivoting.

    LAPACK's pivoting would choose by size, and so drop main effects in place of interactions.
    """
    factor = np.zeros_like(gram)
    for j in range(len(gram)):
        residual = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        if residual[0] > _PIVOT_TOLERANCE * gram[j, j]:
            factor[j:, j] = residual / np.sqrt(residual[0])
    return factor.diagonal() > 0
