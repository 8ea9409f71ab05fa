"""The frequentist coverage of credible intervals, by simulation on a given design matrix."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import batched, product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jeffreys_t.design import Design, build_design
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.priors import Prior
from jeffreys_t.regression import Regression
from jeffreys_t.sampling.convergence import has_converged
from jeffreys_t.sampling.settings import SamplerSettings
from jeffreys_t.specification.families import Family, resolve_family
from jeffreys_t.specification.regression_spec import NuMin
from jeffreys_t.stats.expressions import ParameterLabels
from jeffreys_t.stats.summary import summarize_posterior
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.progress import show_progress_bar, track_progress
from jeffreys_t.utils.typing import FloatArray, Seed
from jeffreys_t.utils.validation import check_count, get_interval_probabilities

_BATCH_SIZE = 20
_MODEL_DEFAULTS = {"family": "t", "prior": "independence", "nu": None, "nu_min": "auto"}
_QUANTILE_COLUMNS = ["median", "lower", "upper"]


class _Model(NamedTuple):
    family: Family
    prior: Prior
    nu_min: NuMin


class _Estimate(NamedTuple):
    """The result of fitting one model to one replicate."""

    quantiles: FloatArray  # A row of `_QUANTILE_COLUMNS` for each parameter.
    has_converged: bool


@track_progress("Simulating")
def coverage_study(
    X: Any,
    *,
    nu: float | Iterable[float] = (1, 2, 4, 10, 30),
    priors: Mapping[str, Mapping[str, Any]] | Iterable[str | Prior] = ("independence",),
    replicates: int = 1000,
    ci_prob: float = 0.95,
    intercept: bool = True,
    draws: int = 500,
    chains: int = 2,
    executor: Executor | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Estimate the frequentist coverage of credible intervals under several priors, by simulation.

    The responses have β = 0 and σ = 1. Other values would give the same coverage, with widths and
    errors multiplied by σ, because every posterior is location-scale equivariant.

    Parameters
    ----------
    X, intercept
        The design matrix, as `fit` takes it. `fit.observations.X` is the matrix of a formula.
    nu
        The true ν of the errors, or several. Infinity gives normal errors.
    priors
        Names or prior specifications; or a mapping from a label to `fit`'s options `family`,
        `prior`, `nu` and `nu_min`. All are fitted to the same responses.
    replicates
        The number of simulated responses for each true ν.
    ci_prob, draws, chains
        As in `Fit.summary` and `fit`.
    executor
        Runs the fits: a `ProcessPoolExecutor`, a Dask client's `get_executor()`, or any
        other `Executor`. By default they run serially in this process.
    random_seed
        One seed gives the same table with any `executor`.

    Returns
    -------
    DataFrame
        A row for each `prior`, `true_nu` and `parameter`, with the `coverage`, the median `width`
        of the intervals and the median absolute `error` of the posterior median, each with its
        Monte Carlo standard error. `fits` counts the replicates that they are computed from,
        `unconverged` those of them that did not converge, and `refused` those that the guard
        refused.
    """
    check_count("replicates", replicates, 1)
    get_interval_probabilities(ci_prob)
    requested_nus = list(nu) if isinstance(nu, Iterable) else [nu]
    if not (requested_nus and all(isinstance(x, Real) and float(x) > 0 for x in requested_nus)):
        raise ValueError(f"nu must be one or more positive numbers, not {nu!r}.")
    true_nus = list(dict.fromkeys(map(float, requested_nus)))
    design = build_design(X, np.zeros(len(X)), intercept=intercept)
    models = _resolve_models(priors, design.observations.p)
    entropy = int(np.random.default_rng(random_seed).integers(2**63))
    settings = SamplerSettings(draws, chains=chains, cores=1)
    simulation = _Simulation(design, models, settings, ci_prob, entropy)
    batches = list(product(true_nus, batched(range(replicates), _BATCH_SIZE, strict=False)))
    estimates: dict[tuple[str, float], list[_Estimate | None]] = defaultdict(list)
    with show_progress_bar("Simulating", len(batches)) as update_progress:
        results = (executor.map if executor else map)(simulation.run_batch, batches)
        for index, ((true_nu, _), batch) in enumerate(zip(batches, results, strict=True)):
            for label in models:
                estimates[label, true_nu] += batch[label]
            update_progress(index + 1)
    terms = design.observations.terms
    return pd.DataFrame(
        {"prior": label, "true_nu": true_nu} | row
        for label, true_nu in product(models, true_nus)
        for row in _summarize_estimates(estimates[label, true_nu], true_nu, models[label], terms)
    )


