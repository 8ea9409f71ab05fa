"""The posterior of the latent weights, with β and σ marginalized.

A t error is a normal one with a Gamma(ν/2, ν/2) precision λ. Given all λ the model is the normal
one, so β and σ can be drawn exactly afterwards. With few residual degrees of freedom, the posterior
of β has a narrow peak at every hyperplane through p rows, which NUTS cannot enter; that of log λ is
smooth. The coordinates are log λ · √((ν+1)/2), whose spread does not shrink as ν grows, and then u
if ν is continuous. A discrete ν is marginalized too.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import carray

from jeffreys_t.numerics.linear_algebra import factorize_qr, solve_upper
from jeffreys_t.numerics.student_t import LOG_SQRT_TWO_PI
from jeffreys_t.sampling.density.callback import (
    CompiledCallback,
    check_finite,
    get_arguments,
    get_matrix,
    get_vector,
)
from jeffreys_t.sampling.density.prior_table import evaluate_log_prior, tabulate_prior
from jeffreys_t.sampling.density.target import Atoms, Rows, TargetDensity
from jeffreys_t.sampling.modes.search import Mode
from jeffreys_t.utils.interruption import iter_timed_slices
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import FloatArray

_CONSTANTS, _COLUMNS, _PRIOR_TABLE, _ATOM_VALUES, _ATOM_LOG_PROBABILITIES = range(5)
_NU_LOWER, _SIGMA_DF, _LOG_CONSTANT = range(3)
_MIN_STIRLING_ARGUMENT = 10
_INITIAL_JITTER = 0.5


@compile_kernel
def _compute_log_gamma_density(nu: float, n: int, excess: float) -> tuple[float, float]:
    """Return the log density of n values of log λ, and its derivative in ν.

    `excess` is Σ(λ − 1 − log λ). Stirling's series avoids the cancellation of lgamma at large ν.
    """
    k, remainder, derivative = nu / 2, 0.0, 0.0
    while k < _MIN_STIRLING_ARGUMENT:
        remainder += (k + 0.5) * math.log1p(1 / k) - 1
        derivative += math.log1p(1 / k) - (k + 0.5) / (k * (k + 1))
        k += 1
    x = 1 / (k * k)
    remainder += (1 / 12 - x * (1 / 360 - x * (1 / 1260 - x / 1680))) / k
    derivative -= x * (1 / 12 - x * (1 / 120 - x * (1 / 252 - x / 240)))
    value = n * (0.5 * math.log(nu / 2) - LOG_SQRT_TWO_PI - remainder) - nu / 2 * excess
    return value, (n * (1 / nu - derivative) - excess) / 2


@compile_kernel
def _factorize_weighted_rows(
    columns: FloatArray, x: FloatArray, scale: float, Q: FloatArray, R: FloatArray
) -> tuple[float, float]:
    """Factorize under the weights λ/max λ. Return log max λ and Σ(λ − 1 − log λ)."""
    log_max, excess, sqrt_weights = -math.inf, 0.0, np.empty(Q.shape[1])
    for i in range(len(sqrt_weights)):
        log_max = max(log_max, scale * x[i])
        excess += math.expm1(scale * x[i]) - scale * x[i]
    for i in range(len(sqrt_weights)):
        sqrt_weights[i] = math.exp((scale * x[i] - log_max) / 2)
    factorize_qr(columns, sqrt_weights, Q, R)
    return log_max, excess


def _evaluate_latent_density(length: int, inputs: Any, outputs: Any, value: Any, data: Any) -> int:
    arguments, x, gradient = get_arguments(data), carray(inputs, length), carray(outputs, length)
    constants, columns = get_vector(arguments[_CONSTANTS]), get_matrix(arguments[_COLUMNS])
    atom_values = get_vector(arguments[_ATOM_VALUES])
    p, n, df = len(columns) - 1, columns.shape[1], constants[_SIGMA_DF]
    is_discrete = len(atom_values) > 0
    nu = atom_values[0] if is_discrete else constants[_NU_LOWER] + math.exp(x[n])
    scale = math.sqrt(2 / (nu + 1))
    Q, R = np.empty((p + 1, n)), np.empty((p + 1, p + 1))
    log_max, excess = _factorize_weighted_rows(columns, x, scale, Q, R)

    if is_discrete:
        log_probabilities = get_vector(arguments[_ATOM_LOG_PROBABILITIES])
        total, mean_nu, dlogp_dnu, log_prior, dprior_du = -math.inf, 0.0, 0.0, 0.0, 0.0
        for k in range(len(atom_values)):
            term = log_probabilities[k] + _compute_log_gamma_density(atom_values[k], n, excess)[0]
            total = np.logaddexp(total, term)
            mean_nu += (atom_values[k] - mean_nu) * math.exp(term - total)
    else:
        mean_nu, (total, dlogp_dnu) = nu, _compute_log_gamma_density(nu, n, excess)
        log_prior, dprior_du = evaluate_log_prior(get_matrix(arguments[_PRIOR_TABLE]), x[n])
    total += log_prior + constants[_LOG_CONSTANT] + n * math.log(scale) - (p + df) * log_max / 2
    for j in range(p + 1):
        total -= (df if j == p else 1.0) * math.log(abs(R[j, j]))

    dlogp_dlog_scale = float(n)
    for i in range(n):
        score = 1 - mean_nu * math.expm1(scale * x[i]) - df * Q[p, i] ** 2
        for j in range(p):
            score -= Q[j, i] ** 2
        total += scale * x[i] / 2
        gradient[i] = scale * score / 2
        dlogp_dlog_scale += gradient[i] * x[i]
    if not is_discrete:
        gradient[n] = dprior_du + (dlogp_dnu - dlogp_dlog_scale / (2 * (nu + 1))) * math.exp(x[n])
    value[0] = total
    return check_finite(total, gradient)


@compile_kernel
def _draw_conditional_positions(
    columns: FloatArray,
    xs: FloatArray,
    nu: FloatArray,
    atoms: Atoms,
    normal_draws: FloatArray,
    chi_draws: FloatArray,
    gumbel_draws: FloatArray,
) -> FloatArray:
    """Return (θ, log σ, u) given each row of `xs`. u is set only if ν is discrete."""
    p, n = len(columns) - 1, columns.shape[1]
    Q, R, positions = np.empty((p + 1, n)), np.empty((p + 1, p + 1)), np.empty((len(xs), p + 2))
    for i in range(len(xs)):
        log_max, excess = _factorize_weighted_rows(columns, xs[i], math.sqrt(2 / (nu[i] + 1)), Q, R)
        sigma, best = abs(R[p, p]) / chi_draws[i], -math.inf
        for j in range(p):
            positions[i, j] = R[j, p] + sigma * normal_draws[i, j]
        solve_upper(R, positions[i, :p])
        positions[i, p] = math.log(sigma) + log_max / 2
        for k in range(len(atoms.values)):
            log_density = _compute_log_gamma_density(atoms.values[k], n, excess)[0]
            term = atoms.log_probabilities[k] + log_density + gumbel_draws[i, k]
            if term > best:
                best, positions[i, p + 1] = term, math.log(atoms.values[k])
    return positions


@dataclass(frozen=True, eq=False)
class LatentWeightPosterior:
    """An alternative to `TransformedPosterior`, for one mode of a normal scale mixture."""

    mode: Mode

    @property
    def target(self) -> TargetDensity:
        return self.mode.target

    @cached_property
    def _rows(self) -> Rows:
        return self.target.whiten_rows(slice(None))

    @cached_property
    def density(self) -> CompiledCallback:
        target = self.target
        arguments = (
            np.array([target.nu_lower, target.spec.sigma_df, target.log_normal_constant]),
            self._rows.columns,
            tabulate_prior(target.spec.prior, target.nu_lower),
            *target.compiled_atoms,
        )
        dimension = target.observations.n + (not target.atoms)
        return CompiledCallback(_evaluate_latent_density, dimension, arguments)

    @property
    def evaluation_cost(self) -> float:
        """The approximate number of operations in one evaluation of `density`."""
        n, p = self.target.observations.n, self.target.p
        return 500 + 150 * len(self.target.compiled_atoms.values) + 50 * n + p * p * (15 + n / 3)

    def draw_initial_position(self, rng: np.random.Generator) -> FloatArray:
        target, position = self.target, self.mode.position
        u = position[target.layout.u]
        x = np.log(target.compute_latent_weights(position, self._rows))
        x = np.append(x * np.sqrt((self._compute_scaling_nu(u) + 1) / 2), u)
        d = self.density.dimension
        return x[:d] + rng.uniform(-_INITIAL_JITTER, _INITIAL_JITTER, d)

    def map_to_positions(
        self, zs: FloatArray, rng: np.random.Generator
    ) -> tuple[FloatArray, tuple[float, ...]]:
        """Draw a position of `target` given each row of `zs`; return them and the mode's mass."""
        target, atoms = self.target, self.target.compiled_atoms
        columns, nu = self._rows.columns, self._compute_scaling_nu(zs[:, -1])
        variates = (
            rng.standard_normal((len(zs), target.p)),
            np.sqrt(rng.chisquare(target.spec.sigma_df, len(zs))),
            rng.gumbel(size=(len(zs), len(atoms.values))),
        )
        positions = np.empty((len(zs), target.layout.dimension))
        for rows in iter_timed_slices(len(zs)):
            positions[rows] = _draw_conditional_positions(
                columns, zs[rows], nu[rows], atoms, *(each[rows] for each in variates)
            )
        if not target.atoms:
            positions[:, target.layout.u] = zs[:, -1]
        return positions, (1.0,)

    def _compute_scaling_nu(self, u: Any) -> FloatArray:
        """Return the ν that scales log λ, which for a discrete ν is its least value."""
        atoms = self.target.atoms
        return np.full_like(u, atoms.values[0]) if atoms else self.target.nu_lower + np.exp(u)
