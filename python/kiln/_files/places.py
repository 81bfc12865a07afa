"""The variables in which a model keeps state from call to call, and tensors of fixed memory to stand in them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _C, _records
from .._guards import checks
from .._guards.changes import Change
from .._guards.checks import MISSING


class Place(NamedTuple):
    """A variable, or all the items of a container. Its value is a tuple, which is empty for an unset variable."""

    variable: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


def places_changed_by(changes: list[Change]) -> dict[object, Place] | None:
    """By something that tells each from the others. None where a change is to no such place."""
    # A container that the run filled and then replaced is a part of its variable's value.
    parts = {id(one) for change in changes for old, _ in change.values.values() for one in _containers_in(old)}
    places: dict[object, Place] = {}
    for change in (change for change in changes if change.holder not in parts):
        check, name = change.check, change.variable
        if isinstance(check, checks.Entries) and check.owner is None:
            if any(isinstance(value, torch.nn.Parameter) for _, value in change.values.values()):
                return None
            for key in change.values:
                read, write = (functools.partial(access, check.mapping, key) for access in (_entry, _set_entry))
                places[change.holder, key] = Place(name, read, write)
        elif isinstance(check, checks.Items):
            write = functools.partial(check.items.__setitem__, slice(None))
            places[change.holder] = Place(name, functools.partial(tuple, check.items), write)
        elif isinstance(check, checks.Cell) and check.expected:
            read, write = (functools.partial(access, check.cell) for access in (_contents, _set_contents))
            places[change.holder] = Place(name, read, write)
        elif isinstance(check, checks.Probe) and isinstance(check.read, functools.partial) and check.write:
            places[tuple(map(id, check.read.args)), name] = Place(name, check.read, check.write)
        else:
            return None
    return places


def _entry(mapping: dict[Any, Any], key: object) -> tuple[Any, ...]:
    value = mapping.get(key, MISSING)
    return () if value is MISSING else (value,)


def _set_entry(mapping: dict[Any, Any], key: object, value: tuple[Any, ...]) -> None:
    mapping.update({key: value[0]}) if value else mapping.pop(key, None)


def _contents(cell: Any) -> tuple[Any, ...]:
    return (cell.cell_contents,)


def _set_contents(cell: Any, value: tuple[Any, ...]) -> None:
    (cell.cell_contents,) = value


def _containers_in(value: Any) -> Iterator[Any]:
    """Those that can be changed."""
    parts = None if isinstance(value, torch.Tensor) else _records.split(value)
    if type(value) in (list, dict) or (parts and parts.mutable):
        yield value
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    for item in parts.children if parts else items:
        yield from _containers_in(item)


def values_of(places: Iterable[Place]) -> tuple[Any, ...]:
    return tuple(place.read() for place in places)


@contextlib.contextmanager
def holding(places: list[Place], values: tuple[Any, ...]) -> Iterator[None]:
    """Afterwards the places have their earlier values, and the containers in `values` their earlier contents."""
    earlier = values_of(places)
    contents = [(container, _records.contents(container)) for container in _containers_in(values)]
    for place, value in zip(places, values, strict=True):
        place.write(value)
    try:
        yield
    finally:
        for container, items in contents:
            _records.restore(container, items)
        for place, value in zip(places, earlier, strict=True):
            place.write(value)


def form_of(values: tuple[Any, ...]) -> Hashable:
    """All but the tensors' elements and strides: the containers, the constants, and which tensors are one."""
    tensors = _C.tensors_in(values)
    firsts = [list(map(id, tensors)).index(id(tensor)) for tensor in tensors]
    return _records.outline(values), *(tensor.shape for tensor in tensors), *firsts


def with_own_memory(values: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors = _C.tensors_in(values)
    copies = {id(tensor): tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors}
    own: tuple[Any, ...] = _C.with_tensors(values, [copies[id(tensor)] for tensor in tensors])
    return own
