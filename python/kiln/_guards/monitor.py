"""Delivers the interpreter's events to the listener of the thread on which they happen."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Mapping
from threading import get_ident
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, Protocol

NO_ARGUMENT = sys.monitoring.MISSING

_EVENTS = sys.monitoring.events
# The ids that Python reserves for debuggers, coverage and profilers come last.
_TOOL_IDS = (4, 3, 5, 2, 1, 0)


class Abandoned(BaseException):
    """Ends the watched run from within. The model's own `except Exception` lets it pass."""


class Listener(Protocol):
    # While this frame runs, only the starts of functions are delivered.
    quiet_frame: FrameType | None
    # What to do when each of these frames is left, given its result.
    exits: dict[FrameType, Callable[[object], None]]

    def on_start(self, frame: FrameType) -> None: ...
    def on_call(self, frame: FrameType, offset: int, function: object, first_argument: object) -> None: ...
    def on_raise(self, error: BaseException) -> None: ...
    def on_error(self, error: Exception) -> None:
        """Takes what the listener itself raised, which would otherwise be raised inside the watched code."""


class _Appointment(NamedTuple):
    frame: FrameType
    offset: int
    action: Callable[[FrameType], None]


_listeners: dict[int, Listener] = {}
_appointments: dict[int, _Appointment] = {}
_lock = threading.RLock()
_tool: int | None = None
_collecting = False


def _on_start(code: CodeType, offset: int) -> None:
    if listener := _listeners.get(get_ident()):
        try:
            listener.on_start(sys._getframe(1))
        except Exception as error:
            listener.on_error(error)


def _on_call(code: CodeType, offset: int, function: object, first_argument: object) -> None:
    if type(function) is not FunctionType and (listener := _listeners.get(get_ident())) and not listener.quiet_frame:
        try:
            listener.on_call(sys._getframe(1), offset, function, first_argument)
        except Exception as error:
            listener.on_error(error)


def _on_leave(code: CodeType, offset: int, result: object) -> None:
    if (listener := _listeners.get(get_ident())) and (action := listener.exits.pop(sys._getframe(1), None)):
        try:
            action(result)
        except Exception as error:
            listener.on_error(error)


def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    if listener := _listeners.get(get_ident()):
        listener.on_raise(error)


def _on_instruction(code: CodeType, offset: int) -> None:
    due = _appointments.get(get_ident())
    if due and due.offset == offset and due.frame is sys._getframe(1):
        _cancel_appointment(get_ident())
        due.action(due.frame)


_CALLBACKS = {
    _EVENTS.PY_START: _on_start,
    _EVENTS.CALL: _on_call,
    _EVENTS.PY_RETURN: _on_leave,
    _EVENTS.PY_YIELD: _on_leave,
    _EVENTS.PY_UNWIND: _on_leave,
    _EVENTS.RAISE: _on_raise,
}


def take_tool(callbacks: Mapping[int, Any]) -> int | None:
    """Starts to send each event to its callback, under the id that it returns. None where other tools have every id."""
    with _lock:
        tool = next((tool for tool in _TOOL_IDS if sys.monitoring.get_tool(tool) is None), None)
        if tool is not None:
            sys.monitoring.use_tool_id(tool, "kiln")
            for event, callback in callbacks.items():
                sys.monitoring.register_callback(tool, event, callback)
            sys.monitoring.set_events(tool, sum(callbacks))
            # Events that an earlier tool with this id disabled would stay so.
            sys.monitoring.restart_events()
        return tool


def free_tool(tool: int) -> None:
    sys.monitoring.set_events(tool, 0)
    sys.monitoring.free_tool_id(tool)


def listen(listener: Listener) -> None:
    """Starts to deliver this thread's events, unless other tools have taken every id."""
    global _tool, _collecting
    with _lock:
        if _tool is None:
            _tool = take_tool(_CALLBACKS)
            if _tool is None:
                return
            sys.monitoring.register_callback(_tool, _EVENTS.INSTRUCTION, _on_instruction)
            # The finalisers that a collection runs would look like the model's own doing.
            _collecting = gc.isenabled()
            gc.disable()
        _listeners[get_ident()] = listener


def before_instruction(frame: FrameType, offset: int, action: Callable[[FrameType], None]) -> None:
    """Calls `action` once, when `frame` gets to `offset`, provided that this thread's listener is still there."""
    with _lock:
        _cancel_appointment(get_ident())
        if _tool is not None:
            _appointments[get_ident()] = _Appointment(frame, offset, action)
            sys.monitoring.set_local_events(_tool, frame.f_code, _EVENTS.INSTRUCTION)


def _cancel_appointment(thread: int) -> None:
    with _lock:
        if (cancelled := _appointments.pop(thread, None)) and _tool is not None:
            code = cancelled.frame.f_code
            if all(other.frame.f_code is not code for other in _appointments.values()):
                sys.monitoring.set_local_events(_tool, code, 0)


def stop() -> None:
    with _lock:
        _cancel_appointment(get_ident())
        _listeners.pop(get_ident(), None)
        _release_if_idle()


def _release_if_idle() -> None:
    global _tool
    if _tool is not None and not _listeners:
        free_tool(_tool)
        _tool = None
        if _collecting:
            gc.enable()


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    for thread in _listeners.keys() - {get_ident()}:
        _cancel_appointment(thread)
        del _listeners[thread]
    _release_if_idle()


os.register_at_fork(after_in_child=_forget_other_threads)
