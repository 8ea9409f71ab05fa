"""Measurements that compare a figure of this package with a baseline from the same run."""

import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

import jeffreys_t as jt
from benchmarks import stan_rates
from benchmarks.common import (
    compute_min_ess,
    load_sleepstudy,
    measure_median_seconds,
    simulate_data,
    simulate_factor_data,
    simulate_grouped_data,
    simulate_skewed_data,
    time_call,
)
from jeffreys_t.guard import assess_propriety

SIZES = ((30, 3), (500, 5), (5000, 10), (50_000, 20), (2000, 200))
MAX_REPLICATED_ENTRIES, REPLICATE_COUNT = 50_000, 7
BAMBI_TIMEOUT_SECONDS = 200
BAMBI_TIMEOUT_SIZES = {(50_000, 20), (2000, 200)}  # Known to time out, and so not run.


class Comparison(NamedTuple):
    label: str
    value: float
    baseline: float
    unit: str
    is_relative_cost: bool = False

    @property
    def ratio(self):
        """The speedup over the baseline, or `value / baseline` for a relative cost."""
        if self.is_relative_cost or self.unit == "ESS/s":
            return self.value / self.baseline
        return self.baseline / self.value


def run_python(code, timeout=None):
    """Run `code` in a new process, and return its last line of output."""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout, check=True
    )
    return process.stdout.splitlines()[-1]


def measure_fit_rate(*data, **options):
    """Return a warm fit and its ESS per second."""
    jt.fit(*data, draws=8, chains=2, progressbar=False, **options)
    fit, seconds = time_call(lambda: jt.fit(*data, random_seed=0, progressbar=False, **options))
    draws = [x for name, x in fit.draws.values.items() if name != "group_effects"]
    return fit, compute_min_ess(*draws) / seconds


def compare_with_stan():
    """Yield ESS per second of both samplers at each size; a median where fits are fast."""
    for n, p in SIZES:
        rates = []
        for seed in range(REPLICATE_COUNT if n * p <= MAX_REPLICATED_ENTRIES else 1):
            data = simulate_data(n, p, seed)
            fit, rate = measure_fit_rate(*data)
            _, independence_rate = measure_fit_rate(*data, sampler="independence")
            rates.append((rate, independence_rate, stan_rates.measure_stan_rate(fit, seed)))
        yield from compare_samplers(f"over Stan, {n:,}×{p}", *np.median(rates, axis=0))


def compare_samplers(label, rate, independence_rate, baseline):
    yield Comparison(f"`fit` {label}", rate, baseline, "ESS/s")
    yield Comparison(f'`sampler="independence"` {label}', independence_rate, baseline, "ESS/s")


def run_bambi(data_call):
    """Return Bambi's ESS per second on `benchmarks.common.<data_call>`, or NaN after a timeout."""
    code = (
        f"from benchmarks import common, peers; print(peers.measure_bambi_rate(common.{data_call}))"
    )
    with suppress(subprocess.TimeoutExpired):
        return float(run_python(code, BAMBI_TIMEOUT_SECONDS))
    return np.nan


def compare_with_bambi():
    """Yield ESS per second at each size. Bambi's is NaN if it times out."""
    for n, p in SIZES:
        _, rate = measure_fit_rate(*simulate_data(n, p))
        is_too_slow = (n, p) in BAMBI_TIMEOUT_SIZES
        baseline = np.nan if is_too_slow else run_bambi(f"simulate_data({n}, {p})")
        yield Comparison(f"`fit` over Bambi, {n:,}×{p}", rate, baseline, "ESS/s")


def compare_interval_fits():
    formula, frame = simulate_data(5000, 10)
    limit = frame["y"].quantile(0.3)
    sides = np.where(frame["y"] <= limit, "left", "none")
    for name, y, options in (
        ("rounded", frame["y"].round(), {"resolution": 1}),
        ("30% censored", frame["y"].clip(limit), {"censored": sides}),
    ):
        fit, rate = measure_fit_rate(formula, frame.assign(y=y), **options)
        baseline = stan_rates.measure_stan_rate(fit, 0)
        yield Comparison(f"{name} over Stan, 5,000×10", rate, baseline, "ESS/s")


def compare_scale_skew_fits():
    for n in (300, 6000):
        for name, shape, options in (
            ("scale model", (0, 0.5), {"sigma": "~ x0"}),
            ("`skew_t`", (0.5, 0), {"family": "skew_t"}),
        ):
            data = simulate_skewed_data(n, *shape)
            fit, rate = measure_fit_rate(*data, **options)
            _, independence_rate = measure_fit_rate(*data, sampler="independence", **options)
            baseline = stan_rates.measure_scale_skew_rate(fit, 0)
            label = f"over Stan, {name}, {n:,}×5"
            yield from compare_samplers(label, rate, independence_rate, baseline)


