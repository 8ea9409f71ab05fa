"""Several fits side by side, as a table of text for a paper."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from jeffreys_t.fitted_model import FittedModel
from jeffreys_t.results.formatting import count_censored_rows, count_levels
from jeffreys_t.stats.comparison import compute_comparable_loo
from jeffreys_t.stats.expressions import ParameterLabels
from jeffreys_t.stats.r_squared import compute_r2
from jeffreys_t.stats.summary import summarize_posterior
from jeffreys_t.utils.progress import track_progress
from jeffreys_t.utils.validation import check_count

_FIXED_NOTATION_EXPONENTS = range(-4, 7)
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)
# A bracket needs no escape unless it starts a link, and an underscore within a word none at all.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class RegressionTable(pd.DataFrame):
    """A DataFrame of text, whose `to_latex` and `to_markdown` escape every label and value."""

    @property
    def _constructor(self) -> type[RegressionTable]:
        return RegressionTable

    def to_latex(self, buf: Any = None, *, escape: bool = True, **options: Any) -> str | None:
        """As `DataFrame.to_latex`, but with LaTeX's special characters escaped by default."""
        table = self._map_text(_escape_latex) if escape else pd.DataFrame(self)
        return table.to_latex(buf, escape=False, **options)

    def to_markdown(self) -> str:
        """Return a pipe table, with Markdown's and HTML's special characters escaped."""
        table = self._map_text(_escape_markdown)
        rows = [["", *table.columns], *table.itertuples(name=None)]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(
            f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows
        )

    def _map_text(self, escape: Callable[[str], str]) -> pd.DataFrame:
        def convert_value(value: Any) -> str:
            return escape(" ".join(str(value).split()))

        table = pd.DataFrame(self).map(convert_value)
        return table.rename(index=convert_value, columns=convert_value)


@track_progress("Summarizing")
def build_table(
    fits: Mapping[Any, FittedModel] | Iterable[FittedModel],
    ci_prob: float = 0.95,
    digits: int = 2,
    *,
    elpd: bool = False,
) -> RegressionTable:
    """Tabulate fits side by side, with a cell "median [lower, upper]" for each parameter.

    Parameters
    ----------
    fits
        Fits by name, or a list of fits, which are named (1), (2), … They may differ in anything.
    ci_prob
        The probability of the equal-tailed credible intervals.
    digits
        The significant digits of the distance from the median to the nearer limit. The three
        numbers of a cell are rounded to that decimal place.
    elpd
        Whether to add a row with the elpd and its standard error. Fits that `jt.compare` accepts
        together have its values, Jacobian included. Any other has that of `Fit.loo`.

    Returns
    -------
    DataFrame
        Text, with a column for each fit. The rows are the coefficients, the other parameters, R²,
        the response, the error family, and the numbers of observations, of censored rows and of
        each grouping factor's levels. Its `to_latex` and `to_markdown` methods escape special
        characters, so that names appear as they are.
    """
    check_count("digits", digits, 1)
    if isinstance(fits, Iterable) and not isinstance(fits, Mapping):
        fits = {f"({k})": fit for k, fit in enumerate(fits, 1)}
    if not (
        isinstance(fits, Mapping)
        and fits
        and all(isinstance(fit, FittedModel) for fit in fits.values())
    ):
        raise TypeError('Pass a list of fits, or fits by name: build_table({"t": a, "normal": b}).')
    loo = compute_comparable_loo(fits) if elpd else {}
    columns = [_format_sections(fit, ci_prob, digits, loo.get(name)) for name, fit in fits.items()]
    # Concatenated by position, because a term may have the label of another section's row.
    sections = [pd.DataFrame(list(section)).T for section in zip(*columns, strict=True)]
    names = pd.Index(list(fits), tupleize_cols=False)
    return RegressionTable(pd.concat(sections).fillna("").set_axis(names, axis=1))


def _format_sections(
    fit: FittedModel, ci_prob: float, digits: int, loo: Any
) -> list[dict[str, str]]:
    """Return the cells of the coefficients, the other parameters, the statistics and the counts."""
    summary = summarize_posterior(fit, ci_prob)[["median", "lower", "upper"]]
    cells = {label: _format_estimate(*row, digits=digits) for label, *row in summary.itertuples()}
    others = {label: cells.pop(label) for label in ParameterLabels.from_spec(fit.spec).auxiliary}
    statistics = {"R-squared": _format_estimate(*compute_r2(fit, ci_prob), digits=digits)}
    if loo is not None:
        statistics["elpd (SE)"] = f"{loo.elpd:z.1f} ({loo.se:.1f})"
    statistics |= {
        "Response": fit.regression.design.response,
        "Errors": fit.spec.family.title,
        "Observations": str(fit.observations.n),
    }
    censored = {kind.capitalize(): str(count) for kind, count in count_censored_rows(fit).items()}
    levels = {f"Levels of {factor}": str(count) for factor, count in count_levels(fit).items()}
    return [cells, others, statistics, censored, levels]


def _format_estimate(median: float, lower: float, upper: float, *, digits: int) -> str:
    distance = min(median - lower, upper - median) or upper - lower or 1.0
    exponent = math.floor(math.log10(distance))
    decimals = digits - 1 - exponent

    def format_number(value: float) -> str:
        if exponent in _FIXED_NOTATION_EXPONENTS and abs(value) < 1e9 * distance:
            return f"{round(value, decimals):z.{max(decimals, 0)}f}"
        magnitude = math.floor(math.log10(abs(value) or distance))
        return f"{value:z.{min(max(magnitude + decimals, 0), 15)}e}"

    return f"{format_number(median)} [{format_number(lower)}, {format_number(upper)}]"


def _escape_latex(text: str) -> str:
    # After the line break that ends a row, LaTeX would read a leading [ or * as its option.
    return "{}" * text.startswith(("[", "*")) + text.translate(_LATEX_ESCAPES)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text).translate(_HTML_ESCAPES)
