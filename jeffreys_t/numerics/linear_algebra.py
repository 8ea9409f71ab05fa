"""Compiled algebra on small matrices, for which a LAPACK call would cost more than the arithmetic.

`factorize_qr` stays accurate when the rows' weights differ by hundreds of orders of magnitude.
Elimination with row pivoting factors out the scales and leaves a well-conditioned matrix (Peters
& Wilkinson 1970), which Gram–Schmidt then makes orthonormal. LAPACK's QR does not pivot rows.

A *stack* holds a matrix for each level of a factor. It has the shape (rows, columns, levels), so
that every inner loop runs along the levels. A stack of Cholesky factors holds the reciprocals of
their diagonals.
"""

import math

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri, dtrtrs

from jeffreys_t.numerics.least_squares import compute_gram_matrix, multiply_in_blocks
from jeffreys_t.utils.interruption import iter_step_ranges
from jeffreys_t.utils.jit import compile_inline, compile_kernel, compile_simd
from jeffreys_t.utils.typing import FloatArray

_MIN_BLAS_COLUMNS = 24
_MIN_CHOLESKY_PIVOT = 1e-7  # This fraction of its diagonal entry keeps half of the digits.


@compile_simd
def compute_dot(a: FloatArray, b: FloatArray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compile_simd
def add_multiple(out: FloatArray, factor: float, x: FloatArray) -> None:
    for i in range(len(x)):
        out[i] += factor * x[i]


@compile_kernel
def _apply_weights(columns: FloatArray, sqrt_weights: FloatArray, out: FloatArray) -> None:
    for j in range(len(columns)):
        for i in range(len(sqrt_weights)):
            out[j, i] = columns[j, i] * sqrt_weights[i]


@compile_kernel
def _factorize_by_cholesky(
    columns: FloatArray, sqrt_weights: FloatArray, workspace: FloatArray, R: FloatArray
) -> bool:
    """Write all but the last row of `R`. Return False if the matrix is ill-conditioned."""
    _apply_weights(columns, sqrt_weights, workspace)
    for j in range(len(columns) - 1):
        for m in range(len(columns)):
            R[j, m] = compute_dot(workspace[j], workspace[m]) if m >= j else 0.0
        diagonal = R[j, j]
        for i in range(j):
            add_multiple(R[j, j:], -R[i, j], R[i, j:])
        if not R[j, j] > _MIN_CHOLESKY_PIVOT * diagonal:
            return False
        inverse = 1 / math.sqrt(R[j, j])
        for m in range(j, len(columns)):
            R[j, m] *= inverse
    return True


@compile_kernel
def _run_qr_steps(
    columns: FloatArray,
    sqrt_weights: FloatArray,
    Q: FloatArray,
    R: FloatArray,
    start: int,
    stop: int,
) -> None:
    """Run some of the 2k steps for k columns: k of elimination, then k of Gram–Schmidt."""
    k, n = columns.shape
    if start == 0:
        _apply_weights(columns, sqrt_weights, Q)
    for j in range(start, min(stop, k)):
        pivot, largest = 0, 0.0
        for i in range(n):
            if abs(Q[j, i]) > largest:
                pivot, largest = i, abs(Q[j, i])
        for m in range(k):
            R[j, m] = Q[m, pivot] if m >= j else 0.0
        for i in range(n):
            Q[j, i] /= R[j, j]
        for m in range(j + 1, k):
            add_multiple(Q[m], -R[j, m], Q[j])
    for j in range(max(start - k, 0), stop - k):
        inverse = 1 / math.sqrt(compute_dot(Q[j], Q[j]))
        for i in range(n):
            Q[j, i] *= inverse
        for m in range(j, k):
            R[j, m] /= inverse
        for m in range(j + 1, k):
            projection = compute_dot(Q[j], Q[m])
            add_multiple(Q[m], -projection, Q[j])
            add_multiple(R[j], projection, R[m])


@compile_inline
def factorize_qr(
    columns: FloatArray, sqrt_weights: FloatArray, Q: FloatArray, R: FloatArray
) -> None:
    """Write the QR factors of the weighted matrix. `columns` and `Q` are stored transposed."""
    _run_qr_steps(columns, sqrt_weights, Q, R, 0, 2 * len(columns))


@compile_inline
def factorize_approximately(
    columns: FloatArray, sqrt_weights: FloatArray, workspace: FloatArray, R: FloatArray
) -> None:
    """Write all but the last row of `R`, by Cholesky factorization, or QR if ill-conditioned."""
    if not _factorize_by_cholesky(columns, sqrt_weights, workspace, R):
        factorize_qr(columns, sqrt_weights, workspace, R)


def factorize_interruptibly(
    columns: FloatArray, sqrt_weights: FloatArray, Q: FloatArray, R: FloatArray, has_q: bool
) -> None:
    """`factorize_qr` if `has_q`, or else `factorize_approximately`, in several calls."""
    if len(columns) >= _MIN_BLAS_COLUMNS:
        if _factorize_by_blas(columns, sqrt_weights, Q if has_q else None, R):
            return
    elif not has_q and _factorize_by_cholesky(columns, sqrt_weights, Q, R):
        return
    for start, stop in iter_step_ranges(2 * len(columns), columns.size):
        _run_qr_steps(columns, sqrt_weights, Q, R, start, stop)


def _factorize_by_blas(
    columns: FloatArray, sqrt_weights: FloatArray, Q: FloatArray | None, R: FloatArray
) -> bool:
    """As `_factorize_by_cholesky`, for a wide matrix. Given `Q`, write it and all of `R`."""
    size = len(columns) - (Q is None)
    with np.errstate(over="ignore", invalid="ignore"):
        weighted = columns * sqrt_weights
        gram = compute_gram_matrix(weighted.T)
        upper, status = dpotrf(gram[:size, :size])
        if status or not all(upper.diagonal() ** 2 > _MIN_CHOLESKY_PIVOT * gram.diagonal()[:size]):
            return False
    R[:size, :size] = upper
    if Q is None:
        R[:-1, -1] = dtrtrs(upper, gram[:-1, -1], trans=1)[0]
    else:
        Q[:] = multiply_in_blocks(dtrtri(upper)[0].T, weighted)
    return True


@compile_kernel
def solve_upper(R: FloatArray, x: FloatArray) -> None:
    """Replace x by R⁻¹x, for the leading block of R that matches x."""
    for j in range(len(x) - 1, -1, -1):
        x[j] = (x[j] - compute_dot(R[j, j + 1 : len(x)], x[j + 1 :])) / R[j, j]


@compile_kernel
def solve_transposed_upper(R: FloatArray, x: FloatArray) -> None:
    """Replace x by R⁻ᵀx."""
    for j in range(len(x)):
        x[j] /= R[j, j]
        add_multiple(x[j + 1 :], -x[j], R[j, j + 1 : len(x)])


@compile_kernel
def solve_hyperplane(
    R: FloatArray, columns: FloatArray, gamma: FloatArray, residuals: FloatArray
) -> None:
    """Solve `R` for the least-squares `gamma`, and write the `residuals` of `columns`, [X y]ᵀ."""
    p = len(gamma)
    for j in range(p):
        gamma[j] = R[j, p]
    solve_upper(R, gamma)
    for i in range(len(residuals)):
        residuals[i] = columns[p, i]
    for j in range(p):
        add_multiple(residuals, -gamma[j], columns[j])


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
