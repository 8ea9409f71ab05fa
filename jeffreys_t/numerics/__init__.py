"""Formulas on plain arrays: no frames, no PyMC."""
