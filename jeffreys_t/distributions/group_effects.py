"""The normal group effects of a builder's model, and the transform under which NUTS samples them.

Given β, σ, the covariances and the terms before it, each level's effects are nearly normal. The
transform standardizes them by that approximation, so it is non-centered where a level has little
data, and centered where it has much. It changes the efficiency, and never the posterior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from scipy import sparse

from jeffreys_t.distributions import small_matrices as sm
from jeffreys_t.distributions.ops import TransformedRV, set_title
from jeffreys_t.numerics.student_t import LOG_SQRT_TWO_PI
from jeffreys_t.utils.typing import FloatArray


def _merge_columns(columns: sm.Vector) -> TensorVariable:
    return columns[0] if len(columns) == 1 else pt.stack(list(columns), axis=1).ravel()


class TermLayout(NamedTuple):
    """One term's part of the vector of effects, which is in level-major order."""

    effects: slice
    whitening: FloatArray  # R: a level's whitened effects are R times its effects.

    @property
    def shape(self) -> tuple[int, int]:
        q = len(self.whitening)
        return (self.effects.stop - self.effects.start) // q, q

    def split_columns(self, vector: Any) -> sm.Vector:
        """Return the term's entries of `vector`, as a vector over the levels for each column."""
        m, q = self.shape
        columns = [vector[self.effects.start + a : self.effects.stop : q] for a in range(q)]
        if isinstance(vector, np.ndarray):
            return columns
        return [pt.specify_shape(column, m) for column in columns]

    def whiten_effects(self, vector: Any) -> sm.Vector:
        return sm.multiply_vector(self.whitening.tolist(), self.split_columns(vector))

    def unwhiten_effects(self, whitened: sm.Vector) -> TensorVariable:
        return _merge_columns(sm.multiply_vector(np.linalg.inv(self.whitening).tolist(), whitened))

    def factorize_covariance(self, covariance: Any) -> sm.Matrix:
        return sm.factorize_cholesky(sm.split_matrix(covariance, len(self.whitening)))

    @property
    def log_determinant(self) -> float:
        """The log Jacobian of `whiten_effects`."""
        return float(self.shape[0] * np.log(self.whitening.diagonal()).sum())


class TermLikelihood(NamedTuple):
    """The log likelihood Σ (g·w − wᵀ·precision·w/2) of a term's whitened, rotated effects w.

    g is `information` − `coupling`·d, where d is the displacement from their initial values of β
    and of the earlier terms' effects. The later terms are marginalized.
    """

    term_index: int
    precision: FloatArray  # Its shape is (levels, q, q).
    information: FloatArray
    coupling: sparse.csr_array
    rotation: FloatArray | None  # It is orthogonal, so the rotated levels have the same prior.


