"""The single ops through which PyTorch's attention modules run in eval mode, and attention written by hand."""

import pytest
import torch
from agreement import assert_only_generated_code_ran
from torch import nn

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")


def assert_generated_as_eager(function, make_inputs, op):
    fast = kiln.compile(function)
    fast(*make_inputs())
    inputs = make_inputs()
    torch.testing.assert_close(fast(*inputs), function(*inputs), equal_nan=True)
    assert_only_generated_code_ran(fast)
    assert op in kiln.explain(fast).jit_ops


def padding_with_a_wholly_masked_row():
    return torch.arange(9) >= torch.tensor([[torch.randint(1, 9, ())], [9], [0]])


@pytest.mark.parametrize(
    "options", [{"need_weights": False}, {"average_attn_weights": False}, {}], ids=["output", "by head", "averaged"]
)
@pytest.mark.parametrize("masked", [False, True])
def test_multi_head_attention_agrees_with_eager(options, masked):
    layer = nn.MultiheadAttention(36, 4, batch_first=True).eval()
    assert_generated_as_eager(
        lambda x, padding: layer(x, x, x, key_padding_mask=padding if masked else None, **options),
        lambda: (torch.randn(3, 9, 36), padding_with_a_wholly_masked_row()),
        "aten::_native_multi_head_attention",
    )


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
@pytest.mark.parametrize("mask", [None, "causal", "padding"])
def test_an_encoder_layer_agrees_with_eager(norm_first, activation, mask):
    layer = nn.TransformerEncoderLayer(36, 4, 65, activation=activation, batch_first=True, norm_first=norm_first).eval()

    def make_inputs():
        causal = nn.Transformer.generate_square_subsequent_mask(9) if mask == "causal" else None
        return torch.randn(3, 9, 36), causal, padding_with_a_wholly_masked_row() if mask == "padding" else None

    assert_generated_as_eager(layer, make_inputs, "aten::_transformer_encoder_layer_fwd")


def test_long_attention_written_by_hand_agrees_with_eager(cpu):
    def attend(query, key, value, hidden):
        return (query @ key.mT / 4).masked_fill(hidden, -1e9).softmax(-1) @ value

    assert_generated_as_eager(
        attend, lambda: (*torch.randn(3, 1, 2, 803, 16).clone().unbind(), torch.rand(803, 803) > 0.5), "aten::softmax"
    )
