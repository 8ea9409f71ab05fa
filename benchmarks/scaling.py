"""How the time and the memory of every public call grow with the rows and with the levels."""

import io
import tempfile
import tracemalloc
import warnings
from dataclasses import replace
from functools import partial

import matplotlib
import numpy as np
import pandas as pd

import jeffreys_t as jt
from benchmarks.common import (
    simulate_data,
    simulate_factor_data,
    simulate_grouped_data,
    simulate_skewed_data,
    time_call,
)

ROW_COUNT, GROWTH_FACTOR = 2000, 10
FACTOR_SIZES = ((10_000, 400), (6000, 1500))
WARMUP_ROW_COUNT, MAX_REPEAT_COUNT, REPEAT_BUDGET_SECONDS = 200, 5, 0.2

run_fit = partial(jt.fit, random_seed=0)


def measure_row_scaling():
    """Tabulate each call at `ROW_COUNT` rows, and its ratios at `GROWTH_FACTOR` times as many."""
    rows = {}
    with tempfile.TemporaryDirectory() as directory:
        counts = WARMUP_ROW_COUNT, ROW_COUNT, GROWTH_FACTOR * ROW_COUNT
        warmup, usual, large = (list_calls(n, f"{directory}/{n}.nc") for n in counts)
        for name, call in usual.items():
            warmup[name]()
            seconds, peak = measure_seconds(call), measure_peak_bytes(call)
            rows[name] = {
                "ms": 1000 * seconds,
                "time ratio": measure_seconds(large[name]) / seconds,
                "peak MB": peak / 1e6,
                "memory ratio": measure_peak_bytes(large[name]) / peak,
            }
    return pd.DataFrame(rows).T


def time_factor_calls():
    """Tabulate the milliseconds of the calls on a fit with a fixed factor of many levels."""
    columns = {}
    with tempfile.TemporaryDirectory() as directory:
        for n, level_count in ((WARMUP_ROW_COUNT, 20), *FACTOR_SIZES):
            formula, frame = simulate_factor_data(n, level_count)
            calls = list_result_calls(run_fit(formula, frame), frame, f"{directory}/fit.nc")
            columns[f"{n:,} rows, {level_count:,} levels"] = {
                name: 1000 * measure_seconds(call) for name, call in calls.items()
            }
    return pd.DataFrame(columns).iloc[:, 1:]


def measure_seconds(call):
    """Return the median time of `call`, which is repeated only if it is quick."""
    times = []
    while len(times) < MAX_REPEAT_COUNT and sum(times) < REPEAT_BUDGET_SECONDS:
        times.append(time_call(call)[1])
    return float(np.median(times))


