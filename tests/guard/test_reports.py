"""The contents of a report, and the validity of its remedies."""

import pickle
import re

import numpy as np
import pytest

from jeffreys_t import priors
from jeffreys_t.guard import (
    ImproperPosteriorError,
    NuMinEffect,
    assess_propriety,
    format_nu_min,
    reject_influential_nu_min,
)
from jeffreys_t.guard.tie_patterns import infer_resolution
from tests.datasets import load
from tests.guard.cases import (
    AFFAIRS,
    LONGLEY,
    STACKLOSS,
    build_observations,
    read_observations,
    simulate_continuous,
)
from tests.specs import assess_observations, build_spec

DEFAULT = priors.Independence()


def test_refusal_lists_index_labels_and_remedies():
    frame = load(STACKLOSS[0]).rename(index=lambda row: f"day {row + 1}")
    report = assess_observations(read_observations(frame, STACKLOSS[1]), DEFAULT, 0)
    assert report.exact_rows == tuple(f"day {row}" for row in (6, 7, 13, 14, 16, 17, 18, 19))
    for expected_text in ("8 of the 21 observations", "day 6, day 7", "ν > 0.308", "resolution=1."):
        assert expected_text in report.reason
    assert "censored" not in report.reason


@pytest.mark.parametrize("dataset", [STACKLOSS, LONGLEY], ids=lambda dataset: dataset[0])
def test_suggested_nu_min_is_accepted(dataset):
    data = read_observations(*dataset)
    prior = priors.JeffreysRule().bind_column_count(data.p)
    refusal = assess_observations(data, prior)
    assert (refusal.verdict, refusal.nu_min) == ("improper", 0)
    nu_min = refusal.remedies[0].options["nu_min"]
    assert nu_min >= 1
    assert assess_observations(data, prior, nu_min).verdict != "improper"


@pytest.mark.parametrize(("sign", "side"), [(1, "left"), (-1, "right")])
def test_suggested_censoring_expression_is_accepted(sign, side):
    frame = load(AFFAIRS[0])
    frame["affairs"] = sign * np.log(frame.affairs + 2)
    reason = assess_observations(read_observations(frame, AFFAIRS[1]), DEFAULT).reason
    assert "resolution" not in reason
    (code,) = re.findall(r"censored=(np.where\(.*?\))", reason)
    censored = eval(code, {"np": np, "y": frame.affairs})
    assert (censored == side).sum() == 451
    assert (
        assess_observations(
            read_observations(frame, AFFAIRS[1], censored=censored), DEFAULT
        ).verdict
        != "improper"
    )


def test_remedy_that_would_be_refused_is_omitted():
    X = np.column_stack([np.ones(6), np.arange(6)])
    assert (
        "resolution"
        not in assess_observations(build_observations(X, [0, 0, 1, 1, 2, 2]), DEFAULT, 0).reason
    )
    assert (
        "resolution=1"
        in assess_observations(build_observations(X, [0, 5, 1, 1, 2, 2]), DEFAULT, 0).reason
    )


@pytest.mark.parametrize("step", [1, 5, 0.25, 0.01, 1 / 3, 2.54, 1e-8, 2000])
def test_infer_resolution_finds_grid_step(step):
    y = step * np.array([3, 4, 4, 7, 12, 30, -2])
    assert infer_resolution(y) == pytest.approx(step)
    assert infer_resolution(np.append(y, 1e15 * step)) == pytest.approx(step)
    assert infer_resolution(simulate_continuous(50, 2)[1] * step) == 0


@pytest.mark.parametrize(
    ("effect", "effect_text"),
    [
        (
            NuMinEffect(0.7, 0.8, "σ", (1.0,), (1.5,)),
            "0.7 to 0.8 moves the median of σ from 1 to 1.5.",
        ),
        (NuMinEffect(0.7, 0.8, "x", (1, 2), (0, 3)), "interval of x from (1, 2) to (0, 3)."),
    ],
)
def test_influential_nu_min_is_refused_with_its_effect(effect, effect_text):
    data = read_observations("wooldridge/cps91", "hushrs ~ 1")
    accepted = assess_observations(data, DEFAULT)
    refused = reject_influential_nu_min(build_spec(data, DEFAULT), accepted, effect)
    assert (refused.verdict, refused.nu_min, refused.floor_is_automatic) == ("improper", 0, False)
    assert refused.exact_rows == accepted.exact_rows
    for expected_text in ("have the response 40", effect_text, "nu_min=1.3"):
        assert expected_text in refused.reason
    assert "resolution" not in refused.reason  # 40 hours is a point mass: 39 and 41 are rare.


def test_error_round_trips_through_pickle():
    report = assess_observations(read_observations(*STACKLOSS), DEFAULT, 0)
    restored = pickle.loads(pickle.dumps(ImproperPosteriorError(report)))
    assert isinstance(restored, ValueError)
    assert restored.report == report
    assert report.reason in str(restored)


def test_search_is_deterministic():
    X, y = simulate_continuous(3000, 4)
    data = build_observations(X.round(), y.round())
    assert assess_observations(data, DEFAULT) == assess_observations(data, DEFAULT)


def test_formatted_nu_min_exceeds_threshold():
    for threshold in np.geomspace(1e-3, 1e6, 500):
        assert float(format_nu_min(threshold + 0.1)) > threshold


def test_reason_reports_too_high_automatic_nu_min():
    data = read_observations(*AFFAIRS)
    automatic, unbounded = (
        assess_observations(data, DEFAULT, nu_min).reason for nu_min in ("auto", 0)
    )
    assert "would be 3.07, so high that the bound" in automatic
    assert "starts at" not in automatic
    assert "starts at 0" in unbounded


@pytest.mark.parametrize(
    ("terms", "expected_text"),
    [
        ("center(one)", "'center(one)' is zero in every observation. Drop"),
        ("x + x:zero", "'x:zero' is zero in every observation. In an interaction"),
        ("x + I(x + 0)", "is equal to 'x'"),
        ("x + I(2 * x)", "is a multiple of 'x'"),
    ],
)
def test_reason_describes_linear_dependency(terms, expected_text):
    X, y = simulate_continuous(15, 2)
    data = read_observations({"y": y, "x": X[:, 1], "one": 1.0, "zero": 0.0}, f"y ~ {terms}")
    assert expected_text in assess_observations(data, DEFAULT).reason


def test_location_model_reason_omits_hyperplane():
    y = simulate_continuous(15, 1)[1]
    untied, tied = build_observations(None, y), build_observations(None, [*y, 1, 1, 1])
    for report, expected_text in [
        (
            assess_observations(untied, priors.JeffreysRule().bind_column_count(1)),
            "can fit any one of the 15 observations",
        ),
        (assess_observations(untied, DEFAULT), "No value fits more than 1 observation"),
        (assess_observations(tied, DEFAULT), "3 observations have the same response"),
        (
            assess_observations(tied, DEFAULT, 0),
            "3 of the 18 observations have the response 1 (rows",
        ),
        (
            assess_observations(build_observations(None, y, resolution=100), DEFAULT),
            "One value is consistent",
        ),
    ]:
        assert expected_text in report.reason
        assert "hyperplane" not in report.reason


def test_violation_count_of_a_scale_model_is_that_of_the_tied_level():
    y = np.append([0.0] * 6, np.sin(np.arange(34.0) + 1))
    data = {"y": y, "g": ["a"] * 10 + ["b"] * 30}
    spec = build_spec(read_observations(data, "y ~ g", sigma="~ g"), priors.Independence(), 2.0)
    report = assess_propriety(spec)
    assert (report.nu_threshold, report.violation_count) == (5 / 4, 4)
