"""The guard's public result and exception."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

type Verdict = Literal["proper", "improper", "not refuted", "unknown"]


@dataclass(frozen=True)
class Remedy:
    """One change to a call that the guard refused.

    Attributes
    ----------
    description
        The change, and the condition under which it is appropriate.
    options
        The keywords to add to the call; each replaces a keyword of the same name. Empty if the
        formula, the data or a hand-written model must change.
    """

    description: str
    options: dict[str, Any] = field(default_factory=dict, compare=False)  # May hold arrays.


@dataclass(frozen=True, repr=False)
class ProprietyReport:
    """Whether the posterior is proper, and why.

    Attributes
    ----------
    verdict
        "proper" (proved), "improper" (proved), "not refuted" (a search found no violation), or
        "unknown" (no propriety conditions are known for the model).
    reason
        The explanation of the verdict; for a refusal, also the remedies.
    n_exact
        The number of observations on the exactly fitting hyperplane with the highest ν* found.
    exact_rows, exact_positions
        Those observations, by index label and by position. Empty if there are no ties.
    nu_threshold
        ν*: the posterior is improper if the prior has mass at or below this value.
    nu_min
        The lower bound on ν in effect, or 0.0 for none.
    floor_is_automatic
        Whether `nu_min="auto"` selected a lower bound.
    remedies
        For a refusal, a `Remedy` for each change that resolves it, best first. Otherwise empty.
    violation_count
        The b for which the singularity at ν* decays like σ^(b(ν − ν*)). None if it is not one at
        σ = 0, and in a loaded fit: it is not saved.
    """

    verdict: Verdict
    reason: str
    n_exact: int = 0
    exact_rows: tuple[Any, ...] = ()
    exact_positions: tuple[int, ...] = ()
    nu_threshold: float = 0.0
    nu_min: float = 0.0
    floor_is_automatic: bool = False
    remedies: tuple[Remedy, ...] = ()
    violation_count: float | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        lines = f"{self.verdict.capitalize()}. {self.reason}".splitlines()
        return "\n".join(
            textwrap.fill(line, 100, subsequent_indent="  " * line.startswith("- "))
            for line in lines
        )


class ImproperPosteriorError(ValueError):
    """The posterior is improper. `report` holds the cause and the remedies."""

    def __init__(self, report: ProprietyReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"The posterior is improper. {self.report.reason}"
