"""Stan's ESS per second on the posterior of a fit, from the optimized programs in `stan/`.

Compilation, the preparation of the data and file I/O are not timed.
"""

import logging
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.common import compute_min_ess, time_call

_FULL_LENGTH = {"chains": 4, "iter_warmup": 200, "iter_sampling": 1000}
_SHORT_LENGTH = {"chains": 2, "iter_warmup": 40, "iter_sampling": 100}
_LARGE_GROUP_LENGTH = {"chains": 2, "iter_warmup": 150, "iter_sampling": 750}
_MAX_NON_CENTERED_ROWS = 1000  # With 20 rows a level it needs ten times as many gradients.


@cache
def _compile_model(name):
    import cmdstanpy

    cmdstanpy.utils.get_logger().setLevel(logging.ERROR)
    directory = Path(__file__).parent
    shutil.copytree(directory / "stan", build := directory.parent / "build", dirs_exist_ok=True)
    compiler_options = {"STAN_NO_RANGE_CHECKS": True, "CXXFLAGS_OPTIM": "-march=native"}
    return cmdstanpy.CmdStanModel(
        stan_file=build / f"{name}.stan", stanc_options={"O1": True}, cpp_options=compiler_options
    )


def _run_model(name, data, seed, length=_FULL_LENGTH):
    """Return the draws by name and the seconds, which for a short run exclude the warm-up."""
    import cmdstanpy

    model = _compile_model(name)
    with tempfile.TemporaryDirectory() as directory:
        cmdstanpy.write_stan_json(path := f"{directory}/data.json", data)
        options = {"parallel_chains": 2, "seed": seed, "inits": 0.5, "show_progress": False}
        run, seconds = time_call(
            lambda: model.sample(path, output_dir=directory, **options, **length)
        )
        shape = length["chains"], length["iter_sampling"]
        draws = {key: x.reshape(*shape, *x.shape[1:]) for key, x in run.stan_variables().items()}
        if length is _SHORT_LENGTH:
            texts = (file.read_text() for file in Path(directory).rglob("*.csv"))
            seconds = np.mean([float(re.findall(r"(\S+) seconds \(Sampling", t)[0]) for t in texts])
    return draws, seconds


class _Standardization:
    """Orthonormal columns, and a response centered and scaled by the medians of `fit`."""

    def __init__(self, fit):
        self.fit, observations = fit, fit.observations
        self.Q, self.R = np.linalg.qr(observations.X)
        self.center = np.median(fit.draws["beta"], axis=(0, 1))
        if observations.scale_design is None:
            self.sigma_draws = fit.draws["sigma"]
        else:
            self.sigma_draws = np.exp(fit.draws["log_sigma"] @ observations.scale_design.mean(0))
        self.scale = np.median(self.sigma_draws)
        self.y = (observations.y - observations.X @ self.center) / self.scale
        self.data = {"p": observations.p, "nu_min": fit.propriety.nu_min}

    def compute_ess(self, draws, *others):
        """Return the smallest ESS of β, σ, ν and `others`, after checking that medians agree."""
        beta = self.center + self.scale * draws["theta"] @ np.linalg.inv(self.R).T
        sigma = self.scale * np.exp(draws["log_sigma"])
        nu = self.fit.propriety.nu_min + np.exp(draws["log_gap"])
        ess = compute_min_ess(beta, sigma, nu, *others)
        fit_draws = self.fit.draws["beta"][..., -1], self.sigma_draws, self.fit.draws["nu"]
        for expected, actual in zip(fit_draws, (beta[..., -1], sigma, nu), strict=True):
            _check_median(actual, expected, ess)
        return ess


def _check_median(actual, expected, ess):
    assert abs((actual < np.median(expected)).mean() - 0.5) < 0.04 + 2.5 / ess**0.5


def measure_stan_rate(fit, seed):
    """With rounded or censored rows Stan is so slow that the run is short."""
    observations, standard = fit.observations, _Standardization(fit)
    censored = np.isinf(observations.bounds[0])
    kinds = {
        "exact": observations.is_point,
        "censored": censored,
        "rounded": ~observations.is_point & ~censored,
    }
    data = standard.data | {"half_width": observations.bounds[1][0] / standard.scale}
    for kind, mask in kinds.items():
        data |= {f"n_{kind}": mask.sum(), f"Q_{kind}": standard.Q[mask]}
        data[f"y_{kind}"] = standard.y[mask]
    length = _FULL_LENGTH if observations.is_point.all() else _SHORT_LENGTH
    draws, seconds = _run_model("regression", data, seed, length)
    return standard.compute_ess(draws) / seconds


def measure_scale_skew_rate(fit, seed):
    standard, W = _Standardization(fit), fit.observations.scale_design
    W = standard.Q[:, :0] if W is None else np.linalg.qr(W)[0][:, 1:]
    data = standard.data | {"n": len(W), "Q": standard.Q, "W": W, "y": standard.y}
    data |= {"slope_count": W.shape[1], "skew_count": int("skew" in fit.draws.values)}
    draws, seconds = _run_model("scale_skew", data, seed)
    others = [draws[name] for name in ("slopes", "skew") if name in draws]
    return standard.compute_ess(draws, *others) / seconds


def measure_group_rate(fit, seed):
    """Return the better rate of the centered and, on small data, the non-centered form."""
    forms = (True, False) if fit.observations.n <= _MAX_NON_CENTERED_ROWS else (True,)
    return max(_measure_group_form_rate(fit, seed, is_centered) for is_centered in forms)


def _measure_group_form_rate(fit, seed, is_centered):
    standard, (term,) = _Standardization(fit), fit.observations.groups
    (n, q), level_count, Q = term.covariates.shape, len(term.levels), standard.Q.copy()
    unwhitening = np.linalg.inv(term.compute_whitening(np.ones(n)))
    Z, level_design = term.covariates @ unwhitening, np.zeros((q, level_count, Q.shape[1]))
    for level in range(level_count) if is_centered else ():
        rows = term.level_indices == level
        level_design[:, level] = np.linalg.lstsq(Z[rows], Q[rows])[0]
        Q[rows] -= Z[rows] @ level_design[:, level]
    data = standard.data | {"n": n, "level_count": level_count, "q": q, "y": standard.y}
    data |= {"is_centered": int(is_centered), "has_row_design": int(np.abs(Q).max() > 1e-12)}
    data |= {"Q": Q, "Z": Z.T, "level": term.level_indices + 1}
    data["level_design"] = np.concatenate(level_design)
    length = _FULL_LENGTH if n <= _MAX_NON_CENTERED_ROWS else _LARGE_GROUP_LENGTH
    draws, seconds = _run_model("groups", data, seed, length)
    L = np.exp(draws["log_diagonal"])[..., None] * np.eye(q)
    L[..., *np.tril_indices(q, -1)] = draws.get("below_diagonal", 0)
    sd = standard.scale * np.linalg.norm(unwhitening @ L, axis=-1)
    ess = standard.compute_ess(draws, sd, *[draws["below_diagonal"]] if q > 1 else [])
    _check_median(sd[..., -1], fit.draws["group_sd"][..., -1], ess)
    return ess / seconds
