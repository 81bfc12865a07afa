"""Changes that cannot alter what the next run computes, so that one trace still says all that a model does."""

from collections.abc import Collection, Iterator
from types import CodeType

import torch

from .. import _C
from . import bytecode
from .changes import Change
from .checks import Entries

_MOST_DEPTH = 4


def are_harmless(changes: list[Change], codes: Collection[CodeType]) -> bool:
    """Whether each gives a variable a value like its old one, or sets one that the run never reads.

    Tensors are alike whatever their elements. The engine checks that no op used one of the `overwritten_tensors`.
    """
    read = frozenset[str]().union(*(bytecode.names_read_in(code) for code in codes))
    return all(_is_never_read(change, read) or _keeps_its_value(change) for change in changes)


def _is_never_read(change: Change, read: frozenset[str]) -> bool:
    is_by_name = isinstance(change.check, Entries) and not change.check.inverted
    return is_by_name and change.variable not in read


def _keeps_its_value(change: Change) -> bool:
    return bool(change.values) and all(_are_alike(old, new, _MOST_DEPTH) for old, new in change.values.values())


def overwritten_tensors(changes: list[Change]) -> list[torch.Tensor]:
    olds = (old for change in changes for old, _ in change.values.values())
    return [tensor for old in olds for tensor in _tensors_in(old, _MOST_DEPTH)]


def _parts(value: object) -> list[object] | None:
    if isinstance(value, dict):
        return [part for item in dict.items(value) for part in item]
    return list(value) if isinstance(value, list | tuple) else None


def _are_alike(old: object, new: object, depth: int) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return (old.dtype, old.shape) == (new.dtype, new.shape)
    old_parts, new_parts = _parts(old), _parts(new)
    if old_parts is None or new_parts is None or depth == 0:
        return _C.same_value(old, new)
    pairs = zip(old_parts, new_parts, strict=False)
    return len(old_parts) == len(new_parts) and all(_are_alike(*pair, depth - 1) for pair in pairs)


def _tensors_in(value: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth > 0:
        for part in _parts(value) or ():
            yield from _tensors_in(part, depth - 1)
