"""Statistics of a fitted model, one module for each."""
