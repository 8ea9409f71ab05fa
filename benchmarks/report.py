"""Markdown formatting of result tables."""

from pathlib import Path

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def format_number(x):
    """Format `x` with at least three significant digits, or as a dash if it is NaN."""
    if isinstance(x, str):
        return x
    return "–" if np.isnan(x) else f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}"


def format_markdown(table):
    rows = [["", *map(str, table.columns)], ["---"] + ["--:"] * table.shape[1]]
    rows += [[str(name), *map(format_number, row)] for name, *row in table.itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
