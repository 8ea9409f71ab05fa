"""Rank and sign tests of a fit's assumptions, each with a remedy."""

from jeffreys_t.stats.assumptions.table import check_assumptions

__all__ = ["check_assumptions"]
