"""Learns what a model keeps in its cache, and checks that it computes the same on one of fixed capacity."""

import contextlib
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
        tolerance = 1e-4 if all(one.itemsize >= 4 for one in step.layout.dtypes) else 5e-2

        def agrees(result: Any, tokens: slice) -> bool:
            error = (result.logits - expected.logits[:, tokens]).abs().max()
            return bool(error <= tolerance * expected.logits.abs().max())

        buffers, capacity = step.layout.buffers(2, 1), min(_CAPACITY, longest)
        first, cross = step.run(others | {step.ids: ids[:, :2]}, position(0), buffers, [])
        buffers = [torch.nn.functional.pad(buffer, (0, 0, 0, capacity - 2)) for buffer in buffers]
        last = others | {step.ids: ids[:, 2:]}
        if not agrees(first, slice(2)) or not agrees(step.run(last, position(2), buffers, cross)[0], slice(2, 3)):
            raise Refused("it computes something else on a cache of fixed capacity")
        last[step.mask] = (torch.arange(capacity) < 3).long().unsqueeze(0)
        step.takes_mask_alone = step.positions not in step.parameters
        with contextlib.suppress(RuntimeError, IndexError):
            step.takes_mask_alone = step.takes_mask_alone or agrees(
                step.run(last, position(2), buffers, cross)[0], slice(2, 3)
            )
        raise _Passed

    with contextlib.suppress(_Passed):
        # A dry run hides the effects that the user's own code may have, but takes several times as long.
        check() if all(map(_is_a_librarys, step.model.modules())) else new_host(check, _C.Commons()).dry_run((), {})


def _is_a_librarys(module: torch.nn.Module) -> bool:
    origins = (type(module).__module__, getattr(module.forward, "__module__", ""))
    return "forward" not in vars(module) and all(origin.startswith(("torch.", "transformers.")) for origin in origins)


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
