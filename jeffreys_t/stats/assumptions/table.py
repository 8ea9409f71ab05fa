"""The table of all checks."""

import pandas as pd

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.stats.assumptions.constant_scale import check_constant_scale
from jeffreys_t.stats.assumptions.independence import check_independence
from jeffreys_t.stats.assumptions.leverage import check_leverage
from jeffreys_t.stats.assumptions.sample import ResidualSample
from jeffreys_t.stats.assumptions.symmetry import check_symmetry

# Each check with its significance level. Their sum bounds the rate of false alarms.
_CHECKS = {
    "constant_scale": (check_constant_scale, 0.007),
    "symmetry": (check_symmetry, 0.003),
    "independence": (check_independence, 0.003),
    "leverage": (check_leverage, 0.003),
}


def check_assumptions(fit: FittedModel) -> pd.DataFrame:
    """Implement `Fit.check_assumptions`."""
    sample = ResidualSample.from_fit(fit)
    results = [check(fit, sample, level) for check, level in _CHECKS.values()]
    rows = [(result.statistic, bool(result.remedy), result.remedy) for result in results]
    return pd.DataFrame(rows, list(_CHECKS), ["statistic", "is_violated", "remedy"])
