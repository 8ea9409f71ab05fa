"""Point observations: ties, Theorem 1, and the lower bound on ν."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jeffreys_t import priors
from jeffreys_t.guard.exact_fit.points import PointRows
from jeffreys_t.guard.exact_fit.ties import TieSearch
from jeffreys_t.guard.rank import decompose_rank
from tests.datasets import load
from tests.guard.cases import (
    AFFAIRS,
    HILLS,
    LONGLEY,
    STACKLOSS,
    build_observations,
    count_max_exact_fit,
    is_exact_fit,
    read_observations,
    simulate_continuous,
)
from tests.specs import assess_observations

DEFAULT = priors.Independence()
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)

KNOWN_THRESHOLDS = [
    (LONGLEY, 7, 0, 7 / 9),
    (STACKLOSS, 8, 4 / 13, 8 / 13),
    (("MASS/phones", "calls ~ year"), 3, 1 / 21, 1 / 7),
    (HILLS, 4, 1 / 31, 4 / 31),
    (("robustbase/starsCYG", "log_light ~ log_Te"), 5, 1 / 14, 5 / 42),
    (("MASS/newcomb", "dat ~ 1"), 7, 6 / 59, 7 / 59),
    (AFFAIRS, 451, 223 / 75, 451 / 150),
]
parametrize_known_thresholds = pytest.mark.parametrize(
    ("case", "s", "threshold", "rule_threshold"),
    KNOWN_THRESHOLDS,
    ids=[row[0][0] for row in KNOWN_THRESHOLDS],
)


@parametrize_known_thresholds
def test_known_thresholds_are_found_and_are_sharp(case, s, threshold, rule_threshold):
    data = read_observations(*case)
    rule = priors.JeffreysRule().bind_column_count(data.p)
    for prior, expected in ((DEFAULT, threshold), (rule, rule_threshold)):
        report = assess_observations(data, prior, expected)
        assert (report.n_exact, report.nu_threshold) == (s, pytest.approx(expected))
        assert report.verdict == ("improper" if expected else "proper")
        assert len(report.exact_rows) == (s if threshold else 0)
        verdict_above = assess_observations(data, prior, expected + 1e-6).verdict
        assert verdict_above == ("proper" if data.n < 100 else "not refuted")
    assert assess_observations(data, rule).verdict == "improper"


@parametrize_known_thresholds
def test_ties_are_invariant_to_units_and_row_order(case, s, threshold, rule_threshold):
    data = read_observations(*case)
    X, y, last_column = data.X, data.y, np.eye(data.p)[-1] * (data.p > 1)
    versions = [
        (X, y + 1e8),
        (X, y * 1e8),
        (X, y * 1e-8),
        (X, y / 3),
        (X * 1e8**last_column, y),
        (X * 1e-8**last_column, y * np.pi),
        (X + 1e8 * last_column, y),
        (X - X.mean(axis=0) * last_column, y - y.mean()),
    ]
    for version in versions:
        assert assess_observations(build_observations(*version), DEFAULT).n_exact == s
    shuffled = data.select_rows(np.random.default_rng(1).permutation(data.n))
    assert set(assess_observations(shuffled, DEFAULT).exact_rows) == set(
        assess_observations(data, DEFAULT).exact_rows
    )


@st.composite
def generate_integer_data(draw):
    p = draw(st.integers(1, 3))
    n = draw(st.integers(p + 1, 8))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    X = rng.integers(-1, draw(st.integers(2, 4)), (n, p))
    if draw(st.booleans()):
        X[:, 0] = 1
    return X, rng.integers(0, draw(st.sampled_from([2, 4, 30])), n)


@SEEDED
@given(generate_integer_data(), st.sampled_from([0.5, 1, 2]), st.sampled_from([0, 0.25, 0.5, 1, 3]))
def test_verdict_matches_brute_force(data, a, nu_min):
    X, y = data
    n, p = X.shape
    report = assess_observations(
        build_observations(X / 10, y / 100), priors.Independence(a=a), nu_min
    )
    if np.linalg.matrix_rank(X) < p or n - p + 2 * a - 2 <= 0:
        assert report.verdict == "improper"
        return
    s = count_max_exact_fit(X, y)
    excess = s - p + 2 * a - 2
    is_proper = s < n and (excess <= 0 or excess < nu_min * (n - s))
    assert (report.verdict, report.n_exact) == ("proper" if is_proper else "improper", s)
    indices = list(report.exact_positions)
    assert is_exact_fit(X[indices], y[indices])


@settings(SEEDED, max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from([2, 5, 40]), st.integers(2, 9))
def test_search_and_certificates_bound_enumerated_count(seed, p, y_values, x_values):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(60), rng.integers(0, x_values, (60, p - 1))])
    data, indices = build_observations(X, rng.integers(0, y_values, 60)), np.arange(60)
    decomposition = decompose_rank(X, indices)
    assume(decomposition.rank == p)
    s = assess_observations(data, DEFAULT).n_exact
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TieSearch, "_enumeration", None)
        ties = TieSearch(PointRows(data, indices, decomposition))
        tie_indices = ties.find_largest(3)[0].indices
        assert 0.8 * s <= len(tie_indices) <= s
        assert is_exact_fit(X[tie_indices], data.y[tie_indices])
        assert not ties.certify_max_count(s - 1)
        assert ties.certify_max_count(min(2 * s + 10, 59))


@pytest.mark.parametrize(("n", "p"), [(30, 3), (150, 2), (500, 5), (3000, 1), (5000, 10)])
@pytest.mark.parametrize("change", ["none", "shift", "outlier"])
def test_continuous_data_have_no_false_ties(n, p, change):
    for seed in range(5):
        X, y = simulate_continuous(n, p, seed)
        y[3] = 1e15 if change == "outlier" else y[3]
        y += 1e8 * (change == "shift")
        report = assess_observations(build_observations(X, y), DEFAULT)
        # So large a shift can round two responses to the same number, and that tie is real.
        assert report.n_exact == (p if p > 1 else np.unique(y, return_counts=True)[1].max())
        assert report.verdict != "improper"
        assert (report.nu_min == 0) == (n <= 150) or p == 1


def test_shift_creates_no_ties_when_dummies_span_the_intercept():
    for seed in range(10):
        X, y = simulate_continuous(77, 3, seed)
        X = np.column_stack([np.eye(2)[np.arange(77) % 2], X[:, 1:]])
        assert assess_observations(build_observations(X, y + 1e8), DEFAULT).n_exact == 4


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("is_alone", [False, True])
def test_extreme_response_does_not_change_ties_of_one_way_layout(size, level, is_alone):
    group = np.repeat(np.arange(3), size)
    group = np.append(level, group[group != level] if is_alone else group)
    X = np.column_stack([np.ones(len(group)), group == 1, group == 2])
    y = np.append(1e15, np.random.default_rng(0).normal(size=len(group) - 1))
    assert assess_observations(build_observations(X, y), DEFAULT).n_exact == 3
    assert assess_observations(build_observations(X, y), priors.Normal()).verdict == "proper"
    y[np.flatnonzero(group == 1)[:3]] = 0.25
    assert assess_observations(build_observations(X, y), DEFAULT).n_exact == 5


@pytest.mark.parametrize(("n", "p", "fraction"), [(100, 3, 0.1), (500, 5, 0.2), (5000, 10, 0.3)])
def test_exact_fit_in_continuous_data_is_found(n, p, fraction):
    X, y = simulate_continuous(n, p)
    indices = np.arange(0, n, round(1 / fraction))
    y[indices] = X[indices] @ (np.linalg.lstsq(X, y)[0] + 0.1)
    assert assess_observations(build_observations(X, y), DEFAULT).exact_positions == tuple(indices)


def test_large_one_way_layout_is_counted_and_certified():
    rng = np.random.default_rng(0)
    group = rng.integers(0, 6, 20_000)
    y = (group + 3 * rng.normal(size=20_000)).round()
    s = sum(np.unique(y[group == g], return_counts=True)[1].max() for g in range(6))
    report = assess_observations(build_observations(np.eye(6)[group], y), DEFAULT)
    assert (report.verdict, report.n_exact) == ("proper", s)


@pytest.mark.parametrize(
    ("name", "formula", "tie_condition"),
    [
        ("AER/CPS1988", "wage ~ education + experience + region", "wage == 712.25"),
        ("ggplot2/diamonds", "x ~ y + cut + color + clarity", "abs(x - y + 0.03) < 1e-9"),
        ("nycflights13/flights", "arr_delay ~ dep_delay + carrier", "arr_delay == dep_delay - 9"),
    ],
)
def test_large_ties_in_real_data_are_found(name, formula, tie_condition):
    frame = load(name)
    data = read_observations(frame, formula)
    report = assess_observations(data, DEFAULT)
    assert report.n_exact >= frame.eval(tie_condition).sum() > 500
    tied_observations = data.select_rows(np.array(report.exact_positions))
    assert (
        np.abs(
            tied_observations.y
            - tied_observations.X @ np.linalg.lstsq(tied_observations.X, tied_observations.y)[0]
        ).max()
        < 1e-7
    )


def test_auto_sets_nu_min_unless_certified_unnecessary():
    longley, stackloss = (
        assess_observations(read_observations(*LONGLEY), DEFAULT),
        assess_observations(read_observations(*STACKLOSS), DEFAULT),
    )
    assert (longley.verdict, longley.nu_min, longley.floor_is_automatic) == ("proper", 0, False)
    assert (stackloss.verdict, stackloss.floor_is_automatic) == ("proper", True)
    assert stackloss.nu_min == pytest.approx(4 / 13 + 3 / 13)
    large_report = assess_observations(build_observations(*simulate_continuous(500, 5)), DEFAULT)
    assert (large_report.verdict, large_report.nu_min) == ("not refuted", 0.1)
    assert "50 observations on one hyperplane" in large_report.reason  # (50 − 5)/450 = 0.1
    assert (
        assess_observations(build_observations(*simulate_continuous(500, 5)), DEFAULT, 1.0).verdict
        == "proper"
    )


def test_auto_refuses_from_a_threshold_of_two():
    refused = assess_observations(build_observations(None, [0] * 7 + [1, 2, 3]), DEFAULT)
    assert (refused.verdict, refused.nu_threshold, refused.nu_min) == ("improper", 2, 0)
    assert (
        assess_observations(build_observations(None, [0] * 6 + [1, 2, 3]), DEFAULT).verdict
        == "proper"
    )


def test_ties_ignore_weights_and_subtract_offset():
    data, rng = read_observations(*HILLS), np.random.default_rng(0)
    expected = assess_observations(data, DEFAULT).exact_positions
    weighted = build_observations(data.X, data.y, weights=rng.uniform(0.1, 9, data.n))
    assert assess_observations(weighted, DEFAULT).exact_positions == expected
    offset = rng.normal(0, 1e4, data.n)
    assert (
        assess_observations(
            build_observations(data.X, data.y + offset, offset=offset), DEFAULT
        ).n_exact
        == 4
    )
    assert (
        assess_observations(build_observations(data.X, data.y, offset=offset), DEFAULT).n_exact == 3
    )
