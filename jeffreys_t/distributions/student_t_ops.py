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

_DIFFERENCE_STEP = 1e-5  # In α, and relative in ν.


class LogNormalizingConstant(PortableOp):
    """The log density at 0 of a t with one ν (`order` 0), or its derivative in ν (`order` 1).

    As a graph its 200 scalar steps would add seconds to the compilation of every model.
    """

    __props__ = ("order",)

    def __init__(self, order: int = 0) -> None:
        self.order = order

    def evaluate_formula(self, nu: Any, xp: Any) -> Any:
        return (
            differentiate_log_constant(nu)
            if self.order
            else compute_log_constant(nu, xp) - LOG_SQRT_TWO_PI
        )

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [pt.as_tensor(inputs[0], ndim=0).astype("float64")], [pt.dscalar()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = np.asarray(self.evaluate_formula(inputs[0], np))

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        [nu] = inputs
        return [
            cotangents[0]
            * (
                pt.grad(self.evaluate_formula(nu, pt), nu)
                if self.order
                else LogNormalizingConstant(1)(nu)
            )
        ]

    def build_jax_function(self, jax: Any) -> Callable[..., Any]:
        return lambda nu: self.evaluate_formula(nu, jax.numpy)


@register_funcify_and_cache_key(LogNormalizingConstant)
def _build_numba_log_constant(op: LogNormalizingConstant, **_: Any) -> tuple[Any, str]:
    order = op.order

    @numba_njit(fastmath=False)
    def evaluate_log_constant(nu: Any) -> Any:
        return np.asarray(compute_log_constant_and_derivative(nu.item())[order])

    return evaluate_log_constant, f"{_SOURCE_DIGEST}_constant_{order}"


@compile_kernel
def _compute_interval_rows(
    residual: FloatArray,
    sigma: FloatArray,
    nu: FloatArray,
    skew: FloatArray | None,
    below: FloatArray,
    above: FloatArray,
) -> FloatArray:
    """Compute the log probability and its derivatives in r, σ, ν and any skew; 0 for a point."""
    out = np.zeros((4 if skew is None else 5, len(residual)))
    table, table_nu = np.empty((0, 2)), np.nan
    for i in range(len(residual)):
        if below[i] < above[i]:
            if nu[i] != table_nu:
                table, table_nu = tabulate_coefficients(nu[i]), nu[i]
            z, lower, upper = residual[i] / sigma[i], below[i] / sigma[i], above[i] / sigma[i]
            if skew is None:
                log_p, dz, dlog_z, dnu = compute_log_interval(z, lower, upper, nu[i], table)
            else:
                log_p, dz, dlog_z, dnu, out[4, i] = compute_log_skewed_interval(
                    z, lower, upper, skew[i], nu[i], table
                )
            out[0, i], out[3, i] = log_p, dnu
            out[1, i], out[2, i] = dz / sigma[i], -dlog_z / sigma[i]
    return out


class LogIntervalProbability(ArrayOp):
    """(r, σ, ν, below, above) -> log P(r + below < σT < r + above), or 0 if below = above."""

    __props__ = ()
    output_row_count = 4

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        # Writable copies, so that one compiled signature serves every caller.
        residual, sigma, nu, below, above = map(np.array, inputs)
        return _compute_interval_rows(residual, sigma, nu, None, below, above)


@register_funcify_and_cache_key(LogIntervalProbability)
def _build_numba_log_interval(op: LogIntervalProbability, **_: Any) -> tuple[Any, str]:
    @numba_njit(fastmath=False)
    def evaluate_log_interval(residual: Any, sigma: Any, nu: Any, below: Any, above: Any) -> Any:
        return _compute_interval_rows(
            residual.copy(), sigma.copy(), nu.copy(), None, below.copy(), above.copy()
        )

    return evaluate_log_interval, _SOURCE_DIGEST


class LogSkewIntervalProbability(ArrayOp):
    """As `LogIntervalProbability` for the two-piece t: (r, σ, ν, skew, below, above)."""

    __props__ = ()
    output_row_count = 5

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        return _compute_interval_rows(*map(np.array, inputs))


@register_funcify_and_cache_key(LogSkewIntervalProbability)
def _build_numba_log_skew_interval(op: LogSkewIntervalProbability, **_: Any) -> tuple[Any, str]:
    @numba_njit(fastmath=False)
    def evaluate_log_skew_interval(
        residual: Any, sigma: Any, nu: Any, skew: Any, below: Any, above: Any
    ) -> Any:
        return _compute_interval_rows(
            residual.copy(), sigma.copy(), nu.copy(), skew.copy(), below.copy(), above.copy()
        )

    return evaluate_log_skew_interval, f"{_SOURCE_DIGEST}_skew"


class TwoPieceMedian(ArrayOp):
    """(ν, skew) -> `compute_two_piece_medians`. `order` 1 serves the rows of the derivatives.

    Those are differentiated by central differences, with a relative error of about 1e-9.
    """

    __props__ = ("order",)
    output_row_count = 3

    def __init__(self, order: int = 0) -> None:
        self.order = order

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        return compute_two_piece_medians(*map(np.array, inputs))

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


@register_funcify_and_cache_key(TwoPieceMedian)
def _build_numba_median(op: TwoPieceMedian, **_: Any) -> tuple[Any, str]:
    @numba_njit(fastmath=False)
    def evaluate_medians(nu: Any, skew: Any) -> Any:
        return compute_two_piece_medians(nu.copy(), skew.copy())

    return evaluate_medians, f"{_SOURCE_DIGEST}_median"


# The name holds a digest of this file and of what it calls, so PyTensor's cache cannot go stale.
_SOURCE_DIGEST = _compute_interval_rows.py_func.__qualname__
