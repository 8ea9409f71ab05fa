"""The transport map from standard normal variables z to the coefficients and group effects ξ.

Each row's log likelihood is approximated by (hη − wη²/2)/ρ² in its linear predictor η, with w and h
frozen. Given the hyperparameters ξ is then normal, with a precision P/ρ² = CCᵀ/ρ², and the map is
ξ = mean + ρC⁻ᵀz. It is non-centered where the data are weak and centered where they are strong,
level by level. Its Jacobian is kept, so the approximation affects only the speed.

P is block-arrow: a small block for each level of the largest factor, and a dense border for β and
the small factors. Other large factors are mapped first, with a diagonal and a low-rank term, and
the rest is conditional on them.

The map of the border and the primary levels is block Cholesky elimination in the non-centered
effects v, where a level's effects are Mv and the border's are Tv. With G, H and K for the data's
products within a level, across, and within the border, its steps are:

    level        LLᵀ = I + MᵀGM,  E = L⁻¹MᵀH
    eliminate    [S s] = K − ΣEᵀE
    border       CCᵀ = I + TᵀST,  e = C⁻¹Tᵀs,  y = e + ρz,  v = C⁻ᵀy     (I is 0 for β)
    level        y = ρz + E·(−border effects, 1),  v = L⁻ᵀy

The gradient takes the same steps in reverse. A name with "bar" is the derivative of the log density
in that value, or twice the derivative for a symmetric matrix.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import (
    add_multiple,
    add_stack_products,
    compute_dot,
    factorize_stack,
    invert_cholesky,
    multiply_matrices,
    multiply_stack,
    solve_stack,
    sum_logarithms,
    transpose_matrix,
    transpose_stack,
)
from jeffreys_t.sampling.density.callback import (
    OK,
    CompiledCallback,
    enumerate_fields,
    get_arguments,
    get_array_3d,
    get_callback,
    get_matrix,
    get_vector,
    invoke_callback,
)
from jeffreys_t.sampling.groups.layout import PRIMARY, SEPARATE, get_factor, read_term
from jeffreys_t.utils.jit import compile_inline, compile_kernel
from jeffreys_t.utils.typing import FloatArray


class BlockArguments(NamedTuple):
    """The arguments of `evaluate_block_map`. The last column of H and K holds products with h."""

    inner: CompiledCallback
    sizes: FloatArray  # They are the index of log ρ and the length of β.
    terms: FloatArray
    level_products: FloatArray  # G has the shape (q, q, levels).
    cross_products: FloatArray  # H has the shape (q, b + 1, levels).
    border_products: FloatArray  # K has the shape (b, b + 1).
    coupling: FloatArray  # It lists the row, column and value of each separate effect's products.


class SeparateArguments(NamedTuple):
    """The arguments of `evaluate_separate_map`."""

    inner: CompiledCallback
    rho_index: FloatArray
    terms: FloatArray
    precisions: FloatArray  # The data give each effect this one, with the others integrated out.
    linear_terms: FloatArray
    directions: FloatArray  # The diagonal is a poor approximation along these orthonormal rows.
    gains: FloatArray  # z has these standard deviations along them.


_BLOCK_SLOTS = enumerate_fields(BlockArguments)
_SEPARATE_SLOTS = enumerate_fields(SeparateArguments)


class _BorderSolution(NamedTuple):
    """The border's effects, and the intermediate values that their gradient needs."""

    linear: FloatArray
    schur_T: FloatArray
    inverse_cholesky: FloatArray
    e: FloatArray
    y: FloatArray
    v: FloatArray
    effects: FloatArray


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


