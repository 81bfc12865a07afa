"""The error of a contraction does not grow with its length."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_only_generated_code_ran
from torch.export import Dim

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")

# Each with its operands' shapes, in which None is the length.
CONTRACTIONS = {
    "gram": (lambda v: v @ v.mT, [(16, None)]),
    "linear": (F.linear, [(9, None), (20, None)]),
    "bmm": (torch.bmm, [(2, 7, None), (2, None, 17)]),
    "einsum": (lambda a, b: torch.einsum("ikl,jkl->ij", a, b), [(8, None, 3), (8, None, 3)]),
    "mv": (torch.mv, [(16, None), (None,)]),
    "vector by matrix": (torch.matmul, [(None,), (None, 16)]),
    "convolution": (F.conv1d, [(1, 2, None), (16, 2, None)]),
    "grouped convolution": (lambda x, w: F.conv1d(x, w, groups=2), [(1, 4, None), (32, 2, None)]),
    "depthwise convolution": (lambda x, w: F.conv1d(x, w, groups=16), [(2, 16, None), (16, 1, None)]),
    "addmm": (torch.addmm, [(8, 16), (8, None), (None, 16)]),
    "tensordot": (torch.tensordot, [(8, 3, None), (3, None, 16)]),
    "attention by hand": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(2, 8, 8), (2, None, 8), (2, None, 8)]),
    "attention of one query": (F.scaled_dot_product_attention, [(1, 8, 1, 8), (1, 8, None, 8), (1, 8, None, 8)]),
    "attention": (F.scaled_dot_product_attention, [(1, 1, 8, 8), (1, 1, None, 8), (1, 1, None, 8)]),
}


def operands(shapes, length):
    """Positive, so that the sums grow and their errors with them."""
    return tuple(torch.rand([size or length for size in shape]) for shape in shapes)


def assert_about_as_exact_as_eager(fast, function, inputs):
    exact = function(*(x.double() for x in inputs))
    assert (fast(*inputs) - exact).abs().max() <= 4 * (function(*inputs) - exact).abs().max()
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_a_long_contraction_is_about_as_exact_as_eagers(name, cpu):
    function, shapes = CONTRACTIONS[name]
    for length in (512, 1031, 4096, 2**16):
        fast = kiln.compile(function, example_inputs=operands(shapes, length))
        assert_about_as_exact_as_eager(fast, function, operands(shapes, length))


def test_the_gram_matrix_of_a_million_samples_is_about_as_exact_as_eagers():
    function, shapes = CONTRACTIONS["gram"]
    fast = kiln.compile(function, example_inputs=operands(shapes, 2**20))
    assert_about_as_exact_as_eager(fast, function, operands(shapes, 2**20))


@pytest.mark.parametrize("name", ["gram", "bmm", "einsum", "attention"])
def test_one_plan_is_as_exact_at_every_length(name):
    function, shapes = CONTRACTIONS[name]
    length = Dim("length", min=2)
    ranges = tuple({shape.index(None): length} if None in shape else None for shape in shapes)
    fast = kiln.compile(function, example_inputs=operands(shapes, 50), dynamic_shapes=ranges)
    for size in (3, 511, 512, 513, 514, 1025, 2**16 + 1):
        assert_about_as_exact_as_eager(fast, function, operands(shapes, size))
    assert kiln.explain(fast).compilations == 1


@pytest.mark.parametrize("shape", [(16, 3000), (16, 300, 3, 3)], ids=["linear", "convolution"])
def test_a_long_product_with_packed_weights_is_about_as_exact_as_eagers(shape):
    weight = torch.rand(shape)

    def layer(x):
        return (F.linear if x.dim() == 2 else F.conv2d)(x, weight.to(x.dtype))

    fast = kiln.compile(layer, example_inputs=(torch.rand(shape),), winograd=False)
    assert_about_as_exact_as_eager(fast, layer, (torch.rand(shape),))


def test_a_long_dot_product_of_doubles_does_not_drift():
    x = torch.full((2**20 + 1,), 0.1, dtype=torch.float64)
    fast = kiln.compile(torch.dot, example_inputs=(x, x.clone()))
    assert fast(x, torch.ones_like(x)).item() == pytest.approx(math.fsum(x.tolist()), rel=2e-14, abs=0)
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_sum_does_not_drift_along_either_dimension(dim, dtype):
    x = torch.full((2**18, 16), 0.1, dtype=dtype).movedim(0, dim).contiguous()
    fast = kiln.compile(lambda x: x.sum(dim), example_inputs=(torch.ones_like(x),))
    exact = torch.full((16,), 0.1, dtype=dtype) * 2**18
    torch.testing.assert_close(fast(x), exact, rtol=64 * torch.finfo(dtype).eps, atol=0)
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize("edge", [math.inf, -math.inf, math.nan, 3e38])
def test_an_infinity_or_an_overflow_lasts_through_the_later_blocks(edge):
    a, b = torch.ones(8, 2000), torch.ones(2000, 16)
    fast = kiln.compile(torch.mm, example_inputs=(a, b))
    a[1, 5] = a[1, 900] = a[2, 1999] = edge
    torch.testing.assert_close(fast(a, b), a @ b, equal_nan=True)
    assert_only_generated_code_ran(fast)
