"""PyMC's functions accept the `idata` and the `model` of every kind of fit."""

import numpy as np
import pymc as pm
import pytest
from pytensor.compile import Mode

import jeffreys_t as jt
from jeffreys_t.model_check.precision import compile_unoptimized
from tests.example_fits import FIT_OPTIONS, STRUCTURED_MODELS, get_example_fit, get_structured_fit
from tests.io.data.version_2.generate import FIXTURE_DIRECTORY


def assert_log_likelihood_matches(fit):
    """Compare PyMC's graph with the compiled likelihood, which other tests compare with SciPy."""
    draws = {"chain": [0], "draw": [0, 7]}
    actual = pm.compute_log_likelihood(
        fit.idata.isel(draws, missing_dims="ignore"),
        model=fit.model,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs={"mode": Mode(linker="py", optimizer="None")},
    )
    expected = fit.extend_idata()["log_likelihood"]["y"].isel(draws)
    np.testing.assert_allclose(actual["y"], expected, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("kind", [*FIT_OPTIONS, *STRUCTURED_MODELS])
def test_pymc_computes_the_log_likelihood_of_a_fit(kind):
    fit = get_example_fit(kind) if kind in FIT_OPTIONS else get_structured_fit(kind)
    assert_log_likelihood_matches(jt.Fit(fit.regression, fit.draws))


@pytest.mark.filterwarnings("ignore:This posterior has several modes")  # It concerns pm.sample.
@pytest.mark.parametrize("name", ["correlated_term", "correlated_term_normal"])
def test_pymc_computes_the_log_likelihood_of_a_saved_fit(name):
    assert_log_likelihood_matches(jt.load(FIXTURE_DIRECTORY / f"{name}.nc"))


def test_whitened_covariances_give_the_draws_of_sd_and_correlation():
    fit = get_structured_fit("every structure")
    draw, names = fit.idata["posterior"].isel(chain=1, draw=3), ["whitened_cov_0", "whitened_cov_1"]
    for name in "group_sd", "group_cor":
        function = compile_unoptimized([fit.model[x] for x in names], fit.model[name])
        np.testing.assert_allclose(function(*(draw[x].values for x in names)), draw[name])
