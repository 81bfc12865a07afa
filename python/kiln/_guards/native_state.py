"""The state that an object keeps in compiled code, and gives out through attributes or operators and not by a call."""

import array
import functools
import operator
import sys
import types
from typing import Any, NamedTuple

from . import purity

_OPERATORS = frozenset(
    {f"__{name}__" for name in "len iter bool int float radd rsub rmul rtruediv rmatmul".split()}
    | {name for name in vars(operator) if name.startswith("__") and callable(getattr(operator, name))}
) - {"__call__"}


class NativeState(NamedTuple):
    attributes: frozenset[str] = frozenset()
    has_operators: bool = False


@functools.lru_cache(maxsize=1024)
def native_state_of(cls: type) -> NativeState:
    # By Python's convention, what is hashed by its value never changes.
    if cls.__hash__ not in (None, object.__hash__):
        return NativeState()
    members = {
        name: member
        for base in cls.__mro__
        if "__slots__" not in vars(base) and not purity.is_known_class(base)
        for name, member in vars(base).items()
    }
    attributes = frozenset(name for name, member in members.items() if _is_getter(member) and name[:2] != "__")
    is_running_hash = "hexdigest" in members
    return NativeState(
        attributes,
        is_running_hash or any(purity.is_native_method(members[name]) for name in members.keys() & _OPERATORS),
    )


def _is_getter(member: object) -> bool:
    if isinstance(member, property):
        return purity.is_native_method(member.fget)
    return type(member) in (types.GetSetDescriptorType, types.MemberDescriptorType)


def frozen(value: object) -> object:
    """Compiled code gives a new list or dict for each read, so only their contents can be compared."""
    if isinstance(value, list | tuple | dict):
        return tuple(map(frozen, value.items() if isinstance(value, dict) else value))
    return value


def read_attribute(owner: object, name: str) -> object:
    return frozen(getattr(owner, name))


def read_memory(value: Any) -> object:
    try:
        with memoryview(value) as view:
            return view.format, view.shape, view.tobytes()
    except (ValueError, TypeError):  # NumPy has no buffer format for dates, and a closed map has no memory.
        return repr(value)


def write_memory(value: Any, contents: Any) -> None:
    """Takes what `read_memory` gave. A field of objects holds references, which cannot be written so."""
    if isinstance(contents, str) or "O" in contents[0]:
        return
    data = contents[-1]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        value.flat = numpy.frombuffer(data, value.dtype)
    elif isinstance(value, bytearray | array.array):
        value[:] = data if isinstance(value, bytearray) else array.array(value.typecode, data)  # type: ignore[call-overload]
    else:
        memoryview(value).cast("B")[:] = data
