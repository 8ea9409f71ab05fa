"""Row order, dtype and centering change neither the verdict nor the posterior."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jeffreys_t as jt
from tests.references import PROBABILITIES, assert_quantiles_match

CHANGES = {
    "row order": lambda data: ("y ~ x + z", data.sample(frac=1, random_state=0)),
    "float32": lambda data: ("y ~ x + z", data.astype("float32")),
    "centering": lambda data: ("y ~ center(x) + center(z)", data),
}


def simulate_tied_data(seed, tied_count):
    """Decimal data far from the origin, with `tied_count` of 40 observations on one hyperplane."""
    rng = np.random.default_rng(seed)
    x, z = 1000 + rng.integers(100, size=40) / 10, rng.integers(30, size=40)
    errors = np.where(np.arange(40) < tied_count, 0, rng.standard_t(3, 40))
    return pd.DataFrame({"x": x, "z": z, "y": 0.3 * (x - 1000) - 0.1 * z + errors}).round(2)


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), tied_count=st.sampled_from([0, 8, 32]))
def test_verdict_and_posterior_are_invariant(change, seed, tied_count):
    data = simulate_tied_data(seed, tied_count)
    arguments = ("y ~ x + z", data), CHANGES[change](data)
    expected, actual = (jt.check_propriety(*each) for each in arguments)
    assert (actual.verdict, actual.n_exact) == (expected.verdict, expected.n_exact)
    assert actual.nu_min == expected.nu_min
    if expected.verdict == "improper":
        return
    expected, actual = (jt.fit(*each, random_seed=0).idata["posterior"] for each in arguments)
    pairs = [(actual["beta"][..., j], expected["beta"][..., j]) for j in (1, 2)]
    for values, reference in (*pairs, *((actual[k], expected[k]) for k in ("sigma", "nu"))):
        assert_quantiles_match(values, PROBABILITIES, np.quantile(reference, PROBABILITIES), 0.03)
