"""A float argument that changes from call to call is an input of one plan, unless the model needs its value."""

import collections
import json
import math
import numbers
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.v2 import functional

import kiln
from support import compiled_calls, ignoring, saved


def image(dtype=torch.float32):
    return (torch.rand(3, 6, 5) * (1 if dtype.is_floating_point else 255)).to(dtype)


def assert_same(got, want):
    assert type(got) is type(want)
    assert_close(got, want, equal_nan=True)
    if isinstance(want, torch.Tensor) and want.is_floating_point():
        assert torch.equal(got.signbit() & (got == 0), want.signbit() & (want == 0))


def assert_agrees(fast, values, dtype=torch.float32, eager=None):
    for value in values:
        x = image(dtype)
        assert_same(fast(x.clone(), value), (eager or kiln.original(fast))(x, value))


def warmed(function, dtype=torch.float32):
    fast = kiln.compile(function, strict=True)
    assert_agrees(fast, (0.7, 0.8), dtype)
    return fast


def converted(x, f):
    ratio = float(f)
    return x * ratio + (1 - ratio)


ONE_PLAN = {
    "scale": lambda x, f: (x * f).clamp(0, 1),
    "blend": lambda x, f: f * x + (1 - f) * x.flip(0),
    "operators": lambda x, f: (f - x) / f + f / (x + 1) - (x - -f) * abs(f / 3) + (2 / f + f * f),
    "comparisons": lambda x, f: (x < f).int() + (f <= x).int() + (x == f).int(),
    "in_place": lambda x, f: (x * 1.0).mul_(f).add_(x, alpha=1 - f).sub_(f).clamp_(max=f),
    "settings": lambda x, f: torch.lerp(x.float(), x.flip(1).float(), f).clamp(-1, f) ** f,
    "type_tests": lambda x, f: x * f if isinstance(f, float) and isinstance(f, numbers.Real) else x,
    "converted": converted,
    "limited": lambda x, f: x * min(max(f, 0.0), 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
@pytest.mark.parametrize("name", ONE_PLAN)
def test_fresh_floats_share_one_plan(name, dtype):
    fast = warmed(ONE_PLAN[name], dtype)
    with compiled_calls(fast, 5):
        assert_agrees(fast, [random.uniform(0.6, 1.5) for _ in range(5)], dtype)
    assert kiln.explain(fast).compilations == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("adjust", ["brightness", "contrast", "saturation"])
def test_torchvisions_colour_adjustments_share_one_plan_and_keep_their_errors(adjust, dtype):
    adjust = getattr(functional, f"adjust_{adjust}")
    fast = kiln.compile(adjust, strict=True)
    for factor in (0.5, 0.75, 1.25, 0.0, 1.5):
        x = image(dtype)
        assert_close(fast(x, factor), adjust(x, factor))
        with pytest.raises(ValueError, match=r"\(-0.25\) is not non-negative"):
            fast(x, -0.25)
    report = kiln.explain(fast)
    assert (report.compilations, report.compiled_calls, report.aten_ops) == (2, 5, {})


@pytest.mark.parametrize("name", ["scale", "blend", "comparisons", "limited", "settings"])
def test_zeros_infinities_and_nan_give_eagers_results(name):
    assert_agrees(warmed(ONE_PLAN[name]), (0.0, -0.0, 0.5, 0.9, math.inf, -math.inf, math.nan, 0.6))


def test_errors_that_depend_on_the_value_are_eagers():
    fast = warmed(lambda x, f: x.clamp(max=f) * (1 / f))
    with pytest.raises(ZeroDivisionError):
        fast(image(), 0.0)
    with pytest.raises(RuntimeError, match="overflow"):
        fast(image(), 1e300)
    assert_agrees(fast, [0.3])
    assert kiln.explain(fast).compilations == 2


def test_a_function_that_writes_to_its_argument_shares_a_plan_too():
    fast = warmed(lambda x, f: x.mul_(f))
    with compiled_calls(fast, 2):
        assert_agrees(fast, (0.1, 0.2))


def test_each_side_of_a_branch_gets_one_plan():
    fast = warmed(lambda x, f: x * f if f * 10 - 1 > 0 else x - f)
    assert_agrees(fast, (0.1, math.nextafter(0.1, 1), 0.05, 0.9, -3.0, math.nan))
    assert kiln.explain(fast).compilations == 3


NEED_THE_VALUE = {
    "float": lambda x, f: x * float(f),
    "math": lambda x, f: x * math.cos(f),
    "size": lambda x, f: x[:, : int(f * 5)] * f,
    "round": lambda x, f: x * round(f, 1) + f**2 + f % 0.3,
    "key": lambda x, f: x * {0.7: 1, 0.9: 2}.get(f, 3),
    "text": lambda x, f: x * len(f"{f}" + json.dumps(f)),
    "exact_type": lambda x, f: x * f if type(f) is float else x,
    "mapped_type": lambda x, f: x * f if set(map(type, [f])) == {float} else x,
    "method": lambda x, f: x * f.is_integer(),
    "numpy": lambda x, f: x * float(np.sqrt(f) * np.float64(2) * f),
    "factory": lambda x, f: x + torch.full((5,), f) + torch.tensor([f]),
    "resize": lambda x, f: torch.nn.functional.interpolate(x, scale_factor=f),
    "half": lambda x, f: x.bfloat16() * f,
    "returned": lambda x, f: (x * f, f + 1),
}


@pytest.mark.parametrize("name", NEED_THE_VALUE)
def test_a_float_whose_value_is_needed_stays_a_constant(name):
    fast = warmed(NEED_THE_VALUE[name])
    with compiled_calls(fast, 4):
        assert_agrees(fast, (1.0, 0.7, 0.8, 1.0))
    assert kiln.explain(fast).compilations == 3


def test_a_run_that_is_made_again_writes_and_draws_once():
    def noisy(x, f):
        return x.add_(torch.rand_like(x)) * math.exp(f)

    fast = kiln.compile(noisy, strict=True)
    for f in (0.1, 0.2, 0.3):
        ours = image()
        theirs = ours.clone()
        results = []
        for function, x in ((fast, ours), (noisy, theirs)):
            torch.manual_seed(1)
            results.append((function(x, f), x, torch.rand(1)))
        assert_close(*results)


def test_one_float_may_vary_while_another_is_needed():
    def crop(x, gain, *, part):
        return x[:, : int(part * 6)] * gain

    fast = kiln.compile(crop, strict=True)
    for part in (0.5, 1.0) * 4:
        x, gain = image(), random.random()
        assert_same(fast(part=part, gain=gain, x=x), crop(x, gain, part=part))
    assert kiln.explain(fast).compilations == 3


def test_a_rare_branch_has_its_effects_once_and_keeps_real_floats(capsys):
    kept, recent = [], collections.deque()
    plain, slotted = type("Plain", (), {})(), type("Slotted", (), {"__slots__": ("last",)})()

    def keeping(x, f):
        if f > 1:
            kept.append(f)
            recent.append(f * 2)
            if len(kept) == 1:
                plain.last, slotted.last = f, f
        return x * f

    def printing(x, f):
        if f > 1:
            print("large")
            print(json.dumps(f))
        return x * f

    for function in (keeping, printing):
        fast = kiln.compile(function)
        with ignoring(kiln.FallbackWarning):
            assert_agrees(fast, (0.7, 0.8, 1.5, 2.5, 0.9), eager=lambda x, f: x * f)
    stored = (*kept, *recent, plain.last, slotted.last)
    assert [(type(f), f) for f in stored] == [(float, f) for f in (1.5, 2.5, 3.0, 5.0, 1.5, 1.5)]
    assert capsys.readouterr().out.split() == ["large", "1.5", "large", "2.5"]


def test_a_float_passes_through_a_wrapper_inside_the_model():
    inner = kiln.compile(ONE_PLAN["blend"], strict=True)
    fast = kiln.compile(lambda x, f: inner(x, f) + 1, strict=True)
    assert_agrees(fast, (0.1, 0.2, 0.3, 0.4), eager=lambda x, f: ONE_PLAN["blend"](x, f) + 1)
    assert kiln.explain(fast).compilations == 2


def test_gradients_reach_the_weights():
    class Scaled(torch.nn.Linear):
        def forward(self, x, f):
            return super().forward(x) * f

    model = Scaled(5, 2).eval()
    fast = kiln.compile(model, strict=True)
    for f in (0.1, 0.2, 0.3):
        x = image()
        assert_close(*(torch.autograd.grad(one(x, f).square().sum(), model.weight) for one in (fast, model)))
    report = kiln.explain(fast)
    assert (report.traces, report.compilations, report.compiled_backward_passes) == (2, 3, 1)


def test_a_saved_trace_takes_any_float_and_constant_ones_still_run():
    scale = ONE_PLAN["scale"]
    fast = kiln.compile(scale, strict=True)
    fast(image(torch.uint8), 0.5)
    assert_agrees(fast, [0.6])
    bare = kiln.load(saved(fast))
    for _ in range(2):
        assert_agrees(bare, (0.25, 3.0), eager=scale)
        assert_agrees(bare, [0.5], torch.uint8, eager=scale)
    assert kiln.explain(bare).fallback_calls == 0
    with pytest.raises(kiln.InputMismatch, match=r"f: float as float64\[\]"):
        bare(image(torch.uint8), 0.25)


def test_a_saved_trace_refuses_the_side_that_it_lacks():
    def limited(x, f):
        return x * min(f, 1.0)

    with ignoring(kiln.SaveWarning):
        bare = kiln.load(saved(warmed(limited)))
    assert_agrees(bare, [0.2], eager=limited)
    with pytest.raises(kiln.InputMismatch):
        bare(image(), 1.5)
