"""Plots of a fit. Each function draws on matplotlib axes, new by default, and returns them."""
