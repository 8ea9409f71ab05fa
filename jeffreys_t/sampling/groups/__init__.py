"""NUTS for models with group effects, under a transport map that adapts to each level."""
