"""Rounded and censored observations, alone and mixed with point observations."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from jeffreys_t import priors
from jeffreys_t.specification.observations import LEFT, RIGHT
from tests.datasets import load
from tests.guard.cases import AFFAIRS, build_observations, read_observations, simulate_continuous
from tests.specs import assess_observations

DEFAULT, NORMAL = priors.Independence(), priors.Normal()
parametrize_families = pytest.mark.parametrize("prior", [DEFAULT, NORMAL], ids=["t", "normal"])


def test_affairs_censored_at_zero_has_low_threshold():
    frame = load(AFFAIRS[0])
    data = read_observations(
        frame, AFFAIRS[1], censored=np.where(frame.affairs == 0, "left", "none")
    )
    report = assess_observations(data, DEFAULT)
    sevens = (frame.affairs == 7).sum()
    assert report.verdict != "improper"
    assert report.nu_threshold == pytest.approx((sevens - 5) / (601 - sevens))
    assert assess_observations(data, NORMAL).verdict == "proper"


@pytest.mark.parametrize("prior", [DEFAULT, NORMAL, priors.ReferenceNuFirst()], ids=str)
def test_rounded_data_need_no_nu_min(prior):
    X, y = simulate_continuous(5000, 10)
    for data in (
        read_observations("carData/Davis", "weight ~ repwt", resolution=1),
        build_observations(None, np.repeat([1, 2, 3, 4, 5], [5, 20, 120, 40, 15]), resolution=1),
        build_observations(X, (3 + y / 3).round().clip(1, 5), resolution=1),
    ):
        report = assess_observations(data, prior)
        assert (report.verdict, report.nu_min) == ("proper", 0)


@parametrize_families
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (0.1, 4.7), (1 / 3, 0), (1, 1e8), (1e-8, 0)])
def test_intervals_that_only_touch_are_proper(prior, unit, shift):
    y = shift + unit * np.array([1, 1, 1, 1, 1, 2, 2])
    for width_factor, verdict in ((1, "proper"), (1 + 1e-9, "improper"), (1 - 1e-9, "proper")):
        assert (
            assess_observations(
                build_observations(None, y, resolution=unit * width_factor), prior, 0
            ).verdict
            == verdict
        )


@parametrize_families
@pytest.mark.parametrize("n", [40, 5000])
def test_hyperplane_through_all_intervals_is_improper(prior, n):
    X, y = simulate_continuous(n, 3)
    inside = build_observations(X, (X @ [0.3, 2, -1]).round(), resolution=1)
    assert "passes through every" in assess_observations(inside, prior).reason
    assert (
        assess_observations(build_observations(X, X[:, 1] > 0, resolution=1), prior).verdict
        == "improper"
    )
    assert (
        assess_observations(
            build_observations(X, np.sin(99 * y) > 0, resolution=1), prior, 0
        ).verdict
        == "proper"
    )


def test_reference_prior_requires_two_violated_intervals():
    prior = priors.ReferenceNuFirst()
    assert (
        assess_observations(build_observations(None, [1, 1, 1, 2], resolution=1), prior, 0).verdict
        == "improper"
    )
    assert (
        assess_observations(build_observations(None, [1, 1, 2, 2], resolution=1), prior, 0).verdict
        == "proper"
    )


def test_violated_censored_rows_do_not_ensure_propriety_near_nu_zero():
    data = build_observations(None, [1, 3, 3, 3, 5], resolution=1, censored=[LEFT, 0, 0, 0, RIGHT])
    assert assess_observations(data, DEFAULT, 0).verdict == "improper"
    assert (
        assess_observations(data, priors.Gamma(), 0).verdict
        == assess_observations(data, NORMAL).verdict
        == "proper"
    )
    assert assess_observations(data, DEFAULT).floor_is_automatic


def test_jeffreys_rule_prior_is_improper_for_rounded_data():
    data = build_observations(None, np.repeat([1, 2, 3, 4], [10, 40, 40, 10]), resolution=1)
    rule = priors.JeffreysRule().bind_column_count(1)
    report = assess_observations(data, rule)
    assert (report.verdict, report.nu_threshold) == ("improper", pytest.approx(1 / 60))
    assert assess_observations(data, rule, 0.5).verdict == "proper"


def build_one_way_layout(level, sides):
    """Build three levels of six rows each, and censor the rows of `level` according to `sides`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.repeat(list("abc"), 6), "x": np.tile(np.arange(6.0), 3)})
    frame["y"], frame["side"] = rng.normal(size=18), "none"
    names = {"l": "left", "r": "right", "n": "none"}
    frame.loc[frame.g == level, "side"] = [names[side] for side in sides]
    return frame


