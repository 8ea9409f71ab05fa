"""A weighted sign test of symmetric errors."""

import numpy as np
from scipy import special

from jeffreys_t import priors
from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.assumptions.advised_model import AdvisedModel
from jeffreys_t.stats.assumptions.sample import CheckResult, ResidualSample
from jeffreys_t.utils.typing import FloatArray

_MIN_SKEWNESS = 0.08  # It moves each tail of a 90% prediction interval by about 1.5 points.
# The range of ν in the weights of the signs, which therefore stay bounded under normal errors.
_NU_RANGE = 1.0, 10.0


def check_symmetry(
    fit: FittedModel, sample: ResidualSample, level: float, advised: AdvisedModel
) -> CheckResult:
    """Test at `level` whether large and small residuals differ in sign.

    The statistic is the quantile skewness (q95 + q05 − 2 q50) / (q95 − q05).
    """
    lower, median, upper = np.quantile(sample.z, [0.05, 0.5, 0.95], axis=1)
    skewness = float(np.mean((upper + lower - 2 * median) / (upper - lower)))
    if "skew" in fit.spec.parameter_names or abs(skewness) < _MIN_SKEWNESS:
        return CheckResult(skewness)
    nu = np.median(fit.draws["nu"]) if fit.nu_is_unknown else fit.spec.prior.lower
    if special.ndtr(-np.sign(skewness) * _compute_z_score(sample.z, nu)) >= level / 2:
        return CheckResult(skewness)
    side = "right" if skewness > 0 else "left"
    arguments, prior = 'family="skew_t"', None
    if isinstance(advised.spec.prior, priors.Normal):  # ν becomes unknown, and needs a prior.
        arguments += ', prior="independence"' * (fit.spec.prior.a != 1)
        prior = priors.Independence()
    advice = f" Pass {arguments}." if advised.try_changes("skew_t", prior) else ""
    return CheckResult(skewness, f"The errors are skewed to the {side}.{advice}")


def _compute_z_score(z: FloatArray, nu: float) -> float:
    """Return the two-piece t's score for skewness, less its projection on the score for location.

    Given |z|, the signs of symmetric errors are independent, whatever their distribution.
    """
    location_scores = z / (np.clip(nu, *_NU_RANGE) + z * z)
    scores = np.abs(z) * location_scores
    slopes = np.vecdot(scores, location_scores) / np.vecdot(location_scores, location_scores)
    scores -= slopes[:, None] * location_scores
    norms = np.linalg.norm(scores, axis=1).clip(min=np.finfo(float).tiny)
    return float(np.mean(scores.sum(axis=1) / norms))
