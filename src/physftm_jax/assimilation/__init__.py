"""Reconstructing with an equation."""
