"""Sends the interpreter's events to the binding's `CodePath`, which notes the way that a run takes through its code."""

import gc
import os
import sys
import threading

import torch

from .. import _C
from . import bytecode, monitor

_EVENTS = [getattr(sys.monitoring.events, name) for name in ("PY_START", "BRANCH", "CALL", "RAISE")]

_threads: list[int] = []
_lock = threading.RLock()
_tool: int | None = None
_collecting = False


class Tracking:
    """Events arrive from its making until `stop`, unless other tools have taken every id."""

    # What these reach depends on their arguments, and not only on the path.
    accessors = (getattr, hasattr, setattr, delattr, vars, dir)

    @staticmethod
    def name_given(offset: int) -> str | None:
        """The name that the calling frame is about to give to an accessor, where that can be seen."""
        return bytecode.string_argument(sys._getframe(1), offset, 1)

    def __init__(self) -> None:
        global _tool, _collecting
        with _lock:
            if _tool is None and (_tool := monitor.take_tool(dict.fromkeys(_EVENTS, _C.note_step))) is not None:
                # The finalisers that a collection runs would look like steps of the model's own.
                _collecting = gc.isenabled()
                gc.disable()
            _threads.append(threading.get_ident())
        # TorchScript's executor would rewrite its graphs into kernels that the recorder cannot see.
        self._unoptimised = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        self._unoptimised.__enter__()

    def announce(self) -> None:
        """Gives an event even where the original is compiled code."""

    def stop(self) -> None:
        self._unoptimised.__exit__(None, None, None)
        with _lock:
            _threads.remove(threading.get_ident())
            _release_if_idle()


def _release_if_idle() -> None:
    global _tool
    if _tool is not None and not _threads:
        monitor.free_tool(_tool)
        _tool = None
        if _collecting:
            gc.enable()


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    _threads[:] = [thread for thread in _threads if thread == threading.get_ident()]
    _release_if_idle()


os.register_at_fork(after_in_child=_forget_other_threads)
