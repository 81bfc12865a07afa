"""What cannot be traced runs its own code, side effects included, and `explain` says why."""

import copy
import functools
import inspect
import itertools
import logging
import pickle
import random
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, ignoring, one_warning, running_the_original

pytestmark = pytest.mark.usefixtures("no_grad")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([models.mlp(), nn.Linear(3, 2)])
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for block in self.blocks:
            x = block(x)
        return x * self.calls


def test_a_module_that_counts_its_calls_is_followed():
    model = Counting().eval()
    twin = copy.deepcopy(model)
    fast = kiln.compile(model)
    line = inspect.getsourcelines(Counting.forward)[1] + 1
    with running_the_original(fast, "`calls`", f"test_fallbacks.py:{line}"):
        for _ in range(6):
            x = torch.randn(2, 4)
            assert_close(fast(x), twin(x))
    report = kiln.explain(fast)
    assert (fast.calls, report.fallback_calls, report.followed_calls, report.compilations) == (6, 2, 4, 2)
    assert report.jit_ops["aten::linear"] == 3 * report.compilations
    assert [set(vars(part)) for part in model.modules()] == [set(vars(part)) for part in twin.modules()]


def test_a_child_that_cannot_be_traced_is_followed_with_its_parent():
    model = nn.Sequential(Counting(), nn.ReLU()).eval()
    twin = copy.deepcopy(model)
    fast = kiln.compile(model)
    with running_the_original(fast, "`calls`"):
        for _ in range(6):
            x = torch.randn(2, 4)
            assert_close(fast(x), twin(x))
    assert {"aten::linear", "aten::mul", "aten::relu"} <= kiln.explain(fast).jit_ops.keys()
    assert pickle.loads(pickle.dumps(fast))[0].calls == 6


def test_strict_raises_where_a_call_would_fall_back():
    with pytest.raises(kiln.NotTraceable, match="`calls`"):
        kiln.compile(Counting().eval(), strict=True)(torch.randn(2, 4))
    with pytest.raises(kiln.NotTraceable, match="numpy.ndarray"):
        kiln.compile(torch.as_tensor, strict=True)(np.ones(2))


def appending():
    log = []
    return lambda x: (log.append(1), x * len(log))[1]


def counting_in_a_cell():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x * count

    return step


def remembering():
    last = {}

    def step(x):
        previous, last["x"] = last.get("x", x), x + 1
        return x - previous

    return step


def replacing_data():
    average = torch.zeros(3)

    def step(x):
        average.data = average * 0.5 + x
        return average + 0

    return step


def with_state(make, draw):
    state = make()
    return lambda x: x * draw(state)


def on_another_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * 2))
    thread.start()
    thread.join()
    return results[0] + 1


EFFECTS = {
    "list": appending,
    "cell": counting_in_a_cell,
    "dict": remembering,
    "data": replacing_data,
    "array": lambda: with_state(lambda: np.zeros(1), lambda a: float(np.add(a, 1, out=a)[0])),
    "iterator": lambda: with_state(itertools.count, next),
    "generator": lambda: with_state(lambda: (n * n for n in range(99)), next),
    "python_random": lambda: lambda x: x * random.random(),
    "python_choice": lambda: lambda x: random.choice([torch.sin, torch.cos, torch.exp])(x),
    "own_python_random": lambda: with_state(lambda: random.Random(1), lambda r: r.gauss()),
    "partial_random": lambda: with_state(lambda: functools.partial(random.random), lambda draw: draw()),
    "numpy_random": lambda: lambda x: x * np.random.rand(),
    "numpy_generator": lambda: with_state(lambda: np.random.default_rng(1), lambda r: r.random()),
    "torch_generator": lambda: with_state(
        lambda: torch.Generator().manual_seed(1), lambda g: torch.rand(3, generator=g)
    ),
    "thread": lambda: on_another_thread,
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_effects_on_python_state_and_random_draws_are_as_eager(kind):
    def results(function):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [function(torch.randn(3)) for _ in range(6)]

    fast = kiln.compile(EFFECTS[kind]())
    with running_the_original(fast, "test_fallbacks.py:"):
        got = results(fast)
    assert_close(got, results(EFFECTS[kind]()))
    assert kiln.explain(fast).traces <= 3


def test_printing_logging_and_the_clock_happen_on_every_call(capsys, caplog):
    def printing(x):
        print("step")
        return x + 1

    def logging_(x):
        logging.getLogger("model").warning("step")
        return x + 1

    for function, cause in ((printing, "print"), (logging_, "log"), (lambda x: x + time.time(), "time.time")):
        fast = kiln.compile(function)
        with running_the_original(fast, cause):
            for _ in range(4):
                fast(torch.ones(1))
    assert capsys.readouterr().out == "step\n" * 4
    assert caplog.messages == ["step"] * 4


def test_a_cache_that_the_first_call_fills_does_not_stop_compilation():
    class Caching(nn.Module):
        table = None

        def forward(self, x):
            logging.getLogger("model").debug("not shown")
            if self.table is None:
                self.table = torch.arange(3.0)
            self.last_shape = x.shape
            return x + self.table

    fast = kiln.compile(Caching().eval(), strict=True)
    fast(torch.randn(3))
    assert_as_eager(fast, torch.randn(3))


def test_a_table_that_grows_now_and_then_does_not_stop_compilation():
    class Growing(nn.Module):
        length, table = 0, torch.zeros(0)

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x))
            return x + self.table[: len(x)]

    fast = kiln.compile(Growing().eval())
    for length in (2, 3, 4):
        with ignoring(kiln.FallbackWarning):
            fast(torch.randn(length))
        assert_as_eager(fast, torch.randn(length))


