"""The necessary and the sufficient conditions for propriety with group effects."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import combinations

import numpy as np

from jeffreys_t.guard.constant_scale.problem import ConstantScaleProblem
from jeffreys_t.guard.exact_fit.bounds import THRESHOLD_TOLERANCE, ExactFitBounds
from jeffreys_t.guard.exact_fit.projection import Projection
from jeffreys_t.guard.exact_fit.sparse_clusters import is_rounded_perfect_fit
from jeffreys_t.guard.exact_fit.sparse_design import ColumnSet, SparseDesign
from jeffreys_t.guard.findings import Finding, compute_nu_margin
from jeffreys_t.guard.groups.exact_fits import ExactFit, ExactFitSearch
from jeffreys_t.guard.groups.subsets import select_column_sets
from jeffreys_t.guard.problem import ProprietyProblem
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.guard.report import Verdict
from jeffreys_t.guard.scale_model.problem import ScaleCondition, ScaleModelProblem
from jeffreys_t.guard.scale_model.scale_space import ScaleSpace
from jeffreys_t.utils.typing import BoolArray


class Condition(Enum):
    """The condition that decides a verdict, unless the model without group effects is improper."""

    # Improper for every `nu_min`.
    DEPENDENT_COVARIATES = auto()
    INFINITE_MASS_AT_SMALL_TAU = auto()
    INFINITE_MASS_AT_LARGE_TAU = auto()
    INFINITE_MASS_AT_LARGE_SIGMA = auto()
    PERFECT_FIT = auto()
    # Improper for this `nu_min`.
    NU_THRESHOLD_VIOLATED = auto()
    # Not refuted.
    NO_SUFFICIENT_CONDITION = auto()
    UNDECIDED_AT_SMALL_NU = auto()
    SEARCH_INCOMPLETE = auto()
    # Proper.
    LIGHT_TAILS = auto()
    SIGMA_BOUNDED_BY_PRIOR = auto()
    NU_THRESHOLD_CERTIFIED = auto()


@dataclass(frozen=True)
class TauPrior:
    """A prior on a scalar term's τ, like τ^(exponent − 1) near 0, and everywhere if improper."""

    exponent: float
    is_proper: bool


@dataclass(frozen=True, eq=False)
class Singularity:
    """σ → 0 at `fit`, where only the effects of `columns` keep their variance.

    Attributes
    ----------
    prior_exponent
        The power of σ in the prior mass of the singularity, from σ and from the other terms' τ.
    subspace_exponent
        The further power from aligning the covariance of each correlated term with `columns`.
    row_mask
        The observations whose σ goes to 0 under a scale model, or None for all.
    """

    columns: ColumnSet
    fit: ExactFit
    prior_exponent: float
    subspace_exponent: int
    row_mask: BoolArray | None = None

    @property
    def net_excess(self) -> float:
        """The power of 1/σ in the density of log σ at ν = 0, without `subspace_exponent`."""
        excess = self.fit.excess - self.prior_exponent
        return excess if abs(excess) > THRESHOLD_TOLERANCE else 0.0

    @property
    def threshold(self) -> float:
        """ν*: propriety requires ν above this value."""
        return max(self.net_excess - self.subspace_exponent, 0) / max(self.fit.violation_count, 1)

    @property
    def safe_nu_min(self) -> float:
        """A bound above ν* that allows for subspaces that the search did not try."""
        violation_count = max(self.fit.violation_count, 1)
        return max(self.net_excess, 0) / violation_count + compute_nu_margin(violation_count)


@dataclass(frozen=True)
class UnidentifiedTerms:
    """Terms whose columns add only `rank_increase` to the rank of X, which does not bound τ."""

    term_indices: tuple[int, ...]
    rank_increase: int
    omits_censored_levels: bool = False


