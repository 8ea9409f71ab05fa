"""Files of format version 2 load completely, with the results of the release that wrote them."""

import json

import h5py
import numpy as np
import pytest

import jeffreys_t as jt
from jeffreys_t.sampling.settings import SamplerSettings
from tests.io.data.version_2.generate import FIXTURE_DIRECTORY, compute_results, simulate_data
from tests.io.test_version_1 import assert_same_results

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
SKEWED_NAMES = [name for name in EXPECTED if name.startswith("skew")]


def load_fixture(name):
    return jt.load(FIXTURE_DIRECTORY / f"{name}.nc")


def assert_expected_results(fit, name):
    actual, expected = compute_results(fit), EXPECTED[name]
    actual_row, expected_row = (x["tables"]["summary"]["data"][-1] for x in (actual, expected))
    if expected["tables"]["summary"]["index"][-1] == "median_Intercept":
        # Its last bit decides a tie in R-hat's ranks: the two draws that are nearest the median.
        assert actual_row[-1] == pytest.approx(expected_row[-1], abs=0.02)
        actual_row[-1] = expected_row[-1]
    assert_same_results(fit, actual, expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_fixture_loads_with_the_same_results_and_saves_again(name, tmp_path):
    fit = load_fixture(name)
    assert_expected_results(fit, name)
    fit.save(tmp_path / "fit.nc")
    assert_expected_results(jt.load(tmp_path / "fit.nc"), name)


@pytest.mark.parametrize("name", SKEWED_NAMES)
def test_coefficients_of_the_mode_are_never_taken_for_those_of_the_median(name):
    fit = load_fixture(name)
    for compute_result in (
        lambda: fit.model,
        lambda: fit.sensitivity(progressbar=False),
        lambda: fit.regression.posterior.drop_row(0).sample(
            SamplerSettings(), np.random.default_rng(0)
        ),
    ):
        with pytest.raises(ValueError, match=r"saved by an earlier release.*Fit the model again"):
            compute_result()


def test_new_skewed_fit_has_a_version_and_a_family_key_that_version_2_lacks(tmp_path):
    fit = jt.fit("y ~ x", simulate_data(), family="skew_t", random_seed=0)
    fit.save(tmp_path / "fit.nc")
    with h5py.File(tmp_path / "fit.nc") as file:
        assert file["jeffreys_t"].attrs["format_version"] > 2
        assert json.loads(file["jeffreys_t/fit"].attrs["fit"])["family"] == "median_skew_t"
    assert jt.load(tmp_path / "fit.nc").spec.family == fit.spec.family


@pytest.mark.parametrize("name", SKEWED_NAMES)
def test_slopes_of_a_fit_to_the_mode_are_those_of_its_predicted_median(name):
    fit, data = load_fixture(name), simulate_data()
    weights = fit.observations.weights
    options = {"weights": 1.0 if weights is None else np.median(weights), "group_effects": "none"}
    above, below = (
        fit.predict_draws(data.assign(x=data.x + step), "line", **options).mean("obs")
        for step in (1e-4, -1e-4)
    )
    slope = fit.compute_slopes("x")["median"].item()
    assert slope == pytest.approx(np.median(above - below) / 2e-4, rel=1e-5)
