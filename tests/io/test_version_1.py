"""Files of format version 1 load completely, with the results of the release that wrote them."""

import json
import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

import jeffreys_t as jt
from tests.io.data.version_1.generate import CONTEXT, FIXTURE_DIRECTORY, compute_results

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def load_fixture(name):
    return jt.load(FIXTURE_DIRECTORY / f"{name}.nc", CONTEXT)


def assert_expected_results(fit, name):
    assert_same_results(fit, compute_results(fit), EXPECTED[name])


def assert_same_results(fit, actual, expected):
    expected = dict(expected)
    actual_tables = actual.pop("tables")
    for table_name, expected_table in expected.pop("tables").items():
        actual_table = actual_tables[table_name]
        assert actual_table["index"] == expected_table["index"]
        assert actual_table["columns"] == expected_table["columns"]
        expected_values = np.array(expected_table["data"])
        if fit.spec.is_conjugate:  # Version 1 showed diagnostics of draws that it did not use.
            is_diagnostic = np.isin(expected_table["columns"], ["ess_bulk", "ess_tail", "r_hat"])
            expected_values[:, is_diagnostic] = np.nan
        np.testing.assert_allclose(actual_table["data"], expected_values, rtol=1e-7)
    assert actual == expected


@pytest.mark.parametrize("name", EXPECTED)
def test_fixture_loads_with_the_same_results_and_saves_again(name, tmp_path):
    fit = load_fixture(name)
    assert_expected_results(fit, name)
    fit.save(tmp_path / "fit.nc")
    reloaded = jt.load(tmp_path / "fit.nc", CONTEXT)
    assert_expected_results(reloaded, name)
    xr.testing.assert_identical(reloaded.idata, fit.idata)


def test_user_additions_to_idata_are_loaded():
    idata = load_fixture("dropped_rows").idata
    assert idata.attrs == {"run": {"attempts": [1, 2]}, "final": True}
    assert idata["log_likelihood/y"].shape == idata["posterior_predictive/y"].shape == (2, 25, 22)
    assert idata["predictions/obs"].values.tolist() == [0, 1, 2]
    assert idata["visits/date"].values[-1] == np.datetime64("2020-02-01")
    assert idata["visits/attended"].dtype == bool


def test_obs_positions_are_migrated_to_index_labels():
    fit = load_fixture("dropped_rows")
    expected = EXPECTED["dropped_rows"]["tables"]["fitted_rows"]["index"]
    for group in ("observed_data", "log_likelihood", "posterior_predictive"):
        assert fit.idata[group]["obs"].values.tolist() == expected
    assert (fit.idata["observed_data/y"] - fit.predict_draws()).sizes["obs"] == len(expected)


def test_unescaped_cf_attributes_change_no_value(tmp_path):
    """Version 1 wrote the attributes of a variable as they were."""
    attributes = {"units": "weeks since enrolment", "scale_factor": 0.5}
    path = shutil.copy(FIXTURE_DIRECTORY / "normal.nc", tmp_path)
    with h5py.File(path, "r+") as file:
        file["observed_data/y"].attrs.update(attributes)
    observed = jt.load(path).idata["observed_data/y"]
    assert observed.attrs == attributes
    assert observed.values.tolist() == EXPECTED["normal"]["observations"]["y"]
