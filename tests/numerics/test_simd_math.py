"""The SIMD `exp` and `log1p`, and the row statistics, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import special

from jeffreys_t.numerics import simd_math
from jeffreys_t.numerics.row_statistics import compute_log_mean_exp, compute_row_quantiles


@pytest.mark.parametrize("name", ["exp", "log1p"])
def test_function_matches_numpy_over_the_whole_range(name):
    rng = np.random.default_rng(0)
    sizes = [10 ** rng.uniform(-300, 308, 9000), rng.uniform(0, 760, 9000), rng.random(9000)]
    sizes = np.concatenate([*sizes, [0, 1, 709.7, 745, np.finfo(float).max, np.inf, np.nan]])
    values = np.append(sizes, -sizes)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(values)
    actual = np.empty(len(values))
    getattr(simd_math, f"fill_{name}")(values, actual)
    np.testing.assert_allclose(actual, expected, rtol=1e-15, atol=1e-323)


@pytest.mark.parametrize("probabilities", [[0.5], [0.123], [1.0], [0.5, 0.025, 0.975]])
@pytest.mark.parametrize("width", [1, 8, 301])
def test_row_quantiles_match_numpy(width, probabilities):
    values = np.random.default_rng(0).normal(size=(5, width))
    expected = np.quantile(values, probabilities, axis=1)
    np.testing.assert_allclose(compute_row_quantiles(values, np.array(probabilities)), expected)


def test_log_mean_exp_matches_scipy_where_exp_underflows():
    values = np.array([[-2000, -2001, -np.inf], [-np.inf] * 3, [900, 0, 899]])
    np.testing.assert_allclose(compute_log_mean_exp(values), special.logsumexp(values, 1, 1 / 3))
