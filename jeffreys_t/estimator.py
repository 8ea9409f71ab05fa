"""A scikit-learn estimator. This module is imported on first use, as scikit-learn is an extra."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from jeffreys_t.api import fit as fit_regression
from jeffreys_t.design.collinearity import find_float32_dependence
from jeffreys_t.design.limits import check_size
from jeffreys_t.numerics.floats import widen_floats
from jeffreys_t.numerics.least_squares import compute_r_factor
from jeffreys_t.numerics.multivariate_t import fit_multivariate_t
from jeffreys_t.priors import Prior
from jeffreys_t.results.fit import Fit
from jeffreys_t.specification.regression_spec import NuMin
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.progress import track_progress
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

try:
    from joblib import effective_n_jobs
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ModuleNotFoundError as error:
    error.add_note('StudentTRegressor needs scikit-learn: pip install "jeffreys_t[sklearn]".')
    raise

# A feature is aliased if its residual norm is below this fraction of its norm, as in R's lm.
_ALIAS_TOLERANCE = 1e-7
_CONSTANT_TOLERANCE = 1e-14
_DTYPES = [np.float64, np.float32]  # Any other is cast to the first.
_CENTER_DF = 5  # A multivariate t is fitted to the draws, because they may have no mean.


class StudentTRegressor(RegressorMixin, BaseEstimator):
    """Outlier-resistant linear regression with prediction intervals, by `jt.fit`.

    A feature that is a linear combination of the intercept and earlier features, such as the last
    column of a one-hot encoding, gets a coefficient of 0. Sparse input is converted to dense.
    There is no `sample_weight`, which in scikit-learn repeats observations; `fit` takes `weights`,
    which are precisions.

    Parameters
    ----------
    family, prior, nu, nu_min, draws, chains
        As in `jt.fit`.
    sigma
        The features on which log σ depends, as a list of names or positions; or a formula in their
        names, as in `jt.fit`. Unnamed features are x0, x1, … By default σ is constant.
    fit_intercept
        Whether to fit an intercept.
    n_jobs
        The number of cores for the chains: None for 1, -1 for all, -2 for all but one.
    random_state
        An integer or a `RandomState`, for reproducible draws.

    Attributes
    ----------
    coef_, intercept_
        The least-squares estimates under normal errors, and otherwise a robust center of the
        draws. Under skewed errors the intercept includes the median error.
    support_
        The mask of the features that were fitted; the others are aliased.
    fit_
        The `Fit`, with summaries, diagnostics and plots.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def __init__(
        self,
        *,
        family: str = "t",
        prior: str | Prior = "independence",
        nu: float | None = None,
        nu_min: NuMin = "auto",
        sigma: Iterable[str | int] | str | None = None,
        fit_intercept: bool = True,
        draws: int = 1000,
        chains: int = 4,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.family = family
        self.prior = prior
        self.nu = nu
        self.nu_min = nu_min
        self.sigma = sigma
        self.fit_intercept = fit_intercept
        self.draws = draws
        self.chains = chains
        self.n_jobs = n_jobs
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @track_progress("Fitting")
    def fit(self, X: Any, y: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X, y
            The features, with the shape (n_samples, n_features), and the response.
        weights
            Precision weights: the error of an observation has the scale σ/√weight.

        Raises
        ------
        ImproperPosteriorError
            A ValueError, if the posterior is improper, as when the features fit `y` exactly.
        """
        features, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=_DTYPES, y_numeric=True, ensure_min_samples=2
        )
        X, float32_mask = _read_features(features, X)
        names = self._get_feature_names()
        scale_indices = _find_scale_features(self.sigma, names)
        if len(scale_indices):
            scale_support = _find_support(X[:, scale_indices], float32_mask[scale_indices], True)
            scale_indices = scale_indices[scale_support]
        # The scale features come first, because `sigma=` can read only the fitted columns.
        order = np.argsort(~np.isin(np.arange(len(names)), scale_indices), kind="stable")
        support = np.empty(len(names), dtype=bool)
        support[order] = _find_support(X[:, order], float32_mask[order], bool(self.fit_intercept))
        scale_terms = [f"`{name}`" for name in names[scale_indices]]
        fit = fit_regression(
            self._select_columns(X, support),
            y,
            family=self.family,
            prior=self.prior,
            nu=self.nu,
            nu_min=self.nu_min,
            sigma=self.sigma if isinstance(self.sigma, str) else " + ".join(scale_terms) or None,
            intercept=self.fit_intercept,
            weights=None if weights is None else np.asarray(weights),
            draws=self.draws,
            chains=self.chains,
            cores=effective_n_jobs(self.n_jobs),
            random_seed=check_random_state(self.random_state).randint(2**31),
        )
        self.fit_, self.support_ = fit, support
        coefficients = _estimate_coefficients(fit)
        self.coef_ = np.zeros(len(support))
        self.coef_[support] = coefficients[len(coefficients) - support.sum() :]
        self.intercept_ = float(coefficients[0]) if self.fit_intercept else 0.0
        return self

    def predict(self, X: Any) -> FloatArray:
        """Return `X @ coef_ + intercept_`, the estimated median of the response."""
        return self._validate_features(X) @ self.coef_ + self.intercept_

    @track_progress("Predicting")
    def predict_interval(
        self, X: Any, ci_prob: float = 0.95, weights: ArrayLike | None = None
    ) -> FloatArray:
        """Return the limits of the prediction interval of each row, with the shape (n_samples, 2).

        Parameters
        ----------
        X
            The features.
        ci_prob
            The probability of the equal-tailed intervals.
        weights
            The precision weights of the rows, which are required if `fit` had them.
        """
        X = _read_features(self._validate_features(X), X)[0]
        columns = self._select_columns(X, self.support_)
        weights = None if weights is None else np.asarray(weights)
        table = self.fit_.predict(columns, ci_prob=ci_prob, weights=weights)
        return table[["lower", "upper"]].to_numpy(copy=True)

    def _validate_features(self, X: Any) -> Any:
        check_is_fitted(self, "fit_")
        return validate_data(self, X, accept_sparse="csr", dtype=_DTYPES, reset=False)

    def _select_columns(self, X: FloatArray, support: BoolArray) -> pd.DataFrame:
        return pd.DataFrame(X[:, support], columns=self._get_feature_names()[support])

    def _get_feature_names(self) -> np.ndarray:
        """Return the names of the input's features, or else x0, x1, …"""
        default_names = [f"x{j}" for j in range(self.n_features_in_)]
        return np.asarray(getattr(self, "feature_names_in_", default_names))


def _find_scale_features(sigma: Any, names: np.ndarray) -> IndexArray:
    """Return the indices in `names` of the features that `sigma` lists; none for a formula."""
    if sigma is None or isinstance(sigma, str):
        return np.empty(0, np.intp)
    indices = []
    for feature in sigma if isinstance(sigma, Iterable) else [sigma]:
        is_position = isinstance(feature, Integral) and not isinstance(feature, bool)
        if is_position and -len(names) <= feature < len(names):
            indices.append(feature % len(names))
        elif isinstance(feature, str) and feature in names:
            indices.append(names.tolist().index(feature))
        else:
            raise ValueError(
                f"sigma= has {feature!r}, which is not a feature. List positions from 0 to "
                f"{len(names) - 1}, or names among {format_list(map(repr, names.tolist()))}."
            )
    return np.unique(np.array(indices, np.intp))


def _find_support(X: FloatArray, float32_mask: BoolArray, has_intercept: bool) -> BoolArray:
    """Mark the columns of `X` that are not aliased, exactly or to within float32 rounding."""
    support = _find_independent_features(X, has_intercept)
    _remove_float32_aliases(support, X, float32_mask, has_intercept)
    return support


def _read_features(validated: Any, original: Any) -> tuple[FloatArray, BoolArray]:
    """Return dense features, with the float32 ones as their decimals, and the mask of those."""
    row_count, column_count = validated.shape
    check_size(row_count, column_count, "The features are stored densely, so use fewer of them.")
    X = (validated.toarray() if sparse.issparse(validated) else validated).astype(np.float64)
    # Validation casts a list, or a frame that also has other dtypes, to float64.
    array = np.asarray(original) if isinstance(original, list | tuple) else validated
    dtypes = getattr(original, "dtypes", [array.dtype] * column_count)
    float32_mask = np.array([str(dtype).lower() == "float32" for dtype in dtypes])
    X[:, float32_mask] = widen_floats(X[:, float32_mask].astype(np.float32))
    return X, float32_mask


def _find_independent_features(X: FloatArray, has_intercept: bool) -> BoolArray:
    """Mark the columns of `X` that lie outside the span of the intercept and earlier columns."""
    norms = np.linalg.norm(X, axis=0)
    R = compute_r_factor(X - X.mean(axis=0) if has_intercept else X, np.ones(len(X)))
    tolerances = _ALIAS_TOLERANCE * np.linalg.norm(R, axis=0) + _CONSTANT_TOLERANCE * norms
    support, basis = np.zeros(X.shape[1], dtype=bool), np.zeros((X.shape[1], len(R)))
    for j, residual in enumerate(R.T):
        for _ in range(2):  # The second pass removes the rounding error of the first.
            residual = residual - basis[:j] @ residual @ basis[:j]
        if (norm := np.linalg.norm(residual)) > tolerances[j]:
            support[j], basis[j] = True, residual / norm
    return support


def _remove_float32_aliases(
    support: BoolArray, X: FloatArray, float32_mask: BoolArray, has_intercept: bool
) -> None:
    """Clear `support` where earlier columns span a feature but for the rounding of float32."""
    while float32_mask.any():
        columns = np.hstack([np.ones((len(X), int(has_intercept))), X[:, support]])
        mask = [False] * has_intercept + float32_mask[support].tolist()
        if not (indices := find_float32_dependence(columns, mask)):
            return
        support[np.flatnonzero(support)[indices[-1] - has_intercept]] = False


def _estimate_coefficients(fit: Fit) -> FloatArray:
    """Return a center of the posterior of β that is equivariant to linear maps of the features.

    The medians of the coefficients are not: with uncentered features they can miss the data.
    """
    if posterior := fit.distribution.closed_form:
        return posterior.coefficients
    return fit_multivariate_t(fit.draws.pooled["beta"], _CENTER_DF)[0]
