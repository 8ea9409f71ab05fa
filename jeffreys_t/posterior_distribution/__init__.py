"""The posterior of a fit as the statistics query it: in closed form, or from draws."""

from jeffreys_t.posterior_distribution.conjugate import ConjugateDistribution
from jeffreys_t.posterior_distribution.sampled import PosteriorDistribution
from jeffreys_t.regression import Regression
from jeffreys_t.sampling.draws import Draws

__all__ = ["PosteriorDistribution", "build_distribution"]


def build_distribution(regression: Regression, draws: Draws) -> PosteriorDistribution:
    """Return the posterior in closed form if it has one, and otherwise that of `draws`."""
    if regression.spec.is_conjugate:
        return ConjugateDistribution(regression, draws)
    return PosteriorDistribution(regression, draws)
