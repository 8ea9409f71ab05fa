"""The propriety rule for a linear model with normal or Student-t errors and a constant scale."""

from jeffreys_t.families import StudentT
from jeffreys_t.guard.constant_scale.messages import describe_finding
from jeffreys_t.guard.constant_scale.problem import ConstantScaleProblem
from jeffreys_t.guard.constant_scale.remedies import suggest_remedies
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.regression_spec import RegressionSpec

# The two-piece t has the conditions of the symmetric t, since the prior on "skew" is proper.
_SUPPORTED_PARAMETERS = {"beta", "sigma", "nu", "skew"}


def is_applicable(spec: RegressionSpec) -> bool:
    """Return whether `spec` has normal, t or two-piece t errors, a constant σ and no groups."""
    return isinstance(spec.family, StudentT) and set(spec.parameter_names) <= _SUPPORTED_PARAMETERS


RULE = ProprietyRule(is_applicable, ConstantScaleProblem, describe_finding, suggest_remedies)
