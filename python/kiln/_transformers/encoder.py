"""The encoder of a language model, as its `generate` gets it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from .. import _C
from .rehearsing import Arguments, Refused, Rehearsed

# What two made-up calls add to the rows and to the positions.
_DIFFERENCES = ((1, 7), (4, 2))
_SHORT = 8


class CompiledEncoder:
    def __init__(self, encoder: torch.nn.Module, calls: Rehearsed, reads_tokens: bool) -> None:
        self._encoder, self._calls, self._reads_tokens = encoder, calls, reads_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            return self._encoder(*args, **kwargs)
        tensors = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
        varies = self._reads_tokens and {one.shape[:2] for one in tensors} == {tensors[0].shape[:2]}
        if not varies or torch.is_grad_enabled() or _has_hooks(self._encoder):
            return _C.call(self._calls.host, None, (kwargs,), {})
        call = ({name: one.contiguous() if type(one) is torch.Tensor else one for name, one in kwargs.items()},)
        try:
            result = self._calls.host.call_compiled(call, {})
            return self._calls.prepare(call, functools.partial(_at_other_sizes, call)) if result is None else result
        except Refused:
            return _C.call(self._calls.host, None, call, {})


def _has_hooks(encoder: torch.nn.Module) -> bool:
    """They must see no call that the user did not make."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in encoder.modules())


def _at_other_sizes(call: Arguments) -> Iterator[list[Arguments]]:
    """Short ones first, which cost little. The model may treat those differently."""
    length = _C.tensors_in(call)[0].shape[1]
    for least in (_SHORT, max(length - _SHORT, 2), length):
        yield [_resized(call, more_rows, least + more_positions) for more_rows, more_positions in _DIFFERENCES]


def _resized(call: Arguments, more_rows: int, length: int) -> Arguments:
    tensors = _C.tensors_in(call)
    batch = len(tensors[0])
    sizes = {0: batch + more_rows * (batch > 1), 1: length}
    (resized,) = _C.with_tensors(call, [repeated(tensor, sizes) for tensor in tensors])
    # The model may ask whether anything is masked.
    if (mask := call[0].get("attention_mask")) is not None:
        resized["attention_mask"].fill_(1)[0, -1] = mask.min()
    return (resized,)


def repeated(tensor: torch.Tensor, sizes: dict[int, int]) -> torch.Tensor:
    """A tensor with these sizes for some dimensions, in which the elements of `tensor` repeat."""
    for dim, size in sizes.items():
        tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    return tensor.contiguous()
