"""The methods of transformers' `GenerationMixin` that a wrapper has in place of its original's."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from . import generating
from .processors import shortened


def overrides_for(cls: Any) -> dict[str, Callable[..., Any]]:
    """Each looks the class's own method up when it is called, since the class may be patched."""

    @functools.wraps(cls.generate)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return cls.generate(self, *args, **kwargs)
        token = generating.set(self)
        try:
            result = cls.generate(self, *args, **kwargs)
        finally:
            generating.reset(token)
        self._kiln.has_generated = True
        return result

    def _get_logits_processor(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        processors = cls._get_logits_processor(self, *args, **kwargs)
        return type(processors)(map(shortened, processors))

    def get_encoder(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        encoder = cls.get_encoder(self, *args, **kwargs)
        if generating.get() is not self or not self.config.is_encoder_decoder:
            return encoder
        return self._kiln.language_adapter().compiled_encoder(encoder)

    methods = (generate, _get_logits_processor, get_encoder)
    return {method.__name__: method for method in methods if hasattr(cls, method.__name__)}