def test_a_model_is_compiled_again_once_the_cause_is_gone():
    verbose = True

    def step(x):
        if verbose:
            print("step")
        return x * 2

    fast = kiln.compile(step)
    with running_the_original(fast, "print"):
        for _ in range(3):
            fast(torch.randn(3))
    verbose = False
    assert_as_eager(fast, torch.randn(3))


def test_an_object_that_resists_inspection_runs_the_original():
    class Sealed(set):
        def __iter__(self):
            raise OSError("sealed")

    sealed = Sealed([1, 2])
    fast = kiln.compile(lambda x: x * len(sealed))
    with running_the_original(fast, "`sealed` cannot be inspected"):
        for size in (2, 3, 4):
            sealed.add(size)
            assert_close(fast(torch.ones(1)), torch.ones(1) * size)


def test_a_result_of_an_unlisted_type_runs_the_original():
    fast = kiln.compile(lambda x: torch.distributions.Normal(x, 1.0, validate_args=False))
    with running_the_original(fast, "Normal", "test_fallbacks.py:"):
        for _ in range(3):
            x = torch.randn(3)
            assert_close(fast(x).mean, x)


def test_a_tensor_subclass_runs_the_original():
    class Tagged(torch.Tensor):
        pass

    fast = kiln.compile(lambda x, y: x + y)
    fast(torch.randn(3), torch.randn(3))
    with running_the_original(fast, "Tagged"):
        assert type(fast(torch.randn(3).as_subclass(Tagged), torch.randn(3))) is Tagged


def test_a_callable_that_meets_no_tensor_passes_through_without_a_warning():
    labels = {number: str(number) for number in range(200)}
    lookup, total = kiln.compile(lambda number: labels[number]), kiln.compile(lambda array: array.sum())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [lookup(number) for number in labels] == list(labels.values())
        assert total(np.ones(3)) == 3
    assert kiln.explain(lookup).compilations == 0


def test_a_torch_function_mode_sees_the_ops():
    fast = kiln.compile(lambda size, x: torch.zeros(size))
    fast(3, torch.ones(1))
    with one_warning(kiln.FallbackWarning, "TorchFunctionMode"):
        x = torch.ones(1)
        with torch.device("meta"):
            assert fast(3, x).is_meta


def test_torch_export_and_torch_compile_see_the_original():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    x = torch.randn(2, 4)
    fast(x)
    with ignoring(kiln.FallbackWarning):
        exported = torch.export.export(fast, (x,)).module()
        dynamo = torch.compile(fast, backend="eager", fullgraph=True)
        x = torch.randn(2, 4)
        assert_close([exported(x), dynamo(x)], [model(x)] * 2)
    assert_as_eager(fast, x)


def test_nothing_is_compiled_where_the_run_cannot_be_watched():
    free = [tool for tool in range(6) if sys.monitoring.get_tool(tool) is None]
    for tool in free:
        sys.monitoring.use_tool_id(tool, "another tool")
    try:
        fast = kiln.compile(torch.neg)
        with running_the_original(fast, "monitoring"):
            assert_close(fast(torch.ones(1)), -torch.ones(1))
    finally:
        for tool in free:
            sys.monitoring.free_tool_id(tool)
