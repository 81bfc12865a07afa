"""What a server needs when it meets new sizes."""

import concurrent.futures

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import kiln
import models
from support import compiled_calls, ignoring, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def test_shapes_that_can_share_no_plan_stay_right_and_stop_being_compiled():
    def weighted(x):
        return sum(row.sin() * place for place, row in enumerate(x))

    fast = kiln.compile(weighted)
    with ignoring(kiln.FallbackWarning):
        for count in range(1, 151):
            x = torch.randn(count, 4, dtype=torch.float64)
            assert_close(fast(x), weighted(x))
    assert 1 < kiln.explain(fast).compilations < 100


def test_without_compile_on_call_only_a_warm_up_compiles():
    model = models.Cnn().eval()
    fast = kiln.compile(model, example_inputs=models.images(4), compile_on_call=False)
    kiln.warm_up(fast, models.images(2), temperature=2.0)
    with compiled_calls(fast):
        fast(models.images(2), 2.0)
    with one_warning(kiln.FallbackWarning, "compile_on_call"):
        for images in (models.images(3), models.images(4)):
            assert_close(fast(images), model(images))
        fast(models.images(2), 3.0)
    with compiled_calls(fast):
        fast(models.images(2), 2.0)
    assert kiln.explain(fast).compilations == 1
    with pytest.raises(kiln.NotTraceable, match="no warm-up"):
        kiln.compile(model, compile_on_call=False, strict=True)(models.images())


@pytest.mark.parametrize("loaded", [False, True])
def test_a_warm_up_without_arguments_covers_the_ranges(loaded):
    def outer(x, *, y):
        return x[:, None] * y.exp()

    shapes = {"x": [Dim("rows")], "y": [Dim("columns")]}
    example = {"x": torch.randn(1), "y": torch.randn(5)}
    fast = kiln.compile(outer, example_inputs=example, dynamic_shapes=shapes, compile_on_call=False)
    fast = kiln.load(saved(fast)) if loaded else fast
    kiln.warm_up(fast)
    assert kiln.explain(fast).compilations == 4
    for rows, columns in [(1, 1), (1, 30), (7, 1), (9, 100)]:
        x, y = torch.randn(rows), torch.randn(columns)
        with compiled_calls(fast):
            assert_close(fast(x, y=y), outer(x, y=y))


def test_other_threads_run_their_plans_while_one_compiles():
    def grow(x):
        for width in range(len(x) - 1):
            x = torch.cat([x.softmax(1), x[:, :1]], 1) * width
        return x.exp()

    fast, small = kiln.compile(grow, strict=True), torch.randn(1, 4)
    fast(small)
    calls_meanwhile = 0
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(torch.no_grad()(fast), torch.randn(24, 4))
        while not compiling.done():
            is_traced = kiln.explain(fast).traces == 2
            result = fast(small)
            calls_meanwhile += is_traced and kiln.explain(fast).compilations == 1
        compiling.result()
    assert_close(result, small.exp())
    assert calls_meanwhile > 10
    assert kiln.explain(fast).fallback_calls == 0
