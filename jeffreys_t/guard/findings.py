"""The guard's structured results, from which messages and remedies are derived."""

import math
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from jeffreys_t.guard.report import Verdict
from jeffreys_t.utils.typing import IndexArray

# ν* from which a bound on ν excludes heavy tails: 2, less rounding error. "auto" sets none there.
MAX_AUTOMATIC_THRESHOLD = 2 - 1e-12
# The minimum of `nu_min` − ν*, and the power of σ at which the density should vanish at σ = 0.
_MIN_NU_MARGIN, _TARGET_DECAY_EXPONENT = 0.1, 3


def compute_nu_margin(
    violation_count: float, decay_exponent: float = _TARGET_DECAY_EXPONENT
) -> float:
    """Return the margin above ν* at which a singularity decays with the power `decay_exponent`.

    Each of the `violation_count` observations that the singularity does not fit adds ν to it.
    """
    return max(_MIN_NU_MARGIN, decay_exponent / violation_count)


@dataclass(frozen=True)
class NuMinEffect:
    """How the posterior of `parameter` changes when `nu_min` is raised to `raised_nu_min`.

    `before` and `after` hold either its median or the two limits of its 95% credible interval.
    """

    nu_min: float
    raised_nu_min: float
    parameter: str
    before: tuple[float, ...]
    after: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Finding:
    """A verdict at one value of `nu_min`, with the numbers that support it.

    Attributes
    ----------
    condition
        The violated condition, or the certificate of propriety. Each rule has its own enumeration.
    nu_threshold
        ν*: the posterior is improper if the prior has mass at or below it.
    suggested_nu_min
        A bound safely above ν*, or infinity if no bound on ν changes the verdict.
    exact_fit_count, exact_fit_indices
        The observations on the hyperplane that sets ν*. The indices are empty without ties.
    shrinking_indices, violation_count
        The rows whose σ goes to 0 in that singularity, and the multiple of ν − ν* that is its decay
        exponent. None means all rows, and the number of rows that are not fitted exactly.
    is_nu_min_automatic
        Whether `nu_min="auto"` selected `nu_min`.
    is_suggested_nu_min_too_high
        Whether `nu_min="auto"` set no bound because ν* is `MAX_AUTOMATIC_THRESHOLD` or more.
    has_point_mass
        Whether `nu_min="auto"` set no bound because a third of the rows have one response.
    nu_min_effect
        The sensitivity for which an automatic bound was rejected.
    """

    verdict: Verdict
    condition: Enum
    nu_min: float = 0.0
    nu_threshold: float = 0.0
    suggested_nu_min: float = math.inf
    exact_fit_count: int = 0
    exact_fit_indices: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))
    is_nu_min_automatic: bool = False
    is_suggested_nu_min_too_high: bool = False
    has_point_mass: bool = False
    nu_min_effect: NuMinEffect | None = None
    shrinking_indices: IndexArray | None = None
    violation_count: float | None = None

    @property
    def depends_on_nu_min(self) -> bool:
        """Whether a lower bound on ν can change the verdict."""
        return self.suggested_nu_min < math.inf

    @property
    def violates_nu_threshold(self) -> bool:
        """Whether the posterior is improper because the support of ν includes ν*."""
        return self.verdict == "improper" and self.depends_on_nu_min and self.nu_threshold > 0