@parametrize_families
@pytest.mark.parametrize("sides", ["llllll", "rrrrrr"])
@pytest.mark.parametrize("formula", ["y ~ g + x", "y ~ g + I(x + 1e8)", "y ~ g + I(x * 1e-8)"])
@pytest.mark.parametrize(
    ("level", "name", "rows"),
    [("b", "coefficient of 'g[T.b]'", "6, 7, 8, 9, 10, 11"), ("a", "reference level", "0, 1, 2")],
)
def test_a_wholly_censored_level_is_refused_by_name(prior, sides, formula, level, name, rows):
    report = assess_observations(
        read_observations(build_one_way_layout(level, sides), formula, censored="side"), prior
    )
    assert report.verdict == "improper"
    assert name in report.reason
    assert f"(rows {rows}" in report.reason
    one_uncensored = read_observations(
        build_one_way_layout(level, "n" + sides[1:]), formula, censored="side"
    )
    assert assess_observations(one_uncensored, prior).verdict != "improper"


@parametrize_families
@pytest.mark.parametrize("sides", ["lllrrr", "nlllll", "llnrrr"])
def test_slope_unconstrained_by_censored_rows_is_refused(prior, sides):
    report = assess_observations(
        read_observations(build_one_way_layout("c", sides), "y ~ g * x", censored="side"), prior
    )
    assert report.verdict == "improper"
    assert "'g[T.c]:x'" in report.reason


@pytest.mark.parametrize(
    ("formula", "sides", "threshold"),
    [
        ("y ~ g", "lrrrrr", 1),  # One dimension, against one row.
        ("y ~ g", "lllrrr", 1 / 3),
        ("y ~ g * x", "lrlrlr", 1),  # Two dimensions, against two rows.
        ("y ~ g * x", "llnlll", 1),  # Two dimensions, against the density of one row.
    ],
)
def test_term_constrained_by_few_rows_has_positive_threshold(formula, sides, threshold):
    data = read_observations(build_one_way_layout("c", sides), formula, censored="side")
    assert assess_observations(data, NORMAL).verdict == "proper"
    report = assess_observations(data, priors.Fixed(threshold))
    assert (report.verdict, report.nu_threshold) == ("improper", pytest.approx(threshold))
    assert assess_observations(data, priors.Fixed(threshold + 0.01)).verdict != "improper"
    assert assess_observations(data, priors.Fixed(2.5)).verdict == "proper"


@pytest.mark.parametrize("sides", ["lrlrlr", "llnlll", "lrnrll"])
def test_mass_per_log_radius_is_constant_at_threshold(sides):
    data = read_observations(build_one_way_layout("c", sides), "y ~ g * x", censored="side")
    nu, level = assess_observations(data, DEFAULT).nu_threshold, data.select_rows(slice(12, 18))
    angles = (np.arange(20_000)[:, None] + 0.5) * 2 * np.pi / 20_000

    def compute_mass_per_log_radius(radius):
        z = level.y - radius * (np.cos(angles) + np.sin(angles) * np.arange(6))
        likelihoods = np.where(
            level.is_point, stats.t.pdf(z, nu), special.stdtr(nu, -level.censored * z)
        )
        return radius**2 * likelihoods.prod(axis=1).mean()

    assert compute_mass_per_log_radius(1e9) == pytest.approx(
        compute_mass_per_log_radius(1e12), rel=0.02
    )


@parametrize_families
def test_minimum_row_count_excludes_censored_rows(prior):
    for sides in ([LEFT, RIGHT, 0, LEFT], [LEFT, RIGHT, RIGHT, LEFT]):
        report = assess_observations(build_observations(None, [1, 2, 3, 4], censored=sides), prior)
        assert "too few uncensored observations" in report.reason


