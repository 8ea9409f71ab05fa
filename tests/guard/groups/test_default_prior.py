"""The guard's verdicts for group effects under the default prior."""

from fractions import Fraction
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt
from jeffreys_t.design import build_design
from jeffreys_t.guard import assess_propriety
from jeffreys_t.guard.exact_fit import projection
from jeffreys_t.guard.groups import exact_fits
from jeffreys_t.priors import Independence
from jeffreys_t.specification.families import StudentT
from jeffreys_t.specification.regression_spec import RegressionSpec
from tests.datasets import load
from tests.guard.cases import count_max_exact_fit, reduce_rows

PENICILLIN = "diameter ~ 1 + (1 | plate) + (1 | sample)"
CROSSED = "y ~ x + (1 | g) + (1 | h)"


def simulate_frame(row_count=120, level_counts=(12, 5), seed=0):
    """Simulate crossed intercepts with normal errors; `mu` is the linear predictor."""
    rng = np.random.default_rng(seed)
    g, h = np.arange(row_count) % level_counts[0], rng.integers(level_counts[1], size=row_count)
    x = rng.normal(size=row_count)
    mu = x / 2 + rng.normal(size=level_counts[0])[g] + rng.normal(size=level_counts[1])[h]
    return pd.DataFrame({"x": x, "g": g, "h": h, "mu": mu, "y": mu + rng.normal(size=row_count)})


def compute_exact_threshold(X, blocks, y):
    """Return ν* by enumerating every basis of every [X Z_T] in rational arithmetic."""
    thresholds = []
    for size in range(len(blocks) + 1):
        for subset in combinations(blocks, size):
            A = np.hstack([X, *subset])
            pivots = [np.flatnonzero(row)[0] for row in reduce_rows(A.tolist())]
            count = count_max_exact_fit(A[:, pivots], y)
            thresholds.append(
                Fraction(count - len(pivots), len(y) - count) if count < len(y) else np.inf
            )
    return float(max(thresholds))


@pytest.mark.parametrize(
    ("name", "formula", "exact_count", "threshold", "margin"),
    [
        ("lme4/Dyestuff", "Yield ~ 1 + (1 | Batch)", 3, 2 / 27, 3 / 27),
        ("lme4/Pastes", "strength ~ 1 + (1 | batch/cask)", 34, 2 / 13, 3 / 26),
        ("nlme/Orthodont", "distance ~ age + Sex + (1 | Subject)", 47, 19 / 61, 0.1),
        ("lme4/Penicillin", PENICILLIN, 97, 68 / 47, 0.1),
    ],
)
@pytest.mark.parametrize("family", ["t", "skew_t"])
def test_thresholds_of_real_data(name, formula, exact_count, threshold, margin, family):
    report = jt.check_propriety(formula, load(name), family=family)
    assert report.floor_is_automatic
    assert report.n_exact == exact_count
    assert (report.nu_threshold, report.nu_min) == pytest.approx((threshold, threshold + margin))


def test_penicillin_is_refused_with_a_valid_exact_fit():
    frame = load("lme4/Penicillin")
    report = jt.check_propriety(PENICILLIN, frame, nu_min=1)
    assert report.verdict == "improper"
    assert "(1 | plate) + (1 | sample)" in report.reason
    rows = frame.loc[list(report.exact_rows)]
    Z = pd.get_dummies(rows[["plate", "sample"]], dtype=float).to_numpy()
    assert len(rows) == 97
    assert np.allclose(Z @ np.linalg.lstsq(Z, rows.diameter)[0], rows.diameter)


