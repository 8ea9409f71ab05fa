"""Sensitivity analysis: the same regression under other priors and lower bounds on ν."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.guard import format_nu_min
from jeffreys_t.plots.forest import plot_sensitivity
from jeffreys_t.priors import BY_NAME, Independence, JeffreysRule, Prior, resolve
from jeffreys_t.regression import Regression
from jeffreys_t.results.formatting import LINE_WIDTH, disable_mathjax
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.specification.regression_spec import NuMin, TruncatedNuPrior
from jeffreys_t.stats.seeds import create_refit_rng
from jeffreys_t.stats.summary import summarize_posterior
from jeffreys_t.utils.progress import show_progress_bar, track_progress

_DEFAULT_NU_MINS = (0.0, 1.0, 2.0, 4.0)
_DEFAULT_SIGMA_EXPONENTS = (0.5, 1.0)  # Values of `Prior.a`, besides the Jeffreys-rule prior's.
_JEFFREYS_RULE_NU_MIN = 1.0
_TABLE_OPTIONS: dict[str, Any] = {"max_cols": 12, "float_format": "{:.4g}".format}
_LEGEND = (
    "Posterior medians; the first row is the original fit. `shift` is the largest change in a "
    "coefficient's median, divided by the width of its credible interval in that fit."
)


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """The posterior under several priors and lower bounds on ν. Print it for the medians.

    Attributes
    ----------
    table
        A row for each `prior`, `nu_min` and `parameter`, starting with the original fit. It has the
        columns of `Fit.summary`, and `shift`: the change in the posterior median, divided by the
        width of the original credible interval. For ν both are on the log scale.
    refused
        The `prior` and `nu_min` of each combination that the guard refused, and the `reason`.
        It includes the priors that are not defined for a scale model or for group effects.
    """

    table: pd.DataFrame
    refused: pd.DataFrame
    _coefficients: tuple[str, ...]

    @track_progress("Plotting")
    def plot(self, parameters: Sequence[str] | None = None, *, axes: Any = None) -> NDArray[Any]:
        """Plot the posterior medians and credible intervals, with a panel for each parameter.

        Parameters
        ----------
        parameters
            By default σ, ν, and by largest `shift` up to six coefficients and six other parameters.
        axes
            One matplotlib Axes for each parameter. By default, those of a new figure.

        Returns
        -------
        array of Axes
        """
        fitted = self.table.drop_duplicates(["prior", "nu_min"])
        labels = [*_format_labels(fitted), *_format_labels(self.refused)]
        return plot_sensitivity(self.table, self._coefficients, labels, parameters, axes)

    def __repr__(self) -> str:
        medians = self._tabulate_medians().to_string(**_TABLE_OPTIONS)
        refusals = [
            textwrap.fill(f"- {text}", LINE_WIDTH, subsequent_indent="  ")
            for text in self._describe_refusals()
        ]
        heading = ["", "Refused:"] if refusals else []
        return "\n".join([medians, "", textwrap.fill(_LEGEND, LINE_WIDTH), *heading, *refusals])

    def _repr_html_(self) -> str:
        medians = self._tabulate_medians().to_html(border=0, **_TABLE_OPTIONS)
        items = "".join(f"<li>{html.escape(text)}</li>" for text in self._describe_refusals())
        refusals = f"<p><b>Refused:</b></p><ul>{items}</ul>" if items else ""
        return disable_mathjax(f"{medians}<p><small>{_LEGEND}</small></p>{refusals}")

    def _tabulate_medians(self) -> pd.DataFrame:
        """Return a row of medians for each combination, and its largest shift of a coefficient."""
        parameters = self.table["parameter"].unique()
        medians, shifts = (
            self.table[column].to_numpy().reshape(-1, len(parameters))
            for column in ("median", "shift")
        )
        is_coefficient = np.isin(parameters, self._coefficients)
        max_shifts = np.abs(shifts[:, is_coefficient]).max(axis=1).round(2)
        index = _format_labels(self.table.iloc[:: len(parameters)])
        return pd.DataFrame(np.column_stack([medians, max_shifts]), index, [*parameters, "shift"])

    def _describe_refusals(self) -> list[str]:
        return [
            f"{label}: {' '.join(reason.replace('\n- ', ' ').split())}"
            for label, reason in zip(
                _format_labels(self.refused), self.refused["reason"], strict=True
            )
        ]


class _Combination(NamedTuple):
    """The arguments of one refit."""

    prior: Prior
    nu_min: NuMin


def run_sensitivity_analysis(
    fit: FittedModel,
    priors: Iterable[str | Prior] | None = None,
    floors: Iterable[NuMin] | None = None,
    *,
    ci_prob: float = 0.95,
) -> Sensitivity:
    """Implement `Fit.sensitivity`."""
    baseline = summarize_posterior(fit, ci_prob)
    chain_count, draw_count = fit.draws.shape
    settings = SamplerSettings(draw_count, chains=chain_count, prefers_independence=True)
    combinations = _list_combinations(fit, priors, floors)
    errors = {
        _label_prior(fit, prior): error
        for prior, _ in combinations
        if (error := _find_prior_error(fit, prior))
    }
    regressions = _prepare_regressions(
        fit, [x for x in combinations if _label_prior(fit, x.prior) not in errors]
    )
    tables, refusals = [], []
    with show_progress_bar("Refitting", len(regressions)) as update_progress:
        for completed_count, ((label, nu_min), regression) in enumerate(regressions.items()):
            update_progress(completed_count)
            if regression.propriety.verdict == "improper":
                refusals.append((label, nu_min, regression.propriety.reason))
                continue
            summary = baseline
            if regression is not fit.regression:
                rng = create_refit_rng(regression.prior, regression.nu_min)
                refit = FittedModel(regression, regression.posterior.sample(settings, rng))
                summary = summarize_posterior(refit, ci_prob)
            keys = pd.DataFrame({"prior": label, "nu_min": nu_min, "parameter": baseline.index})
            shifts = _compute_shifts(summary, baseline)
            tables.append(keys.join(summary.assign(shift=shifts), on="parameter"))
    refusals += [(label, np.nan, error) for label, error in errors.items()]
    return Sensitivity(
        pd.concat(tables, ignore_index=True),
        pd.DataFrame(refusals, columns=["prior", "nu_min", "reason"]),
        tuple(baseline.index[: fit.observations.p]),
    )


def _list_combinations(fit: FittedModel, priors: Any, nu_mins: Any) -> list[_Combination]:
    """Return every pair of `priors` and `nu_mins`, or the defaults if both are None."""
    for keyword, values in {"priors": priors, "floors": nu_mins}.items():
        if values is not None and (isinstance(values, str) or not isinstance(values, Iterable)):
            raise TypeError(f"{keyword} takes a list, such as {keyword}=[{values!r}].")
    if priors is None and nu_mins is None:
        return _list_default_combinations(fit)
    priors = [fit.spec.prior] if priors is None else [_resolve_prior(fit, p) for p in priors]
    nu_mins = [_get_requested_nu_min(fit)] if nu_mins is None else nu_mins
    return [_Combination(*pair) for pair in product(priors, nu_mins)]


def _list_default_combinations(fit: FittedModel) -> list[_Combination]:
    """Vary the prior on ν and then its lower bound; or, if ν is known, the exponent on σ."""
    fitted_prior, jeffreys_rule = fit.spec.prior, _resolve_prior(fit, "jeffreys_rule")
    if not fit.nu_is_unknown:
        exponents = (*_DEFAULT_SIGMA_EXPONENTS, jeffreys_rule.a)
        return [_Combination(_resolve_prior(fit, Independence(a=a)), "auto") for a in exponents]

    a = 1.0 if isinstance(fitted_prior, JeffreysRule) else fitted_prior.a
    requested_nu_min, combinations = _get_requested_nu_min(fit), []
    for prior_class in BY_NAME.values():
        if prior_class is JeffreysRule:
            # Its posterior is improper without a lower bound, and "auto" does not set one for it.
            nu_mins = requested_nu_min, max(_JEFFREYS_RULE_NU_MIN, fit.propriety.nu_min)
            combinations += [_Combination(jeffreys_rule, nu_min) for nu_min in nu_mins]
        else:
            combinations.append(
                _Combination(_resolve_prior(fit, prior_class(a=a)), requested_nu_min)
            )
    combinations += [_Combination(fitted_prior, nu_min) for nu_min in _DEFAULT_NU_MINS]
    return [
        _Combination(prior, nu_min)
        for prior, nu_min in combinations
        if nu_min == "auto" or nu_min <= TruncatedNuPrior(prior, 0.0).upper
    ]


def _get_requested_nu_min(fit: FittedModel) -> NuMin:
    """Return the positive `nu_min` that the user passed, or else "auto"."""
    report = fit.propriety
    return "auto" if report.floor_is_automatic or not report.nu_min else report.nu_min


def _resolve_prior(fit: FittedModel, prior: str | Prior) -> Prior:
    """Return the specification of `prior` for the family and any fixed ν of `fit`."""
    fixed_nu = getattr(fit.spec.prior, "nu", None)
    resolved = resolve(prior, fit.observations.p, fit.spec.family.name, fixed_nu)
    if fit.nu_is_unknown and not resolved.nu_is_unknown:
        raise ValueError(f"{resolved} is not a prior on ν. Fit it separately, and use jt.compare.")
    return resolved


def _find_prior_error(fit: FittedModel, prior: Prior) -> str | None:
    """Return the reason that the model of `fit` cannot take `prior`, if there is one."""
    try:
        replace(fit.spec, prior=prior).check_prior()
    except ValueError as error:
        return str(error)
    return None


def _label_prior(fit: FittedModel, prior: Prior) -> str:
    shows_a = not fit.nu_is_unknown or (prior.a != 1 and not isinstance(prior, JeffreysRule))
    return f"{prior}, a = {prior.a:g}" if shows_a else str(prior)


def _prepare_regressions(
    fit: FittedModel, combinations: list[_Combination]
) -> dict[tuple[str, float], Regression]:
    """Run the guard, and return the distinct regressions by label and `nu_min`, `fit`'s first."""
    design, family = fit.regression.design, fit.spec.family
    alternatives = (Regression.from_design(design, family, *pair) for pair in combinations)
    regressions: dict[tuple[str, float], Regression] = {}
    for regression in (fit.regression, *alternatives):
        prior, label = regression.prior, _label_prior(fit, regression.prior)
        # A bound below the support of the prior has no effect.
        nu_min = regression.nu_min if regression.nu_min > prior.lower else 0.0
        regressions.setdefault((label, nu_min if fit.nu_is_unknown else np.nan), regression)
    return regressions


def _compute_shifts(summary: pd.DataFrame, baseline: pd.DataFrame) -> pd.Series:
    """Return each change of median from `baseline`, divided by the width of its interval."""
    quantiles = baseline[["median", "lower", "upper"]].assign(new_median=summary["median"])
    if "nu" in quantiles.index:
        quantiles.loc["nu"] = np.log(quantiles.loc["nu"])
    change = quantiles["new_median"] - quantiles["median"]
    # The interval of a discrete ν may have zero width.
    return (change / (quantiles["upper"] - quantiles["lower"])).where(change != 0, 0.0)


def _format_labels(table: pd.DataFrame) -> list[str]:
    return list(map(_format_label, table["prior"], table["nu_min"], strict=True))


def _format_label(prior: str, nu_min: float) -> str:
    if np.isnan(nu_min):
        return prior
    return f"{prior}; ν ≥ {format_nu_min(nu_min)}" if nu_min else f"{prior}; ν > 0"
