"""Kernels, factors, Tucker contraction and observation operators."""
