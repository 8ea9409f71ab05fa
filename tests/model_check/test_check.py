import re

import bambi as bmb
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import jeffreys_t as jt
from jeffreys_t import priors
from tests.datasets import load

FORMULA = "stack_loss ~ Air_Flow + Water_Temp + Acid_Conc_"
STACKLOSS = load("datasets/stackloss")
# Eight of its rows lie on one hyperplane.
X = np.column_stack([np.ones(21), STACKLOSS[["Air_Flow", "Water_Temp", "Acid_Conc_"]]])
TIED = STACKLOSS.stack_loss.to_numpy(float)
UNTIED = TIED + np.random.default_rng(0).normal(size=21)


def add_power_law(power):
    sigma = pm.HalfFlat("sigma")
    pm.Potential("jeffreys", power * pt.log(sigma))
    return sigma


def build_regression(
    beta=lambda: pm.Flat("beta", shape=4),
    sigma=lambda: add_power_law(-1),
    nu=lambda: jt.IndependenceJeffreys("nu"),
    mean=lambda beta: X @ beta,
    y=UNTIED,
):
    """Build a model by hand; the defaults reproduce that of `student_t_regression`."""
    with pm.Model() as model:
        pm.StudentT("y", mu=mean(beta()), sigma=sigma(), nu=nu(), observed=y)
    return model


def check_regression(**components):
    return jt.check_model(build_regression(**components))


def summarize_report(report):
    return report.verdict, report.n_exact, report.nu_threshold, report.nu_min


@pytest.mark.parametrize("y", [TIED, UNTIED], ids=["tied", "untied"])
@pytest.mark.parametrize(
    ("options", "power", "nu"),
    [
        ({"nu_min": 0}, -1, lambda: jt.IndependenceJeffreys("nu")),
        ({"nu_min": 0.3}, -1, lambda: jt.IndependenceJeffreys("nu", lower=0.3)),
        ({"nu_min": 0.4}, -1, lambda: jt.IndependenceJeffreys("nu", lower=0.4)),
        ({"prior": "jeffreys_rule", "nu_min": 0}, -5, lambda: jt.JeffreysRule("nu", p=4)),
        ({"prior": "jeffreys_rule", "nu_min": 0.5}, -5, lambda: jt.JeffreysRule("nu", 4, 0.5)),
        ({"prior": priors.Gamma(a=0.5), "nu_min": 0}, 0, lambda: pm.Gamma("nu", 2, 0.1)),
        (
            {"prior": "reference_nu_first", "nu_min": 0},
            -1,
            lambda: jt.NuPrior("nu", "reference_nu_first"),
        ),
        ({"nu": 0.25}, -1, lambda: 0.25),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_handwritten_model_matches_check_propriety(options, power, nu, y):
    report = check_regression(sigma=lambda: add_power_law(power), nu=nu, y=y)
    assert summarize_report(report) == summarize_report(jt.check_propriety(X, y, **options))


@pytest.mark.parametrize(
    "sigma",
    [
        lambda: pt.exp(pm.Flat("log_sigma")),
        lambda: pt.sqrt(add_power_law(-1)),
        lambda: add_power_law(-1) ** -0.5,
        lambda: pm.Deterministic("scale", pt.exp(pm.Flat("log_variance") / 2 + 3)),
        lambda: add_power_law(-1) / np.sqrt(np.arange(1, 22)),
    ],
)
def test_equivalent_parameterizations_agree(sigma):
    def compute_mean(beta):
        slopes = pm.Data("X", X[:, 1:3]).dot(beta[1:3])
        return beta[0] + slopes - (X[:, 3:] * beta[3:]).sum(axis=1) / 2 + np.arange(21) / 7

    report = check_regression(sigma=sigma, mean=compute_mean, y=TIED + np.arange(21) / 7)
    assert summarize_report(report) == ("improper", 8, pytest.approx(4 / 13), 0)
    assert report.exact_positions == (5, 6, 12, 13, 15, 16, 17, 18)


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        (jt.student_t_regression, {}),
        (jt.student_t_regression, {"prior": "jeffreys_rule", "nu_min": 1}),
        (jt.student_t_regression, {"prior": "villa_walker", "weights": "Air_Flow"}),
        (jt.student_t_regression, {"prior": "penalised_complexity", "offset": "Air_Flow"}),
        (jt.student_t_regression, {"resolution": 1}),
        (jt.normal_regression, {}),
        (jt.normal_regression, {"censored": np.where(TIED <= 8, "left", "none")}),
    ],
)
def test_builder_model_matches_its_attached_report(builder, options):
    model = builder(FORMULA, STACKLOSS, **options)
    assert summarize_report(jt.check_model(model))[:3] == summarize_report(model.propriety)[:3]


