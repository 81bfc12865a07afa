"""Why a run cannot stand for later ones."""

from . import monitor
from .location import users_line
from .undo import Undo


class Refusal:
    def __init__(self, undo: Undo | None) -> None:
        self._undo = undo
        self.reason = ""
        self.abandoned = False
        # Set once the run has read a clock. Followed calls need to know each place where it does.
        self.watches_to_the_end = False

    def give(self, reason: str, abandons: bool = False) -> None:
        """The first reason stands, with the user's line."""
        self.reason = self.reason or f"{reason} ({users_line()})"
        # What was read up to here decides that the run gets here, so the rest is watched only to be put back.
        if not self._undo and not self.watches_to_the_end:
            monitor.stop()
        elif abandons:
            self.abandon()

    def abandon(self) -> None:
        """Ends a revocable run before it does what could not be taken back. Its clean-up then runs undisturbed."""
        if self._undo and not self.abandoned and not self._undo.awaits_lazy_layers():
            self.abandoned = True
            raise monitor.Abandoned
