"""Kernels whose sizes vary: one plan must serve every size, on either side of each tile, block and vector."""

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_only_generated_code_ran
from torch import nn
from torch.export import Dim

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")

LENGTHS = [(3, 9), (2, 2), (5, 3), (2, 5), (6, 6), (7, 16), (2, 17), (4, 33), (13, 49), (2, 64), (3, 101)]
IMAGES = [(2, 12, 13), (3, 8, 8), (2, 9, 30), (5, 16, 11), (2, 27, 23), (2, 10, 57)]


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


def assert_one_plan_serves(model, shapes, dims, aten_ops=()):
    model = model.eval()
    example = (torch.randn(shapes[0]),)
    fast = kiln.compile(model, example_inputs=example, dynamic_shapes=(dict.fromkeys(dims, Dim.AUTO),), strict=True)
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-5, atol=2e-5, check_stride=True)
    report = kiln.explain(fast)
    assert (report.compilations, report.compiled_calls) == (1, len(shapes)), report
    if aten_ops:
        assert set(report.aten_ops) == set(aten_ops)
    else:
        assert_only_generated_code_ran(fast)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def attention(x, qkv):
    query, key, value = map(heads, qkv(x).chunk(3, -1))
    seen = (x[..., 0] > -1)[:, None, None, :]
    by_hand = (query @ key.mT / 4).masked_fill(~seen, -1e9).softmax(-1) @ value
    masked = F.scaled_dot_product_attention(query, key, value, attn_mask=seen)
    causal = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return (by_hand + masked + causal).transpose(1, 2).flatten(2)


def rows_and_reductions(x, norm, dense):
    y = F.gelu(dense(norm(x)))
    return (
        y.mean(1),
        x.softmax(1),
        x.argmax(1),
        x.var(dim=(0, 1), correction=0),
        x.amax(0),
        x.mT @ x / x.shape[1],
        x @ x.mT / 4,
    )


def movement(x):
    length = x.shape[1]
    places = torch.arange(length)
    joined = torch.cat([x, x[:, -1:], x.flip(1)], 1)
    joined[:, 1:3].mul_(2)
    padded = F.pad(x.mT, (1, 2), value=3.0)
    return joined, padded, x[:, ::2, 3] + length, x[:, length - 1 - places], (places[:, None] < places).tril(2)


def block(channels):
    return nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def convolutions(x, stem, wide, depthwise, strided):
    x = stem(x).relu()
    x = F.max_pool2d(wide(x) + x, 3, 2, 1)
    y = strided(depthwise(x))
    return y, F.adaptive_avg_pool2d(y, 1).flatten(1), F.avg_pool2d(x, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lambda(attention, qkv=nn.Linear(20, 60)),
        lambda: Lambda(rows_and_reductions, norm=nn.LayerNorm(20), dense=nn.Linear(20, 70)),
    ],
    ids=["attention", "reductions"],
)
def test_one_plan_serves_every_batch_and_length(cpu, make):
    assert_one_plan_serves(make(), [(*sizes, 20) for sizes in LENGTHS], dims=(0, 1))


def test_one_plan_moves_data_at_every_batch_and_length(cpu):
    # Export leaves out the length at which a slice with a step of 2 has one row.
    assert_one_plan_serves(Lambda(movement), [(*sizes, 20) for sizes in LENGTHS if sizes[1] > 2], dims=(0, 1))


def test_one_plan_serves_every_batch_height_and_width(cpu):
    model = Lambda(
        convolutions,
        stem=nn.Conv2d(3, 32, 5, padding=2),
        wide=block(32),
        depthwise=nn.Conv2d(32, 32, 3, padding=1, groups=32),
        strided=nn.Conv2d(32, 19, 3, 2, 1),
    )
    assert_one_plan_serves(model, [(batch, 3, height, width) for batch, height, width in IMAGES], dims=(0, 2, 3))


def test_an_aten_step_gets_each_calls_sizes_and_arguments():
    model = Lambda(lambda x: x.relu().logcumsumexp(1) + x.renorm(2, 0, x.shape[1]))
    assert_one_plan_serves(model, [(*sizes, 4) for sizes in LENGTHS], (0, 1), ["aten::logcumsumexp", "aten::renorm"])


def test_a_view_without_a_rule_gets_a_plan_for_each_size_and_stays_right():
    model = Lambda(lambda x: (x @ x.T).diagonal() * 2)
    fast = kiln.compile(model, example_inputs=(torch.randn(3, 4),), dynamic_shapes=({0: Dim.AUTO},), strict=True)
    for rows in (3, 5, 3):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), model(x))
    report = kiln.explain(fast)
    assert (report.compilations, report.compiled_calls) == (2, 3), report
