"""A set of named variables, of which a run depends on those that its code names."""

import collections
import functools
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .checks import Check, Entries, Probe, select


@dataclass
class Namespace:
    """The attributes of an object, class or module, or the globals of some functions."""

    # The dict itself, or what gathers attributes which lie in none.
    live: "dict[str, Any] | Slots | ThreadValues"
    # The attribute or variable through which it was reached.
    via: str
    # The code may read any name, as through `vars`.
    whole: bool = False
    # The class whose attributes these are, if they are a class's.
    owner: type | None = None
    before: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.before = dict(self.live) if isinstance(self.live, dict) else self.live()

    def checks(self, names: frozenset[str], ignored: frozenset[str]) -> list[Check]:
        """That the variables in `names`, which lacks those in `ignored`, are as they were before the run."""
        keys = ignored if self.whole else names
        expected = select(self.before, keys, self.whole)
        if isinstance(self.live, dict):
            return [Entries(self.live, expected, keys, self.whole, self.owner)]
        if isinstance(self.live, Slots):
            return [self.live.probe(name, expected) for name in select(self.live.members, keys, self.whole)]
        local = self.live
        read = functools.partial(_selected_items, local, keys, self.whole)
        return [Probe(read, tuple(expected.items()), ambient=True, write=lambda _: local.put(self.before))]


@dataclass(frozen=True)
class Slots:
    """Gathers the attributes that an object keeps in slots."""

    owner: object
    members: dict[str, types.MemberDescriptorType]

    def __call__(self) -> dict[str, Any]:
        return slot_values(self.owner, self.members)

    def probe(self, name: str, values: dict[str, Any]) -> Probe:
        """It runs no Python code unless the slot is empty, since every call pays for it."""
        member = self.members[name]
        if name in values:
            read, write = (functools.partial(access, self.owner) for access in (member.__get__, member.__set__))
            return Probe(read, values[name], write=write)
        return Probe(lambda: name in self(), expected=False, write=lambda _: member.__delete__(self.owner))


@dataclass(frozen=True)
class ThreadValues:
    """Gathers what a thread-local object holds for the thread that asks."""

    local: threading.local

    def __call__(self) -> dict[str, Any]:
        return dict(vars(self.local))

    def put(self, values: dict[str, Any]) -> None:
        vars(self.local).clear()
        vars(self.local).update(values)


def _selected_items(gather: Callable[[], dict[str, Any]], keys: frozenset[str], inverted: bool) -> tuple[Any, ...]:
    return tuple(select(gather(), keys, inverted).items())


def instance_dict(value: object) -> dict[str, Any] | None:
    """`vars(value)`, without running the class's own attribute hooks."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


def slots_of(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def slot_values(value: object, slots: dict[str, types.MemberDescriptorType]) -> dict[str, Any]:
    values = {}
    for name, member in slots.items():
        try:
            values[name] = member.__get__(value)
        except AttributeError:
            continue
    return values


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def held_by(holder: Any) -> dict[Any, Any]:
    """What an object holds, by key, position, attribute or variable. Classes and Python modules count as empty."""
    cls = type(holder)
    if issubclass(cls, dict):
        return dict(dict.items(holder))
    if cls is types.MappingProxyType:
        return dict(holder)
    if issubclass(cls, list | tuple | set | frozenset | collections.deque):
        return dict(enumerate(holder))
    if cls in (types.MethodType, types.BuiltinMethodType):
        return {"__self__": holder.__self__}
    if cls is functools.partial:
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if cls is types.FunctionType:
        variables = {name: cell.cell_contents for name, cell in cells_of(holder).items() if cell != types.CellType()}
        return variables | {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
    if issubclass(cls, type | types.ModuleType):
        return {}
    return (instance_dict(holder) or {}) | slot_values(holder, slots_of(cls))
