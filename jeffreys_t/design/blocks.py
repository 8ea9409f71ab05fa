"""The blocks of design matrix columns that each term contributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.transforms.contrasts import Contrasts

from jeffreys_t.design.formula import INTERCEPT, Atom, Term, format_term
from jeffreys_t.design.limits import check_size
from jeffreys_t.design.variable import Variable
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray, FloatArray

type VariableValues = Mapping[
    Atom, np.ndarray
]  # Each variable's numbers (rows × width) or level codes.


class ScopedTerm(NamedTuple):
    """One product of variables in the expansion of `term`, as in formulaic."""

    term: Term
    is_reduced: dict[Atom, bool]  # Whether each variable has reduced-rank coding.


@dataclass(frozen=True, eq=False)
class CodedVariable:
    """One variable of a block, with its column names and contrast coding."""

    atom: Atom
    names: tuple[str, ...]
    coding: FloatArray | None  # The contrast matrix of a factor, with a row for each level.

    def compute_columns(self, values: np.ndarray) -> FloatArray:
        if self.coding is None:
            return values[:, -len(self.names) :].astype(np.float64, copy=False)
        return self.coding[values]


@dataclass(frozen=True, eq=False)
class Block:
    """The products of one column of each variable, the first varying fastest."""

    term: Term
    coded_variables: tuple[CodedVariable, ...]
    column_mask: BoolArray | None = None  # The products that are retained; None for all.

    @property
    def names(self) -> list[str]:
        choices = product(*(coded.names for coded in reversed(self.coded_variables)))
        names = [":".join(reversed(choice)) or INTERCEPT for choice in choices]
        return (
            names
            if self.column_mask is None
            else [names[j] for j in np.flatnonzero(self.column_mask)]
        )

    def compute_columns(self, values: VariableValues, row_slice: slice = slice(None)) -> FloatArray:
        if not self.coded_variables:
            return np.ones((1, 1))
        matrix = reduce(
            compute_row_products,
            (
                coded.compute_columns(values[coded.atom][row_slice])
                for coded in self.coded_variables
            ),
        )
        return matrix if self.column_mask is None else matrix[:, self.column_mask]


def compute_row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute the row-wise Kronecker product, with the columns of `left` varying fastest."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (right[:, :, None] * left[:, None, :]).reshape(len(left), -1)


def build_blocks(
    terms: Sequence[Term],
    variables: Mapping[Atom, Variable],
    contrasts: Mapping[Atom, Contrasts | None],
    row_count: int,
) -> list[Block]:
    """Build the blocks of `terms`, with factors coded for a structurally full-rank matrix."""

    def count_term_columns(term: Term) -> int:
        return prod(variables[atom].width for atom in term)

    widest = max(terms, key=count_term_columns)
    cause = _describe_widest_term(widest, variables)
    check_size(row_count, count_term_columns(widest), cause)
    scopes = _compute_scoped_terms(
        tuple(terms), frozenset(a for a, v in variables.items() if v.spans_intercept)
    )
    check_size(row_count, _count_columns(scopes, {a: v.width for a, v in variables.items()}), cause)
    coded_variables = {
        (atom, reduced): _apply_coding(variables[atom], contrasts[atom], reduced)
        for atom, reduced in dict.fromkeys(
            key for scope in scopes for key in scope.is_reduced.items()
        )
    }
    return [
        Block(scope.term, tuple(coded_variables[key] for key in scope.is_reduced.items()))
        for scope in scopes
    ]


def needs_boolean_factors(terms: Sequence[Term], variables: Mapping[Atom, Variable]) -> bool:
    """Return whether coding Booleans as factors gives a larger model than 0/1 indicators.

    It does where a lower-order term is absent, as in `0 + flag` and `x:flag`.
    """
    booleans = frozenset(atom for atom, variable in variables.items() if variable.is_boolean)
    if not booleans:
        return False
    spanning = frozenset(atom for atom, variable in variables.items() if variable.spans_intercept)
    widths = {atom: variable.width for atom, variable in variables.items()}
    as_factors = (
        _compute_scoped_terms(tuple(terms), spanning | booleans),
        widths | dict.fromkeys(booleans, 2),
    )
    return _count_columns(*as_factors) > _count_columns(
        _compute_scoped_terms(tuple(terms), spanning), widths
    )


def _count_columns(scopes: Sequence[ScopedTerm], widths: Mapping[Atom, int]) -> int:
    return sum(
        prod(widths[atom] - reduced for atom, reduced in scope.is_reduced.items())
        for scope in scopes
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


def _apply_coding(variable: Variable, contrasts: Contrasts | None, reduced: bool) -> CodedVariable:
    """Code `variable` by `contrasts`, with one column fewer if `reduced`."""
    atom, label = variable.expression.atom, variable.label
    if variable.levels is None or contrasts is None:
        return CodedVariable(
            atom, tuple(label + suffix for suffix in variable.suffixes[reduced:]), None
        )
    levels = variable.levels.tolist()
    if reduced and len(levels) == 1:
        raise ValueError(
            f"The factor {label} has only one level, {levels[0]!r}, in the rows used, so its "
            "effect cannot be estimated. Remove it from the formula."
        )
    try:
        coding = contrasts.get_coding_matrix(levels, reduced_rank=reduced).to_numpy(np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The contrasts of {label} are invalid for its levels "
            f"{format_list(map(repr, levels))}: {error}"
        ) from None
    if variable.is_boolean and reduced:
        return CodedVariable(atom, (label,), np.ascontiguousarray(coding))
    template = contrasts.get_factor_format(levels, reduced_rank=reduced)
    fields = contrasts.get_coding_column_names(levels, reduced_rank=reduced)
    names = tuple(template.format(name=label, field=field) for field in fields)
    return CodedVariable(atom, names, np.ascontiguousarray(coding))