@dataclass(frozen=True, eq=False)
class PartialCentering(Transform):
    """`likelihoods`, in the order of conditioning, hold at the given initial values."""

    name = "standardized"
    ndim_supp = 1

    layouts: Sequence[TermLayout]
    likelihoods: Sequence[TermLikelihood]
    beta: FloatArray
    sigma: float
    effects: FloatArray

    def _factorize_precision(self, term: TermLikelihood, inputs: Any) -> tuple[Any, Any]:
        """Return the root A of the covariance, and the Cholesky factor of the precision of A⁻¹w."""
        _, _, sigma, *covariances = inputs
        root = self.layouts[term.term_index].factorize_covariance(covariances[term.term_index])
        precision = [
            [np.ascontiguousarray(x) * (self.sigma / sigma) ** 2 for x in row]
            for row in sm.split_matrix(term.precision, len(root))
        ]
        product = sm.multiply_matrices(sm.transpose_matrix(root), precision)
        return root, sm.factorize_cholesky(sm.add_identity(sm.multiply_matrices(product, root)))

    def _condition_term(
        self, term: TermLikelihood, earlier: dict[int, Any], inputs: Any
    ) -> tuple[sm.Matrix, sm.Matrix, sm.Vector]:
        """Return (A, C, s) such that each level has w = A·C⁻ᵀ(s + z), with z standard normal.

        That is the distribution of `term` given the effects of the `earlier` terms.
        """
        _, beta, sigma, *_ = inputs
        changes = [u - self.effects[self.layouts[k].effects] for k, u in earlier.items()]
        displacement, q = pt.concatenate([beta - self.beta, *changes]), term.precision.shape[-1]
        information = []
        for a in range(q):
            coupling = term.coupling[a::q].tocoo()
            column = pt.as_tensor(np.ascontiguousarray(term.information[:, a]))
            column = column[coupling.row].inc(-coupling.data * displacement[coupling.col])
            information.append(column * (self.sigma / sigma) ** 2)
        root, factor = self._factorize_precision(term, inputs)
        shift = sm.solve_lower(factor, sm.multiply_vector(sm.transpose_matrix(root), information))
        return root, factor, shift

    def forward(self, value: Any, *inputs: Any) -> Any:
        effects: dict[int, Any] = {}
        standardized = {}
        for term in self.likelihoods:
            k, (root, factor, shift) = term.term_index, self._condition_term(term, effects, inputs)
            effects[k], w = value[self.layouts[k].effects], self.layouts[k].whiten_effects(value)
            rotated = w if term.rotation is None else [x @ term.rotation for x in w]
            shifted = sm.multiply_vector(sm.transpose_matrix(factor), sm.solve_lower(root, rotated))
            standardized[k] = _merge_columns([x - y for x, y in zip(shifted, shift, strict=True)])
        return pt.concatenate([standardized[k] for k in range(len(self.layouts))])

    def backward(self, value: Any, *inputs: Any) -> Any:
        effects: dict[int, Any] = {}
        for term in self.likelihoods:
            k, (root, factor, shift) = term.term_index, self._condition_term(term, effects, inputs)
            z = self.layouts[k].split_columns(value)
            shifted = [x + y for x, y in zip(z, shift, strict=True)]
            rotated = sm.multiply_vector(root, sm.solve_transposed(factor, shifted))
            w = rotated if term.rotation is None else [term.rotation @ x for x in rotated]
            effects[k] = self.layouts[k].unwhiten_effects(w)
        return pt.concatenate([effects[k] for k in range(len(self.layouts))])

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        total = -sum(layout.log_determinant for layout in self.layouts)
        for term in self.likelihoods:
            root, factor = self._factorize_precision(term, inputs)
            total += (sm.sum_log_diagonal(root) - sm.sum_log_diagonal(factor)).sum()
        return total


class GroupEffectsRV(TransformedRV):
    """Parameters β and σ, for the transform only, and the covariance of each whitened term."""

    transform: PartialCentering


@_logprob.register(GroupEffectsRV)
def _compute_logp(
    op: GroupEffectsRV, values: Any, rng: Any, beta: Any, sigma: Any, *covariances: Any, **_: Any
) -> Any:
    total = 0.0
    for layout, covariance in zip(op.transform.layouts, covariances, strict=True):
        root = layout.factorize_covariance(covariance)
        z = sm.solve_lower(root, layout.whiten_effects(values[0]))
        log_constant = sm.sum_log_diagonal(root) + len(root) * LOG_SQRT_TWO_PI
        total += layout.log_determinant - (sm.compute_dot(z, z) / 2 + log_constant).sum()
    return total


class GroupEffects(pm.Continuous):
    """All group effects as one vector. `covariances` are those of each term's whitened effects."""

    @classmethod
    def dist(
        cls,
        centering: PartialCentering,
        beta: TensorVariable,
        sigma: TensorVariable,
        covariances: Sequence[TensorVariable],
        shape: Any = None,  # PyMC passes this, and `centering` implies it.
    ) -> Any:
        rng = next_rng = pt.random.shared_rng(seed=None)
        inputs = [x.type() for x in (beta, sigma, *covariances)]
        draws = []
        for layout, covariance in zip(centering.layouts, inputs[2:], strict=True):
            size = layout.shape[::-1]
            next_rng, z = pt.random.normal(size=size, rng=next_rng, return_next_rng=True)
            root = layout.factorize_covariance(covariance)
            whitened = sm.multiply_vector(root, [z[a] for a in range(len(root))])
            draws.append(layout.unwhiten_effects(whitened))
        matrices = "".join(f",(q{k},q{k})" for k in range(len(covariances)))
        op = GroupEffectsRV(
            inputs=[rng, *inputs],
            outputs=[next_rng, pt.specify_shape(pt.concatenate(draws), centering.effects.shape)],
            extended_signature=f"[rng],(p),(){matrices}->[rng],(e)",
        )
        op.transform = centering
        set_title(op, "GroupNormal")
        return op(rng, beta, sigma, *covariances)
