"""What `kiln.compile` returns, and the host that joins it to its original and to the engine."""

from . import swapping  # noqa: F401  Importing it puts its hook in place.
