from functools import cache

import bambi as bmb
import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pymc.testing import assert_support_point_is_expected
from pytensor.compile import Mode
from pytensor.graph.traversal import applys_between
from scipy import integrate, stats

from jeffreys_t import priors
from jeffreys_t.distributions.nu_priors import IndependenceJeffreys, JeffreysRule, NuPrior
from jeffreys_t.numerics.fisher_information import compute_log_trigamma_term
from tests import exact_priors
from tests.datasets import load
from tests.references import PROBABILITIES, assert_quantiles_match

NUS = np.array([1e-6, 1e-3, 0.1, 0.5, 1, 4, 30, 199.9, 200.1, 1e4, 1e8, 1e12])
JEFFREYS = [priors.Independence(), priors.JeffreysRule(p=3)]
OTHERS = [
    priors.ReferenceNuFirst(),
    priors.ReferenceSigmaFirst(),
    priors.PenalisedComplexity(),
    priors.Gamma(),
    priors.HierarchicalGamma(),
    priors.LogNormal(),
    priors.Exponential(),
]


def evaluate_tensor(tensor):
    return tensor.eval(mode="FAST_COMPILE")


@cache
def compute_reference(prior):
    """Return the log density (normalized for JEFFREYS) and its derivative at lower + NUS."""
    nu_excess = (prior.lower + NUS) - prior.lower
    log_normalizer = exact_priors.compute_log_mass(prior) if prior in JEFFREYS else 0
    values = [exact_priors.log_density(prior, gap) - log_normalizer for gap in nu_excess]
    return np.array(
        [values, [exact_priors.differentiate_log_density(prior, gap) for gap in nu_excess]],
        dtype=float,
    )


def compile_logp_and_gradient(distributions, mode):
    nus = [pt.dvector() for _ in distributions]
    logps = [pm.logp(*pair) for pair in zip(distributions, nus, strict=True)]
    rows = [pt.stack([y, pt.grad(y.sum(), x)]) for x, y in zip(nus, logps, strict=True)]
    return pytensor.function(nus, rows, mode=mode)


@pytest.mark.parametrize("mode", ["NUMBA", "C", "JAX"])
@pytest.mark.filterwarnings("ignore:PyTensor could not link to a BLAS")  # For any C graph.
def test_jeffreys_priors_and_gradients_match_mpmath(mode):
    function = compile_logp_and_gradient(
        [IndependenceJeffreys.dist(), JeffreysRule.dist(p=3)], mode
    )
    for prior, (logp, gradient) in zip(JEFFREYS, function(NUS, NUS), strict=True):
        np.testing.assert_allclose(logp, compute_reference(prior)[0], rtol=0, atol=1e-10)
        np.testing.assert_allclose(gradient, compute_reference(prior)[1], rtol=1e-10)


def test_other_priors_and_gradients_match_mpmath():
    unoptimized_mode = Mode(linker="py", optimizer=None)
    function = compile_logp_and_gradient(
        [NuPrior.dist(prior) for prior in OTHERS], unoptimized_mode
    )
    actual = function(*(prior.lower + NUS for prior in OTHERS))
    for prior, (logp, gradient) in zip(OTHERS, actual, strict=True):
        expected = compute_reference(prior)
        np.testing.assert_allclose(
            logp - logp[4], expected[0] - expected[0, 4], rtol=1e-13, atol=1e-10, err_msg=str(prior)
        )
        np.testing.assert_allclose(
            gradient, expected[1], rtol=1e-10, atol=1e-35, err_msg=str(prior)
        )


def build_printed_trigamma_term(nu):
    return pt.tri_gamma(nu / 2) - pt.tri_gamma((nu + 1) / 2) - 2 * (nu + 3) / (nu * (nu + 1) ** 2)


