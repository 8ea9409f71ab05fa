"""The continuous priors on ν as published, in mpmath, each up to a constant."""

import mpmath as mp

# Enough for the published formulas, which cancel to about ν⁻², up to ν = 1e30.
DIGITS = 150


def _compute_trigamma_difference(nu):
    return mp.psi(1, nu / 2) - mp.psi(1, (nu + 1) / 2)


def compute_information_term(nu):
    return _compute_trigamma_difference(nu) - 2 * (nu + 3) / (nu * (nu + 1) ** 2)


def compute_distance_from_normal(nu):
    """Compute √(2·KL(unit-variance t ‖ N(0, 1))) from the entropy of the t."""
    entropy = (nu + 1) / 2 * (mp.psi(0, (nu + 1) / 2) - mp.psi(0, nu / 2))
    entropy += mp.log(mp.sqrt(nu - 2) * mp.beta(nu / 2, 0.5))
    return mp.sqrt(mp.log(2 * mp.pi) + 1 - 2 * entropy)


def _compute_penalised_complexity(prior, nu):
    rate = -mp.log(prior.probability) / compute_distance_from_normal(mp.mpf(prior.below))
    return mp.diff(lambda x: mp.exp(-rate * compute_distance_from_normal(x)), nu)


DENSITIES = {
    "independence": lambda _, nu: mp.sqrt(nu / (nu + 3) * compute_information_term(nu)),
    "jeffreys_rule": lambda prior, nu: (
        mp.sqrt(nu / (nu + 3) * compute_information_term(nu))
        * ((nu + 1) / (nu + 3)) ** (mp.mpf(prior.p) / 2)
    ),
    "reference_nu_first": lambda _, nu: mp.sqrt(compute_information_term(nu)),
    "reference_sigma_first": lambda _, nu: mp.sqrt(
        _compute_trigamma_difference(nu) - 2 * (nu + 5) / (nu * (nu + 1) * (nu + 3))
    ),
    "penalised_complexity": _compute_penalised_complexity,
    "gamma": lambda prior, nu: nu ** (prior.shape - 1) * mp.exp(-prior.rate * nu),
    "hierarchical_gamma": lambda prior, nu: 2 * prior.d * nu / (nu + prior.d) ** 3,
    "lognormal": lambda prior, nu: mp.npdf(mp.log(nu), prior.mu, prior.sigma) / nu,
    "exponential": lambda prior, nu: mp.exp(-prior.rate * nu),
}


def log_density(prior, gap):
    """Return the log density at ν = `prior.lower` + `gap`."""
    with mp.workdps(max(DIGITS, mp.mp.dps)):
        return mp.log(DENSITIES[prior.name](prior, prior.lower + mp.mpf(gap)))


def differentiate_log_density(prior, gap):
    """Differentiate the log density numerically at `gap`."""
    with mp.workdps(DIGITS):
        return mp.diff(lambda x: log_density(prior, x), gap, h=mp.mpf(gap) * 1e-20)


def compute_log_mass(prior, nu_min=0, upper=mp.inf):
    """Integrate in √ν, for densities that are bounded in it and decay like ν⁻²."""

    def compute_integrand(sqrt_nu):
        with mp.workdps(20 + 3 * max(0, int(mp.log10(sqrt_nu**2)))):
            return 2 * sqrt_nu * DENSITIES[prior.name](prior, sqrt_nu**2)

    breakpoints = [nu_min, *(x for x in (1, 10, 100) if nu_min < x < upper), upper]
    with mp.workdps(15):
        return mp.log(
            mp.quad(compute_integrand, [mp.sqrt(x) for x in breakpoints], method="gauss-legendre")
        )
