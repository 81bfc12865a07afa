"""Changes that cannot alter what the next run computes, so that one trace still says all that a model does."""

from collections.abc import Iterator

import torch

from .. import _C
from .changes import Change
from .checks import Entries, Items

_MOST_DEPTH = 4


class Rewrites:
    def __init__(self, changes: list[Change]) -> None:
        # A container that the run filled and then replaced counts as it was before.
        replaced = {id(old) for change in changes for old, _ in change.values.values()}
        self._contents_before = {
            change.holder: change.check.expected
            for change in changes
            if change.holder in replaced and isinstance(change.check, Entries | Items)
        }
        self._changes = [change for change in changes if change.holder not in self._contents_before]
        self._pairs = [pair for change in self._changes for pair in change.values.values()]

    def are_harmless(self, read: frozenset[str]) -> bool:
        """Whether each gives a variable a value like its old one, or sets one that is not among those `read`.

        Tensors are alike whatever their elements. The engine checks that no op used one of the `overwritten_tensors`.
        """
        return all(_is_never_read(change, read) or self._keeps_its_value(change) for change in self._changes)

    def rebuild_a_cache(self) -> bool:
        """Whether one puts a tensor where there was none, or one of another size."""
        return any([*self._tensors_in(new)] and not self._are_alike(old, new) for old, new in self._pairs)

    def involve_tensors(self) -> bool:
        return any([*self._tensors_in(value)] for pair in self._pairs for value in pair)

    def overwritten_tensors(self) -> list[torch.Tensor]:
        return [tensor for old, _ in self._pairs for tensor in self._tensors_in(old)]

    def _keeps_its_value(self, change: Change) -> bool:
        return bool(change.values) and all(self._are_alike(*pair) for pair in change.values.values())

    def _parts(self, value: object) -> list[object] | None:
        value = self._contents_before.get(id(value), value)
        if isinstance(value, dict):
            return [part for item in dict.items(value) for part in item]
        return list(value) if isinstance(value, list | tuple) else None

    def _are_alike(self, old: object, new: object, depth: int = _MOST_DEPTH) -> bool:
        if type(old) is not type(new):
            return False
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            return (old.dtype, old.shape) == (new.dtype, new.shape)
        old_parts, new_parts = self._parts(old), self._parts(new)
        if old_parts is None or new_parts is None or depth == 0:
            return _C.same_value(old, new)
        pairs = zip(old_parts, new_parts, strict=False)
        return len(old_parts) == len(new_parts) and all(self._are_alike(*pair, depth - 1) for pair in pairs)

    def _tensors_in(self, value: object, depth: int = _MOST_DEPTH) -> Iterator[torch.Tensor]:
        if isinstance(value, torch.Tensor):
            yield value
        elif depth > 0:
            for part in self._parts(value) or ():
                yield from self._tensors_in(part, depth - 1)


def _is_never_read(change: Change, read: frozenset[str]) -> bool:
    is_by_name = isinstance(change.check, Entries) and not change.check.inverted
    return is_by_name and change.variable not in read
