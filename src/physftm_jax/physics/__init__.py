"""Equations, stencils and time stepping."""
