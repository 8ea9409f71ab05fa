"""Long compiled loops are split into short calls, which does not change their results."""

import itertools

import numpy as np
import pytest

import jeffreys_t as jt
from jeffreys_t.utils import interruption


@pytest.mark.parametrize("seconds_per_step", [0, 1e-5, 0.03, 2])
def test_timed_slices_cover_the_range_in_short_calls(monkeypatch, seconds_per_step):
    steps, sizes = [], []
    monkeypatch.setattr(interruption.time, "perf_counter", lambda: len(steps) * seconds_per_step)
    for rows in interruption.iter_timed_slices(50_000):
        steps += range(50_000)[rows]
        sizes.append(rows.stop - rows.start)
    assert steps == list(range(50_000))
    assert max(sizes) == 1 or max(sizes) * seconds_per_step < 0.11
    assert len(sizes) <= 5 + 50_000 * seconds_per_step / 0.08


def test_step_ranges_cover_the_range():
    for count, cost in itertools.product([0, 1, 7], [1, 3e7, 1e12]):
        ranges = list(interruption.iter_step_ranges(count, cost))
        assert [step for each in ranges for step in range(*each)] == list(range(count))
        assert all(stop - start == 1 or (stop - start) * cost <= 1e8 for start, stop in ranges)


@pytest.mark.parametrize("row_count", [12, 300])
def test_draws_are_the_same_with_one_step_in_each_call(monkeypatch, row_count):
    rng = np.random.default_rng(row_count)
    # The indicator of two rows makes some of the initial fits ill-conditioned.
    X = np.column_stack([rng.normal(size=(row_count, 2)), np.arange(row_count) < 2])
    y = X.sum(axis=1) + rng.standard_t(5, row_count)
    expected = jt.fit(X, y, nu_min=2, random_seed=0).draws
    diagnostics = expected.diagnostics
    monkeypatch.setattr(interruption, "_OPERATIONS_PER_CALL", 1)
    monkeypatch.setattr(interruption, "_SECONDS_PER_CALL", 1e-12)
    actual = jt.fit(X, y, nu_min=2, random_seed=0).draws
    np.testing.assert_array_equal(actual.stack_scalars(), expected.stack_scalars())
    np.testing.assert_array_equal(actual.diagnostics, diagnostics)
