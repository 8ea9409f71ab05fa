import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize

import jeffreys_t as jt
from jeffreys_t.model_check.precision import compile_unoptimized

RNG = np.random.default_rng(0)
LEVELS = np.arange(40) % 8
COVARIATES = np.column_stack([np.ones(40), RNG.normal(5, 2, (40, 2))])


def compute_logp(covariance, sigma, *arguments):
    logp = pm.logp(jt.GroupCovariance.dist(sigma, LEVELS, *arguments), covariance)
    return compile_unoptimized([], logp)()


def test_intercept_prior_is_flat_in_asinh():
    taus, sigma = np.array([1e-3, 0.4, 50]), 1.7
    actual = [compute_logp([[tau**2]], sigma) + np.log(2 * tau) for tau in taus]
    assert np.ptp(actual + 0.5 * np.log(sigma**2 + 5 * taus**2)) < 1e-12


@pytest.mark.parametrize("q", [2, 3, 5])
def test_logp_and_gradient_match_the_formula_at_distinct_and_equal_eigenvalues(q):
    def compute_expected(root):
        eigenvalues = np.linalg.eigvalsh(root @ root.T)
        pair_sums = (eigenvalues + eigenvalues[:, None])[np.triu_indices(q, 1)]
        return -np.log(eigenvalues * (1 + eigenvalues)).sum() / 2 - np.log(pair_sums).sum()

    rng, root = np.random.default_rng(q), pt.matrix(shape=(q, q))
    whitened = np.sqrt(8) * np.linalg.qr(rng.normal(size=(40, q)))[0]
    logp = pm.logp(jt.GroupCovariance.dist(1.0, LEVELS, whitened), root @ root.T)
    function = compile_unoptimized([root], [logp, pt.grad(logp, root)])
    for point in (3 * rng.normal(size=(q, q)), np.eye(q)):
        (actual, gradient), step = function(point), 1e-6 * rng.normal(size=(q, q))
        assert actual == pytest.approx(compute_expected(point))
        difference = compute_expected(point + step) - compute_expected(point - step)
        assert np.sum(gradient * step) == pytest.approx(difference / 2, rel=1e-5)


def test_prior_is_invariant_to_units_and_recoding():
    root, recoding = RNG.normal(size=(2, 3, 3))
    weights, covariance = RNG.uniform(1, 3, 40), root @ root.T
    inverse = 7 * np.linalg.inv(recoding)
    actual = compute_logp(inverse @ covariance @ inverse.T, 7 * 0.8, COVARIATES @ recoding, weights)
    expected = compute_logp(covariance, 0.8, COVARIATES, weights)
    assert actual + 4 * np.linalg.slogdet(inverse)[1] == pytest.approx(expected)
    assert compute_logp(-covariance, 0.8, COVARIATES) == -np.inf


@pytest.mark.parametrize("q", [1, 3])
def test_transform_has_its_inverse_and_jacobian(q):
    with pm.Model() as model:
        rv = jt.GroupCovariance("covariance", 2.0, LEVELS, COVARIATES[:, :q])
    transform, value = model.rvs_to_transforms[rv], pt.dvector()
    covariance = transform.backward(value, *rv.owner.inputs)
    outputs = [
        covariance[np.tril_indices(q)],
        transform.forward(covariance, *rv.owner.inputs),
        transform.log_jac_det(value, *rv.owner.inputs),
    ]
    function, point = compile_unoptimized([value], outputs), RNG.normal(size=q * (q + 1) // 2)
    jacobian = np.atleast_2d(optimize.approx_fprime(point, lambda x: function(x)[0]))
    np.testing.assert_allclose(function(point)[1], point)
    assert function(point)[2] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(2), LEVELS), "sigma must be a scalar"),
        ((1, 8), "one label for each observation"),
        ((1, LEVELS, COVARIATES[1:]), r"shape \(40, q\)"),
        ((1, LEVELS, COVARIATES[:, [0, 0]]), "linearly dependent"),
        ((1, LEVELS, None, np.zeros(40)), "weights must be 40 positive"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        jt.GroupCovariance.dist(*arguments)
