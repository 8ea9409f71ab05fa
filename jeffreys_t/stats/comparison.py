"""Model comparison by leave-one-out cross-validation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.loo import build_elpd_data, compute_pointwise_loo, find_defined_rows
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.progress import track_progress


@track_progress("Comparing")
def compare(
    fits: Mapping[Any, FittedModel], *, refit: bool = True, progressbar: bool = True
) -> pd.DataFrame:
    """Rank fits of the same rows and response by `Fit.loo`, best first.

    The fits may differ in family, prior, terms, scale model, group effects, weights and offset. A
    row that has no leave-one-out density under one fit is excluded for all, with a warning.

    Parameters
    ----------
    fits
        Two or more fits, by name.
    refit, progressbar
        As in `Fit.loo`.

    Returns
    -------
    DataFrame
        The table of `az.compare`, unrounded. `elpd_diff` is each fit's elpd minus the largest,
        `dse` the standard error of that difference, and `weight` the fit's stacking weight.
    """
    from arviz_stats import compare as rank_models

    if not isinstance(fits, Mapping):
        raise TypeError('compare takes fits by name, as in compare({"t": fit_a, "normal": fit_b}).')
    if len(fits) < 2:
        raise ValueError("compare needs at least two fits. For one, call its loo method.")
    check_same_responses({repr(name): fit for name, fit in fits.items()})
    pointwise = [compute_pointwise_loo(fit, refit) for fit in fits.values()]
    row_mask = find_defined_rows(next(iter(fits.values())).observations, pointwise)
    results = [
        build_elpd_data(fit, values, row_mask)
        for fit, values in zip(fits.values(), pointwise, strict=True)
    ]

    # Stacking exponentiates elpd_i, which would underflow for an outlier. Only differences matter.
    max_elpd = np.max([result.elpd_i for result in results], axis=0)
    # The rows match by position, and a fit to plain arrays has other labels than one to a frame.
    shifted = {
        i: replace(result, elpd_i=result.elpd_i.drop_vars("obs") - max_elpd)
        for i, result in enumerate(results)
    }
    with np.errstate(all="ignore"):  # The stacking optimizer may try a weight of 0.
        table = rank_models(shifted, round_to="none")
    names = list(fits)
    return table.set_axis([names[i] for i in table.index])


def check_same_responses(fits: Mapping[str, Any]) -> None:
    """Raise unless the likelihoods of all `fits` are those of the same events."""
    for name, fit in fits.items():
        if not isinstance(fit, FittedModel):
            raise TypeError(f"{name} is a {type(fit).__name__}, not a result of jt.fit.")
    (first_name, first), *others = fits.items()
    for name, fit in others:
        if difference := _describe_difference(first, fit):
            raise ValueError(f"{first_name} and {name} cannot be compared: {difference}")


def _describe_difference(first: FittedModel, second: FittedModel) -> str:
    """Return how the responses of two fits differ, or "" if they are the same."""
    a, b = first.observations, second.observations
    designs = first.regression.design, second.regression.design
    remedy = "Fit both to the same rows, in the same order."
    if any(design.n_dropped for design in designs):
        remedy += ' missing="drop" drops the rows that each formula cannot use: drop them first.'
    if a.n != b.n:
        return f"they have {a.n:,} and {b.n:,} rows. {remedy}"
    # Plain arrays have no row labels.
    is_labelled = all(design.formula or design.n_dropped for design in designs)
    if is_labelled and not a.index.equals(b.index):
        return f"their rows have different index labels. {remedy}"
    if (mask := a.y != b.y).any():
        return (
            f"their responses, {designs[0].response} and {designs[1].response}, differ in rows "
            f"{format_list(a.index[mask])}. Densities of different quantities are not comparable."
        )
    if (mask := np.not_equal(a.bounds, b.bounds).any(axis=0)).any():
        return (
            f"rows {format_list(a.index[mask])} are rounded or censored differently. Pass the same "
            "`resolution` and `censored` to both."
        )
    return ""