@pytest.mark.parametrize("uses_dense_search", [True, False])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "formula", ["y ~ x + (1 | g)", "y ~ 1 + (1 | g) + (1 | h)", "y ~ 1 + (x || h)"]
)
def test_threshold_matches_brute_force(formula, seed, uses_dense_search, monkeypatch):
    if not uses_dense_search:
        monkeypatch.setattr(exact_fits, "_MAX_DENSE_ROW_COUNT", 0)
    x, y = np.random.default_rng(seed).integers(4, size=(2, 10))
    g, h = np.arange(10) % 3, np.arange(10) % 2
    ones, G, H = np.ones((10, 1), int), np.eye(3, dtype=int)[g], np.eye(2, dtype=int)[h]
    X = np.column_stack([ones, x]) if "~ x" in formula else ones
    blocks = [H, H * x[:, None]] if "||" in formula else [G, H] if "| h" in formula else [G]
    expected = compute_exact_threshold(X, blocks, y)
    frame = pd.DataFrame({"x": x, "y": y, "g": g, "h": h})
    below, above = (jt.check_propriety(formula, frame, nu=expected + d) for d in (0, 0.01))
    assert below.verdict == "improper"
    assert below.nu_threshold == pytest.approx(expected)
    assert above.verdict in (["proper"] if uses_dense_search else ["proper", "not refuted"])


@pytest.mark.parametrize(
    ("name", "formula", "response"),
    [
        ("lme4/Penicillin", PENICILLIN, "diameter"),
        ("nlme/Orthodont", "distance ~ age + (1 + age | Subject)", "distance"),
    ],
)
def test_threshold_is_invariant_to_row_order_units_weights_and_offset(name, formula, response):
    frame, rng = load(name), np.random.default_rng(1)
    expected, offset = jt.check_propriety(formula, frame), rng.normal(size=len(frame))
    y = frame[response]
    for changed, options in [
        (frame.sample(frac=1, random_state=0), {}),
        (frame.assign(**{response: y / 3e7}), {}),
        (frame.assign(**{response: 2.54 * y + 1e6}), {}),
        (frame, {"weights": rng.uniform(1, 9, len(frame))}),
        (frame.assign(**{response: y + offset}), {"offset": offset}),
    ]:
        report = jt.check_propriety(formula, changed, **options)
        assert (report.nu_threshold, report.nu_min) == (expected.nu_threshold, expected.nu_min)


def test_continuous_data_get_an_automatic_nu_min():
    frame = simulate_frame()
    report = jt.check_propriety(CROSSED, frame)
    assert (report.nu_threshold, report.nu_min, report.floor_is_automatic) == (0, 0.1, True)
    assert jt.check_propriety(CROSSED, frame, nu_min=0).verdict == "not refuted"
    assert jt.check_propriety(CROSSED, frame, family="normal").verdict == "proper"


def test_empty_set_of_terms_decides_for_changes_from_baseline():
    frame = simulate_frame()
    frame.loc[:11, "y"] = 0
    report = jt.check_propriety("y ~ 1 + (1 | g)", frame)
    assert report.exact_positions == tuple(range(12))
    assert report.nu_threshold == pytest.approx(11 / 108)


@pytest.mark.parametrize("level_counts", [(40, 1), (40, 6), (60, 40)])
def test_imputed_responses_are_found(level_counts):
    frame = simulate_frame(1200, level_counts)
    frame.loc[:899, "y"] = frame.mu
    formula = CROSSED if level_counts[1] > 1 else "y ~ x + (1 | g)"
    report = jt.check_propriety(formula, frame)
    assert report.verdict == "improper"
    assert report.exact_positions == tuple(range(900))
    assert report.nu_threshold == pytest.approx((900 - sum(level_counts)) / 300)
    assert report.remedies[0].options == {"family": "normal"}


def assess_formula(formula, frame):
    """Return the guard's report, without the mode search and the check of `nu_min` that follow."""
    observations = build_design(formula, frame).observations
    return assess_propriety(RegressionSpec(observations, StudentT(), Independence(), "auto"))


