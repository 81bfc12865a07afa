"""The kernels of the `precision` option."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln

# The relative error of one layer with normal weights and inputs.
ERRORS = {"bfloat16": 0.004, "int8": 0.012, "int4": 0.08}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def error_of(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


def compiled_result(model, x, precision):
    fast = kiln.compile(model.eval(), precision=precision)
    fast(torch.randn_like(x))
    result = fast(x)
    report = kiln.explain(fast)
    assert (report.compiled_calls, report.fallback_calls, report.aten_ops) == (2, 0, {}), report
    return result


class Transposed(nn.Module):
    def __init__(self, depth, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(depth, columns))

    def forward(self, x):
        return x @ self.weight


class States(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


LAYERS = {
    "one_row": (lambda: nn.Linear(192, 96), (1, 192)),
    "odd_sizes": (lambda: nn.Linear(201, 77), (3, 13, 201)),
    "one_group": (lambda: nn.Linear(17, 9), (40, 17)),
    "transposed": (lambda: Transposed(1100, 130), (20, 1100)),
    "convolution": (lambda: nn.Conv2d(64, 40, 3, padding=1), (2, 64, 9, 11)),
    "strided_groups": (lambda: nn.Conv2d(48, 32, 3, stride=2, groups=2), (1, 48, 12, 12)),
    "dilated_1d": (lambda: nn.Conv1d(160, 16, 3, dilation=2), (2, 160, 21)),
    "three_channels": (lambda: nn.Conv2d(3, 24, 7, stride=2, padding=3), (2, 3, 20, 20)),
    "lstm": (lambda: States(nn.LSTM(32, 128, bidirectional=True)), (6, 3, 32)),
}


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_its_precisions_error(name, precision, instruction_set):
    build, shape = LAYERS[name]
    model, x = build(), torch.randn(shape)
    result = compiled_result(model, x, precision)
    assert result.dtype == torch.float32
    may_stay_wide = precision == "bfloat16" and isinstance(model, nn.Conv1d | nn.Conv2d)
    assert (0 if may_stay_wide else 0.001) <= error_of(result, model(x)) < ERRORS[precision]


@pytest.mark.parametrize(("precision", "levels"), [("int8", (-127, 127)), ("int4", (0, 15))])
def test_sums_of_the_largest_integers_are_exact(precision, levels, instruction_set):
    model = nn.Linear(256, 48, bias=False)
    model.weight.copy_(torch.tensor(levels)[torch.randint(2, (48, 256))])
    model.weight[:2] = torch.tensor(levels)[:, None]
    x = torch.randint(2, (7, 256)) * 254.0 - 127
    x[:2] = torch.tensor([[127.0], [-127.0]])
    assert torch.equal(compiled_result(model, x, precision), model(x))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_rows_result_does_not_depend_on_its_batch(precision):
    model = nn.Sequential(nn.Linear(100, 128), nn.GELU(), nn.Linear(128, 50)).eval()
    fast, row = kiln.compile(model, precision=precision), torch.randn(1, 100)
    alone = fast(row)
    for rows in range(1, 40, 3):
        assert torch.equal(fast(torch.cat([torch.randn(rows, 100) * 1000, row]))[-1:], alone)
    assert kiln.explain(fast).fallback_calls == 0
    assert not torch.equal(alone, model(row))


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_value_that_is_not_finite_shows_where_eagers_does(precision, value, instruction_set):
    for model, x in ((nn.Linear(128, 40), torch.randn(5, 128)), (nn.Conv2d(32, 16, 3), torch.randn(1, 32, 7, 7))):
        x.view(-1)[200] = value
        model.weight.view(-1)[300] = value
        assert torch.equal(compiled_result(model, x, precision).isfinite(), model(x).isfinite())


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_any_size_of_input_keeps_its_digits(precision, scale):
    model, x = nn.Linear(128, 64, bias=False), torch.randn(6, 128) * scale
    result = compiled_result(model, x, precision).double()
    if scale == 0:
        assert_close(result, model(x).double(), rtol=0, atol=0)
    else:
        assert error_of(result, model(x).double()) < ERRORS[precision]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("depth", [7, 32])
def test_attention_keeps_bfloat16s_digits_at_any_length(depth, causal, cpu):
    # Attention takes the precision of its queries' layer, which here gives exact values.
    weight = torch.randint(2, (16, max(depth, 8))) * 2.0 - 1

    def attend(signs, key, value):
        query = (signs.sign() @ weight)[..., :depth] / 4
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal)

    fast = kiln.compile(attend, precision="int8")
    lengths = (2, 3, 8, 33, 50, 197, 300, 9, 64)
    for length in lengths:
        inputs = [torch.randn(2, 3, length, width) for width in (16, depth, depth)]
        fast(*(torch.randn_like(one) for one in inputs))
        assert 1e-4 < error_of(fast(*inputs), attend(*inputs)) < 0.006
    report = kiln.explain(fast)
    assert (report.compiled_calls, report.fallback_calls, report.aten_ops) == (2 * len(lengths), 0, {}), report


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("name", ["odd_sizes", "convolution", "three_channels"])
def test_integers_give_the_same_on_each_instruction_set(name, precision, instruction_set, monkeypatch):
    build, shape = LAYERS[name]
    model, x = build(), torch.randn(shape)
    result = compiled_result(model, x, precision)
    monkeypatch.setenv("KILN_CPU", "baseline")
    assert_close(result, compiled_result(model, x, precision))
