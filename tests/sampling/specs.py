"""Specifications with a scale model or skewed errors, built without the guard."""

from dataclasses import replace

import numpy as np

from jeffreys_t.design import build_design
from jeffreys_t.specification.families import resolve_family
from jeffreys_t.specification.regression_spec import RegressionSpec


def build_extended_spec(
    X, y, w=None, family="t", nu=None, prior="independence", nu_min=0.0, **row_options
):
    """Return the model with the design matrix `X`, and log σ linear in 1 and the columns `w`."""
    observations = build_design(X, y, context={}, intercept=False, **row_options).observations
    if w is not None:
        observations = replace(observations, scale_design=np.column_stack([np.ones(len(y)), w]))
    return RegressionSpec(observations, *resolve_family(family, prior, nu, observations.p), nu_min)
