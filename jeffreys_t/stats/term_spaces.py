"""The column space of each term, and the null hypothesis that some terms are absent.

A term's space depends neither on its spelling nor on the other terms.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import permutations, product
from math import prod
from typing import Any, Self

import numpy as np
import pandas as pd

from jeffreys_t.design import LinearPredictor
from jeffreys_t.design.blocks import compute_row_products, needs_boolean_factors
from jeffreys_t.design.formula import Atom, Term, format_term
from jeffreys_t.design.table import is_scalar
from jeffreys_t.design.variable import fit_variable
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.numerics.indicators import combine_codes
from jeffreys_t.numerics.least_squares import compute_r_factor
from jeffreys_t.stats.expressions import remove_whitespace
from jeffreys_t.stats.nesting import find_constant_columns, find_first_rows
from jeffreys_t.utils.messages import format_list, suggest_name
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_LISTED_TERMS = 20
_MAX_PERMUTED_DEGREE = 5  # A term of higher degree must be written in the formula's order.


@dataclass(frozen=True, eq=False)
class TermSpaces:
    """A term spans the indicators of the cells of its factors, times its numeric variables.

    The design matrix has what two terms share only once: in a:x + b:x, the columns of b:x lack x.
    Such a term gets a supplement, which is its whole space.
    """

    predictor: LinearPredictor
    design_matrix: FloatArray

    @cached_property
    def X(self) -> FloatArray:
        """The design matrix, followed by the supplements."""
        if not self.has_supplements:
            return self.design_matrix
        return np.hstack([self.design_matrix, *map(self._build_space, self._supplement_widths)])

    @property
    def has_supplements(self) -> bool:
        return bool(self._supplement_widths)

    def partition_columns(self, tested_terms: list[Term]) -> list[IndexArray]:
        """Return the columns of `X` for the null model, for `tested_terms`, and for the rest."""
        atoms, terms = self._implied_atoms, self.predictor.terms
        containing = {x for x in terms if any(atoms[x] > atoms[term] for term in tested_terms)}
        # A joint test of a and a:b:c includes a:b, which is in the space of a:b:c.
        tested = {x for x in containing if any(atoms[x] < atoms[term] for term in tested_terms)}
        tested.update(tested_terms)
        retained = set(terms) - containing - tested
        retained |= {self._margins[term] for term in [(), *retained] if term in self._margins}
        indices = np.arange(self.X.shape[1])
        return [
            np.array([j for x, columns in self._slices if x in part for j in indices[columns]], int)
            for part in (retained, tested, containing - tested)
        ]

    @cached_property
    def _slices(self) -> list[tuple[Term, slice]]:
        """The columns of `X` for each term, and then for each supplement."""
        slices, start = list(self.predictor.term_slices.items()), self.design_matrix.shape[1]
        for term, width in self._supplement_widths.items():
            slices.append((term, slice(start, start := start + width)))
        return slices

    @cached_property
    def _supplement_widths(self) -> dict[Term, int]:
        """The width of each margin, and of each term that the terms within it do not span."""
        atoms, variables = self._implied_atoms, self.predictor.variables
        similar_terms: dict[frozenset[Atom], list[tuple[Term, int]]] = {}
        for term, columns in self.predictor.term_slices.items():
            key = frozenset(self._list_numbers(term))
            similar_terms.setdefault(key, []).append((term, columns.stop - columns.start))
        widths = {}
        for term in [*self.predictor.terms, *self._margins.values()]:
            numbers = self._list_numbers(term)
            cell_count = int(self._encode_cells(self._list_factors(term)).max()) + 1
            width = cell_count * prod(variables[atom].width for atom in numbers)
            similar = similar_terms.get(frozenset(numbers), [])
            implied = self._find_implied_atoms(term) if term not in atoms else atoms[term]
            if width > sum(k for x, k in similar if x == term or atoms[x] < implied):
                widths[term] = width
        return widths

    @cached_property
    def _margins(self) -> dict[Term, Term]:
        """For each term, its part that a term of factors spans, if the model lacks that part.

        A null model retains them, so that it does not depend on the origin of a number. They are
        sex in subject + x:sex, dose in subject + x:dose, and the intercept in 0 + a + x.
        """
        atoms, variables = self._implied_atoms, self.predictor.variables
        spanned = {
            term: atoms[term]
            for term in atoms
            if all(variables[atom].spans_intercept for atom in self._list_numbers(term))
        }
        margins = {}
        for term in [(), *atoms]:
            implied = self._find_implied_atoms(self._list_factors(term))
            parts = [self._select_constant_atoms(term, x) for x in spanned if implied <= atoms[x]]
            margin = max(parts, key=len, default=())
            if parts and self._find_implied_atoms(margin) not in spanned.values():
                margins[term] = margin
        return margins

    def _select_constant_atoms(self, term: Term, other: Term) -> Term:
        """Return the factors of `term`, and its numbers that are constant in `other`'s cells."""
        if len(term) < 2 or not (factors := self._list_factors(other)):
            return self._list_factors(term)
        rows = find_first_rows(cells := self._encode_cells(factors))[cells]
        values = {x: self._evaluate_variable(x) for x in self._list_numbers(term)}
        return tuple(x for x in term if x not in values or (values[x] == values[x][rows]).all())

    @cached_property
    def _implied_atoms(self) -> dict[Term, set[Atom]]:
        """A term contains another if its set is a strict superset of the other's."""
        return {term: self._find_implied_atoms(term) for term in self.predictor.terms}

    def _find_implied_atoms(self, term: Term) -> set[Atom]:
        """Return the variables of `term`, and the discrete ones that are constant in its cells."""
        if not (discrete := tuple(atom for atom in term if atom in self._codes)):
            return set(term)
        atoms = list(self._codes)
        indices = find_constant_columns(self._code_matrix, self._encode_cells(discrete))
        return {*term, *(atoms[j] for j in indices)}

    @cached_property
    def _codes(self) -> dict[Atom, IndexArray]:
        """The level of each row, for each factor and each number with two values."""
        codes = {}
        for atom, variable in self.predictor.variables.items():
            if atom in self._factors or variable.width == 1:
                level_codes, levels = pd.factorize(self._evaluate_variable(atom).ravel())
                if atom in self._factors or len(levels) == 2:
                    codes[atom] = level_codes
        return codes

    @cached_property
    def _code_matrix(self) -> IndexArray:
        return np.array(list(self._codes.values()))

    def _evaluate_variable(self, atom: Atom) -> np.ndarray:
        """Return the training values. Unlike `encode_rows`, it accepts I(x - x.mean())."""
        variable, data = self.predictor.variables[atom], self.predictor.data
        columns = {x: data[x].reset_index(drop=True) for x in variable.expression.columns.values()}
        return fit_variable(variable.expression, columns, data.index)[1]

    @cached_property
    def _factors(self) -> set[Atom]:
        """The factors, with the Booleans unless their coding as 0 and 1 gives a smaller model."""
        variables = self.predictor.variables
        with_booleans = not needs_boolean_factors(self.predictor.terms, variables)
        return {
            atom
            for atom, variable in variables.items()
            if variable.levels is not None or (variable.is_boolean and with_booleans)
        }

    def _list_factors(self, term: Term) -> Term:
        return tuple(atom for atom in term if atom in self._factors)

    def _list_numbers(self, term: Term) -> list[Atom]:
        return [atom for atom in term if atom not in self._factors]

    def _encode_cells(self, atoms: Term) -> IndexArray:
        return combine_codes([self._codes[atom] for atom in atoms], len(self.design_matrix))

    def _build_space(self, term: Term) -> FloatArray:
        cells = self._encode_cells(self._list_factors(term))
        indicators = (cells[:, None] == np.arange(cells.max() + 1)).astype(float)
        numbers = map(self._evaluate_variable, self._list_numbers(term))
        return reduce(compute_row_products, numbers, indicators)


