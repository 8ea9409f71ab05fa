"""The table of several fits."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from markdown_it import MarkdownIt

import jeffreys_t as jt

LEVELS = ["a", "50% & <b>", r"\input{x}", "*p*|_q_", "[r](s)", "`$t$`~^#"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(6)
    return pd.DataFrame({"x_1": rng.normal(size=60), "g": LEVELS * 10, "y": rng.normal(size=60)})


@pytest.mark.parametrize("unit", [1e-9, 1, 1e3, 1e12])
def test_cells_are_rounded_to_the_width_of_the_interval(frame, unit):
    frame = frame.assign(y=(frame.y + 100) * unit)
    table = jt.build_table([jt.fit("y ~ x_1", frame, family="normal")], ci_prob=0.9, digits=3)
    ols = smf.ols("y ~ x_1", frame).fit()
    for term, (lower, upper) in ols.conf_int(0.1).iterrows():
        actual = [float(x) for x in re.split(r"[][, ]+", table.loc[term, "(1)"])[:3]]
        np.testing.assert_allclose(actual, [ols.params[term], lower, upper], atol=5e-4 * unit)
        assert len(table.loc[term, "(1)"]) <= 42


def test_rows_are_the_union_of_the_parameters(frame):
    frame = frame.assign(Errors=frame.x_1**2)
    normal = jt.fit("y ~ x_1", frame, family="normal")
    table = jt.build_table({"normal": normal, "t": jt.fit("y ~ Errors", frame, random_seed=1)})
    assert list(table.index) == [
        *("Intercept", "x_1", "Errors", "sigma", "nu"),
        *("R-squared", "Response", "Errors", "Observations"),
    ]
    assert (table.loc["x_1", "t"], table.loc["nu", "normal"]) == ("", "")
    assert table.iloc[-3:]["t"].tolist() == ["y", "Student-t", "60"]
    with pytest.raises(TypeError, match="list of fits"):
        jt.build_table(normal)


def test_names_stay_text_in_markdown_and_latex(frame):
    table = jt.build_table({"a|b_": jt.fit("y ~ x_1 + g", frame, family="normal")}).iloc[:-1]
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(table.to_markdown())
    cells = re.findall(r"<t[hd]>([^<]*)</t[hd]>", rendered)
    assert list(map(html.unescape, cells)) == ["", "a|b_", *table.reset_index().to_numpy().ravel()]
    latex = table.to_latex(caption="Two fits")
    for text in (
        r"x\_1",
        r"50\% \& \textless{}b",
        r"\textbackslash{}input\{x\}",
        r"a\textbar{}b\_",
    ):
        assert text in latex
    assert r"\input" in table.to_latex(escape=False)


def test_last_rows_count_censored_rows_and_levels(frame):
    sides = ["left"] * 3 + ["right"] * 5 + ["none"] * 52
    fits = [
        jt.fit("y ~ x_1 + (1 | g)", frame, family="normal", random_seed=1),
        jt.fit("y ~ x_1", frame, family="normal", censored=sides, random_seed=1),
    ]
    assert jt.build_table(fits).iloc[-4:].T.to_dict("list") == {
        "Observations": ["60", "60"],
        "Left-censored": ["", "3"],
        "Right-censored": ["", "5"],
        "Levels of g": ["6", ""],
    }


def test_elpd_row_is_that_of_loo(frame):
    fit = jt.fit("y ~ x_1", frame, family="normal")
    cell, loo = jt.build_table([fit], elpd=True).loc["elpd (SE)", "(1)"], fit.loo()
    assert cell == f"{loo.elpd:.1f} ({loo.se:.1f})"
