"""The compiled kernels of the t likelihood, as PyTensor Ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from jeffreys_t.distributions.ops import ArrayOp, PortableOp
from jeffreys_t.numerics.interval_probability import (
    compute_log_constant_and_derivative,
    compute_log_interval,
    compute_log_skewed_interval,
    tabulate_coefficients,
)
from jeffreys_t.numerics.student_t import (
    LOG_SQRT_TWO_PI,
    compute_log_constant,
    differentiate_log_constant,
)
from jeffreys_t.numerics.two_piece_median import compute_two_piece_medians
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_DIFFERENCE_STEP = 1e-5  # The step is absolute in the skewness, and relative in ν.


def _get_cache_key(kernel: Any) -> str:
    """Return the name of `kernel`, which has a digest of this file and of the kernels it calls."""
    return kernel.py_func.__qualname__


class LogNormalizingConstant(PortableOp):
    """The log density at 0 of a t with one ν (`order` 0), or its derivative in ν (`order` 1).

    As a graph its 200 scalar steps would add seconds to the compilation of every model.
    """

    __props__ = ("order",)

    def __init__(self, order: int = 0) -> None:
        self.order = order

    def evaluate_formula(self, nu: Any, xp: Any) -> Any:
        if self.order:
            return differentiate_log_constant(nu)
        return compute_log_constant(nu, xp) - LOG_SQRT_TWO_PI

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [pt.as_tensor(inputs[0], ndim=0).astype("float64")], [pt.dscalar()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = np.asarray(self.evaluate_formula(inputs[0], np))

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        [nu] = inputs
        if self.order:
            return [cotangents[0] * pt.grad(self.evaluate_formula(nu, pt), nu)]
        return [cotangents[0] * LogNormalizingConstant(1)(nu)]

    def build_jax_function(self, jax: Any) -> Callable[..., Any]:
        return lambda nu: self.evaluate_formula(nu, jax.numpy)


@register_funcify_and_cache_key(LogNormalizingConstant)
def _build_numba_log_constant(op: LogNormalizingConstant, **_: Any) -> tuple[Any, str]:
    order = op.order

    @numba_njit(fastmath=False)
    def evaluate_log_constant(nu: Any) -> Any:
        return np.asarray(compute_log_constant_and_derivative(nu.item())[order])

    return evaluate_log_constant, f"{_get_cache_key(_compute_interval_rows)}_constant_{order}"


class KernelOp(ArrayOp):
    """An `ArrayOp` whose compiled `kernel` takes a matrix with a row for each input."""

    kernel: Any

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        return type(self).kernel(np.stack(inputs))


@register_funcify_and_cache_key(KernelOp)
def _build_numba_kernel_call(op: KernelOp, **_: Any) -> tuple[Any, str]:
    kernel = type(op).kernel

    @numba_njit(fastmath=False)
    def call_kernel(*inputs: Any) -> Any:
        return kernel(np.vstack(inputs))

    return call_kernel, _get_cache_key(kernel)


@compile_kernel
def _compute_interval_rows(inputs: FloatArray) -> FloatArray:
    """Compute the log probability and its derivatives in r, σ, ν and any skew; 0 for a point."""
    residual, sigma, nu, below, above = inputs[0], inputs[1], inputs[2], inputs[-2], inputs[-1]
    is_symmetric, out = len(inputs) == 5, np.zeros((len(inputs) - 1, len(residual)))
    table, table_nu = np.empty((0, 2)), np.nan
    for i in range(len(residual)):
        if below[i] < above[i]:
            if nu[i] != table_nu:
                table, table_nu = tabulate_coefficients(nu[i]), nu[i]
            z, lower, upper = residual[i] / sigma[i], below[i] / sigma[i], above[i] / sigma[i]
            if is_symmetric:
                log_p, dz, dlog_z, dnu = compute_log_interval(z, lower, upper, nu[i], table)
            else:
                log_p, dz, dlog_z, dnu, out[4, i] = compute_log_skewed_interval(
                    z, lower, upper, inputs[3, i], nu[i], table
                )
            out[0, i], out[3, i] = log_p, dnu
            out[1, i], out[2, i] = dz / sigma[i], -dlog_z / sigma[i]
    return out


class LogIntervalProbability(KernelOp):
    """(r, σ, ν, any skew, below, above) -> log P(r + below < σT < r + above), or 0 for a point."""

    __props__ = ("output_row_count",)
    kernel = _compute_interval_rows

    def __init__(self, is_skewed: bool = False) -> None:
        self.output_row_count = 4 + is_skewed


@compile_kernel
def _compute_median_rows(inputs: FloatArray) -> FloatArray:
    return compute_two_piece_medians(inputs[0], inputs[1])


class TwoPieceMedian(KernelOp):
    """(ν, skew) -> `compute_two_piece_medians`. `order` is 1 inside a gradient.

    Second derivatives are central differences of the first, with a relative error of about 1e-9.
    """

    __props__ = ("order",)
    output_row_count = 3
    kernel = _compute_median_rows

    def __init__(self, order: int = 0) -> None:
        self.order = order

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        evaluate: Any = TwoPieceMedian(order=1)
        (nu, skew), step = inputs, _DIFFERENCE_STEP
        if not self.order:
            return [evaluate(nu, skew)[row] * cotangents[0][0] for row in (1, 2)]
        differences = (
            (evaluate(nu * (1 + step), skew) - evaluate(nu * (1 - step), skew)) / nu,
            evaluate(nu, skew + step) - evaluate(nu, skew - step),
        )
        return [(rows * cotangents[0]).sum(axis=0) / (2 * step) for rows in differences]
