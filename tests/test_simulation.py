"""`coverage_study`, against theory and across executors."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jeffreys_t as jt

X = pd.DataFrame({"x": np.linspace(-1, 1, 20) ** 3})
QUICK_OPTIONS = {
    "nu": [1, 5],
    "replicates": 22,
    "draws": 50,
    "random_seed": 0,
    "progressbar": False,
}


@pytest.fixture(scope="module")
def serial_table():
    return jt.coverage_study(X, **QUICK_OPTIONS)


def test_normal_model_matches_theoretical_coverage_width_and_error():
    normal = {"normal": {"family": "normal"}}
    table = jt.coverage_study(X, nu=np.inf, priors=normal, ci_prob=0.8, draws=8, random_seed=0)
    assert list(table["parameter"]) == ["Intercept", "x", "sigma"]
    assert (abs(table["coverage"] - 0.8) < 4 * table["coverage_mcse"]).all()
    slope, standard_error = table.iloc[1], 1 / np.linalg.norm(X)
    width = 2 * stats.t.ppf(0.9, 18) * standard_error * np.sqrt(stats.chi2.median(18) / 18)
    assert slope["width"] == pytest.approx(width, abs=4 * slope["width_mcse"])
    error = stats.halfnorm(scale=standard_error)
    assert slope["error"] == pytest.approx(error.median(), abs=4 * slope["error_mcse"])
    assert slope["error_mcse"] == pytest.approx(
        0.5 / error.pdf(error.median()) / 1000**0.5, rel=0.5
    )


def test_refusals_are_counted():
    table = jt.coverage_study(X, nu=3, priors=["jeffreys_rule", "gamma"], replicates=3).set_index(
        "prior"
    )
    assert table.loc["jeffreys_rule", ["fits", "refused"]].to_numpy().tolist() == [[0, 3]] * 4
    assert table.loc["jeffreys_rule", "coverage"].isna().all()
    assert (table.loc["gamma", "fits"] == 3).all()


def test_priors_are_distinguished_by_exponent_and_nu_is_deduplicated():
    priors = [jt.priors.Independence(), jt.priors.Independence(a=0.5)]
    table = jt.coverage_study(X, nu=[4, 4], priors=priors, replicates=2)
    assert table["prior"].nunique() == 2
    assert list(table["fits"]) == [2] * 8


@contextmanager
def create_dask_executor():
    from distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with Client(dashboard_address=None, **options) as client:
        yield client.get_executor()


@pytest.mark.parametrize(
    "create_executor",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(2, get_context("spawn")),
        create_dask_executor,
    ],
    ids=["threads", "processes", "dask"],
)
def test_result_is_independent_of_executor(serial_table, create_executor):
    with create_executor() as executor:
        table = jt.coverage_study(X, executor=executor, **QUICK_OPTIONS)
    pd.testing.assert_frame_equal(table, serial_table, check_exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nu": [2, 0]}, "positive"),
        ({"priors": {"custom": {"lower": 1}}}, "nu_min"),
        ({"priors": ["gama"]}, "Did you mean 'gamma'"),
        ({"replicates": 0}, "replicates"),
    ],
)
def test_invalid_option_error_names_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jt.coverage_study(X, **options)
