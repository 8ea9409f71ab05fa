"""Gibbs sampling with tempering, for posteriors on which NUTS fails."""
