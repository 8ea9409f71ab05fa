"""The propriety rule for log σ = Wγ. docs/scale-propriety.md derives its conditions."""

from jeffreys_t.families import StudentT
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.guard.scale_model.messages import describe_finding
from jeffreys_t.guard.scale_model.problem import ScaleModelProblem
from jeffreys_t.guard.scale_model.remedies import suggest_remedies
from jeffreys_t.regression_spec import RegressionSpec

_SUPPORTED_PARAMETERS = {"beta", "log_sigma", "nu", "skew"}


def is_applicable(spec: RegressionSpec) -> bool:
    """Return whether `spec` has normal, t or two-piece t errors, a scale design and no groups."""
    names = set(spec.parameter_names)
    is_scale_model = "log_sigma" in names and names <= _SUPPORTED_PARAMETERS
    return is_scale_model and isinstance(spec.family, StudentT)


RULE = ProprietyRule(is_applicable, ScaleModelProblem, describe_finding, suggest_remedies)
