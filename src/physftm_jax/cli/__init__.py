"""Flags, messages and progress bars."""
