"""The error of the generated float32 functions, in units in the last place of the float64 result."""

import math

import numpy
import pytest
import torch
from agreement import assert_only_generated_code_ran

import kiln

# docs/accuracy.md states these.
MOST_ULP = {"exp": 1.5, "log": 1.5, "tanh": 7, "erf": 8, "sigmoid": 3}
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
BATCH = 1 << 16


def every_nth_float(step):
    """Batches of one size, spread evenly over all bit patterns."""
    for first in range(0, 1 << 32, BATCH * step):
        yield torch.arange(first, first + BATCH * step, step).to(torch.int32).view(torch.float32)


def ulp_error(got, exact):
    spacing = torch.exp2((exact.abs().clamp(min=SMALLEST_NORMAL).log2().floor()) - 23)
    is_same = (got == exact.float()) & got.isinf() | got.isnan() & exact.isnan()
    return torch.where(is_same, 0, (got - exact).abs() / spacing).nan_to_num(math.inf)


@pytest.mark.parametrize("name", MOST_ULP)
def test_error_is_within_the_documented_bound(name, cpu, full, show):
    function = getattr(torch, name)
    fast = kiln.compile(function)
    worst = 0
    for x in every_nth_float(127 if full else 8191):
        got, exact = fast(x), function(x.double())
        if name == "sigmoid":
            # Where exp(-x) overflows the result is 0, as eager's is, rather than subnormal.
            exact = torch.where((exact < SMALLEST_NORMAL) & (got == 0), 0, exact)
        worst = max(worst, ulp_error(got, exact).max().item())
    if full:
        show(f"{name} under {cpu}: {worst:.2f} ULP")
    assert worst <= MOST_ULP[name]
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize(("name", "start"), [("tanh", 10), ("erf", 4.5)])
def test_saturating_functions_reach_exactly_one_and_never_pass_it(name, start, cpu):
    fast = kiln.compile(getattr(torch, name))
    large = torch.cat([torch.linspace(start, 30, BATCH), torch.logspace(2, 38, 100), torch.tensor([math.inf])])
    assert (fast(large) == 1).all()
    assert (fast(-large) == -1).all()
    assert (fast(torch.linspace(2, start, len(large))) <= 1).all()
    assert_only_generated_code_ran(fast)


@pytest.mark.parametrize("name", MOST_ULP)
def test_zeros_infinities_and_nan_give_exactly_what_eager_does(name, cpu):
    function = getattr(torch, name)
    fast = kiln.compile(function)
    fast(torch.ones(35))
    x = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan]).repeat(7)
    assert list(map(str, fast(x).tolist())) == list(map(str, function(x).tolist()))
    assert_only_generated_code_ran(fast)


# fmt: off
LIBRARY_FUNCTIONS = [
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "lgamma",
    "log", "log10", "log1p", "log2", "sin", "sinh", "tan", "tanh",
]
# fmt: on


def reference(name, x):
    """Eager's result, except that in some versions and dtypes its sinh and cosh overflow where the value is finite."""
    if name not in ("sinh", "cosh"):
        return getattr(torch, name)(x)
    with numpy.errstate(over="ignore"):
        return torch.from_numpy(getattr(numpy, name)(x.numpy()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_function_agrees_with_eager_over_the_whole_range(dtype, cpu):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(math.log2(limits.tiny) - 8, math.log2(limits.max) - 0.01, 5000, 2, dtype=dtype)
    near_overflow = math.log(limits.max) + torch.linspace(-2, 2, 500, dtype=dtype)
    x = torch.cat([sizes, -sizes, near_overflow, -near_overflow])
    for name in LIBRARY_FUNCTIONS:
        fast = kiln.compile(getattr(torch, name))
        fast(torch.ones_like(x))
        got, want = fast(x), reference(name, x)
        wrong = ~got.isclose(want, rtol=16 * limits.eps, atol=limits.tiny, equal_nan=True)
        assert not wrong.any(), f"{name} of {x[wrong]} is {got[wrong]} and not {want[wrong]}"
        assert_only_generated_code_ran(fast)
