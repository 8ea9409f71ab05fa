"""Boolean columns give the models that statsmodels gives."""

import json

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

from jeffreys_t.design import build_design
from jeffreys_t.io.design import deserialize_design, serialize_design

FACTOR_CODED = ["0 + flag", "x:flag", "flag:h", "z + x:I(k > 1)", "0 + flag * x", "flag:I(k > 1)"]
INDICATOR_CODED = ["flag", "x * flag", "x + x:flag", "0 + flag + g", "flag * h", "0 + g + flag"]


@pytest.mark.parametrize("terms", FACTOR_CODED + INDICATOR_CODED)
def test_fitted_values_match_statsmodels(data, terms):
    design = build_design(f"y ~ {terms}", data)
    X, expected = design.observations.X, smf.ols(f"y ~ {terms}", data).fit()
    assert X.shape[1] == len(expected.params)
    assert_allclose(X @ np.linalg.lstsq(X, data.y)[0], expected.fittedvalues)
    for new in (data, data.astype({"flag": int})):
        assert_array_equal(deserialize_design(serialize_design(design)).encode(new[5:6]).X, X[5:6])


@pytest.mark.parametrize("terms", INDICATOR_CODED)
def test_indicator_coding_is_kept_where_it_spans_the_model(data, terms):
    actual = build_design(f"y ~ {terms}", data).observations
    expected = build_design(f"y ~ {terms}", data.astype({"flag": float})).observations
    assert actual.terms == expected.terms
    assert_array_equal(actual.X, expected.X)


def test_coefficient_names(data):
    terms = build_design("y ~ 0 + flag * x", data.astype({"flag": "boolean"})).observations.terms
    assert terms == ("flag[False]", "flag[True]", "x", "flag:x")


def test_boolean_column_of_a_matrix_stays_one_column(data):
    design = build_design(data[["flag", "x"]], data.y, intercept=False)
    assert deserialize_design(serialize_design(design)).observations.terms == ("flag", "x")


@pytest.mark.parametrize("terms", ["0 + flag", "x:flag"])
def test_version_1_keeps_its_encoding_when_saved_again(data, terms):
    # Version 1 coded a Boolean as a 0/1 column is coded, and cast float32.
    dataset = serialize_design(build_design(f"y ~ {terms}", data.astype({"flag": float})))
    record = json.loads(dataset.attrs["design"])
    record["predictors"]["flag"] = ["array", "flag", "bool"]
    dataset = dataset.assign(flag=("flag_0", data.flag.to_numpy(np.int8)))
    loaded = deserialize_design(dataset.assign_attrs(design_version=1, design=json.dumps(record)))
    expected = [float(np.float32(0.1)) if "x" in terms else 1, 0]
    for design in (loaded, deserialize_design(serialize_design(loaded))):
        rows = design.encode({"x": np.float32(0.1), "flag": [True, False]})
        assert_array_equal(rows.X[:, -1], expected)
