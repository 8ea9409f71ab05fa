"""Means, differences and slopes in nested, unbalanced designs, against averages of predictions."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt
from tests.datasets import load
from tests.example_fits import FAST_OPTIONS

SCORES = "carData/OBrienKaiserLong"  # Subjects are nested in both treatment and gender.


def fit_normal(formula, frame):
    return jt.fit(formula, frame, family="normal", **FAST_OPTIONS)


def average_predictions(fit, rows, hierarchy, names):
    """Average over the `rows`, by `names`, one factor at a time from the end of `hierarchy`."""
    rows = rows.assign(value=fit.predict(rows, kind="line")["median"])
    kept_names = [*names, *(name for name in hierarchy if name not in names)]
    while True:
        rows = rows.groupby(kept_names, as_index=False)["value"].mean()
        if kept_names == names:
            return rows.set_index(names)["value"]
        kept_names.pop()


def assert_matches_averages(fit, rows, hierarchy, variable, by=()):
    expected = average_predictions(fit, rows, hierarchy, [*by, variable])
    means = fit.compute_marginal_means(variable, by=by)["median"]
    assert list(means.index) == list(expected.index)
    np.testing.assert_allclose(means, expected)
    strata = [part for _, part in expected.groupby(list(by))] if by else [expected]
    differences = [b - a for part in strata for a, b in combinations(part, 2)]
    actual = fit.compare_levels(variable, by=by)["median"]
    np.testing.assert_allclose(actual, differences, atol=1e-9)


@pytest.fixture(scope="module")
def schools():
    """Rooms in schools in districts, with unequal counts at each stage, crossed with terms."""
    rng = np.random.default_rng(4)
    rooms = ["Aa1", "Aa2", "Aa3", "Ab1", "Bc1", "Bc2", "Bd1", "Be1", "Be2", "Be3", "Be4"]
    frame = pd.DataFrame({"room": np.repeat(rooms, rng.integers(6, 14, len(rooms)))})
    frame = frame.assign(district=frame.room.str[0], school=frame.room.str[:2])
    n = len(frame)
    return frame.assign(
        term=np.resize(["fall", "fall", "spring"], n), x=rng.uniform(5, 9, n), y=rng.normal(size=n)
    )


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ district / school / room + term * district + x",
        "y ~ room + x + x:school + term + district:I(x ** 2)",
    ],
)
@pytest.mark.parametrize(
    ("variable", "by"),
    [
        ("district", []),
        ("school", []),
        ("room", []),
        ("term", []),
        ("room", ["district"]),
        ("term", ["school"]),
        ("school", ["term", "district"]),
    ],
)
def test_each_stage_has_equal_weights_within_its_parent(schools, formula, variable, by):
    rows = schools.assign(x=schools.x.mean())
    hierarchy = ["term", "district", "school", "room"]
    assert_matches_averages(fit_normal(formula, schools), rows, hierarchy, variable, by)


@pytest.mark.parametrize(
    ("name", "formula", "hierarchy"),
    [
        (SCORES, "score ~ C(id) + hour + hour:treatment + hour:gender", "gender treatment id"),
        ("datasets/ChickWeight", "weight ~ C(Chick) + Time + Time:C(Diet)", "Diet Chick"),
        ("lme4/Pastes", "strength ~ batch / sample", "batch sample"),
        ("nlme/Oats", "`yield` ~ Block + Variety * C(nitro)", "Block Variety nitro"),
        ("nlme/Machines", "score ~ Machine * C(Worker)", "Machine Worker"),
    ],
)
def test_real_designs_match_averages_of_predictions(name, formula, hierarchy):
    complete, hierarchy = load(name), hierarchy.split()
    frame = complete.iloc[2:]
    fit = fit_normal(formula, frame)
    numbers = frame.select_dtypes("number").columns.difference(hierarchy)
    rows = (complete if name == "nlme/Oats" else frame).assign(**frame[numbers].mean())
    for variable in hierarchy:
        assert_matches_averages(fit, rows, hierarchy, variable)


def test_at_sets_the_parents_and_restricts_the_nested_levels(schools):
    fit = fit_normal("y ~ room + x + x:school", schools)
    rows = schools.assign(x=6.0)
    expected = average_predictions(fit, rows, ["school", "room"], ["room"])
    means = fit.compute_marginal_means("room", at={"school": "Bc", "x": 6})["median"]
    pd.testing.assert_series_equal(means, expected[["Bc1", "Bc2"]], check_names=False)
    mean = fit.compute_marginal_means([], at={"room": "Be2", "x": 6})["median"].item()
    assert mean == pytest.approx(expected["Be2"])
    for method in (fit.compute_marginal_means, fit.compute_slopes):
        with pytest.raises(ValueError, match="do not occur together"):
            method("x", at={"room": "Aa1", "school": "Bc", "x": 6})
    with pytest.raises(ValueError, match="Remove the factors that are nested in 'school'"):
        fit.compare_levels("school", by="room")


def test_slopes_keep_each_level_with_its_parent(schools):
    fit = fit_normal("y ~ room * x + district:I(x ** 2)", schools)

    def average_slopes(rows):
        above, below = (fit.predict(rows.assign(x=rows.x + step), "line") for step in (0.5, -0.5))
        return (above - below)["median"].mean()

    expected = average_slopes(schools.assign(room="Bd1", district="B"))
    assert fit.compute_slopes("x", at={"room": "Bd1"})["median"].item() == pytest.approx(expected)
    expected = [average_slopes(part) for _, part in schools.groupby("district")]
    np.testing.assert_allclose(
        fit.compute_slopes("x", at={"district": ["A", "B"]})["median"], expected
    )
    slopes = fit.compute_slopes("x", by=["district", "room"])["median"]
    assert slopes.to_dict() == pytest.approx(
        {key: average_slopes(part) for key, part in schools.groupby(["district", "room"])}
    )


def test_empty_combination_of_two_parents_is_not_estimable():
    scores = load(SCORES).query("gender == 'F' or treatment != 'B'")
    fit = fit_normal("score ~ C(id) + hour + hour:treatment + hour:gender", scores)
    with pytest.warns(UserWarning, match="NaN for 'M'"):
        means = fit.compute_marginal_means("gender")["median"]
    expected = scores.query("gender == 'F'").groupby("treatment").score.mean().mean()
    assert means["F"] == pytest.approx(expected)


def test_advice_on_repeated_labels_gives_the_nested_means(schools):
    with pytest.warns(UserWarning, match="give its levels distinct labels"):
        fit_normal(
            "y ~ school / room", schools.assign(room=schools.room.str[2:].radd("r"))
        ).compute_marginal_means("school")
    means = fit_normal("y ~ school / room", schools).compute_marginal_means("school")["median"]
    np.testing.assert_allclose(
        means, schools.groupby(["school", "room"]).y.mean().groupby("school").mean()
    )


@pytest.fixture(scope="module")
def patients():
    """Patients with a 0/1 arm and a dose, of which one combination does not occur."""
    rng = np.random.default_rng(7)
    codes = np.repeat(np.arange(8), rng.integers(4, 9, 8))
    frame = pd.DataFrame({"patient": codes.astype(str), "week": rng.uniform(20, 30, len(codes))})
    frame["arm"] = np.array([1, 1, 1, 0, 0, 0, 0, 0])[codes]
    frame["dose"] = np.array([10, 2.5, 2.5, 1, 1, 1, 10, 2.5])[codes]
    frame["shift"] = np.resize(["day", "night"], len(codes))
    return frame.assign(y=frame.week * (frame.arm + frame.dose / 5) + rng.normal(size=len(codes)))


@pytest.mark.parametrize("week", ["week", "center(week)"])
def test_parent_numbers_match_averages_of_predictions(patients, week):
    rows = patients.assign(week=patients.week.mean())
    fit = fit_normal(f"y ~ patient + shift + {week} + {week}:dose", patients)
    assert_matches_averages(fit, rows, ["shift", "dose", "patient"], "dose")
    for variable in "patient", "shift":
        assert_matches_averages(fit, rows, ["shift", "patient"], variable)
    fit = fit_normal(f"y ~ patient + shift + {week} + {week}:dose + {week}:arm", patients)
    for variable in "arm", "patient", "shift":
        assert_matches_averages(fit, rows, ["shift", "arm", "patient"], variable)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("week + week:C(arm)", "week + week:arm"),
        ("week + week:C(arm)", "scale(week) + scale(week):I(2 - arm)"),
        ("week + week:dose", "center(week) + center(week):dose"),
        ("week + week:poly(dose, 2)", "center(week) + center(week):C(dose)"),
    ],
)
def test_term_tests_do_not_depend_on_the_spelling_of_a_parent_number(patients, first, second):
    tables = [fit_normal(f"y ~ patient + {x}", patients).test_terms() for x in (first, second)]
    np.testing.assert_allclose(*tables, rtol=1e-6)


def test_parent_number_has_no_slope_and_no_mean_between_its_values(patients):
    fit = fit_normal("y ~ patient + week + week:dose", patients)
    with pytest.raises(ValueError, match=r"no slope\. compare_levels"):
        fit.compute_slopes("dose")
    with pytest.raises(ValueError, match=r"its levels are 1\.0, 2\.5, 10\.0"):
        fit.compute_marginal_means("dose", at={"dose": [1, 4]})
    coefficients = fit.summary()["median"]
    slope = fit.compute_slopes("week", at={"dose": 4})["median"].item()
    assert slope == pytest.approx(coefficients["week"] + 4 * coefficients["week:dose"])
