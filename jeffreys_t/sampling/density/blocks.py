"""Rows in blocks, and the SIMD loops over one block.

An array of blocks has the shape (blocks, columns + 1, rows); the last column is the response. A
block stays in cache between its two uses, and every inner loop runs along the rows.
"""

import math

import numpy as np

from jeffreys_t.utils.jit import compile_simd
from jeffreys_t.utils.typing import FloatArray

_LANES = 32
_MAX_BLOCK_ROWS = 256
_MAX_EXPONENT = 700.0
_LOG_TWO = math.log(2)
# An integer k plus this has the biased exponent of 2^k in the low bits of its mantissa.
_EXPONENT_SHIFTER = 2.0**52 + 1023
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))


def choose_block_size(row_count: int) -> int:
    """Return the multiple of the SIMD width that splits `row_count` rows with least padding."""
    block_count = -(-row_count // _MAX_BLOCK_ROWS)
    return _LANES * -(-row_count // (block_count * _LANES))


def count_block_rows(row_count: int, size: int) -> FloatArray:
    """Return how many of `row_count` rows each block of `size` holds."""
    return np.minimum(np.arange(row_count, 0, -size, dtype=float), size)


def split_into_blocks(columns: FloatArray, size: int) -> FloatArray:
    """Reshape (k, rows) to (blocks, k, size), padded with zeros, which add nothing to any sum."""
    k, row_count = columns.shape
    padded = np.zeros((k, row_count + -row_count % size))
    padded[:, :row_count] = columns
    return np.ascontiguousarray(padded.reshape(k, -1, size).transpose(1, 0, 2))


@compile_simd
def compute_residuals(blocks: FloatArray, b: int, theta: FloatArray, out: FloatArray) -> None:
    """Write the response of block `b`, less its columns times `theta`, to `out`."""
    p, size = blocks.shape[1] - 1, blocks.shape[2]
    for i in range(size):
        out[i] = blocks[b, p, i]
    for k in range(p // 4):
        j = 4 * k
        t0, t1, t2, t3 = theta[j], theta[j + 1], theta[j + 2], theta[j + 3]
        x0, x1, x2, x3 = blocks[b, j], blocks[b, j + 1], blocks[b, j + 2], blocks[b, j + 3]
        for i in range(size):
            out[i] -= t0 * x0[i] + t1 * x1[i] + t2 * x2[i] + t3 * x3[i]
    for j in range(p - p % 4, p):
        t0, x0 = theta[j], blocks[b, j]
        for i in range(size):
            out[i] -= t0 * x0[i]


@compile_simd
def add_column_products(blocks: FloatArray, b: int, scores: FloatArray, out: FloatArray) -> None:
    """Add the inner product of `scores` with each column of block `b` to `out`."""
    p, size = blocks.shape[1] - 1, blocks.shape[2]
    for k in range(p // 4):
        j = 4 * k
        x0, x1, x2, x3 = blocks[b, j], blocks[b, j + 1], blocks[b, j + 2], blocks[b, j + 3]
        s0 = s1 = s2 = s3 = 0.0
        for i in range(size):
            s0 += scores[i] * x0[i]
            s1 += scores[i] * x1[i]
            s2 += scores[i] * x2[i]
            s3 += scores[i] * x3[i]
        out[j] += s0
        out[j + 1] += s1
        out[j + 2] += s2
        out[j + 3] += s3
    for j in range(p - p % 4, p):
        s0, x0 = 0.0, blocks[b, j]
        for i in range(size):
            s0 += scores[i] * x0[i]
        out[j] += s0


@compile_simd
def apply_exp(values: FloatArray) -> None:
    """Exponentiate `values` in place; ∞ beyond ±700. numba does not vectorize `math.exp`."""
    for i in range(len(values)):
        x = values[i]
        power = np.floor(x * (1 / _LOG_TWO) + 0.5)
        remainder, series = x - power * _LOG_TWO, 0.0
        for coefficient in _EXP_SERIES:
            series = series * remainder + coefficient
        bits = np.float64(power + _EXPONENT_SHIFTER).view(np.int64) << 52
        result = series * np.int64(bits).view(np.float64)
        values[i] = result if abs(x) < _MAX_EXPONENT else math.inf
