"""Faster forms of the common logits processors. They give the same scores, and so the same tokens."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import logits_process

from .. import _C

# For each processor that forbids tokens, which it forbids after a sequence of some length.
_FORBIDDEN: dict[type, Callable[[Any, int], torch.Tensor | None]] = {
    logits_process.MinLengthLogitsProcessor: lambda own, length: own.eos_token_id if length < own.min_length else None,
    logits_process.MinNewTokensLengthLogitsProcessor: lambda own, length: (
        own.eos_token_id if length - own.prompt_length_to_skip < own.min_new_tokens else None
    ),
    logits_process.SuppressTokensLogitsProcessor: lambda own, _: own.suppress_tokens,
    logits_process.SuppressTokensAtBeginLogitsProcessor: lambda own, length: (
        own.begin_suppress_tokens if length == own.begin_index else None
    ),
}


class _Shortened:
    """It passes for the processor, which transformers may look for by its class and then adjust."""

    def __init__(self, processor: Any) -> None:
        vars(self)["_processor"] = processor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._processor)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_processor"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._processor, name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _Shortened, (self._processor,)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        own = self._processor
        if not scores.is_cpu or scores.dtype != torch.float32 or scores.requires_grad:
            return own(input_ids, scores)
        if type(own) is logits_process.TopPLogitsWarper:
            is_usual = own.filter_value == -math.inf
            return _C.keep_top_p(scores, own.top_p, own.min_tokens_to_keep) if is_usual else own(input_ids, scores)
        tokens = _FORBIDDEN[type(own)](own, input_ids.shape[-1])
        if tokens is None:
            return scores.clone()
        return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])].long(), -math.inf)


def shortened(processor: Any) -> Any:
    is_known = type(processor) in _FORBIDDEN or type(processor) is logits_process.TopPLogitsWarper
    return _Shortened(processor) if is_known else processor
