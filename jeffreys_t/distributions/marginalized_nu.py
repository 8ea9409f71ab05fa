"""A discrete ν that NUTS can sample, because a transform marginalizes it.

The sampled coordinate u has a logistic distribution, and ν is the quantile of ν | β, σ, y at
expit(u). The transform's "Jacobian" is the density of u divided by P(ν | β, σ, y). The density of
(β, σ, u) is then the marginal posterior of (β, σ) times the density of u, which is smooth, and ν is
an exact conditional draw. The model therefore retains a free `nu` and a pointwise likelihood.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from jeffreys_t.distributions.ops import TransformedRV, set_title
from jeffreys_t.utils.typing import FloatArray


@dataclass(frozen=True, eq=False)
class ConditionalQuantile(Transform):
    name = "quantile"
    ndim_supp = 0

    nu_values: FloatArray
    probabilities: FloatArray  # These are the prior's.

    def _compute_log_conditional(self, inputs: Any) -> TensorVariable:
        """Compute log P(ν | β, σ, y) at each of `nu_values`."""
        return pt.special.log_softmax(inputs[1] + np.log(self.probabilities), axis=-1)

    def _find_index(self, value: Any, inputs: Any) -> TensorVariable:
        cdf = pt.exp(self._compute_log_conditional(inputs)).cumsum()[:-1]
        return (cdf < pt.sigmoid(value)).sum()

    def forward(self, value: Any, *inputs: Any) -> Any:
        probabilities = pt.exp(self._compute_log_conditional(inputs))
        return pt.special.logit(probabilities @ (1 + pt.sign(value - self.nu_values)) / 2)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return pt.as_tensor(self.nu_values)[self._find_index(value, inputs)]

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        log_probability = self._compute_log_conditional(inputs)[self._find_index(value, inputs)]
        return -pt.softplus(value) - pt.softplus(-value) - log_probability


class MarginalizedNuRV(TransformedRV):
    """A discrete prior on ν. Its parameter, the log likelihood at each ν, is for the transform."""

    extended_signature = "[rng],(k)->[rng],()"


@_logprob.register(MarginalizedNuRV)
def _compute_logp(op: MarginalizedNuRV, values: Any, *_: Any, **__: Any) -> Any:
    is_atom = pt.eq(values[0][..., None], op.transform.nu_values)
    return pt.log((is_atom * op.transform.probabilities).sum(axis=-1))


class MarginalizedNu(pm.Continuous):
    @classmethod
    def dist(
        cls, nu_values: FloatArray, probabilities: FloatArray, log_likelihood: Any, title: str
    ) -> Any:
        rng = pt.random.shared_rng(seed=None)
        next_rng, index = pt.random.categorical(probabilities, rng=rng, return_next_rng=True)
        op = MarginalizedNuRV(
            inputs=[rng, log_likelihood.type()], outputs=[next_rng, pt.as_tensor(nu_values)[index]]
        )
        op.transform = ConditionalQuantile(nu_values, probabilities)
        set_title(op, title)
        return op(rng, log_likelihood)
