"""Scale formulas, group terms and their draws round-trip through a file."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import jeffreys_t as jt
from jeffreys_t.design import build_design
from jeffreys_t.io.design import deserialize_design, serialize_design
from jeffreys_t.regression import prepare_regression
from jeffreys_t.sampling.draws import Draws


@pytest.fixture
def frame():
    rng, k = np.random.default_rng(2), np.arange(48)
    numbers = {"y": rng.normal(size=6)[k % 6] + rng.normal(size=48), "x": rng.uniform(1, 2, 48)}
    return pd.DataFrame(numbers | {"k": k // 6, "g": list("abcdef") * 8, "flag": k % 5 == 0})


def assert_same_parts(actual, expected):
    assert_array_equal(actual.scale_design, expected.scale_design, strict=True)
    for term, other in zip(actual.groups, expected.groups, strict=True):
        assert (term.factor, term.column_names) == (other.factor, other.column_names)
        assert list(map(repr, term.levels)) == list(map(repr, other.levels))
        assert_array_equal(term.level_indices, other.level_indices, strict=True)
        assert_array_equal(term.covariates, other.covariates, strict=True)


@pytest.mark.parametrize(
    "labels",
    [
        list("abcdef"),
        pd.Categorical(list("abcdef"), list("fzedcba")),
        [2**60 + j for j in range(6)],
        np.arange(6, dtype="f4") / 10,
        [dt.date(2021, month, 1) for month in range(1, 7)],
        pd.date_range("2021", periods=6, tz="Asia/Tokyo"),
        pd.interval_range(0, 6),
        [1, "a", 2.5, "b", 3, "c"],
        [(j, "a") for j in range(6)],
    ],
)
def test_design_round_trips(frame, labels, tmp_path):
    frame["g"] = pd.concat([pd.Series(labels)] * 8, ignore_index=True)
    formula = "y ~ x + (k + center(x) || g) + (x + flag | k) + (1 | g:flag)"
    design = build_design(formula, frame, sigma="0 + flag + k + poly(x, 2)")
    serialize_design(design).to_netcdf(tmp_path / "design.nc", engine="h5netcdf")
    loaded = deserialize_design(xr.load_dataset(tmp_path / "design.nc", engine="h5netcdf"))
    assert loaded.scale_formula == design.scale_formula
    assert loaded.observations.scale_terms == design.observations.scale_terms
    assert_same_parts(loaded.observations, design.observations)
    new = frame[5:9].assign(k=[1, 99, 2, 99])
    assert_same_parts(loaded.encode(new), design.encode(new))
    expected = design.observations.groups[0].level_indices[5:9]
    assert_array_equal(loaded.encode(new).groups[0].level_indices, expected)


def test_functions_of_every_formula_are_required_and_verified(frame):
    context = {"f": lambda x: x**2, "h": lambda x: x**3}
    dataset = serialize_design(build_design("y ~ (f(x) | g)", frame, sigma="h(x)", context=context))
    with pytest.raises(ValueError, match="uses h, f, which"):
        deserialize_design(dataset)
    for name in context:
        with pytest.raises(ValueError, match=rf"{name}\(x\) no longer has"):
            deserialize_design(dataset, context | {name: np.sqrt})


def test_level_index_out_of_range_is_rejected(frame):
    dataset = serialize_design(build_design("y ~ (1 | g)", frame)).copy(deep=True)
    dataset[json.loads(dataset.attrs["design"])["groups"][0]["level_indices"][1]][0] = 6
    with pytest.raises(ValueError, match=r"damaged.*level indices of g"):
        deserialize_design(dataset)


def test_fit_with_every_parameter_round_trips(frame, tmp_path):
    regression = prepare_regression("y ~ x + (x | g)", frame, "skew_t", sigma="x")
    shapes = {"beta": [2], "log_sigma": [2], "nu": [], "skew": []}
    shapes |= {"group_sd": [2], "group_cor": [1], "group_effects": [12]}
    rng = np.random.default_rng(3)
    values = {name: rng.uniform(0.6, 0.9, (2, 50, *shape)) for name, shape in shapes.items()}
    fit = jt.Fit(regression, Draws(values))
    fit.save(tmp_path / "fit.nc")
    loaded = jt.load(tmp_path / "fit.nc")
    assert loaded.spec.family == fit.spec.family
    assert list(loaded.draws.values) == list(fit.spec.parameter_names)
    for name, values in fit.draws.values.items():
        assert_array_equal(loaded.draws[name], values)
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.predict(frame[:3]), fit.predict(frame[:3]))
