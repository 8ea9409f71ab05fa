"""Arithmetic of scalar parameters, as trees that are evaluated on draws.

Linear subtrees are folded into a `LinearForm`, which a conjugate posterior can treat exactly. An
event is a Boolean expression: comparisons with 0, joined by `operator.and_` and `operator.or_`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jeffreys_t.sampling.draws import Draws
from jeffreys_t.specification.families import Family
from jeffreys_t.utils.typing import FloatArray

type Expression = LinearForm | Operation

RELATIONS = (operator.gt, operator.ge, operator.lt, operator.le, operator.eq)
_PROPORTIONALITY_TOLERANCE = 1e-14


@dataclass(frozen=True)
class Parameter:
    """One scalar: a name in `Draws`, and the indices into that array after (chain, draw)."""

    name: str
    indices: tuple[int, ...] = ()

    def get_draws(self, draws: Draws) -> FloatArray:
        """Return the draws of this scalar, with the chains concatenated."""
        return np.moveaxis(draws.pooled[self.name], 0, -1)[self.indices]


@dataclass(frozen=True, kw_only=True)
class MedianIntercept(Parameter):
    """The median at weight 1, in a saved fit whose intercept is the mode. `name` is "skew"."""

    intercept_index: int
    family: Family

    def get_draws(self, draws: Draws) -> FloatArray:
        pooled = draws.pooled
        mode_shift = pooled["sigma"] * self.family.compute_mode(pooled)
        return pooled["beta"][:, self.intercept_index] - mode_shift


@dataclass(frozen=True)
class LinearForm:
    """A weighted sum of parameters plus a constant. No weight is 0."""

    weights: Mapping[Parameter, float]
    constant: float = 0.0

    def __post_init__(self) -> None:
        if not np.isfinite([self.constant, *self.weights.values()]).all():
            raise OverflowError("The weights and the constant of a linear form must be finite.")

    @property
    def parameters(self) -> set[Parameter]:
        return set(self.weights)

    def is_proportional(self, other: LinearForm) -> bool:
        """Return whether the weights are a multiple of those of `other`."""
        if self.weights.keys() != other.weights.keys():
            return False
        first, *ratios = (weight / other.weights[key] for key, weight in self.weights.items())
        return all(math.isclose(x, first, rel_tol=_PROPORTIONALITY_TOLERANCE) for x in ratios)

    def evaluate_draws(self, draws: Draws) -> FloatArray:
        """Return the value under each draw."""
        summands = (weight * key.get_draws(draws) for key, weight in self.weights.items())
        return sum(summands, np.zeros(draws.size)) + self.constant

    def collect_weights(self, name: str, size: int) -> FloatArray:
        """Return the weight of each of the `size` elements of the vector parameter `name`."""
        vector = np.zeros(size)
        for parameter, weight in self.weights.items():
            if parameter.name == name:
                vector[parameter.indices] = weight
        return vector


@dataclass(frozen=True)
class Operation:
    """An elementwise `function` of `operands` that is not linear in the parameters."""

    function: Callable[..., Any]
    operands: tuple[Expression, ...]

    @property
    def parameters(self) -> set[Parameter]:
        return {parameter for operand in self.operands for parameter in operand.parameters}

    def evaluate_draws(self, draws: Draws) -> FloatArray:
        """Return the value under each draw."""
        with np.errstate(over="ignore", divide="ignore"):  # An infinite value still has a sign.
            return evaluate_tree(self, lambda form: form.evaluate_draws(draws))


def compare_with_zero(relation: Callable[..., Any], expression: Expression) -> Operation:
    """Return the event `relation(expression, 0)`, for one of `RELATIONS`."""
    return Operation(relation, (expression, LinearForm({})))


def iter_nodes(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` and all of its subexpressions."""
    yield expression
    for operand in expression.operands if isinstance(expression, Operation) else ():
        yield from iter_nodes(operand)


def evaluate_tree(expression: Expression, evaluate_form: Callable[[LinearForm], Any]) -> Any:
    """Return the value of `expression`, where `evaluate_form` gives that of each linear form."""
    if isinstance(expression, LinearForm):
        return evaluate_form(expression)
    return expression.function(*[evaluate_tree(x, evaluate_form) for x in expression.operands])


def apply_function(function: Callable[..., Any], *operands: Expression) -> Expression:
    """Return `function` of `operands`, as a `LinearForm` if it is linear in the parameters."""
    forms = [operand for operand in operands if isinstance(operand, LinearForm)]
    if len(forms) < len(operands):
        return Operation(function, operands)
    parameters = dict.fromkeys(parameter for form in forms for parameter in form.weights)
    is_constant = [not form.weights for form in forms]
    is_additive = function in (operator.add, operator.sub, operator.neg, operator.pos)
    is_scaling = (function is operator.mul and any(is_constant)) or (
        function is operator.truediv and is_constant[1]
    )
    if parameters and not (is_additive or is_scaling):
        return Operation(function, operands)

    def list_weights(parameter: Parameter) -> Iterable[float]:
        for form in forms:
            is_factor = is_scaling and not form.weights
            yield form.constant if is_factor else form.weights.get(parameter, 0.0)

    weights = {parameter: function(*list_weights(parameter)) for parameter in parameters}
    constant = function(*(form.constant for form in forms))
    return LinearForm({key: weight for key, weight in weights.items() if weight}, constant)
