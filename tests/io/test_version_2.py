"""Files of format version 2 load completely, with the results of the release that wrote them."""

import json

import pytest

import jeffreys_t as jt
from tests.io.data.version_2.generate import FIXTURE_DIRECTORY, compute_results
from tests.io.test_version_1 import assert_same_results

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_fixture_loads_with_the_same_results_and_saves_again(name, tmp_path):
    fit = jt.load(FIXTURE_DIRECTORY / f"{name}.nc")
    fit.save(tmp_path / "fit.nc")
    for loaded in (fit, jt.load(tmp_path / "fit.nc")):
        assert_same_results(loaded, compute_results(loaded), EXPECTED[name])
