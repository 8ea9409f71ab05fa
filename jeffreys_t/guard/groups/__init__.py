"""The propriety rule for models with group effects. docs/group-theory.md derives it."""

from jeffreys_t.guard.groups.rule import RULE, assess_scale_priors

__all__ = ["RULE", "assess_scale_priors"]