@pytest.mark.parametrize("p", [0, 1, 7])
def test_jeffreys_priors_match_printed_formula_with_pytensor_trigamma(p):
    nu = pt.constant(np.geomspace(1e-4, 30, 12))
    density = pt.sqrt(nu / (nu + 3) * build_printed_trigamma_term(nu))
    density *= ((nu + 1) / (nu + 3)) ** (p / 2)
    prior = priors.JeffreysRule(p=p) if p else priors.Independence()
    printed = pt.log(density) - float(exact_priors.compute_log_mass(prior))
    logp = pm.logp(JeffreysRule.dist(p) if p else IndependenceJeffreys.dist(), nu)
    np.testing.assert_allclose(evaluate_tensor(logp), evaluate_tensor(printed), rtol=0, atol=1e-9)


def test_only_the_stable_trigamma_term_is_accurate_at_large_nu():
    nu = pt.constant(np.array([1e6, 1e7, 1e8]))
    limit = 6 / nu.data**4
    stable = evaluate_tensor(pt.exp(compute_log_trigamma_term(nu, pt)))
    np.testing.assert_allclose(stable, limit, rtol=3e-6)
    assert np.all(abs(evaluate_tensor(build_printed_trigamma_term(nu)) / limit - 1) > 0.5)


@pytest.mark.parametrize("distribution", [IndependenceJeffreys.dist(0.5), JeffreysRule.dist(3)])
def test_jeffreys_log_density_has_no_custom_op(distribution):
    nodes = applys_between([], [pm.logp(distribution, pt.dscalar())])
    assert {type(node.op).__module__.split(".")[0] for node in nodes} == {"pytensor", "pymc"}


@pytest.mark.parametrize(
    ("prior", "lower"),
    [(prior, lower) for prior in JEFFREYS for lower in (0, 0.7)]
    + [(prior, 2.5) for prior in OTHERS],
    ids=str,
)
def test_density_cdf_and_quantiles_are_consistent_and_normalized(prior, lower):
    distribution, x = NuPrior.dist(prior, lower), pt.dvector()
    logp = pytensor.function([x], pm.logp(distribution, x), mode="FAST_COMPILE")

    def compute_log_excess_density(u):
        return np.exp(logp(lower + np.exp(u.ravel())).reshape(u.shape) + u)

    probabilities = np.array([1e-4, 0.3, 0.9, 1 - 1e-6])
    quantiles = evaluate_tensor(pm.icdf(distribution, probabilities))
    upper_limits = np.append(np.log(quantiles - lower), 60)
    masses = integrate.tanhsinh(
        compute_log_excess_density, -60, upper_limits, minlevel=7, atol=1e-13
    ).integral
    np.testing.assert_allclose(masses, [*probabilities, 1], atol=1e-9)
    below = np.exp(evaluate_tensor(pm.logcdf(distribution, quantiles)))
    above = np.exp(evaluate_tensor(pm.logccdf(distribution, quantiles)))
    np.testing.assert_allclose([below, above], [probabilities, 1 - probabilities], rtol=1e-8)


def test_values_outside_the_support():
    distribution = IndependenceJeffreys.dist(lower=0.5)
    points = np.array([-1, 0, 0.4, np.inf])
    np.testing.assert_array_equal(evaluate_tensor(pm.logp(distribution, points)), -np.inf)
    np.testing.assert_array_equal(
        evaluate_tensor(pm.logcdf(distribution, points)), [*[-np.inf] * 3, 0]
    )
    quantiles = evaluate_tensor(pm.icdf(distribution, np.array([-0.1, 0, 1, 1.1])))
    np.testing.assert_array_equal(quantiles, [np.nan, 0.5, np.inf, np.nan])


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
@pytest.mark.filterwarnings("ignore:The RandomType SharedVariables")  # For any draw in JAX.
def test_draws_use_elementwise_parameters(mode):
    distribution = JeffreysRule.dist(p=[1, 20], lower=[0, 3], size=(4000, 2))
    draws = pm.draw(distribution, random_seed=1, mode=mode)
    for column, (p, lower) in zip(np.transpose(draws), [(1, 0), (20, 3)], strict=True):
        quantiles = evaluate_tensor(pm.icdf(JeffreysRule.dist(p, lower), np.array(PROBABILITIES)))
        assert_quantiles_match(np.reshape(column, (4, -1)), PROBABILITIES, quantiles)


