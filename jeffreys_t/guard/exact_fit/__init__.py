"""Bounds on the number of observations that one hyperplane fits exactly."""
