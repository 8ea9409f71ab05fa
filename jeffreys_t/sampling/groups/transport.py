"""The transport map from standard normal variables z to the coefficients and group effects ξ.

Each row's log likelihood is approximated by (hη − wη²/2)/ρ² in its linear predictor η, with w and h
frozen. Given the hyperparameters ξ is then normal, with a precision P/ρ² = CCᵀ/ρ², and the map is
ξ = mean + ρC⁻ᵀz. It is non-centered where the data are weak and centered where they are strong,
level by level. Its Jacobian is kept, so the approximation affects only the speed.

P is block-arrow: a small block for each level of the largest factor, and a dense border for β and
the small factors. Other large factors are mapped first, with a diagonal and a low-rank term, and
the rest is conditional on them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.density.callback import (
    OK,
    CompiledCallback,
    get_arguments,
    get_array_3d,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.groups.layout import (
    BORDER,
    LOG_RHO,
    PRIMARY,
    SEPARATE,
    get_factor,
    read_term,
)
from jeffreys_t.sampling.groups.small_matrices import (
    add_stack_products,
    factorize_stack,
    invert_cholesky,
    multiply_matrices,
    multiply_stack,
    solve_stack,
    sum_logarithms,
    transpose_matrix,
    transpose_stack,
)
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray


class BlockArguments(NamedTuple):
    """The arguments of `evaluate_block_map`. A last column holds the products with h."""

    inner: CompiledCallback
    terms: FloatArray
    level_products: FloatArray  # ΣwZZᵀ of each primary level: (q, q, levels).
    cross_products: FloatArray  # Of the primary levels and the border: (q, b + 1, levels).
    border_products: FloatArray  # (b + 1, b + 1).
    coupling: FloatArray  # Rows, columns and values of the products with the separate effects.


class SeparateArguments(NamedTuple):
    """The arguments of `evaluate_separate_map`."""

    inner: CompiledCallback
    terms: FloatArray
    precisions: FloatArray  # The data's, for each effect with the others integrated out.
    linear_terms: FloatArray
    directions: FloatArray  # Orthonormal rows, along which the diagonal is a poor approximation.
    gains: FloatArray  # The standard deviation of z along each.


@compile_kernel
def _visit_factors(
    terms: FloatArray, x: FloatArray, M: FloatArray, T: FloatArray, is_reverse: bool
) -> None:
    """Copy each term's factor from `x` into the primary `M` or the border's `T`, or add it back."""
    border_start, primary_start = len(x) - len(T), 0
    for k in range(len(terms)):
        term = read_term(terms, k)
        if term.role == PRIMARY:
            border_start -= term.column_count * term.level_count
    for k in range(len(terms)):
        term = read_term(terms, k)
        if term.role == SEPARATE:
            continue
        factor, is_primary = get_factor(term, x), term.role == PRIMARY
        matrix = M if is_primary else T
        start = primary_start if is_primary else term.effect_start - border_start
        stride = 1 if is_primary else term.level_count
        for a in range(term.column_count):
            for c in range(a + 1):
                for j in range(stride):
                    i, column = start + a * stride + j, start + c * stride + j
                    if is_reverse:
                        factor[a, c] += matrix[i, column]
                    else:
                        matrix[i, column] = factor[a, c]
        primary_start += term.column_count * is_primary


def evaluate_block_map(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """Map the border and the primary effects, which end the vector, and add the log Jacobian."""
    arguments, d = get_arguments(data), int(dimension)
    terms, G, H = get_matrix(arguments[1]), get_array_3d(arguments[2]), get_array_3d(arguments[3])
    K, coupling = get_matrix(arguments[4]).copy(), get_matrix(arguments[5])
    q, b, m = len(G), len(K) - 1, G.shape[2]
    primary_start, border_start = d - q * m, d - q * m - b
    z, gradient = carray(inputs, d), carray(outputs, d)
    x, rho = z.copy(), math.exp(z[LOG_RHO])
    M, T, p = np.zeros((q, q)), np.zeros((b, b)), b
    _visit_factors(terms, z, M, T, False)
    for k in range(len(terms)):
        term = read_term(terms, k)
        p -= term.column_count * term.level_count * (term.role == BORDER)
    for i in range(p):
        T[i, i] = 1.0
    if coupling.shape[1]:
        H = H.copy()
        for k in range(coupling.shape[1]):
            i, change = int(coupling[0, k]), coupling[2, k] * z[int(coupling[1, k])]
            if i < b:
                K[i, b] -= change
            else:
                H[(i - b) // m, b, (i - b) % m] -= change

    # Eliminate the primary levels.
    GM = transpose_stack(multiply_stack(M, G, True))
    L = multiply_stack(M, GM, True)
    factorize_stack(L)
    E = solve_stack(L, multiply_stack(M, H, True), False)
    schur, linear = np.empty((b, b)), np.empty((b, 1))
    for i in range(b):
        for k in range(i, b + 1):
            for a in range(q):
                K[i, k] -= compute_dot(E[a, i], E[a, k])
        for k in range(i, b):
            schur[i, k] = schur[k, i] = K[i, k]
        linear[i, 0] = K[i, b]

    # The border, then the primary levels given it.
    schur_T = transpose_matrix(multiply_matrices(T, schur, True))
    precision = multiply_matrices(T, schur_T, True)
    for i in range(p, b):
        precision[i, i] += 1.0
    inverse = invert_cholesky(precision)
    e = multiply_matrices(inverse, multiply_matrices(T, linear, True), False)
    y_border = e.copy()
    add_multiple(y_border.reshape(b), rho, z[border_start:primary_start])
    v_border = multiply_matrices(inverse, y_border, True)
    border = multiply_matrices(T, v_border, False).reshape(b)
    y = np.zeros((q, 1, m))
    add_multiple(y.reshape(q * m), rho, z[primary_start:])
    for a in range(q):
        for k in range(b + 1):
            add_multiple(y[a, 0], -border[k] if k < b else 1.0, E[a, k])
    v = solve_stack(L, y, True)
    primary = multiply_stack(M, v, False).reshape(q * m)
    for i in range(b):
        x[border_start + i] = border[i]
    for i in range(q * m):
        x[primary_start + i] = primary[i]

    status = invoke_callback(get_callback(arguments[0]), x, gradient, carray(value, 1))
    if status != OK:
        return status
    value[0] += (b + q * m) * z[LOG_RHO]
    M_bar, T_bar = np.zeros((q, q)), np.zeros((b, b))
    for a in range(q):
        value[0] += sum_logarithms(L[a, a]) + m * math.log(M[a, a])
        M_bar[a, a] = m / M[a, a]
    for i in range(b):
        value[0] += math.log(inverse[i, i] * T[i, i])
        T_bar[i, i] = 1 / T[i, i]

    # The same steps in reverse. A name with "bar" is a derivative of the log density.
    primary_bar = gradient[primary_start:].reshape(q, 1, m)
    add_stack_products(M_bar, primary_bar, v)
    y_bar = solve_stack(L, multiply_stack(M, primary_bar, True), False)
    border_bar = gradient[border_start:primary_start].copy().reshape(b, 1)
    for a in range(q):
        for k in range(b):
            border_bar[k, 0] -= compute_dot(E[a, k], y_bar[a, 0])
    y_border_bar = multiply_matrices(inverse, multiply_matrices(T, border_bar, True), False)
    n_bar = multiply_matrices(inverse, y_border_bar, True)
    phi = np.empty((b, b))
    for i in range(b):
        for k in range(i + 1):
            product = y_border[i, 0] * y_border_bar[k, 0] + y_border_bar[i, 0] * e[k, 0]
            phi[i, k] = phi[k, i] = -product - (i == k)
    precision_bar = multiply_matrices(
        inverse, transpose_matrix(multiply_matrices(inverse, phi, True)), True
    )
    schur_bar = multiply_matrices(
        T, transpose_matrix(multiply_matrices(T, precision_bar, False)), False
    )
    linear_bar = multiply_matrices(T, n_bar, False)
    for i in range(p, b):
        for k in range(p, i + 1):
            T_bar[i, k] += border_bar[i, 0] * v_border[k, 0] + linear[i, 0] * n_bar[k, 0]
            T_bar[i, k] += compute_dot(schur_T[i], precision_bar[k])

    E_bar = np.zeros((q, b + 1, m))
    for a in range(q):
        add_multiple(E_bar[a, b], 1.0, y_bar[a, 0])
        for i in range(b):
            add_multiple(E_bar[a, i], -border[i], y_bar[a, 0])
            add_multiple(E_bar[a, i], -linear_bar[i, 0], E[a, b])
            add_multiple(E_bar[a, b], -linear_bar[i, 0], E[a, i])
            for k in range(b):
                add_multiple(E_bar[a, i], -schur_bar[i, k], E[a, k])
    N_bar = solve_stack(L, E_bar, True)
    add_stack_products(M_bar, H, N_bar)
    level_phi = np.empty((q, q, m))
    for a in range(q):
        for c in range(a + 1):
            for j in range(m):
                level_phi[a, c, j] = -y[a, 0, j] * y_bar[c, 0, j] - (a == c)
            for k in range(b + 1):
                for j in range(m):
                    level_phi[a, c, j] -= E_bar[a, k, j] * E[c, k, j]
            for j in range(m if c < a else 0):
                level_phi[c, a, j] = level_phi[a, c, j]
    L_bar = solve_stack(L, transpose_stack(solve_stack(L, level_phi, True)), True)
    add_stack_products(M_bar, GM, L_bar)

    if coupling.shape[1]:
        H_bar = multiply_stack(M, N_bar, False)
        for k in range(coupling.shape[1]):
            i = int(coupling[0, k])
            bar = linear_bar[i, 0] if i < b else H_bar[(i - b) // m, b, (i - b) % m]
            gradient[int(coupling[1, k])] -= coupling[2, k] * bar
    flat_y_bar = y_bar.reshape(q * m)
    for i in range(b):
        gradient[border_start + i] = rho * y_border_bar[i, 0]
    for i in range(q * m):
        gradient[primary_start + i] = rho * flat_y_bar[i]
    gradient[LOG_RHO] += b + q * m + compute_dot(z[border_start:], gradient[border_start:])
    _visit_factors(terms, gradient, M_bar, T_bar, True)
    return OK


@compile_kernel
def _apply_gains(directions: FloatArray, gains: FloatArray, x: FloatArray) -> None:
    for k in range(len(gains)):
        add_multiple(x, (gains[k] - 1) * compute_dot(directions[k], x), directions[k])


def evaluate_separate_map(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """Map the separate effects, and add the log Jacobian."""
    arguments, d = get_arguments(data), int(dimension)
    terms = get_matrix(arguments[1])
    precisions, linear_terms = get_vector(arguments[2]), get_vector(arguments[3])
    directions, gains = get_matrix(arguments[4]), get_vector(arguments[5])
    x, gradient, count = carray(inputs, d).copy(), carray(outputs, d), len(precisions)
    start, rho = read_term(terms, 0).effect_start, math.exp(x[LOG_RHO])
    z, v, means, sds = (
        x[start : start + count].copy(),
        np.empty(count),
        np.zeros(count),
        np.empty(count),
    )
    _apply_gains(directions, gains, z)
    for k in range(len(terms)):
        term = read_term(terms, k)
        M, m, first = get_factor(term, x), term.level_count, term.effect_start - start
        for a in range(term.column_count):  # Each column given the earlier ones, as u = Mv.
            for i in range(first + a * m, first + (a + 1) * m):
                for c in range(a):
                    means[i] += M[a, c] * v[i - (a - c) * m]
                sds[i] = 1 / math.sqrt(M[a, a] ** -2 + precisions[i])
                pull = linear_terms[i] - precisions[i] * means[i]
                deviation = sds[i] * (sds[i] * pull + rho * z[i])
                x[start + i], v[i] = means[i] + deviation, deviation / M[a, a]

    status = invoke_callback(get_callback(arguments[0]), x, gradient, carray(value, 1))
    if status != OK:
        return status
    value[0] += count * x[LOG_RHO] + sum_logarithms(sds) + sum_logarithms(gains)
    z_bar, v_bar = gradient[start : start + count], np.zeros(count)
    for k in range(len(terms)):
        term = read_term(terms, k)
        M, m, first = get_factor(term, x), term.level_count, term.effect_start - start
        M_bar = get_factor(term, gradient)
        for a in range(term.column_count - 1, -1, -1):
            for i in range(first + a * m, first + (a + 1) * m):
                deviation_bar = z_bar[i] + v_bar[i] / M[a, a]
                pull = linear_terms[i] - precisions[i] * means[i]
                sd_bar = deviation_bar * (2 * sds[i] * pull + rho * z[i]) + 1 / sds[i]
                M_bar[a, a] += sd_bar * (sds[i] / M[a, a]) ** 3 - v_bar[i] * v[i] / M[a, a]
                mean_bar = z_bar[i] - deviation_bar * sds[i] ** 2 * precisions[i]
                for c in range(a):
                    M_bar[a, c] += mean_bar * v[i - (a - c) * m]
                    v_bar[i - (a - c) * m] += mean_bar * M[a, c]
                z_bar[i] = deviation_bar * rho * sds[i]
    gradient[LOG_RHO] += count + compute_dot(z, z_bar)
    _apply_gains(directions, gains, z_bar)
    return OK
