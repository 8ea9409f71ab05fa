import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from jeffreys_t.numerics.interval_probability import compute_log_intervals
from jeffreys_t.numerics.student_t import NORMAL_NU


def evaluate_interval(z, below, above, nu):
    return compute_log_intervals(*(np.array([v], dtype=float) for v in (z, below, above, nu)))[:, 0]


def compute_reference_log_density(z, nu):
    constant = mp.loggamma((nu + 1) / 2) - mp.loggamma(nu / 2) - mp.log(nu * mp.pi) / 2
    return constant - (nu + 1) / 2 * mp.log1p(z * z / nu)


def differentiate_reference_log_density(z, nu):
    constant = (mp.psi(0, (nu + 1) / 2) - mp.psi(0, nu / 2) - 1 / nu) / 2
    return constant - mp.log1p(z * z / nu) / 2 + (nu + 1) / (2 * nu) * z * z / (nu + z * z)


def compute_reference_log_tail(z, nu):
    """Return log P(T > z) for z > 0 and its derivative in ν, by quadrature in log distance."""
    length_scale = (nu + z * z) / (nu + 1) / (z + 1)
    step, nodes = mp.mpf(1) / 24, []
    for k in range(-110, 200):
        distance = length_scale * mp.exp(k * step + mp.sinh(k * step))
        mass = mp.exp(-(nu + 1) / 2 * mp.log1p(distance * (2 * z + distance) / (nu + z * z)))
        nodes.append((z + distance, mass * distance * (1 + mp.cosh(k * step)) * step))
        if k > 0 and nodes[-1][1] < 1e-30 * length_scale:
            break
    total = sum(mass for _, mass in nodes)
    dlogp_dnu = sum(mass * differentiate_reference_log_density(x, nu) for x, mass in nodes) / total
    return compute_reference_log_density(z, nu) + mp.log(total), dlogp_dnu


def compute_reference_logcdf(z, nu):
    z, nu = mp.mpf(z), mp.mpf(nu)
    value, dlogp_dnu = compute_reference_log_tail(abs(z), nu)
    if z > 0:
        tail = mp.exp(value)
        value, dlogp_dnu = mp.log1p(-tail), -dlogp_dnu * tail / (1 - tail)
    return [
        float(x) for x in (value, mp.exp(compute_reference_log_density(z, nu) - value), dlogp_dnu)
    ]


@pytest.mark.parametrize("nu", [0.05, 0.7, 4, 18, 300, 1e6, 1e12])
def test_log_cdf_and_both_gradients_match_mpmath(nu):
    switch = np.sqrt(9 * nu / (nu + 18))
    with mp.workdps(60):
        for size in [1e-3, 0.999 * switch, 1.001 * switch, 5, 30, 1e4, 1e9]:
            for z in (-size, size):
                value, dlogp_dz, _, dlogp_dnu = evaluate_interval(z, -np.inf, 0, nu)
                np.testing.assert_allclose(
                    [value, dlogp_dz, dlogp_dnu],
                    compute_reference_logcdf(z, nu),
                    rtol=1e-9,
                    atol=1e-300,
                )


@pytest.mark.parametrize("nu", [0.05, 3, 1e12])
@pytest.mark.parametrize("z", [-40, -0.3, 0.01, 2.9])
def test_intervals_of_every_width_match_mpmath(z, nu):
    with mp.workdps(45):
        z, nu = mp.mpf(z), mp.mpf(nu)
        for half_width in [1e-12, 4e-4, 0.004, 0.015, 0.025, 0.5]:
            low, high, log_reference = (
                z - half_width,
                z + half_width,
                compute_reference_log_density(z, nu),
            )

            def compute_relative_density(x, log_reference=log_reference):
                return mp.exp(compute_reference_log_density(x, nu) - log_reference)

            mass = mp.quad(compute_relative_density, [low, z, high], method="gauss-legendre")
            dlogp_dnu = mp.quad(
                lambda x: compute_relative_density(x) * differentiate_reference_log_density(x, nu),
                [low, z, high],
                method="gauss-legendre",
            )
            expected = [
                log_reference + mp.log(mass),
                (compute_relative_density(high) - compute_relative_density(low)) / mass,
                (high * compute_relative_density(high) - low * compute_relative_density(low))
                / mass,
                dlogp_dnu / mass,
            ]
            actual = evaluate_interval(z, -half_width, half_width, nu)
            np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-8, atol=1e-30)


def test_normal_nu_matches_normal_distribution():
    for z in [-1e9, -35, -3.1, -1, 0, 2, 8]:
        assert evaluate_interval(z, -np.inf, 0, NORMAL_NU)[0] == pytest.approx(
            special.log_ndtr(z), rel=1e-12
        )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.floats(-30, 30), st.floats(-8, 2), st.floats(-3, 25))
def test_interval_and_tail_probabilities_sum_to_one(z, log_half_width, log_nu):
    half_width, nu = np.exp(log_half_width), np.exp(log_nu)
    intervals = [(-np.inf, -half_width), (-half_width, half_width), (half_width, np.inf)]
    assert sum(np.exp(evaluate_interval(z, *pair, nu)[0]) for pair in intervals) == pytest.approx(
        1, abs=1e-11
    )


def test_subnormal_nu_gives_a_value_that_the_samplers_reject():
    """A divergent trajectory can reach such a ν, where the series has an infinite term."""
    assert not np.isfinite(evaluate_interval(1e-158, 0, np.inf, 1e-310)).all()
