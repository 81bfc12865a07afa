"""A wrapper stands wherever its original did."""

import copy
import gc
import inspect
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def test_a_module_is_traced_once_and_then_runs_generated_code():
    fast = kiln.compile(models.mlp().eval())
    for _ in range(3):
        assert_as_eager(fast, torch.randn(2, 4))
    report = kiln.explain(fast)
    assert (report.traces, report.compilations, report.fallback_calls) == (1, 1, 0)
    assert report.jit_ops["aten::linear"] == 2
    assert "Sequential" in str(report)


def test_it_answers_as_the_original_does():
    model = models.Cnn().eval()
    model.note = "kept"
    fast = kiln.compile(model)
    assert isinstance(fast, models.Cnn)
    assert kiln.original(fast) is model
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(fast).forward) == inspect.signature(models.Cnn.forward)
    assert (repr(fast), fast.note, fast.head) == (repr(model), "kept", model.head)
    fast.note = "changed"
    assert model.note == "changed"


def test_a_sequential_can_be_measured_indexed_and_sliced():
    model = models.mlp()
    fast = kiln.compile(model)
    assert (len(fast), fast[0], list(fast)) == (3, model[0], list(model))
    x = torch.randn(2, 4)
    assert_close(fast[:2](x), model[:2](x))


def test_a_method_that_calls_the_module_reaches_compiled_code():
    model = models.Cnn().eval()
    fast = kiln.compile(model)
    fast(models.images())
    x = models.images()
    with compiled_calls(fast, 3):
        assert_close(fast.predict(x), model.predict(x))
        assert_close(fast.forward(x), model(x))
    assert kiln.explain(fast).followed_calls == 1, "only what predict does beside forward"


def test_a_compiled_child_keeps_its_keys_names_and_parameters():
    model, twin = models.Cnn().eval(), models.Cnn().eval()
    before = list(model.named_parameters())
    model.features = kiln.compile(model.features)
    assert [(name, id(value)) for name, value in model.named_parameters()] == [
        (name, id(value)) for name, value in before
    ]
    assert list(model.state_dict()) == list(twin.state_dict())
    model(models.images())
    model.load_state_dict(twin.state_dict(), strict=True)
    twin.load_state_dict(model.state_dict(), strict=True)
    assert_as_eager(model.features, models.images(), eager=twin.features)


def test_a_wrapper_inside_another_becomes_part_of_its_trace():
    inner = models.mlp().eval()
    scale = 2.0
    outer = kiln.compile(nn.Sequential(kiln.compile(inner), nn.ReLU()).eval())
    function = kiln.compile(lambda x: x * scale)
    both = kiln.compile(lambda x: function(outer(x)))
    assert_as_eager(both, torch.randn(2, 4), eager=lambda x: inner(x).relu() * scale)
    inner[1], scale = nn.Sigmoid(), 3.0
    assert_as_eager(both, torch.randn(2, 4), eager=lambda x: inner(x).relu() * scale)
    assert kiln.explain(outer).compiled_calls == 0


def test_a_class_is_not_told_of_the_wrappers_subclass():
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls, *, key):
            registry.append(key)

    class Doubler(Registered, key="doubler"):
        def forward(self, x):
            return x * 2

    assert_as_eager(kiln.compile(Doubler()), torch.randn(3))
    assert registry == ["doubler"]


