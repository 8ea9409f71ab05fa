"""The necessary and the sufficient conditions for propriety with group effects."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import combinations

import numpy as np

from jeffreys_t.guard import messages
from jeffreys_t.guard.exact_fit.bounds import THRESHOLD_TOLERANCE
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.sparse_design import ColumnSet, SparseDesign
from jeffreys_t.guard.exact_fit.sparse_fits import is_rounded_perfect_fit
from jeffreys_t.guard.findings import Singularity
from jeffreys_t.guard.groups.exact_fits import ExactFitSearch
from jeffreys_t.guard.groups.subsets import select_column_sets
from jeffreys_t.guard.messages import Message
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.guard.rule import ProprietyRule
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray

# In steps: the mean absolute residual times the tied fraction. Rounded normal errors give 0.3.
_MAX_TIED_RESIDUAL = 3


class GroupRule(ProprietyRule):
    """The conditions for normal group effects, with or without a scale model."""

    def is_applicable(self) -> bool:
        return bool(self.observations.groups)

    def find_violation(self) -> Message | None:
        if violation := super().find_violation():
            return violation
        all_indices = np.arange(self.observations.n)
        for k, term in enumerate(self.observations.groups):
            if not self.tau_priors and decompose_rank(term.covariates, all_indices).null_space.size:
                return messages.DEPENDENT_COVARIATES.format(terms=self._format_terms(k))
        if indices := [k for k, prior in enumerate(self.tau_priors) if prior.exponent <= 0]:
            return messages.IMPROPER_AT_SMALL_TAU.format(terms=self._format_terms(*indices))
        if violation := self._find_unbounded_tau():
            return violation
        # At large σ and fixed τ, the density of log σ is 1/σ to the power `residual_df`.
        uncensored_count = len(self.uncensored_indices)
        residual_df = uncensored_count - self.flat_coefficient_count - self.log_sigma_exponent
        exponent = self._sum_tail_exponents(*range(len(self.tau_priors)))
        if self.sigma_power is None and residual_df <= exponent:
            return messages.IMPROPER_AT_LARGE_SIGMA.format(exponent=exponent, df=residual_df)
        return None

    def _find_unbounded_tau(self) -> Message | None:
        """Describe the smallest set of terms with infinite mass as their τ diverge together."""
        groups, priors = self.observations.groups, self.tau_priors
        term_indices = [k for k in range(len(groups)) if not (priors and priors[k].is_proper)]
        # A term whose own rank outweighs all the priors is in no violating set.
        total_exponent = self._sum_tail_exponents(*term_indices)
        suspects = [k for k in term_indices if self._compute_rank_increase(k) <= total_exponent]
        if suspects and not priors:
            term = groups[suspects[0]]
            has_one_level = np.ptp(term.level_indices) == 0
            message = messages.SINGLE_LEVEL if has_one_level else messages.SPANNED_EFFECTS
            return message.format(terms=self._format_terms(suspects[0]), factor=term.factor)
        for size in range(1, len(suspects) + 1):
            for subset in combinations(suspects, size):
                increase = self._compute_rank_increase(*subset)
                if increase <= (exponent := self._sum_tail_exponents(*subset)):
                    return messages.IMPROPER_AT_LARGE_TAU.format(
                        terms=self._format_terms(*subset), increase=increase, exponent=exponent
                    )
        return next(filter(None, map(self._check_censored_levels, term_indices)), None)

    def _check_censored_levels(self, term_index: int) -> Message | None:
        """Describe a scalar term whose τ is unbounded without the levels that can diverge."""
        term, sides = self.observations.groups[term_index], self.observations.censored
        if sides is None or term.column_count > 1:
            return None
        levels, signs = term.level_indices, sides * np.sign(term.covariates[:, 0])
        is_bounded = (np.abs(np.bincount(levels, signs)) < np.bincount(levels))[levels]
        if is_bounded.all():
            return None
        if is_bounded.any():
            design = self._get_search(((term_index, 0),)).design
            projection = Projection(design.select_rows(is_bounded[design.row_indices]))
            if self._subtract_flat_rank(projection) > self._sum_tail_exponents(term_index):
                return None
        message = messages.CENSORED_LEVELS
        if self.tau_priors:
            message = message._replace(remedies=messages.IMPROPER_AT_LARGE_TAU.remedies)
        names = format_list(term.levels[np.unique(levels[~is_bounded])])
        return message.format(terms=self._format_terms(term_index), levels=names)

    def _sum_tail_exponents(self, *term_indices: int) -> float:
        """Return the power of τ in the improper priors on the log τ of these terms."""
        priors = [prior for k, prior in enumerate(self.tau_priors) if k in term_indices]
        return sum(prior.exponent for prior in priors if not prior.is_proper)

    def _compute_rank_increase(self, *term_indices: int) -> int:
        columns = self._select_columns(*term_indices)
        return self._subtract_flat_rank(self._get_search(columns).projection)

    def _subtract_flat_rank(self, projection: Projection) -> int:
        if self.beta_is_proper:
            return Projection(projection.design.drop_fixed_factor()).effect_rank
        return projection.rank - self.flat_coefficient_count

    def find_perfect_fit(self) -> Singularity | None:
        for columns, fit, row_mask in self._generate_perfect_fits():
            if self._compute_net_excess(columns, fit) >= self._count_alignments(columns):
                return self._build_singularity(columns, fit, row_mask)._replace(threshold=math.inf)
        return None

    def _generate_perfect_fits(self) -> Iterator[tuple[ColumnSet, Singularity, BoolArray | None]]:
        """Yield fits that violate no row of their mask, although the priors may outweigh them."""
        if fit := self.exact_fit_bounds.perfect_fit:
            yield (), fit, None
        if self._full_search.perfect_fit:
            for columns in sorted(self._default_column_sets, key=len)[1:]:
                if fit := self._get_search(columns).perfect_fit:
                    yield columns, fit, None
        projection = self._full_search.projection
        for mask, search in self._scale_searches:
            if fit := search.perfect_fit:
                yield self._all_columns, fit, mask
            elif is_rounded_perfect_fit(projection, mask[projection.design.row_indices]):
                indices, rank = np.flatnonzero(mask), search.projection.rank
                fit = Singularity(math.inf, 0, len(indices), indices, rank)
                yield self._all_columns, fit, mask

    def find_singularities(self) -> list[Singularity]:
        return [self._build_singularity(*item) for item in self._largest_fits.items()] + [
            self._build_singularity(self._all_columns, self._find_largest_fit(search), mask)
            for mask, search in self._scale_searches
        ]

    @cached_property
    def _largest_fits(self) -> dict[ColumnSet, Singularity]:
        """The largest exact fit found for each set of columns that was searched."""
        fits: dict[ColumnSet, Singularity] = {(): self.exact_fit_bounds.worst_hyperplane}

        def score_columns(columns: ColumnSet) -> float:
            if columns not in fits:
                fits[columns] = self._find_largest_fit(self._get_search(columns))
            return self._build_singularity(columns, fits[columns]).suggested_nu_min

        for columns in select_column_sets(self._all_columns, self.observations.n, score_columns):
            score_columns(columns)
        return fits

    def _find_largest_fit(self, search: ExactFitSearch) -> Singularity:
        fixed_indices = self.exact_fit_bounds.worst_hyperplane.exact_fit_indices
        return search.find_largest(fixed_indices, self.candidate_fits, self._full_search.projection)

    def _build_singularity(
        self, columns: ColumnSet, fit: Singularity, row_mask: BoolArray | None = None
    ) -> Singularity:
        """Return the limit σ → 0 in the rows `row_mask`, with τ → 0 outside `columns`."""
        excess, count = self._compute_net_excess(columns, fit), max(fit.violation_count, 1)
        return fit._replace(
            threshold=max(excess - self._count_alignments(columns), 0) / count,
            violation_count=count,
            shrinking_indices=None if row_mask is None else np.flatnonzero(row_mask),
            effect_columns=columns,
            unsearched_threshold=max(excess, 0) / count,  # Another subspace may need no alignment.
        )

    def _compute_net_excess(self, columns: ColumnSet, fit: Singularity) -> float:
        """Return the power of 1/σ in the density of log σ at ν = 0, without alignments."""
        excess = fit.excess - self.compute_prior_exponent(columns)
        return excess if abs(excess) > THRESHOLD_TOLERANCE else 0.0

    def _count_alignments(self, columns: ColumnSet) -> int:
        """Count the angles of order σ that align the terms' covariances with `columns`."""
        terms, dimensions = self.observations.groups, Counter(k for k, _ in columns)
        return sum(d * (terms[k].column_count - d) for k, d in dimensions.items())

    def certify_propriety(self, nu: float) -> bool:
        if self.log_sigma_exponent == math.inf:
            return True
        search, column_count = self._full_search, len(self._all_columns)
        is_scalar = column_count == len(self.observations.groups)
        is_exhaustive = is_scalar and len(self._default_column_sets) == 2**column_count
        if nu == math.inf:  # If the effects fit all rows, the priors outweigh each such fit.
            return bool(
                search.projection.min_residual_norm or (search.perfect_fit and is_exhaustive)
            )
        # Under the default prior, conditioning on the effects gives one bound for all sets.
        harmless_count = self.rank_decomposition.rank + self.log_sigma_exponent
        if not self.tau_priors and search.certify_threshold(nu, harmless_count):
            return True
        fits = reversed(self._largest_fits.items())
        return is_exhaustive and all(self._certify_columns(*item, nu) for item in fits)

    def _certify_columns(self, columns: ColumnSet, fit: Singularity, nu: float) -> bool:
        """Try to prove that ν* is below `nu` for `columns`, whose largest fit found is `fit`."""
        exponent = self.compute_prior_exponent(columns)
        if exponent == math.inf or not fit.violation_count:
            return self._compute_net_excess(columns, fit) < 0
        if not columns:
            return self.exact_fit_bounds.certify_threshold(nu)
        return self._get_search(columns).certify_threshold(nu, fit.rank + exponent)

    def check_small_nu(self) -> Message | None:
        has_proper_priors = self.tau_priors and all(prior.is_proper for prior in self.tau_priors)
        if has_proper_priors and self.log_sigma_exponent == math.inf:
            return None
        return super().check_small_nu()

    def check_certificate_scope(self) -> Message | None:
        if self.observations.scale_design is not None:
            return messages.NO_GROUP_CERTIFICATE.format(feature="a model for σ")
        if not self.observations.is_point.all():
            return messages.NO_GROUP_CERTIFICATE.format(feature="rounding or censoring")
        return None

    def is_explained_by_rounding(self, singularity: Singularity, step: float) -> bool:
        if not singularity.effect_columns:
            return super().is_explained_by_rounding(singularity, step)
        projection = self._get_search(singularity.effect_columns).projection
        design, excess = projection.design, singularity.excess
        residual_size = design.response_spread * np.abs(projection.residuals).mean()
        residual_size *= math.sqrt(design.n / max(projection.excess, 1))
        tied_fraction = excess / (excess + singularity.violation_count)
        return bool(tied_fraction * residual_size <= _MAX_TIED_RESIDUAL * step)

    def _select_columns(self, *term_indices: int) -> ColumnSet:
        terms = self.observations.groups
        return tuple((k, j) for k in term_indices for j in range(terms[k].column_count))

    def _format_terms(self, *term_indices: int) -> str:
        return messages.format_effects(self.observations, self._select_columns(*term_indices))

    @cached_property
    def _all_columns(self) -> ColumnSet:
        return self._select_columns(*range(len(self.observations.groups)))

    @cached_property
    def _default_column_sets(self) -> list[ColumnSet]:
        """The sets of columns that are searched whatever their exact fits."""
        return select_column_sets(self._all_columns, self.observations.n, lambda _: 0.0)

    @cached_property
    def _design(self) -> SparseDesign:
        return SparseDesign.from_observations(self.observations, self.rank_decomposition)

    @cached_property
    def _searches(self) -> dict[ColumnSet, ExactFitSearch]:
        return {}

    def _get_search(self, columns: ColumnSet) -> ExactFitSearch:
        """Return the cached search for the design with `columns`, which must not be empty."""
        if columns not in self._searches:
            self._searches[columns] = ExactFitSearch(self._design.select_columns(columns))
        return self._searches[columns]

    @property
    def _full_search(self) -> ExactFitSearch:
        return self._get_search(self._all_columns)

    @cached_property
    def _scale_searches(self) -> list[tuple[BoolArray, ExactFitSearch]]:
        """A search with all columns for each level whose σ can go to 0 alone, smallest first."""
        design = self._full_search.design
        factors = self.scale_factors if self.has_flat_scale_model else []
        masks = [codes == level for codes in factors for level in range(codes.max() + 1)]
        return [
            (mask, ExactFitSearch(design.select_rows(mask[design.row_indices])))
            for mask in sorted(masks, key=np.count_nonzero)
        ]
