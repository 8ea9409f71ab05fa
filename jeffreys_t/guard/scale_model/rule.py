"""The necessary and the sufficient conditions for propriety under log σ = Wγ."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from jeffreys_t.guard import messages
from jeffreys_t.guard.constant_scale import ConstantScaleRule
from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.rank import decompose_rank, sort_rows
from jeffreys_t.guard.scale_model.certificates import certify_intervals, certify_points
from jeffreys_t.guard.scale_model.search import SingularitySearch
from jeffreys_t.utils.typing import IndexArray


class ScaleModelRule(ConstantScaleRule):
    """The conditions for a flat prior on γ.

    W spans the constant, so every violation under a constant scale is one here too.
    """

    threshold_tolerance = 1e-9  # That of the linear program.
    has_one_sigma_limit = False

    def is_applicable(self) -> bool:
        return self.observations.scale_design is not None and not self.observations.groups

    def find_violation(self) -> messages.Message | None:
        if self.sigma_power is not None or self.log_sigma_exponent != 0:
            return messages.UNSUPPORTED_SCALE_PRIOR
        if violation := super().find_violation():
            return violation
        space = self.search.space
        return messages.SCALE_WITHOUT_INTERCEPT if space.dimension > space.W.shape[1] else None

    def find_perfect_fit(self) -> Singularity | None:
        if self.search.get_bounds(self.search.all_indices).perfect_fit:
            return super().find_perfect_fit()
        if self.is_certified_under_normal_errors:  # The certificate is cheaper than the search.
            return None
        worst = self.find_singularities()[0]
        return worst if worst.threshold == math.inf else None

    def find_singularities(self) -> list[Singularity]:
        rank = self.search.rank
        untied = Singularity(0.0, self.observations.n - rank, rank, rank=rank)
        return [*map(self._restore_row_order, self.search.singularities), untied]

    def certify_propriety(self, nu: float) -> bool:
        search = self._bounding_search
        if search is None:
            return False
        if self.observations.is_point.any():
            is_integrable = nu > 0 or self._has_enough_points_for_small_nu(search)
            return is_integrable and certify_points(search, nu)
        return (nu > 0 or self.nu_exponent_at_zero > -1) and certify_intervals(search)

    def check_small_nu(self) -> messages.Message | None:
        if not self.observations.is_point.all():
            return super().check_small_nu()
        if self._has_enough_points_for_small_nu(self.search):
            return None
        return messages.TOO_FEW_FOR_SCALE_MODEL.format(
            observations=messages.format_count(self.observations.n, "observation"),
            column_count=self.observations.p + self.search.space.dimension,
        )

    def _has_enough_points_for_small_nu(self, search: SingularitySearch) -> bool:
        """Without ties, the likelihood near ν = 0 is of order ν^(n − p − k)."""
        return search.n - search.rank - search.space.dimension + self.nu_exponent_at_zero > -1

    def remove_scale_design(self) -> ConstantScaleRule:
        """Return the rule for the same model with one σ for all observations."""
        observations = replace(self.observations, scale_design=None, scale_terms=())
        spec = replace(self.spec, observations=observations)
        return ConstantScaleRule(spec, self.beta_is_proper, candidate_fits=self.candidate_fits)

    @cached_property
    def scale_factors(self) -> list[IndexArray]:
        return [codes[np.argsort(self.sorted_indices)] for codes in self.search.space.factors]

    @cached_property
    def sorted_indices(self) -> IndexArray:
        columns = np.column_stack(
            [self.observations.compact_X, np.asarray(self.observations.scale_design)]
        )
        return sort_rows(columns, self.observations.adjusted_response)

    @cached_property
    def search(self) -> SingularitySearch:
        """The search on the rows in the order of `sorted_indices`."""
        return self._create_search(self.sorted_indices)

    @cached_property
    def _bounding_search(self) -> SingularitySearch | None:
        """The search on rows whose likelihood bounds that of all rows, if they identify β and γ.

        An interval's probability is at most 1, so any intervals can be omitted.
        """
        is_kept = self.observations.is_point
        if not is_kept.any():
            is_kept = np.isin(np.arange(self.observations.n), self.uncensored_indices)
        if is_kept.all():
            return self.search
        indices = self.sorted_indices[is_kept[self.sorted_indices]]
        if decompose_rank(np.asarray(self.observations.scale_design), indices).null_space.size:
            return None
        search = self._create_search(indices)
        return search if search.rank >= self.flat_coefficient_count else None

    def _create_search(self, indices: IndexArray) -> SingularitySearch:
        fits = tuple(np.flatnonzero(np.isin(indices, fit)) for fit in self.candidate_fits)
        return SingularitySearch(self.spec.select_rows(indices), self.beta_is_proper, fits)

    def _restore_row_order(self, singularity: Singularity) -> Singularity:
        """Convert the indices of `singularity` from the rows of `search` to the observations."""
        order, shrinking = self.sorted_indices, np.asarray(singularity.shrinking_indices)
        return singularity._replace(
            exact_fit_count=len(singularity.exact_fit_indices),
            exact_fit_indices=np.sort(order[singularity.exact_fit_indices]),
            shrinking_indices=np.sort(order[shrinking]) if len(shrinking) < len(order) else None,
            diverging_indices=np.sort(order[singularity.diverging_indices]),
        )
