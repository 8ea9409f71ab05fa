"""Formatting that the messages of every layer share."""

from collections.abc import Iterable
from difflib import get_close_matches
from keyword import iskeyword
from typing import Any

import numpy as np

from jeffreys_t.utils.typing import BoolArray, IndexArray

_MAX_LISTED_ITEMS = 10


def format_list(items: Iterable[Any], max_count: int = _MAX_LISTED_ITEMS) -> str:
    """Join the first `items` with commas, and count the remainder."""
    items = list(items)
    shown = ", ".join(str(item) for item in items[:max_count])
    return shown if len(items) <= max_count else f"{shown} and {len(items) - max_count:,} more"


def format_rows(labels: Any, rows: IndexArray | BoolArray) -> str:
    """Format the `labels` of `rows`, as in "rows 3, 7 and 12 more"."""
    positions = np.flatnonzero(rows) if rows.dtype == bool else rows
    listed = labels[positions[:_MAX_LISTED_ITEMS]].tolist()
    omitted_count = len(positions) - len(listed)
    suffix = f" and {omitted_count:,} more" if omitted_count else ""
    return f"row{'s' * (len(positions) > 1)} {format_list(listed)}{suffix}"


def quote_name(name: str) -> str:
    """Return the column `name` as a formula must spell it."""
    return name if name.isidentifier() and not iskeyword(name) else f"`{name}`"


def suggest_name(query: Any, candidates: Iterable[Any]) -> str:
    """Return a sentence that suggests the closest of `candidates`, or "" if none is close."""
    names_by_casefold = {str(name).casefold(): name for name in candidates}
    nearest = get_close_matches(str(query).casefold(), names_by_casefold, n=1)
    return f" Did you mean {names_by_casefold[nearest[0]]!r}?" if nearest else ""