def measure_peak_bytes(call):
    """Return the peak of what `call` allocates through Python, NumPy and numba, but not Rust."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def list_calls(n, path):
    """Return every public call by its label, on `n` rows with a factor of 4 levels."""
    formula, frame = simulate_factor_data(n, 4)
    fit, normal = run_fit(formula, frame), run_fit(formula, frame, family="normal")
    fits, X, y = {"t": fit, "normal": normal}, fit.observations.X[:, 1:], fit.observations.y
    estimator = jt.StudentTRegressor(random_state=0).fit(X, y)
    model = jt.student_t_regression(formula, frame)
    sensitivity = fit.sensitivity(["gamma"])

    def copy_fits():
        return {name: replace(x) for name, x in fits.items()}

    return {
        **_list_fit_calls(n),
        **list_result_calls(fit, frame, path),
        "`predict_draws`": lambda: replace(fit).predict_draws(frame),
        "`extend_idata`": lambda: replace(fit).extend_idata(),
        "`test_terms`, one Bayes factor": lambda: replace(fit).test_terms("x0"),
        "`sensitivity`, two priors": lambda: fit.sensitivity(["gamma", "jeffreys_rule"]),
        "`Sensitivity.plot`": lambda: render_plot(sensitivity.plot()),
        "`get_marginal_distribution`": lambda: replace(normal).get_marginal_distribution("x0"),
        "`compare`": lambda: jt.compare(copy_fits()),
        "`log_bayes_factor`": lambda: jt.log_bayes_factor(*copy_fits().values()),
        "`build_table`": lambda: str(jt.build_table(copy_fits())),
        "`plot_coefficients`": lambda: render_plot(jt.plot_coefficients(copy_fits())),
        "`coverage_study`, 3 replicates": lambda: jt.coverage_study(
            X, nu=4, replicates=3, random_seed=0
        ),
        "`StudentTRegressor.fit`": lambda: jt.StudentTRegressor(random_state=0).fit(X, y),
        "`StudentTRegressor.predict`": lambda: estimator.predict(X),
        "`StudentTRegressor.predict_interval`": lambda: estimator.predict_interval(X),
        "`student_t_regression`": lambda: jt.student_t_regression(formula, frame),
        "`normal_regression`": lambda: jt.normal_regression(formula, frame),
        "`Fit.model`": lambda: replace(fit).model,
        "`check_model`": lambda: jt.check_model(model),
        "`set_model_data`": partial(jt.set_model_data, replace(fit).model, frame),
        **_list_group_calls(n),
    }


def _list_fit_calls(n):
    formula, frame = simulate_data(n, 8)
    X, y, limit = frame.drop(columns="y").to_numpy(), frame["y"], frame["y"].quantile(0.3)
    sides = np.where(y <= limit, "left", "none")
    resolution = np.where(np.arange(n) % 10, 0, 1)
    return {
        "`fit`": partial(run_fit, formula, frame),
        "`fit`, arrays": partial(run_fit, X, y),
        "`fit`, normal": partial(run_fit, formula, frame, family="normal"),
        "`fit`, Villa–Walker": partial(run_fit, formula, frame, prior="villa_walker"),
        "`fit`, tied": partial(run_fit, X, y.round()),
        "`fit`, a tenth rounded": partial(
            run_fit, X, y.mask(resolution > 0, y.round()), resolution=resolution
        ),
        "`fit`, censored": partial(run_fit, X, y.clip(limit), censored=sides),
        "`fit`, scale model": partial(run_fit, *simulate_skewed_data(n, 0, 0.5), sigma="~ x0"),
        "`fit`, `skew_t`": partial(run_fit, *simulate_skewed_data(n, 0.5, 0), family="skew_t"),
        "`check_propriety`": partial(jt.check_propriety, formula, frame),
    }


def list_result_calls(fit, frame, path):
    """Return the calls that do not sample, for a `fit` with the predictors x0, x1 and g."""
    fit.save(path)
    levels = {"g": list(frame["g"].cat.categories[:20])}
    methods = {
        "`print`": repr,
        "`summary`": jt.Fit.summary,
        "`idata`": lambda x: x.idata,
        "`fitted`": lambda x: x.fitted,
        "`residuals`": lambda x: x.residuals,
        "`predict`": lambda x: x.predict(frame),
        "`predict_quantiles`": lambda x: x.predict_quantiles(frame, [0.1, 0.9]),
        "`predict_cdf`": lambda x: x.predict_cdf(frame, "y"),
        "`predict_log_density`": lambda x: x.predict_log_density(frame),
        "`contrast`": lambda x: x.contrast("x0 - x1"),
        "`probability`": lambda x: x.probability("x0 > x1"),
        "`summarize_expression`": lambda x: x.summarize_expression("x0 / x1"),
        "`compute_marginal_means`": lambda x: x.compute_marginal_means("g"),
        "`compare_levels`": lambda x: x.compare_levels("g", at=levels),
        "`compute_slopes`": lambda x: x.compute_slopes("x0"),
        "`test_terms`": lambda x: x.test_terms("x0", bayes_factors=False),
        "`compute_r2`": jt.Fit.compute_r2,
        "`check_assumptions`": jt.Fit.check_assumptions,
        "`outliers`": jt.Fit.outliers,
        "`loo`": compute_loo_quietly,
        "`plot`": lambda x: render_plot(x.plot()),
        "`plot_nu`": lambda x: render_plot(x.plot_nu()),
        "`plot_weights`": lambda x: render_plot(x.plot_weights()),
        "`plot_residuals`": lambda x: render_plot(x.plot_residuals()),
        "`plot_predictive`": lambda x: render_plot(x.plot_predictive()),
        "`save`": lambda x: x.save(path),
        "`load`": lambda _: jt.load(path),
    }
    return _bind_methods(methods, fit)


def _list_group_calls(n):
    """Return the calls on a fit with a group term, whose levels have 20 rows each."""
    data = simulate_grouped_data(n, n // 20)
    methods = {
        "`summarize_group_effects`": jt.Fit.summarize_group_effects,
        "`plot_group_effects`": lambda x: render_plot(x.plot_group_effects()),
        "`print`, groups": repr,
        "`predict`, groups": jt.Fit.predict,
        "`compute_r2`, groups": jt.Fit.compute_r2,
        "`outliers`, groups": jt.Fit.outliers,
        "`loo`, groups": compute_loo_quietly,
    }
    return {"`fit`, groups": partial(run_fit, *data), **_bind_methods(methods, run_fit(*data))}


def _bind_methods(methods, fit):
    """Apply each of `methods` to a copy of `fit` without its caches."""
    return {name: lambda f=method: f(replace(fit)) for name, method in methods.items()}


def compute_loo_quietly(fit):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return fit.loo(refit=False)


def render_plot(axes):
    from matplotlib import pyplot

    figure = np.ravel(axes)[0].figure
    figure.savefig(io.BytesIO(), format="raw")
    pyplot.close(figure)


matplotlib.use("agg")
