"""The search for posterior modes, and the Laplace approximation at each."""