def compare_group_fits_with_stan():
    fit, rate = measure_fit_rate(*load_sleepstudy())
    yield Comparison("sleepstudy over Stan", rate, stan_rates.measure_group_rate(fit, 0), "ESS/s")
    fit, rate = measure_fit_rate(*simulate_grouped_data(20_000, 1000))
    baseline = stan_rates.measure_group_rate(fit, 0)
    yield Comparison("20,000 rows in 1,000 levels over Stan", rate, baseline, "ESS/s")


def compare_group_fits_with_bambi():
    _, rate = measure_fit_rate(*load_sleepstudy())
    yield Comparison("sleepstudy over Bambi", rate, run_bambi("load_sleepstudy()"), "ESS/s")
    _, rate = measure_fit_rate(*simulate_grouped_data(20_000, 1000))
    baseline = run_bambi("simulate_grouped_data(20_000, 1000)")
    yield Comparison("20,000 rows in 1,000 levels over Bambi", rate, baseline, "ESS/s")


def compare_group_sizes():
    large, small = (
        run_fit_process(f"simulate_grouped_data({20 * m}, {m})", "simulate_grouped_data(200, 10)")
        for m in (5000, 500)
    )
    label = "100,000 rows in 5,000 levels over a tenth of both"
    yield Comparison(label, large[0], small[0], "s", is_relative_cost=True)
    yield Comparison("the same in extra memory", large[1], small[1], "MB", is_relative_cost=True)


def compare_factor_fits():
    """Yield the seconds of `fit` with a fixed factor, against statsmodels' RLM and a larger one."""
    import statsmodels.api as sm

    data, larger = simulate_factor_data(10_000, 400), simulate_factor_data(6000, 1500)
    seconds = measure_median_seconds(lambda: jt.fit(*data, progressbar=False), 4)
    # RLM gets the finished matrix and every core, and gives estimates and standard errors only.
    observations = jt.fit(*data, draws=8, progressbar=False).observations
    baseline = measure_median_seconds(lambda: sm.RLM(observations.y, observations.X).fit().bse)
    yield Comparison("400 levels on 10,000 rows over statsmodels' RLM", seconds, baseline, "s")
    larger_seconds = measure_median_seconds(lambda: jt.fit(*larger, progressbar=False), 4)
    label = "1,500 levels on 6,000 rows over those 400"
    yield Comparison(label, larger_seconds, seconds, "s", is_relative_cost=True)


def compare_guard_with_fit():
    for n, p in SIZES[1:]:
        data = simulate_data(n, p)
        fit_seconds = measure_median_seconds(partial(jt.fit, *data, progressbar=False))
        spec = replace(jt.fit(*data, draws=8, progressbar=False).spec, nu_min="auto")
        for name, call in (
            ("the guard", partial(assess_propriety, spec)),
            ("`check_propriety`", partial(jt.check_propriety, *data)),
        ):
            label, seconds = f"{name} over `fit`, {n:,}×{p}", measure_median_seconds(call)
            yield Comparison(label, seconds, fit_seconds, "s", is_relative_cost=True)


def compare_million_rows():
    small, large = (simulate_data(n, 10) for n in (100_000, 1_000_000))
    baseline = measure_median_seconds(lambda: jt.fit(*small, progressbar=False), 2)
    seconds = measure_median_seconds(lambda: jt.fit(*large, progressbar=False))
    label = "`fit` at 1,000,000×10 over 100,000×10"
    yield Comparison(label, seconds, baseline, "s", is_relative_cost=True)
    _, megabytes = run_fit_process("simulate_data(1_000_000, 10)", "simulate_data(5000, 10)")
    data_megabytes = large[1].memory_usage().sum() / 1e6
    label = "its extra memory over the size of the data"
    yield Comparison(label, megabytes, data_megabytes, "MB", is_relative_cost=True)


def run_fit_process(*data_calls):
    """Return `measure_fit_cost` of these calls of `benchmarks.common`, from a new process."""
    arguments = ", ".join(f"common.{call}" for call in data_calls)
    code = f"from benchmarks import common, ratios; print(*ratios.measure_fit_cost({arguments}))"
    return [float(word) for word in run_python(code).split()]


def measure_fit_cost(data, warmup_data):
    """Return the seconds of a fit, and its peak resident memory minus that before. Linux only."""

    def read_megabytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) / 1e3 for line in status if line.startswith(field))

    jt.fit(*warmup_data)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets VmHWM, the peak.
    before = read_megabytes("VmRSS")
    _, seconds = time_call(lambda: jt.fit(*data, progressbar=False))
    return seconds, read_megabytes("VmHWM") - before