@dataclass(frozen=True, eq=False)
class TermHypothesis:
    """The null model has the columns `retained` of `TermSpaces.X`; the alternative adds `tested`.

    Both lack `omitted`, the columns of the terms that contain a tested term. Together, the three
    are a basis of the design matrix.
    """

    label: str
    retained: IndexArray
    tested: IndexArray
    omitted: IndexArray

    @classmethod
    def from_terms(cls, spaces: TermSpaces, terms: list[Term]) -> Self:
        parts = spaces.partition_columns(terms)
        if spaces.has_supplements:
            order = np.concatenate(parts)
            basis = order[decompose_rank(spaces.X[:, order], np.arange(len(spaces.X))).columns]
            parts = [np.intersect1d(part, basis) for part in parts]
        return cls(" + ".join(map(format_term, terms)), *parts)

    def compute_projections(self, R: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the maps from β to orthonormal coordinates of the weighted Xβ in two subspaces.

        The first is what `tested` adds to `retained`, and the second what `omitted` adds to both.
        `R` has the Gram matrix of the weighted `TermSpaces.X`.
        """
        basis = np.concatenate([self.retained, self.tested, self.omitted])
        p = len(basis)
        order = np.append(basis, np.setdiff1d(np.arange(p), basis))
        factor = compute_r_factor(R[:, order], np.ones(len(R)))
        maps = factor[len(self.retained) : p, np.argsort(order)[:p]]
        return maps[: len(self.tested)], maps[len(self.tested) :]


def list_hypotheses(spaces: TermSpaces, names: str | Iterable[str] | None) -> list[TermHypothesis]:
    """Return a hypothesis for each term if `names` is None, and otherwise a joint one for them."""
    predictor = spaces.predictor
    terms = [term for term in predictor.terms if term]
    if not terms:
        raise ValueError("The model has no term to test: it has only an intercept.")
    if names is None:
        return [TermHypothesis.from_terms(spaces, [term]) for term in terms]
    listed: list[Any] = [names] if is_scalar(names) else list(names)
    if not listed:
        raise ValueError("terms is an empty list. Name a term, or omit terms to test each one.")
    labels = {format_term(term): term for term in terms}
    spellings = {text: term for term in terms for text in _list_spellings(predictor, term)}
    spellings |= {remove_whitespace(label): term for label, term in labels.items()}
    selected = []
    for name in listed:
        if (term := labels.get(str(name)) or spellings.get(remove_whitespace(str(name)))) is None:
            raise ValueError(
                f"The formula has no term {name!r} to test.{suggest_name(name, labels)} Its "
                f"testable terms are {format_list(map(repr, labels), _MAX_LISTED_TERMS)}."
            )
        selected.append(term)
    return [TermHypothesis.from_terms(spaces, list(dict.fromkeys(selected)))]


def _list_spellings(predictor: LinearPredictor, term: Term) -> list[str]:
    """Return the labels of `term` in any order, and with "dose" for "C(dose)"."""
    if len(term) > _MAX_PERMUTED_DEGREE:
        return []
    choices = [
        [atom.label, *names]
        if atom.label.startswith("C(") and len(names := predictor.list_data_columns((atom,))) == 1
        else [atom.label]
        for atom in term
    ]
    orders = (order for labels in product(*choices) for order in permutations(labels))
    return [remove_whitespace(":".join(order)) for order in orders]
