"""Formulas for the same model give the same marginal means and term tests, on random designs."""

import re

import numpy as np
import pandas as pd
import pytest

import jeffreys_t as jt

# Each variable in braces gets a random spelling. One that is repeated with a 2 gets another.
MODELS = [
    "{a} + {b} + {x} + {a}:{b} + {a2}:{x}",
    "{a} + {flag} + {x} + {flag2}:{x}",
    "{a}:x + {b}:x + {flag}:x",
    "{a} + {a}:x + {b}:x",
    "{a}:{b} + {a}:C(flag)",
    "{plot} + {b} + {x} + {a}:{x}",
    "{a} + {a}:{plot} + {b} + {a}:{b}",
    "{intercept} + {a} + {b} + {flag} + x",
]
FACTOR_SPELLINGS = ["{0}", "C({0})", "C({0}, Sum)", "C({0}, Helmert)", "C({0}, levels=sorted_{0})"]
SPELLINGS = {
    "a": FACTOR_SPELLINGS,
    "b": FACTOR_SPELLINGS,
    "plot": FACTOR_SPELLINGS,
    "flag": ["flag", "C(flag)", "C(flag, Sum)"],
    "x": ["x", "center(x)", "scale(x)", "I(3 * x - 100)"],
    "intercept": ["0", "1"],
}
sorted_a, sorted_b = list("rqp"), list("vwu")
sorted_plot = ["r1", "q0", "p2", "p1", "p0", "q1", "r0"]


def draw_frame(rng, n=240):
    """An unbalanced design, with plots nested in `a`."""
    frame = pd.DataFrame(
        {
            "plot": rng.choice(sorted_plot, n, p=rng.dirichlet(np.full(7, 20))),
            "b": rng.choice(sorted_b, n, p=[0.25, 0.3, 0.45]),
            "flag": rng.random(n) < 0.35,
            "x": rng.uniform(10, 14, n),
        }
    )
    frame["a"] = frame["plot"].str[0]
    return frame.assign(y=0.3 * (frame.a == "q") + 0.1 * frame.x + rng.normal(size=n))


def draw_formula(model, rng):
    """Respell the variables of `model`, and shuffle its terms and their variables."""
    spellings = {
        name + suffix: rng.choice(choices).format(name)
        for name, choices in SPELLINGS.items()
        for suffix in ("", "2")
    }
    intercept = spellings["intercept"] if "intercept" in model else "1"
    terms = model.removeprefix("{intercept} + ").format(**spellings).split(" + ")
    terms = [":".join(rng.permutation(term.split(":"))) for term in rng.permutation(terms)]
    return " + ".join([f"y ~ {intercept}", *terms])


def list_variables(label):
    return ":".join(sorted(set(re.findall(r"\b(?:a|b|x|flag|plot)\b", label))))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_equivalent_formulas_give_equal_results(model, seed):
    rng = np.random.default_rng([seed, MODELS.index(model)])
    frame, results = draw_frame(rng), []
    for formula in (draw_formula(model, rng) for _ in range(3)):
        fit = jt.fit(formula, frame, family="normal", draws=100)
        factors = [name for name in list_variables(model).split(":") if name != "x"]
        tables = [fit.compute_marginal_means(name).sort_index() for name in factors]
        results.append((formula, [*tables, fit.test_terms().rename(list_variables).sort_index()]))
    for formula, tables in results[1:]:
        for actual, expected in zip(tables, results[0][1], strict=True):
            pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, obj=formula)
