"""Puts tensors of fixed capacity behind a user's `DynamicCache`, whose keys and values become views of them."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .step import Layout, tensors_of

_SMALLEST_TIER = 64


def tier_for(length: int, longest: int) -> int:
    """The capacity to attend over: multiples of 64, and then four sizes for each doubling. Each is confirmed once."""
    grain = max(_SMALLEST_TIER, 1 << max((length - 1).bit_length() - 3, 0))
    return max(min(-(-length // grain) * grain, longest), length)


def is_plain(cache: Any) -> bool:
    """Whether all that it does is to append keys and values, and perhaps to drop those outside a window."""
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and cache.layer_class_to_replicate in (None, DynamicLayer)
        and all(
            type(layer) is DynamicLayer
            or (type(layer) is DynamicSlidingWindowLayer and not vars(layer).get("record_past"))
            for layer in cache.layers
        )
    )


class Backing:
    """Only new positions are ever written, so a view that was handed out earlier keeps its values."""

    def __init__(self, layout: Layout, batch: int) -> None:
        self._layout, self.batch = layout, batch
        self._buffers: list[torch.Tensor] = []
        self._shown: list[torch.Tensor] = []

    def is_behind(self, cache: Any) -> bool:
        """It no longer is once the cache has been cropped, reordered or added to in any other way."""
        return bool(self._shown) and list(map(id, tensors_of(cache))) == list(map(id, self._shown))

    def can_hold(self, cache: Any) -> bool:
        """A cache that does not fit the model is left to raise eager's error."""
        layout, length = self._layout, cache.get_seq_length()
        if not cache.layers or length == 0:
            return len(cache.layers) in (0, len(layout.is_sliding))
        windows = [layer.sliding_window - 1 if layer.is_sliding else length for layer in cache.layers]
        tensors = tensors_of(cache)
        return len(tensors) == len(layout.dtypes) and all(
            type(tensor) is torch.Tensor
            and (tensor.dtype, tensor.shape) == (dtype, (self.batch, heads, min(length, windows[number // 2]), depth))
            for number, (tensor, dtype, (heads, depth)) in enumerate(
                zip(tensors, layout.dtypes, layout.heads_and_depths, strict=True)
            )
        )

    def with_capacity(self, cache: Any, length: int, capacity: int) -> list[torch.Tensor]:
        """Tensors that begin with the `length` positions of `cache`."""
        if not self._buffers or self._buffers[0].shape[2] != capacity:
            self._buffers = self._layout.buffers(capacity, self.batch)
            for buffer, tensor in zip(self._buffers, tensors_of(cache) if length else (), strict=False):
                buffer[:, :, length - tensor.shape[2] : length] = tensor
        return self._buffers

    def show(self, cache: Any, length: int) -> None:
        if not self._shown:
            # The cache makes and initialises its layers in its own way.
            for number in range(len(self._buffers) // 2 if cache.get_seq_length() == 0 else 0):
                cache.update(*(one[:, :, :0] for one in self._buffers[2 * number :][:2]), number)
        self._shown = []
        for layer, keys, values in zip(cache.layers, self._buffers[::2], self._buffers[1::2], strict=True):
            first = 0
            if layer.is_sliding:
                first, layer.cumulative_length = max(length - layer.sliding_window + 1, 0), length
            layer.keys, layer.values = _positions(keys, first, length), _positions(values, first, length)
            self._shown += layer.keys, layer.values


def _positions(buffer: torch.Tensor, first: int, end: int) -> torch.Tensor:
    """`buffer[:, :, first:end]` in half the time, which counts for the dozens that each token needs."""
    batch, heads, _, depth = buffer.shape
    return buffer.as_strided((batch, heads, end - first, depth), buffer.stride(), first * depth)
