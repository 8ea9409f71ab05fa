"""The compiled log posteriors of scale, skew and group models against the builders' models."""

import numpy as np
import pandas as pd
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import linalg, optimize

from jeffreys_t.builders import build_model
from jeffreys_t.design.coordinates import list_coordinates
from jeffreys_t.fitted_model import PARAMETER_DIMS
from jeffreys_t.model_check.precision import compile_unoptimized
from jeffreys_t.regression import prepare_regression
from jeffreys_t.sampling.groups.target import GroupTarget

RNG = np.random.default_rng(3)
N = 60
DATA = pd.DataFrame(
    {
        "x": RNG.normal(3, 2, N),
        "z": RNG.normal(size=N),
        "g": np.arange(N) % 6,
        "k": RNG.integers(4, size=N),
        "w": RNG.uniform(0.3, 3, N),
        "o": RNG.normal(size=N),
        "h": RNG.choice([0, 0.5], N),
        "c": RNG.choice(["none"] * 8 + ["left", "right"], N),
    }
).assign(y=lambda d: 2 * d.x + 2 * np.sin(d.g) + d.k + RNG.standard_t(4, N))
ROW_ARGUMENTS = {"weights": "w", "offset": "o", "resolution": "h", "censored": "c"}
ALL_OPTIONS = {"family": "skew_t", "sigma": "~ z", "nu_min": 1, **ROW_ARGUMENTS}


def compile_point_function(model, outputs):
    function = compile_unoptimized(model.value_vars, outputs)
    return lambda point: function(*(point[value.name] for value in model.value_vars))


def compute_log_jacobian(function, x):
    steps = 1e-5 * np.eye(len(x))
    return np.linalg.slogdet([(function(x + s) - function(x - s)) / 2e-5 for s in steps])[1]


def compute_log_ratios(model, target, template, indices, convert_parameters):
    """Return the kernel's log density less the model's, near `template` in the kernel's space."""
    untransformed = remove_value_transforms(model)
    compute_logp = compile_point_function(untransformed, untransformed.logp())

    def build_vector(x):
        vector = template.copy()
        vector[indices] = x
        return vector

    def flatten_parameters(x):
        values = convert_parameters(target.map_to_parameters(build_vector(x))).values()
        return np.hstack([v[np.tril_indices(len(v))] if v.ndim == 2 else v for v in values])

    points = template[indices] * RNG.uniform(0.8, 1.2, (4, len(indices)))
    return [
        target.density(build_vector(x))[0].item()
        - compute_logp(convert_parameters(target.map_to_parameters(build_vector(x))))
        - compute_log_jacobian(flatten_parameters, x)
        for x in points
    ]


@pytest.mark.parametrize(
    "options", [{"sigma": "~ x + z"}, {"family": "skew_t"}, ALL_OPTIONS], ids=str
)
def test_scale_and_skew_kernel_matches_model(options):
    regression = prepare_regression("y ~ x", DATA, **options)
    mode, model = regression.posterior.dense.modes[0], build_model(regression)
    assert {rv.name for rv in model.free_RVs} == set(regression.spec.parameter_names)
    template, indices = mode.position + 0.3, np.arange(len(mode.position))
    log_ratios = compute_log_ratios(model, mode.target, template, indices, dict)
    np.testing.assert_allclose(log_ratios, 0, atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 + x + z | g)", {"family": "normal"}),
        ("y ~ x + (1 + x || g)", {"weights": "w"}),
        ("y ~ x + (1 | k) + (1 + x | g)", ALL_OPTIONS),
    ],
    ids=["normal", "uncorrelated", "crossed with all options"],
)
def test_group_kernel_matches_model(formula, options):
    regression = prepare_regression(formula, DATA, **options)
    model, observations = build_model(regression), regression.observations
    target = GroupTarget.from_spec(regression.spec)
    layout = target.layout
    whitenings = [term.compute_whitening(observations.sqrt_weights) for term in observations.groups]

    def convert_parameters(values):
        values.pop("group_root", None)  # The same covariances as "group_sd" and "group_cor".
        sds, correlations = list(values.pop("group_sd")), list(values.pop("group_cor", []))
        for k, R in enumerate(whitenings):
            upper = np.zeros_like(R)
            for pair in zip(*np.triu_indices(len(R), 1), strict=True):
                upper[pair] = correlations.pop(0)
            root = R * [sds.pop(0) for _ in R]
            values[f"whitened_cov_{k}"] = root @ (np.eye(len(R)) + upper + upper.T) @ root.T
        return values

    hyperparameters = layout.hyperparameter_indices
    template = layout.constrain_hyperparameters(RNG.normal(0, 0.5, len(hyperparameters)))
    effects = np.arange(layout.separate.start, layout.dimension)
    template[effects] = RNG.normal(size=len(effects))
    indices = np.append(hyperparameters, effects)
    assert np.ptp(compute_log_ratios(model, target, template, indices, convert_parameters)) < 1e-6

    values = target.map_to_parameters(template)
    untransformed = remove_value_transforms(model)
    outputs = untransformed.replace_rvs_by_values(untransformed.deterministics)
    actual = compile_point_function(untransformed, outputs)(convert_parameters(dict(values)))
    for variable, value in zip(untransformed.deterministics, actual, strict=True):
        np.testing.assert_allclose(value, values[variable.name])
    for name in PARAMETER_DIMS.keys() & values:
        (dim,) = model.named_vars_to_dims[name]
        assert list(model.coords[dim]) == list_coordinates(observations)[PARAMETER_DIMS[name]]


def test_partial_centering_is_a_bijection_that_whitens_the_effects():
    regression = prepare_regression("y ~ x + (1 | k) + (1 + x | g)", DATA, "normal")
    model, observations = build_model(regression), regression.observations
    rv = model["group_effects"]
    transform, z, inputs = model.rvs_to_transforms[rv], model.rvs_to_values[rv], rv.owner.inputs
    effects = transform.backward(z, *inputs)
    outputs = [effects, transform.forward(effects, *inputs), transform.log_jac_det(z, *inputs)]
    function = compile_unoptimized([z, *inputs[1:]], outputs)
    approximation = regression.posterior.approximate_main_mode()
    covariances = [np.array([[9.0]]), np.array([[30, 1], [1, 2.0]])]
    parameters = approximation.beta + 0.2, 1.1 * approximation.sigma, *covariances
    point = RNG.normal(size=4 + 12)
    jacobian = optimize.approx_fprime(point, lambda x: function(x, *parameters)[0])
    _, inverse, log_jacobian = function(point, *parameters)
    np.testing.assert_allclose(inverse, point)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-4)

    Z = np.hstack([term.build_design().toarray() for term in observations.groups])
    blocks = [
        R.T @ np.linalg.solve(covariance, R)
        for term, covariance in zip(observations.groups, covariances, strict=True)
        for R in [term.compute_whitening(np.ones(N))] * len(term.levels)
    ]
    precision = Z.T @ Z / parameters[1] ** 2 + linalg.block_diag(*blocks)
    assert np.linalg.cond(jacobian.T @ precision @ jacobian) < 5 < np.linalg.cond(precision) / 40
