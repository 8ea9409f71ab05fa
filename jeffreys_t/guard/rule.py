"""The extension point for the propriety conditions of a class of models."""

from collections.abc import Callable
from dataclasses import dataclass

from jeffreys_t.families import Family, Normal, SkewT, StudentT
from jeffreys_t.guard import messages
from jeffreys_t.guard.findings import Finding
from jeffreys_t.guard.problem import ProprietyProblem
from jeffreys_t.guard.remedy_options import Suggestion, format_remedy, replace_remedies
from jeffreys_t.guard.report import ProprietyReport
from jeffreys_t.regression_spec import RegressionSpec


@dataclass(frozen=True)
class ProprietyRule[Problem: ProprietyProblem]:
    """The conditions for one class of models. Register an instance in `assessment.RULES`.

    Attributes
    ----------
    is_applicable
        Whether the conditions were derived for the location and the scale of a specification.
    problem_type
        Computes ν*, the suggested `nu_min` and the certificate, as a `Finding`.
    describe_finding
        Formats the violation or the certificate. If `finding.violates_nu_threshold`,
        `messages.describe_nu_support` is appended.
    suggest_remedies
        Ranks the remedies for an improper posterior. `remedies.suggest_for_nu_threshold` applies
        to any problem.
    family_types
        The families for which the conditions were derived. Their subclasses are not covered, as
        a subclass can have other tails. The two-piece t has the conditions of the symmetric t,
        since the prior on "skew" is proper.
    """

    is_applicable: Callable[[RegressionSpec], bool]
    problem_type: type[Problem]
    describe_finding: Callable[[Problem, Finding], str]
    suggest_remedies: Callable[[Problem, Finding], list[Suggestion]]
    family_types: tuple[type[Family], ...] = (Normal, StudentT, SkewT)

    def covers_model(self, spec: RegressionSpec) -> bool:
        """Return whether the conditions hold for the family and the structure of `spec`."""
        return type(spec.family) in self.family_types and self.is_applicable(spec)

    def build_report(
        self, problem: Problem, finding: Finding, accepts_fit_options: bool
    ) -> ProprietyReport:
        """Format `finding`, with its remedies if the posterior is improper."""
        reason = self.describe_finding(problem, finding)
        if (
            finding.verdict == "not refuted"
            and not finding.nu_min
            and problem.has_unbounded_mode_shift
        ):
            reason = messages.UNDECIDED_AT_SMALL_NU
        if finding.violates_nu_threshold:
            reason += f" {messages.describe_nu_support(problem, finding)}"
        report = ProprietyReport(
            finding.verdict,
            reason,
            n_exact=finding.exact_fit_count,
            exact_rows=tuple(problem.observations.index[finding.exact_fit_indices].tolist()),
            exact_positions=tuple(finding.exact_fit_indices.tolist()),
            nu_threshold=finding.nu_threshold,
            nu_min=finding.nu_min,
            floor_is_automatic=finding.is_nu_min_automatic,
            violation_count=finding.violation_count,
        )
        if finding.verdict != "improper":
            return report
        suggestions = self.suggest_remedies(problem, finding)
        remedies = [format_remedy(suggestion, accepts_fit_options) for suggestion in suggestions]
        return replace_remedies(report, remedies)
