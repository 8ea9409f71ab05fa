"""The table of evidence for each term: Bayes factors and contour probabilities."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import solve_triangular

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.numerics.factor_design import FactorDesign
from jeffreys_t.numerics.multivariate_t import fit_multivariate_t
from jeffreys_t.posterior_distribution.conjugate import ConjugateDistribution
from jeffreys_t.stats.term_hypothesis import TermHypothesis, list_hypotheses
from jeffreys_t.stats.term_spaces import TermSpaces
from jeffreys_t.stats.zellner_siow import BayesFactorEstimator
from jeffreys_t.utils.blas import limit_blas_threads
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import FloatArray

_ELLIPSOID_DF = 5  # Of the t that is fitted to the draws, which may have no covariance.
_MIN_DRAWS_PER_COLUMN = 10


@limit_blas_threads
def tabulate_terms(
    fit: FittedModel,
    terms: str | Iterable[str] | None = None,
    *,
    bayes_factors: bool = True,
) -> pd.DataFrame:
    """Implement `Fit.test_terms`."""
    spaces = TermSpaces(fit.regression.design.encoding, fit.observations.X)
    hypotheses = list_hypotheses(spaces, terms)
    for hypothesis in hypotheses:
        _check_draw_count(fit, hypothesis)
    R, estimator, rows = (
        _compute_weighted_factor(fit, spaces.X),
        BayesFactorEstimator(fit, spaces.X),
        [],
    )
    with show_progress_bar("Testing terms", len(hypotheses)) as update_progress:
        for hypothesis in hypotheses:
            row: dict[str, float | str] = {"df": len(hypothesis.tested)}
            probability = _compute_contour_probability(fit, hypothesis, R)
            if bayes_factors:
                row |= estimator.estimate_bayes_factor(hypothesis, R)._asdict()
            note = row.pop("note", "")
            rows.append(row | {"contour_probability": probability, "note": note})
            update_progress(len(rows))
    table = pd.DataFrame(rows, pd.Index([x.label for x in hypotheses], name="term"))
    return table if (table["note"] != "").any() else table.drop(columns="note")


def _check_draw_count(fit: FittedModel, hypothesis: TermHypothesis) -> None:
    q = len(hypothesis.tested)
    if not fit.spec.is_conjugate and fit.draws.size < _MIN_DRAWS_PER_COLUMN * q:
        raise ValueError(
            f"The {q} columns of {hypothesis.label} need at least {_MIN_DRAWS_PER_COLUMN * q:,} "
            f"draws in all chains, but the fit has {fit.draws.size:,}. Refit with more draws."
        )


def _compute_weighted_factor(fit: FittedModel, X: FloatArray) -> FloatArray:
    """Return R with RᵀR = XᵀWX, where W holds the precisions, which a scale model estimates."""
    observations = fit.observations
    sqrt_weights = observations.sqrt_weights
    if observations.scale_design is not None:
        log_sigma = observations.scale_design @ fit.draws.pooled["log_sigma"].mean(axis=0)
        sqrt_weights = sqrt_weights * np.exp(log_sigma.mean() - log_sigma)
    return FactorDesign.from_matrix(X).compute_gram_root(sqrt_weights)


def _compute_contour_probability(
    fit: FittedModel, hypothesis: TermHypothesis, R: FloatArray
) -> float:
    """Return 1 minus the probability of the smallest credible region that holds the null value."""
    projection, q = hypothesis.compute_projections(R)[0], len(hypothesis.tested)
    if not q:
        return np.nan
    if isinstance(fit.distribution, ConjugateDistribution):
        posterior = fit.distribution.closed_form
        statistic = np.square(projection @ posterior.coefficients / posterior.scale).sum() / q
        return float(special.fdtrc(q, posterior.df, statistic))
    values = fit.draws.pooled["beta"] @ projection.T
    if q == 1:  # Equal tails, as in the credible intervals of `summary`.
        fraction = 2 * float(min(np.mean(values > 0), np.mean(values < 0)))
    else:
        # Draws are nearer than 0 to an ellipsoid fitted to them, so each half uses the other's.
        first, second = np.array_split(values, 2)
        fraction = (_measure_exceedance(first, second) + _measure_exceedance(second, first)) / 2
    return max(fraction, 1 / fit.draws.size)


def _measure_exceedance(training: FloatArray, held_out: FloatArray) -> float:
    """Return the fraction of `held_out` outside the ellipsoid of `training` through 0."""
    location, factor = fit_multivariate_t(training, _ELLIPSOID_DF)
    deviations = np.vstack([-location, held_out - location])
    distances = np.square(solve_triangular(factor, deviations.T, lower=True)).sum(axis=0)
    return float(np.mean(distances[1:] >= distances[0]))
