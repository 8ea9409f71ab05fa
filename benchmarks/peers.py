"""The baseline from Bambi: its default t model."""

import logging

from benchmarks.common import compute_min_ess, simulate_data, time_call

SAMPLING_OPTIONS = {
    "chains": 4,
    "cores": 2,
    "progressbar": False,
    "compute_convergence_checks": False,
}


def fit_bambi(formula, frame):
    import bambi

    logging.disable(logging.WARNING)
    model = bambi.Model(formula, frame, family="t")
    return model, model.fit(random_seed=0, **SAMPLING_OPTIONS)


def measure_bambi_rate(data):
    """Return the ESS per second of Bambi's default t model, after a warm-up fit."""
    fit_bambi(*simulate_data(30, 3, seed=99))
    (_, idata), seconds = time_call(lambda: fit_bambi(*data))
    posterior = idata["posterior"].data_vars
    is_effect = {name: "|" in name and not name.endswith("_sigma") for name in posterior}
    return compute_min_ess(*(x for name, x in posterior.items() if not is_effect[name])) / seconds
