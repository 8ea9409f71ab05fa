"""The null hypothesis that some terms of a formula are absent, as columns of a matrix."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, Self

import numpy as np

from jeffreys_t.design import LinearPredictor
from jeffreys_t.design.formula import Term, format_term
from jeffreys_t.design.table import is_scalar
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.numerics.least_squares import compute_r_factor
from jeffreys_t.stats.term_spaces import TermSpaces
from jeffreys_t.utils.messages import format_list, suggest_name
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_LISTED_TERMS = 20
_MAX_PERMUTED_DEGREE = 5  # A term of higher degree must be written in the formula's order.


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
    spellings |= {_remove_whitespace(label): term for label, term in labels.items()}
    selected = []
    for name in listed:
        if (term := labels.get(str(name)) or spellings.get(_remove_whitespace(str(name)))) is None:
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
    return [_remove_whitespace(":".join(order)) for order in orders]


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