@compile_inline
def _condition_on_separate_effects(
    coupling: FloatArray, z: FloatArray, H: FloatArray, K: FloatArray
) -> None:
    """Subtract the products with the separate effects in `z` from the last column of H and K."""
    b, m = len(K), H.shape[2]
    for k in range(coupling.shape[1]):
        i, change = int(coupling[0, k]), coupling[2, k] * z[int(coupling[1, k])]
        if i < b:
            K[i, b] -= change
        else:
            H[(i - b) // m, b, (i - b) % m] -= change


@compile_inline
def _eliminate_levels(K: FloatArray, E: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the Schur complement S and its linear term s."""
    b = len(K)
    schur, linear = np.empty((b, b)), np.empty((b, 1))
    for i in range(b):
        for k in range(i, b + 1):
            entry = K[i, k]
            for a in range(len(E)):
                entry -= compute_dot(E[a, i], E[a, k])
            if k < b:
                schur[i, k] = schur[k, i] = entry
            else:
                linear[i, 0] = entry
    return schur, linear


@compile_inline
def _solve_border(
    T: FloatArray, p: int, schur: FloatArray, linear: FloatArray, rho: float, z: FloatArray
) -> _BorderSolution:
    """Map the border's `z`. Its first `p` entries are those of β, whose prior is flat."""
    schur_T = transpose_matrix(multiply_matrices(T, schur, True))
    precision = multiply_matrices(T, schur_T, True)
    for i in range(p, len(T)):
        precision[i, i] += 1.0
    inverse = invert_cholesky(precision)
    e = multiply_matrices(inverse, multiply_matrices(T, linear, True), False)
    y = e.copy()
    add_multiple(y.reshape(len(T)), rho, z)
    v = multiply_matrices(inverse, y, True)
    effects = multiply_matrices(T, v, False).reshape(len(T))
    return _BorderSolution(linear, schur_T, inverse, e, y, v, effects)


@compile_inline
def _condition_levels_on_border(
    E: FloatArray, border_effects: FloatArray, rho: float, z: FloatArray
) -> FloatArray:
    """Return the y of every primary level, from their `z`."""
    q, b = len(E), len(border_effects)
    y = np.zeros((q, 1, E.shape[2]))
    add_multiple(y.reshape(len(z)), rho, z)
    for a in range(q):
        for k in range(b + 1):
            add_multiple(y[a, 0], -border_effects[k] if k < b else 1.0, E[a, k])
    return y


@compile_inline
def _compute_log_determinant(
    M: FloatArray, L: FloatArray, T: FloatArray, inverse_cholesky: FloatArray
) -> tuple[float, FloatArray, FloatArray]:
    """Return the map's log determinant at ρ = 1, and its derivatives in M and T at fixed L, C."""
    total, level_count = 0.0, L.shape[2]
    M_bar, T_bar = np.zeros(M.shape), np.zeros(T.shape)
    for a in range(len(M)):
        total += sum_logarithms(L[a, a]) + level_count * math.log(M[a, a])
        M_bar[a, a] = level_count / M[a, a]
    for i in range(len(T)):
        total += math.log(inverse_cholesky[i, i] * T[i, i])
        T_bar[i, i] = 1 / T[i, i]
    return total, M_bar, T_bar


@compile_inline
def _reverse_border_solution(
    T: FloatArray, p: int, border: _BorderSolution, effects_bar: FloatArray, T_bar: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the derivatives in the border's y, in S and in s, and add to `T_bar`."""
    b, inverse = len(T), border.inverse_cholesky
    y_bar = multiply_matrices(inverse, multiply_matrices(T, effects_bar, True), False)
    right_side_bar = multiply_matrices(inverse, y_bar, True)

    # The derivative in CCᵀ is C⁻ᵀΦC⁻¹, where Φ mirrors the lower triangle of CᵀC̄.
    phi = np.empty((b, b))
    for i in range(b):
        for k in range(i + 1):
            product = border.y[i, 0] * y_bar[k, 0] + y_bar[i, 0] * border.e[k, 0]
            phi[i, k] = phi[k, i] = -product - (i == k)
    phi_inverse = transpose_matrix(multiply_matrices(inverse, phi, True))
    precision_bar = multiply_matrices(inverse, phi_inverse, True)

    for i in range(p, b):
        for k in range(p, i + 1):
            T_bar[i, k] += effects_bar[i, 0] * border.v[k, 0]
            T_bar[i, k] += border.linear[i, 0] * right_side_bar[k, 0]
            T_bar[i, k] += compute_dot(border.schur_T[i], precision_bar[k])
    precision_bar_T = transpose_matrix(multiply_matrices(T, precision_bar, False))
    schur_bar = multiply_matrices(T, precision_bar_T, False)
    return y_bar, schur_bar, multiply_matrices(T, right_side_bar, False)


@compile_inline
def _reverse_elimination(
    E: FloatArray,
    border_effects: FloatArray,
    y_bar: FloatArray,
    schur_bar: FloatArray,
    linear_bar: FloatArray,
) -> FloatArray:
    """Return the derivative in E, through the levels' y and through S and s."""
    E_bar, b = np.zeros(E.shape), len(border_effects)
    for a in range(len(E)):
        add_multiple(E_bar[a, b], 1.0, y_bar[a, 0])
        for i in range(b):
            add_multiple(E_bar[a, i], -border_effects[i], y_bar[a, 0])
            add_multiple(E_bar[a, i], -linear_bar[i, 0], E[a, b])
            add_multiple(E_bar[a, b], -linear_bar[i, 0], E[a, i])
            for k in range(b):
                add_multiple(E_bar[a, i], -schur_bar[i, k], E[a, k])
    return E_bar


@compile_inline
def _reverse_level_factorization(
    L: FloatArray, E: FloatArray, y: FloatArray, E_bar: FloatArray, y_bar: FloatArray
) -> FloatArray:
    """Return the derivative in each level's LLᵀ, which is L⁻ᵀΦL⁻¹ as for the border."""
    q, column_count, m = E.shape
    phi = np.empty((q, q, m))
    for a in range(q):
        for c in range(a + 1):
            for j in range(m):
                phi[a, c, j] = -y[a, 0, j] * y_bar[c, 0, j] - (a == c)
            for k in range(column_count):
                for j in range(m):
                    phi[a, c, j] -= E_bar[a, k, j] * E[c, k, j]
            for j in range(m if c < a else 0):
                phi[c, a, j] = phi[a, c, j]
    return solve_stack(L, transpose_stack(solve_stack(L, phi, True)), True)


@compile_inline
def _reverse_conditioning(
    coupling: FloatArray, H_bar: FloatArray, linear_bar: FloatArray, gradient: FloatArray
) -> None:
    """Add the derivatives in the separate effects, through H and K, to `gradient`."""
    b, m = len(linear_bar), H_bar.shape[2]
    for k in range(coupling.shape[1]):
        i = int(coupling[0, k])
        bar = linear_bar[i, 0] if i < b else H_bar[(i - b) // m, b, (i - b) % m]
        gradient[int(coupling[1, k])] -= coupling[2, k] * bar


@compile_kernel
def _write_multiple(out: FloatArray, factor: float, x: FloatArray) -> None:
    for i in range(len(x)):
        out[i] = factor * x[i]


def evaluate_block_map(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """Map the border and the primary effects, which end the vector, and add the log Jacobian."""
    arguments, d = get_arguments(data), int(dimension)
    sizes = get_vector(arguments[_BLOCK_SLOTS.sizes])
    terms = get_matrix(arguments[_BLOCK_SLOTS.terms])
    G = get_array_3d(arguments[_BLOCK_SLOTS.level_products])
    H = get_array_3d(arguments[_BLOCK_SLOTS.cross_products])
    K = get_matrix(arguments[_BLOCK_SLOTS.border_products])
    coupling = get_matrix(arguments[_BLOCK_SLOTS.coupling])
    rho_index, p, q, b, m = int(sizes[0]), int(sizes[1]), len(G), len(K), G.shape[2]
    primary_start, border_start = d - q * m, d - q * m - b
    z, gradient = carray(inputs, d), carray(outputs, d)
    rho, M, T = math.exp(z[rho_index]), np.zeros((q, q)), np.zeros((b, b))
    _visit_factors(terms, z, M, T, False)
    for i in range(p):
        T[i, i] = 1.0
    if coupling.shape[1]:
        H, K = H.copy(), K.copy()
        _condition_on_separate_effects(coupling, z, H, K)

    # The forward steps give the vector x.
    GM = transpose_stack(multiply_stack(M, G, True))
    L = multiply_stack(M, GM, True)
    factorize_stack(L)
    E = solve_stack(L, multiply_stack(M, H, True), False)
    schur, linear = _eliminate_levels(K, E)
    border = _solve_border(T, p, schur, linear, rho, z[border_start:primary_start])
    y = _condition_levels_on_border(E, border.effects, rho, z[primary_start:])
    v = solve_stack(L, y, True)
    x = z.copy()
    _write_multiple(x[border_start:], 1.0, border.effects)
    _write_multiple(x[primary_start:], 1.0, multiply_stack(M, v, False).reshape(q * m))

    inner = get_callback(arguments[_BLOCK_SLOTS.inner])
    status = invoke_callback(inner, x, gradient, carray(value, 1))
    if status != OK:
        return status
    log_determinant, M_bar, T_bar = _compute_log_determinant(M, L, T, border.inverse_cholesky)
    value[0] += log_determinant + (b + q * m) * z[rho_index]

    # The reverse steps pass through the levels' effects, the border, and the elimination.
    primary_bar = gradient[primary_start:].reshape(q, 1, m)
    add_stack_products(M_bar, primary_bar, v)
    y_bar = solve_stack(L, multiply_stack(M, primary_bar, True), False)
    border_bar = gradient[border_start:primary_start].copy().reshape(b, 1)
    for a in range(q):
        for k in range(b):
            border_bar[k, 0] -= compute_dot(E[a, k], y_bar[a, 0])
    border_y_bar, schur_bar, linear_bar = _reverse_border_solution(T, p, border, border_bar, T_bar)
    E_bar = _reverse_elimination(E, border.effects, y_bar, schur_bar, linear_bar)
    MH_bar = solve_stack(L, E_bar, True)
    add_stack_products(M_bar, H, MH_bar)
    add_stack_products(M_bar, GM, _reverse_level_factorization(L, E, y, E_bar, y_bar))
    if coupling.shape[1]:
        _reverse_conditioning(coupling, multiply_stack(M, MH_bar, False), linear_bar, gradient)

    _write_multiple(gradient[border_start:], rho, border_y_bar.reshape(b))
    _write_multiple(gradient[primary_start:], rho, y_bar.reshape(q * m))
    gradient[rho_index] += b + q * m + compute_dot(z[border_start:], gradient[border_start:])
    _visit_factors(terms, gradient, M_bar, T_bar, True)
    return OK


@compile_kernel
def _apply_gains(directions: FloatArray, gains: FloatArray, x: FloatArray) -> None:
    for k in range(len(gains)):
        add_multiple(x, (gains[k] - 1) * compute_dot(directions[k], x), directions[k])


class _SeparateState(NamedTuple):
    """The inputs and intermediate values of the separate map, with an entry for each effect."""

    precisions: FloatArray
    linear_terms: FloatArray
    z: FloatArray
    v: FloatArray
    prior_means: FloatArray  # They are conditional on the level's earlier columns.
    sds: FloatArray


@compile_inline
def _map_separate_effects(
    terms: FloatArray, state: _SeparateState, rho: float, x: FloatArray
) -> None:
    """Write the effects Mv to `x`, each column given the earlier ones, and fill `state`."""
    precisions, linear_terms, z, v, prior_means, sds = state
    start = read_term(terms, 0).effect_start
    for k in range(len(terms)):
        term = read_term(terms, k)
        M, m, first = get_factor(term, x), term.level_count, term.effect_start - start
        for a in range(term.column_count):
            for i in range(first + a * m, first + (a + 1) * m):
                for c in range(a):
                    prior_means[i] += M[a, c] * v[i - (a - c) * m]
                sds[i] = 1 / math.sqrt(M[a, a] ** -2 + precisions[i])
                score = linear_terms[i] - precisions[i] * prior_means[i]
                deviation = sds[i] * (sds[i] * score + rho * z[i])
                x[start + i], v[i] = prior_means[i] + deviation, deviation / M[a, a]


@compile_inline
def _reverse_separate_effects(
    terms: FloatArray, state: _SeparateState, rho: float, x: FloatArray, gradient: FloatArray
) -> None:
    """Replace the effects' derivatives in `gradient` by those in z, and add those in each M."""
    precisions, linear_terms, z, v, prior_means, sds = state
    start = read_term(terms, 0).effect_start
    z_bar, v_bar = gradient[start:], np.zeros(len(v))
    for k in range(len(terms)):
        term = read_term(terms, k)
        M, m, first = get_factor(term, x), term.level_count, term.effect_start - start
        M_bar = get_factor(term, gradient)
        for a in range(term.column_count - 1, -1, -1):
            for i in range(first + a * m, first + (a + 1) * m):
                deviation_bar = z_bar[i] + v_bar[i] / M[a, a]
                score = linear_terms[i] - precisions[i] * prior_means[i]
                sd_bar = deviation_bar * (2 * sds[i] * score + rho * z[i]) + 1 / sds[i]
                M_bar[a, a] += sd_bar * (sds[i] / M[a, a]) ** 3 - v_bar[i] * v[i] / M[a, a]
                mean_bar = z_bar[i] - deviation_bar * sds[i] ** 2 * precisions[i]
                for c in range(a):
                    M_bar[a, c] += mean_bar * v[i - (a - c) * m]
                    v_bar[i - (a - c) * m] += mean_bar * M[a, c]
                z_bar[i] = deviation_bar * rho * sds[i]


def evaluate_separate_map(dimension: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    """Map the separate effects, and add the log Jacobian."""
    arguments, d = get_arguments(data), int(dimension)
    rho_index = int(get_vector(arguments[_SEPARATE_SLOTS.rho_index])[0])
    terms = get_matrix(arguments[_SEPARATE_SLOTS.terms])
    precisions = get_vector(arguments[_SEPARATE_SLOTS.precisions])
    linear_terms = get_vector(arguments[_SEPARATE_SLOTS.linear_terms])
    directions = get_matrix(arguments[_SEPARATE_SLOTS.directions])
    gains = get_vector(arguments[_SEPARATE_SLOTS.gains])
    x, gradient, count = carray(inputs, d).copy(), carray(outputs, d), len(precisions)
    start, rho = read_term(terms, 0).effect_start, math.exp(x[rho_index])
    z = x[start : start + count].copy()
    _apply_gains(directions, gains, z)
    v, prior_means, sds = np.empty(count), np.zeros(count), np.empty(count)
    state = _SeparateState(precisions, linear_terms, z, v, prior_means, sds)
    _map_separate_effects(terms, state, rho, x)

    inner = get_callback(arguments[_SEPARATE_SLOTS.inner])
    status = invoke_callback(inner, x, gradient, carray(value, 1))
    if status != OK:
        return status
    value[0] += count * x[rho_index] + sum_logarithms(sds) + sum_logarithms(gains)
    _reverse_separate_effects(terms, state, rho, x, gradient)
    z_bar = gradient[start : start + count]
    gradient[rho_index] += count + compute_dot(z, z_bar)
    _apply_gains(directions, gains, z_bar)
    return OK
