"""What `kiln.compile` returns, and the host that joins it to its original and to the engine."""

from . import resizing, swapping  # noqa: F401  Importing them puts their hooks in place.
