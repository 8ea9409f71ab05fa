"""Least squares with an eliminated factor, against dense linear algebra."""

import numpy as np
import pytest

from jeffreys_t.numerics.factor_design import FactorDesign, multiply_rows

ROW_COUNT, LEVEL_COUNT = 150, 40


def build_matrix(kind, rng):
    indicators = np.eye(LEVEL_COUNT)[rng.permutation(ROW_COUNT) % LEVEL_COUNT]
    ones, x = np.ones((ROW_COUNT, 1)), rng.normal(5, size=(ROW_COUNT, 2))
    small = np.eye(3)[rng.integers(3, size=ROW_COUNT)]
    blocks = {
        "intercept": [ones, x[:, :1], indicators[:, 1:], x[:, 1:]],
        "every level": [indicators, x],
        "factor alone": [indicators],
        "no constant": [x, indicators[:, 3:]],
        "two factors": [small, indicators[:, 1:]],
        "no factor": [ones, rng.normal(size=(ROW_COUNT, 30))],
    }
    return np.hstack(blocks[kind])


@pytest.mark.parametrize(
    "kind", ["intercept", "every level", "factor alone", "no constant", "two factors", "no factor"]
)
def test_results_match_dense_least_squares(kind):
    rng = np.random.default_rng(0)
    X, y = build_matrix(kind, rng), rng.normal(size=ROW_COUNT)
    sqrt_weights, new_sqrt_weights = rng.lognormal(size=(2, ROW_COUNT))
    design, weighted = FactorDesign.from_matrix(X), X * sqrt_weights[:, None]
    assert (design.other_X.shape[1] <= 3) == (kind != "no factor")
    coefficients, gram = np.linalg.lstsq(weighted, y * sqrt_weights)[0], weighted.T @ weighted
    np.testing.assert_allclose(design.compute_fitted(y, sqrt_weights), X @ coefficients, atol=1e-10)
    expected = np.diag(X @ np.linalg.solve(gram, X.T)) * new_sqrt_weights**2
    np.testing.assert_allclose(design.compute_leverages(new_sqrt_weights, sqrt_weights), expected)
    root = design.compute_gram_root(sqrt_weights)
    np.testing.assert_allclose(root.T @ root, gram, atol=1e-8)


def test_level_with_tiny_weights_is_fitted_by_its_own_rows():
    rng = np.random.default_rng(1)
    X = build_matrix("intercept", rng)
    y = X @ rng.normal(size=X.shape[1])
    sqrt_weights = np.where(X[:, 7] == 1, 1e-200, 1.0)
    np.testing.assert_allclose(FactorDesign.from_matrix(X).compute_fitted(y, sqrt_weights), y)


@pytest.mark.parametrize("density", [0, 0.02, 1])
def test_product_matches_dense_product(density):
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(30, 50)) * (rng.random((30, 50)) < density)
    matrix = rng.normal(size=(50, 64))
    np.testing.assert_allclose(multiply_rows(rows, matrix), rows @ matrix, atol=1e-12)
