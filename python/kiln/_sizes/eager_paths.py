"""Keeps a model from learning that it is being exported, since its trace must stand for what it does in eager."""

import contextlib
import copy
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

# These two ask so as to skip a shortcut or a check that reads a tensor's values, which export could not follow.
_TOLD_THE_TRUTH = ("torch", "transformers")
_PASSES_THE_ANSWER_ON = re.compile(r"is_\w*(compiling|exporting)")
_encode = torch.nn.TransformerEncoder.forward


@contextlib.contextmanager
def appearing_eager() -> Iterator[None]:
    """The functions get other code, because a model may hold them under names of its own."""
    codes = {function: function.__code__ for function in (torch.compiler.is_compiling, torch.compiler.is_exporting)}
    try:
        for function in codes:
            function.__code__ = _ask.__code__
        with mock.patch.object(torch.nn.TransformerEncoder, "forward", _encode_as_eager):
            yield
    finally:
        for function, code in codes.items():
            function.__code__ = code


def _ask() -> bool:
    # This runs with the globals of `torch.compiler`.
    from kiln._sizes.eager_paths import answer

    return answer()


def answer() -> bool:
    frame = sys._getframe(2)
    while frame.f_back is not None and _PASSES_THE_ANSWER_ON.search(frame.f_code.co_name):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] in _TOLD_THE_TRUTH


def _encode_as_eager(
    encoder: torch.nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """In eager, the layers skip padding that ends each sequence, and leave zeros there. Under export they do not."""
    may_skip = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    if not may_skip or encoder.layers[0].training or src.dim() != 3 or src_key_padding_mask is None or mask is not None:
        return _encode(encoder, src, mask, src_key_padding_mask, is_causal)
    layers = copy.copy(encoder)
    vars(layers)["norm"] = None
    is_padding = src_key_padding_mask != 0
    is_skipped = is_padding & (is_padding == (is_padding.cumsum(1) > 0)).all()
    output = _encode(layers, src, None, src_key_padding_mask, is_causal).masked_fill(is_skipped.unsqueeze(-1), 0)
    return output if encoder.norm is None else encoder.norm(output)
