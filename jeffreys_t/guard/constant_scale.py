"""The propriety rule for a linear model with one σ. docs/propriety.md derives its conditions."""

import math

from jeffreys_t.guard import messages
from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.priors import ContinuousPrior


class ConstantScaleRule(ProprietyRule):
    """The conditions for β, σ and ν. A scale model with a normal prior on γ adds no others."""

    has_one_sigma_limit = True

    def is_applicable(self) -> bool:
        has_conditions = self.observations.scale_design is None or self.sigma_power == math.inf
        return has_conditions and not self.observations.groups

    def find_perfect_fit(self) -> Singularity | None:
        return self.exact_fit_bounds.perfect_fit

    def find_singularities(self) -> list[Singularity]:
        return [self.exact_fit_bounds.worst_hyperplane]

    def certify_propriety(self, nu: float) -> bool:
        # The ν* of a recession cone is at most its dimension.
        if self.recession_cone and self.uncensored_decomposition.null_space.shape[1] >= nu:
            return False
        if math.inf in (nu, self.log_sigma_exponent):
            return True
        return self.exact_fit_bounds.certify_threshold(nu)

    def check_small_nu(self) -> messages.Message | None:
        exponent = self.nu_exponent_at_zero
        if self.log_sigma_exponent == 0 and exponent <= 0:
            # The likelihood is of order ν^(u − 1), where every hyperplane violates at least u
            # uncensored observations.
            is_finite = self.exact_fit_bounds.certify_violation_count(math.floor(-exponent) + 1)
            if is_finite is False:
                noun = messages.get_fit_noun(self.observations)
                return messages.TOO_FEW_VIOLATIONS.format(noun=noun)
        else:
            has_residual_df = len(self.uncensored_indices) > self.rank_decomposition.rank
            is_finite = exponent > -1 or (exponent == -1 and has_residual_df)
        return None if is_finite else messages.UNDECIDED_AT_SMALL_NU

    def check_certificate_scope(self) -> messages.Message | None:
        is_underdetermined = len(self.uncensored_indices) < self.flat_coefficient_count
        if is_underdetermined and self.sigma_power is not None:
            return messages.DEPENDS_ON_SIGMA_MOMENTS
        return None

    def count_violating_ties(self, nu: float) -> int | None:
        if self.recession_cone or self.has_flat_scale_model:
            return None
        bounds = self.exact_fit_bounds
        count = bounds.compute_max_exact_count(nu) + 1
        is_possible = bounds.worst_hyperplane.exact_fit_count < count <= bounds.point_count
        return count if is_possible else None

    @property
    def nu_exponent_at_zero(self) -> float:
        assert isinstance(self.spec.prior, ContinuousPrior)
        return self.spec.prior.power_at_lower