@pytest.mark.parametrize(
    "nu",
    [
        lambda: pm.HalfFlat("nu"),
        lambda: 2 + pm.HalfFlat("nu"),
        lambda: pt.exp(pm.Flat("nu")),
    ],
)
def test_flat_prior_on_nu_is_improper_with_nonlinear_mean(nu):
    report = check_regression(nu=nu, mean=lambda beta: pt.tanh(X @ beta))
    assert report.verdict == "improper"
    assert "infinite mass at large ν" in report.reason


def test_collinear_columns_with_flat_priors_are_reported():
    def check_collinear_model(prior, other_prior):
        def compute_mean(beta):
            return X @ beta + other_prior("double_air") * 2 * X[:, 1]

        return check_regression(
            beta=lambda: prior("beta", shape=4), mean=compute_mean, nu=lambda: 4
        )

    report = check_collinear_model(pm.Flat, pm.Flat)
    assert report.verdict == "improper"
    assert "double_air" in report.reason
    assert "beta[1]" in report.reason
    assert check_collinear_model(pm.Normal, pm.Normal).verdict == "proper"
    assert check_collinear_model(pm.Flat, pm.Normal).verdict == "proper"


def test_mixed_flat_and_proper_coefficients():
    def check_mixed_model(flat_columns, **components):
        def compute_mean(beta):
            return X[:, 1:] @ beta + X[:, flat_columns] @ pm.Flat("flat", shape=len(flat_columns))

        return check_regression(
            beta=lambda: pm.Cauchy("beta", 0, 1, shape=3), mean=compute_mean, **components
        ).verdict

    assert check_mixed_model([0]) == "proper"
    assert check_mixed_model([0], y=TIED) == "improper"
    assert check_mixed_model([0, 0]) == "improper"


@pytest.mark.parametrize(
    ("sigma", "threshold"),
    [
        (lambda: pm.HalfNormal("sigma", 5), 3 / 13),
        (lambda: pm.HalfCauchy("sigma", 5), 3 / 13),
        (lambda: pm.Uniform("sigma", 0, 50), 3 / 13),
        (lambda: pm.TruncatedNormal("sigma", 1, 5, lower=0), 3 / 13),
        (lambda: pt.sqrt(pm.Exponential("variance", 1)), 2 / 13),
        (lambda: pm.Gamma("sigma", 3, 1), 1 / 13),
        (lambda: 1 / pm.InverseGamma("precision", 3, 1), 1 / 13),
        (lambda: pm.Gamma("sigma", 5, 1), None),
        (lambda: pm.Gamma("precision", 0.001, 0.001) ** -0.5, None),
        (lambda: pm.LogNormal("sigma"), None),
        (lambda: pt.exp(pm.Normal("log_sigma")), None),
        (lambda: pm.Uniform("sigma", 0.1, 50), None),
        (lambda: pm.Truncated("sigma", pm.Gamma.dist(1, 1), lower=0.1), None),
        (lambda: 2.0, None),
    ],
)
def test_threshold_under_proper_priors_depends_on_sigma_exponent_at_zero(sigma, threshold):
    report = check_regression(beta=lambda: pm.Normal("beta", shape=4), sigma=sigma, y=TIED)
    assert report.verdict == ("improper" if threshold else "proper")
    if threshold:
        assert report.nu_threshold == pytest.approx(threshold)


@pytest.mark.parametrize(
    ("nu", "nu_min"),
    [
        (lambda: pm.Exponential("nu", 1 / 29) + 1, 1),
        (lambda: pm.Gamma("nu", 2, 0.1) + 0.3, 0.3),
        (lambda: pm.Uniform("nu", 0.5, 100), 0.5),
        (lambda: 1 / pm.Uniform("nu", 0, 0.5), 2),
        (lambda: 1 / pm.Uniform("nu", 0, 4), 0.25),
        (lambda: pm.Truncated("nu", pm.Gamma.dist(2, 0.1), lower=2), 2),
        (lambda: pm.DiscreteUniform("nu", 1, 30), 1),
        (lambda: jt.NuPrior("nu", "villa_walker", lower=3), 3),
        (lambda: pt.exp(pm.Normal("nu")), 0),
    ],
)
def test_nu_min_is_extracted_from_support(nu, nu_min):
    report = check_regression(nu=nu, y=TIED)
    assert report.nu_min == nu_min
    assert report.verdict == ("proper" if nu_min > 4 / 13 else "improper")


