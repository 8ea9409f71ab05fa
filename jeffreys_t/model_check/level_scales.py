"""Propriety when each level has its own σ, with a prior that is a power of σ near 0.

The log posterior is piecewise linear in the log scales, so it suffices to test the directions in
which the scales of some union of levels go to 0, or to infinity, at one rate. Rows with a known
scale are in no union.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import inf

import numpy as np

from jeffreys_t.guard import ProprietyReport, assess_propriety
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.model_check.extraction import NuPriorTails
from jeffreys_t.model_check.graph_analysis import OutsideTheoryError
from jeffreys_t.model_check.tail_behavior import TailBehavior
from jeffreys_t.priors import ContinuousPrior
from jeffreys_t.specification.regression_spec import RegressionSpec
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray, FloatArray

_MAX_LEVEL_COUNT = 6  # Every union is searched.
_SEVERITIES = {"proper": 0, "not refuted": 1, "unknown": 2, "improper": 3}

type UnionReports = Mapping[frozenset[int], ProprietyReport]  # A key is a union of levels.


def find_level_tails(W: FloatArray, tails: Sequence[TailBehavior]) -> list[TailBehavior] | None:
    """Return the tails of each level's σ, or None unless the columns of `W` are a few levels."""
    powers = W[abs(W).argmax(axis=0), np.arange(len(tails))]
    is_partition = np.all((W != 0).sum(axis=1) <= 1) and np.all((W == 0) | (powers == W))
    if not (is_partition and powers.all() and len(tails) <= _MAX_LEVEL_COUNT):
        return None
    level_tails = [
        x.apply_power_transform(1, power) for x, power in zip(tails, powers, strict=True)
    ]
    return level_tails if all(x.exponent_at_zero > 0 for x in level_tails) else None


def assess_level_scales(
    spec: RegressionSpec, level_tails: Sequence[TailBehavior], flat_mask: BoolArray
) -> ProprietyReport:
    """Assess uncensored observations whose flat columns of X, `flat_mask`, have full rank."""
    observations = spec.observations
    flat_columns = observations.X[:, flat_mask]
    for levels, mask, names in _iter_unions(spec):
        tails, count = [level_tails[k] for k in levels], int(mask.sum())
        # A flat coefficient that only these rows identify spreads with their scale.
        free_count = flat_columns.shape[1]
        if free_count and not mask.all():
            free_count -= decompose_rank(flat_columns, np.flatnonzero(~mask)).rank
        if count - free_count + sum(x.exponent_at_infinity for x in tails) <= 0:
            return ProprietyReport(
                "improper",
                f"The posterior has infinite mass at large {names}: {count} observations, less "
                f"{free_count} for flat coefficients that only they identify, do not outweigh the "
                "prior. Give each scale a proper prior, or merge small levels.",
                nu_min=spec.nu_prior.nu_min,
            )
    reports = _assess_small_scales(spec, level_tails).values()
    proper = ProprietyReport("proper", "", nu_min=spec.nu_prior.nu_min)
    worst = max([proper, *reports], key=lambda x: (_SEVERITIES[x.verdict], x.nu_threshold))
    if worst.verdict != "proper":
        return worst
    if report := _assess_shared_threshold(spec, level_tails):
        return report
    reason = "The mass is finite as the scales of any set of levels go to 0 or to infinity."
    if spec.nu_prior.lower == 0 and observations.n < observations.p + len(level_tails):
        reason += " With so few observations, the mass near ν = 0 is undecided."
        return replace(worst, verdict="not refuted", reason=reason)
    return replace(worst, reason=reason)


def embed_report(report: ProprietyReport, mask: BoolArray, scale_name: str) -> ProprietyReport:
    """Convert the `report` on the rows in `mask`, which have `scale_name`, to one on all rows."""
    positions = np.flatnonzero(mask)[list(report.exact_positions)].tolist()
    reason = f"For the observations with {scale_name}: {report.reason}"
    return replace(report, reason=reason, exact_positions=tuple(positions))


def _assess_small_scales(spec: RegressionSpec, level_tails: Sequence[TailBehavior]) -> UnionReports:
    """Assess the limit σ → 0 in each union of levels whose priors do not exclude it."""
    observations, reports = replace(spec.observations, scale_design=None, scale_terms=()), {}
    for levels, mask, names in _iter_unions(spec):
        if (exponent := sum(level_tails[k].exponent_at_zero for k in levels)) < inf:
            report = assess_propriety(
                replace(spec, observations=observations.select_rows(mask)),
                beta_is_proper=True,  # Only a neighborhood of an exact fit matters.
                sigma_power=exponent,
                accepts_fit_options=False,
            )
            reports[frozenset(levels)] = embed_report(report, mask, f"the scale {names}")
    return reports


def _assess_shared_threshold(
    spec: RegressionSpec, level_tails: Sequence[TailBehavior]
) -> ProprietyReport | None:
    """Assess a prior like (ν − ν*)^k at its lower end ν*. Return None if the mass there is finite.

    A chain of d nested unions that share ν* and a hyperplane has the mass (ν − ν*)^−d, so
    propriety needs d < k + 1. The report on each union covers only d = 1.
    """
    prior, lower = spec.prior, spec.nu_prior.lower
    if not (isinstance(prior, ContinuousPrior) and prior.lower == lower > 0 < prior.power_at_lower):
        return None
    # Under a prior that is positive at `lower`, the unions with that threshold are improper.
    reports = _assess_small_scales(replace(spec, prior=NuPriorTails(lower)), level_tails)
    possible = {union: x for union, x in reports.items() if x.verdict != "proper"}
    if _find_chain_length(possible, lambda *_: True) < prior.power_at_lower + 1:
        return None
    proved = {union: x for union, x in possible.items() if x.verdict == "improper"}
    length = _find_chain_length(proved, lambda a, b: {*a.exact_positions} <= {*b.exact_positions})
    if length < prior.power_at_lower + 1:
        raise OutsideTheoryError(
            f"several sets of levels may have ν* = {lower:g}, where the prior on ν starts"
        )
    report = proved[max(proved, key=len)]
    return replace(
        report,
        reason=f"Several levels share ν* = {lower:g}, so the mass grows like (ν − ν*)^−{length}, "
        f"which the prior's (ν − ν*)^{prior.power_at_lower:g} does not offset. {report.reason}",
    )


def _find_chain_length(
    reports: UnionReports, is_compatible: Callable[[ProprietyReport, ProprietyReport], bool]
) -> int:
    """Return the length of the longest chain of nested unions whose reports are compatible."""
    lengths: dict[frozenset[int], int] = {}
    for union in sorted(reports, key=len):
        subsets = [x for x in lengths if x < union and is_compatible(reports[x], reports[union])]
        lengths[union] = 1 + max((lengths[x] for x in subsets), default=0)
    return max(lengths.values(), default=0)


def _iter_unions(spec: RegressionSpec) -> Iterator[tuple[list[int], BoolArray, str]]:
    """Yield the indices, the row mask and the names of each nonempty set of levels."""
    W, names = spec.observations.scale_design, spec.observations.scale_terms
    assert W is not None
    for size in range(1, len(names) + 1):
        for levels in map(list, combinations(range(len(names)), size)):
            yield levels, W[:, levels].any(axis=1), format_list([names[k] for k in levels])
