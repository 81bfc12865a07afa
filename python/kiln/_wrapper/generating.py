"""`generate` for a language model that was loaded without its original. It needs no transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _C

_OPTIONS = ("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
# Other values of these would need transformers.
_ASSUMED = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "return_dict_in_generate": False}
# As transformers' own default.
_NEW_TOKENS = 20


def generate(
    new_decoder: Callable[[], _C.Decoder],
    saved: _C.Generation,
    /,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    max_length: int | None = None,
    eos_token_id: int | list[int] | None = None,
    pad_token_id: int | None = None,
    streamer: Any = None,
    **given: Any,
) -> torch.Tensor:
    """Takes and returns what transformers' `generate` does. The rows of a batch are generated one after another."""
    decoder = new_decoder()
    ids, prompts = _prompts(input_ids, attention_mask)
    beginnings = ids if saved.start_token is None else ids.new_full((len(ids), 1), saved.start_token)
    options = _options(saved, given, eos_token_id)
    if options.max_new_tokens is None and (max_length is not None or not saved.max_new_tokens):
        longest = saved.max_length if max_length is None else max_length
        if longest and longest <= beginnings.shape[1]:
            raise ValueError(
                f"generate: the prompt has {beginnings.shape[1]} tokens, but max_length is {longest}. Give "
                "max_new_tokens."
            )
        options.max_new_tokens = longest - beginnings.shape[1] if longest else _NEW_TOKENS
    if streamer is not None:
        if len(prompts) > 1:
            raise ValueError(f"generate: a streamer takes one prompt, but there are {len(prompts)}")
        streamer.put(beginnings)

    on_token = None if streamer is None else functools.partial(_stream, streamer)
    replies = [(new_decoder() if row else decoder).generate(one, options, on_token) for row, one in enumerate(prompts)]
    if streamer is not None:
        streamer.end()
    padding, length = saved.pad_token if pad_token_id is None else pad_token_id, max(map(len, replies))
    return torch.cat([beginnings, torch.tensor([one + [padding] * (length - len(one)) for one in replies])], 1)


def _prompts(input_ids: Any, attention_mask: Any) -> tuple[torch.Tensor, list[list[int]]]:
    """The ids as a batch, and each row without its padding."""
    ids = torch.atleast_2d(torch.as_tensor(input_ids))
    if ids.numel() and (ids.dim() != 2 or ids.is_floating_point()):
        raise TypeError(f"generate takes token ids as [batch, length], not {ids.dtype} of shape {list(ids.shape)}")
    mask = torch.ones_like(ids) if attention_mask is None else torch.atleast_2d(torch.as_tensor(attention_mask))
    if mask.shape != ids.shape:
        raise ValueError(f"generate: the ids have the shape {list(ids.shape)}, but their mask {list(mask.shape)}")
    return ids.long(), [row[visible != 0].tolist() for row, visible in zip(ids.long(), mask, strict=True)] or [[]]


def _options(saved: _C.Generation, given: dict[str, Any], stop_tokens: int | list[int] | None) -> _C.GenerationOptions:
    options = _C.GenerationOptions()
    options.do_sample = saved.do_sample
    for name, value in given.items():
        if name not in _OPTIONS and value != _ASSUMED.get(name):
            raise TypeError(
                f"generate: a model that was loaded without its original has no option {name}={value!r}. It has "
                f"{', '.join(_OPTIONS)}, max_length, eos_token_id, pad_token_id and streamer."
            )
        if name in _OPTIONS and value is not None:
            setattr(options, name, value)
    if stop_tokens is not None:
        options.stop_tokens = torch.as_tensor(stop_tokens).flatten().tolist()
    return options


def _stream(streamer: Any, token: int) -> bool:
    streamer.put(torch.tensor([token]))
    return True
