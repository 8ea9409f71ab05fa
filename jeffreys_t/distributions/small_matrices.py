"""Linear algebra on small matrices, as nested lists of tensors that broadcast elementwise.

PyTensor fuses these operations over all levels. Its batched `cholesky` and `solve_triangular` take
a minute longer to compile, and make a LAPACK call for each level.
"""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt

type Vector = Sequence[Any]
type Matrix = Sequence[Vector]


def split_matrix(array: Any, size: int) -> Matrix:
    """Return the entries of the last two axes of `array`."""
    return [[array[..., a, b] for b in range(size)] for a in range(size)]


def stack_matrix(matrix: Matrix) -> pt.TensorVariable:
    """Return the tensor with the scalar entries of `matrix`."""
    entries = pt.stack([pt.as_tensor(x, dtype="float64") for row in matrix for x in row])
    return entries.reshape((len(matrix), len(matrix)))


def transpose_matrix(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


def _is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0


def compute_dot(first: Vector, second: Vector) -> Any:
    """Return the inner product, without a node for any product with the constant 0."""
    pairs = zip(first, second, strict=True)
    products = [x * y for x, y in pairs if not (_is_zero(x) or _is_zero(y))]
    return sum(products[1:], products[0]) if products else 0.0


def multiply_vector(matrix: Matrix, vector: Vector) -> Vector:
    return [compute_dot(row, vector) for row in matrix]


def multiply_matrices(first: Matrix, second: Matrix) -> Matrix:
    return [multiply_vector(transpose_matrix(second), row) for row in first]


def add_identity(matrix: Matrix) -> Matrix:
    return [[x + 1 if a == b else x for b, x in enumerate(row)] for a, row in enumerate(matrix)]


def factorize_cholesky(matrix: Matrix) -> Matrix:
    """Return the lower triangular factor, which has a NaN unless `matrix` is positive definite."""
    factor: list[Vector] = []
    for a, row in enumerate(matrix):
        head = solve_lower(factor, row[:a])
        diagonal = pt.sqrt(row[a] - compute_dot(head, head))
        factor.append([*head, diagonal, *[0.0] * (len(row) - a - 1)])
    return factor


def solve_lower(factor: Matrix, vector: Vector) -> Vector:
    solution: list[Any] = []
    for a, value in enumerate(vector):
        solution.append((value - compute_dot(factor[a][:a], solution)) / factor[a][a])
    return solution


def solve_transposed(factor: Matrix, vector: Vector) -> Vector:
    """Solve `factor`ᵀx = `vector` for a lower triangular `factor`."""
    reflected = [row[::-1] for row in transpose_matrix(factor)[::-1]]
    return solve_lower(reflected, vector[::-1])[::-1]


def sum_log_diagonal(matrix: Matrix) -> Any:
    return sum(pt.log(row[a]) for a, row in enumerate(matrix))
