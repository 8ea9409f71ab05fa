"""The transform on the left side of a formula, and its inverse."""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jeffreys_t.design import Design
from jeffreys_t.design.formula import escape_names, unescape_names
from jeffreys_t.utils.typing import FloatArray
from jeffreys_t.utils.validation import check_boolean

_LOG_BASES = {"log": math.e, "log1p": math.e, "log2": 2.0, "log10": 10.0}
_INVERSE_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "I": np.positive,
    "log": np.exp,
    "log1p": np.expm1,
    "log2": np.exp2,
    "log10": lambda x: 10.0**x,
    "sqrt": np.square,
    "cbrt": lambda x: x * x * x,
    "reciprocal": np.reciprocal,
    "arcsinh": np.sinh,
}
# For each operator, the inverses of `y op constant` and of `constant op y`.
_INVERSE_OPERATORS: dict[type, tuple[Callable[[Any, float], Any], ...]] = {
    ast.Add: (np.subtract, np.subtract),
    ast.Sub: (np.add, lambda x, constant: constant - x),
    ast.Mult: (np.divide, np.divide),
    ast.Div: (np.multiply, lambda x, constant: constant / x),
    ast.Pow: (
        lambda x, constant: x ** (1 / constant),
        lambda x, constant: np.log(x) / np.log(constant),
    ),
}
_COMPLEX_STEP = 1e-170  # Its square underflows to 0.


@dataclass(frozen=True)
class ResponseTransform:
    """The identity: the response is the data's `column`."""

    column: str

    def transform_values(self, recorded: FloatArray) -> FloatArray:
        return recorded

    def invert_values(self, response: FloatArray) -> FloatArray:
        return response

    def compute_log_jacobian(self, response: FloatArray) -> FloatArray:
        """Return the log derivative of the response in the recorded value, at `response`."""
        return np.zeros(len(response))


@dataclass(frozen=True)
class LogTransform(ResponseTransform):
    """The response is the logarithm to `base` of `column` plus `shift`."""

    base: float
    shift: float

    def transform_values(self, recorded: FloatArray) -> FloatArray:
        """Return the response, which is −∞ for a value below the support."""
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(recorded + self.shift, 0)) / math.log(self.base)

    def invert_values(self, response: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            return self.base**response - self.shift

    def compute_log_jacobian(self, response: FloatArray) -> FloatArray:
        log_base = math.log(self.base)
        return np.where(np.isinf(response), -np.inf, -response * log_base - math.log(log_base))


def parse_response_transform(design: Design) -> ResponseTransform | None:
    """Return the transform from a column to the response, or None if it is not supported."""
    if design.formula is None or not (
        design.has_transformed_response or design.response.startswith("I(")
    ):
        return ResponseTransform(design.response)
    match ast.parse(escape_names(design.response), mode="eval").body:
        case ast.Call(
            func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="np" | "numpy"), attr=name),
            args=[argument],
            keywords=[],
        ) if name in _LOG_BASES and (shifted := _parse_shifted_column(argument)):
            column, shift = shifted
            return LogTransform(unescape_names(column), _LOG_BASES[name], shift + (name == "log1p"))
    return None


def select_transform(design: Design, back_transform: Any) -> ResponseTransform:
    """Return the transform from the scale that `back_transform` requests to the response."""
    check_boolean("back_transform", back_transform)
    if not back_transform:
        return ResponseTransform(design.response)
    if not isinstance(transform := parse_response_transform(design), LogTransform):
        raise ValueError(
            "The recorded units are not available: this method cannot invert the response "
            f"{design.response}. It inverts only log, log2, log10 or log1p of a column plus a "
            "constant in the formula, as in log(y) ~ x. Pass back_transform=False for results on "
            "the scale of the response, or fit the column or its logarithm."
        )
    return transform


@np.errstate(all="ignore")
def invert_response(design: Design, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Undo the outer monotone functions of the response at `values`, and return the derivative too.

    The complex-step derivative is exact up to rounding.
    """
    if type(parse_response_transform(design)) is ResponseTransform:
        return values, np.ones_like(values)
    node = ast.parse(escape_names(design.response), mode="eval").body
    derivative = _invert_node(node, values + _COMPLEX_STEP * 1j).imag / _COMPLEX_STEP
    return _invert_node(node, values), derivative


def _invert_node(node: ast.expr, values: Any) -> Any:
    match node:
        case ast.Call(
            ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), [argument], []
        ) if name in _INVERSE_FUNCTIONS:
            return _invert_node(argument, _INVERSE_FUNCTIONS[name](values))
        case ast.UnaryOp(ast.USub(), operand):
            return _invert_node(operand, -values)
        case ast.BinOp(left, operator, right) if inverses := _INVERSE_OPERATORS.get(type(operator)):
            for invert, operand, other in zip(inverses, (left, right), (right, left), strict=True):
                if (constant := _parse_constant(other)) is not None:
                    return _invert_node(operand, invert(values, constant))
    return values


def _parse_constant(node: ast.expr) -> float | None:
    """Return the value of a signed number or of a fraction, or None for any other `node`."""
    try:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            return ast.literal_eval(node.left) / ast.literal_eval(node.right)
        return ast.literal_eval(node)
    except ValueError:
        return None


def _parse_shifted_column(node: ast.expr) -> tuple[str, float] | None:
    match node:
        case ast.Name(name):
            return name, 0.0
        case ast.BinOp(
            ast.Name(name), ast.Add(), ast.Constant(int() | float() as shift)
        ) | ast.BinOp(ast.Constant(int() | float() as shift), ast.Add(), ast.Name(name)):
            return name, shift
        case ast.BinOp(ast.Name(name), ast.Sub(), ast.Constant(int() | float() as shift)):
            return name, -shift
    return None
