"""Puts Python state back as it was before a run."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .._C import ChangeKind, OtherThreadsWrites, same_value
from . import checks
from .changes import Change, is_or_holds, is_unset, separate_changes
from .checks import MISSING, Check
from .reads import Reads, version_of

# Each costs two comparisons of all the state in reach.
_MOST_UNREPEATED_CALLS = 64
_PLAIN_VALUES = (int, float, str, tuple, torch.Size)


class Undo:
    """A guard's checks hold the state from before the run. This adds the state that no guard needs."""

    def __init__(self, modules: Collection[torch.nn.Module]) -> None:
        self.kind = ChangeKind.NONE
        # The tensors that keep their values: those that lazy layers made, and those that unrepeated code wrote.
        self.initialised: list[torch.Tensor] = []
        self._found: list[tuple[Check, str]] = [
            (checks.named_entries(vars(module), frozenset({"training"})), "training") for module in modules
        ]
        self._other_threads = OtherThreadsWrites()
        for module in modules:
            self._other_threads.watch(vars(module))
        self._modules = list(modules)
        self._lazy: list[torch.Tensor] = []
        self._changes: list[Change] = []
        self._spared: set[tuple[int, object]] = set()
        self._unrepeated_calls = 0
        self._is_in_unrepeated = False

    def note(self, value: Any) -> None:
        """Takes each object that the run reaches, before the run can change it."""
        cls = type(value)
        if issubclass(cls, dict):
            self._other_threads.watch(value)
        elif issubclass(cls, torch.nn.Module):
            self._modules.append(value)
        elif issubclass(cls, torch.Tensor) and is_lazy(value):
            self._lazy.append(value)
        elif cls is torch.nn.Parameter:
            for name in ("requires_grad", "grad"):
                read, write = functools.partial(getattr, value, name), functools.partial(setattr, value, name)
                self._found.append((checks.probe(read, write), name))

    def awaits_lazy_layers(self) -> bool:
        return any(map(is_lazy, self._lazy)) or any("_initialize_hook" in vars(module) for module in self._modules)

    def begin_unrepeated(self, reads: Reads) -> Callable[[], None] | None:
        """An import or a memoised function will not run again, so what it changes stays. Returns what ends it."""
        if self._is_in_unrepeated or self._unrepeated_calls == _MOST_UNREPEATED_CALLS:
            return None
        self._is_in_unrepeated = True
        self._unrepeated_calls += 1
        before, versions = self._changed_values(reads), {id(one): version_of(one) for one in reads.tensors}

        def end() -> None:
            self._is_in_unrepeated = False
            after = self._changed_values(reads)
            self._spared.update(key for key in after if key not in before or not same_value(before[key], after[key]))
            earlier = reads.versions | versions
            self.initialised += (one for one in reads.tensors if version_of(one) != earlier[id(one)])

        return end

    def find_changes(self, reads: Reads, updated: Collection[str] = ()) -> None:
        """The `updated` attributes are those whose old values may decide their new ones."""
        made = [weight for weight in self._lazy if not is_lazy(weight)]
        self.initialised += made
        # All that a lazy layer changed in itself goes with its weights.
        layers = {id(part) for module in self._modules if made and _owns(module, made) for part in _parts_of(module)}
        self._spared |= self._other_threads.entries()
        for change in self._all_changes(reads):
            holder = change.holder
            values = {key: pair for key, pair in change.values.items() if (holder, key) not in self._spared}
            if holder not in layers and (values or not change.values):
                self._changes.append(change._replace(values=values))
        self.kind = _kind_of(self._changes, updated)

    def put_back(self) -> None:
        for change in reversed(self._changes):
            _put_back(change)

    def _all_changes(self, reads: Reads) -> list[Change]:
        """What the run does not name was changed by another thread, such as one that trains."""
        named = [(check, name) for check, name in self._found if not reads.names.isdisjoint((name, name + "_"))]
        return separate_changes(reads.finish() + named)[1]

    def _changed_values(self, reads: Reads) -> dict[tuple[int, object], object]:
        changes = self._all_changes(reads)
        return {(change.holder, key): new for change in changes for key, (_, new) in change.values.items()}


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


def _owns(module: torch.nn.Module, weights: list[torch.Tensor]) -> bool:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(one is weight for one in own for weight in weights)


def _kind_of(changes: list[Change], updated: Collection[str]) -> ChangeKind:
    pairs = [pair for change in changes for pair in change.values.values()]
    if not pairs:
        return ChangeKind.NONE
    if any(change.variable == "training" for change in changes):
        return ChangeKind.ADVANCE
    replaced = [(old, new) for old, new in pairs if not _is_fill(old, new)]
    started = [new for one in changes if one.variable in updated for _, new in one.values.values()]
    moved = [value for value in started + [old for old, _ in replaced] if type(value) in _PLAIN_VALUES]
    makes_tensors = any(is_or_holds(new, torch.Tensor) for _, new in pairs)
    # A table that is made anew for a larger size may depend on that size, as dynamically scaled position codes do.
    if moved and (not makes_tensors or any(_is_rewritten(*pair) for pair in replaced)):
        return ChangeKind.ADVANCE
    return ChangeKind.REBUILD if replaced else ChangeKind.FILL


def _is_fill(old: object, new: object) -> bool:
    """A float is more often a statistic of the example than a cache."""
    is_flag = type(old) is int and type(new) is int and (old, new) == (0, 1)
    return is_flag or (is_unset(old) and not isinstance(new, float))


def _is_rewritten(old: object, new: object) -> bool:
    """Whether a table has made way for one that does not begin with it."""
    if type(old) is not torch.Tensor or type(new) is not torch.Tensor or old.dim() != new.dim() or not old.any():
        return False
    return not torch.equal(old, new[tuple(map(slice, old.shape))].to(old))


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
            function.__code__, function.__defaults__, function.__kwdefaults__ = code, defaults, keyword_defaults  # type: ignore[misc, attr-defined]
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
        for key in [key for key in check.expected if dict.__contains__(mapping, key)]:
            base.__setitem__(mapping, key, base.pop(mapping, key))
