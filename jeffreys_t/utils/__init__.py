"""Utilities that are independent of regression."""
