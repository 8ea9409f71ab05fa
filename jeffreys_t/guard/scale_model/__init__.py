"""The propriety rule for log σ = Wγ. docs/scale-propriety.md derives its conditions."""
