"""The logarithm on the left side of a formula, which predictions can undo."""

import ast
import math
from dataclasses import dataclass

import numpy as np

from jeffreys_t.design import Design
from jeffreys_t.design.formula import escape_names, unescape_names
from jeffreys_t.utils.typing import FloatArray

_LOG_BASES = {"log": math.e, "log1p": math.e, "log2": 2.0, "log10": 10.0}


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
