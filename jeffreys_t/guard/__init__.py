"""The propriety guard: decide whether the posterior is proper. docs/guard.md gives the conditions.

`assessment` selects a `ProprietyRule`, whose `ProprietyProblem` evaluates to a `Finding`.
`remedies` and `messages` turn the finding into a `ProprietyReport`.
"""

from jeffreys_t.guard.assessment import (
    assess_propriety,
    count_violations,
    reject_influential_nu_min,
)
from jeffreys_t.guard.candidate_fits import find_candidate_fits
from jeffreys_t.guard.findings import NuMinEffect
from jeffreys_t.guard.messages import describe_singularity, format_nu_min
from jeffreys_t.guard.remedy_options import adapt_remedies
from jeffreys_t.guard.report import ImproperPosteriorError, ProprietyReport, Remedy

__all__ = [
    "ImproperPosteriorError",
    "NuMinEffect",
    "ProprietyReport",
    "Remedy",
    "adapt_remedies",
    "assess_propriety",
    "count_violations",
    "describe_singularity",
    "find_candidate_fits",
    "format_nu_min",
    "reject_influential_nu_min",
]
