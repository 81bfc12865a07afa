"""Puts Python state back as it was before a run."""

import collections
import contextlib
import functools
import pickle
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._C import ChangeKind
from . import checks
from .changes import Change, is_unset, separate_changes
from .checks import MISSING, Check
from .reads import Reads


class Undo:
    """A guard's checks hold the state from before the run. This adds the state that no guard needs."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.kind = ChangeKind.NONE
        # The weights that lazy layers have made, which stay, with all else that those layers changed in themselves.
        self.initialised: list[torch.Tensor] = []
        self._found: list[tuple[Check, str]] = [
            (checks.named_entries(vars(module), frozenset({"training"})), "training") for module in modules
        ]
        self._modules: list[torch.nn.Module] = []
        self._lazy: list[torch.Tensor] = []
        self._changes: list[Change] = []

    def note(self, value: Any) -> None:
        """Takes each object that the run reaches, before the run can change it."""
        cls = type(value)
        if issubclass(cls, torch.nn.Module):
            self._modules.append(value)
        elif issubclass(cls, torch.Tensor) and is_lazy(value):
            self._lazy.append(value)
        elif cls is torch.nn.Parameter:
            for name in ("requires_grad", "grad"):
                self._keep(functools.partial(getattr, value, name), functools.partial(setattr, value, name))
        elif accessors := _generator_state(value):
            read, write = accessors
            self._keep(lambda: pickle.dumps(read()), lambda state: write(pickle.loads(state)))

    def find_changes(self, reads: Reads) -> None:
        self.initialised = [weight for weight in self._lazy if not is_lazy(weight)]
        spared = {id(part) for module in self._modules if self._was_lazy(module) for part in _parts_of(module)}
        _, changes = separate_changes(reads.finish() + self._found)
        self._changes = [change for change in changes if id(change.check[0]) not in spared]
        self.kind = _kind_of(self._changes)

    def put_back(self) -> None:
        for change in self._changes:
            _put_back(change)

    def _keep(self, read: Any, write: Any) -> None:
        self._found.append((checks.Probe(read, read(), write=write), ""))

    def _was_lazy(self, module: torch.nn.Module) -> bool:
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False)) if self.initialised else ()
        return any(weight is made for weight in own for made in self.initialised)


@contextlib.contextmanager
def undoing(original: object, modules: list[torch.nn.Module]) -> Iterator[None]:
    """Puts back the attributes of all that `original` holds, after code that is not watched."""
    undo = Undo(modules)
    reads = Reads((), undo.note)
    reads.reach(original, "self")
    reads.read_every_object()
    try:
        yield
    finally:
        undo.find_changes(reads)
        undo.put_back()


def _parts_of(module: torch.nn.Module) -> list[object]:
    return [module, vars(module), *(table for table in vars(module).values() if isinstance(table, dict))]


def _generator_state(value: Any) -> tuple[Any, Any] | None:
    """How to read and write the state of one of Python's or NumPy's generators."""
    numpy = sys.modules.get("numpy.random")
    # Another thread may draw from a global generator meanwhile, and would get the same numbers again.
    if threading.active_count() > 1 and (value is random._inst or (numpy and value is numpy.mtrand._rand)):
        return None
    cls = type(value)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return value.getstate, value.setstate
    if numpy and issubclass(cls, numpy.RandomState):
        return functools.partial(value.get_state, legacy=False), value.set_state
    if numpy and issubclass(cls, numpy.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return None


def _kind_of(changes: list[Change]) -> ChangeKind:
    pairs = [pair for change in changes for pair in change.values.values()]
    if not pairs:
        return ChangeKind.NONE
    if any(change.variable == "training" for change in changes):
        return ChangeKind.ADVANCE
    replaced = [(old, new) for old, new in pairs if not _is_fill(old, new)]
    if any(type(old) in (int, float) for old, _ in replaced) and not any(_holds_tensor(new) for _, new in pairs):
        return ChangeKind.ADVANCE
    return ChangeKind.REBUILD if replaced else ChangeKind.FILL


def _is_fill(old: object, new: object) -> bool:
    """A float is more often a statistic of the example than a cache."""
    is_flag = type(old) is int and type(new) is int and (old, new) == (0, 1)
    return is_flag or (is_unset(old) and not isinstance(new, float))


def _holds_tensor(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(isinstance(item, torch.Tensor) for item in (value.values() if type(value) is dict else value))
    return isinstance(value, torch.Tensor)


def _put_back(change: Change) -> None:
    """What happened to tensors themselves is the engine's to undo."""
    match change.check:
        case checks.Entries(owner=type() as owner):
            for name, (old, _) in change.values.items():
                type.__delattr__(owner, name) if old is MISSING else type.__setattr__(owner, name, old)
        case checks.Entries() as check:
            _put_back_entries(check, change.values)
        case checks.Items(items, expected):
            list.__setitem__(items, slice(None), expected)
        case checks.Cell(cell, (contents,)):
            cell.cell_contents = contents
        case checks.Cell(cell):
            del cell.cell_contents
        case checks.Instance(value, cls, attributes):
            object.__setattr__(value, "__class__", cls)
            object.__setattr__(value, "__dict__", attributes)
        case checks.Function(function, code, defaults, keyword_defaults):
            function.__code__, function.__defaults__, function.__kwdefaults__ = code, defaults, keyword_defaults
        case checks.Probe(expected=expected, write=write) if write:
            write(expected)


def _put_back_entries(check: checks.Entries, values: dict[Any, tuple[Any, Any]]) -> None:
    mapping = check.mapping
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    for key, (old, _) in values.items():
        if old is not MISSING:
            base.__setitem__(mapping, key, old)
        elif dict.__contains__(mapping, key):
            base.__delitem__(mapping, key)
    if check.inverted and list(map(id, dict.keys(mapping))) != list(map(id, check.expected)):
        for key, value in check.expected.items():
            base.__delitem__(mapping, key)
            base.__setitem__(mapping, key, value)
