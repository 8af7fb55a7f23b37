"""Observation sources: gridded data and points, joined and matched to a model."""
