"""`pm.sample` on a builder's model against plain PyMC models of the same posterior."""

import numpy as np

import jeffreys_t as jt
from benchmarks.common import compute_min_ess, simulate_data, time_call
from benchmarks.peers import SAMPLING_OPTIONS
from benchmarks.ratios import Comparison


def build_pymc_model(observations, nu_min, is_orthogonalized):
    """Build the posterior with PyMC's likelihood and this package's prior on ν.

    The data are constants, which compile faster than `pm.Data`, and X is column-major, which BLAS
    multiplies faster. The chains start at least squares. With `is_orthogonalized`, the coefficients
    are sampled in a QR basis, centered and scaled by least squares.
    """
    import pymc as pm

    X, y = observations.X, observations.y
    start = np.linalg.lstsq(X, y)[0]
    residuals = y - X @ start
    with pm.Model() as model:
        if is_orthogonalized:
            Q, R = np.linalg.qr(X)
            theta = pm.Flat("theta", shape=observations.p)
            pm.Deterministic("beta", start + residuals.std() * np.linalg.inv(R) @ theta)
            y, mu = residuals, np.asfortranarray(residuals.std() * Q) @ theta
        else:
            mu = np.asfortranarray(X) @ pm.Flat("beta", shape=observations.p, initval=start)
        log_sigma = pm.Flat("log_sigma", initval=np.log(residuals.std()))
        sigma = pm.Deterministic("sigma", pm.math.exp(log_sigma))
        nu = jt.IndependenceJeffreys("nu", lower=nu_min)
        pm.StudentT("y", nu=nu, mu=mu, sigma=sigma, observed=y)
    return model


def measure_pymc_rates(model):
    """Return the ESS per second of `pm.sample`, with and without compilation time."""
    import pymc as pm

    idata, seconds = time_call(
        lambda: pm.sample(model=model, random_seed=0, quiet=True, **SAMPLING_OPTIONS)
    )
    ess = compute_min_ess(*(idata["posterior"][name] for name in ("beta", "sigma", "nu")))
    return ess / seconds, ess / idata["posterior"].attrs["sampling_time"]


def compare_builder_with_pymc():
    """Yield medians over three data sets, after a first of the same shape has filled the caches."""
    rates = []
    for seed in range(4):
        data = simulate_data(5000, 10, seed)
        fit = jt.fit(*data, draws=8, progressbar=False)
        models = [jt.student_t_regression(*data)] + [
            build_pymc_model(fit.observations, fit.propriety.nu_min, is_orthogonalized)
            for is_orthogonalized in (False, True)
        ]
        rates.append([measure_pymc_rates(model) for model in models])
    builder, *baselines = np.median(rates[1:], axis=0)
    for name, baseline in zip(("plain PyMC", "PyMC in a QR basis"), baselines, strict=True):
        label = f"`pm.sample`, builder over {name}, 5,000×10"
        yield Comparison(label, builder[0], baseline[0], "ESS/s")
        yield Comparison(f"{label}, without compilation", builder[1], baseline[1], "ESS/s")
