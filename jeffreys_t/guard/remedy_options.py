"""Express a suggested change as a `Remedy`: a description, and keywords for the caller's call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jeffreys_t.guard.report import ProprietyReport, Remedy
from jeffreys_t.observations import LEFT, RIGHT
from jeffreys_t.priors import Independence, JeffreysRule, Prior
from jeffreys_t.utils.typing import BoolArray, FloatArray

_SIDE_NAMES = {LEFT: "left", RIGHT: "right"}


@dataclass(frozen=True, eq=False)
class Censoring:
    """The censoring side of every row, after censoring at `limits` (a response for each side)."""

    sides: NDArray[np.int8]
    limits: dict[int, float]
    extends_existing: bool


@dataclass(frozen=True, eq=False)
class Rounding:
    """The resolution of every row, after setting it to `step` in the rows that had none."""

    resolutions: FloatArray
    step: float


@dataclass(frozen=True, eq=False)
class Suggestion:
    """A change to the model. With `options`, `text` has an `{action}` field that names them."""

    text: str
    options: dict[str, Any] = field(default_factory=dict)


def format_remedy(suggestion: Suggestion, accepts_fit_options: bool) -> Remedy:
    """Format `suggestion` for `fit` if `accepts_fit_options`, else for a hand-written model."""
    options = dict(suggestion.options)
    if not options:
        return Remedy(suggestion.text)
    if not accepts_fit_options:
        return Remedy(suggestion.text.format(action=_format_model_change(options)))
    description = suggestion.text.format(action=f"pass {_format_keywords(options)}")
    if censoring := options.get("censored"):
        options["censored"] = np.array(["none", "right", "left"], object)[censoring.sides]
    if isinstance(rounding := options.get("resolution"), Rounding):
        options["resolution"] = rounding.resolutions
    return Remedy(description, options)


def replace_remedies(report: ProprietyReport, remedies: Sequence[Remedy]) -> ProprietyReport:
    """Replace the remedies of `report`, and their list at the end of its `reason`."""
    cause = report.reason.removesuffix(_format_list(report.remedies))
    return replace(report, reason=cause + _format_list(remedies), remedies=tuple(remedies))


def adapt_remedies(
    report: ProprietyReport,
    prior: Prior,
    call_options: Mapping[str, Any],
    kept_mask: BoolArray | None,
    has_transformed_response: bool,
) -> ProprietyReport:
    """Make the remedies of `report` valid for the call that had `call_options` and `prior`.

    Per-row options are expanded to the caller's rows, of which `kept_mask` marks the fitted ones.
    """
    remedies = []
    for remedy in report.remedies:
        if has_transformed_response and "resolution" in remedy.options:
            continue
        description, options = remedy.description, dict(remedy.options)
        for name, values in remedy.options.items():
            if kept_mask is not None and isinstance(values, np.ndarray):
                # Missing values, since a row may have been dropped for this very option.
                options[name] = np.full(len(kept_mask), np.nan, values.dtype)
                options[name][kept_mask] = values
        if defaults := _find_conflicts(options, prior, call_options):
            description += f" Omit {' and '.join(f'`{name}`' for name in defaults)}."
        if "event" in defaults:
            description += ' Its equivalent is censored=np.where(event, "none", "right").'
        remedies.append(Remedy(description, options | defaults))
    return replace_remedies(report, remedies)


def _find_conflicts(
    options: Mapping[str, Any], prior: Prior, call_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Find the keywords of `call_options` that `options` rules out, with their defaults."""
    defaults: dict[str, Any] = {}
    if "censored" in options and call_options.get("event") is not None:
        defaults["event"] = None
    if "nu" in options and call_options.get("nu") is None:  # ν was fixed by a prior.
        defaults["prior"] = "independence"
    if "family" in options:
        if call_options.get("nu_min", "auto") not in ("auto", 0):
            defaults["nu_min"] = "auto"
        if call_options.get("nu") is not None:
            defaults["nu"] = None
        elif not isinstance(prior, Independence | JeffreysRule):
            defaults["prior"] = "independence"
    return defaults


def _format_list(remedies: Sequence[Remedy]) -> str:
    return "".join(f"\n- {remedy.description}" for remedy in remedies)


def _format_model_change(options: Mapping[str, Any]) -> str:
    """Describe `options` as an edit to a hand-written PyMC model."""
    match options:
        case {"nu_min": bound, **others} if not others:
            return f"put lower={bound:g} on its prior, with jt.IndependenceJeffreys or pm.Truncated"
        case {"nu": nu, **others} if not others:
            return f"set nu={nu:g} in the likelihood"
        case {"family": _, **others} if not others:
            return "use pm.Normal as the likelihood"
        case {"sigma": None, **others}:
            bound = others.get("nu_min", others.get("nu"))
            return "give all observations the same σ" + _format_nu_clause(bound)
    builder = "jt.normal_regression" if "family" in options else "jt.student_t_regression"
    keywords = {k: v for k, v in options.items() if k not in ("family", "nu", "nu_min")}
    bound = options.get("nu_min", options.get("nu"))
    return (
        f"build the model with {builder} and {_format_keywords(keywords)}{_format_nu_clause(bound)}"
    )


def _format_nu_clause(bound: float | None) -> str:
    return f", keeping ν at or above {bound:g}" if bound else ""


def _format_keywords(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_format_value(name, value)}" for name, value in options.items())


def _format_value(name: str, value: Any) -> str:
    """Format the `value` of keyword `name` as Python source, in which y is the response."""
    match value:
        case Censoring():
            source = "censored" if value.extends_existing else '"none"'
            for side, limit in value.limits.items():
                condition = f"y == {repr(limit).removesuffix('.0')}"
                source = f'np.where({condition}, "{_SIDE_NAMES[side]}", {source})'
            return source
        case Rounding():
            return f"np.where({name} > 0, {name}, {value.step:.6g})"
        case None:
            return "None"
        case str():
            return f'"{value}"'
    return f"{value:.6g}"
