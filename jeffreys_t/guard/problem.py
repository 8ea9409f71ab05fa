"""The input of a propriety rule, and the policy for `nu_min="auto"` that all rules share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from jeffreys_t.guard.exact_fit.bounds import THRESHOLD_TOLERANCE
from jeffreys_t.guard.findings import MAX_AUTOMATIC_THRESHOLD, Finding
from jeffreys_t.guard.rank import RankDecomposition, decompose_rank, sort_rows
from jeffreys_t.guard.recession import RecessionCone, find_worst_recession_cone
from jeffreys_t.guard.tie_patterns import has_point_mass
from jeffreys_t.numerics.indicators import find_constant_combination
from jeffreys_t.observations import Observations
from jeffreys_t.priors import ContinuousPrior, JeffreysRule
from jeffreys_t.regression_spec import RegressionSpec, TruncatedNuPrior
from jeffreys_t.utils.typing import FloatArray, IndexArray


@dataclass(frozen=True, eq=False)
class ProprietyProblem(ABC):
    """The arguments of `assess_propriety`. A subclass caches its searches and evaluates them."""

    spec: RegressionSpec
    beta_is_proper: bool = False
    sigma_power: float | None = None
    candidate_fits: tuple[IndexArray, ...] = ()

    @abstractmethod
    def evaluate_conditions(self, nu_min: float) -> Finding:
        """Return the finding for the lower bound `nu_min` (0 for none), ignoring `spec.nu_min`."""

    def decide_verdict(self) -> Finding:
        """Return the finding for `spec.nu_min`, selecting the bound if that is "auto"."""
        finding = self.evaluate_conditions(self.spec.nu_prior.nu_min)
        if finding.verdict == "proper" and self.has_unbounded_mode_shift:
            finding = replace(finding, verdict="not refuted")
        if self.spec.nu_min != "auto" or not self._needs_automatic_nu_min(finding):
            return finding
        if finding.nu_threshold >= MAX_AUTOMATIC_THRESHOLD:
            return replace(finding, is_suggested_nu_min_too_high=True)
        if finding.violates_nu_threshold and has_point_mass(
            self.observations, finding.exact_fit_indices
        ):
            return replace(finding, has_point_mass=True)
        return replace(self.evaluate_conditions(finding.suggested_nu_min), is_nu_min_automatic=True)

    def _needs_automatic_nu_min(self, finding: Finding) -> bool:
        """Return whether "auto" considers a bound, given the `finding` without one."""
        nu_prior = self.spec.nu_prior
        if finding.verdict == "proper" or (finding.verdict != "improper" and nu_prior.lower > 0):
            return False
        return (
            finding.depends_on_nu_min
            and nu_prior.lower < nu_prior.upper >= finding.suggested_nu_min
            # This prior is improper for all data, so the user must choose its bound.
            and not isinstance(self.spec.prior, JeffreysRule)
        )

    def replace_spec(self, **changes: Any) -> Self:
        """Return the problem for a specification with the fields in `changes` replaced."""
        return replace(self, spec=replace(self.spec, **changes))

    def truncate_nu_prior(self, nu_min: float) -> TruncatedNuPrior:
        """Return the prior on ν with the lower bound `nu_min`."""
        return replace(self.spec.nu_prior, nu_min=nu_min)

    def compute_threshold_limit(self, nu_min: float) -> float:
        """Return the smallest positive ν* that makes the posterior improper under `nu_min`."""
        prior = self.spec.prior
        # The mass grows like 1/(ν − ν*), so a density that vanishes at ν* may start there.
        vanishes_at_lower = (
            isinstance(prior, ContinuousPrior)
            and prior.power_at_lower > 0
            and nu_min <= prior.lower
        )
        factor = 1 + 10 * THRESHOLD_TOLERANCE if vanishes_at_lower else 1 - THRESHOLD_TOLERANCE
        return factor * self.truncate_nu_prior(nu_min).lower

    @property
    def observations(self) -> Observations:
        return self.spec.observations

    @property
    def is_nu_unknown(self) -> bool:
        return "nu" in self.spec.family.shape_names

    @property
    def has_unbounded_mode_shift(self) -> bool:
        """Whether skewed errors can move their modes without limit, and no intercept absorbs that.

        The shift diverges as ν → 0 and then acts as a further column of X, which no search covers.
        """
        rows = self.observations
        if self.spec.family.is_symmetric or self.spec.nu_prior.lower > 0:
            return False
        has_one_scale = rows.scale_design is None and np.ptp(rows.sqrt_weights) == 0
        return not has_one_scale or find_constant_combination(rows.X, rows.factors) is None

    @property
    def has_improper_nu_tail(self) -> bool:
        """Whether the prior on ν has infinite mass at large ν."""
        prior = self.spec.prior
        return isinstance(prior, ContinuousPrior) and prior.power_at_infinity >= -1

    @property
    def log_sigma_exponent(self) -> float:
        """Near σ = 0, the prior density of log σ is proportional to σ to this power."""
        return self.spec.log_sigma_exponent if self.sigma_power is None else self.sigma_power

    @property
    def flat_coefficient_count(self) -> int:
        """The number of coefficients with a flat prior."""
        return 0 if self.beta_is_proper else self.observations.p

    @cached_property
    def sorted_indices(self) -> IndexArray:
        return sort_rows(self._compact_X, self.observations.adjusted_response)

    @property
    def _compact_X(self) -> FloatArray:
        """X, with one column of level indices in place of an absorbed factor."""
        if (absorption := self.observations.absorption) is None:
            return self.observations.X
        return np.column_stack([absorption.other_X, absorption.level_indices])

    @cached_property
    def rank_decomposition(self) -> RankDecomposition:
        return self._decompose_rows(self.sorted_indices)

    def _decompose_rows(self, indices: IndexArray) -> RankDecomposition:
        return decompose_rank(self.observations.X, indices, self.observations.absorption)

    @cached_property
    def uncensored_indices(self) -> IndexArray:
        sides = self.observations.censored
        return np.arange(self.observations.n) if sides is None else np.flatnonzero(sides == 0)

    @cached_property
    def recession_cone(self) -> RecessionCone | None:
        """The cone of β with the highest ν*, if the uncensored observations do not identify β."""
        if self.beta_is_proper or self.observations.censored is None:
            return None
        decomposition = self._decompose_rows(self.uncensored_indices)
        if not decomposition.null_space.size:
            return None
        return find_worst_recession_cone(self.observations, self.uncensored_indices, decomposition)
