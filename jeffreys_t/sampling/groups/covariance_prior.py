"""The compiled priors of the group effects and of their covariances.

A term's covariance relative to σ² is Ψ = LLᵀ with L = M(1 + 1/ν), and its prior is
|Ψ|^(−1/2)·|I + Ψ|^(1/2 − q).
"""

import math

from jeffreys_t.numerics.linear_algebra import add_multiple, compute_dot
from jeffreys_t.sampling.groups.layout import LOG_RHO, NU_EXCESS, get_factor, read_term
from jeffreys_t.sampling.groups.small_matrices import (
    invert_cholesky,
    invert_lower,
    multiply_matrices,
    transpose_matrix,
)
from jeffreys_t.utils.jit import compile_internal
from jeffreys_t.utils.typing import FloatArray


@compile_internal
def add_log_priors(
    terms: FloatArray, nu_offset: float, x: FloatArray, gradient: FloatArray
) -> float:
    """Return the log prior of every term's M and effects, and add its gradient to `gradient`."""
    nu_excess, precision = math.exp(x[NU_EXCESS]), math.exp(-2 * x[LOG_RHO])
    nu, total = nu_offset + nu_excess, 0.0
    ratio, dlogp_dlog_ratio = 1 + 1 / nu, 0.0
    for k in range(len(terms)):
        term = read_term(terms, k)
        q, m = term.column_count, term.level_count
        M, M_bar = get_factor(term, x), get_factor(term, gradient)
        effects = x[term.effect_start : term.effect_start + q * m].reshape(q, m)
        inverse = invert_lower(M)
        v = multiply_matrices(inverse, effects, False)
        scores = multiply_matrices(inverse, v, True)
        squares = precision * compute_dot(v.reshape(q * m), v.reshape(q * m))
        total -= squares / 2 + q * m * x[LOG_RHO]
        gradient[LOG_RHO] += squares - q * m
        add_multiple(gradient[term.effect_start :], -precision, scores.reshape(q * m))

        shifted = multiply_matrices(M, transpose_matrix(M), False)  # (I + Ψ)/ratio².
        for a in range(q):
            shifted[a, a] += ratio**-2
        root = invert_cholesky(shifted)
        solved = multiply_matrices(root, multiply_matrices(root, M, False), True)
        for a in range(q):
            power = q - a - 1
            total += (power - m) * math.log(M[a, a])
            total += q * math.log(ratio) - (1 - 2 * q) * math.log(root[a, a] / ratio)
            M_bar[a, a] += (power - m) / M[a, a]
            dlogp_dlog_ratio += q
            for c in range(a + 1):
                M_bar[a, c] += precision * compute_dot(scores[a], v[c]) + (1 - 2 * q) * solved[a, c]
                dlogp_dlog_ratio += (1 - 2 * q) * solved[a, c] * M[a, c]
    gradient[NU_EXCESS] -= dlogp_dlog_ratio * nu_excess / nu / (nu + 1)
    return total