def _resolve_models(priors: Any, column_count: int) -> dict[str, _Model]:
    """Validate the argument `priors`, and return its models by label."""
    if isinstance(priors, str | Prior):
        priors = [priors]
    if not isinstance(priors, Mapping):
        priors = {x if isinstance(x, str) else repr(x): {"prior": x} for x in priors}
    if not priors:
        raise ValueError("priors is empty. Pass at least one prior.")
    models = {}
    for label, options in priors.items():
        if not isinstance(options, Mapping) or options.keys() - _MODEL_DEFAULTS:
            raise ValueError(
                f"priors[{label!r}] must be a dict with keys among {format_list(_MODEL_DEFAULTS)}, "
                f"not {options!r}."
            )
        family, prior, nu, nu_min = (options.get(k, x) for k, x in _MODEL_DEFAULTS.items())
        models[label] = _Model(*resolve_family(family, prior, nu, column_count), nu_min)
    return models


@dataclass(frozen=True)
class _Simulation:
    """The state that a worker needs. A replicate's seed does not depend on its batch."""

    design: Design
    models: dict[str, _Model]
    settings: SamplerSettings
    ci_prob: float
    entropy: int

    def run_batch(self, batch: tuple[float, tuple[int, ...]]) -> dict[str, list[_Estimate | None]]:
        """Simulate each replicate of `batch`, and fit every model to it."""
        (true_nu, replicate_indices), observations = batch, self.design.observations
        estimates = defaultdict(list)
        for index in replicate_indices:
            seed = [self.entropy, int(np.float64(true_nu).view(np.uint64)), index]
            rng, n = np.random.default_rng(seed), observations.n
            y = rng.standard_normal(n) if true_nu == math.inf else rng.standard_t(true_nu, n)
            design = replace(self.design, observations=replace(observations, y=y))
            for label, model in self.models.items():
                estimates[label].append(self._fit_model(design, model, [*seed, 1]))
        return estimates

    def _fit_model(self, design: Design, model: _Model, seed: list[int]) -> _Estimate | None:
        """Return None if the guard refuses the model."""
        regression = Regression.from_design(design, *model)
        if regression.propriety.verdict == "improper":
            return None
        draws = regression.posterior.sample(self.settings, np.random.default_rng(seed), quiet=True)
        summary = summarize_posterior(FittedModel(regression, draws), self.ci_prob)
        quantiles = summary[_QUANTILE_COLUMNS].to_numpy()
        return _Estimate(quantiles, regression.spec.is_conjugate or has_converged(draws))


def _summarize_estimates(
    estimates: list[_Estimate | None], true_nu: float, model: _Model, terms: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Return a row of the result for each parameter of `model` that has a finite true value."""
    labels = [*ParameterLabels.from_names(terms, ["sigma", *model.family.shape_names]).parameters]
    true_values = [0.0] * len(terms) + [1.0, true_nu]
    if not model.family.has_heavy_tails and true_nu < math.inf:
        labels.remove("sigma")  # A normal standard deviation does not estimate a Student-t scale.
    accepted = [estimate for estimate in estimates if estimate is not None]
    counts = {
        "fits": len(accepted),
        "unconverged": sum(not estimate.has_converged for estimate in accepted),
        "refused": len(estimates) - len(accepted),
    }
    missing = np.full((len(labels), len(_QUANTILE_COLUMNS)), np.nan)
    quantiles = np.array([estimate.quantiles for estimate in accepted] or [missing])
    return [
        {"parameter": label} | _compute_metrics(quantiles[:, index], true_values[index]) | counts
        for index, label in enumerate(labels)
        if true_values[index] < math.inf
    ]


def _compute_metrics(quantiles: FloatArray, true_value: float) -> dict[str, float]:
    """Return the coverage, median width and median absolute error, each with its MCSE."""
    median, lower, upper = quantiles.T
    is_covered = (lower <= true_value) & (true_value <= upper)
    coverage = float(np.where(np.isnan(median), np.nan, is_covered).mean())
    metrics = {
        "coverage": coverage,
        "coverage_mcse": math.sqrt(coverage * (1 - coverage) / len(median)),
    }
    # The MCSE of a median is half the distance between the quantiles at 1/2 ± one binomial SE.
    probabilities = 0.5 + np.array([-0.5, 0, 0.5]) / math.sqrt(len(median))
    for name, values in (("width", upper - lower), ("error", np.abs(median - true_value))):
        below, estimate, above = np.quantile(values, probabilities)
        metrics |= {name: estimate, f"{name}_mcse": (above - below) / 2}
    return metrics
