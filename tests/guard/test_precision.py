"""Centering, scaling, row order and rounding for storage do not change the guard's report."""

import numpy as np
import pandas as pd
import pytest

from jeffreys_t import priors
from tests.datasets import load
from tests.guard.cases import (
    build_observations,
    read_observations,
    simulate_continuous,
    simulate_imputed,
)
from tests.specs import assess_observations

DEFAULT = priors.Independence()
ORIGINS = [20, 1987, 3e5, 1e8]


def get_result(observations):
    report = assess_observations(observations, DEFAULT)
    return report.verdict, report.n_exact, report.nu_min


def simulate_decimals(origin, n, seed=0):
    """Simulate decimal columns; half of the rows of `linear` and of `quadratic` are exact in x."""
    rng = np.random.default_rng(seed)
    k, j = rng.integers(0, 2000, (2, n))
    errors = np.arange(n) % 2 * rng.normal(0, 9, n)
    columns = {
        "x": origin + k / 100,
        "z": origin + j / 100,
        "total": 2 * origin + (k + j) / 100,
        "group": np.arange(n) // 2 % 2,
        "linear": origin + 0.07 * k + errors,
        "quadratic": 1e-4 * k**2 + errors,
    }
    return pd.DataFrame(columns).round(4)


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("n", [24, 600])
def test_centering_and_scaling_preserve_ties(origin, n):
    data = simulate_decimals(origin, n)
    expected = get_result(read_observations(data, "linear ~ x"))
    assert expected[1] == n // 2
    for term in ("center(x)", "scale(x)", "poly(x, 1)", f"I(x - {origin})"):
        assert get_result(read_observations(data, f"linear ~ {term}")) == expected
    assert get_result(read_observations(data, "scale(linear) ~ scale(x)")) == expected
    for formula in ("quadratic ~ poly(x, 2)", "linear ~ scale(x) * group"):
        assert get_result(read_observations(data, formula))[1] == n // 2


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("term", ["center({})", "scale({})", "poly({}, 1)"])
def test_centering_and_scaling_preserve_collinearity(origin, term):
    data = simulate_decimals(origin, 50)
    formula = "linear ~ " + " + ".join(map(term.format, ["x", "z", "total"]))
    report = assess_observations(read_observations(data, formula), priors.Normal())
    assert report.verdict == "improper"
    assert "total" in report.reason
    data.loc[7, "total"] += 0.01
    assert (
        assess_observations(read_observations(data, formula), priors.Normal()).verdict == "proper"
    )


def test_scaling_preserves_collinearity_of_full_precision_columns():
    x, z, y = np.random.default_rng(0).normal(5000, 1, (3, 60))
    data = pd.DataFrame({"x": x, "z": z, "total": x + z, "y": y})
    observations = read_observations(data, "y ~ scale(x) + scale(z) + scale(total)")
    assert assess_observations(observations, priors.Normal()).verdict == "improper"


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("datasets/quakes", "stations ~ mag + depth"),
        ("datasets/iris", "Sepal_Length ~ Sepal_Width + Petal_Length + Species"),
        ("AER/CPS1985", "wage ~ education + experience + gender"),
    ],
)
def test_search_does_not_depend_on_row_order(name, formula):
    data, rng = read_observations(load(name), formula), np.random.default_rng(0)
    for _ in range(4):
        assert get_result(data.select_rows(rng.permutation(data.n))) == get_result(data)


STORAGE_FORMATS = {
    "4 decimals": lambda y: y.round(4),
    "8 decimals": lambda y: y.round(8),
    "7 digits": lambda y: np.char.mod("%.7g", y).astype(float),
    "float32": lambda y: y.astype(np.float32),
    "other units": lambda y: (y.round(5) - y.mean()) / y.std(),
}


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
@pytest.mark.parametrize(
    ("n", "p", "s"), [(40, 2, 12), (600, 4, 150), (600, 4, 380), (6000, 3, 3500)]
)
def test_rounded_imputed_rows_are_an_exact_fit(storage_format, n, p, s):
    X, y = simulate_imputed(n, p, s, seed=1)
    observations = build_observations(X, STORAGE_FORMATS[storage_format](y))
    expected, actual = (
        assess_observations(build_observations(X, y), DEFAULT),
        assess_observations(observations, DEFAULT),
    )
    assert expected.n_exact == s
    assert actual.verdict == expected.verdict
    # Rows at the edge of the rounding interval can fall on either side of the cut.
    assert len(set(actual.exact_positions) ^ set(range(s))) <= s // 100
    shuffled = observations.select_rows(np.random.default_rng(0).permutation(n))
    assert get_result(shuffled) == get_result(observations)


@pytest.mark.parametrize("sigma", [0.3, 1, 3])
@pytest.mark.parametrize("outlier_count", [0, 10, 60])
def test_integer_responses_near_a_hyperplane_are_not_an_exact_fit(sigma, outlier_count):
    rng = np.random.default_rng(0)
    X = simulate_continuous(300, 3)[0]
    y = X @ [3, 2000, -700] + rng.normal(0, sigma, 300)
    y[:outlier_count] += rng.normal(0, 500, outlier_count)
    inliers = np.arange(outlier_count, 300)
    assert (
        assess_observations(
            build_observations(X, y.round()), DEFAULT, candidate_fits=(inliers,)
        ).n_exact
        < 10
    )


@pytest.mark.parametrize("seed", range(5))
def test_crossing_exact_fit_is_found(seed):
    X, y = simulate_continuous(400, 6, seed)
    y[:80] = X[:80] @ np.random.default_rng(seed + 9).normal(0, 3, 6)
    assert assess_observations(build_observations(X, y), DEFAULT).exact_positions == tuple(
        range(80)
    )


@pytest.mark.parametrize(
    ("start", "stop", "n", "degree"),
    [(-8.8, -3.1, 82, 10), (1970, 1999, 30, 4), (1900, 2020, 500, 5)],
)
@pytest.mark.parametrize("sigma", [0.003, 1])
def test_ill_conditioned_polynomial_is_not_an_exact_fit(start, stop, n, degree, sigma):
    X = np.vander(np.linspace(start, stop, n), degree + 1, increasing=True)
    y = np.tanh(np.linspace(-3, 3, n)) + np.random.default_rng(0).normal(0, sigma, n)
    assert assess_observations(build_observations(X, y), priors.Normal()).verdict == "proper"
    assert get_result(build_observations(X, y))[1] == degree + 1
    assert (
        assess_observations(build_observations(X, 2 + 3 * X[:, 1]), priors.Normal()).verdict
        == "improper"
    )


def test_censored_rows_of_a_candidate_fit_are_not_exact():
    X, y = simulate_continuous(200, 2)
    limit = np.median(y)
    observations = build_observations(X, np.minimum(y, limit), censored=y > limit)
    report = assess_observations(observations, DEFAULT, candidate_fits=(np.flatnonzero(y > limit),))
    assert report.n_exact == 2
