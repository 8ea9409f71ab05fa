import numpy as np
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from jeffreys_t.numerics.diagnostics import compute_diagnostics


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(st.integers(2, 5), st.integers(40, 400), st.floats(-0.9, 0.99), st.booleans())
def test_diagnostics_match_arviz_with_tail_probability_of_five_percent(
    chains, draws, autocorrelation, has_ties
):
    rng = np.random.default_rng(draws)
    x = lfilter([1], [1, -autocorrelation], rng.standard_t(2, (chains, draws))) + rng.random(
        (chains, 1)
    )
    x = np.round(x, 1) if has_ties else x
    expected = [
        array_stats.ess(x, method="bulk"),
        array_stats.ess(x, method="tail", prob=0.05),
        array_stats.rhat(x),
    ]
    np.testing.assert_allclose(compute_diagnostics(x[None])[:, 0], expected, rtol=1e-9)
