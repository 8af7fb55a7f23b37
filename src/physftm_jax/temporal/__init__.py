"""Cores between the frames that have observations."""
