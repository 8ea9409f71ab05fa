"""The propriety guard: decide whether the posterior is proper. docs/guard.md gives the conditions.

`assessment` selects a `ProprietyRule`, which lists the model's singularities and evaluates to a
`Finding`. `explanation` and `remedies` turn the finding into a `ProprietyReport`.
"""

from jeffreys_t.guard.assessment import assess_propriety, reject_influential_nu_min
from jeffreys_t.guard.candidate_fits import find_candidate_fits
from jeffreys_t.guard.findings import NuMinEffect, compute_nu_margin
from jeffreys_t.guard.messages import format_nu_min
from jeffreys_t.guard.remedy_options import adapt_remedies
from jeffreys_t.guard.report import ImproperPosteriorError, ProprietyReport, Remedy
from jeffreys_t.guard.rule import TauPrior

__all__ = [
    "ImproperPosteriorError",
    "NuMinEffect",
    "ProprietyReport",
    "Remedy",
    "TauPrior",
    "adapt_remedies",
    "assess_propriety",
    "compute_nu_margin",
    "find_candidate_fits",
    "format_nu_min",
    "reject_influential_nu_min",
]
