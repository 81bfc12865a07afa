"""What a run learns of its tensor arguments beyond the dtypes, sizes and strides that a signature holds."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from . import checks
from .namespace import instance_dict
from .reads import Reads, version_of

_Property = Callable[[torch.Tensor], object]
# An argument's position or keyword, then positions within it.
_Path = tuple[int | str, ...]

# Each becomes a guard where the code names it.
_PROPERTIES: dict[str, _Property] = {
    "_version": version_of,
    "_is_view": torch.Tensor._is_view,
    "_base": lambda tensor: _layout_of(tensor._base),
    "_cdata": lambda tensor: tensor._cdata,
    "is_shared": torch.Tensor.is_shared,
    "retains_grad": lambda tensor: tensor.retains_grad,
    "grad_fn": lambda tensor: type(tensor.grad_fn),
}

# Models have attributes of their own by these names.
COMMON_NAMES = frozenset({"_version", "_base"})
_DEEPEST_CONTAINER = 3
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


class Arguments:
    def __init__(self, tensors: Sequence[torch.Tensor], reads: Reads) -> None:
        self._tensors = tensors
        self._reads = reads
        # The run may change these.
        self._attributes = {name for tensor in tensors for name in vars(tensor)}
        self._versions = _each(version_of, tensors)
        self.asked_for_class = False
        # The run may have asked whether one of them is a tensor that it holds.
        self.asked_for_identity = False
        # By position, those that it may have compared with one another, and those that it used as keys.
        self._compared: set[int] = set()
        self._hashed: set[int] = set()
        self._containers: dict[_Path, Any] = {}

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._containers = dict(_containers_among(args, kwargs))

    def __contains__(self, value: object) -> bool:
        return any(value is tensor for tensor in self._tensors)

    def shares_memory_with(self, value: object) -> bool:
        """Anything but a tensor may stand for one that cannot be seen."""
        return not isinstance(value, torch.Tensor) or any(_is_alias(value, one) for one in self._tensors)

    def note_comparison(self, values: Iterable[object]) -> None:
        """The run may use `is` on any two of those within `values`."""
        positions = {position for value in values for position in self.positions_within(value)}
        if len(positions) > 1:
            self._compared |= positions

    def note_hash(self, value: object) -> None:
        if positions := self.positions_within(value, depth=0):
            self._hashed |= positions
            self.asked_for_identity = True

    def distinct_positions(self) -> list[int]:
        """Of those that must be different tensors in a later call too."""
        return sorted(self._compared | (self._hashed if len(self._hashed) > 1 else set()))

    def bases(self) -> list[torch.Tensor]:
        """The tensors that the run can reach as a `_base`, and in no other way."""
        bases = (tensor._base for tensor in self._tensors if "_base" in self._reads.tensor_names)
        return [base for base in bases if base is not None and not self._reads.has_reached(base) and base not in self]

    def held(self) -> list[checks.Check]:
        """For those that the run can also reach through its state."""
        return [checks.InputIs(*pair) for pair in enumerate(self._tensors) if self._reads.has_reached(pair[1])]

    def finish(self, outputs: Sequence[torch.Tensor]) -> list[checks.Check]:
        """Where no guard will do, the refusal is left with the `Reads`."""
        for tensor in outputs:
            if tensor not in self and not self._reads.has_reached(tensor):
                self._check_new_output(tensor)
        if "grad" in self._reads.names and any(map(_has_gradient, self._tensors)):
            self._reads.refusal = ("it may read an argument's `grad`", "grad")
        found = self._attribute_checks() + self._property_checks()
        if self.asked_for_identity and self._reads.tensors and not self.held():
            found.append(checks.InputsAreNot(tuple(self._reads.tensors)))
        if self.asked_for_identity:
            found += self._container_checks()
            if "_base" in self._reads.tensor_names and any(tensor._is_view() for tensor in self._tensors):
                self._reads.refusal = ("it uses the `_base` of an argument", "_base")
        return found

    def _container_checks(self) -> list[checks.Check]:
        """A signature does not tell a container that the model holds from an equal one."""
        kinds = {(type(one), len(_items_of(one))) for one in self._containers.values()}
        reached = self._reads.reached_of_types({cls for cls, _ in kinds}) if kinds else ()
        held = {id(one): one for one in reached if (type(one), len(_items_of(one))) in kinds}

        def held_among(containers: Iterable[tuple[_Path, object]]) -> tuple[object, ...]:
            return tuple((path, id(one)) for path, one in containers if id(one) in held)

        expected = held_among(self._containers.items())
        return [checks.CallProbe(lambda *call: held_among(_containers_among(*call)), expected)] if held else []

    def positions_within(self, value: object, depth: int = _DEEPEST_CONTAINER) -> set[int]:
        """A tensor that was passed twice has its first position."""
        if issubclass(type(value), torch.Tensor):
            return set([position for position, tensor in enumerate(self._tensors) if tensor is value][:1])
        items = _items_of(value) if depth > 0 and not self._reads.has_reached(value) else ()
        return {position for item in items for position in self.positions_within(item, depth - 1)}

    def _check_new_output(self, tensor: torch.Tensor) -> None:
        if vars(tensor):
            self._refuse_attribute(min(vars(tensor)))
        elif type(tensor) is torch.nn.Parameter:
            self._reads.refusal = ("it returns a new Parameter", "Parameter")

    def _refuse_attribute(self, name: str) -> None:
        self._reads.refusal = (f"it uses the attribute `{name}` of a tensor", name)

    def _attribute_checks(self) -> list[checks.Check]:
        """A plan serves only tensors that have none of the attributes that the run could read."""
        if self.held():
            return []
        names = None if self._reads.reads_tensors_whole else frozenset(self._reads.names)
        given = self._attributes if names is None else self._attributes & names
        if given:
            self._refuse_attribute(min(given))
            return [checks.InputProbe(functools.partial(_any_has, given), expected=True)]
        if added := {name for tensor in self._tensors for name in vars(tensor)} - self._attributes:
            self._refuse_attribute(min(added))
        return [checks.InputsLack(names)]

    def _property_checks(self) -> list[checks.Check]:
        properties = [read for name, read in _PROPERTIES.items() if name in self._reads.tensor_names]
        if self.asked_for_class or self._reads.has_reached(torch.nn.Parameter):
            properties.append(type)
        return [
            checks.InputProbe(
                functools.partial(_each, read), self._versions if read is version_of else _each(read, self._tensors)
            )
            for read in properties
        ]


def _containers_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[_Path, object]]:
    pending: list[tuple[_Path, object]] = [((position,), value) for position, value in enumerate(args)]
    pending += (((keyword,), value) for keyword, value in kwargs.items())
    for path, value in pending:
        if issubclass(type(value), list | tuple | dict | SimpleNamespace) or dataclasses.is_dataclass(value):
            yield path, value
            pending += (((*path, position), item) for position, item in enumerate(_items_of(value)))


def _items_of(value: Any) -> tuple[object, ...]:
    if issubclass(type(value), list | tuple):
        return tuple(value)
    return tuple(dict.values(value if issubclass(type(value), dict) else instance_dict(value) or {}))


def _layout_of(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else (str(tensor.dtype), tensor.shape, tensor.stride())


def _each(read: _Property, tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
    return tuple(map(read, tensors))


def _any_has(names: set[str], tensors: Sequence[torch.Tensor]) -> bool:
    return any(not names.isdisjoint(vars(tensor)) for tensor in tensors)


def _has_gradient(tensor: torch.Tensor) -> bool:
    return (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None