def test_remedies_apply_to_handwritten_models():
    reason = check_regression(y=TIED).reason
    assert re.search(r"student_t_regression.*resolution=1\b", reason, re.DOTALL)
    (lower,) = re.findall(r"lower=(\d+(?:\.\d+)?)", reason)
    truncated = check_regression(
        y=TIED, nu=lambda: jt.IndependenceJeffreys("nu", lower=float(lower))
    )
    assert truncated.verdict == "proper"
    low_bound_reason = check_regression(
        y=TIED, nu=lambda: jt.IndependenceJeffreys("nu", lower=0.1)
    ).reason
    with pm.Model() as model:
        y = np.random.default_rng(0).normal(size=60).clip(-0.3)
        pm.StudentT(
            "y", pm.Exponential("nu", 1), mu=pm.Flat("mu"), sigma=add_power_law(-1), observed=y
        )
    censored_reason = jt.check_model(model).reason
    assert re.search("student_t_regression.*censored=", censored_reason, re.DOTALL)
    sigma_power_reason = check_regression(sigma=lambda: add_power_law(-5)).reason
    assert re.search('student_t_regression.*prior="independence"', sigma_power_reason, re.DOTALL)
    assert "nu_min" not in reason + low_bound_reason + censored_reason + sigma_power_reason


def add_potential(variable, term):
    pm.Potential("extra", term(variable))
    return variable


def add_second_response(beta):
    pm.Normal("other", beta[0], observed=1.0)
    return X @ beta


UNSUPPORTED_MODELS = {
    "not a linear predictor": [
        {"mean": lambda beta: pt.exp(X @ beta)},
        {"mean": lambda beta: X @ pt.clip(beta, -1e200, 1e200)},
        {"mean": lambda beta: X @ beta * beta[0]},
        {"mean": lambda beta: X @ beta.astype("int64")},
        {"mean": lambda beta: X @ (1 / beta)},
        {"mean": lambda beta: X @ beta + pm.Normal.dist()},
    ],
    "depends on another random variable": [
        {
            "beta": lambda: pm.Cauchy("beta", 0, pm.Normal("a") ** 2, shape=4),
            "mean": lambda beta: X @ beta + pm.modelcontext(None)["a"],
        },
    ],
    "free variables other than": [
        {"beta": lambda: pm.Cauchy("beta", 0, pm.HalfFlat("tau"), shape=4)},
        {"mean": lambda beta: (pm.Flat("stray"), X @ beta)[1]},
    ],
    "neither flat nor": [{"beta": lambda: pm.Gamma("beta", 0.5, 1, shape=4)}],
    "bounded support": [{"beta": lambda: pm.Uniform("beta", -100, 100, shape=4), "y": TIED}],
    "has a transform": [
        {
            "nu": lambda: pm.HalfFlat(
                "nu", default_transform=pm.distributions.transforms.Interval(1, 9)
            )
        },
        {
            "sigma": lambda: pm.Uniform(
                "s", 0, 9, default_transform=pm.distributions.transforms.Interval(1, 2)
            )
        },
    ],
    "is not a power of σ": [
        {"nu": lambda: add_potential(pm.HalfFlat("nu"), lambda nu: -nu)},
        {"nu": lambda: add_potential(pm.Exponential("nu", 1), lambda nu: nu)},
        {"sigma": lambda: add_potential(pm.HalfNormal("sigma"), lambda sigma: sigma**2)},
    ],
    "multiple of a power": [{"sigma": lambda: pt.minimum(pm.HalfFlat("sigma"), 1e300)}],
    "more than one free variable": [{"nu": lambda: pm.HalfNormal("nu", shape=21)}],
    "no conditions are known": [{"sigma": lambda: pm.HalfNormal("sigma", shape=21)}],
    "neither proper nor": [
        {"sigma": lambda: add_potential(pm.HalfNormal("sigma"), lambda s: -2 * pt.log(s))}
    ],
    "are not known": [
        {"sigma": lambda: pt.exp(pm.Cauchy("log_sigma", 0, 1))},
        {"nu": lambda: 5 + pm.Uniform("nu", -5, 5), "y": TIED},
        {"nu": lambda: 5 + pm.TruncatedNormal("nu", lower=-5), "y": TIED},
        {"nu": lambda: 0.1 + pm.DiscreteUniform("nu", 0, 5), "y": TIED},
        {"nu": lambda: 0.1 + pm.Categorical("nu", [0.5, 0.5]), "y": TIED},
    ],
    "share a free variable": [{"sigma": lambda: pt.exp(pm.modelcontext(None)["beta"][0])}],
    "infinite mass near 0": [
        {
            "sigma": lambda: pm.LogNormal("sigma"),
            "nu": lambda: jt.NuPrior("nu", "reference_nu_first"),
        }
    ],
    "ν is not one": [{"mean": add_second_response}],
}


