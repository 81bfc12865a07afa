"""Serves a language model's calls that bring a `DynamicCache`, so that every token is the same compiled call."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache

from .. import _C
from .._errors import NotTraceable
from .backing import Backing, is_plain, tier_for
from .checking import check_fixed_cache
from .encoder import CompiledEncoder, repeated
from .rehearsing import Arguments, Refused, Rehearsed
from .step import CACHE, Step, position, tensors_of

# What two made-up calls add to the rows, tokens, capacity and encoder's positions. None follows from another.
_DIFFERENCES = ((1, 1, 9, 7), (4, 3, 6, 2))
_PER_TOKEN = ("position_ids", "decoder_position_ids", "token_type_ids", "cache_position")
_CONSTANTS = (bool, int, str)
# For a model whose configuration sets no limit.
_ENDLESS = 1 << 30


class Adapter:
    def __init__(self, model: Any, whole: _C.Dispatcher, new_host: Callable[..., _C.Dispatcher]) -> None:
        """`new_host` takes a function that runs a part of the model, and the `Commons` for its engine."""
        self.model, self.new_host, self._whole = model, new_host, whole
        self.step = Step(model)
        self.longest: int = (
            getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", 0) or _ENDLESS
        )
        self.reads_tokens = model.main_input_name == "input_ids"
        self._steps = Rehearsed(new_host(self.step.run, whole.commons()))
        self._encoder = Rehearsed(new_host(self.step.encode, whole.commons()))
        self._backings: weakref.WeakKeyDictionary[Any, Backing] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._checked_dtype: torch.dtype | None = None
        self._refusal = ""
        self._first_weight = next(model.parameters())

    def compiled_encoder(self, encoder: Any) -> Any:
        is_own = encoder is self.model.get_encoder() and self._whole.options().compile_on_call
        return CompiledEncoder(encoder, self._encoder, self.reads_tokens) if is_own else encoder

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(self.step.parameters, args, strict=False)) | kwargs
        caches = [name for name, value in arguments.items() if isinstance(value, Cache)]
        if len(caches) != 1 or len(arguments) != len(args) + len(kwargs) or torch.is_grad_enabled():
            return NotImplemented
        cache = arguments.pop(caches[0])
        own = getattr(cache, "self_attention_cache", cache)
        reason = "its cache changes with each token"
        try:
            if type(own) is DynamicCache and self._whole.options().compile_on_call:
                return self._run({name: value for name, value in arguments.items() if value is not None}, cache, own)
        except Refused as refusal:
            self._backings.pop(own, None)
            reason = f"its cache must grow, since {refusal}"
        # Each token would need a trace of its own.
        if _changes_with_each_token(own) and not self._whole.options().strict:
            return self._whole.follow(reason, self.model.forward, args, kwargs)
        return NotImplemented

    def _run(self, arguments: dict[str, Any], cache: Any, own: Any) -> Any:
        step = self.step
        length = own.get_seq_length()
        batch, count = self._sizes_of(arguments, length)
        cross = self._cross_tensors(cache)
        self.check(arguments)
        if length and step.mask in arguments and step.positions not in arguments and not step.takes_mask_alone:
            raise Refused("it is given a mask and no position_ids")
        backing = self._backings.get(own)
        if backing is None or backing.batch != batch or not backing.is_behind(own) or not is_plain(own):
            backing = Backing(step.layout, batch)
            if not is_plain(own) or not backing.can_hold(own):
                raise Refused("its cache is of another kind")
            self._backings[own] = backing

        # A query that sees no key attends to all of them, so a block with padding must have no key to spare.
        end, mask = length + count, arguments.get(step.mask)
        # A step always has some, since a model may treat a mask that hides nothing as a special case.
        capacity = tier_for(end + (end < self.longest), self.longest) if count == 1 and length else end
        if mask is not None and capacity > end:
            arguments[step.mask] = torch.nn.functional.pad(mask, (0, capacity - end))
        buffers = backing.with_capacity(own, length, capacity)
        call = (_dense(arguments), position(length), buffers, cross)
        try:
            result, made = self._steps.host.call_compiled(call, {}) or self._prepare(call)
        except BaseException:
            # What a rehearsal or a failed run left beyond the cache's length may not be finite.
            self._backings.pop(own, None)
            raise
        backing.show(own, end)
        for number in range(len(made) // 2):
            cache.cross_attention_cache.update(*made[2 * number : 2 * number + 2], number)
            cache.is_updated[number] = True
        for name in [name for name, value in result.items() if isinstance(value, str) and value == CACHE]:
            result[name] = cache
        return result

    def _sizes_of(self, arguments: dict[str, Any], length: int) -> tuple[int, int]:
        """The batch and the number of tokens, where the call has only arguments whose meaning is known."""
        step, tokens = self.step, self.step.tokens_in(arguments)
        if type(tokens) is not torch.Tensor or tokens.dim() < 2 or tokens.numel() == 0:
            raise Refused("it is given no tokens")
        batch, count = tokens.shape[:2]
        if step.has_encoder and "encoder_outputs" not in arguments:
            raise Refused("its encoder has yet to run")
        for name, value in arguments.items():
            if name == step.mask:
                fits = type(value) is torch.Tensor and value.shape == (batch, length + count)
            elif name in _PER_TOKEN:
                fits = type(value) is torch.Tensor and value.dim() > 0 and value.shape[-1] == count
            elif step.has_encoder and name in ("attention_mask", "encoder_outputs"):
                fits = value.dim() == 2 if type(value) is torch.Tensor else len(value) == 1
            else:
                fits = value is tokens or type(value) in _CONSTANTS
            if not fits:
                raise Refused(f"it is given such a value for {name}")
        config = self.model.config
        if not arguments.get("use_cache", True) or not arguments.get("return_dict", config.return_dict):
            raise Refused("it is to return no cache, or a tuple")
        if arguments.get("output_attentions", config.output_attentions):
            raise Refused("it is to return its attention weights")
        return batch, count

    def _cross_tensors(self, cache: Any) -> list[torch.Tensor]:
        if self.step.has_encoder != (type(cache) is EncoderDecoderCache):
            raise Refused("its cache is of another kind")
        if not self.step.has_encoder:
            return []
        cross, is_updated = cache.cross_attention_cache, cache.is_updated.values()
        is_filled = bool(is_updated) and all(is_updated) and len(is_updated) == len(cross.layers)
        if not is_plain(cross) or (not is_filled and (any(is_updated) or cross.get_seq_length() > 0)):
            raise Refused("its cache for the encoder's result is of another kind")
        return [tensor.contiguous() for tensor in tensors_of(cross)] if is_filled else []

    def check(self, arguments: dict[str, Any]) -> None:
        """Raises `Refused` unless the model can use a cache of fixed capacity. The call gives an encoder's result."""
        if self._checked_dtype != self._first_weight.dtype:
            self._refuse_observers()
            with self._lock:
                if self._checked_dtype != self._first_weight.dtype:
                    self._refusal = self._reason_to_refuse(arguments)
                    self._checked_dtype = self._first_weight.dtype
        if self._refusal:
            raise Refused(self._refusal)

    def _reason_to_refuse(self, arguments: dict[str, Any]) -> str:
        if not getattr(self.model, "_can_compile_fullgraph", False):
            return "transformers does not list it as ready for a cache of fixed capacity"
        step = self.step
        source = {"encoder_outputs": (arguments["encoder_outputs"][0][:1],)} if step.has_encoder else {}
        try:
            check_fixed_cache(step, source, self.longest, self.new_host)
        except (Refused, NotTraceable) as refusal:
            return str(refusal)
        except Exception as error:  # The model can raise anything.
            return f"it fails on a cache of fixed capacity ({type(error).__name__}: {error})"
        return ""

    def _refuse_observers(self) -> None:
        """These may pass, so they are not remembered."""
        if torch.is_autocast_enabled("cpu") or not self._first_weight.is_cpu:
            raise Refused("it runs under autocast, or not on the CPU")
        everywhere = torch.nn.modules.module
        hooks = [*everywhere._global_forward_hooks.values(), *everywhere._global_forward_pre_hooks.values()]
        for module in self.model.modules():
            if module.training:
                raise Refused("it is in training mode")
            if module is not self.model:
                hooks += (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
            raise Refused("its hooks would see another cache and mask")

    def _prepare(self, call: Arguments) -> Any:
        self._refuse_observers()
        return self._steps.prepare(call, functools.partial(self._at_other_sizes, call))

    def _at_other_sizes(self, call: Arguments) -> Iterator[list[Arguments]]:
        """Small ones first, which cost little. The model may treat those differently, as it may what fits a window."""
        count, capacity = self.step.tokens_in(call[0]).shape[1], call[2][0].shape[2]
        for tokens, room in ((2, 2), (max(count - 4, 2), max(capacity - 10, 2)), (count, capacity)):
            yield [self._resized(call, tokens, room, differences) for differences in _DIFFERENCES]

    def _resized(self, call: Arguments, tokens: int, capacity: int, differences: tuple[int, ...]) -> Arguments:
        """A size of 1 stays, since it gets a plan of its own anyway."""
        step, (arguments, begins_at, _, cross) = self.step, call
        batch, count = step.tokens_in(arguments).shape[:2]
        rows = batch + differences[0] * (batch > 1)
        tokens = tokens + differences[1] if count > 1 else 1
        capacity = tokens if type(begins_at) is int else max(capacity + differences[2], tokens + 1)
        start, more_source, resized = capacity - tokens, differences[3] * self.reads_tokens, {}
        for name, value in arguments.items():
            if name == step.mask:
                value = _mask_like(value, rows, capacity)
            elif name in _PER_TOKEN:
                own_rows = {value.dim() - 2: rows} if value.dim() > 1 and value.shape[-2] == batch else {}
                value = repeated(torch.zeros_like(value), own_rows | {value.dim() - 1: tokens})
                value += torch.arange(start, capacity) * (name != "token_type_ids")
            elif name in (step.ids, step.embeddings):
                value = repeated(value, {0: rows, 1: tokens})
            elif type(value) not in _CONSTANTS:
                longer = [repeated(one, {0: rows, 1: one.shape[1] + more_source}) for one in _C.tensors_in(value)]
                value = _C.with_tensors(value, longer)
            resized[name] = value
        longer = [repeated(one, {0: rows, 2: one.shape[2] + more_source}) for one in cross]
        return resized, position(start), step.layout.buffers(capacity, rows), longer


def _changes_with_each_token(cache: Any) -> bool:
    """Whether it holds tokens, and counts them in its tensors' sizes or in a number."""
    layers = [layer for layer in getattr(cache, "layers", ()) if getattr(layer, "keys", None) is not None]
    return any(layer.keys.numel() > 0 and (not layer.is_compileable or _has_count(layer)) for layer in layers)


def _has_count(layer: Any) -> bool:
    return any(name.startswith("cumulative_length") and type(value) is int for name, value in vars(layer).items())


def _mask_like(mask: torch.Tensor, rows: int, capacity: int) -> torch.Tensor:
    """The model may ask whether anything is masked."""
    resized = mask.new_ones(rows, capacity)
    resized[0, 0] = mask.min()
    return resized


def _dense(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value.contiguous() if type(value) is torch.Tensor else value for name, value in arguments.items()}
