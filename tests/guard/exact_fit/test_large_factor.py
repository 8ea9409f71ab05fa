"""The elimination of a large factor, against closed forms and against its dense columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from jeffreys_t import priors
from jeffreys_t.design import build_design
from jeffreys_t.guard.exact_fit import search
from jeffreys_t.guard.rank import decompose_rank, select_greedy_basis
from tests.guard.cases import build_observations, read_observations, simulate_imputed
from tests.specs import assess_observations

LEVEL_COUNT, FORMULA = 70, "y ~ x + z + C(g)"


def simulate_levels(seed, n=400):
    """Simulate a factor with Zipf-distributed sizes, many of them 1, and a small factor h."""
    rng = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, LEVEL_COUNT + 1)
    repeated = rng.choice(LEVEL_COUNT, n - LEVEL_COUNT, p=frequencies / frequencies.sum())
    g = rng.permutation(np.append(np.arange(LEVEL_COUNT), repeated))
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.integers(5, size=n), "g": g})
    mu = 0.7 * data.x - 0.3 * data.z + rng.normal(size=LEVEL_COUNT)[g]
    return data.assign(h=rng.integers(4, size=n), mu=mu, y=mu + rng.standard_t(4, n))


def assess_data(data, formula=FORMULA, *, is_dense=False, **options):
    observations = read_observations(data, formula, **options)
    assert observations.absorption is not None
    if is_dense:  # Columns of 0 and 2 have the same span, but are not indicators.
        observations = replace(observations, X=2 * observations.X)
        assert observations.absorption is None
    return assess_observations(observations, priors.Independence(), "auto")


@pytest.mark.parametrize("seed", range(36))
def test_threshold_is_valid_and_not_below_that_of_dense_columns(seed):
    data, rng = simulate_levels(seed), np.random.default_rng(seed)
    responses = [
        data.y,
        data.y.round(),
        data.y.clip(lower=0),
        data.y.mask(data.index < 250, data.mu),
    ]
    data["y"] = responses[seed % 4]
    formula = [FORMULA, "y ~ C(g) + C(h) + x", "y ~ 0 + C(h) + z + C(g)"][seed % 3]
    censored = np.where((rng.random(len(data)) < 0.2) & data.g.duplicated(), "right", "none")
    options = [{}, {"censored": censored}, {"sigma": "~ x"}][seed // 12]
    report = assess_data(data, formula, **options)
    dense = assess_data(data, formula, is_dense=True, **options)
    # Both searches are heuristic. The lower bound on ν has a margin of 0.1.
    assert report.nu_threshold >= dense.nu_threshold - 0.02
    assert report.verdict == dense.verdict or report.nu_threshold > dense.nu_threshold
    if indices := list(report.exact_positions):
        X, y = read_observations(data, formula).X[indices], data.y.to_numpy()[indices]
        np.testing.assert_allclose(X @ np.linalg.lstsq(X, y)[0], y, atol=1e-9)


def test_one_way_layout_fits_the_mode_of_every_level():
    data = simulate_levels(0, 3000).assign(y=lambda frame: frame.y.round())
    expected = data.groupby("g").y.agg(lambda y: y.value_counts().max()).sum()
    report = assess_data(data, "y ~ C(g)")
    assert (report.verdict, report.n_exact) == ("proper", expected)
    assert report.nu_threshold == pytest.approx((expected - LEVEL_COUNT) / (3000 - expected))
    assert assess_data(data.sample(frac=1, random_state=0)).n_exact == expected


@pytest.mark.parametrize("decimals", [5, 16])
def test_minority_on_a_hyperplane_is_found_at_the_recorded_precision(decimals):
    data = simulate_levels(1, 2000)
    data["y"] = data.y.mask(data.index < 900, data.mu).round(decimals)
    is_repeated = data.g[:900].duplicated(keep=False)
    report = assess_data(data)
    assert set(is_repeated.index[is_repeated]) <= set(report.exact_positions)
    assert report.n_exact <= 900 + LEVEL_COUNT - data.g[:900].nunique()


def test_duplicate_rows_are_ties_and_large_shifts_are_not():
    data = simulate_levels(2)
    p = LEVEL_COUNT + 2
    duplicated = pd.concat([data, data[data.g == 0][:3]], ignore_index=True)
    assert assess_data(duplicated).n_exact == p + 3
    assert assess_data(data.assign(y=data.y + 1e11)).n_exact == p
    observations = read_observations(data.assign(y=data.y + 1e11), "y ~ x + z + (1 | g)")
    assert assess_observations(observations, priors.Independence(), "auto").nu_threshold == 0


@pytest.mark.parametrize("resolution", [None, 1])
def test_perfect_fit_is_refused_unless_one_row_departs(resolution):
    data = simulate_levels(3)
    data["y"] = data.mu.round() if resolution else data.mu
    assert assess_data(data, resolution=resolution).nu_threshold == np.inf
    data.loc[data.g.idxmin(), "y"] += 2
    assert assess_data(data, resolution=resolution).nu_threshold < np.inf


@pytest.mark.parametrize("prior", [priors.Normal(a=a) for a in (1, 1.25, 2)])
def test_touching_intervals_agree_with_dense_columns(prior):
    data = simulate_levels(4).assign(y=lambda frame: frame.g + (frame.g == 0) * (frame.x > 0))
    observations = read_observations(data, "y ~ C(g)", resolution=1)
    verdicts = {
        assess_observations(replace(observations, X=scale * observations.X), prior).verdict
        for scale in (1, 2)
    }
    assert len(verdicts) == 1


@pytest.mark.parametrize("level", [0, 5])
def test_censored_level_has_the_report_of_dense_columns(level):
    data = simulate_levels(5)
    for sides in ("right", np.where(data.x > 0, "left", "right")):
        censored = np.where(data.g == level, sides, "none")
        report, dense = (assess_data(data, is_dense=d, censored=censored) for d in (False, True))
        assert (report.reason, report.nu_threshold) == (dense.reason, dense.nu_threshold)


def test_covariate_that_is_constant_within_levels_is_named():
    data = simulate_levels(6).assign(area=lambda frame: np.sqrt(frame.g + 1))
    report = assess_data(data, "y ~ area + x + C(g)")
    assert report.verdict == "improper"
    assert report.remedies[0].description.startswith("'area' is a combination of")


@pytest.mark.parametrize("seed", range(12))
def test_rank_null_space_and_greedy_basis_of_row_subsets(seed):
    data, rng = simulate_levels(seed), np.random.default_rng(seed)
    formula = ["y ~ C(h) + x + C(g)", "y ~ 0 + C(g) + z", "y ~ 0 + C(h) + C(g) + x"][seed % 3]
    observations = read_observations(data, formula)
    X, absorption = observations.X, observations.absorption
    indices = rng.permutation(len(X))[: rng.integers(3, 120)]
    decomposition, rank = decompose_rank(X, indices, absorption), np.linalg.matrix_rank(X[indices])
    assert decomposition.rank == np.linalg.matrix_rank(X[decomposition.spanning_indices]) == rank
    assert np.linalg.matrix_rank(decomposition.null_space) == X.shape[1] - rank
    np.testing.assert_allclose(X[indices] @ decomposition.null_space, 0, atol=1e-9)
    ranks = [np.linalg.matrix_rank(X[indices[: k + 1]]) for k in range(len(indices))]
    expected = indices[np.diff(ranks, prepend=0) > 0]
    assert set(select_greedy_basis(absorption.other_X, indices, absorption)) == set(expected)


def test_wide_dense_dependencies_are_found_across_blocks_of_columns():
    X = np.random.default_rng(0).normal(size=(300, 150))
    X[:, 70], X[:, 140] = X[:, 3] - X[:, 69], X[:, 5] + X[:, 130]
    X[:, 100] = X[:, 99] + 1e-8 * X[:, 100]
    null_space = decompose_rank(X, np.arange(300)).null_space
    assert [np.flatnonzero(v).tolist() for v in null_space.T] == [[3, 69, 70], [5, 130, 140]]


@pytest.mark.parametrize(("n", "p", "imputed_count"), [(200, 5, 60), (600, 70, 480)])
def test_search_resumes_after_every_exchange(monkeypatch, n, p, imputed_count):
    monkeypatch.setattr(search, "_MAX_UPDATES_PER_CALL", 0)
    observations = build_observations(*simulate_imputed(n, p, imputed_count))
    report = assess_observations(observations, priors.Independence(), "auto")
    assert report.exact_positions == tuple(range(imputed_count))


def test_group_effects_beside_a_large_fixed_factor():
    data = simulate_levels(7).assign(y=lambda frame: frame.y.round(), u=np.arange(400) % 30)
    assert assess_data(data, FORMULA + " + (1 | g)").verdict == "improper"
    report, dense = (assess_data(data, FORMULA + " + (1 | u)", is_dense=d) for d in (False, True))
    assert report.nu_threshold >= max(dense.nu_threshold, assess_data(data).nu_threshold)


@pytest.mark.parametrize(("drop_first", "has_area"), [(True, False), (False, False), (True, True)])
def test_dummy_matrix_gets_an_intercept_unless_it_spans_one(drop_first, has_area):
    data = simulate_levels(8)
    X = pd.get_dummies(data.g, prefix="g", drop_first=drop_first, dtype=float).assign(x=data.x)
    if has_area:  # It is not zero in the reference level, so it takes the intercept's role.
        X["area"] = np.sqrt(data.g + 1)
    observations = build_design(X, data.y).observations
    assert observations.p == np.linalg.matrix_rank(observations.X) == LEVEL_COUNT + 1