def test_dims_support_point_and_transform():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        nu = IndependenceJeffreys("x", lower=[0, 1], dims="group")
    medians = evaluate_tensor(pm.icdf(nu, 0.5))
    assert medians[0] == pytest.approx(0.551103, abs=1e-6)
    assert_support_point_is_expected(model, medians)
    np.testing.assert_allclose(model.initial_point()["x_interval__"], np.log(medians - [0, 1]))
    assert "IndependenceJeffreys" in cloudpickle.loads(cloudpickle.dumps(model)).str_repr()


def test_lower_and_p_accept_tensors():
    lower, p = pt.dscalars("lower", "p")
    logp = pm.logp(JeffreysRule.dist(p, lower), 3.0)
    function = pytensor.function([lower, p], [logp, pt.grad(logp, lower)], mode="FAST_COMPILE")
    fixed = evaluate_tensor(pm.logp(JeffreysRule.dist(4, 0.5), np.array([3, 0.5])))
    # Raising `lower` removes mass at the rate of the density there.
    np.testing.assert_allclose(function(0.5, 4), [fixed[0], np.exp(fixed[1])], rtol=1e-10)
    for invalid_arguments in [(-1, 4), (0.5, 0)]:
        with pytest.raises(ParameterValueError):
            function(*invalid_arguments)


def test_gamma_prior_matches_scipy():
    points = np.array([1.5, 4, 50])
    reference_distribution = stats.gamma(2, scale=10)
    actual = evaluate_tensor(pm.logp(NuPrior.dist("gamma", lower=1), points))
    np.testing.assert_allclose(
        actual, reference_distribution.logpdf(points) - reference_distribution.logsf(1)
    )


def test_discrete_prior_is_renormalized_above_lower():
    _, masses = priors.VillaWalker().atoms()
    with pm.Model():
        nu = NuPrior("nu", "villa_walker", lower=1.5)
    actual = np.exp(evaluate_tensor(pm.logp(nu, np.arange(1, 32))))
    np.testing.assert_allclose(actual, [0, *masses[1:] / masses[1:].sum()])


def test_drawing_from_improper_prior_raises():
    with pytest.raises(ValueError, match="infinite mass"):
        pm.draw(NuPrior.dist("reference_nu_first"), mode="FAST_COMPILE")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IndependenceJeffreys.dist(lower=-1), "lower must be finite and >= 0"),
        (lambda: JeffreysRule.dist(p=0), "number of coefficients"),
        (lambda: NuPrior.dist("jeffreys_rule"), "needs the number of coefficients"),
        (lambda: NuPrior.dist("log_normal"), "Did you mean 'lognormal'"),
        (lambda: NuPrior.dist("villa_walker", lower=40), "leaves no value"),
    ],
)
def test_invalid_parameters_are_rejected(call, message):
    with pytest.raises((ValueError, ParameterValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("distribution_class", "parameters"),
    [(IndependenceJeffreys, {"lower": 1}), (JeffreysRule, {"p": 2, "lower": 1})],
)
def test_distribution_works_as_bambi_prior(distribution_class, parameters):
    prior = bmb.Prior(distribution_class.__name__, dist=distribution_class, **parameters)
    model = bmb.Model("time ~ dist", load("MASS/hills"), family="t", priors={"nu": prior})
    model.build()
    actual = pm.logp(model.backend.model["nu"], NUS)
    np.testing.assert_allclose(
        evaluate_tensor(actual),
        evaluate_tensor(pm.logp(distribution_class.dist(**parameters), NUS)),
    )