@dataclass(frozen=True, eq=False)
class GroupProblem(ProprietyProblem):
    """The conditions of docs/group-theory.md. `tau_priors` is None for the default prior."""

    tau_priors: tuple[TauPrior, ...] | None = None

    def evaluate_conditions(self, nu_min: float) -> Finding:
        fixed = self.fixed_problem
        if fixed.tail_violation:
            return fixed.evaluate_conditions(nu_min)
        if self.scale_problem and self.scale_problem.scale_decomposition.null_space.size:
            return Finding("improper", ScaleCondition.RANK_DEFICIENT, nu_min)
        if self.tail_violation:
            return Finding("improper", self.tail_violation, nu_min)
        if singularity := self.perfect_fit:
            finding = Finding("improper", Condition.PERFECT_FIT, nu_min, nu_threshold=math.inf)
            return _add_singularity(finding, singularity)
        if not self.spec.family.has_heavy_tails:
            return Finding(*self._evaluate_normal_errors())
        if self.log_sigma_exponent == math.inf:
            return Finding(*self._evaluate_bounded_sigma(nu_min), nu_min)
        singularity = self.worst_singularity
        suggested_nu_min = max(item.safe_nu_min for item in self.singularities)
        if fixed.recession_cone:
            fixed_finding = fixed.evaluate_conditions(nu_min)
            suggested_nu_min = max(suggested_nu_min, fixed_finding.suggested_nu_min)
            if fixed.recession_cone.threshold > singularity.threshold:
                if fixed_finding.verdict != "improper":
                    condition = Condition.NO_SUFFICIENT_CONDITION
                    fixed_finding = replace(
                        fixed_finding, verdict="not refuted", condition=condition
                    )
                return replace(fixed_finding, suggested_nu_min=suggested_nu_min)
        verdict, condition = self._evaluate_nu_conditions(nu_min)
        finding = Finding(verdict, condition, nu_min, singularity.threshold, suggested_nu_min)
        return _add_singularity(finding, singularity)

    def _evaluate_normal_errors(self) -> tuple[Verdict, Condition]:
        if not self._has_sufficient_conditions:
            return "not refuted", Condition.NO_SUFFICIENT_CONDITION
        search = self.get_search(self.all_columns)
        if search.projection.min_residual_norm or self.log_sigma_exponent == math.inf:
            return "proper", Condition.LIGHT_TAILS
        # Every term's effects fit all rows, but the priors outweigh each such fit.
        if search.perfect_fit and not self._is_correlated and self._is_enumerable:
            return "proper", Condition.LIGHT_TAILS
        return "not refuted", Condition.SEARCH_INCOMPLETE

    def _evaluate_bounded_sigma(self, nu_min: float) -> tuple[Verdict, Condition]:
        if not self._has_sufficient_conditions:
            return "not refuted", Condition.NO_SUFFICIENT_CONDITION
        has_proper_priors = self.tau_priors and all(prior.is_proper for prior in self.tau_priors)
        if has_proper_priors or self.compute_threshold_limit(nu_min) > 0:
            return "proper", Condition.SIGMA_BOUNDED_BY_PRIOR
        return "not refuted", Condition.UNDECIDED_AT_SMALL_NU

    def _evaluate_nu_conditions(self, nu_min: float) -> tuple[Verdict, Condition]:
        """Evaluate the conditions that depend on the lower bound `nu_min`."""
        threshold, limit = self.worst_singularity.threshold, self.compute_threshold_limit(nu_min)
        if threshold > 0 and threshold >= limit:
            return "improper", Condition.NU_THRESHOLD_VIOLATED
        if not self._has_sufficient_conditions:
            return "not refuted", Condition.NO_SUFFICIENT_CONDITION
        if limit == 0:
            return "not refuted", Condition.UNDECIDED_AT_SMALL_NU
        # With several singularities at ν*, a prior that vanishes there may not suffice.
        if self._certify_threshold(
            self.truncate_nu_prior(nu_min).lower * (1 - THRESHOLD_TOLERANCE)
        ):
            return "proper", Condition.NU_THRESHOLD_CERTIFIED
        return "not refuted", Condition.SEARCH_INCOMPLETE

    def _certify_threshold(self, nu: float) -> bool:
        """Try to prove that every singularity has a threshold below `nu`."""
        if self.tau_priors is None:  # Conditioning on the effects gives one bound for all sets.
            harmless_count = self.fixed_problem.rank_decomposition.rank + self.log_sigma_exponent
            if self.get_search(self.all_columns).certify_threshold(nu, harmless_count):
                return True
        if self._is_correlated or not self._is_enumerable:
            return False
        return all(self._certify_singularity(item, nu) for item in reversed(self.singularities))

    def _certify_singularity(self, singularity: Singularity, nu: float) -> bool:
        if singularity.prior_exponent == math.inf:
            return True
        if not singularity.fit.violation_count:
            return singularity.net_excess < 0
        if not singularity.columns:
            return self._fixed_bounds.certify_threshold(nu)
        harmless_count = singularity.fit.rank + singularity.prior_exponent
        return self.get_search(singularity.columns).certify_threshold(nu, harmless_count)

    @cached_property
    def fixed_problem(self) -> ConstantScaleProblem:
        """The problem with a constant σ and no effects, whose tails this posterior also has."""
        observations = replace(self.observations, groups=(), scale_design=None, scale_terms=())
        spec = replace(self.spec, observations=observations)
        return ConstantScaleProblem(spec, self.beta_is_proper, self.sigma_power)

    @cached_property
    def scale_problem(self) -> ScaleModelProblem | None:
        """The problem without effects, if σ has a model with flat coefficients."""
        if self.observations.scale_design is None or self.sigma_power is not None:
            return None
        return ScaleModelProblem(
            replace(self.spec, observations=replace(self.observations, groups=()))
        )

    @cached_property
    def tail_violation(self) -> Condition | None:
        """The cause of infinite mass at small or large τ, or at large τ and σ, if there is one."""
        if self.dependent_term_index is not None:
            return Condition.DEPENDENT_COVARIATES
        if any(prior.exponent <= 0 for prior in self.tau_priors or ()):
            return Condition.INFINITE_MASS_AT_SMALL_TAU
        if self.unidentified_terms:
            return Condition.INFINITE_MASS_AT_LARGE_TAU
        if self.sigma_power is None and self.residual_df <= self.sum_tail_exponents():
            return Condition.INFINITE_MASS_AT_LARGE_SIGMA
        return None

    @cached_property
    def dependent_term_index(self) -> int | None:
        """The first term whose covariates are linearly dependent, if its prior is the default."""
        indices = np.arange(self.observations.n)
        for k, term in enumerate(self.observations.groups):
            if self.tau_priors is None and decompose_rank(term.covariates, indices).null_space.size:
                return k
        return None

    @property
    def residual_df(self) -> float:
        """The power of 1/σ in the posterior density of log σ at large σ, for fixed τ."""
        uncensored_count = len(self.uncensored_indices)
        return uncensored_count - self.flat_coefficient_count - self.log_sigma_exponent

    def sum_tail_exponents(self, term_indices: tuple[int, ...] | None = None) -> float:
        """Return the power of τ in the improper priors of the terms' log τ, by default of all."""
        priors = dict(enumerate(self.tau_priors or ()))
        selected = [priors[k] for k in priors if term_indices is None or k in term_indices]
        return sum(prior.exponent for prior in selected if not prior.is_proper)

    @cached_property
    def unidentified_terms(self) -> UnidentifiedTerms | None:
        """The smallest set of terms with infinite mass as their τ go to infinity together."""
        term_indices = [
            k
            for k in range(len(self.observations.groups))
            if self.tau_priors is None or not self.tau_priors[k].is_proper
        ]
        increases = {k: self._compute_rank_increase((k,)) for k in term_indices}
        # A term whose own rank outweighs all the priors is in no violating set.
        suspects = [k for k in term_indices if increases[k] <= self.sum_tail_exponents()]
        for size in range(1, len(suspects) + 1):
            for subset in combinations(suspects, size):
                increase = self._compute_rank_increase(subset)
                if increase <= self.sum_tail_exponents(subset):
                    return UnidentifiedTerms(subset, increase)
        for k in term_indices:
            remainder = self._compute_uncensored_rank_increase(k)
            if remainder is not None and remainder <= self.sum_tail_exponents((k,)):
                return UnidentifiedTerms((k,), remainder, omits_censored_levels=True)
        return None

    def _compute_rank_increase(self, term_indices: tuple[int, ...]) -> int:
        columns = tuple(column for column in self.all_columns if column[0] in term_indices)
        return self._subtract_flat_rank(self.get_search(columns).projection)

    def _compute_uncensored_rank_increase(self, term_index: int) -> int | None:
        """Omit the levels of a scalar term whose effect can diverge; None if there are none."""
        term, sides = self.observations.groups[term_index], self.observations.censored
        if sides is None or term.column_count > 1:
            return None
        levels, signs = term.level_indices, sides * np.sign(term.covariates[:, 0])
        is_bounded = (np.abs(np.bincount(levels, signs)) < np.bincount(levels))[levels]
        if is_bounded.all():
            return None
        if not is_bounded.any():
            return 0
        design = self.get_search(((term_index, 0),)).design
        projection = Projection(design.select_rows(is_bounded[design.row_indices]))
        return max(self._subtract_flat_rank(projection), 0)

    def _subtract_flat_rank(self, projection: Projection) -> int:
        if self.beta_is_proper:
            return Projection(projection.design.drop_fixed_factor()).effect_rank
        return projection.rank - self.flat_coefficient_count

    @cached_property
    def perfect_fit(self) -> Singularity | None:
        """A singularity that violates no observation and that the priors do not outweigh."""
        if self.log_sigma_exponent == math.inf:
            return None
        fits = self._iter_perfect_fits()
        return next((item for item in fits if item.net_excess >= item.subspace_exponent), None)

    def _iter_perfect_fits(self) -> Iterator[Singularity]:
        if hyperplane := self._fixed_bounds.perfect_fit:
            rank, count = self._fixed_bounds.rank, hyperplane.exact_fit_count
            fit = ExactFit(rank, count - rank, 0, hyperplane.exact_fit_indices)
            yield self._build_singularity((), fit)
        if self.get_search(self.all_columns).perfect_fit:
            for columns in sorted(self._default_column_sets, key=len)[1:]:
                if effect_fit := self.get_search(columns).perfect_fit:
                    yield self._build_singularity(columns, effect_fit)
        projection = self.get_search(self.all_columns).projection
        for mask, search in self._scale_searches:
            if subset_fit := search.perfect_fit:
                yield self._build_singularity(self.all_columns, subset_fit, mask)
            elif is_rounded_perfect_fit(projection, mask[projection.design.row_indices]):
                rank = search.projection.rank
                fit = ExactFit(rank, search.design.n - rank, 0, np.flatnonzero(mask))
                yield self._build_singularity(self.all_columns, fit, mask)

    @cached_property
    def singularities(self) -> list[Singularity]:
        """The largest exact fit found for each set of columns that was searched."""
        fixed_fit = ExactFit.from_bounds(self._fixed_bounds)
        results: dict[ColumnSet, Singularity] = {(): self._build_singularity((), fixed_fit)}

        def find_largest_fit(search: ExactFitSearch) -> ExactFit:
            full_projection = self.get_search(self.all_columns).projection
            return search.find_largest(fixed_fit.indices, self.candidate_fits, full_projection)

        def score_columns(columns: ColumnSet) -> float:
            if columns not in results:
                fit = find_largest_fit(self.get_search(columns))
                results[columns] = self._build_singularity(columns, fit)
            return results[columns].safe_nu_min

        column_sets = select_column_sets(self.all_columns, self.observations.n, score_columns)
        for columns in column_sets:
            score_columns(columns)
        return [*results.values()] + [
            self._build_singularity(self.all_columns, find_largest_fit(search), mask)
            for mask, search in self._scale_searches
        ]

    @property
    def worst_singularity(self) -> Singularity:
        """The singularity with the highest ν* found."""
        return max(self.singularities, key=lambda item: item.threshold)

    def _build_singularity(
        self, columns: ColumnSet, fit: ExactFit, row_mask: BoolArray | None = None
    ) -> Singularity:
        terms = self.observations.groups
        dimensions = Counter(k for k, _ in columns)
        subspace_exponent = sum(d * (terms[k].column_count - d) for k, d in dimensions.items())
        prior_exponent = self._compute_prior_exponent(columns)
        return Singularity(columns, fit, prior_exponent, subspace_exponent, row_mask)

    def _compute_prior_exponent(self, columns: ColumnSet) -> float:
        priors = enumerate(self.tau_priors or ())
        return self.log_sigma_exponent + sum(p.exponent for k, p in priors if (k, 0) not in columns)

    @cached_property
    def all_columns(self) -> ColumnSet:
        terms = self.observations.groups
        return tuple((k, j) for k, term in enumerate(terms) for j in range(term.column_count))

    @property
    def _is_correlated(self) -> bool:
        return len(self.all_columns) > len(self.observations.groups)

    @property
    def _is_enumerable(self) -> bool:
        """Whether every set of columns is searched."""
        return len(self._default_column_sets) == 2 ** len(self.all_columns)

    @cached_property
    def _default_column_sets(self) -> list[ColumnSet]:
        """The sets of columns that are searched whatever their exact fits."""
        return select_column_sets(self.all_columns, self.observations.n, lambda _: 0.0)

    @property
    def _has_sufficient_conditions(self) -> bool:
        return self.observations.scale_design is None and bool(self.observations.is_point.all())

    @cached_property
    def _fixed_bounds(self) -> ExactFitBounds:
        fixed, exponent = self.fixed_problem, self._compute_prior_exponent(())
        return ExactFitBounds(
            fixed.observations,
            fixed.sorted_indices,
            fixed.rank_decomposition,
            min(exponent, self.observations.n),  # No excess is larger, and it must be finite.
            self.candidate_fits,
        )

    @cached_property
    def _design(self) -> SparseDesign:
        decomposition = self.fixed_problem.rank_decomposition
        return SparseDesign.from_observations(self.observations, decomposition)

    @cached_property
    def _searches(self) -> dict[ColumnSet, ExactFitSearch]:
        return {}

    def get_search(self, columns: ColumnSet) -> ExactFitSearch:
        """Return the cached search for the design with `columns`, which must not be empty."""
        if columns not in self._searches:
            self._searches[columns] = ExactFitSearch(self._design.select_columns(columns))
        return self._searches[columns]

    @cached_property
    def _scale_searches(self) -> list[tuple[BoolArray, ExactFitSearch]]:
        """A search with all columns for each level whose σ can go to 0 alone, smallest first."""
        if not self.scale_problem:
            return []
        design = self.get_search(self.all_columns).design
        factors = ScaleSpace(self.scale_problem.scale_design).factors
        masks = [codes == level for codes in factors for level in range(codes.max() + 1)]
        return [
            (mask, ExactFitSearch(design.select_rows(mask[design.row_indices])))
            for mask in sorted(masks, key=np.count_nonzero)
        ]


def _add_singularity(finding: Finding, singularity: Singularity) -> Finding:
    """Return `finding` with the exactly fitted observations of `singularity`."""
    fit, mask = singularity.fit, singularity.row_mask
    return replace(
        finding,
        exact_fit_count=fit.rank + fit.excess,
        exact_fit_indices=fit.indices,
        shrinking_indices=None if mask is None else np.flatnonzero(mask),
        violation_count=fit.violation_count,
    )
