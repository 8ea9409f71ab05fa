"""Write the version 1 fixtures and `expected.json` to this directory.

Only commit 64f2d64 writes them as released: run this file with that commit first on PYTHONPATH.
The tests import `CONTEXT` and `compute_results` from here.
"""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import jeffreys_t as jt

FIXTURE_DIRECTORY = Path(__file__).parent
ROW_COUNT = 24
NEW_ROWS = {"x": [-1.5, 0.25, 2.0], "g": ["c", "a", "b"], "flag": [True, False, True]}
NEW_MATRIX = [[-1.5, 0.5], [0.25, 0.0], [2.0, -1.0]]
REPORT_FIELDS = (
    "verdict",
    "reason",
    "n_exact",
    "exact_rows",
    "exact_positions",
    "nu_threshold",
    "nu_min",
    "floor_is_automatic",
)


@dataclass(frozen=True)
class Lomax(jt.priors.ContinuousPrior):
    """A user-defined prior."""

    title = "Lomax({scale:g})"
    scale: float = 1.0

    def log_density(self, gap, xp=np):
        return -2 * xp.log(gap + self.scale)


CONTEXT = {"Lomax": Lomax}


def simulate_data():
    rng = np.random.default_rng(2027)
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["x", "o"])
    data["g"] = np.resize(["a", "b", "c"], ROW_COUNT)
    data["flag"] = np.arange(ROW_COUNT) % 2 == 1
    data["w"] = rng.uniform(0.3, 3, ROW_COUNT)
    data["y"] = 1 + data.x + 2 * data.flag + rng.standard_t(3, ROW_COUNT)
    data["side"] = np.select([data.y < 0, data.y > 4], ["left", "right"], "none")
    data["count"] = np.ceil(np.exp(2 + 0.3 * data.y))
    return data


def build_cases():
    """Map each fixture's name to the formula, the data and the options of `jt.fit`."""
    data, priors = simulate_data(), jt.priors
    options_by_name = {f"prior_{name}": {"prior": name} for name in priors.BY_NAME} | {
        "prior_jeffreys_rule": {"prior": "jeffreys_rule", "nu_min": 0.5},
        "prior_penalised_complexity": {"prior": priors.PenalisedComplexity(8, 0.4)},
        "prior_gamma": {"prior": priors.Gamma(3, 0.2)},
        "prior_hierarchical_gamma": {"prior": priors.HierarchicalGamma(2.5)},
        "prior_lognormal": {"prior": priors.LogNormal(1.5, 0.75)},
        "prior_exponential": {"prior": priors.Exponential(0.25)},
        "prior_villa_walker": {"prior": priors.VillaWalker(12)},
        "prior_user_defined": {"prior": Lomax(2.5)},
        "fixed_nu": {"nu": 4},
        "normal": {"family": "normal", "weights": "w"},
        "sigma_exponent": {"prior": priors.Independence(a=0.5)},
    }
    cases = {name: ("y ~ x", data, options) for name, options in options_by_name.items()}
    row_arguments = {"weights": "w", "offset": "o", "resolution": 0.5, "censored": "side"}
    rounded = data.assign(y=(2 * data.y.clip(0, 4)).round() / 2)
    incomplete = data.assign(x=data.x.mask(data.index.isin([2, 11])))
    incomplete.index = pd.Index([f"id {k}" for k in range(ROW_COUNT, 0, -1)], name="subject")
    tied = data.iloc[[0, 0, 0, *range(ROW_COUNT)]]
    tied.index = pd.MultiIndex.from_arrays([tied.g, pd.to_datetime(tied.index, unit="D")])
    cluster = data.o.to_numpy()[:12]
    return cases | {
        "row_arguments": ("y ~ center(x) + g", rounded, row_arguments),
        "boolean_without_intercept": ("y ~ 0 + flag", data, {"family": "normal"}),
        "boolean_interaction": ("y ~ x:flag", data, {}),
        "arrays": (data[["x", "o"]].to_numpy(), data.y.to_numpy(), {}),
        "two_modes": ("y ~ 1", {"y": np.concatenate([cluster, 1000 - cluster])}, {}),
        "dropped_rows": ("y ~ x + g", incomplete, {"missing": "drop"}),
        "duplicate_tuple_labels": ("y ~ x", tied, {}),
        "log_response_resolution": ("log(count) ~ x", data, {"resolution": 0.1}),
    }


def compute_results(fit):
    """Return what a loaded `fit` must reproduce, as JSON values."""
    observations, prior = fit.observations, fit.regression.prior
    new_rows = np.array(NEW_MATRIX) if fit.regression.design.formula is None else NEW_ROWS
    row_arguments = {"weights": [0.5, 1.0, 2.0]}
    if observations.offset is not None:
        row_arguments["offset"] = [1.0, 0.0, -2.0]
    tables = {
        "summary": fit.summary(),
        "fitted_rows": fit.predict(),
        "new_observations": fit.predict(new_rows, **row_arguments),
        "new_locations": fit.predict(new_rows, "line", **row_arguments),
    }
    arrays = {
        name: getattr(observations, name)
        for name in ("y", "weights", "offset", "resolution", "censored")
    }
    results = {
        "prior": {"class": type(prior).__name__, "fields": vars(prior)},
        "propriety": {name: getattr(fit.propriety, name) for name in REPORT_FIELDS},
        "mode_masses": fit.draws.mode_masses,
        "sample_stats": sorted(fit.draws.stats),
        "dropped_row_count": fit.regression.design.n_dropped,
        "observations": {k: array.tolist() for k, array in arrays.items() if array is not None},
        "tables": {name: table.to_dict("split") for name, table in tables.items()},
    }
    return json.loads(json.dumps(results, default=str))


def write_fixtures():
    warnings.simplefilter("ignore", jt.ConvergenceWarning)  # Few draws keep the files small.
    lines = []
    for name, (formula, data, options) in build_cases().items():
        fit = jt.fit(formula, data, draws=25, chains=2, random_seed=1, progressbar=False, **options)
        if name == "dropped_rows":
            fit.extend_idata()
            fit.idata["predictions"] = fit.predict_draws(NEW_ROWS, random_seed=1).to_dataset()
            fit.idata["visits"] = pd.DataFrame(
                {"date": pd.date_range("2020-01-30", periods=3), "attended": [True, False, True]}
            ).to_xarray()
            fit.idata.attrs = {"run": {"attempts": [1, 2]}, "final": True}
        fit.save(FIXTURE_DIRECTORY / f"{name}.nc")
        lines.append(f'"{name}": {json.dumps(compute_results(fit))}')
    (FIXTURE_DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures()
