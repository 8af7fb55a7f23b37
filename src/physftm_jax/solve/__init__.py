"""Conjugate gradients, priors and the core solve."""
