"""The coefficients of a builder's model when some have a prior of the user's.

They stay one whitened vector. A `pm.Potential` would do the same, but could not keep a coefficient
inside a bounded support, and makes `pm.sample_posterior_predictive` warn.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob, _logprob_helper
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from jeffreys_t.distributions.improper import WhitenedFlat, Whitening, triangularize_factor
from jeffreys_t.distributions.ops import TransformedRV, set_title
from jeffreys_t.utils.typing import FloatArray

FIRST_PRIOR_INPUT = 4  # The generator, the size and the parameters of `WhitenedFlat` precede it.


class Constraint(NamedTuple):
    """A bounded coefficient is `transform.backward(center + slope·(x − start))`, for whitened x."""

    transform: Transform
    center: float
    slope: float


@dataclass(frozen=True, eq=False)
class ConstrainedWhitening(Whitening):
    """`Whitening`, then each constraint. The other coefficients move by their `regression`."""

    prior_indices: tuple[int, ...]
    constraints: Mapping[int, Constraint]
    regression: FloatArray  # This regresses all coefficients on the constrained ones.

    def _get_prior_inputs(self, index: int, inputs: Any) -> list[Any]:
        return inputs[FIRST_PRIOR_INPUT + self.prior_indices.index(index)].owner.inputs

    def _iter_arguments(self, vector: Any, inputs: Any) -> Iterator[tuple[Constraint, list[Any]]]:
        """Yield each constraint, and the arguments of its transform at the whitened `vector`."""
        for j, constraint in self.constraints.items():
            unconstrained = constraint.center + constraint.slope * (vector[j] - inputs[2][j])
            yield constraint, [unconstrained, *self._get_prior_inputs(j, inputs)]

    def _replace_constrained(self, vector: Any, values: list[Any]) -> Any:
        indices = list(self.constraints)
        shifted = vector + self.regression @ (pt.stack(values) - vector[indices])
        return shifted[indices].set(pt.stack(values))  # Rounding must not cross a bound.

    def forward(self, value: Any, *inputs: Any) -> Any:
        values = [
            inputs[2][j]
            + (transform.forward(value[j], *self._get_prior_inputs(j, inputs)) - center) / slope
            for j, (transform, center, slope) in self.constraints.items()
        ]
        return super().forward(self._replace_constrained(value, values), *inputs)

    def backward(self, value: Any, *inputs: Any) -> Any:
        vector = super().backward(value, *inputs)
        pairs = self._iter_arguments(vector, inputs)
        values = [constraint.transform.backward(*arguments) for constraint, arguments in pairs]
        return self._replace_constrained(vector, values)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        vector, total = super().backward(value, *inputs), super().log_jac_det(value, *inputs)
        for constraint, arguments in self._iter_arguments(vector, inputs):
            total += np.log(constraint.slope) + constraint.transform.log_jac_det(*arguments)
        return total


class CoefficientsRV(TransformedRV):
    """The parameters of `WhitenedFlat`, then the prior at each of `prior_indices`."""

    prior_indices: tuple[int, ...]


@_logprob.register(CoefficientsRV)
def _compute_logp(op: CoefficientsRV, values: Any, *inputs: Any, **_: Any) -> Any:
    priors = zip(op.prior_indices, inputs[FIRST_PRIOR_INPUT:], strict=True)
    return sum(_logprob_helper(prior, values[0][j]) for j, prior in priors)


class Coefficients(pm.Continuous):
    """Independent `priors` on the coefficients at those indices, and flat ones on the others."""

    @classmethod
    def dist(
        cls,
        start: FloatArray,
        factor: FloatArray,
        priors: Mapping[int, TensorVariable],
        constraints: Mapping[int, Constraint],
        shape: Any = None,  # PyMC passes this, and `start` implies it.
    ) -> Any:
        rng, size = pt.random.shared_rng(seed=None), normalize_size_param(None)
        parameters = [*map(pt.as_tensor, (start, triangularize_factor(factor))), *priors.values()]
        inputs = [x.type() for x in parameters]
        next_rng, flat = WhitenedFlat.rv_op(*inputs[:2], rng=rng, return_next_rng=True)
        draws = flat[list(priors)].set(pt.stack(inputs[2:]))
        op = CoefficientsRV(
            inputs=[rng, size, *inputs],
            outputs=[next_rng, pt.specify_shape(draws, len(start))],
            extended_signature=f"[rng],[size],(p),(p,p){',()' * len(priors)}->[rng],(p)",
        )
        op.prior_indices, op.transform = tuple(priors), Whitening()
        if constraints:
            regression = np.linalg.lstsq(factor[list(constraints)].T, factor.T, rcond=0)[0].T
            op.transform = ConstrainedWhitening(tuple(priors), constraints, regression)
        set_title(op, "Coefficients")
        return op(rng, size, *parameters)
