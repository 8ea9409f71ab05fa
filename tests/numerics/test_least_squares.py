"""Linear algebra in blocks, against the same operations in one call."""

import numpy as np
import pytest

from jeffreys_t.numerics import least_squares
from jeffreys_t.numerics.factor_design import FactorDesign


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(least_squares, "_MAX_CALL_COST", 1000)
    monkeypatch.setattr(least_squares, "_COLUMN_BLOCK_SIZE", 5)


def test_blocked_products_and_factorizations_equal_direct_ones():
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(50, 12)) + 100, rng.normal(size=(12, 7))
    np.testing.assert_allclose(least_squares.multiply_in_blocks(A, B), A @ B)
    np.testing.assert_allclose(least_squares.compute_gram_matrix(A), A.T @ A)
    Q, R = np.linalg.qr(A)
    np.testing.assert_allclose(abs(least_squares.orthonormalize_columns(A)), abs(Q), atol=1e-10)
    updated = least_squares.update_r_factor(np.linalg.qr(A[:4], mode="r"), A[4:])
    np.testing.assert_allclose(abs(updated), abs(R), atol=1e-10)


@pytest.mark.parametrize(("first_level", "covariate_count"), [(0, 0), (0, 2), (1, 2)])
def test_block_elimination_solves_weighted_least_squares(first_level, covariate_count):
    rng = np.random.default_rng(1)
    indicators = np.eye(20)[rng.permutation(60) % 20, first_level:]
    covariates = rng.normal(size=(60, covariate_count))
    X = np.hstack([np.ones((60, first_level)), indicators, covariates])
    y, sqrt_weights = rng.normal(size=60), rng.uniform(0.5, 2, 60)
    beta, F = FactorDesign.from_matrix(X).solve_least_squares(y, sqrt_weights)
    weighted = X * sqrt_weights[:, None]
    covariance = np.linalg.inv(weighted.T @ weighted)
    np.testing.assert_allclose(beta, np.linalg.lstsq(weighted, y * sqrt_weights)[0])
    np.testing.assert_allclose(F @ F.T, covariance, atol=1e-12)
    assert np.prod(F.diagonal() ** 2) == pytest.approx(np.linalg.det(covariance), rel=1e-9, abs=0)
