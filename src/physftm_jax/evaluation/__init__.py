"""Protocols, metrics and physical diagnostics."""
