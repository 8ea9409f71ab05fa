"""The Laplace approximation at a mode, given ν."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr

from jeffreys_t.numerics.least_squares import invert_upper
from jeffreys_t.sampling.density.target import TargetDensity
from jeffreys_t.sampling.modes.lbfgs import estimate_skew_variance
from jeffreys_t.sampling.modes.subsample import QRFactors, Subsample
from jeffreys_t.utils.typing import FloatArray

_HIGH_LEVERAGE = 0.2
_MAX_HEAVY_TAILED_NU, _MIN_TAIL_DF = 30, 0.7
_MIN_CURVATURE, _MAX_CURVATURE = 0.1, 1e6  # The unit is the initial approximation's curvature.
_TIE_BREAK_WEIGHT = 0.1


@dataclass(frozen=True)
class ModeApproximation:
    """`factor` times its transpose approximates the covariance of all coordinates but u.

    `factor` is upper triangular outside the block of θ. Along its column j < p, the posterior is
    like sinh(t·z)/t for a standard normal z and t = `tail_parameters[j]`, and the logarithm of
    its scale has the gradient `scale_loadings[j]` in the auxiliary coordinates.
    """

    factor: FloatArray
    tail_parameters: FloatArray
    scale_loadings: FloatArray


def approximate_mode(
    subsample: Subsample, position: FloatArray, curvature: QRFactors
) -> ModeApproximation:
    """Start from the Fisher information, and correct it by differences of the gradient."""
    target, (Q, R) = subsample.target, curvature
    layout, p, n = target.layout, target.p, target.observations.n
    nu, skew = target.compute_nu(position), target.compute_skew(position)
    rotation, tail_parameters = _find_heavy_tailed_directions(Q[:p], nu)
    if layout.slope_count:
        free = rotation[:, np.count_nonzero(tail_parameters) :]
        free[:] = free @ _find_scale_directions(free.T @ Q[:p], subsample.rows.scale_columns)
    factor = np.eye(layout.u) * math.sqrt((1 + 3 / nu) / (2 * n))
    factor[:p, :p] = invert_upper(R[:p, :p]) @ rotation * target.compute_theta_scale(position)
    factor[layout.skew, layout.skew] = math.sqrt(estimate_skew_variance(float(n), nu, skew))
    # The initial factor omits the correlation of θ with α, which one correction underestimates.
    for _ in range(1 + layout.has_skew):
        factor = _correct_factor(target, position, factor)

    loadings = np.zeros((p, layout.log_sigma))
    if layout.slope_count:
        information = np.square((R[:p, :p] @ factor[:p, :p]).T @ Q[:p])
        information /= information.sum(axis=1, keepdims=True)
        loadings[:, layout.scale_slopes] = information @ subsample.rows.scale_columns.T
    loadings[:, layout.skew] = -skew * (1 - skew**2) / (1 - skew**2 + target.min_skew_variance)
    return ModeApproximation(factor, tail_parameters, loadings[:, layout.auxiliary].copy())


def _correct_factor(target: TargetDensity, position: FloatArray, factor: FloatArray) -> FloatArray:
    """Whiten `factor` by the average curvature over one standard deviation.

    That describes a mode with narrow ridges better than the curvature at its maximum.
    """
    d = len(factor)
    steps = np.column_stack([factor.T, np.zeros(d)])
    _, gradients = target.density(position + np.vstack([-steps, steps]))
    with np.errstate(invalid="ignore", over="ignore"):  # A step may overflow the density.
        curvature = np.nan_to_num(
            (gradients[:d] - gradients[d:])[:, :d] @ factor / 4, posinf=0, neginf=0
        )
    eigenvalues, axes = np.linalg.eigh(curvature + curvature.T)
    # Censored rows may hold almost no information, which their weights do not show.
    lowest = min(_MIN_CURVATURE, 1 / target.observations.n if target.has_intervals else math.inf)
    upper = np.linalg.cholesky((axes * eigenvalues.clip(lowest, _MAX_CURVATURE)) @ axes.T).T
    return factor @ invert_upper(upper)


def _find_heavy_tailed_directions(Q: FloatArray, nu: float) -> tuple[FloatArray, FloatArray]:
    """Return a rotation that puts first the directions that few rows constrain, and their tails.

    If d rows do so, the tail is that of a t with d(ν + 1) − 1 degrees of freedom, and d is about
    the inverse of their leverage.
    """
    is_high, tail_parameters = np.square(Q).sum(axis=0) > _HIGH_LEVERAGE, np.zeros(len(Q))
    if not is_high.any() or nu > _MAX_HEAVY_TAILED_NU:
        return np.eye(len(Q)), tail_parameters
    rotation, R, _ = qr(Q[:, is_high], pivoting=True, check_finite=False)
    leverages = np.diag(R) ** 2
    df = (nu + 1) / leverages[leverages > _HIGH_LEVERAGE] - 1
    tail_parameters[: len(df)] = np.sqrt(1.5 / df.clip(min=_MIN_TAIL_DF))
    return rotation, tail_parameters


def _find_scale_directions(Q: FloatArray, scale_columns: FloatArray) -> FloatArray:
    """Return a rotation under which the slopes rescale each direction of θ almost separately.

    It is exact where each level of a factor has its own mean and scale. The most sensitive
    directions come first, and a generic combination separates levels of equal size.
    """
    derivatives = np.array([(Q * column) @ Q.T for column in scale_columns])
    weights = _TIE_BREAK_WEIGHT * np.random.default_rng(0).standard_normal(len(derivatives))
    sensitivity = (derivatives @ derivatives).sum(axis=0) + np.tensordot(weights, derivatives, 1)
    return np.linalg.eigh(-sensitivity)[1]
