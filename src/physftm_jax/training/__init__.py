"""Losses, and the `init` and `step` functions of both training stages."""
