"""The scale model's ν* and verdicts, against exhaustive search, quadrature and known values."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from jeffreys_t import priors
from jeffreys_t.design import build_design
from jeffreys_t.guard import assess_propriety
from jeffreys_t.specification.families import SkewT
from tests.guard.cases import STACKLOSS, read_observations, simulate_continuous
from tests.guard.scale_model.reference import (
    add_intercept,
    build_indicators,
    build_scale_observations,
    compute_threshold,
    simulate_tied_design,
)
from tests.specs import assess_observations, build_spec

INDEPENDENCE, NORMAL = priors.Independence(), priors.Normal()


def build_extreme_pair(distance):
    """Two equal responses at `distance`, and four others at 0 to 3."""
    W = add_intercept([0, 1, 2, 3, distance, distance])
    return build_scale_observations(None, [1, 2, 4, 7, 0, 0], W)


@pytest.mark.parametrize(
    ("data", "formula", "sigma", "expected"),
    [
        ("datasets/cars", "dist ~ speed", "~ speed", 1 / 7),
        ("MASS/mammals", "brain ~ body", "~ body", 0.0175),
        (*STACKLOSS, "~ Air_Flow", 0.4171),
        ("datasets/InsectSprays", "count ~ spray", "~ spray", 4 / 7),
        ("datasets/iris", "Petal_Width ~ Species", "~ Species", 4 / 3),
    ],
)
def test_threshold_of_real_data(data, formula, sigma, expected):
    observations = read_observations(data, formula, sigma=sigma)
    report = assess_observations(observations, INDEPENDENCE)
    assert report.nu_threshold == pytest.approx(expected, abs=5e-5)
    assert report.verdict != "improper"
    assert report.nu_min >= report.nu_threshold + 0.1
    assert (
        assess_observations(observations, INDEPENDENCE, report.nu_threshold).verdict == "improper"
    )
    assert assess_observations(observations, NORMAL).verdict != "improper"


@pytest.mark.parametrize("beta_is_proper", [False, True])
@pytest.mark.parametrize(("kind", "seed_count"), [("factor", 12), ("line", 10), ("plane", 6)])
def test_verdicts_match_exhaustive_search(kind, seed_count, beta_is_proper):
    verdicts = set()
    for seed in range(seed_count):
        X, y, W = simulate_tied_design(kind, seed)
        expected = compute_threshold(X, y, W, beta_is_proper)
        observations = build_scale_observations(X, y, W)
        for nu in (expected or 0.01, expected + 0.01, math.inf):
            prior = priors.Fixed(nu) if nu < math.inf else NORMAL
            report = assess_observations(observations, prior, beta_is_proper=beta_is_proper)
            assert (report.verdict == "improper") == (nu <= expected), (seed, nu)
            if nu < math.inf:
                assert report.nu_threshold == pytest.approx(expected), seed
            verdicts.add(report.verdict)
    assert kind != "factor" or verdicts == {"proper", "improper"}


def compute_log_marginal(y, log_sigma, nu):
    """Integrate the likelihood over a mean, on a grid that resolves each distance from each y."""
    log_steps = np.arange(log_sigma.min() - 12, log_sigma.max() + 12, 0.05)
    terms = []
    for center in np.unique(y):
        for offsets in (np.exp(log_steps), -np.exp(log_steps)):
            residuals = (y - center)[:, None] - offsets
            is_nearest = np.abs(offsets) <= np.abs(residuals).min(axis=0)
            densities = stats.t.logpdf(residuals / np.exp(log_sigma)[:, None], nu)
            terms.append((densities.sum(axis=0) - log_sigma.sum() + log_steps)[is_nearest])
    return special.logsumexp(np.concatenate(terms))


@pytest.mark.parametrize(
    "observations",
    [
        build_extreme_pair(5),
        build_scale_observations(
            None, [0, 0, 1, 3, 0, 2, 5, 7], build_indicators([0] * 4 + [1] * 4)
        ),
        build_scale_observations(None, [3, 1, 4, 0, 0, 0, 2], add_intercept([0, 1, 2, 2, 4, 6, 3])),
    ],
)
def test_integrated_likelihood_stops_growing_at_threshold(observations):
    threshold, W = (
        assess_observations(observations, INDEPENDENCE).nu_threshold,
        observations.scale_design,
    )
    position = W[:, 1]
    rays = [sign * (position - knot) for knot in np.unique(position) for sign in (1, -1)]
    rays = [ray / np.abs(ray).max() for ray in [*rays, np.ones(len(W))]]

    def compute_max_slope(nu):
        return max(
            compute_log_marginal(observations.y, -50 * ray, nu)
            - compute_log_marginal(observations.y, -40 * ray, nu)
            for ray in rays
        )

    assert compute_max_slope(0.95 * threshold) > 0 > compute_max_slope(1.05 * threshold)


def test_equal_rows_at_an_extreme_predictor_are_improper_for_every_family():
    assert assess_observations(build_extreme_pair(5), INDEPENDENCE).nu_threshold == pytest.approx(1)
    assert assess_observations(build_extreme_pair(5), NORMAL).verdict != "improper"
    for prior in (INDEPENDENCE, NORMAL):
        report = assess_observations(build_extreme_pair(9), prior)
        assert (report.verdict, report.exact_positions) == ("improper", (4, 5))
        assert report.nu_threshold == math.inf


def test_levels_with_a_shared_mean_have_the_threshold_of_their_union():
    y, W = [0, 0, 1, 3, 0, 0, 2, 7, 4, 5, 6, 8, 9], build_indicators([0] * 4 + [1] * 4 + [2] * 5)
    for X, expected in ((None, 3 / 4), (W, 1 / 2)):
        report = assess_observations(build_scale_observations(X, y, W), INDEPENDENCE)
        assert (report.verdict, report.nu_threshold) == ("proper", pytest.approx(expected))


def test_union_is_found_among_many_levels():
    levels, y = np.repeat(np.arange(12), 5), np.arange(60.0) + 1
    y[0:30:5] = y[1:30:5] = y[30::5] = y[31::5] = [-1, -2, -3, -4, -5, -6]
    y[0:25:5] = y[1:25:5] = 0
    observations = build_scale_observations(None, y, build_indicators(levels))
    assert assess_observations(observations, INDEPENDENCE).nu_threshold == pytest.approx(9 / 15)


@pytest.mark.parametrize("prior", [INDEPENDENCE, NORMAL])
@pytest.mark.parametrize("row_count", [40, 3000])
@pytest.mark.parametrize("cause", ["rare predictor", "duplicates", "small level"])
def test_small_exact_fit_is_found_in_continuous_data(cause, row_count, prior):
    X, y = simulate_continuous(row_count, 3)
    column = np.zeros(row_count)
    if cause == "rare predictor":
        column[:3] = 1, 2, 4
    elif cause == "duplicates":
        column, X[1], y[1] = np.abs(X[:, 2]), X[0], y[0]
        column[:3] = 5 * row_count, 5 * row_count, 0
    else:
        column[:3] = 1
    report = assess_observations(
        build_scale_observations(X, y, add_intercept(X[:, 1], column)), prior
    )
    assert (report.verdict, report.nu_threshold) == ("improper", math.inf)


def test_ties_at_one_end_of_large_data_raise_the_threshold():
    x = np.arange(2000) % 50
    y = np.where((x >= 40) & (np.arange(2000) % 200 < 100), 0, simulate_continuous(2000, 1)[1])
    # Along v = x − knot, the zeros gain their v, less one basis row, and lower rows lose theirs.
    rays = [np.ones(2000), *(x - knot for knot in range(49))]
    expected = max(
        (v[y == 0].clip(min=0).sum() - v.max() + v.clip(max=0).sum()) / v[y != 0].clip(min=0).sum()
        for v in rays
    )
    report = assess_observations(build_scale_observations(None, y, add_intercept(x)), INDEPENDENCE)
    assert expected > 0.2
    assert report.nu_threshold == pytest.approx(expected, abs=0.03)
    assert report.nu_threshold <= expected + 1e-9


@pytest.mark.parametrize(
    ("row_count", "prior", "is_improper"),
    [
        (5, INDEPENDENCE, True),
        (6, INDEPENDENCE, False),
        (6, priors.ReferenceNuFirst(), True),
        (7, priors.ReferenceNuFirst(), False),
    ],
)
def test_untruncated_prior_needs_as_many_rows_as_coefficients(row_count, prior, is_improper):
    # For points on a circle, each v ≥ 0 is positive in all but 2 rows. Here p = k = 3.
    angles = 2 * np.pi * np.arange(row_count) / row_count
    W = add_intercept(np.cos(angles), np.sin(angles))
    observations = build_scale_observations(*simulate_continuous(row_count, 3), W)
    assert (assess_observations(observations, prior, 0).verdict == "improper") == is_improper


def test_certificate_for_a_continuous_predictor_exceeds_the_threshold():
    rng, certified_count = np.random.default_rng(0), 0
    for seed in range(12):
        W = add_intercept(np.arange(20) % 5)
        X, y = W[:, : 1 + seed % 2], rng.integers(0, 4 ** (1 + seed % 4), 20)
        threshold, observations = compute_threshold(X, y, W), build_scale_observations(X, y, W)
        for nu in (0.03, 0.3, 1, math.inf):
            prior = priors.Fixed(nu) if nu < math.inf else NORMAL
            is_certified = assess_observations(observations, prior).verdict == "proper"
            assert nu > threshold or not is_certified, (seed, nu)
            certified_count += is_certified
    assert certified_count >= 12


def test_small_data_without_ties_need_no_bound():
    X, y = simulate_continuous(30, 2)
    report = assess_observations(build_scale_observations(X, y, X), INDEPENDENCE)
    assert (report.verdict, report.nu_min) == ("proper", 0)


@pytest.mark.parametrize("kind", ["factor", "line", "plane"])
def test_report_is_invariant_to_row_order_units_and_coding(kind):
    rng = np.random.default_rng(1)
    for seed in range(100, 108):
        X, y, W = simulate_tied_design(kind, seed)
        expected = assess_observations(build_scale_observations(X, y, W), INDEPENDENCE)
        order, k = rng.permutation(len(y)), W.shape[1]
        coding = np.triu(rng.integers(1, 4, (k, k))) * 10.0 ** rng.integers(-6, 6, k)
        changed = build_scale_observations(
            1e-3 * X[order],
            1e4 * y[order] - 7,
            (W @ coding)[order],
            weights=rng.uniform(1, 2, len(y)),
        )
        actual = assess_observations(changed, INDEPENDENCE)
        assert actual.verdict == expected.verdict, seed
        assert actual.nu_threshold == pytest.approx(expected.nu_threshold), seed
        assert actual.nu_min == pytest.approx(expected.nu_min), seed


@pytest.mark.parametrize("sigma", [None, "~ spray"])
def test_skewed_errors_have_the_symmetric_report(sigma):
    observations = read_observations("datasets/InsectSprays", "count ~ spray", sigma=sigma)
    spec = build_spec(observations, INDEPENDENCE)
    assert assess_propriety(replace(spec, family=SkewT())) == assess_propriety(spec)


@pytest.mark.parametrize(
    ("formula", "options", "needs_bound"),
    [
        ("y ~ x", {}, False),
        ("y ~ x", {"weights": np.full(9, 2.0)}, False),
        ("y ~ x", {"weights": np.arange(1.0, 10)}, True),
        ("y ~ 0 + x", {}, True),
    ],
)
def test_skewed_errors_need_nu_min_unless_the_intercept_absorbs_the_shift(
    formula, options, needs_bound
):
    x, y = np.random.default_rng(4).normal(size=(2, 9))
    observations = build_design(formula, {"x": x, "y": y}, **options).observations
    symmetric = build_spec(observations, INDEPENDENCE, "auto")
    skewed = replace(symmetric, family=SkewT())
    assert assess_propriety(symmetric).nu_min == 0
    report = assess_propriety(skewed)
    assert (report.verdict, report.nu_min > 0) == ("proper", needs_bound)
    expected = "not refuted" if needs_bound else "proper"
    assert assess_propriety(replace(skewed, nu_min=0)).verdict == expected


@pytest.mark.parametrize("prior", [INDEPENDENCE, NORMAL])
@pytest.mark.parametrize(
    ("last_level", "row_arguments", "expected"),
    [
        ([4, 4, 4], {"resolution": 1}, "improper"),
        ([4, 4, 5], {"resolution": 1}, "proper"),
        ([4, 4, 5], {"resolution": 1.5}, "improper"),
        ([4, 5, 7], {"censored": [0] * 4 + [1, 1, 1]}, "improper"),
        ([4, 5, 7], {"censored": [0] * 4 + [1, 1, 0]}, "improper"),
        ([4, 5, 7], {"censored": [0] * 4 + [0, 1, 1]}, "not refuted"),
        ([4, 5, 7], {"censored": [0] * 4 + [0, 0, 1]}, "proper"),
    ],
)
def test_verdict_for_intervals(last_level, row_arguments, expected, prior):
    W = build_indicators([0] * 4 + [1] * 3)
    observations = build_scale_observations(None, [0, 2, 6, 9, *last_level], W, **row_arguments)
    assert assess_observations(observations, prior).verdict == expected


@pytest.mark.parametrize(
    ("sigma_power", "expected"), [(None, "improper"), (math.inf, "proper"), (1.0, "unknown")]
)
def test_verdict_under_other_priors_on_gamma(sigma_power, expected):
    report = assess_observations(build_extreme_pair(9), INDEPENDENCE, sigma_power=sigma_power)
    assert (report.verdict, report.nu_min) == (expected, 0)


def test_predictor_that_varies_only_in_censored_rows_is_improper():
    W, censored = add_intercept([0, 0, 0, 0, 1, 2, 4]), [0] * 4 + [1] * 3
    observations = build_scale_observations(None, [0, 2, 6, 9, 4, 5, 7], W, censored=censored)
    report = assess_observations(observations, INDEPENDENCE)
    assert report.verdict == "improper"
    assert "(rows 4, 5, 6) has too few uncensored" in report.reason


def test_scale_design_without_a_constant_is_unknown():
    observations = build_scale_observations(None, [1, 2, 4, 7], [[1], [2], [3], [5]])
    assert assess_observations(observations, INDEPENDENCE).verdict == "unknown"