@pytest.mark.parametrize(
    ("reason", "components"),
    [(reason, components) for reason, cases in UNSUPPORTED_MODELS.items() for components in cases],
)
def test_unsupported_component_is_named_in_reason(reason, components):
    report = check_regression(**components)
    assert report.verdict == "unknown"
    assert report.reason.startswith("Could not decide")
    assert reason in report.reason


@pytest.mark.filterwarnings("ignore:Data in y contains missing", "ignore:The `pymc.dims` module")
def test_unsupported_model_types_give_unknown():
    import pymc.dims as pmd

    def add_named_dims():
        y = pmd.Data("response", UNTIED, dims="obs")
        pmd.Normal("y", pmd.Normal("mu"), pmd.HalfNormal("sigma"), observed=y)

    for add_variables in [
        lambda: None,
        lambda: pm.Normal("y", pm.Flat("mu"), observed=[1.0, np.nan, 2.0]),
        lambda: pm.Normal(
            "y", pm.Flat("mu"), observed=pm.Minibatch(UNTIED, batch_size=5), total_size=21
        ),
        lambda: pm.Normal("y", 0, pm.HalfFlat("sigma"), observed=UNTIED),
        lambda: pm.TruncatedNormal("y", pm.Flat("mu"), lower=0, observed=UNTIED),
        add_named_dims,
    ]:
        with pm.Model(coords={"obs": range(21)}) as model:
            add_variables()
        assert jt.check_model(model).verdict == "unknown"


def check_bambi_model(formula=FORMULA, data=STACKLOSS, **options):
    return jt.check_model(bmb.Model(formula, data, **options))


def test_default_bambi_t_model_is_improper_on_stackloss_unless_nu_is_bounded():
    assert summarize_report(check_bambi_model(family="t")) == (
        "improper",
        8,
        pytest.approx(3 / 13),
        0,
    )
    truncated = bmb.Prior("IndependenceJeffreys", dist=jt.IndependenceJeffreys, lower=0.5)
    assert check_bambi_model(family="t", priors={"nu": truncated}).verdict == "proper"
    assert check_bambi_model(family="t", priors={"nu": bmb.Prior("HalfFlat")}).verdict == "improper"
    assert check_bambi_model().verdict == "proper"


@pytest.mark.filterwarnings("ignore:For backward compatibility")  # pandas, to Bambi.
def test_bambi_models_with_factors_censoring_and_other_families():
    data = STACKLOSS.assign(
        g=np.where(TIED <= 8, "low", "high"), c=np.where(TIED <= 8, "left", "none")
    ).astype({"g": "category", "c": "category"})
    flat = {"common": bmb.Prior("Flat"), "Intercept": bmb.Prior("Flat")}
    assert check_bambi_model("stack_loss ~ Air_Flow + g", data, priors=flat).verdict == "proper"
    report = check_bambi_model("censored(stack_loss, c) ~ Air_Flow + g", data, priors=flat)
    assert report.verdict == "improper"
    assert "g[low]" in report.reason
    assert "not a Normal or StudentT" in check_bambi_model(family="poisson").reason


def test_other_types_are_rejected():
    with pytest.raises(TypeError, match=r"pm\.Model or a bambi\.Model, not str"):
        jt.check_model(FORMULA)


