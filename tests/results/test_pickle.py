"""A fit can be pickled and copied, whatever has been computed from it."""

import copy
import pickle

import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

import jeffreys_t as jt
from tests.example_fits import FAST_OPTIONS, build_frame


@pytest.mark.parametrize("options", [{"resolution": 0.01}, {"family": "normal"}], ids=str)
def test_fit_pickles_and_copies_after_its_caches_are_filled(options):
    fit = jt.fit(
        "y ~ center(x1) + log(w) + bs(x2, df=4) + C(g)", build_frame(), **FAST_OPTIONS, **options
    )
    model, fitted = fit.model, fit.fitted
    fit.extend_idata().attrs["note"] = "kept"
    fit.loo(refit=False)
    for duplicate in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert repr(duplicate) == repr(fit)
        assert duplicate.fitted.equals(fitted)
        assert_frame_equal(
            duplicate.predict(build_frame().iloc[:3]), fit.predict(build_frame().iloc[:3])
        )
        xr.testing.assert_identical(duplicate.idata, fit.idata)
        assert duplicate.model.named_vars.keys() == model.named_vars.keys()
        duplicate.idata.attrs["note"] = "changed"
    assert fit.model is model
    assert fit.idata.attrs["note"] == "kept"
