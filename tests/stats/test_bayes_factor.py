"""The Bayes factor against quadrature, its invariances, and its errors."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt
from tests.datasets import load
from tests.example_fits import FAST_OPTIONS, build_frame, get_example_fit
from tests.quadrature import build_edges, integrate_posterior

NORMAL = {"atoms": ([1e9], [1.0])}
Y = np.array([-1.31, -0.82, -0.47, -0.21, 0.05, 0.33, 0.62, 1.14, 1.57, 5.9])


def compare_t_with_normal(formula, data, shared=None, **options):
    shared = FAST_OPTIONS | (shared or {})
    normal = jt.fit(formula, data, family="normal", **shared)
    return jt.log_bayes_factor(jt.fit(formula, data, **shared, **options), normal)


def assert_close(factor, expected):
    assert 0 < factor.mcse < 0.03
    assert factor == pytest.approx(expected, abs=4 * factor.mcse + 0.01)


def integrate_location_model(y=Y, **grid):
    return integrate_posterior(
        y, build_edges([0.1], 0.01, 40, 60), (0.01, 60), size=32, **grid
    ).log_marginal_likelihood


def test_newcomb_agrees_with_quadrature_at_both_lower_bounds():
    data = load("MASS/newcomb")
    factor = compare_t_with_normal("dat ~ 1", data)
    edges = build_edges([27.3], 0.02, 15, 50)

    def integrate_newcomb(**grid):
        return integrate_posterior(
            data.dat.to_numpy(), edges, (1, 25), **grid
        ).log_marginal_likelihood

    nu_min = 6 / 59 + 0.1
    assert factor.nu_min == (pytest.approx(nu_min), None)
    assert factor.at_higher_floor.nu_min == (1, None)
    assert factor > 30
    assert_close(factor, integrate_newcomb(nu_min=nu_min) - integrate_newcomb(**NORMAL))
    assert_close(factor.at_higher_floor, integrate_newcomb(nu_min=1) - integrate_newcomb(**NORMAL))
    text = " ".join(str(factor).split())
    assert f"{factor:.2f} ± " in text
    assert "with ν ≥ 0.202" in text
    assert f"would be {factor.at_higher_floor:.2f}" in text


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({"nu": 3}, {"atoms": ([3.0], [1.0])}),
        ({"prior": "villa_walker"}, {"atoms": jt.priors.VillaWalker().atoms()}),
        (
            {"prior": "gamma", "nu_min": 0.5},
            {"nu_min": 0.5, "log_prior": lambda v: np.log(v) - v / 10},
        ),
    ],
)
def test_other_priors_agree_with_quadrature(options, grid):
    assert_close(
        compare_t_with_normal("y ~ 1", {"y": Y}, **options),
        integrate_location_model(**grid) - integrate_location_model(**NORMAL),
    )


def test_rounded_censored_weighted_rows_with_an_offset_agree_with_quadrature():
    w, offset, sides = np.resize([0.5, 2.0], 10), np.linspace(-1, 1, 10), ["left"] + ["none"] * 9
    shared = {"resolution": 0.5, "censored": sides, "weights": w, "offset": offset}
    lower, upper = np.append(-1e6, Y[1:] - 0.25), Y + 0.25
    grid = {
        "x": np.sqrt(w),
        "bounds": ((lower - offset) * np.sqrt(w), (upper - offset) * np.sqrt(w)),
    }
    expected = integrate_location_model(atoms=([3.0], [1.0]), **grid) - integrate_location_model(
        **NORMAL, **grid
    )
    assert_close(compare_t_with_normal("y ~ 1", {"y": Y}, shared, nu=3), expected)


def test_normal_data_favor_normal_errors():
    data = pd.DataFrame({"y": np.random.default_rng(0).normal(size=66)})
    assert -4 < compare_t_with_normal("y ~ 1", data) < 0


def test_result_is_invariant_to_units_and_term_order():
    data = build_frame()
    factor = jt.log_bayes_factor(get_example_fit("t"), get_example_fit("normal"))
    assert jt.log_bayes_factor(get_example_fit("normal"), get_example_fit("t")) == -factor
    data = data.assign(y=data.y * 1e8, x1=data.x1 * 1e-8, x2=data.x2 + 1e6)
    t = jt.fit("y ~ x1 + x2 + g", data, nu_min=factor.nu_min[0], **FAST_OPTIONS)
    assert_close(jt.log_bayes_factor(t, jt.fit("y ~ g + x2 + x1", data, family="normal")), factor)


def test_higher_nu_min_is_validated_and_result_can_be_pickled():
    fits = [jt.fit("y ~ 1", {"y": Y}, nu_min=bound, **FAST_OPTIONS) for bound in (0.5, 2)]
    factor = jt.log_bayes_factor(*fits)
    assert (factor.nu_min, factor.at_higher_floor.nu_min) == ((0.5, 2), (4, 4))
    assert_close(factor, integrate_location_model(nu_min=0.5) - integrate_location_model(nu_min=2))
    assert jt.log_bayes_factor(*fits, higher_nu_min=3).at_higher_floor.nu_min == (3, 3)
    for restored in (pickle.loads(pickle.dumps(factor)), copy.deepcopy(factor)):
        assert (restored, repr(restored)) == (factor, repr(factor))
    for invalid in (1, "3", np.nan, np.inf):
        with pytest.raises(ValueError, match="higher_nu_min must be a number between 2 and"):
            jt.log_bayes_factor(*fits, higher_nu_min=invalid)
    with pytest.raises(ValueError, match="Neither fit has an unknown ν"):
        jt.log_bayes_factor(get_example_fit("fixed"), get_example_fit("normal"), higher_nu_min=1)


def test_undefined_bayes_factor_raises():
    for other, cause in [
        (jt.fit("y ~ x1 + g", build_frame(), family="normal"), "different terms"),
        (get_example_fit("weighted normal"), "same offset"),
        (get_example_fit("censored normal"), "rounded or censored differently"),
        (get_example_fit("jeffreys_rule"), "fit_b has a = 3.5"),
        (get_example_fit("shifted prior"), "fit_b has a = 0.5"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jt.log_bayes_factor(get_example_fit("t"), other)
    with pytest.raises(ValueError, match="infinite mass without a lower bound"):
        compare_t_with_normal("y ~ 1", {"y": Y}, prior="reference_nu_first", nu_min=0)
    assert compare_t_with_normal("y ~ 1", {"y": Y}, prior="reference_nu_first", nu_min=0.5) > 0
