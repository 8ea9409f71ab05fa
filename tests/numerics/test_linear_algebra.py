"""Weighted QR factors, by each route, against LAPACK's."""

import numpy as np
import pytest

from jeffreys_t.numerics.linear_algebra import factorize_interruptibly


@pytest.mark.parametrize("has_q", [False, True])
@pytest.mark.parametrize("column_count", [5, 40])
@pytest.mark.parametrize("dependence", [1, 1e-6], ids=["well-conditioned", "ill-conditioned"])
def test_factors_match_lapack(column_count, dependence, has_q):
    rng = np.random.default_rng(0)
    columns, sqrt_weights = rng.normal(size=(column_count, 200)), rng.uniform(0.1, 3, 200)
    columns[2] = columns[1] + dependence * columns[2]
    Q, R = np.empty_like(columns), np.zeros((column_count, column_count))
    factorize_interruptibly(columns, sqrt_weights, Q, R, has_q)
    expected = np.linalg.qr((columns * sqrt_weights).T, mode="r")
    np.testing.assert_allclose(abs(R[:-1]), abs(expected[:-1]), rtol=1e-6, atol=1e-7)
    if has_q:
        np.testing.assert_allclose(Q @ Q.T, np.eye(column_count), atol=1e-10)
        np.testing.assert_allclose(R.T @ Q, columns * sqrt_weights, atol=1e-10)
