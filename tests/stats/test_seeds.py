"""Seeds depend on numbers only, and differ wherever shared streams would hide variance."""

from dataclasses import dataclass

import numpy as np
from pandas.testing import assert_frame_equal

import jeffreys_t as jt
from jeffreys_t.sampling.draws import Draws
from jeffreys_t.stats.seeds import create_prediction_rng, create_refit_rng
from tests.example_fits import get_example_fit


def test_rewording_a_prior_title_changes_no_result(monkeypatch):
    def compute_results():
        factor = jt.log_bayes_factor(get_example_fit("t"), get_example_fit("normal"))
        return float(factor), get_example_fit("t").sensitivity(floors=[2]).table.drop(
            columns="prior"
        )

    expected_factor, expected_table = compute_results()
    monkeypatch.setattr(jt.priors.Independence, "title", "reworded")
    actual_factor, actual_table = compute_results()
    assert actual_factor == expected_factor
    assert_frame_equal(actual_table, expected_table, check_exact=True)


def test_refit_streams_differ_by_prior_and_bound_but_not_by_class_name():
    priors = [prior_class() for prior_class in jt.priors.BY_NAME.values()]
    priors += [jt.priors.Gamma(3), jt.priors.Gamma(a=0.5), jt.priors.Fixed(3), jt.priors.Normal()]
    values = {create_refit_rng(prior, nu_min).random() for prior in priors for nu_min in (0, 1)}
    assert len(values) == 2 * len(priors)

    @dataclass(frozen=True)
    class Renamed(jt.priors.Gamma):
        pass

    assert (
        create_refit_rng(Renamed(), 1).random() == create_refit_rng(jt.priors.Gamma(), 1).random()
    )


def test_prediction_streams_differ_by_seed_fit_and_rows():
    X, draws = np.eye(2), Draws({"beta": np.ones((1, 3, 2)), "sigma": np.ones((1, 3))})
    other_draws = Draws(draws.values | {"beta": draws["beta"] + 1})
    cases = [(1, draws, X), (2, draws, X), (1, other_draws, X), (1, draws, 2 * X)]
    assert len({create_prediction_rng(*case).random() for case in cases * 2}) == len(cases)
