"""Reaches the tensors inside a call's arguments and results, in the order in which the binding counts them."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _records


def items_of(value: Any) -> list[tuple[Any, Any]]:
    """The keys or positions of a container, with what it holds there. Nothing for anything else."""
    if type(value) in (list, tuple):
        return list(enumerate(value))
    if type(value) is dict:
        return list(value.items())
    parts = _records.split(value)
    if parts is None or parts.kind == _records.Kind.CONSTANT:
        return []
    return list(zip(parts.keys or range(len(parts.children)), parts.children, strict=True))


def leaves_of(value: Any) -> list[Any]:
    items = items_of(value)
    return [leaf for _, item in items for leaf in leaves_of(item)] if items else [value]


def map_tensors(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    items = {key: map_tensors(item, replace) for key, item in items_of(value)}
    if not items:
        return value
    if type(value) is dict:
        return items
    if parts := _records.split(value):
        return _records.join(parts.kind, parts.type, list(parts.keys), list(items.values()))
    return type(value)(items.values())
