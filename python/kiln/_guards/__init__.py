"""Finds out what Python state a run of the original depends on, and whether it has effects that a plan would lose."""
