"""The propriety rule for log σ = Wγ. docs/scale-propriety.md derives its conditions."""

from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.guard.scale_model.messages import describe_finding
from jeffreys_t.guard.scale_model.problem import ScaleModelProblem
from jeffreys_t.guard.scale_model.remedies import suggest_remedies
from jeffreys_t.regression_spec import RegressionSpec


def is_applicable(spec: RegressionSpec) -> bool:
    """Return whether `spec` has a scale design and no group effects."""
    return spec.observations.scale_design is not None and not spec.observations.groups


RULE = ProprietyRule(is_applicable, ScaleModelProblem, describe_finding, suggest_remedies)
