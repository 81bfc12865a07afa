"""Models in bfloat16 and float16, and under autocast."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kiln

HALVES = [torch.bfloat16, torch.float16]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(24, 64, batch_first=True), nn.Linear(64, 9)

    def forward(self, x):
        return self.head(self.gru(x)[0])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 12)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return F.gelu(x + self.out(mixed.transpose(1, 2).flatten(2)))


def cnn():
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)]
    layers += [nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, groups=32), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 2000, bias=False))


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(37, 130), nn.SiLU(), nn.Linear(130, 70), nn.Softmax(-1)), (9, 37)),
    "one_row": (lambda: nn.Sequential(nn.Linear(64, 200), nn.RMSNorm(200), nn.Linear(200, 300)), (1, 64)),
    "cnn": (cnn, (6, 3, 18, 18)),
    "attention": (Block, (2, 70, 48)),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (3, 20, 32)),
    "recurrent": (Recurrent, (5, 7, 24)),
}


def error_of(result, exact):
    return (result.double() - exact).norm() / exact.norm()


def assert_generated(fast, calls):
    report = kiln.explain(fast)
    assert (report.compiled_calls, report.fallback_calls, report.aten_ops) == (calls, 0, {}), report


def assert_same(result, expected):
    assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_of_halves_is_as_close_to_float64_as_eager(name, dtype, instruction_set):
    build, shape = MODELS[name]
    model = build().eval().to(dtype)
    fast = kiln.compile(model)
    fast(torch.randn(shape).to(dtype))
    x = torch.randn(shape).to(dtype)
    result, exact = fast(x), copy.deepcopy(model).double()(x.double())
    assert_generated(fast, 2)
    assert result.dtype == dtype
    assert error_of(result, exact) <= error_of(model(x), exact)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["mlp", "cnn", "attention", "encoder"])
@torch.no_grad()
def test_autocast_is_compiled_with_eagers_dtypes(name, dtype):
    build, shape = MODELS[name]
    errors = torch.zeros(2, dtype=torch.float64)
    # Both share the error of rounding the weights, beside which chance would decide for a single model.
    for _ in range(8):
        model, x = build().eval(), torch.randn(shape)
        fast, exact = kiln.compile(model), copy.deepcopy(model).double()(x.double())
        with torch.autocast("cpu", dtype):
            expected = model(x)
            fast(torch.randn(shape))
            result = fast(x)
        assert result.dtype == expected.dtype
        errors += torch.stack([error_of(result, exact), error_of(expected, exact)])
        assert_close(fast(x), model(x))
        assert_generated(fast, 3)
    assert errors[0] <= errors[1]


@torch.no_grad()
def test_a_block_that_turns_autocast_on_or_off_is_kept_in_the_file():
    weight = torch.randn(32, 32)

    def mixed(x):
        with torch.autocast("cpu", enabled=False):
            wide = x @ weight
        with torch.autocast("cpu", torch.float16):
            return wide, x @ weight

    fast, file = kiln.compile(mixed), io.BytesIO()
    with torch.autocast("cpu"):
        fast(torch.randn(4, 32))
    kiln.save(fast, file)
    loaded, x = kiln.load(io.BytesIO(file.getvalue())), torch.randn(4, 32)
    with torch.autocast("cpu"):
        assert_close(loaded(x), mixed(x))
    assert_generated(loaded, 1)
    with pytest.raises(kiln.InputMismatch, match="under autocast to bfloat16"):
        loaded(x)


@torch.no_grad()
def test_a_file_without_a_trace_for_autocast_replays_under_it():
    model, x, file = nn.Linear(20, 20).eval(), torch.randn(3, 20), io.BytesIO()
    kiln.save(kiln.compile(model, example_inputs=(x,)), file)
    loaded = kiln.load(io.BytesIO(file.getvalue()))
    with torch.autocast("cpu"), pytest.warns(kiln.FallbackWarning, match="autocast"):
        assert_same(loaded(x), model(x))


@torch.no_grad()
def test_ranges_under_autocast_are_refused_with_the_cause():
    fast = kiln.compile(nn.Linear(20, 20).eval())
    with torch.autocast("cpu"):
        for rows in (3, 5):
            fast(torch.randn(rows, 20))
    with pytest.raises(kiln.NotTraceable, match="under autocast"):
        kiln.save(fast, io.BytesIO(), any_size=True)


def test_gradients_under_autocast_are_compiled_and_as_close_to_float64_as_eagers():
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 4))
    twin, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    fast = kiln.compile(model)
    for _ in range(8):
        x = torch.randn(5, 20)
        exact(x.double()).square().sum().backward()
        for one in (fast, twin):
            with torch.autocast("cpu"):
                loss = one(x).float().square().sum()
            loss.backward()
    ours, eagers, right = (torch.cat([w.grad.flatten() for w in one.parameters()]) for one in (model, twin, exact))
    assert ours.dtype == eagers.dtype
    assert error_of(ours, right) <= error_of(eagers, right)
    assert kiln.explain(fast).compiled_backward_passes == 7


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_widens_and_every_float_near_one_rounds_as_in_eager(dtype, instruction_set):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    midpoints = ((halves[:-1].double() + halves[1:].double()) / 2).float()
    nudged = (midpoints.view(torch.int32)[:, None] + torch.arange(-1, 2)).int().view(torch.float32).flatten()
    floats = torch.cat([halves.float(), nudged, torch.tensor([65519.0, 65520, 1e10, -3.4e38, 1e-45, 2.9e-8])])
    fast = kiln.compile(lambda narrow, wide: (narrow.float(), wide.to(dtype)))
    fast(torch.zeros_like(halves), torch.zeros_like(floats))
    assert_same(fast(halves, floats), (halves.float(), floats.to(dtype)))
    assert_generated(fast, 2)


EXACT = {
    "a_round_trip": lambda x, h: x - x.to(h.dtype).float(),
    "a_round_trip_with_arithmetic": lambda x, h: x.to(h.dtype) - x.to(h.dtype).clone().copy_(x),
    "a_result_that_is_compared": lambda x, h: (h * 1.1 == (h * 1.1).float().to(h.dtype), (h * 1.1).argmax(-1)),
    "a_number_that_is_compared": lambda x, h: (h * 0 + 0.1) == 0.1,
    "a_threshold_from_aten": lambda x, h: (lambda y: y >= y.topk(3).values[:, -1:])(h * 1.1),
    "a_cache_written_in_place": lambda x, h: h.clone().index_copy_(0, torch.tensor([2, 0]), h[:2] * 3),
    "a_lookup": lambda x, h: F.embedding(x.abs().long(), h),
    "a_mix_of_halves": lambda x, h: h.bfloat16() * h.half(),
    "a_number_that_decides": lambda x, h: (lambda y: (F.hardshrink(y, 0.1), y % 0.1))(torch.full_like(h, 0.1)),
    "constants": lambda x, h: (torch.zeros_like(h), torch.full_like(h, 0.1).float(), F.pad(h, (1, 2), value=0.3)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", EXACT)
def test_a_rounding_that_the_model_can_see_is_kept(name, dtype):
    fast = kiln.compile(EXACT[name])
    for _ in range(2):
        arguments = torch.randn(9, 50), torch.randn(9, 50).to(dtype)
        assert_same(fast(*arguments), EXACT[name](*arguments))
    assert kiln.explain(fast).compiled_calls == 2


@torch.no_grad()
def test_a_product_that_the_model_asks_for_in_float32_rounds_nothing():
    weight = torch.randn(64, 64).bfloat16()
    fast = kiln.compile(lambda x: x @ weight.float())
    for _ in range(2):
        x = torch.randn(16, 64)
        assert_close(fast(x), x @ weight.float())
    assert_generated(fast, 2)


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bfloat16, 1000.2), (torch.float16, 1000.2), (torch.float16, 2.0**17)]
)
@torch.no_grad()
def test_float32_weights_that_came_from_halves_may_later_take_any_values(dtype, value):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(9))).to(dtype).float().eval()
    fast, x = kiln.compile(model), torch.randn(3, 1024)
    fast(torch.randn(3, 1024))
    assert_close(fast(x), model(x))
    model[8].weight[5, 7] = value
    for _ in range(2):
        assert error_of(fast(x), model(x)) < 1e-5
    assert_generated(fast, 4)
