"""Sufficient conditions for the propriety of a scale model."""

import math
from itertools import combinations

from jeffreys_t.guard.scale_model.search import (
    MAX_UNION_LEVEL_COUNT,
    SingularitySearch,
    merge_levels,
    select_ends,
)
from jeffreys_t.utils.typing import IndexArray

_COUNT_TOLERANCE = 1e-6


def certify_points(search: SingularitySearch, nu: float) -> bool:
    """Try to prove that every positive ν* is below `nu`, for point observations only.

    `nu` is infinite for normal errors.
    """
    factors = search.levels_by_factor or [[search.all_indices]]
    if any(search.has_perfect_fit(level) for levels in factors for level in levels):
        return False
    if search.space.is_factor:
        if nu == math.inf or _certify_unions(search, _get_levels(search), nu):
            return True
    elif nu == math.inf and _certify_by_ends(search):
        return True
    elif not search.space.certify_support_size(search.rank + 1):
        return _certify_by_leverage(search, nu)
    # At least one row adds a negative rate in each direction, and only ties add a positive one.
    return _certify_by_leverage(search, nu) or search.get_bounds(
        search.all_indices
    ).certify_max_count(search.rank)


def certify_intervals(search: SingularitySearch) -> bool:
    """Try to prove propriety for every ν, for rounded observations only."""
    return search.space.is_factor and not any(
        search.get_bounds(level).perfect_fit for level in _get_levels(search)
    )


def _get_levels(search: SingularitySearch) -> list[IndexArray]:
    return max(search.levels_by_factor, key=len, default=[search.all_indices])


def _certify_unions(search: SingularitySearch, levels: list[IndexArray], nu: float) -> bool:
    """Try to prove that the ν* of each union of `levels` is below `nu`."""
    if search.is_separable(levels):
        return all(search.get_bounds(level).certify_threshold(nu) for level in levels)
    # A level of which fewer than ν/(1 + ν) of the rows can be fitted lowers the rate of any union.
    active: list[IndexArray] = []
    for level in levels:
        if not search.get_bounds(level).certify_max_count(_round_below(len(level) * nu / (1 + nu))):
            active.append(level)
        if len(active) > MAX_UNION_LEVEL_COUNT:
            return False
    return all(
        search.get_bounds(merge_levels(list(union))).certify_threshold(nu)
        for size in range(1, len(active) + 1)
        for union in combinations(active, size)
    )


def _certify_by_leverage(search: SingularitySearch, nu: float) -> bool:
    """Try to prove that s − rank < min(`nu`, 1)·(N − s) for the largest exact fit s."""
    cost, row_count = min(nu, 1), search.space.effective_row_count
    max_count = max(_round_below((search.rank + cost * row_count) / (1 + cost)), search.rank)
    is_bounded = max_count <= _round_below(row_count)
    return is_bounded and search.get_bounds(search.all_indices).certify_max_count(max_count)


def _certify_by_ends(search: SingularitySearch) -> bool:
    """Try to prove propriety under normal errors, for one continuous predictor of log σ.

    The m rows with v > 0 are one end of it. They must be fitted exactly, and 2m ≥ N − rank.
    """
    space = search.space
    min_count = _round_below((space.effective_row_count - search.rank) / 2) + 1
    if space.dimension != 2 or min_count < 1:
        return False
    (column,) = space.continuous_columns
    return not any(search.get_bounds(end).perfect_fit for end in select_ends(column, min_count))


def _round_below(value: float) -> int:
    """Return the largest integer that is less than `value` by more than rounding error."""
    return math.ceil(value - _COUNT_TOLERANCE) - 1