def test_a_class_with_its_own_call_keeps_it():
    class Shifted(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    assert_as_eager(kiln.compile(Shifted(4, 2)), torch.randn(3, 4))


def test_forward_can_be_patched_around_the_compiled_one_and_restored():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    previous = fast.forward
    fast.forward = lambda x: previous(x) + 1
    assert_as_eager(fast, torch.randn(2, 4), eager=lambda x: model(x) + 1)
    fast.forward = previous
    assert_as_eager(fast, torch.randn(2, 4))


def test_a_lazy_module_is_compiled_once_it_has_its_weights():
    for model in (nn.LazyLinear(3), nn.Sequential(nn.LazyLinear(3))):
        fast = kiln.compile(model.eval())
        with ignoring(kiln.FallbackWarning):
            fast(torch.randn(2, 4))
        assert_as_eager(fast, torch.randn(2, 4))


def test_a_decorated_function_keeps_its_name_and_documentation():
    assert (models.decorated.__name__, models.decorated.__doc__) == ("decorated", "Scales a sine.")
    assert list(inspect.signature(models.decorated).parameters) == ["x"]
    assert_as_eager(models.decorated, torch.randn(5))


def test_the_decorator_takes_options():
    @kiln.compile(strict=True)
    def noisy(x):
        return x + x.numpy().sum()

    with pytest.raises(kiln.NotTraceable, match="numpy"):
        noisy(torch.ones(2))


def test_a_decorated_method_is_compiled_for_each_instance():
    first, second = models.DecoratedMethod(2.0).eval(), models.DecoratedMethod(3.0).eval()
    shallow = copy.copy(first)
    for model in (first, second, shallow):
        assert_as_eager(model.forward, torch.randn(2, 4), eager=lambda x, model=model: model.linear(x) * model.factor)
    with compiled_calls(first.forward):
        first(torch.randn(2, 4))


def test_a_callable_objects_attributes_are_the_wrappers():
    class Scale:
        factor = 2.0

        def __call__(self, x):
            return x * self.factor

    fast = kiln.compile(Scale())
    assert_as_eager(fast, torch.randn(3))
    fast.factor = 5.0
    assert kiln.original(fast).factor == fast.factor == 5.0
    assert_as_eager(fast, torch.randn(3))


def test_example_inputs_record_the_inference_trace_and_change_nothing():
    model = models.Cnn()
    before, x, generator = copy.deepcopy(model.state_dict()), models.images(), torch.get_rng_state()
    with torch.enable_grad():
        fast = kiln.compile(model, example_inputs=(x,))
    assert all(module.training for module in model.modules())
    assert_close((model.state_dict(), torch.get_rng_state()), (before, generator))
    assert kiln.explain(fast).compilations == 0
    assert_as_eager(kiln.load(saved(fast)).eval(), x, eager=model.eval())


@pytest.mark.parametrize(
    ("option", "equivalent"),
    [("mode", "frozen_weights"), ("dynamic", "dynamic_shapes"), ("fullgraph", "strict=True"), ("strcit", "strict")],
)
def test_an_option_of_torch_compile_gets_an_error_that_names_kilns(option, equivalent):
    with pytest.raises(TypeError, match=equivalent):
        kiln.compile(models.mlp(), **{option: True})


def test_what_cannot_be_compiled_or_explained_gets_a_clear_error():
    with pytest.raises(TypeError, match="not a str"):
        kiln.compile("model.pt")
    with pytest.raises(TypeError, match="pass an instance"):
        kiln.compile(models.Cnn)
    with pytest.raises(TypeError, match="tuple of arguments"):
        kiln.compile(models.mlp(), example_inputs=3)
    with pytest.raises(ValueError, match="threads"):
        kiln.compile(models.mlp(), threads=-1)
    with pytest.raises(TypeError, match="not a Sequential"):
        kiln.explain(models.mlp())


def test_reset_makes_the_next_call_trace_again():
    fast = kiln.compile(models.softened)
    fast(torch.randn(3))
    kiln.reset(fast)
    assert_as_eager(fast, torch.randn(3))
    assert kiln.explain(fast).traces == 2


def test_a_wrapper_is_freed_with_its_last_reference():
    fast = kiln.compile(models.mlp().eval())
    assert_as_eager(fast, torch.randn(2, 4))
    original, weight = weakref.ref(kiln.original(fast)), weakref.ref(fast[0].weight)
    del fast
    assert (original(), weight()) == (None, None)


def test_a_wrapper_that_its_original_refers_to_is_collected():
    model = models.mlp().eval()
    model.wrappers = [kiln.compile(model)]
    assert_as_eager(model.wrappers[0], torch.randn(2, 4))
    original = weakref.ref(model)
    del model
    gc.collect()
    assert original() is None


def test_other_threads_run_while_a_plan_does():
    fast, x = kiln.compile(torch.sin), torch.randn(100_000)
    outputs = [fast(x)]
    gate, passed = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: passed.append(gate.acquire()))
    interval = sys.getswitchinterval()
    # Now the other thread gets the GIL only where it is given up. Freeing a tensor would give it up too.
    sys.setswitchinterval(1000)
    try:
        other.start()
        gate.release()
        while not passed and len(outputs) < 500:
            outputs.append(fast(x))
        assert passed
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert kiln.explain(fast).compiled_calls == len(outputs)


def test_eight_threads_call_with_mixed_shapes_while_another_saves():
    model = models.mlp().eval()
    fast = kiln.compile(model, example_inputs=(torch.randn(1, 4),))
    failures = []

    def repeat(work, count):
        try:
            with torch.no_grad():
                for step in range(count):
                    work(step)
        except Exception as error:
            failures.append(error)

    def call(step):
        x = torch.randn(1 + step % 4, 4)
        assert_close(fast(x), model(x))

    jobs = [(call, 60)] * 8 + [(lambda _: kiln.load(saved(fast)), 10)]
    threads = [threading.Thread(target=repeat, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert kiln.explain(fast).compiled_calls >= 240
