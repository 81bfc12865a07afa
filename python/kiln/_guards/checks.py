"""The kinds of assumption that the binding checks on each call."""

from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch

# Stands for an absent key, an empty cell or an unset variable.
MISSING: Any = object()


class Entries(NamedTuple):
    """The entries of `mapping` whose keys are in `keys`, or with `inverted` all the others, are `expected`."""

    mapping: dict[Any, Any]
    expected: dict[Any, Any]
    keys: frozenset[str]
    inverted: bool
    # The class whose attributes these are, which must be told of a write to them.
    owner: type | None = None


class Instance(NamedTuple):
    """`value` keeps its class and its `__dict__`."""

    value: object
    cls: type
    attributes: dict[str, Any]


class Items(NamedTuple):
    items: list[Any]
    expected: tuple[Any, ...]


class Cell(NamedTuple):
    cell: CellType
    # Empty where the cell is.
    expected: tuple[Any, ...]


class Function(NamedTuple):
    function: FunctionType
    code: CodeType
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None


class Metadata(NamedTuple):
    """`tensor` keeps the dtype, device, sizes and strides that it has when the guard is made."""

    tensor: torch.Tensor
    with_requires_grad: bool
    # The run reached it only as a module's parameter or buffer, so another tensor could have stood in its place.
    is_replaceable: bool


class Probe(NamedTuple):
    """`read()` gives `expected`. An ambient probe asks about the caller, not the model, so saving skips it."""

    read: Callable[[], object]
    expected: object
    ambient: bool = False
    # Makes `read()` give its argument again, where that can be done.
    write: Callable[[Any], object] | None = None
    # Where it says no more than that this set is empty, as one of each module's is, the binding needs no call.
    empty_set: set[Any] | None = None


class InputFlags(NamedTuple):
    """The call's tensors stand to autograd as those of the recorded call did."""


class InputIs(NamedTuple):
    position: int
    tensor: torch.Tensor


class InputsAreNot(NamedTuple):
    """None of the call's tensors is one of these."""

    tensors: tuple[torch.Tensor, ...]


class InputsLack(NamedTuple):
    """None of the call's tensors has one of `names` in its `__dict__`. None stands for every name."""

    names: frozenset[str] | None


class InputProbe(NamedTuple):
    """`read` gives `expected` for the call's tensors."""

    read: Callable[[list[torch.Tensor]], object]
    expected: object


class CallProbe(NamedTuple):
    """`read(args, kwargs)` gives `expected` for the call's arguments."""

    read: Callable[[tuple[Any, ...], dict[str, Any]], object]
    expected: object


class PositionalCount(NamedTuple):
    """The call gives as many arguments by position as the recorded call did."""


OfState = Entries | Instance | Items | Cell | Function | Metadata | Probe
_OfCall = InputFlags | InputIs | InputsAreNot | InputsLack | InputProbe | CallProbe | PositionalCount
Check = OfState | _OfCall

NEVER = Probe(bool, expected=True)


def probe(read: Callable[[], object], write: Callable[[Any], object] | None = None, ambient: bool = False) -> Probe:
    return Probe(read, read(), ambient, write)


def select(mapping: dict[Any, Any], keys: frozenset[str], inverted: bool) -> dict[Any, Any]:
    return {key: value for key, value in dict.items(mapping) if (key in keys) != inverted}


def all_entries(mapping: dict[Any, Any]) -> Entries:
    return Entries(mapping, dict(dict.items(mapping)), frozenset(), inverted=True)


def named_entries(mapping: dict[str, Any], keys: frozenset[str]) -> Entries:
    return Entries(mapping, select(mapping, keys, inverted=False), keys, inverted=False)
