"""The default prior on the covariance of a term's group effects."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pymc.pytensorf import constant_fold

from jeffreys_t.distributions import small_matrices as sm
from jeffreys_t.distributions.improper import ImproperRV
from jeffreys_t.specification.group_terms import GroupTerm
from jeffreys_t.utils.typing import FloatArray

_MAX_UNROLLED_SIZE = 3  # A larger Cholesky factorization compiles faster as one LAPACK call.


class GroupCovarianceRV(ImproperRV):
    """Parameters σ, the whitening R, and the initial value of RΣRᵀ/σ², as in `improper`."""

    name = "GroupCovariance"
    signature = "(),(q,q),(q,q)->(q,q)"
    _print_name = (name, rf"\operatorname{{{name}}}")
    improper_priors = "its GroupCovariance prior is"


def _read_whitening(whitening: Any) -> FloatArray:
    """Return the value of the constant R, which PyMC may have wrapped in further operations."""
    return np.asarray(constant_fold([whitening])[0])


def _whiten_covariance(covariance: Any, whitening: FloatArray) -> sm.Matrix:
    product = sm.multiply_matrices(whitening.tolist(), sm.split_matrix(covariance, len(whitening)))
    return sm.multiply_matrices(product, whitening.T.tolist())


def _sum_log_eigenvalue_pairs(matrix: sm.Matrix) -> Any:
    """Return Σ_{i<j} log(λᵢ + λⱼ) for the eigenvalues λ of the symmetric `matrix`.

    These sums are the eigenvalues of the second additive compound matrix. Its determinant is
    differentiable where two λ are equal, unlike an eigendecomposition.
    """
    if len(matrix) == 1:
        return 0.0
    c, d = np.triu_indices(len(matrix), 1)
    a, b, A = c[:, None], d[:, None], sm.stack_matrix(matrix)
    compound = A[a, c] * (b == d) + A[b, d] * (a == c) - A[a, d] * (b == c) - A[b, c] * (a == d)
    if len(c) <= _MAX_UNROLLED_SIZE:
        return 2 * sm.sum_log_diagonal(sm.factorize_cholesky(sm.split_matrix(compound, len(c))))
    return 2 * pt.log(pt.linalg.cholesky(compound).diagonal()).sum()


class GroupCovariance(pm.Continuous):
    """The default prior of `fit` on the q×q covariance Σ of one term's group effects.

    With RᵀR = Σᵢ weightᵢ·zᵢzᵢᵀ/m for m levels, Ψ = RΣRᵀ/σ² has the density
    |Ψ|^(−1/2)·|I + Ψ|^(−1/2) / Π_{i<j} (λᵢ + λⱼ), where λ are its eigenvalues. It is invariant to
    the units of the response and to any linear recoding of the covariates z. It is improper, so it
    has no draws: run `check_model`.

    Parameters
    ----------
    sigma : tensor_like of float
        The scale of the errors; under a scale model, its geometric mean over the observations.
    levels : array_like
        The level of each observation.
    covariates : array_like, optional
        z, of shape (n, q), with a column of ones for an intercept. By default, that column alone.
    weights : array_like, optional
        The precision weight of each observation.

    Examples
    --------
    >>> with pm.Model():
    ...     sigma = pm.HalfNormal("sigma")
    ...     covariance = GroupCovariance("covariance", sigma, levels=[0, 0, 1, 1, 2, 2])
    ...     effects = pm.MvNormal("effects", 0, covariance, shape=(3, 1))
    """

    rv_op = GroupCovarianceRV()

    @classmethod
    def dist(
        cls, sigma: Any, levels: Any, covariates: Any = None, weights: Any = None, **options: Any
    ) -> Any:
        whitening = _compute_whitening(levels, covariates, weights)
        return super().dist([_as_scale(sigma), whitening, np.eye(len(whitening))], **options)

    def support_point(rv: Any, size: Any, sigma: Any, whitening: Any, start: Any) -> Any:
        inverse = np.linalg.inv(_read_whitening(whitening))
        return sigma**2 * (inverse @ start @ inverse.T)

    def logp(value: Any, sigma: Any, whitening: Any, start: Any) -> Any:
        R = _read_whitening(whitening)
        q, relative = len(R), [[x / sigma**2 for x in row] for row in _whiten_covariance(value, R)]
        logp = (
            -sm.sum_log_diagonal(sm.factorize_cholesky(sm.add_identity(relative)))
            - sm.sum_log_diagonal(sm.factorize_cholesky(relative))
            - _sum_log_eigenvalue_pairs(relative)
            + (q + 1) * (np.log(R.diagonal()).sum() - q * pt.log(sigma))
        )
        return check_parameters(pt.where(pt.isnan(logp), -np.inf, logp), sigma > 0, msg="sigma > 0")


class WhitenedGroupCovariance(pm.Continuous):
    """`GroupCovariance` for whitened covariates, where R = I, with the initial Σ/σ² `start`."""

    rv_op = GroupCovariance.rv_op

    @classmethod
    def dist(cls, sigma: Any, start: FloatArray, **options: Any) -> Any:
        return super().dist([_as_scale(sigma), np.eye(len(start)), start], **options)


def _as_scale(sigma: Any) -> Any:
    tensor = pt.as_tensor(sigma).astype("float64")
    if tensor.ndim:
        raise ValueError(
            f"sigma must be a scalar, but has {tensor.ndim} dimensions. Under a scale model, pass "
            "the geometric mean of the observations' scales."
        )
    return tensor


def _compute_whitening(levels: Any, covariates: Any, weights: Any) -> FloatArray:
    """Validate the data of a term, and return its R."""
    if np.ndim(levels) != 1 or not len(levels) or pd.isna(levels).any():
        raise ValueError("levels must hold one label for each observation, with none missing.")
    indices, labels = pd.factorize(pd.Series(levels))
    n = len(indices)
    covariates = np.asarray(np.ones(n) if covariates is None else covariates, dtype=float)
    weights = np.asarray(np.ones(n) if weights is None else weights, dtype=float)
    if covariates.ndim not in (1, 2) or len(covariates) != n or not np.isfinite(covariates).all():
        raise ValueError(
            f"covariates must be finite with the shape ({n}, q), as levels has {n} values; "
            f"its shape is {covariates.shape}."
        )
    if weights.shape != (n,) or not np.all((weights > 0) & (weights < np.inf)):
        raise ValueError(f"weights must be {n} positive, finite numbers, one for each of levels.")
    covariates = covariates.reshape(n, -1)
    norms = np.linalg.norm(covariates, axis=0)
    if not norms.all() or np.linalg.matrix_rank(covariates / norms) < len(norms):
        raise ValueError("The columns of covariates are linearly dependent. Remove one.")
    term = GroupTerm("", ("",) * len(norms), labels, indices, covariates)
    return term.compute_whitening(np.sqrt(weights))


class LogSdsAndPartialCorrelations(Transform):
    """From Σ to the log standard deviations of RΣRᵀ, then the atanh of its partial correlations."""

    name = "log-atanh"
    ndim_supp = 2

    def forward(self, value: Any, *inputs: Any) -> Any:
        root = sm.factorize_cholesky(_whiten_covariance(value, _read_whitening(inputs[3])))
        log_sds = [pt.log(sm.compute_dot(row, row)) / 2 for row in root]
        angles = [
            pt.arcsinh(row[b] / pt.sqrt(sm.compute_dot(row[b + 1 :], row[b + 1 :])))
            for a, row in enumerate(root)
            for b in range(a)
        ]
        return pt.stack([*log_sds, *angles])

    def backward(self, value: Any, *inputs: Any) -> Any:
        R = _read_whitening(inputs[3])
        q, root = len(R), []
        for a in range(q):
            row, remainder = [], pt.exp(value[a])
            for b in range(a):
                angle = value[q + a * (a - 1) // 2 + b]
                row.append(remainder * pt.tanh(angle))
                remainder = remainder / pt.cosh(angle)
            root.append([*row, remainder, *[0.0] * (q - a - 1)])
        unwhitened = sm.multiply_matrices(np.linalg.inv(R).tolist(), root)
        return sm.stack_matrix(sm.multiply_matrices(unwhitened, sm.transpose_matrix(unwhitened)))

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        R = _read_whitening(inputs[3])
        q = len(R)
        total = q * np.log(2) + (q + 1) * sum(value[a] - np.log(R[a, a]) for a in range(q))
        for i, b in enumerate(np.tril_indices(q, -1)[1].tolist()):
            total -= (q - b) * pt.log(pt.cosh(value[q + i]))
        return total


@_default_transform.register(GroupCovarianceRV)
def _build_covariance_transform(op: GroupCovarianceRV, rv: Any) -> Transform:
    if rv.ndim != 2:
        raise ValueError("GroupCovariance is one matrix. Add a variable for each term.")
    return LogSdsAndPartialCorrelations()
