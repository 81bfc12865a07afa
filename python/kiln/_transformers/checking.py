"""Learns what a model keeps in its cache, and checks that it computes the same on one of fixed capacity."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from .. import _C
from .backing import is_plain
from .rehearsing import Refused
from .step import Layout, Step, position, tensors_of

_IDS = ((3, 5, 4),)
# A model that takes the last key for the newest, as some with a window do, then sees no real key at all.
_CAPACITY = 512


class _Passed(Exception):
    """Ends the dry run, whose trace is of no use."""


def check_fixed_cache(step: Step, source: dict[str, Any], longest: int, new_host: Callable[..., _C.Dispatcher]) -> None:
    """Sets the step's layout, or raises. `source` has the arguments that stand for one row of an encoder's result."""

    def check() -> None:
        ids, others = torch.tensor(_IDS), source | {"use_cache": True}
        expected = step.model.forward(**others, **{step.ids: ids})
        step.layout = _layout_of(expected.get(step.cache_name))
        buffers, cross = step.layout.buffers(min(_CAPACITY, longest), 1), list[torch.Tensor]()
        for start, end in ((0, 2), (2, 3)):
            mask = (torch.arange(len(buffers[0])) < end).long().unsqueeze(0)
            arguments = others | {step.ids: ids[:, start:end], step.mask: mask}
            result, made = step.run(arguments, position(start), buffers, cross)
            cross = cross or made
            tolerance = 1e-4 if all(one.itemsize >= 4 for one in step.layout.dtypes) else 5e-2
            if not (result.logits - expected.logits[:, start:end]).abs().max() <= tolerance * expected.logits.abs().max():
                raise Refused("it computes something else on a cache of fixed capacity")
        raise _Passed

    try:
        new_host(check, _C.Commons()).dry_run((), {})
    except _Passed:
        return


def _layout_of(cache: Any) -> Layout:
    cache = getattr(cache, "self_attention_cache", cache)
    if not is_plain(cache) or vars(cache).keys() != vars(DynamicCache()).keys():
        raise Refused("its cache holds more than keys and values")
    tensors = tensors_of(cache)
    if not all(isinstance(one, torch.Tensor) and one.dim() == 4 and one.numel() for one in tensors):
        raise Refused("some layers of its cache stay empty")
    return Layout(
        [(one.shape[1], one.shape[3]) for one in tensors],
        [one.dtype for one in tensors],
        [bool(layer.is_sliding) for layer in cache.layers],
    )