def test_correlated_term_is_refused_only_by_the_necessary_condition():
    rng = np.random.default_rng(0)
    g, x = np.arange(120) % 12, rng.normal(size=120)
    y = rng.normal(size=12)[g] + rng.normal(size=12)[g] * x
    y[72:] += rng.normal(size=48)
    frame, formula = pd.DataFrame({"g": g, "x": x, "y": y}), "y ~ x + (1 + x | g)"
    report = assess_formula(formula, frame)
    assert (report.nu_threshold, report.nu_min) == pytest.approx(((72 - 24) / 48, 1.1))
    assert "would determine the result" in jt.check_propriety(formula, frame).reason
    assert jt.check_propriety(formula, frame, nu_min=0.98).verdict == "improper"
    assert jt.check_propriety(formula, frame, nu_min=1.02).verdict == "not refuted"
    # Aligning a 4 × 4 covariance with the plane of the first two columns costs σ⁴.
    frame["w"], frame["z"] = rng.normal(size=(2, 120))
    report = assess_formula("y ~ x + (1 + x + w + z | g)", frame)
    assert report.nu_threshold == pytest.approx((72 - 24 - 4) / 48)


@pytest.mark.parametrize("family", ["normal", "t"])
@pytest.mark.parametrize(
    ("formula", "expected_text", "expected_remedy"),
    [
        ("y ~ x + (1 | g) + (1 | row)", "no level of 'row' has more than 1", "Drop (1 | row)"),
        ("y ~ C(h) + (1 | g) + (1 | h)", "X span the effects of (1 | h)", "Drop (1 | h)"),
        ("y ~ x:C(h) + (0 + x | h)", "X span the effects of (0 + x | h)", "Drop (0 + x | h)"),
        ("mu ~ x + (1 | g) + (1 | h)", "fit all 120 observations exactly", "Drop (1 | g)"),
        ("y ~ x + (1 + x | pair)", "more than 2 observations, so the", "such as (1 | pair)"),
    ],
)
def test_structural_refusal_names_the_term(formula, expected_text, expected_remedy, family):
    frame = simulate_frame().assign(row=np.arange(120), pair=np.arange(120) // 2)
    report = jt.check_propriety(formula, frame, family=family)
    assert report.verdict == "improper"
    assert expected_text in report.reason
    assert expected_remedy in report.remedies[0].description


def test_rounding_intervals_that_the_effects_satisfy_are_refused():
    frame = simulate_frame().assign(y=lambda frame: frame.mu.round())
    report = jt.check_propriety(CROSSED, frame, resolution=1)
    assert report.verdict == "improper"
    assert "to within their rounding" in report.reason
    assert jt.check_propriety(CROSSED, frame, resolution=0.5).verdict == "not refuted"


def test_satisfied_censoring_does_not_lower_the_threshold():
    g = np.arange(40) % 4
    y = np.concatenate([g[:20], g[20:30] + np.linspace(0.1, 0.9, 10), g[30:] - 1.0])
    frame, is_censored = pd.DataFrame({"g": g, "y": y}), np.arange(40) >= 30
    for side, violation_count in [("right", 10), ("left", 20)]:
        censored = np.where(is_censored, side, "none")
        report = jt.check_propriety("y ~ 1 + (1 | g)", frame, censored=censored)
        assert report.nu_threshold == pytest.approx(16 / violation_count)


def test_levels_with_only_censored_observations_do_not_bound_tau():
    frame = simulate_frame(level_counts=(3, 2))
    for uncensored_level_count, expected in [(1, "improper"), (2, "not refuted")]:
        censored = np.where(frame.g < uncensored_level_count, "none", "right")
        report = jt.check_propriety("y ~ x + (1 | g)", frame, censored=censored)
        assert report.verdict == expected
        assert ("levels 1, 2 of (1 | g)" in report.reason) == (expected == "improper")


def test_scale_model_is_checked_in_each_cell():
    frame, formula = simulate_frame().assign(is_first=np.arange(120) < 12), "y ~ x + (1 | g)"
    report = jt.check_propriety(formula, frame, sigma="~ is_first", family="normal")
    assert report.verdict == "improper"
    assert report.exact_positions == tuple(range(12))
    assert jt.check_propriety(formula, frame, sigma="~ x", family="normal").verdict == "not refuted"
    assert jt.check_propriety(formula, frame, sigma="~ x + I(2 * x)").verdict == "improper"


def test_many_terms_search_a_linear_number_of_sets(monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(6, size=(200, 8))).add_prefix("g")
    frame["y"] = rng.normal(size=6)[frame.g2] + rng.normal(size=6)[frame.g5]
    frame.loc[100:, "y"] += rng.normal(size=100)
    designs, original = [], exact_fits.find_sparse_fits
    monkeypatch.setattr(
        exact_fits, "find_sparse_fits", lambda *args: designs.append(args) or original(*args)
    )
    formula = "y ~ 1 + " + " + ".join(f"(1 | g{k})" for k in range(8))
    assert assess_formula(formula, frame).nu_threshold == pytest.approx(89 / 100)
    assert len(designs) < 50


def test_large_crossed_designs_need_no_gram_matrix(monkeypatch):
    frame = simulate_frame(1500, (80, 50)).assign(y=lambda frame: frame.y.round())
    expected = jt.check_propriety(CROSSED, frame).nu_threshold
    monkeypatch.setattr(projection, "_MAX_GRAM_SIZE", 30)
    assert jt.check_propriety(CROSSED, frame).nu_threshold == pytest.approx(expected, abs=0.02)
    assert jt.check_propriety(CROSSED, frame, family="normal").verdict == "proper"
    assert jt.check_propriety("mu" + CROSSED[1:], frame, family="normal").verdict == "improper"


def test_insteval_gets_an_automatic_nu_min():
    report = jt.check_propriety("y ~ service + (1 | s) + (1 | d)", load("lme4/InstEval"))
    assert report.verdict == "not refuted"
    assert 0.45 < report.nu_threshold < report.nu_min < 1


def test_first_remedy_for_integer_scores_converges():
    frame = load("lme4/Penicillin")
    remedies = jt.check_propriety(PENICILLIN, frame, nu_min=1).remedies
    assert remedies[0].options["resolution"] == 1
    for remedy in remedies:
        report = jt.check_propriety(PENICILLIN, frame, **({"nu_min": 1} | remedy.options))
        assert report.verdict != "improper"
    options = {"nu_min": 1, "random_seed": 0, "progressbar": False, "cores": 1}
    fit = jt.fit(PENICILLIN, frame, **(options | remedies[0].options))
    # lme4 estimates σ² = 0.302, of which rounding contributes 1/12.
    assert float(fit.idata.posterior["sigma"].median()) == pytest.approx(0.467, abs=0.08)


@pytest.mark.parametrize("sigma", ["~ visit + arm", "~ arm + visit + x", "~ C(visit, Sum) + arm"])
@pytest.mark.parametrize("visits", ["abbccdd", "daabbcc"])
def test_reference_level_of_a_scale_factor_is_checked(visits, sigma):
    frame = simulate_frame(84).assign(visit=np.repeat(list(visits), 12), arm=lambda f: f.g % 2)
    report = jt.check_propriety("y ~ x + (1 | g)", frame, sigma=sigma, family="normal")
    assert (report.verdict, report.exact_positions) == ("improper", tuple(range(12)))


def test_largest_of_many_scale_levels_is_checked():
    frame = simulate_frame(424).assign(g=np.minimum(np.arange(424) // 4, 104))
    frame.loc[frame.g == 104, "y"] = 1.5
    report = jt.check_propriety("y ~ 1 + (1 | g)", frame, sigma="~ C(g)", family="normal")
    assert (report.verdict, report.exact_positions) == ("improper", tuple(range(416, 424)))


def test_scale_predictor_from_a_common_seed_is_not_taken_for_a_factor():
    rng = np.random.default_rng(0)
    frame = {"x": rng.standard_normal(60), "g": np.arange(60) % 10, "y": rng.standard_normal(60)}
    assert jt.check_propriety("y ~ x + (1 | g)", frame, sigma="~ x").verdict != "improper"
