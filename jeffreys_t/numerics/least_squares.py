"""Least squares in blocks, which avoids a full copy of X and lets Ctrl-C interrupt a wide one."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dtpqrt

from jeffreys_t.utils.typing import FloatArray

_BLOCK_SIZE = 2**16
_MAX_CALL_COST = 2**32  # Multiplications in one BLAS or LAPACK call: a fraction of a second.
_PANEL_WIDTH, _COLUMN_BLOCK_SIZE = 32, 256


def iter_row_slices(n: int, column_count: int, block_size: int = _BLOCK_SIZE) -> Iterator[slice]:
    """Partition range(n) into slices of about `block_size` entries, at `column_count` per row."""
    step = max(1, block_size // max(column_count, 1))
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


def multiply_in_blocks(A: FloatArray, B: FloatArray) -> FloatArray:
    """Return the product of the matrices `A` and `B`."""
    product = np.empty((len(A), B.shape[1]))
    for row_slice in iter_row_slices(len(A), B.size, _MAX_CALL_COST):
        np.matmul(A[row_slice], B, out=product[row_slice])
    return product


def compute_gram_matrix(A: FloatArray) -> FloatArray:
    """Return AᵀA."""
    gram = np.zeros((A.shape[1], A.shape[1]))
    for row_slice in iter_row_slices(len(A), gram.size, 2 * _MAX_CALL_COST):
        block = A[row_slice]
        gram += block.T @ block
    return gram


def orthonormalize_columns(A: FloatArray) -> FloatArray:
    """Return Q of the QR decomposition of `A`, which has at least as many rows as columns."""
    Q = np.empty(A.shape, order="F")
    for start in range(0, A.shape[1], _COLUMN_BLOCK_SIZE):
        columns, previous = slice(start, start + _COLUMN_BLOCK_SIZE), Q[:, :start]
        block = A[:, columns]
        for _ in range(2 if start else 0):  # One pass loses orthogonality.
            block = block - previous @ (previous.T @ block)
        Q[:, columns] = np.linalg.qr(block)[0]
    return Q


def update_r_factor(R: FloatArray, rows: FloatArray) -> FloatArray:
    """Return R of the QR decomposition of `R`, which is upper triangular, above `rows`."""
    p = R.shape[1]
    if (len(R) + len(rows)) * p * p <= _MAX_CALL_COST:
        return np.linalg.qr(np.vstack([R, rows]), mode="r")
    # This routine skips the zeros of R, so that short blocks of rows cost nothing extra.
    square = np.zeros((p, p), order="F")
    square[: len(R)] = R
    for row_slice in iter_row_slices(len(rows), p * p, _MAX_CALL_COST):
        square = dtpqrt(0, min(p, _PANEL_WIDTH), square, rows[row_slice], overwrite_a=True)[0]
    return square


def compute_r_factor(
    X: FloatArray, sqrt_weights: FloatArray, y: FloatArray | None = None
) -> FloatArray:
    """Return R of the QR decomposition of the weighted rows of `X`, or of [X y]."""
    n, p = X.shape
    R = np.empty((0, p + (y is not None)))
    for row_slice in iter_row_slices(n, p, max(_BLOCK_SIZE, 8 * p * p)):
        block = X[row_slice] if y is None else np.column_stack([X[row_slice], y[row_slice]])
        R = update_r_factor(R, block * sqrt_weights[row_slice, None])
    return R


def invert_upper(R: FloatArray) -> FloatArray:
    return solve_triangular(R, np.eye(len(R)), check_finite=False)


def solve_least_squares(
    X: FloatArray, y: FloatArray, sqrt_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted least-squares coefficients, and F with F·Fᵀ = (XᵀWX)⁻¹."""
    p = X.shape[1]
    R = compute_r_factor(X, sqrt_weights, y)
    factor = invert_upper(R[:p, :p])
    return solve_triangular(R[:p, :p], R[:p, p], check_finite=False), factor


def compute_leverages(X: FloatArray, sqrt_weights: FloatArray, factor: FloatArray) -> FloatArray:
    """Return the diagonal of the hat matrix, given the `factor` from `solve_least_squares`."""
    squares = [
        np.square(X[row_slice] @ factor).sum(axis=1) for row_slice in iter_row_slices(*X.shape)
    ]
    return np.concatenate(squares) * sqrt_weights**2