def test_bambi_model_is_read_in_its_current_state_and_not_modified():
    model = bmb.Model(FORMULA, STACKLOSS, family="t")
    with pm.Model() as enclosing_model:
        assert jt.check_model(model).verdict == "improper"
    assert not model.built
    assert not enclosing_model.named_vars
    model.build()
    assert jt.check_model(model).verdict == "improper"
    model.set_priors({"nu": bmb.Prior("Uniform", lower=2, upper=50)})
    assert jt.check_model(model).verdict == "proper"


@pytest.mark.parametrize(
    ("dataset", "formula", "n_exact"),
    [
        ("MASS/phones", "calls ~ year", 3),
        ("MASS/hills", "time ~ dist + climb", 4),
        ("robustbase/starsCYG", "log_light ~ log_Te", 5),
    ],
)
def test_decimal_ties_are_detected_after_bambi_centering(dataset, formula, n_exact):
    data = load(dataset).select_dtypes("number")
    assert check_bambi_model(formula, data, family="t").n_exact == n_exact


@pytest.mark.parametrize("is_censored", [False, True])
@pytest.mark.parametrize("options", [{"shape": (5, 4)}, {"dims": ("row", "copy")}])
def test_broadcast_observations_are_repeated_rows(options, is_censored):
    def build_model(y, **options):
        with pm.Model(coords={"row": range(5), "copy": range(4)}) as model:
            parameters = {
                "nu": pm.Exponential("nu", 1),
                "mu": pm.Normal("mu"),
                "sigma": pm.HalfNormal("sigma"),
            }
            if is_censored:
                pm.Censored("y", pm.StudentT.dist(**parameters), upper=99, observed=y, **options)
            else:
                pm.StudentT("y", **parameters, observed=y, **options)
        return model

    y = UNTIED[:5, None]
    model = build_model(y, **options)
    compute_logp = model.compile_logp(model["y"], sum=False, mode="FAST_COMPILE")
    (logp,) = compute_logp({value.name: 0.0 for value in model.value_vars})
    expected = jt.check_model(build_model(np.broadcast_to(y, logp.shape).copy()))
    assert summarize_report(jt.check_model(model)) == summarize_report(expected)
    assert expected.verdict == "improper"


VALID_PARAMETERS = {
    "beta": {
        pm.Normal: {"mu": 0, "sigma": 1},
        pm.StudentT: {"nu": 3, "mu": 0, "sigma": 1},
        pm.Cauchy: {"alpha": 0, "beta": 1},
        pm.Laplace: {"mu": 0, "b": 1},
        pm.Logistic: {"mu": 0, "s": 1},
    },
    "sigma": {
        pm.HalfNormal: {"sigma": 1},
        pm.Exponential: {"lam": 1},
        pm.HalfCauchy: {"beta": 1},
        pm.HalfStudentT: {"nu": 3, "sigma": 1},
        pm.Gamma: {"alpha": 2, "beta": 1},
        pm.InverseGamma: {"alpha": 2, "beta": 1},
        pm.Weibull: {"alpha": 2, "beta": 1},
        pm.LogNormal: {"mu": 0, "sigma": 1},
        pm.Pareto: {"alpha": 2, "m": 1},
        pm.Uniform: {"lower": 0, "upper": 9},
    },
}


@pytest.mark.parametrize(
    ("role", "distribution"),
    [(role, item) for role, distributions in VALID_PARAMETERS.items() for item in distributions],
)
def test_prior_parameters_outside_their_domain_give_unknown(role, distribution):
    def get_verdict(parameters):
        tensors = {name: pt.constant(float(value)) for name, value in parameters.items()}
        shape = (4,) if role == "beta" else ()
        return check_regression(
            **{role: lambda: distribution(role, **tensors, shape=shape)}, nu=lambda: 4
        )

    valid = VALID_PARAMETERS[role][distribution]
    assert get_verdict(valid).verdict == "proper"
    for name, value in valid.items():
        for invalid in [np.inf, np.nan, 0, -1] if value else [np.inf, np.nan]:
            assert get_verdict(valid | {name: invalid}).verdict == "unknown", (name, invalid)


def add_value_potential(variable):
    pm.Potential("extra", -(pm.modelcontext(None).rvs_to_values[variable] ** 2))
    return variable


class DerivedNormalRV(type(pm.Normal.rv_op)):
    pass


