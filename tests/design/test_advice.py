"""Following the advice in an input error gives the model that the user meant."""

import textwrap

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jeffreys_t.design import build_design
from jeffreys_t.specification.observations import LEFT, RIGHT


def get_error_message(*arguments, **options):
    with pytest.raises(ValueError, match=r".") as error:
        build_design(*arguments, **options)
    return str(error.value)


@pytest.mark.parametrize("dtype", [bool, int, float, object, "boolean", "category"])
def test_event_censors_the_unobserved_rows(data, dtype):
    data = data[["y", "x"]].assign(died=data.flag.astype(dtype))
    expected = np.where(np.arange(24) % 5 == 0, 0, RIGHT)
    observations = build_design("y ~ .", data, event="died").observations
    assert observations.terms == ("Intercept", "x")
    assert_array_equal(observations.censored, expected)
    assert_array_equal(
        build_design(data.x, data.y, event=data.died).observations.censored, expected
    )


def test_event_with_missing_status_or_no_censoring(data):
    status = pl.Series([None, False, *[True] * 22])
    assert "event" in get_error_message("y ~ x", data, event=status)
    design = build_design("y ~ x", data, event=status, missing="drop")
    assert_array_equal(design.observations.censored, [RIGHT, *[0] * 22])
    assert_array_equal(design.kept_mask, np.arange(24) > 0)
    assert build_design("y ~ x", data, event=np.ones(24)).observations.censored is None


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"event": [1, 2] * 12}, "event=status == 2"),
        ({"event": "k"}, "event=status == value"),
        ({"event": ["dead", "alive"] * 12}, "event=status == value"),
        ({"event": "flag", "censored": ["none"] * 24}, "not both"),
        ({"censored": "flag"}, "was observed, as a death is, pass event=status"),
        ({"censored": [0, 1] * 12}, "was observed, as a death is, pass event=status"),
    ],
)
def test_invalid_status_names_the_remedy(data, options, advice):
    assert advice in get_error_message("y ~ x", data, **options)


@pytest.mark.parametrize("response", ["lead", "log(lead)"])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_suggested_code_converts_censored_text(response, dtype):
    values = pd.Series(["< 0.5", 3, "7.25", " >=90", None, "≤2"], dtype=dtype)
    data, formula = pd.DataFrame({"lead": values}), f"{response} ~ 1"
    message = get_error_message(formula, data, missing="drop")
    assert 'censored="side"' in message
    exec(textwrap.dedent("\n".join(message.splitlines()[1:-1])), {"data": data, "pd": pd})
    observations = build_design(formula, data, censored="side", missing="drop").observations
    assert_allclose(
        observations.y if response == "lead" else np.exp(observations.y), [0.5, 3, 7.25, 90, 2]
    )
    assert_array_equal(observations.censored, [LEFT, 0, 0, RIGHT, LEFT])


def test_response_may_compare_text_with_an_inequality_sign():
    observations = build_design('I(y == ">50") ~ 1', {"y": ["<=50", ">50"]}).observations
    assert_array_equal(observations.y, [0, 1])


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        ("Surv(y, flag)", "event="),
        ("censored(y, g)", "censored="),
        ("log(y) | cens(g)", "censored="),
        ("y | weights(x)", "weights= takes precision weights"),
        ("y | weights(x) + cens(g)", "censored="),
        ("weighted(y, x)", "repeat the rows"),
    ],
)
def test_unsupported_response_syntax_names_the_argument(data, response, advice):
    assert advice in get_error_message(f"{response} ~ z", data)


@pytest.mark.parametrize("response", ["log(x)", "I(x / 10)", "-x", "z - log(x)", "1 - x"])
def test_resolution_of_transformed_response_is_an_error(data, response):
    assert "resolution=abs(upper - lower)" in get_error_message(
        f"{response} ~ k", data, resolution=0.1
    )
    assert build_design(f"{response} ~ k", data, resolution=0).has_transformed_response


@pytest.mark.parametrize("response", ["x", "x - z", "I(x - 3)"])
def test_resolution_of_shifted_response_is_accepted(data, response):
    assert not build_design(f"{response} ~ k", data, resolution=0.1).has_transformed_response


def test_remedy_for_transformed_resolution_gives_the_recorded_intervals():
    recorded = np.array([1.0, 2, 5, 40])
    lower, upper = np.log(recorded - 0.5), np.log(recorded + 0.5)
    data = {"midpoint": (lower + upper) / 2}
    observations = build_design("midpoint ~ 1", data, resolution=abs(upper - lower)).observations
    assert_allclose(
        np.exp(observations.y + np.array(observations.bounds)), [recorded - 0.5, recorded + 0.5]
    )
