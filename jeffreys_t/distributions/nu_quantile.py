"""Quantiles of a continuous prior on ν, from a table of its distribution function."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import logit, logsumexp

from jeffreys_t.distributions.ops import ArrayOp
from jeffreys_t.priors import ContinuousPrior
from jeffreys_t.specification.prior_normalization import ASINH_LOG_EXCESS_RANGE, is_normalizable
from jeffreys_t.utils.typing import FloatArray

_CELL_COUNT = 4096
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_MAX_LOGIT = 700
_SPLINE_DEGREE = 5


@lru_cache(maxsize=32)
def _build_quantile_function(
    prior: ContinuousPrior, lower: float
) -> Callable[[FloatArray], FloatArray]:
    """Interpolate v, where ν = `lower` + exp(sinh v), as a function of the logit of the CDF."""
    if not is_normalizable(prior, lower):
        raise ValueError(
            f"The {prior} prior has infinite mass above {lower:g}, so it has no quantiles or "
            "random draws. Pass lower > 0."
        )
    edges, step = np.linspace(*ASINH_LOG_EXCESS_RANGE, _CELL_COUNT + 1, retstep=True)
    v = edges[:-1, None] + step * (_ROOTS + 1) / 2
    log_density = prior.log_density(lower - prior.lower + np.exp(np.sinh(v)))
    log_cell_masses = logsumexp(log_density + np.sinh(v), b=np.cosh(v) * _WEIGHTS, axis=1)
    log_mass_below = np.logaddexp.accumulate(log_cell_masses[:-1])
    log_mass_above = np.logaddexp.accumulate(log_cell_masses[:0:-1])[::-1]
    logits = log_mass_below - log_mass_above
    mask = np.abs(logits) < _MAX_LOGIT
    spline = make_interp_spline(logits[mask], edges[1:-1][mask], k=_SPLINE_DEGREE)

    def compute_quantile(q: FloatArray) -> FloatArray:
        nu_excess = np.exp(np.sinh(spline(np.clip(logit(q), *logits[mask][[0, -1]]))))
        return np.select([q == 0, q == 1], [lower, np.inf], lower + nu_excess)

    return compute_quantile


class NuQuantile(ArrayOp):
    """(q, lower, the values of the prior's `field_names`) -> ν."""

    __props__ = ("prior", "field_names")

    def __init__(self, prior: ContinuousPrior, field_names: tuple[str, ...]) -> None:
        self.prior, self.field_names = prior, field_names

    def compute_rows(self, *inputs: FloatArray) -> FloatArray:
        q, *parameters = inputs
        nu = np.empty((1, len(q)))
        unique_parameters, groups = np.unique(np.transpose(parameters), axis=0, return_inverse=True)
        for group, (lower, *values) in enumerate(unique_parameters):
            prior = replace(self.prior, **dict(zip(self.field_names, values, strict=True)))
            nu[0, groups == group] = _build_quantile_function(prior, lower)(q[groups == group])
        return nu