class DerivedNormal(pm.Normal):
    rv_op = DerivedNormalRV()
    rv_type = DerivedNormalRV

    def logp(value, mu, sigma):
        return pt.zeros_like(value)


@pytest.mark.parametrize(
    "components",
    [
        {"nu": lambda: add_value_potential(pm.HalfFlat("nu"))},
        {"sigma": lambda: add_value_potential(pm.HalfFlat("sigma"))},
        {"beta": lambda: add_value_potential(pm.Flat("beta", shape=4))},
        {"beta": lambda: DerivedNormal("beta", shape=4)},
        {"beta": lambda: pm.MvNormal("beta", np.zeros(4), np.ones((4, 4)))},
        {"nu": lambda: pm.TruncatedNormal("nu", 5, np.inf, lower=1)},
        {"nu": lambda: pm.TruncatedNormal("nu", 5, 1, lower=3, upper=2)},
        {"nu": lambda: pm.Truncated("nu", pm.Gamma.dist(2, pt.constant(0.0)), lower=1)},
        {"nu": lambda: pm.Truncated("nu", pm.Pareto.dist(2, 5), upper=3)},
        {"nu": lambda: pm.Truncated("nu", pm.DiscreteUniform.dist(1, 9), lower=1.5) / 5, "y": TIED},
        {"nu": lambda: pm.DiscreteUniform("nu", 5, 2)},
        {"nu": lambda: pm.Categorical("nu", pm.Data("p", [0.0, 0.0, 0.0]))},
        {"nu": lambda: jt.IndependenceJeffreys("nu", lower=pm.Data("lower", np.inf))},
        {"nu": lambda: np.inf},
        {"nu": lambda: 1 / pm.HalfFlat("inverse_nu"), "sigma": lambda: add_power_law(0)},
        {"sigma": lambda: pt.exp(pm.Normal("log_sigma", 0, np.inf))},
        {"sigma": lambda: add_potential(2.0, lambda _: pt.constant(-np.inf))},
        {"sigma": lambda: add_potential(pm.HalfFlat("sigma"), lambda s: 1e18 - 5 * pt.log(s))},
        {"mean": lambda beta: pm.Data("X", X[:20]) @ beta},
    ],
)
def test_unsupported_densities_give_unknown(components):
    assert check_regression(**components).verdict == "unknown"


def test_unsupported_likelihoods_give_unknown():
    for add_likelihood in [
        lambda mu: pm.Normal("y", mu, observed=UNTIED, transform=pm.distributions.transforms.log),
        lambda mu: pm.Censored("y", pm.Normal.dist(mu), lower=np.nan, observed=UNTIED),
        lambda mu: pm.Censored(
            "y", pm.Normal.dist(mu, pm.HalfCauchy("sigma", 1)), [0, -9], [9, -1], observed=[0, -1]
        ),
    ]:
        with pm.Model() as model:
            add_likelihood(pm.Flat("mu"))
        assert jt.check_model(model).verdict == "unknown"


def test_small_predictors_with_an_offset_are_not_zero_columns():
    assert (
        check_regression(mean=lambda beta: 1e-150 * X @ beta + 3.0, nu=lambda: 4).verdict
        == "proper"
    )


@pytest.mark.parametrize("float_type", ["float64", "float32"])
@pytest.mark.parametrize("container", [np.asarray, pt.constant, lambda x: pm.Data("X", x)])
def test_float32_data_give_the_verdict_of_their_decimals(container, float_type):
    design, y = (X / 10).astype("float32"), (TIED / 10).astype("float32")
    with pytensor.config.change_flags(floatX=float_type):
        report = check_regression(mean=lambda beta: (container(design) * beta).sum(axis=1), y=y)
    assert summarize_report(report) == ("improper", 8, pytest.approx(4 / 13), 0)


def test_binary_fractions_in_float64_are_read_exactly():
    assert check_regression(y=1 + TIED / 1024).n_exact == 8


@pytest.mark.parametrize("dtypes", ["float32", {"Air_Flow": "float32", "stack_loss": "float32"}])
def test_float32_ties_are_detected_after_bambi_centering(dtypes):
    data = (STACKLOSS.select_dtypes("number") / 10).astype(dtypes)
    report = check_bambi_model(data=data, family="t")
    assert summarize_report(report) == ("improper", 8, pytest.approx(3 / 13), 0)
