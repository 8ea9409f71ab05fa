"""Plots of a fit. Each function draws on matplotlib axes, new by default, and returns them."""

from jeffreys_t.plots.coefficients import plot_coefficients

__all__ = ["plot_coefficients"]
