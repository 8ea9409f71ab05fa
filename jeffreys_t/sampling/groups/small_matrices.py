"""Algebra on small matrices, one at a time or for all levels of a factor at once.

A stack has the shape (rows, columns, levels), so that every inner loop runs along the levels.
A stack of Cholesky factors holds the reciprocals of their diagonals.
"""

import math

import numpy as np

from jeffreys_t.utils.jit import compile_simd
from jeffreys_t.utils.typing import FloatArray


@compile_simd
def multiply_matrices(A: FloatArray, B: FloatArray, is_transposed: bool) -> FloatArray:
    """Return AB, or AᵀB. Zeros in A cost nothing."""
    out = np.zeros((A.shape[1] if is_transposed else len(A), B.shape[1]))
    for i in range(len(out)):
        for k in range(len(B)):
            factor = A[k, i] if is_transposed else A[i, k]
            if factor != 0:
                for j in range(B.shape[1]):
                    out[i, j] += factor * B[k, j]
    return out


@compile_simd
def transpose_matrix(A: FloatArray) -> FloatArray:
    out = np.empty((A.shape[1], len(A)))
    for i in range(len(A)):
        for j in range(A.shape[1]):
            out[j, i] = A[i, j]
    return out


@compile_simd
def invert_cholesky(A: FloatArray) -> FloatArray:
    """Return L⁻¹ for A = LLᵀ, and overwrite A. It holds NaN if A is not positive definite."""
    size = len(A)
    inverse = np.zeros((size, size))
    for i in range(size):
        inverse[i, i] = 1.0
    for k in range(size):
        scale = 1 / math.sqrt(A[k, k]) if A[k, k] > 0 else math.nan
        for j in range(size):
            A[k, j] *= scale
            inverse[k, j] *= scale
        for i in range(k + 1, size):
            factor = A[k, i]
            for j in range(size):
                A[i, j] -= factor * A[k, j]
                inverse[i, j] -= factor * inverse[k, j]
    return inverse


@compile_simd
def invert_lower(L: FloatArray) -> FloatArray:
    inverse = np.zeros(L.shape)
    for i in range(len(L)):
        inverse[i, i] = 1 / L[i, i]
        for k in range(i):
            for j in range(k + 1):
                inverse[i, j] -= L[i, k] * inverse[k, j] / L[i, i]
    return inverse


@compile_simd
def multiply_stack(A: FloatArray, stack: FloatArray, is_transposed: bool) -> FloatArray:
    """Return AB, or AᵀB, for a square A and each B in `stack`."""
    return multiply_matrices(A, stack.reshape(len(stack), -1), is_transposed).reshape(stack.shape)


@compile_simd
def transpose_stack(stack: FloatArray) -> FloatArray:
    out = np.empty((stack.shape[1], len(stack), stack.shape[2]))
    for i in range(len(stack)):
        for k in range(stack.shape[1]):
            for j in range(stack.shape[2]):
                out[k, i, j] = stack[i, k, j]
    return out


@compile_simd
def add_stack_products(out: FloatArray, A: FloatArray, B: FloatArray) -> None:
    """Add Σ ABᵀ over the levels to the matrix `out`."""
    A, B = A.reshape(len(A), -1), B.reshape(len(B), -1)
    for i in range(len(A)):
        for k in range(len(B)):
            total = 0.0
            for j in range(A.shape[1]):
                total += A[i, j] * B[k, j]
            out[i, k] += total


@compile_simd
def factorize_stack(stack: FloatArray) -> None:
    """Replace each A by the Cholesky factor of I + A."""
    size, _, level_count = stack.shape
    for k in range(size):
        for j in range(level_count):
            stack[k, k, j] = 1 / math.sqrt(1 + stack[k, k, j])
        for i in range(k + 1, size):
            for j in range(level_count):
                stack[i, k, j] *= stack[k, k, j]
            for c in range(k + 1, i + 1):
                for j in range(level_count):
                    stack[i, c, j] -= stack[i, k, j] * stack[c, k, j]


@compile_simd
def solve_stack(factors: FloatArray, stack: FloatArray, is_transposed: bool) -> FloatArray:
    """Return L⁻¹B, or L⁻ᵀB, for each L in `factors` and B in `stack`."""
    size, column_count, level_count = stack.shape
    out = stack.copy()
    for step in range(size):
        i = size - 1 - step if is_transposed else step
        for c in range(column_count):
            for earlier in range(step):
                k = size - 1 - earlier if is_transposed else earlier
                row, column = max(i, k), min(i, k)
                for j in range(level_count):
                    out[i, c, j] -= factors[row, column, j] * out[k, c, j]
            for j in range(level_count):
                out[i, c, j] *= factors[i, i, j]
    return out


@compile_simd
def sum_logarithms(values: FloatArray) -> float:
    """Return Σ log of positive `values`, with one logarithm for many of them."""
    total, product = 0.0, 1.0
    for value in values:
        product *= value
        if not 1e-100 < product < 1e100:
            total, product = total + math.log(product), 1.0
    return total + math.log(product)
