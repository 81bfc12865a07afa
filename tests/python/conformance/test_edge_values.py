"""Values at which the order of a cast, or a division by zero, decides the result."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_only_generated_code_ran
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")


def generated_result(function, *inputs):
    """Traces with ones, so that no value of `inputs` can be in the plan."""
    fast = kiln.compile(function, example_inputs=tuple(map(torch.ones_like, inputs)))
    result = fast(*inputs)
    assert_only_generated_code_ran(fast)
    return result


def assert_generated_as_eager(function, *inputs):
    torch.testing.assert_close(generated_result(function, *inputs), function(*inputs), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8, torch.float64], ids=str)
def test_nansum_drops_a_nan_before_it_casts(dtype):
    x = torch.tensor([1.5, math.nan, 2.5]).repeat(2, 7)
    assert_generated_as_eager(lambda x: (x.nansum(dtype=dtype), x.nansum(1, dtype=dtype), x.nansum(0, dtype=dtype)), x)


def test_other_reductions_cast_each_element_first():
    def reductions(x):
        by_dtype = [(x.sum(dtype=to), x.prod(dtype=to)) for to in (torch.int64, torch.int8, torch.bool, torch.float64)]
        return by_dtype, x.nanmean(dtype=torch.float64), x.softmax(0, torch.float64), x.norm(dtype=torch.float64)

    assert_generated_as_eager(reductions, torch.tensor([1.5, -2.75, 100.5, 2.5, -101.75]))


@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [
        (torch.uint8, torch.tensor(256)),
        (torch.int8, torch.tensor(-512)),
        (torch.int32, torch.tensor(2**32)),
        (torch.float32, torch.tensor(1e-60, dtype=torch.float64)),
    ],
    ids=str,
)
def test_a_tensor_without_dimensions_takes_the_other_operands_dtype_first(dtype, scalar):
    ops = [torch.logical_and, torch.logical_or, torch.logical_xor, torch.eq, torch.lt, torch.maximum, torch.mul]
    assert_generated_as_eager(
        lambda x, s: [(op(x, s), op(s, x)) for op in ops], torch.tensor([0, 1, 2], dtype=dtype), scalar
    )


NORMS_WITHOUT_EPSILON = {
    "instance": lambda x: F.instance_norm(x, eps=0),
    "affine instance": lambda x: F.instance_norm(x, weight=x.new_full((4,), 2), bias=x.new_ones(4), eps=0),
    "batch": lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 0, False),
    "layer": lambda x: F.layer_norm(x, x.shape[-1:], eps=0),
    "group": lambda x: F.group_norm(x, 4, eps=0),
    "rms": lambda x: F.rms_norm(x, x.shape[-1:], eps=0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [7, 100])
@pytest.mark.parametrize("name", NORMS_WITHOUT_EPSILON)
def test_a_constant_is_normalised_without_an_epsilon_as_in_eager(name, length, dtype):
    x = torch.randn(1, 4, length, dtype=dtype)
    x[:, 0], x[:, 1], x[:, 2] = 0, 3, -0.375
    assert_generated_as_eager(NORMS_WITHOUT_EPSILON[name], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [7, 100])
def test_a_constant_has_no_spread(length, dtype):
    x = torch.tensor([0.1, 1e30, -3e38], dtype=dtype).outer(torch.ones(length, dtype=dtype))
    spread, centre = generated_result(lambda x: torch.std_mean(x, 1), x)
    assert not spread.any()
    assert torch.equal(centre, x[:, 0])


def test_an_epsilon_that_float32_cannot_hold_leaves_zeros_alone():
    assert_generated_as_eager(lambda x: F.instance_norm(x, eps=1e-50), torch.zeros(1, 2, 9))


@pytest.mark.parametrize("channels", [3, 32], ids=["direct", "winograd"])
def test_a_running_variance_of_zero_after_a_convolution_gives_eagers_infinities(channels):
    conv, mean, variance = nn.Conv2d(channels, 32, 3), torch.zeros(32), torch.ones(32)
    mean[5], variance[4:6] = 0.5, 0
    norm = nn.BatchNorm2d(32).eval()
    norm.running_mean, norm.running_var = mean, variance

    def model(x):
        return torch.batch_norm(
            conv(x), norm.weight, norm.bias, norm.running_mean, norm.running_var, False, 0, 0, False
        )

    x = torch.randn(1, channels, 26, 26)
    assert model(x).isinf().any()
    assert_generated_as_eager(model, x)


@pytest.mark.parametrize(
    ("mode", "size"), [("linear", (5,)), ("bilinear", (5, 5)), ("bilinear", (5, 8)), ("trilinear", (5, 5, 5))]
)
def test_a_linear_resize_to_the_same_size_treats_an_infinity_as_eager_does(mode, size):
    x = torch.randn(1, 2, *[5] * len(size))
    x[(0, 1, *[2] * len(size))] = math.inf
    assert_generated_as_eager(lambda x: F.interpolate(x, size, mode=mode), x)


# Eager's own kernels disagree on the cases below. docs/accuracy.md says which one kiln follows.


def test_an_infinite_weight_meets_the_padding_as_in_eagers_native_convolution(monkeypatch):
    layer = nn.Conv2d(16, 16, 3, padding=1)
    layer.weight[0, 0, 0, 0] = math.inf
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_generated_as_eager(layer, torch.rand(2, 16, 20, 20) + 1)


@pytest.mark.parametrize("length", [3, 40])
def test_a_nan_in_a_query_gives_what_the_math_backend_does(length):
    query, key, value = (torch.randn(1, 2, length, 8) for _ in range(3))
    query[0, 0, 1, 0] = math.nan
    result = generated_result(F.scaled_dot_product_attention, query, key, value)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(result, F.scaled_dot_product_attention(query, key, value), equal_nan=True)
