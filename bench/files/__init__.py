"""Saving, loading and refusing files."""
