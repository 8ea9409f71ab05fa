"""Bases for random variables, and for Ops that wrap a function in every backend."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.pytensorf import normalize_rng_param
from pytensor.compile import optdb
from pytensor.gradient import grad_not_implemented, undefined_grad
from pytensor.graph import Apply, Op, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify
from pytensor.tensor.random.utils import normalize_size_param


def set_title(op: Any, title: str) -> None:
    """Set the name of `op` in a model's Graphviz, text and LaTeX representations."""
    op.name, op._print_name = title, (title, rf"\operatorname{{{title}}}")


def prepare_rv_inputs(parameters: Sequence[Any], size: Any, rng: Any) -> tuple[Any, Any, list[Any]]:
    """Return the normalized `rng` and `size`, and the inner inputs for scalar `parameters`."""
    rng, size = normalize_rng_param(rng), normalize_size_param(size)
    if rv_size_is_none(size):
        size = implicit_size_from_params(*parameters, ndims_params=[0] * len(parameters))
    return rng, size, [rng, size.type(), *(parameter.type() for parameter in parameters)]


class TransformedRV(SymbolicRandomVariable):
    """A variable that holds its default `transform`, whose origin is its support point."""

    transform: Any


_default_transform.register(TransformedRV, lambda op, rv: op.transform)


@_support_point.register(TransformedRV)
def _transform_origin(op: TransformedRV, rv: Any, *inputs: Any) -> Any:
    return op.transform.backward(pt.zeros(rv.type.shape), *inputs)


class PortableOp(Op):
    """An Op that provides its own JAX implementation."""

    def build_jax_function(self, jax: Any) -> Callable[..., Any]:
        raise NotImplementedError


class ArrayOp(PortableOp):
    """An elementwise map from equal-length vectors to a matrix of `output_row_count` rows.

    The first row is the result. Any others are its derivatives in the first inputs, in order.
    """

    output_row_count = 1

    def compute_rows(self, *inputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def apply_elementwise(self, *inputs: Any) -> pt.TensorVariable:
        """Broadcast `inputs` and return the first output row in their common shape."""
        arrays = pt.broadcast_arrays(*(pt.as_tensor(x).astype("float64") for x in inputs))
        rows: Any = self.make_node(*(x.ravel() for x in arrays)).outputs[0]
        return rows[0].reshape(arrays[0].shape)

    def make_node(self, *inputs: Any) -> Apply:
        shape = (self.output_row_count, inputs[0].type.shape[0])
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=shape)])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(self.output_row_count, shapes[0][0])]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = self.compute_rows(*inputs)

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        rows = undefined_grad(outputs[0])  # A second derivative must raise, not be incorrect.
        gradients = [rows[row] * cotangents[0][0] for row in range(1, self.output_row_count)]
        constant_indices = range(len(gradients), len(inputs))
        return gradients + [grad_not_implemented(self, i, inputs[i]) for i in constant_indices]

    def build_jax_function(self, jax: Any) -> Callable[..., Any]:
        @jax.custom_jvp
        def call_op(*inputs: Any) -> Any:
            return jax.pure_callback(
                lambda *arrays: self.compute_rows(*map(np.array, arrays)),
                jax.ShapeDtypeStruct((self.output_row_count, len(inputs[0])), np.float64),
                *inputs,
                vmap_method="sequential",
            )

        @call_op.defjvp
        def compute_jvp(inputs: Any, tangents: Any) -> tuple[Any, Any]:
            rows = call_op(*inputs)
            pairs = zip(rows[1:], tangents, strict=False)
            output_tangent = sum(derivative * tangent for derivative, tangent in pairs)
            return rows, jax.numpy.zeros_like(rows).at[0].set(output_tangent)

        return call_op


@numba_funcify.register(ArrayOp)
def _build_python_fallback(op: ArrayOp, node: Any, **_: Any) -> Any:
    """Call Python from numba, which suffices for an Op that no sampler evaluates."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns about speed.
        return generate_fallback_impl(op, node)


@node_rewriter([PortableOp])
def _register_jax_dispatch(fgraph: Any, node: Apply) -> None:
    """Register the JAX implementations when a graph with a `PortableOp` is compiled for JAX.

    This hook replaces no node. Registration on import would load JAX, which is optional, and
    would switch it to float64 for the whole process.
    """
    import jax
    from pytensor.link.jax.dispatch import jax_funcify

    jax_funcify.register(PortableOp, lambda op, **_: op.build_jax_function(jax))


optdb.register(
    "jeffreys_t_register_jax_dispatch", in2out(_register_jax_dispatch), "jax", position=100
)
