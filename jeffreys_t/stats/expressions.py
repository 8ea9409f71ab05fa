"""The labels of a fit's parameters, and the parser of expressions. Text is never executed.

formulaic's `LinearConstraints` reads only linear equalities, and splits a label such as
`a/b` at its operator, so labels are replaced by placeholders and Python's `ast` parses the rest.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from jeffreys_t.design.coordinates import list_coordinates
from jeffreys_t.design.formula import INTERCEPT
from jeffreys_t.fitted_model import PARAMETER_DIMS
from jeffreys_t.posterior_distribution.expression import (
    Expression,
    LinearForm,
    MedianIntercept,
    Operation,
    Parameter,
    apply_function,
    compare_with_zero,
)
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.messages import format_list, suggest_name

# These never denote a term, even in a fit that lacks the parameter.
_RESERVED_LABELS = {"sigma": Parameter("sigma"), "nu": Parameter("nu")}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_KEYWORD = "and|or"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (np.exp, np.log, np.sqrt)
} | {"abs": np.abs}
_OTHER_TOKENS = (
    rf"(?P<number>{_NUMBER})|(?P<operator>[-+*/()<>=]+?|(?:{_KEYWORD})\b)"
    rf"|(?:np\.)?(?P<function>{'|'.join(_FUNCTIONS)})(?=\s*\()"
    r"|(?P<unknown>`[^`]*`|(?:\[[^]]*\]|\([^)]*\)|[^-+*/()<>=\s])+)"
)
_GREEK_LABELS = {"σ": Parameter("sigma"), "ν": Parameter("nu")}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: np.power,
}
_RELATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
}
_MAX_LISTED_TERMS = 20

type _Placeholders = dict[str, Parameter]


@dataclass(frozen=True)
class ParameterLabels:
    """The coefficient of each term, and every other scalar parameter by its label."""

    coefficients: dict[str, Parameter]
    auxiliary: dict[str, Parameter]

    @classmethod
    def from_names(cls, terms: Sequence[str], parameter_names: Sequence[str]) -> Self:
        return cls(
            {term: Parameter("beta", (k,)) for k, term in enumerate(terms)},
            {name: Parameter(name) for name in parameter_names if name != "beta"},
        )

    @classmethod
    def from_spec(cls, spec: RegressionSpec) -> Self:
        """Label every scalar but the group effects, of which there may be thousands."""
        terms, coordinates = spec.observations.terms, list_coordinates(spec.observations)
        auxiliary: dict[str, Parameter] = {}
        for name in spec.parameter_names:
            if name not in PARAMETER_DIMS:
                auxiliary[name] = Parameter(name)
            elif name not in ("beta", "group_effects"):
                prefix = "log_sigma_" if name == "log_sigma" else ""
                for k, label in enumerate(coordinates[PARAMETER_DIMS[name]]):
                    auxiliary[prefix + label] = Parameter(name, (k,))
            is_mode_skew = name == "skew" and spec.family.has_mode_coefficients
            if is_mode_skew and "sigma" in auxiliary and INTERCEPT in terms:
                auxiliary[f"median_{INTERCEPT}"] = MedianIntercept(
                    name, intercept_index=terms.index(INTERCEPT), family=spec.family
                )
        return cls(cls.from_names(terms, ()).coefficients, auxiliary)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """Every scalar by its label in `summary`. A term with a reserved name is in backticks."""
        reserved = _RESERVED_LABELS | self.auxiliary
        quoted = {f"`{k}`" if k in reserved else k: v for k, v in self.coefficients.items()}
        return quoted | self.auxiliary


def parse_expression(text: str, labels: ParameterLabels) -> Expression:
    """Parse text such as "x1 - 2 * x2"."""
    return _parse_text(text, labels, _convert_expression, '"x1 - x2" or "(x1 + x2) / 2"')


def parse_event(text: str, labels: ParameterLabels) -> Expression:
    """Parse text such as "0 < x1 < x2 and (nu <= 2 or x1 > 1)"."""
    return _parse_text(text, labels, _convert_event, '"x1 > x2", "0 < x1 < 2" or "nu <= 2"')


def join_events(connective: Callable[..., Any], events: Iterable[Expression]) -> Expression:
    """Join `events` by `operator.and_` or `operator.or_`, in a balanced tree to limit recursion."""
    first, *others = events = list(events)
    if not others:
        return first
    halves = events[: len(events) // 2], events[len(events) // 2 :]
    return Operation(connective, tuple(join_events(connective, half) for half in halves))


def describe_missing_term(name: Any, terms: Sequence[str]) -> str:
    """Return the error message for a `name` that is not among `terms`."""
    return (
        f"The fit has no term {name!r}.{suggest_name(name, terms)} "
        f"Its terms are {format_list(map(repr, terms), _MAX_LISTED_TERMS)}."
    )


def _parse_text(
    text: str,
    labels: ParameterLabels,
    convert: Callable[[ast.expr, _Placeholders], Expression],
    examples: str,
) -> Expression:
    if not isinstance(text, str):
        raise TypeError(f"Expected text such as {examples}, not {type(text).__name__}.")
    source, placeholders = _replace_labels(text, labels)
    try:
        with np.errstate(all="raise", under="ignore"):  # Constants are folded while parsing.
            return convert(ast.parse(source, mode="eval").body, placeholders)
    except SyntaxError, ArithmeticError, RecursionError, MemoryError:
        raise ValueError(
            f"Cannot parse {text!r}. Combine parameters and finite numbers with + - * / ** and "
            f"the functions {format_list(_FUNCTIONS)}, as in {examples}."
        ) from None


def _map_spellings(labels: ParameterLabels) -> dict[str, Parameter]:
    """Map every accepted spelling to its parameter. In backticks, a name is always a term."""
    unambiguous = {
        term: parameter
        for term, parameter in labels.coefficients.items()
        if not re.fullmatch(rf"[-+]?{_NUMBER}|{_KEYWORD}|\W*", term)
    }
    quoted = {f"`{term}`": parameter for term, parameter in labels.coefficients.items()}
    return _GREEK_LABELS | unambiguous | quoted | _RESERVED_LABELS | labels.auxiliary


def _replace_labels(text: str, labels: ParameterLabels) -> tuple[str, _Placeholders]:
    """Replace each label in `text`, which may hold any character, by a Python identifier."""
    parameters, compact_text = _map_spellings(labels), remove_whitespace(text)
    candidates = [name for name in parameters if remove_whitespace(name) in compact_text]
    candidates.sort(key=len, reverse=True)
    by_compact_name = {remove_whitespace(name): parameters[name] for name in candidates}
    placeholders: _Placeholders = {}

    def replace_token(match: re.Match[str]) -> str:
        token = match.group()
        if match.lastgroup == "unknown":
            hint = " A power is written **, not ^." if "^" in token else ""
            raise ValueError(describe_missing_term(token, list(labels.coefficients)) + hint)
        if match.lastgroup == "function":
            return f" {match['function']}"
        if match.lastgroup == "label":
            name = f"_{len(placeholders)}"
            placeholders[name] = parameters.get(token, by_compact_name[remove_whitespace(token)])
            return f" {name} "
        return f" {float(token)} " if match.lastgroup == "number" else token

    # Whitespace around operators within a label is optional, as in I(x**2) for I(x ** 2).
    patterns = [r"\s*".join(map(re.escape, re.findall(r"\w+|\S", name))) for name in candidates]
    label_pattern = rf"(?P<label>(?:{'|'.join(patterns) or '(?!)'})(?![\w.:\[(]))"
    source = re.sub(f"{label_pattern}|{_OTHER_TOKENS}", replace_token, text)
    return " ".join(source.split()), placeholders


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _convert_expression(node: ast.expr, placeholders: _Placeholders) -> Expression:
    match node:
        case ast.Constant(float(number)):
            return LinearForm({}, number)
        case ast.Name(name) if name in placeholders:
            return LinearForm({placeholders[name]: 1.0})
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return apply_function(_OPERATORS[type(op)], _convert_expression(operand, placeholders))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            operands = [_convert_expression(side, placeholders) for side in (left, right)]
            return apply_function(_OPERATORS[type(op)], *operands)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return apply_function(_FUNCTIONS[name], _convert_expression(argument, placeholders))
    raise SyntaxError


def _convert_event(node: ast.expr, placeholders: _Placeholders) -> Expression:
    match node:
        case ast.BoolOp(op, operands):
            connective = operator.and_ if isinstance(op, ast.And) else operator.or_
            return join_events(connective, [_convert_event(x, placeholders) for x in operands])
        case ast.Compare(first, ops, others):
            pairs = pairwise(_convert_expression(side, placeholders) for side in (first, *others))
            comparisons = [
                compare_with_zero(_RELATIONS[type(op)], apply_function(operator.sub, *pair))
                for op, pair in zip(ops, pairs, strict=True)
            ]
            return join_events(operator.and_, comparisons)
    raise SyntaxError
