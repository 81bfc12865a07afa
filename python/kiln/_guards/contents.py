"""How the contents of each kind of container are guarded, and put back."""

import array
import collections
import contextvars
import functools
import gc
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

from . import checks
from .checks import MISSING, Check

_HOLDERS: tuple[type, ...] = (
    types.MethodType,
    types.MethodWrapperType,
    types.BuiltinFunctionType,
    types.MappingProxyType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
    slice,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)


def contents_of(value: Any) -> tuple[list[Check], Iterable[object]] | None:
    """The checks that `value` keeps its contents, and the objects in it. None where it is no container.

    The entries of a dict are left to the caller, which knows what their keys mean.
    """
    cls = type(value)
    if issubclass(cls, list):
        items = tuple(list.__iter__(value))
        return [checks.Items(value, items)], items
    if issubclass(cls, tuple | frozenset):
        return [], tuple.__iter__(value) if issubclass(cls, tuple) else value
    if issubclass(cls, weakref.ref):
        return [], [weakref.ref.__call__(value)]
    if issubclass(cls, _HOLDERS):
        return [], [held for held in gc.get_referents(value) if not isinstance(held, types.ModuleType)]
    if issubclass(cls, collections.defaultdict):
        return [], [value.default_factory]
    if issubclass(cls, collections.OrderedDict) and dict.__len__(value) > 1:
        # `move_to_end` leaves the underlying dict as it was.
        probe = checks.probe(
            functools.partial(tuple, collections.OrderedDict.keys(value)), functools.partial(_reorder, value)
        )
    elif issubclass(cls, dict):
        return [], []
    elif issubclass(cls, set | collections.deque):
        probe = checks.probe(functools.partial(tuple, value), functools.partial(_refill, value))
        probe = probe._replace(empty_set=value if cls is set and not value else None)
    elif cls is contextvars.ContextVar:
        probe = checks.probe(
            functools.partial(value.get, MISSING), lambda old: old is MISSING or value.set(old), ambient=True
        )
    elif cls.__module__ == "numpy" and cls.__name__ == "ndarray" and value.dtype == object:
        probe = checks.probe(lambda: tuple(value.flat), functools.partial(_refill_array, value))
    elif hasattr(cls, "__buffer__") and (cls.__module__ != "numpy" or hasattr(cls, "__setitem__")):
        probe = checks.probe(functools.partial(_read_memory, value), functools.partial(_write_memory, value))
    else:
        return None
    return [probe], [probe.expected]


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _refill_array(array: Any, items: tuple[Any, ...]) -> None:
    for position, item in enumerate(items):
        array.flat[position] = item


def _reorder(mapping: collections.OrderedDict[Any, Any], keys: tuple[Any, ...]) -> None:
    for key in keys:
        collections.OrderedDict.move_to_end(mapping, key)


def _read_memory(value: Any) -> object:
    try:
        with memoryview(value) as view:
            return view.format, view.shape, view.tobytes()
    except (ValueError, TypeError):  # NumPy has no buffer format for dates, and a closed map has no memory.
        return repr(value)


def _write_memory(value: Any, contents: Any) -> None:
    """Takes what `_read_memory` gave. A field of objects holds references, which cannot be written so."""
    if isinstance(contents, str) or "O" in contents[0]:
        return
    data = contents[-1]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        value.flat = numpy.frombuffer(data, value.dtype)
    elif isinstance(value, bytearray | array.array):
        value[:] = data if isinstance(value, bytearray) else array.array(value.typecode, data)
    else:
        memoryview(value).cast("B")[:] = data