def integrate_log_likelihood(data, nu, sigma):
    """Return the log of a location model's likelihood integrated over β, by quadrature."""
    below, above = data.bounds
    knots = np.unique(np.concatenate([data.y + below, data.y + above]))
    steps = sigma * np.sinh(np.linspace(-20, 20, 801))
    grid = np.unique(knots[np.isfinite(knots), None] + steps)[:, None]
    low, high = (data.y + below - grid) / sigma, (data.y + above - grid) / sigma
    sign = np.where(high > -low, -1, 1)
    inside = np.abs(special.stdtr(nu, sign * high) - special.stdtr(nu, sign * low))
    likelihoods = np.where(data.is_point, stats.t.pdf((data.y - grid) / sigma, nu) / sigma, inside)
    return math.log(np.trapezoid(likelihoods.prod(axis=1), grid[:, 0]))


@pytest.mark.parametrize(
    "data",
    [
        build_observations(None, [2, 2, 2, 5, 0, 0, 9], censored=[0, 0, 0, 0, LEFT, LEFT, LEFT]),
        build_observations(
            None, [2, 2, 2, 2, 4, 2], resolution=[0, 0, 0, 1, 1, 0], censored=[0] * 5 + [LEFT]
        ),
    ],
)
def test_mass_per_log_sigma_is_constant_at_threshold(data):
    threshold = assess_observations(data, DEFAULT).nu_threshold
    assert integrate_log_likelihood(data, threshold, 1e-6) == pytest.approx(
        integrate_log_likelihood(data, threshold, 1e-5), abs=0.02
    )


def compute_reference_threshold(data, b):
    """Compute ν* for integer data with p = 2, on a grid that meets every cell, edge and vertex."""
    below, above = data.bounds
    low, high = 2 * (data.y + below), 2 * (data.y + above)
    # In units of 1/240: x is 0, 1 or 2, so vertices are multiples of 60.
    grid = np.arange(-3000, 3001, 10)
    fits = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2) @ data.X.T
    on_edge = (fits == 120 * low) | (fits == 120 * high)
    violation_counts = ((fits < 120 * low) | (fits > 120 * high)).sum(axis=1)
    equation_counts = sum(on_edge[:, data.X[:, 1] == x].any(axis=1) for x in range(3)).clip(max=2)
    excess = on_edge[:, data.is_point].sum(axis=1) - equation_counts - b
    if (excess[violation_counts == 0] >= 0).any():
        return math.inf
    return (excess / violation_counts.clip(min=1)).max()


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([0.5, 1, 1, 2]), st.sampled_from([0.2, 0.5, 0.9]))
def test_mixed_observations_match_brute_force(seed, a, rounded):
    rng = np.random.default_rng(seed)
    x = np.append([0, 1, 2, 1], rng.integers(0, 3, rng.integers(1, 6)))
    data = build_observations(
        np.column_stack([np.ones(len(x)), x]),
        rng.integers(0, rng.integers(2, 4), len(x)),
        resolution=rng.random(len(x)) < rounded,
        censored=np.append([0] * 4, rng.integers(-1, 2, len(x) - 4)),
    )
    expected = compute_reference_threshold(data, 2 - 2 * a)
    assert assess_observations(data, priors.Normal(a=a)).verdict == (
        "improper" if expected == math.inf else "proper"
    )
    for nu in (0.1, 0.5, 1, 2.5):
        verdict = assess_observations(data, priors.Fixed(nu, a=a)).verdict
        assert (verdict == "improper") == (nu <= expected)


@parametrize_families
@pytest.mark.parametrize("extreme", [1e15, 1e40])
def test_linear_program_handles_extreme_predictor_and_limit(prior, extreme):
    X, y = simulate_continuous(60, 3)
    X[0, 1], y = extreme, np.append(np.sin(99 * y[:-1]) > 0, extreme)
    data = build_observations(X, y, resolution=1, censored=[0] * 59 + [LEFT])
    assert assess_observations(data, prior, 0).verdict == "proper"


def test_small_tie_that_satisfies_censored_rows_sets_threshold():
    X = np.column_stack([np.ones(6), [0, 1, 1, 2, 2, 2]])
    data = build_observations(X, [1, 0, 0, 0, 0, 0], censored=[0, 0, 0, RIGHT, RIGHT, RIGHT])
    assert (
        assess_observations(data, DEFAULT).nu_threshold == compute_reference_threshold(data, 0) == 1
    )
