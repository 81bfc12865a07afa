"""Winograd's method: its error against float64, and the direct path for values that it would spread."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_only_generated_code_ran
from torch import nn
from torch.export import Dim

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")

# Relative to the largest output. docs/accuracy.md states these.
MOST_ERROR = {"direct": 3e-6, "winograd": 1e-5}


def compiled_result(layer, x, winograd):
    fast = kiln.compile(layer, winograd=winograd)
    fast(torch.ones_like(x))
    result = fast(x)
    assert_only_generated_code_ran(fast)
    return result


@pytest.mark.parametrize(
    ("channels", "filters", "image", "padding"),
    [(64, 64, (56, 56), 1), (256, 256, (14, 14), 1), (35, 47, (19, 30), 2), (48, 32, (33, 9), 0)],
)
def test_error_is_within_the_documented_bound(channels, filters, image, padding, cpu, full, show):
    layer = torch.nn.Conv2d(channels, filters, 3, padding=padding)
    x = torch.randn(2, channels, *image).relu()
    exact = copy.deepcopy(layer).double()(x.double())
    results = {method: compiled_result(layer, x, method == "winograd") for method in MOST_ERROR} | {"eager": layer(x)}
    assert not torch.equal(results["direct"], results["winograd"]), "one method served both"

    errors = {method: ((y - exact).abs().max() / exact.abs().max()).item() for method, y in results.items()}
    if full:
        show(f"{layer} on {image} under {cpu}: {', '.join(f'{name} {error:.1e}' for name, error in errors.items())}")
    for method, bound in MOST_ERROR.items():
        assert errors[method] <= bound


NO_DATA = [math.nan, math.inf, -math.inf, -3.4e38, 9.97e36, 1e10, -9999.0, -999.0]


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second, self.beside = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(3))
        self.norm = nn.BatchNorm2d(channels).eval()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.second(self.norm(self.first(x)).relu()) + self.beside(x) + x


def assert_spreads_as_in_eager(fast, model, x, where, value):
    """Outputs that do not depend on `x[where]` keep their values, and the others are NaN where eager's are."""
    x = x.clone()
    x[where] = math.nan
    is_apart = ~model(x).isnan()
    x[where] = value
    got, want = fast(x), model(x)
    assert is_apart.any()
    torch.testing.assert_close(got[is_apart], want[is_apart], rtol=1e-5, atol=1e-5 * want[is_apart].abs().max().item())
    if not math.isfinite(value):
        torch.testing.assert_close(got, want, equal_nan=True)
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(64, 64, 3, padding=1, bias=False), (1, 64, 32, 32)),
        (lambda: nn.Conv2d(256, 256, 3, padding="same"), (1, 256, 7, 7)),
        (lambda: nn.Sequential(nn.Conv2d(35, 47, 3), nn.Conv2d(47, 32, 3), nn.MaxPool2d(2)), (2, 35, 21, 30)),
        (lambda: Residual(32), (2, 32, 16, 24)),
        (lambda: nn.Conv2d(32, 48, 3, padding=(1, 2), padding_mode="reflect"), (1, 32, 25, 27)),
        (lambda: nn.Conv2d(32, 32, 3, padding=3), (3, 32, 18, 21)),
        (lambda: Residual(32), (1, 32, 8, 24)),
    ],
    ids=["whole tiles", "small tiles", "unpadded", "residual", "reflected", "wide padding", "one task"],
)
def test_a_no_data_value_spoils_only_the_outputs_that_depend_on_it(make, shape, cpu):
    model, x = make(), torch.randn(shape)
    fast = kiln.compile(model, example_inputs=(x,))
    ordinary = fast(x)
    for value in NO_DATA:
        for where in [(0, 5, 3, 4), (-1, ..., -1, -1), (0, ..., 0, 0), (0, ..., slice(0, shape[2] // 2), slice(None))]:
            assert_spreads_as_in_eager(fast, model, x, where, value)
    assert torch.equal(fast(x), ordinary)


@pytest.mark.parametrize(
    "options", [{"groups": 2}, {"groups": 32}, {"stride": 2}, {"dilation": 2}, {"kernel_size": 5}], ids=str
)
def test_other_convolutions_keep_a_no_data_value_apart_too(options):
    layer, x = nn.Conv2d(32, 32, **{"kernel_size": 3, "padding": 1} | options), torch.randn(2, 32, 19, 22)
    fast = kiln.compile(layer, example_inputs=(x,))
    for value in NO_DATA:
        assert_spreads_as_in_eager(fast, layer, x, (1, 17, 8, 9), value)


@pytest.mark.parametrize(
    "use",
    [
        lambda y, z: y.mean(1),
        lambda y, z: y * z.sigmoid(),
        lambda y, z: torch.cat([y.relu(), z], 1),
        lambda y, z: F.layer_norm(y.permute(0, 2, 3, 1), (32,)),
        lambda y, z: F.interpolate(y, scale_factor=2)[..., 3:, :],
        lambda y, z: z[:, 1:5].add_(y[:, 9:13]),
    ],
    ids=["mean", "gate", "cat", "layer norm", "resize", "write"],
)
def test_whatever_is_fused_with_the_convolution_sees_the_direct_result(use):
    first, second, x = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), torch.randn(2, 32, 24, 24)

    def model(x):
        return use(first(x), second(x))

    assert_spreads_as_in_eager(kiln.compile(model, example_inputs=(x,)), model, x, (1, 7, 9, 10), math.nan)


def test_outputs_that_see_only_padding_are_spared_too():
    layer, x = nn.Conv2d(32, 32, 3, padding=3), torch.randn(1, 32, 28, 28)
    assert_spreads_as_in_eager(kiln.compile(layer, example_inputs=(x,)), layer, x, ..., 1e10)


@pytest.mark.parametrize(("scale", "value"), [(0, -9999), (0, 1e10), (1e-6, -1), (1e4, 1e10)])
def test_a_no_data_value_is_judged_by_the_size_of_its_neighbours(scale, value):
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.randn(1, 64, 32, 32) * scale
    assert_spreads_as_in_eager(kiln.compile(layer, example_inputs=(x,)), layer, x, (0, ..., 15, 16), value)


def test_a_no_data_value_is_seen_beside_a_channel_in_larger_units():
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 32, 32)
    x[:, 0] *= 1e5
    layer.weight[:, 0] /= 1e5
    assert_spreads_as_in_eager(kiln.compile(layer, example_inputs=(x,)), layer, x, (0, 1, 15, 16), -9999)


def test_a_loaded_file_with_ranges_keeps_no_data_values_apart_at_every_size():
    model, file = Residual(32).eval(), io.BytesIO()
    ranges = (dict.fromkeys((0, 2, 3), Dim.AUTO),)
    kiln.save(kiln.compile(model, example_inputs=(torch.randn(2, 32, 24, 28),), dynamic_shapes=ranges), file)
    file.seek(0)
    fast = kiln.load(file)
    for batch, height, width in [(2, 24, 28), (3, 9, 31), (2, 18, 8)]:
        for value in NO_DATA:
            assert_spreads_as_in_eager(fast, model, torch.randn(batch, 32, height, width), (-1, 3, -1, -2), value)
    assert kiln.explain(fast).compilations == 1


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_weight_that_is_not_finite_gives_eagers_infinities(value):
    layer, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 34, 34)
    fast = kiln.compile(layer, example_inputs=(x,))
    layer.weight[3, 5, 1, 2] = value
    torch.testing.assert_close(fast(x), layer(x), equal_nan=True)
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize("size", [30, 32])
def test_ordinary_images_stay_on_winograds_method(size):
    layer, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), torch.randn(1, 32, size, size).relu()
    with_zeros = x.clone()
    with_zeros[..., 5:19, :21] = 0
    fading = x * torch.logspace(0, -3, size)
    fast = kiln.compile(layer, example_inputs=(x,))
    for image in [x, x * 1e-6, x * 1e6, with_zeros, with_zeros * 1e-6, fading]:
        # One NaN takes the whole layer down the direct path, which rounds differently.
        spoiled = image.clone()
        spoiled[0, 0, 0, 0] = math.nan
        assert not torch.equal(fast(image)[..., 8:, 8:], fast(spoiled)[..., 8:, 8:])
    assert_only_generated_code_ran(fast)
