"""What takes the place of an attribute that means nothing in another process, or that cannot be pickled."""

import collections
import concurrent.futures
import io
import multiprocessing.connection
import multiprocessing.context
import multiprocessing.process
import multiprocessing.synchronize
import queue
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .._errors import Error
from .._guards.namespace import held_by

_LOCKS: dict[type, str] = {
    type(threading.Lock()): "Lock",
    type(threading.RLock()): "RLock",
    threading.Condition: "Condition",
    threading.local: "local",
}
_PROCESS_LOCKS: dict[type, str] = {multiprocessing.synchronize.Lock: "Lock", multiprocessing.synchronize.RLock: "RLock"}
# Some of these would pickle, as a file's text or a process's id, and the copy would then pass for the real thing.
_LOCAL_TO_PROCESS = (
    io.TextIOWrapper,
    tempfile._TemporaryFileWrapper,
    subprocess.Popen,
    threading.Thread,
    queue.Queue,
    multiprocessing.process.BaseProcess,
    concurrent.futures.Executor,
)


class LeftOut:
    """Raises on any use, naming the attribute that it stands for."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._name = "?"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error(
            f"kiln: `{self._name}` was a {self._kind}, which cannot be pickled, so it was left out when the model was "
            "saved. Assign a new one before using it."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __bool__ = __len__ = __iter__ = __next__ = __contains__ = _refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = _refuse

    def __repr__(self) -> str:
        return f"<{self._name}: a {self._kind} that was left out when the model was saved>"


def fresh_lock(name: str, across_processes: bool) -> Any:
    return getattr(multiprocessing if across_processes else threading, name)()


def is_spawning() -> bool:
    """Whether this pickle goes to a child that is being started, which can inherit pipes and semaphores."""
    return multiprocessing.context.get_spawning_popen() is not None


def is_lock(value: object) -> bool:
    return type(value) in _LOCKS or type(value) in _PROCESS_LOCKS


def is_local_to_process(value: object) -> bool:
    if issubclass(type(value), multiprocessing.connection.Connection):
        return not is_spawning()
    return (type(value) in _LOCKS or issubclass(type(value), _LOCAL_TO_PROCESS)) and not (
        value is sys.stdout or value is sys.stderr
    )


def replacement(value: object) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """How to build what takes the place of `value` after a load."""
    cls = type(value)
    if is_lock(value):
        return fresh_lock, ((_LOCKS | _PROCESS_LOCKS)[cls], cls in _PROCESS_LOCKS)
    return LeftOut, (cls.__name__,)


def stand_in_for_copy(value: object) -> object:
    """A copy stays in this process, so it can share what cannot be copied. It gets locks of its own."""
    build, arguments = replacement(value)
    return build(*arguments) if is_lock(value) else value


def names_of(parts: list[Any], root: object) -> list[str]:
    """The shortest path of attributes from `root` to each of `parts`."""
    wanted = {id(part) for part in parts}
    paths = {id(root): ""}
    pending = collections.deque([root])
    while pending and wanted:
        holder = pending.popleft()
        for step, value in _members(holder):
            if id(value) not in paths:
                paths[id(value)] = paths[id(holder)] + step
                if id(value) in wanted:
                    wanted.remove(id(value))
                else:
                    pending.append(value)
    return [paths.get(id(part), "").lstrip(".") or f"<{type(part).__name__}>" for part in parts]


def _members(holder: Any) -> Iterator[tuple[str, Any]]:
    """Each with the text that leads to it. Unlike a model's state, a pickle takes in the globals of its functions."""
    cls = type(holder)
    if cls is types.MethodType:
        yield from (("", holder.__self__), ("", holder.__func__))
    members = held_by(holder)
    if cls is types.FunctionType:
        members |= {name: holder.__globals__[name] for name in holder.__globals__.keys() & holder.__code__.co_names}
    is_indexed = issubclass(cls, dict | list | tuple | collections.deque)
    if not is_indexed and isinstance(members.get("_modules"), dict):
        members |= members.pop("_modules")
    yield from ((f"[{key!r}]" if is_indexed else f".{key}", value) for key, value in members.items())
