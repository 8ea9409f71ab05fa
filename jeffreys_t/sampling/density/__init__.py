"""The compiled log posterior and its gradient."""
