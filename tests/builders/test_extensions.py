"""Builders inside a model, with priors on coefficients, a tensor offset and new data."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import optimize, stats

import jeffreys_t as jt
from jeffreys_t.model_check.precision import compile_unoptimized
from tests.builders.test_builders import BETA, DATA, SIGMA, compute_logp
from tests.datasets import load

FORMULA, STACKLOSS = "stack_loss ~ Air_Flow + Water_Temp + Acid_Conc_", load("datasets/stackloss")
PYTHON_BACKEND = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False}


def test_builder_adds_to_the_enclosing_model_and_fit_does_not():
    with pm.Model() as outer:
        assert jt.fit("y ~ x", DATA, family="normal").model.parent is None
        assert not outer.named_vars
        inner = jt.normal_regression("y ~ x", DATA)
    assert [rv.name for rv in outer.basic_RVs] == ["beta", "sigma", "y"]
    assert outer["mu"] is inner["mu"]
    assert not outer.deterministics
    assert inner.propriety == jt.check_propriety("y ~ x", DATA, family="normal")
    assert [x.name for x in jt.normal_regression("y ~ x", DATA, store_mu=True).deterministics] == [
        "mu"
    ]


def test_two_builders_in_named_submodels():
    with pm.Model() as outer:
        with pm.Model("first"):
            first = jt.normal_regression("y ~ x", DATA)
        assert first.propriety.verdict == "proper"
        with pm.Model("second"):
            second = jt.normal_regression("y ~ 1", DATA[:2])
    assert outer.named_vars_to_dims["second::y"] == ("second::obs",)
    assert first.propriety == second.propriety == jt.check_model(outer)
    jt.set_model_data(first, DATA[:3])
    assert [len(outer.coords[f"{name}::obs"]) for name in ("first", "second")] == [3, 2]


def test_priors_and_tensor_offset_enter_the_density():
    with pm.Model() as model:
        slope, spread = pm.Normal("slope"), pm.HalfNormal("spread")
        priors = {"x": pm.Laplace.dist(1, spread), "Intercept": pm.Exponential.dist(2)}
        inner = jt.normal_regression(
            "y ~ x", DATA, offset=slope * DATA.o.to_numpy(), coefficient_priors=priors
        )
    expected = stats.norm.logpdf(DATA.y, BETA[0] + BETA[1] * DATA.x + 0.4 * DATA.o, SIGMA).sum()
    expected += stats.laplace.logpdf(BETA[1], 1, 0.7) + stats.expon.logpdf(BETA[0], scale=0.5)
    expected += stats.norm.logpdf(0.4) + stats.halfnorm.logpdf(0.7) - np.log(SIGMA)
    actual = compute_logp(model, beta=BETA, sigma=SIGMA, slope=0.4, spread=0.7)
    assert actual == pytest.approx(expected)
    assert inner.propriety.verdict == "unknown"


def test_transform_keeps_bounded_coefficients_in_their_support():
    priors = {"x": pm.Uniform.dist(0, 1), "o": pm.HalfNormal.dist(1e-3)}
    model = jt.normal_regression("y ~ x + o", DATA, coefficient_priors=priors)
    rv = model["beta"]
    transform, z, inputs = model.rvs_to_transforms[rv], pt.dvector(), rv.owner.inputs
    beta = transform.backward(z, *inputs)
    outputs = [beta, transform.forward(beta, *inputs), transform.log_jac_det(z, *inputs)]
    function = compile_unoptimized([z], outputs)
    for point in np.random.default_rng(0).normal(size=(3, 3)) * 2:
        value, inverse, log_jacobian = function(point)
        assert 0 < value[1] < 1
        assert value[2] > 0
        np.testing.assert_allclose(inverse, point, atol=1e-8)
        jacobian = optimize.approx_fprime(point, lambda x: function(x)[0], 1e-6)
        assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-3)
    assert model.propriety.verdict == "proper"


def test_guard_accounts_for_coefficient_priors():
    priors = {"Air_Flow": pm.Normal.dist(1, 1)}
    report = jt.student_t_regression(FORMULA, STACKLOSS, coefficient_priors=priors).propriety
    assert (report.verdict, report.floor_is_automatic) == ("proper", True)
    assert report.nu_min == jt.check_propriety(FORMULA, STACKLOSS).nu_min
    with pytest.raises(jt.ImproperPosteriorError, match="nu_min="):
        jt.student_t_regression(FORMULA, STACKLOSS, nu_min=0, coefficient_priors=priors)

    collinear = STACKLOSS.assign(double=2 * STACKLOSS.Air_Flow)
    model = jt.student_t_regression(f"{FORMULA} + double", collinear, coefficient_priors=priors)
    assert (model.propriety.verdict, model.propriety.nu_min) == ("proper", report.nu_min)
    assert np.isfinite(compile_unoptimized(model.value_vars, model.logp())(np.zeros(5), 0, 0))
    with pytest.raises(jt.ImproperPosteriorError, match="double"):
        jt.student_t_regression(
            f"{FORMULA} + double", collinear, coefficient_priors={"Intercept": pm.Normal.dist()}
        )

    # This prior excludes the hyperplane of the ties, which the guard cannot confirm.
    priors = {"Air_Flow": pm.Uniform.dist(5, 6)}
    with pytest.warns(UserWarning, match="Could not decide.*With flat priors"):
        model = jt.student_t_regression(FORMULA, STACKLOSS, nu_min=0, coefficient_priors=priors)
    assert model.propriety.verdict == "unknown"


def test_guard_accounts_for_a_tensor_offset():
    def build_model(add_offset, **options):
        with pm.Model():
            return jt.student_t_regression("y ~ x", DATA, offset=add_offset(), **options)

    def add_effects(tau):
        return tau * pm.Normal("z", shape=5)[np.arange(len(DATA)) % 5]

    expected = jt.check_propriety("y ~ x", DATA, offset="o")
    assert build_model(lambda: pm.Data("known", DATA.o)).propriety == expected
    model = build_model(lambda: add_effects(pm.HalfNormal("tau")), nu_min=1)
    assert model.propriety.verdict == "proper"
    assert (
        build_model(lambda: pt.sin(pm.Normal("a") * DATA.o.values)).propriety.verdict == "unknown"
    )
    with pytest.raises(jt.ImproperPosteriorError):
        build_model(lambda: add_effects(pt.exp(pm.Flat("log_tau"))))
    with pytest.raises(jt.ImproperPosteriorError, match="level"):
        build_model(lambda: pm.Flat("level"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"coefficient_priors": {"X": pm.Normal.dist()}}, ValueError, "Choose from 'Intercept'"),
        ({"coefficient_priors": {"x": stats.norm()}}, TypeError, "from `.dist`"),
        ({"coefficient_priors": {"x": pm.Normal.dist(shape=2)}}, TypeError, "scalar"),
        ({"coefficient_priors": {"x": pm.Poisson.dist(2)}}, TypeError, "continuous"),
        ({"coefficient_priors": pm.Normal.dist()}, TypeError, "must map coefficient names"),
        ({"coefficient_prior": {}}, TypeError, "Did you mean 'coefficient_priors'"),
        ({"offset": pm.Normal.dist(shape=30)}, ValueError, "not a free variable"),
        ({"offset": pt.zeros(29)}, ValueError, "has 29 values"),
        ({"family": "normal"}, ValueError, "Choose from 't'"),
    ],
)
def test_invalid_extensions_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        jt.student_t_regression("y ~ x", DATA, **options)


def test_propriety_follows_the_data_and_the_variables():
    model = jt.student_t_regression("y ~ x", DATA, nu=0.2)
    original = model.propriety
    pm.set_data({"response": np.append(np.zeros(20), DATA.y[20:])}, model)
    assert (model.propriety.verdict, model.propriety.n_exact) == ("improper", 20)
    jt.set_model_data(model, DATA)
    assert model.propriety.verdict == "unknown"
    assert "set_model_data" in model.propriety.reason
    jt.set_model_data(model, None)
    assert model.propriety is original
    assert cloudpickle.loads(cloudpickle.dumps(model)).propriety == original
    with model:
        pm.Potential("tilt", 40 * pt.log(model["sigma"]))
    assert model.propriety.verdict == "improper"


def test_new_rows_are_encoded_as_in_training():
    data = DATA.assign(g=np.arange(len(DATA)) % 5, y=DATA.y + np.arange(len(DATA)) % 5)
    formula = "y ~ scale(x) + c + (1 | g)"
    options = {"sigma": "~ o", "weights": "w", "offset": "o", "resolution": "h", "nu": 30}
    model = jt.student_t_regression(formula, data, **options).copy()
    beta, log_sigma, effects = np.array([1, 2, 3, 4.0]), np.array([-20, 0.3]), np.arange(5.0) / 7
    values = {"beta": beta, "log_sigma": log_sigma, "group_effects": effects}
    values["whitened_cov_0"] = np.ones((1, 1))
    posterior = xr.Dataset(
        {
            name: (("chain", "draw", *(f"{name}_{i}" for i in range(x.ndim))), x[None, None])
            for name, x in values.items()
        },
        {"chain": [0], "draw": [0]},
    )
    new = data.iloc[[7, 2, 11]].drop(columns=["y", "h"])
    jt.set_model_data(model, new)
    predictions = pm.sample_posterior_predictive(
        posterior, model, var_names=["mu", "y"], predictions=True, random_seed=1, **PYTHON_BACKEND
    ).predictions
    expected = 1 + 2 * (new.x - data.x.mean()) / data.x.std() + new.o + effects[new.g]
    expected += new.c.map({"left": 0, "none": 3, "right": 4})
    for name in ("mu", "y"):
        pd.testing.assert_series_equal(
            predictions[name][0, 0].to_pandas(), expected, check_names=False, rtol=1e-6
        )
    np.testing.assert_array_equal(model["W"].get_value()[:, 1], new.o)
    np.testing.assert_array_equal(model["weights"].get_value(), new.w)
    with pytest.raises(ValueError, match="no effects for the levels 9 of g"):
        jt.set_model_data(model, new.assign(g=9))


def test_set_model_data_rejects_what_the_model_cannot_hold():
    with pytest.raises(ValueError, match="Pass weights=1 to the builder"):
        jt.set_model_data(jt.normal_regression("y ~ x", DATA), DATA, weights="w")
    assert "weights" in jt.normal_regression("y ~ x", DATA, weights=1).named_vars
    assert "offset" in jt.normal_regression("y ~ x", DATA, offset=0).named_vars
    with pytest.raises(TypeError, match="must come from student_t_regression"):
        jt.set_model_data(pm.Model(), DATA)
