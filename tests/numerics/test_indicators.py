"""Factors read from the values of a design matrix, and their elimination."""

import numpy as np
import pandas as pd
import pytest

from jeffreys_t.numerics.factor_design import FactorDesign
from jeffreys_t.numerics.indicators import (
    compute_level_means,
    find_constant_combination,
    find_factors,
)


def encode_levels(levels):
    return np.eye(levels.max() + 1)[levels]


@pytest.mark.parametrize("seed", range(20))
def test_factors_reproduce_every_indicator_column_once(seed):
    rng = np.random.default_rng(seed)
    blocks = [encode_levels(rng.permutation(40) % k)[:, 1:] for k in rng.integers(2, 15, 3)]
    blocks += [np.ones((40, 1)), np.zeros((40, 1)), rng.integers(3, size=(40, 2)), np.eye(40, 2)]
    X = np.hstack([blocks[k] for k in rng.permutation(len(blocks))])
    factors = find_factors(X)
    for columns, level_indices in factors:
        encoded = np.eye(len(columns) + 1)[level_indices, :-1]
        np.testing.assert_array_equal(encoded, X[:, columns])
    expected = [j for j, column in enumerate(X.T) if set(column) == {0, 1}]
    assert sorted(j for factor in factors for j in factor.columns) == expected
    sizes = [len(factor.columns) for factor in factors]
    assert sizes == sorted(sizes, reverse=True)


def test_rare_indicator_does_not_split_the_next_factor():
    levels = np.arange(60) % 20
    X = np.column_stack([np.arange(60) == 10, encode_levels(levels)[:, 1:]])
    assert [factor.columns.tolist() for factor in find_factors(X)] == [[*range(1, 20)], [0]]


def test_matrix_without_indicators_has_no_factors():
    assert find_factors(np.column_stack([np.ones(5), np.arange(5.0)])) == []


def test_level_means_equal_weighted_group_means():
    rng = np.random.default_rng(0)
    values, levels, weights = rng.normal(size=(30, 2)), np.arange(30) % 4, rng.uniform(1, 3, 30)
    sums = pd.DataFrame(values * weights[:, None]).groupby(levels).sum()
    expected = sums.div(pd.Series(weights).groupby(levels).sum(), axis=0)
    np.testing.assert_allclose(compute_level_means(values, levels, weights), expected)


@pytest.mark.parametrize("constant", ["intercept", "own levels", "other levels", None])
def test_absorption_is_a_change_of_coefficients(constant):
    rng = np.random.default_rng(1)
    large, small = encode_levels(np.arange(50) % 9), encode_levels(rng.permutation(50) % 3)
    X = np.hstack(
        [
            rng.normal(size=(50, 2)),
            small[:, constant != "other levels" :],
            np.ones((50, int(constant == "intercept"))),
            large[:, constant != "own levels" :],
        ]
    )
    factors = find_factors(X)
    combination = find_constant_combination(X, factors)
    if constant is None:
        assert combination is None
        return
    absorption = FactorDesign.from_factor(X, factors[0]).absorb_constant(combination)
    expected = np.hstack([encode_levels(absorption.level_indices), absorption.other_X])
    assert expected.shape == X.shape
    np.testing.assert_allclose(X @ absorption.transform.toarray(), expected)
