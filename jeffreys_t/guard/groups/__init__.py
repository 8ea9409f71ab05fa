"""The propriety rule for models with group effects. docs/group-theory.md derives it."""
