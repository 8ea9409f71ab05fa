"""Propriety when each level has its own σ, with a prior that is a power of σ near 0.

The log posterior is piecewise linear in the log scales, so it suffices to test the directions in
which the scales of some union of levels go to 0, or to infinity, at one rate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from math import inf

import numpy as np

from jeffreys_t.guard import ProprietyReport, assess_propriety
from jeffreys_t.guard.rank import decompose_rank
from jeffreys_t.models.tail_behavior import TailBehavior
from jeffreys_t.regression_spec import RegressionSpec
from jeffreys_t.utils.messages import format_list
from jeffreys_t.utils.typing import BoolArray, FloatArray

_MAX_LEVEL_COUNT = 6  # Every union is searched.
_SEVERITIES = {"proper": 0, "not refuted": 1, "unknown": 2, "improper": 3}


def find_level_tails(W: FloatArray, tails: Sequence[TailBehavior]) -> list[TailBehavior] | None:
    """Return the tails of each level's σ, or None unless the columns of `W` are a few levels."""
    powers = W[abs(W).argmax(axis=0), np.arange(len(tails))]
    is_partition = np.all((W != 0).sum(axis=1) == 1) and np.all((W == 0) | (powers == W))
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
    flat_columns, reports = observations.X[:, flat_mask], []
    plain = replace(spec, observations=replace(observations, scale_design=None, scale_terms=()))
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
        if (exponent := sum(x.exponent_at_zero for x in tails)) < inf:
            report = assess_propriety(
                plain.select_rows(mask),
                beta_is_proper=True,  # Only a neighborhood of an exact fit matters.
                sigma_power=exponent,
                accepts_fit_options=False,
            )
            positions = np.flatnonzero(mask)[list(report.exact_positions)].tolist()
            reason = f"For the observations with the scale {names}: {report.reason}"
            reports.append(replace(report, reason=reason, exact_positions=tuple(positions)))
    proper = ProprietyReport("proper", "", nu_min=spec.nu_prior.nu_min)
    worst = max([proper, *reports], key=lambda x: (_SEVERITIES[x.verdict], x.nu_threshold))
    if worst.verdict != "proper":
        return worst
    reason = "The mass is finite as the scales of any set of levels go to 0 or to infinity."
    if spec.nu_prior.lower == 0 and observations.n < observations.p + len(level_tails):
        reason += " With so few observations, the mass near ν = 0 is undecided."
        return replace(worst, verdict="not refuted", reason=reason)
    return replace(worst, reason=reason)


def _iter_unions(spec: RegressionSpec) -> Iterator[tuple[list[int], BoolArray, str]]:
    """Yield the indices, the row mask and the names of each nonempty set of levels."""
    W, names = spec.observations.scale_design, spec.observations.scale_terms
    assert W is not None
    for size in range(1, len(names) + 1):
        for levels in map(list, combinations(range(len(names)), size)):
            yield levels, W[:, levels].any(axis=1), format_list([names[k] for k in levels])
