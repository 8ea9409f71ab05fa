"""A discrete ν that NUTS can sample, because a transform marginalizes it.

The sampled coordinate u has a logistic distribution, and ν is the quantile of ν | β, σ, y at
expit(u). The transform's "Jacobian" is the density of u divided by P(ν | β, σ, y). The density of
(β, σ, u) is then the marginal posterior of (β, σ) times the density of u, which is smooth, and ν is
an exact conditional draw. The model therefore retains a free `nu` and a pointwise likelihood.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from jeffreys_t.distributions.ops import set_title
from jeffreys_t.utils.typing import FloatArray


class MarginalizedNuRV(SymbolicRandomVariable):
    """A discrete prior on ν. Its parameter, the log likelihood at each ν, is for the transform."""

    extended_signature = "[rng],(k)->[rng],()"
    nu_values: FloatArray
    probabilities: FloatArray

    def compute_log_conditional(self, log_likelihood: Any) -> TensorVariable:
        """Compute log P(ν | β, σ, y) at each of `nu_values`."""
        return pt.special.log_softmax(log_likelihood + np.log(self.probabilities), axis=-1)


class ConditionalQuantile(Transform):
    name = "quantile"
    ndim_supp = 0

    def __init__(self, op: MarginalizedNuRV) -> None:
        self.op = op

    def _find_index(self, value: Any, log_likelihood: Any) -> TensorVariable:
        cdf = pt.exp(self.op.compute_log_conditional(log_likelihood)).cumsum()[:-1]
        return (cdf < pt.sigmoid(value)).sum()

    def forward(self, value: Any, *inputs: Any) -> Any:
        probabilities = pt.exp(self.op.compute_log_conditional(inputs[1]))
        return pt.special.logit(probabilities @ (1 + pt.sign(value - self.op.nu_values)) / 2)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return pt.as_tensor(self.op.nu_values)[self._find_index(value, inputs[1])]

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        log_probability = self.op.compute_log_conditional(inputs[1])[
            self._find_index(value, inputs[1])
        ]
        return -pt.softplus(value) - pt.softplus(-value) - log_probability


@_default_transform.register(MarginalizedNuRV)
def _build_quantile_transform(op: MarginalizedNuRV, rv: Any) -> Transform:
    return ConditionalQuantile(op)


@_logprob.register(MarginalizedNuRV)
def _compute_logp(op: MarginalizedNuRV, values: Any, *_: Any, **__: Any) -> Any:
    return pt.log((pt.eq(values[0][..., None], op.nu_values) * op.probabilities).sum(axis=-1))


@_support_point.register(MarginalizedNuRV)
def _compute_conditional_median(op: MarginalizedNuRV, rv: Any, *inputs: Any) -> Any:
    return ConditionalQuantile(op).backward(0.0, *inputs)


class MarginalizedNu(pm.Continuous):
    @classmethod
    def dist(
        cls,
        nu_values: FloatArray,
        probabilities: FloatArray,
        log_likelihood: TensorVariable,
        title: str,
    ) -> Any:
        rng = pt.random.shared_rng(seed=None)
        next_rng, index = pt.random.categorical(probabilities, rng=rng, return_next_rng=True)
        op = MarginalizedNuRV(
            inputs=[rng, log_likelihood.type()], outputs=[next_rng, pt.as_tensor(nu_values)[index]]
        )
        op.nu_values, op.probabilities = nu_values, probabilities
        set_title(op, title)
        return op(rng, log_likelihood)
