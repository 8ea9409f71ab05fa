"""One small fit for each family, kind of response and kind of prior, cached for all tests."""

from functools import cache

import numpy as np
import pandas as pd

import jeffreys_t as jt

FAST_OPTIONS = {"draws": 400, "random_seed": 1, "progressbar": False}
EVERYTHING = {"weights": "w", "offset": "o", "resolution": 0.5, "censored": "side"}
FIT_OPTIONS = {
    "t": {},
    "normal": {"family": "normal"},
    "weighted normal": {"family": "normal", "weights": "w", "offset": "o"},
    "censored normal": {"family": "normal", "censored": "side"},
    "every option": EVERYTHING,
    "fixed": {"nu": 1},
    "discrete": {"prior": "villa_walker"},
    "jeffreys_rule": {"prior": "jeffreys_rule", "nu_min": 0.5},
    "improper prior": {"prior": "reference_nu_first"},
    "shifted prior": {"prior": jt.priors.PenalisedComplexity(8, 0.4, a=0.5)},
}
# The formula and the options of models with a scale formula, skewed errors or group effects.
STRUCTURED_MODELS = {
    "skewed": ("y ~ x1", {"family": "skew_t"}),
    "scale model": ("y ~ x1", {"sigma": "~ x2 + g", "weights": "w"}),
    "normal groups": ("y ~ x1 + (1 | g) + (1 | h)", {"family": "normal", "sigma": "~ x2"}),
    "every structure": (
        "y ~ x1 + (1 | g) + (1 + x1 + x2 | h)",
        {"family": "skew_t", "sigma": "~ x2", "nu_min": 2, **EVERYTHING},
    ),
}


def build_frame(n=40, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x1", "x2", "o"])
    data["g"] = np.resize(["a", "b", "c"], n)
    data["w"] = rng.uniform(0.3, 3, n)
    data["y"] = 1 + data.x1 + 0.8 * data.x2 + rng.standard_t(3, n)
    data["side"] = np.select([data.y < -1, data.y > 4], ["left", "right"], "none")
    return data.set_axis([f"row {k // 2}" for k in range(n)])


@cache
def get_example_fit(kind):
    return jt.fit("y ~ x1 + x2 + g", build_frame(), **FAST_OPTIONS, **FIT_OPTIONS[kind])


def build_interval_frame(n=80, seed=0):
    """Log-normal event times, known only between visits that end at about time 20."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    times = np.exp(2 + 0.5 * x + 0.7 * rng.normal(size=n))
    visits = rng.uniform(2, 6, (5, n)).cumsum(axis=0)
    lower = np.where(visits < times, visits, 0).max(axis=0)
    upper = np.fmin.reduce(np.where(visits >= times, visits, np.nan))
    return pd.DataFrame({"x": x, "lower": lower, "upper": upper})


def build_grouped_frame(n=120, seed=0):
    data = build_frame(n, seed).assign(h=np.arange(n) * 8 // n + 10)
    data["y"] += 2 * np.sin(data.h) + np.cos(data.h) * data.x1 + 1.5 * (data.g == "b")
    return data


@cache
def get_structured_fit(kind):
    formula, options = STRUCTURED_MODELS[kind]
    return jt.fit(formula, build_grouped_frame(), **FAST_OPTIONS, **options)


def get_nu_draws(fit):
    """Return ν under each pooled draw, also where it is fixed or infinite."""
    return fit.draws.pooled.get("nu", np.full(fit.draws.size, fit.spec.prior.lower))
