"""The recovery of a matrix from evaluations of its affine function."""

import numpy as np
import pytest

from jeffreys_t.model_check.column_probes import probe_columns

ROW_COUNT, LEVEL_COUNT = 900, 300


def build_level_matrix(rng):
    """Return at most one entry in each row, with some levels unused."""
    matrix = np.zeros((ROW_COUNT, LEVEL_COUNT))
    levels = rng.integers(LEVEL_COUNT, size=ROW_COUNT)
    matrix[np.arange(ROW_COUNT), levels] = rng.normal(size=ROW_COUNT).round(1)
    return matrix


def count_evaluations(matrix, offset, partition):
    calls = []

    def evaluate_function(x):
        calls.append(x)
        return offset + matrix @ x

    actual = probe_columns(evaluate_function, offset, partition)
    np.testing.assert_array_equal(actual.toarray(), matrix)
    return len(calls)


def test_levels_take_logarithmically_many_evaluations():
    rng = np.random.default_rng(0)
    matrix = np.stack([build_level_matrix(rng), build_level_matrix(rng)], axis=2)
    partition = list(np.arange(2 * LEVEL_COUNT).reshape(-1, 2).T)
    assert count_evaluations(matrix.reshape(ROW_COUNT, -1), np.zeros(ROW_COUNT), partition) < 40


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("first_row", [[1], [1, -1, -1, 1], [0, 1e-30, 0, 1], [1] * LEVEL_COUNT])
def test_any_matrix_is_recovered_exactly(first_row, has_offset):
    rng = np.random.default_rng(1)
    matrix = build_level_matrix(rng)
    matrix[:, 7] *= 1e-130  # The offset absorbs this column at the first probe.
    matrix[0] = np.pad(first_row, (0, LEVEL_COUNT - len(first_row)))
    matrix[0, 7] = 0
    count_evaluations(matrix, has_offset * rng.normal(size=ROW_COUNT), [np.arange(LEVEL_COUNT)])
