"""Specifications from bare observations and a prior."""

from jeffreys_t.guard import assess_propriety
from jeffreys_t.specification.families import build_family
from jeffreys_t.specification.regression_spec import RegressionSpec


def build_spec(observations, prior, nu_min="auto"):
    return RegressionSpec(observations, build_family("t", prior), prior, nu_min)


def assess_observations(observations, prior, nu_min="auto", **options):
    return assess_propriety(build_spec(observations, prior, nu_min), **options)
