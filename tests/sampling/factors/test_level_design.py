"""The split of X into sparse levels and dense columns."""

import numpy as np
import pandas as pd
import pytest

from jeffreys_t.design import build_design
from jeffreys_t.sampling.factors.design import LevelDesign


def build_level_design(formula):
    rng, n = np.random.default_rng(0), 2000
    g = rng.integers(50, size=n)
    levels = {
        "g": g,
        "crossed": rng.integers(25, size=n),
        "chained": (g + rng.integers(2, size=n)) // 2,  # Nearly a coarsening of g.
        "rare": np.minimum(np.arange(n) // 3, 3),
    }
    frame = pd.DataFrame({name: pd.Categorical(values) for name, values in levels.items()})
    frame = frame.assign(x=rng.normal(size=n) + g, y=rng.normal(size=n))
    observations = build_design(formula, frame, context={}).observations
    return observations.X, LevelDesign.from_observations(observations)


@pytest.mark.parametrize(
    ("formula", "level_count", "dense_count"),
    [
        ("y ~ g", 50, 1),
        ("y ~ 0 + g + x", 50, 2),
        ("y ~ x + g + crossed", 75, 2),
        ("y ~ 0 + crossed + g", 75, 1),
        ("y ~ g + chained", 50 + 1, 26),
        ("y ~ g + rare + x", 53, 5),
        ("y ~ 0 + rare + g", 53, 4),
        ("y ~ g * x", 50 + 5, 51),
    ],
)
def test_parts_span_the_design(formula, level_count, dense_count):
    X, design = build_level_design(formula)
    Z, D = design.levels.toarray(), design.dense
    np.testing.assert_array_equal(X @ design.level_map, Z)
    np.testing.assert_array_equal(X @ design.dense_map, D)
    assert np.linalg.matrix_rank(np.hstack([Z, D])) == X.shape[1]
    assert (Z.shape[1], D.shape[1]) == (level_count, dense_count)


def test_backfitting_matches_least_squares():
    _, design = build_level_design("y ~ x + g + crossed")
    weights = np.random.default_rng(1).gamma(2, size=len(design.dense))
    Z, roots = design.levels.toarray(), np.sqrt(weights)[:, None]
    expected = Z @ np.linalg.lstsq(Z * roots, design.dense * roots)[0]
    actual = Z @ design.regress_on_levels(design.dense, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-8)
