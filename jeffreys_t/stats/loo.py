"""Leave-one-out cross-validation, with refits where the approximation is unreliable."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jeffreys_t.design.coordinates import build_obs_coordinate
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.observations import Observations
from jeffreys_t.posterior_distribution.leave_one_out import PointwiseLoo, assess_without_row
from jeffreys_t.posterior_distribution.psis import compute_k_threshold
from jeffreys_t.posterior_distribution.sampled import MAX_GROUP_REFITS, SampledDistribution
from jeffreys_t.utils.messages import format_list, format_rows
from jeffreys_t.utils.progress import show_progress_bar
from jeffreys_t.utils.typing import BoolArray, FloatArray
from jeffreys_t.utils.warnings import warn_caller

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLOO


def compute_loo(fit: FittedModel, *, refit: bool = True) -> ELPDDataLOO:
    """Implement `Fit.loo`."""
    pointwise = compute_pointwise_loo(fit, refit)
    return build_elpd_data(fit, pointwise, find_defined_rows(fit.observations, [pointwise]))


def compute_pointwise_loo(fit: FittedModel, refit: bool) -> PointwiseLoo:
    """Estimate each observation's leave-one-out density, and refit those that need it."""
    estimate = fit.distribution.estimate_loo(refit)
    elpd_loo, X = estimate.elpd_loo.copy(), fit.observations.X
    # The only row of a factor's level has no density. There may be hundreds, so skip the guard.
    is_singleton = X[:, np.count_nonzero(X, axis=0) == 1].any(axis=1)
    row_indices, log_marginal = np.flatnonzero(estimate.refit_mask).tolist(), None
    with show_progress_bar("Refitting", len(row_indices)) as update_progress:
        for completed_count, index in enumerate(row_indices):
            update_progress(completed_count)
            elpd_loo[index] = np.nan
            if (
                is_singleton[index]
                or assess_without_row(fit.regression, index).verdict == "improper"
            ):
                continue
            if isinstance(fit.distribution, SampledDistribution) and fit.observations.groups:
                elpd_loo[index] = fit.distribution.refit_without_row(index)
                continue
            # p(y_i | y_−i) is a ratio of marginal likelihoods. Averaging the likelihood over a
            # refit's draws would fail for an extreme outlier, which needs a ν they never reach.
            if log_marginal is None:
                log_marginal, _ = fit.distribution.estimate_log_marginal_likelihood(
                    fit.regression.nu_min, np.random.default_rng(len(X))
                )
            reduced = fit.regression.posterior.drop_row(index)
            elpd_loo[index] = (
                log_marginal
                - reduced.estimate_log_marginal_likelihood(np.random.default_rng(index))[0]
            )
    is_unreliable = ~estimate.refit_mask & (estimate.pareto_k > compute_k_threshold(fit.draws.size))
    if refit and is_unreliable.any():
        warn_caller(
            f"A model with group effects is refitted at most {MAX_GROUP_REFITS} times, so "
            f"{format_rows(fit.observations.index, is_unreliable)} keep importance-sampling "
            "estimates with a high Pareto k, which tend to be too high.",
            UserWarning,
        )
    return replace(estimate, elpd_loo=elpd_loo)


def find_defined_rows(observations: Observations, results: list[PointwiseLoo]) -> BoolArray:
    """Mark the rows with a leave-one-out density in all `results`, and warn of the others."""
    is_defined = ~np.isnan([result.elpd_loo for result in results]).any(axis=0)
    if is_defined.sum() < 2:
        raise ValueError(
            "Leave-one-out needs more rows: the posterior is improper without any one of rows "
            f"{format_list(observations.index[~is_defined])}."
        )
    if not is_defined.all():
        warn_caller(
            f"Excluded from every total: rows {format_list(observations.index[~is_defined])}. They "
            "have no leave-one-out density, because the posterior is improper without any one of "
            "them. The usual cause is a leverage of 1, as for the only row of a factor's level.",
            UserWarning,
        )
    return is_defined


def build_elpd_data(fit: FittedModel, pointwise: PointwiseLoo, row_mask: BoolArray) -> ELPDDataLOO:
    """Convert the rows `row_mask` of `pointwise` to ArviZ's result type."""
    import xarray as xr
    from arviz_stats.base import array_stats
    from arviz_stats.utils import ELPDDataLOO

    labels = build_obs_coordinate(fit.observations.index)[row_mask]

    def label_values(values: FloatArray) -> xr.DataArray:
        return xr.DataArray(values[row_mask], {"obs": labels}, "obs")

    elpd_i, p_i = label_values(pointwise.elpd_loo), label_values(pointwise.lpd - pointwise.elpd_loo)
    elpd, se, p, _ = map(float, array_stats.loo_summary(elpd_i.to_numpy(), p_i.to_numpy()))
    pareto_k = label_values(np.where(pointwise.refit_mask, 0.0, pointwise.pareto_k))
    k_threshold = compute_k_threshold(fit.draws.size)
    return ELPDDataLOO(
        elpd=elpd,
        se=se,
        p=p,
        n_samples=fit.draws.size,
        n_data_points=len(elpd_i),
        scale="log",
        warning=bool((pareto_k > k_threshold).any()),
        good_k=k_threshold,
        observed=label_values(fit.observations.y),
        elpd_i=elpd_i,
        p_loo_i=p_i,
        pareto_k=pareto_k,
        influence_pareto_k=label_values(pointwise.influence_pareto_k),
    )
