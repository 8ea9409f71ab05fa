"""The guard's entry points: select a rule, decide the verdict, and format the report."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from jeffreys_t.guard import constant_scale, groups, messages, scale_model
from jeffreys_t.guard.findings import NuMinEffect
from jeffreys_t.guard.report import ProprietyReport
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.utils.typing import IndexArray

# The first applicable rule decides.
RULES: list[ProprietyRule[Any]] = [
    groups.RULE,
    constant_scale.RULE,
    scale_model.RULE,
]


def assess_propriety(
    spec: RegressionSpec,
    *,
    beta_is_proper: bool = False,
    sigma_power: float | None = None,
    accepts_fit_options: bool = True,
    candidate_fits: tuple[IndexArray, ...] = (),
) -> ProprietyReport:
    """Decide whether the posterior is proper. Only an invalid `spec.nu_min` raises.

    The verdict is "unknown" if no rule in `RULES` applies to `spec`.

    Parameters
    ----------
    spec
        The model. `nu_min="auto"` sets a lower bound on ν unless that is proved unnecessary.
    beta_is_proper
        Whether β has a proper prior, with a bounded and positive density, in place of a flat one.
    sigma_power
        If given, σ's prior has a proper tail and a density like σ^(sigma_power − 1) near 0, and
        `prior.a` is not used. Infinity means a density that decays faster than any power. Under a
        scale model, infinity means a normal prior on γ, and a finite value gives "unknown".
    accepts_fit_options
        False for a model written by hand or by Bambi, to which `fit`'s options cannot be passed.
    candidate_fits
        Sets of row indices that may lie on one hyperplane, such as the inliers of a mode.
    """
    spec = _validate_nu_min(spec)
    rule = _find_rule(spec)
    if rule is None:
        reason = messages.describe_unsupported_model(spec)
        return ProprietyReport("unknown", reason, nu_min=spec.nu_prior.nu_min)
    problem = rule.problem_type(spec, beta_is_proper, sigma_power, candidate_fits)
    return rule.build_report(
        problem, problem.decide_verdict(), accepts_fit_options=accepts_fit_options
    )


def reject_influential_nu_min(
    spec: RegressionSpec, report: ProprietyReport, effect: NuMinEffect
) -> ProprietyReport:
    """Return the refusal of the automatic `nu_min` in `report`, which has ν* > 0, for `effect`."""
    rule = _find_rule(spec)
    assert rule is not None, "Only a rule finds a threshold on ν."
    tied_indices = np.array(report.exact_positions, np.intp)
    problem = rule.problem_type(replace(spec, nu_min="auto"))
    if problem.evaluate_conditions(0.0).nu_threshold < report.nu_threshold:  # Found at a mode.
        problem = replace(problem, candidate_fits=(tied_indices,))
    finding = replace(problem.evaluate_conditions(0.0), verdict="improper", nu_min_effect=effect)
    return rule.build_report(problem, finding, accepts_fit_options=True)


def count_violations(spec: RegressionSpec, report: ProprietyReport) -> float:
    """Return b, where the singularity at the ν* > 0 of `report` decays like σ^(b(ν − ν*))."""
    return report.violation_count or spec.observations.n - report.n_exact


def _find_rule(spec: RegressionSpec) -> ProprietyRule[Any] | None:
    return next((rule for rule in RULES if rule.covers_model(spec)), None)


def _validate_nu_min(spec: RegressionSpec) -> RegressionSpec:
    """Return `spec` with `nu_min` as "auto" or a float, or raise a ValueError."""
    value: object = spec.nu_min
    if isinstance(value, str) and value == "auto":
        return spec
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(
            f'nu_min must be "auto" or a finite number, 0 for no lower bound on ν; not {value!r}.'
        )
    nu_min = float(value)
    if nu_min and "nu" not in spec.family.shape_names:
        raise ValueError(
            f"nu_min={nu_min:g} is a lower bound on an unknown ν, but this model has "
            f"{spec.prior}. Omit `nu_min`."
        )
    if nu_min > (max_nu := replace(spec, nu_min=0.0).nu_prior.upper):
        raise ValueError(
            f"nu_min={nu_min:g} is above the support of the prior {spec.prior}. "
            f"Pass at most {max_nu:g}."
        )
    return replace(spec, nu_min=nu_min)
