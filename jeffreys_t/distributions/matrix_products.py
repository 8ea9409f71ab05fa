"""Products of a row-major matrix and a vector, for kernels. nutpie passes only row-major data.

BLAS and LLVM vectorize along a row, and leave most of a short row to scalar code. Here a row is
split into groups of four columns, of which the last overlaps the one before it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_WIDTH = 4
_MAX_COLUMN_COUNT = 16  # Beyond it, BLAS is as fast.
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), _WIDTH)
# Callers leave out an intrinsic's first argument, which numba's type hints do not know.
_intrinsic: Any = intrinsic


class _VectorType(types.Type):
    """A SIMD register of `_WIDTH` float64 values."""


_VECTOR = _VectorType("jeffreys_t_vector")
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_VECTOR)
)


@_intrinsic
def _load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Load from the flat `index` of a C-ordered `array`, without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), _LLVM_VECTOR.as_pointer())
        return builder.load(pointer, align=8)

    return _VECTOR(array, types.intp), generate_code


@_intrinsic
def _broadcast_scalar(typing_context: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _LLVM_VECTOR(None)
        for lane in range(_WIDTH):
            vector = builder.insert_element(vector, arguments[0], ir.IntType(32)(lane))
        return vector

    return _VECTOR(types.float64), generate_code


@_intrinsic
def _multiply_add(typing_context: Any, a: Any, b: Any, addend: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(*arguments[:2], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate_code


@_intrinsic
def _get_lane(typing_context: Any, vector: Any, lane: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float64(_VECTOR, types.intp), generate_code


@compile_kernel
def _sum_lanes(x: Any) -> float:
    return (_get_lane(x, 0) + _get_lane(x, 2)) + (_get_lane(x, 1) + _get_lane(x, 3))


@compile_kernel
def _is_narrow(matrix: FloatArray) -> bool:
    return _WIDTH <= matrix.shape[1] <= _MAX_COLUMN_COUNT and len(matrix) % 4 == 0


@compile_kernel
def fill_product(matrix: FloatArray, vector: FloatArray, out: FloatArray) -> None:
    """Write `matrix` @ `vector` to `out`; zeros if `vector` is empty."""
    p = len(vector)
    if p == 0:
        out[:] = 0.0
    elif not _is_narrow(matrix):
        np.dot(matrix, vector, out)
    else:
        last = p - _WIDTH
        last_group = vector[last:].copy()
        last_group[: -p % _WIDTH] = 0.0  # The overlap.
        last_weights, zero = _load_vector(last_group, 0), _broadcast_scalar(0.0)
        for i in range(0, len(matrix), 4):  # Four rows at a time hide the latency of an addition.
            a = b = c = d = zero
            for group in range(0, p, _WIDTH):
                weights = _load_vector(vector, group) if group < last else last_weights
                index = i * p + min(group, last)
                a = _multiply_add(_load_vector(matrix, index), weights, a)
                b = _multiply_add(_load_vector(matrix, index + p), weights, b)
                c = _multiply_add(_load_vector(matrix, index + 2 * p), weights, c)
                d = _multiply_add(_load_vector(matrix, index + 3 * p), weights, d)
            out[i], out[i + 1] = _sum_lanes(a), _sum_lanes(b)
            out[i + 2], out[i + 3] = _sum_lanes(c), _sum_lanes(d)


@compile_kernel
def add_transposed_product(matrix: FloatArray, vector: FloatArray, out: FloatArray) -> None:
    """Add `vector` @ `matrix` to `out`, which may be empty."""
    p = len(out)
    if p and not _is_narrow(matrix):
        product = np.dot(vector.reshape(1, -1), matrix)  # Faster than with a 1-D `vector`.
        for j in range(p):
            out[j] += product[0, j]
        return
    for group in range(0, p, _WIDTH):
        first = min(group, p - _WIDTH)
        a = b = c = d = _broadcast_scalar(0.0)
        for i in range(0, len(matrix), 4):
            index = i * p + first
            a = _multiply_add(_load_vector(matrix, index), _broadcast_scalar(vector[i]), a)
            b = _multiply_add(_load_vector(matrix, index + p), _broadcast_scalar(vector[i + 1]), b)
            index += 2 * p
            c = _multiply_add(_load_vector(matrix, index), _broadcast_scalar(vector[i + 2]), c)
            d = _multiply_add(_load_vector(matrix, index + p), _broadcast_scalar(vector[i + 3]), d)
        for k in range(group - first, _WIDTH):
            out[first + k] += _get_lane(a, k) + _get_lane(b, k) + _get_lane(c, k) + _get_lane(d, k)
