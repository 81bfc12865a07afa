"""The lock that a run takes. A compiled call takes it too, since another thread may change weights under it."""

import collections
import threading
from types import FrameType
from typing import Any

from .. import _C
from . import bytecode
from .location import users_line
from .reads import Reads

_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
# Whatever passes work or a result between threads calls one of these.
HAND_OVERS = frozenset({threading.Condition.wait.__code__, threading.Condition.notify.__code__})


class Locks:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        # The user's line at which the run first met each lock.
        self._lines: dict[object, str] = {}
        self._depths = collections.Counter[object]()
        self._polled: set[object] = set()
        self._released: set[object] = set()
        # The state under the lock was not the one from before the run, though it may be so again afterwards.
        self.saw_other_state = False

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: object) -> None:
        """Takes a call of compiled code in `_thread`. A `with` statement may show only its `__exit__`."""
        lock = getattr(function, "__self__", first_argument)
        if type(lock) not in _LOCK_TYPES:
            return
        name = function.__name__
        if name == "__enter__" or (name.startswith("acquire") and not bytecode.has_arguments(frame, offset)):
            self._depths[lock] += 1
        elif name == "__exit__" or name.startswith("release"):
            self._depths[lock] -= name != "__exit__" or self._depths[lock] > 0
            if self._reads.has_reached(lock) and not self.saw_other_state and lock not in self._released:
                self._released.add(lock)
                self.saw_other_state = bool(_C.failing_checks([check for check, _ in self._reads.finish()]))
        else:
            self._polled.add(lock)
        self._lines.setdefault(lock, users_line())

    def shared(self) -> list[object]:
        """Those that another thread could take, unlike a lock that the run made for itself."""
        return list(filter(self._reads.has_reached, self._lines))

    def refusal(self) -> str:
        """Why no plan can stand for the run's use of locks, or nothing."""
        for count, lock in enumerate(self.shared()):
            if lock in self._polled:
                return f"it asks whether a lock is free ({self._lines[lock]})"
            if self._depths[lock]:
                return f"it does not both take and release a lock ({self._lines[lock]})"
            if count:
                # Holding them all at once could deadlock where the original does not.
                return f"it takes more than one lock ({self._lines[lock]})"
        return ""
