"""The position of each parameter in the vector of a model with group effects.

The vector is (the errors' parameters, each term's factor M, separate effects, border, primary
effects). The first part is a `ParameterLayout` without θ, and holds log ρ in place of log σ, where
ρ = σ(1 + 1/ν) is orthogonal to ν. The border is the whitened β and the effects of small factors. A
term's whitened effects are stored column by column, and each level's are normal with the covariance
ρ²MMᵀ.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jeffreys_t.sampling.density.layout import ParameterLayout
from jeffreys_t.specification.group_terms import GroupTerm
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.jit import compile_kernel
from jeffreys_t.utils.typing import BoolArray, FloatArray, IndexArray

SEPARATE, BORDER, PRIMARY = range(3)  # A term has one such role in the transport map.
UNCONSTRAINED, DIAGONAL = -2, -1  # An entry below a diagonal has that diagonal's index.

# A border of b columns costs b³, and b² for each primary effect, in every evaluation.
_MAX_BORDER_EFFECTS = 50
_MAX_BORDER_OPERATIONS, _MAX_BORDER_OPERATIONS_PER_ROW = 3e5, 20


class TermSlots(NamedTuple):
    column_count: int
    level_count: int
    factor_start: int
    effect_start: int
    role: int

    @property
    def effects(self) -> slice:
        return slice(self.effect_start, self.effect_start + self.column_count * self.level_count)

    @property
    def factor(self) -> slice:
        return slice(self.factor_start, self.factor_start + self.column_count**2)


@compile_kernel
def read_term(table: FloatArray, k: int) -> TermSlots:
    return TermSlots(
        int(table[k, 0]), int(table[k, 1]), int(table[k, 2]), int(table[k, 3]), int(table[k, 4])
    )


@compile_kernel
def get_factor(term: TermSlots, x: FloatArray) -> FloatArray:
    """Return a view of the term's lower triangular M in `x`."""
    q = term.column_count
    return x[term.factor_start : term.factor_start + q * q].reshape(q, q)


@dataclass(frozen=True, eq=False)
class GroupLayout:
    spec: RegressionSpec

    @cached_property
    def errors(self) -> ParameterLayout:
        return ParameterLayout.from_spec(self.spec).drop_theta()

    @property
    def log_rho(self) -> int:
        return self.errors.log_sigma

    @cached_property
    def terms(self) -> list[TermSlots]:
        """The slots of each of the observations' group terms."""
        terms, p = self.spec.observations.groups, self.spec.observations.p
        roles = _assign_roles(terms, p, self.spec.observations.n)
        factor_ends = self.errors.dimension + np.cumsum([term.column_count**2 for term in terms])
        starts, end = {}, int(factor_ends[-1])
        for role in (SEPARATE, BORDER, PRIMARY):
            end += p * (role == BORDER)
            for k in np.flatnonzero(roles == role).tolist():
                starts[k], end = end, end + terms[k].effect_count
        return [
            TermSlots(q, len(term.levels), int(factor_ends[k]) - q * q, starts[k], int(roles[k]))
            for k, term in enumerate(terms)
            for q in [term.column_count]
        ]

    def tabulate_terms(self, role: int | None = None) -> FloatArray:
        """Return the slots of all terms, or of those with `role`, as compiled code reads them."""
        return np.array([term for term in self.terms if role in (None, term.role)], dtype=float)

    def _count_effects(self, role: int) -> int:
        return sum(term.column_count * term.level_count for term in self.terms if term.role == role)

    @cached_property
    def separate(self) -> slice:
        start = self.terms[-1].factor.stop
        return slice(start, start + self._count_effects(SEPARATE))

    @cached_property
    def coefficients(self) -> slice:
        return slice(self.separate.stop, self.separate.stop + self.spec.observations.p)

    @cached_property
    def border(self) -> slice:
        return slice(self.separate.stop, self.coefficients.stop + self._count_effects(BORDER))

    @property
    def has_separate_effects(self) -> bool:
        return self.separate.stop > self.separate.start

    @property
    def border_count(self) -> int:
        return self.border.stop - self.border.start

    @cached_property
    def dimension(self) -> int:
        return self.border.stop + self._count_effects(PRIMARY)

    @cached_property
    def _hyperparameters(self) -> dict[int, int]:
        """The constraint at each sampled index. A diagonal precedes the entries of its row."""
        errors, is_nu_unknown = self.errors, "nu" in self.spec.family.shape_names
        free = [self.log_rho, *[errors.u] * is_nu_unknown, *[errors.skew_start] * errors.has_skew]
        free += range(errors.slope_count)
        constraints = dict.fromkeys(free, UNCONSTRAINED)
        for term in self.terms:
            for a in range(term.column_count):
                first = term.factor_start + a * term.column_count
                constraints[first + a] = DIAGONAL
                constraints |= dict.fromkeys(range(first, first + a), first + a)
        return constraints

    @cached_property
    def hyperparameter_indices(self) -> IndexArray:
        return np.array(list(self._hyperparameters))

    @cached_property
    def constraints(self) -> IndexArray:
        return np.array(list(self._hyperparameters.values()))

    @cached_property
    def is_angle(self) -> BoolArray:
        """The mask of hyperparameters that are the atanh of a partial correlation.

        The diagonal entry of their row of M is sampled as the row's log norm, which removes the
        funnel where several eigenvalues approach 0. With two columns that funnel is mild, and the
        entries of M are nearer to normal.
        """
        is_polar = np.zeros(self.separate.start, dtype=bool)
        for term in self.terms:
            is_polar[term.factor] = term.column_count > 2
        return is_polar[self.hyperparameter_indices] & (self.constraints >= 0)

    @cached_property
    def template(self) -> FloatArray:
        """The vector with log ν in place of u if ν is fixed, and zeros elsewhere."""
        x = np.zeros(self.dimension)
        if self.spec.nu_prior.atoms:
            x[self.errors.u] = np.log(self.spec.nu_prior.lower)
        return x

    def constrain_hyperparameters(self, values: FloatArray) -> FloatArray:
        """Return the vector with the unconstrained hyperparameters `values`, and no effects."""
        x, indices = self.template.copy(), self.hyperparameter_indices
        x[indices] = values
        x[indices[self.constraints == DIAGONAL]] = np.exp(values[self.constraints == DIAGONAL])
        is_scaled = (self.constraints >= 0) & ~self.is_angle
        x[indices[is_scaled]] *= np.hypot(1, x[self.constraints[is_scaled]])
        for j in np.flatnonzero(self.is_angle):
            x[indices[j]] = x[self.constraints[j]] * np.tanh(values[j])
            x[self.constraints[j]] /= np.cosh(values[j])
        return x


def _assign_roles(terms: tuple[GroupTerm, ...], p: int, n: int) -> IndexArray:
    """The factor with the most effects is primary; the smallest others fill the border."""
    sizes = np.array([term.effect_count for term in terms])
    factors = np.array([term.factor for term in terms])
    totals = [sizes[factors == factor].sum() for factor in factors]
    roles = np.where(factors == factors[np.argmax(totals)], PRIMARY, SEPARATE)
    max_operations, count = max(_MAX_BORDER_OPERATIONS, _MAX_BORDER_OPERATIONS_PER_ROW * n), 0
    for k in sizes.argsort(kind="stable"):
        larger = count + sizes[k]
        added_operations = max(totals) * ((p + larger) ** 2 - p**2)
        is_affordable = larger <= _MAX_BORDER_EFFECTS and added_operations <= max_operations
        if roles[k] == SEPARATE and is_affordable:
            roles[k], count = BORDER, larger
    return roles
