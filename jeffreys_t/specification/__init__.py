"""What defines a posterior: the observations, the error family and the prior."""
