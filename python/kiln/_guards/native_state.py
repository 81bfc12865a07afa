"""The state that an object keeps in compiled code, and gives out through attributes or operators and not by a call."""

import functools
import operator
import types
from typing import NamedTuple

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
    if cls.__hash__ not in (None, object.__hash__):  # type: ignore[comparison-overlap]
        return NativeState()
    members = {
        name: member
        for base in cls.__mro__
        if "__slots__" not in vars(base) and not purity.is_known_class(base)
        for name, member in vars(base).items()
    }
    attributes = frozenset(name for name, member in members.items() if _is_getter(member) and name[:2] != "__")
    has_operators = any(purity.is_native_method(members[name]) for name in members.keys() & _OPERATORS)
    return NativeState(attributes, has_operators or "hexdigest" in members)  # A running hash is as opaque.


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
