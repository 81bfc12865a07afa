"""Models whose sizes vary, or that are very deep."""
