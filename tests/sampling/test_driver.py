"""The order in which the driver takes runs, the run that it returns, and its warning."""

import numpy as np
import pytest

import jeffreys_t as jt
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.sampling.driver import run_methods, warn_if_unreliable
from jeffreys_t.sampling.method import Method, SamplingResult


def build_result(chain_shift=0.0, **messages):
    """Return independent normal draws, of which one chain is shifted by `chain_shift`."""
    beta = np.random.default_rng(0).normal(size=(4, 1000, 1))
    beta[0] += chain_shift
    return SamplingResult(Draws({"beta": beta}), **messages)


def test_driver_stops_at_the_first_converged_run_without_a_problem():
    expected, unused = build_result(), build_result()
    results = iter([build_result(1), build_result(problem="Stuck."), expected, unused])
    actual = run_methods([Method("nuts", []), Method("gibbs", results)]).draws
    assert actual.values is expected.draws.values
    assert actual.method == "gibbs"
    assert next(results) is unused


def test_driver_compares_the_last_run_of_each_method():
    methods = [
        Method("nuts", [build_result(0.5), build_result(3)]),
        Method("gibbs", [build_result(1)]),
        Method("nuts", [build_result(2)]),
    ]
    assert run_methods(methods).draws.method == "gibbs"


def test_all_causes_share_one_warning_that_claims_no_divergence_count():
    result = run_methods([Method("gibbs", [build_result(1, problem="A.", limitation="B.")])])
    with pytest.warns(jt.ConvergenceWarning, match="converge: R-hat .* A. B.$") as warnings:
        warn_if_unreliable(result)
    assert len(warnings) == 1
