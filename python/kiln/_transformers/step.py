"""One call of a language model on a cache of fixed capacity, in which the position is data. This code is traced."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from .masks import in_step

# Stands in a step's result where the cache belongs.
CACHE = "the cache"

type Position = torch.Tensor | int


def position(start: int) -> Position:
    """A model may treat 0 as a special case, so that stays a constant with traces of its own."""
    return torch.tensor(start) if start else 0


class Layout(NamedTuple):
    """What a model keeps in its cache."""

    # For the keys and then the values of each layer.
    heads_and_depths: list[tuple[int, int]]
    dtypes: list[torch.dtype]
    is_sliding: list[bool]

    def buffers(self, capacity: int, batch: int, *, filled: bool = True) -> list[torch.Tensor]:
        """Each is [batch, heads, capacity, depth]."""
        make = torch.zeros if filled else torch.empty
        # A turn outside inference mode must be able to write to them.
        with torch.inference_mode(False):
            pairs = zip(self.heads_and_depths, self.dtypes, strict=True)
            return [make(batch, heads, capacity, depth, dtype=dtype) for (heads, depth), dtype in pairs]


class _FixedLayer(DynamicLayer):  # type: ignore[misc]
    """A sliding layer keeps all positions too, and its mask hides those outside the window."""

    is_compileable = True

    def __init__(self, buffers: Sequence[torch.Tensor], is_sliding: bool, span: "_Span") -> None:
        super().__init__()
        self.keys, self.values = buffers
        self._span, self._length = span, span.start
        self.is_sliding, self.is_initialized = is_sliding, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        self.keys.index_copy_(2, self._span.positions, keys)
        self.values.index_copy_(2, self._span.positions, values)
        self._length = self._span.end
        return self.keys, self.values

    def get_seq_length(self) -> Position:
        return self._length

    def get_mask_sizes(self, _: object) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return int(self.keys.shape[2])

    get_max_cache_shape = get_max_length


class _Span(NamedTuple):
    """Where a step's tokens go."""

    start: Position
    positions: torch.Tensor
    end: Position


class Step:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.has_encoder = bool(model.config.is_encoder_decoder)
        self.parameters = inspect.signature(model.forward).parameters
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        self.ids, self.embeddings, self.mask, self.positions = (
            "decoder_" * self.has_encoder + name
            for name in ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
        )
        # The adapter learns these by a comparison with transformers' own cache.
        self.layout = Layout([], [], [])
        # Given a mask and no positions, it finds the right ones although the mask is longer than the tokens so far.
        self.takes_mask_alone = False

    def tokens_in(self, arguments: dict[str, Any]) -> Any:
        ids = arguments.get(self.ids)
        return arguments.get(self.embeddings) if ids is None else ids

    def run(
        self, arguments: dict[str, Any], start: Position, buffers: list[torch.Tensor], cross: list[torch.Tensor]
    ) -> tuple[Any, list[torch.Tensor]]:
        """`cross` has the keys and values of the encoder's result. Where it is empty, they are returned."""
        batch, count = self.tokens_in(arguments).shape[:2]
        span = _Span(start, torch.arange(count) + start, start + count)
        cache = _cache_of(
            [
                _FixedLayer(buffers[2 * number : 2 * number + 2], is_sliding, span)
                for number, is_sliding in enumerate(self.layout.is_sliding)
            ]
        )
        if self.has_encoder:
            layers = [_filled_layer(*cross[start : start + 2]) for start in range(0, len(cross), 2)]
            cache = EncoderDecoderCache(cache, _cache_of(layers) if layers else DynamicCache())
        arguments = arguments | {self.cache_name: cache}
        # The model would otherwise make these from the position as a number.
        if type(start) is not int and self.mask not in arguments:
            arguments[self.mask] = (torch.arange(buffers[0].shape[2]) < span.end).long().repeat(batch, 1)
            if self.positions in self.parameters and self.positions not in arguments:
                arguments[self.positions] = span.positions.unsqueeze(0)
        if "cache_position" in self.parameters and arguments.get("cache_position") is None:
            arguments["cache_position"] = span.positions

        token = in_step.set(True)
        try:
            result = self.model.forward(**arguments)
        finally:
            in_step.reset(token)
        for name in [name for name, value in result.items() if value is cache]:
            result[name] = CACHE
        return result, tensors_of(cache.cross_attention_cache) if self.has_encoder and not cross else []

    def run_from_file(self, ids: torch.Tensor, start: Position, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The form that `kiln::Generator` calls."""
        count = len(self.layout.dtypes)
        buffers, source = list(rest[:count]), list(rest[count:])
        arguments: dict[str, Any] = {self.ids: ids, "use_cache": True}
        if "logits_to_keep" in self.parameters:
            arguments["logits_to_keep"] = 1
        if source:
            arguments |= {"encoder_outputs": BaseModelOutput(source[0]), "attention_mask": source[1]}
        result, cross = self.run(arguments, start, buffers, source[2:])
        return result.logits[:, -1], *cross

    def begin_from_file(self, ids: torch.Tensor, _: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run_from_file(ids, 0, *rest)

    def encode(self, arguments: dict[str, Any]) -> Any:
        token = in_step.set(True)
        try:
            return self.model.get_encoder()(**arguments)
        finally:
            in_step.reset(token)

    def encode_from_file(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.encode({"input_ids": ids, "attention_mask": mask})[0],)


def tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _cache_of(layers: list[Any]) -> Any:
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = layers, None
    return cache


def _filled_layer(keys: torch.Tensor, values: torch.Tensor) -> Any:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
