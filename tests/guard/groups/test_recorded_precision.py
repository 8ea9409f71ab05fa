"""Rounding for storage and centering do not hide an exact fit within levels."""

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt

STORAGE_FORMATS = {
    "4 decimals": lambda values: values.round(4),
    "float32": lambda values: values.astype(np.float32),
    "centered in float32": lambda values: (values + 300).astype(np.float32) - np.float32(300.1),
    "other units": lambda values: (values.round(5) - values.mean()) / values.std(),
}


def simulate_imputed(imputed_count, slope_sd=0.0, crossed_sd=0.0):
    """Simulate 24 levels of 10 rows, in which the first `imputed_count` rows have no error."""
    rng, g = np.random.default_rng(3), np.arange(240) % 24
    x, h = rng.normal(size=240), rng.integers(4, size=240)
    y = 3 * rng.normal(size=24)[g] + x * rng.normal(np.e, slope_sd, 24)[g]
    y += rng.normal(0, crossed_sd, 4)[h] + rng.normal(size=240) * (np.arange(240) >= imputed_count)
    return pd.DataFrame({"g": g, "h": h, "x": x, "y": y})


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
@pytest.mark.parametrize("imputed_count", [120, 168])
@pytest.mark.parametrize(
    ("terms", "options", "rank"),
    [
        ("(1 | g)", {}, 25),
        ("(x | g)", {"slope_sd": 1}, 48),
        ("(1 | g) + (1 | h)", {"crossed_sd": 1}, 28),
    ],
)
def test_stored_imputed_rows_are_an_exact_fit(terms, options, rank, imputed_count, storage_format):
    frame = simulate_imputed(imputed_count, **options)
    frame[["x", "y"]] = frame[["x", "y"]].apply(STORAGE_FORMATS[storage_format])
    report = jt.check_propriety(f"y ~ x + {terms}", frame, nu_min=0.2)
    assert (report.verdict, report.exact_positions) == ("improper", tuple(range(imputed_count)))
    assert report.nu_threshold == pytest.approx((imputed_count - rank) / (240 - imputed_count))


@pytest.mark.parametrize("term", ["center(x)", "scale(x)"])
def test_centered_covariate_keeps_a_perfect_fit(term):
    frame, rng = simulate_imputed(0), np.random.default_rng(0)
    steps = rng.integers(900, size=240)
    frame["x"], frame["y"] = (3e8 + steps / 10).round(1), steps * rng.normal(size=24)[frame.g]
    report = jt.check_propriety(f"y ~ 1 + ({term} | g)", frame, family="normal")
    assert (report.verdict, report.n_exact) == ("improper", 240)


def test_rows_that_share_a_large_effect_are_not_an_exact_fit():
    frame = simulate_imputed(0)
    frame["y"] += 1e5 * np.array([0, 1, 3, 7])[frame.h] + 1e5 * np.sqrt(frame.g)
    assert jt.check_propriety("y ~ x + (1 | g) + (1 | h)", frame).nu_threshold < 0.02


@pytest.mark.parametrize("family", ["normal", "t"])
@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x + C(g)"])
def test_scale_level_is_refused_if_rounding_explains_its_residuals(formula, family):
    frame = simulate_imputed(48).assign(is_later=np.arange(240) >= 48)
    options = {"sigma": "~ is_later", "family": family}
    for store in STORAGE_FORMATS.values():
        report = jt.check_propriety(formula, frame.assign(y=store(frame.y)), **options)
        assert (report.verdict, report.nu_threshold) == ("improper", np.inf)
    frame["y"] += np.random.default_rng(0).normal(0, 1e-5, 240)  # A small σ, at full precision.
    assert jt.check_propriety(formula, frame, **options).verdict != "improper"
