"""The default samplers: NUTS on a compiled, reparameterized density, and its fallbacks."""
