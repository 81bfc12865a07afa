"""The lock that a run takes. A compiled call takes it too, since another thread may change weights under it."""

import threading
from types import FrameType
from typing import Any

from . import bytecode
from .reads import Reads

_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
# Whatever passes work or a result between threads calls one of these.
HAND_OVERS = frozenset({threading.Condition.wait.__code__, threading.Condition.notify.__code__})


class Locks:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self.taken: Any = None

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: object) -> str:
        """Takes a call of compiled code in `_thread`. Returns why no plan can stand for it, or nothing."""
        lock = getattr(function, "__self__", first_argument)
        if type(lock) not in _LOCK_TYPES or not self._reads.has_reached(lock):
            return ""
        name = function.__name__
        if name.startswith("locked") or (name.startswith("acquire") and bytecode.has_arguments(frame, offset)):
            return "it asks whether a lock is free"
        if self.taken is not None and lock is not self.taken:
            # Holding them all at once could deadlock where the original does not.
            return "it takes more than one lock"
        self.taken = lock
        return ""
