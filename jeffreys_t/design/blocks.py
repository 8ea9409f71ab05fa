"""The blocks of design matrix columns that each term contributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula

from jeffreys_t.design.formula import INTERCEPT, Atom, Term, format_term
from jeffreys_t.design.limits import check_size
from jeffreys_t.design.variable import Variable
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

# Each variable's numbers (rows × width) or level codes.
type VariableValues = Mapping[Atom, np.ndarray]


class ScopedTerm(NamedTuple):
    """One product of variables in the expansion of `term`, as in formulaic."""

    term: Term
    is_reduced: dict[Atom, bool]  # Whether each variable has reduced-rank coding.


@dataclass(frozen=True, eq=False)
class Block:
    """Columns of the design matrix, each a product of one column of every variable."""

    term: Term
    names: list[str]
    codings: dict[Atom, FloatArray]  # Each factor's multipliers, of shape (levels, names).
    numeric_indices: dict[Atom, IndexArray]  # Each numeric variable's column for each name.

    def compute_columns(self, values: VariableValues, row_slice: slice) -> FloatArray:
        multipliers = [coding[values[atom][row_slice]] for atom, coding in self.codings.items()]
        for atom, indices in self.numeric_indices.items():
            multipliers.append(values[atom][row_slice, indices].astype(np.float64, copy=False))
        return reduce(np.multiply, multipliers) if multipliers else np.ones((1, 1))

    def select_columns(self, mask: BoolArray) -> Block:
        return Block(
            self.term,
            [self.names[j] for j in np.flatnonzero(mask)],
            {atom: coding.compress(mask, axis=1) for atom, coding in self.codings.items()},
            {atom: indices[mask] for atom, indices in self.numeric_indices.items()},
        )


def compute_row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute the row-wise Kronecker product, with the columns of `left` varying fastest."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (right[:, :, None] * left[:, None, :]).reshape(len(left), -1)


def build_blocks(
    terms: Sequence[Term], variables: Mapping[Atom, Variable], row_count: int
) -> list[Block]:
    """Build the blocks of `terms`, with factors coded for a structurally full-rank matrix."""
    widths = {term: prod(variables[atom].width for atom in term) for term in terms}
    widest = max(terms, key=widths.__getitem__)
    cause = _describe_widest_term(widest, variables)
    check_size(row_count, widths[widest], cause)
    check_size(row_count, _count_columns(terms, variables), cause)
    spanning = frozenset(atom for atom in variables if variables[atom].spans_intercept)
    return [_build_block(x, variables) for x in _compute_scoped_terms(tuple(terms), spanning)]


def needs_boolean_factors(terms: Sequence[Term], variables: Mapping[Atom, Variable]) -> bool:
    """Return whether coding Booleans as factors gives a larger model than 0/1 indicators.

    It does where a lower-order term is absent, as in `0 + flag` and `x:flag`.
    """
    booleans = [atom for atom in variables if variables[atom].is_boolean]
    return _count_columns(terms, variables, booleans) > _count_columns(terms, variables)


def _count_columns(
    terms: Sequence[Term], variables: Mapping[Atom, Variable], booleans: Sequence[Atom] = ()
) -> int:
    """Count the columns of `terms`, with each of `booleans` as a factor of two levels."""
    widths = {atom: 2 if atom in booleans else variables[atom].width for atom in variables}
    spanning = frozenset(a for a in variables if variables[a].spans_intercept or a in booleans)
    return sum(
        prod(widths[atom] - is_reduced for atom, is_reduced in scope.is_reduced.items())
        for scope in _compute_scoped_terms(tuple(terms), spanning)
    )


def _describe_widest_term(term: Term, variables: Mapping[Atom, Variable]) -> str:
    counts = [
        f"{a.label} has {v.width:,} levels" for a in term if (v := variables[a]).levels is not None
    ]
    if not counts:
        return "Use fewer terms or fewer rows."
    return (
        f"The widest term is {format_term(term)}, where {' and '.join(counts)}. "
        "Remove a column that only identifies rows, merge levels, or cross fewer factors."
    )


@lru_cache(maxsize=128)
def _compute_scoped_terms(terms: tuple[Term, ...], spanning: frozenset[Atom]) -> list[ScopedTerm]:
    """Get the full- or reduced-rank coding of each variable from formulaic, on two dummy rows."""
    if not spanning:
        return [ScopedTerm(term, dict.fromkeys(term, False)) for term in terms]
    atoms = {f"v{j}": a for j, a in enumerate(dict.fromkeys(a for term in terms for a in term))}
    keys = {atom: key for key, atom in atoms.items()}
    rows = {k: pd.Categorical([0, 1]) if a in spanning else [0.0, 1.0] for k, a in atoms.items()}
    formula = Formula([":".join(keys[atom] for atom in term) or "1" for term in terms])
    structure = formula.get_model_matrix(pd.DataFrame(rows), output="numpy").model_spec.structure
    return [
        ScopedTerm(term, {atoms[factor.factor.expr]: factor.reduced for factor in scoped.factors})
        for term, expansion in zip(terms, structure, strict=True)
        for scoped in expansion.scoped_terms
    ]


def _build_block(scope: ScopedTerm, variables: Mapping[Atom, Variable]) -> Block:
    """Form every product of the columns of the variables of `scope`, the first varying fastest."""
    codings = {atom: _get_coding(variables[atom], x) for atom, x in scope.is_reduced.items()}
    shape = [len(names) for names, _ in codings.values()]
    grid = np.indices(shape).reshape(len(shape), prod(shape), order="F")
    name_parts, factor_codings, numeric_indices = [], {}, {}
    for (atom, (names, coding)), indices in zip(codings.items(), grid, strict=True):
        name_parts.append([names[j] for j in indices])
        if coding is None:  # Reduced-rank coding omits the first column.
            numeric_indices[atom] = indices + scope.is_reduced[atom]
        else:
            factor_codings[atom] = coding.take(indices, axis=1)
    names = [":".join(parts) for parts in zip(*name_parts, strict=True)] if codings else [INTERCEPT]
    return Block(scope.term, names, factor_codings, numeric_indices)


def _get_coding(variable: Variable, is_reduced: bool) -> tuple[list[str], FloatArray | None]:
    """Return the column names of `variable`, one fewer if `is_reduced`, and any contrast matrix."""
    label, contrasts = variable.label, variable.contrasts
    if variable.levels is None or contrasts is None:
        return [label + suffix for suffix in variable.suffixes[is_reduced:]], None
    levels = variable.levels.tolist()
    if is_reduced and len(levels) == 1:
        raise ValueError(
            f"The factor {label} has only one level, {levels[0]!r}, in the rows used, so its "
            "effect cannot be estimated. Remove it from the formula."
        )
    try:
        coding = contrasts.get_coding_matrix(levels, reduced_rank=is_reduced).to_numpy(np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The contrasts of {label} are invalid for its levels "
            f"{format_list(map(repr, levels))}: {error}"
        ) from None
    if variable.is_boolean and is_reduced:
        return [label], coding
    template = contrasts.get_factor_format(levels, reduced_rank=is_reduced)
    fields = contrasts.get_coding_column_names(levels, reduced_rank=is_reduced)
    return [template.format(name=label, field=field) for field in fields], coding
