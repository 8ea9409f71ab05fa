"""Rank, observation counts, exact fits, and each kind of prior."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

from jeffreys_t import priors
from tests.guard.cases import (
    LONGLEY,
    STACKLOSS,
    build_observations,
    read_observations,
    simulate_continuous,
)
from tests.specs import assess_observations

DEFAULT, NORMAL = priors.Independence(), priors.Normal()
both_families = pytest.mark.parametrize("prior", [DEFAULT, NORMAL], ids=["t", "normal"])


@dataclass(frozen=True)
class AsymptoticPrior(priors.ContinuousPrior):
    """A prior with only the attributes that the guard reads."""

    _signed = ("a", "support_start", "exponent_at_lower", "exponent_at_infinity")
    support_start: float = 0.0
    exponent_at_lower: float = 0.0
    exponent_at_infinity: float = -2.0
    lower = property(lambda self: self.support_start)
    power_at_lower = property(lambda self: self.exponent_at_lower)
    power_at_infinity = property(lambda self: self.exponent_at_infinity)


@pytest.mark.parametrize("n", [12, 5000])
@pytest.mark.parametrize("column", [1, 2, 4])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e8, 0), (1e-8, 0), (1, 1e8), (1e200, 0)])
def test_rank_deficiency_names_columns_at_any_scale(n, column, scale, shift):
    X, y = simulate_continuous(n, 5)
    X[:, column] = X[:, column] * scale + shift
    assert assess_observations(build_observations(X, y), NORMAL).verdict == "proper"
    X, y = simulate_continuous(n, 5)
    X[:, 4] = 0.3 * X[:, 1] - X[:, 3]
    X[:, column] = X[:, column] * scale + shift
    expected_terms = "'x0', 'x1', 'x3'" if shift and column != 2 else "'x1', 'x3'"
    report = assess_observations(build_observations(X, y), NORMAL)
    assert report.verdict == "improper"
    assert f"'x4' is a combination of {expected_terms}:" in report.reason


@pytest.mark.parametrize("column", range(1, 7))
def test_longley_passes_with_any_column_shifted(column):
    data = read_observations(*LONGLEY)
    X = data.X.copy()
    X[:, column] += 1e8 * X[:, column].std()
    report = assess_observations(build_observations(X, data.y), DEFAULT)
    assert report.verdict != "improper"
    assert report.n_exact == 7


def test_single_observation_restores_full_rank():
    X, y = simulate_continuous(50_000, 4)
    X[:, 2], X[:, 3] = 0, X[:, 1]
    assert "rank 2" in assess_observations(build_observations(X, y), NORMAL).reason
    X[31_234, 2], X[777, 3] = 1, 5
    assert assess_observations(build_observations(X, y), NORMAL).verdict == "proper"


def test_empty_cell_column_is_named():
    g, h = np.repeat([0, 1, 0], 3), np.repeat([0, 0, 1], 3)
    X, y = np.column_stack([np.ones(9), g, h, g * h]), np.arange(9.0) ** 2
    assert (
        "'x3' is zero in every observation"
        in assess_observations(build_observations(X, y), NORMAL).reason
    )
    assert assess_observations(build_observations(X[:, :3], y), NORMAL).verdict == "proper"


@both_families
@pytest.mark.parametrize(("a", "min_count"), [(1, 4), (0.5, 5), (0, 6)])
def test_too_few_observations_are_refused(prior, a, min_count):
    prior = type(prior)(a=a)
    for n in (1, 2, min_count - 1):
        report = assess_observations(build_observations(*simulate_continuous(n, 3)), prior)
        assert report.verdict == "improper"
        assert f"at least {min_count}" in report.reason
    assert (
        assess_observations(
            build_observations(*simulate_continuous(min_count, 3)), prior, 0
        ).verdict
        == "proper"
    )


@both_families
@pytest.mark.parametrize("n", [6, 3000])
@pytest.mark.parametrize("shift", [0, 1e8])
def test_exact_fit_is_refused_and_approximate_fit_is_accepted(prior, n, shift):
    X, errors = simulate_continuous(n, 3)
    y = X @ [shift + 0.1, 1 / 3, -7]
    assert "The fit is exact" in assess_observations(build_observations(X, y), prior).reason
    assert (
        "is 2.5 in every observation"
        in assess_observations(build_observations(X, np.full(n, 2.5)), prior).reason
    )
    perturbed = y + errors**2 * (1e-3 if shift else 1e-9)
    assert assess_observations(build_observations(X, perturbed), prior).verdict != "improper"
    y[n // 2] += 1
    assert (
        assess_observations(
            build_observations(X, y), prior, "auto" if prior is NORMAL else 1e4
        ).verdict
        == "proper"
    )


def test_support_above_threshold_gets_no_nu_min():
    data = read_observations(*STACKLOSS)
    for prior in (priors.VillaWalker(), priors.PenalisedComplexity(), priors.Fixed(0.31)):
        report = assess_observations(data, prior)
        assert (report.verdict, report.nu_min, report.floor_is_automatic) == ("proper", 0, False)
    refused = assess_observations(data, priors.Fixed(4 / 13))
    assert (refused.verdict, refused.nu_min) == ("improper", 0)
    assert "nu=1." in refused.reason


def test_discrete_prior_retains_atoms_at_or_above_nu_min():
    data, prior = build_observations(None, [0] * 5 + [1, 2, 3, 4]), priors.VillaWalker()  # ν* = 1
    verdicts = [assess_observations(data, prior, nu_min).verdict for nu_min in (0, 1, 1.01, 31)]
    assert verdicts == ["improper", "improper", "proper", "proper"]
    assert assess_observations(data, prior).nu_min == 1.75


def test_support_starting_at_threshold_requires_vanishing_density():
    data = build_observations(None, [0] * 7 + [1, 2, 3])  # ν* = 2
    assert assess_observations(data, priors.PenalisedComplexity(), 0).verdict == "improper"
    assert (
        assess_observations(data, AsymptoticPrior(support_start=2, exponent_at_lower=0), 0).verdict
        == "improper"
    )
    assert (
        assess_observations(data, AsymptoticPrior(support_start=2, exponent_at_lower=1), 0).verdict
        == "proper"
    )
    assert (
        assess_observations(data, AsymptoticPrior(support_start=1, exponent_at_lower=1), 2).verdict
        == "improper"
    )


@pytest.mark.parametrize(
    ("prior", "residual_df"),
    [
        (DEFAULT, 1),
        (priors.LogNormal(), 1),
        (priors.ReferenceNuFirst(), 2),
        (AsymptoticPrior(exponent_at_lower=-2.5), 3),
    ],
)
def test_prior_singular_at_zero_requires_residual_df(prior, residual_df):
    assert (
        assess_observations(
            build_observations(*simulate_continuous(2 + residual_df, 2)), prior, 0
        ).verdict
        == "proper"
    )
    too_few = build_observations(*simulate_continuous(1 + residual_df, 2))
    assert assess_observations(too_few, prior, 0).verdict == "improper"
    assert assess_observations(too_few, prior).verdict == (
        "proper" if residual_df > 1 else "improper"
    )


@pytest.mark.parametrize(
    ("exponent_at_infinity", "verdict"), [(0, "improper"), (-1, "improper"), (-1.1, "proper")]
)
def test_nu_prior_tail_must_be_integrable(exponent_at_infinity, verdict):
    assert (
        assess_observations(
            read_observations(*LONGLEY),
            AsymptoticPrior(exponent_at_infinity=exponent_at_infinity),
            1.0,
        ).verdict
        == verdict
    )


def test_proper_priors_on_beta_and_sigma():
    data = read_observations(*STACKLOSS)
    half_normal = assess_observations(data, priors.Gamma(), 0, beta_is_proper=True, sigma_power=1)
    assert (half_normal.verdict, half_normal.nu_threshold) == ("improper", pytest.approx(3 / 13))
    assert assess_observations(data, priors.Gamma(), 0, sigma_power=math.inf).verdict == "proper"
    duplicated = build_observations(data.X[:, [0, 1, 1, 2, 3]], data.y)
    assert assess_observations(duplicated, DEFAULT, 1, sigma_power=1).verdict == "improper"
    report = assess_observations(duplicated, DEFAULT, 1, beta_is_proper=True)
    assert (report.verdict, report.nu_threshold) == ("proper", pytest.approx(4 / 13))


@both_families
def test_proper_sigma_prior_permits_exact_fit(prior):
    def get_verdict(n, p, **options):
        return assess_observations(
            build_observations(simulate_continuous(n, p)[0], np.ones(n)), prior, 0, **options
        ).verdict

    assert get_verdict(3, 3, sigma_power=1) == get_verdict(4, 3, sigma_power=2) == "proper"
    assert get_verdict(4, 3, sigma_power=1) == get_verdict(2, 3, beta_is_proper=True) == "improper"
    assert get_verdict(2, 3, sigma_power=1, beta_is_proper=True) == "proper"
    assert get_verdict(9, 3, sigma_power=math.inf) == "proper"


def test_zero_design_with_proper_beta_prior_ties_zero_responses():
    report = assess_observations(
        build_observations(np.zeros((5, 1)), [0, 0, 1, 2, 3]), DEFAULT, beta_is_proper=True
    )
    assert (report.exact_positions, report.nu_threshold) == ((0, 1), pytest.approx(2 / 3))


@pytest.mark.parametrize(
    ("prior", "nu_min"),
    [(DEFAULT, value) for value in (-1, math.nan, math.inf, "none", None, True, [1])]
    + [(priors.VillaWalker(), 32), (priors.Fixed(4), 1), (priors.Fixed(4), 5), (NORMAL, 1)],
)
def test_invalid_nu_min_raises(prior, nu_min):
    with pytest.raises(ValueError, match="nu_min"):
        assess_observations(build_observations(None, [1, 2, 4]), prior, nu_min)
