"""The propriety rule for a linear model with normal or Student-t errors and a constant scale."""

from jeffreys_t.guard.constant_scale.messages import describe_finding
from jeffreys_t.guard.constant_scale.problem import ConstantScaleProblem
from jeffreys_t.guard.constant_scale.remedies import suggest_remedies
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.regression_spec import RegressionSpec


def is_applicable(spec: RegressionSpec) -> bool:
    """Return whether `spec` has a constant σ and no group effects."""
    return spec.observations.scale_design is None and not spec.observations.groups


RULE = ProprietyRule(is_applicable, ConstantScaleProblem, describe_finding, suggest_remedies)
