"""What libraries do to a module (a new `forward`, a new class, swapped tensors) works on a wrapper and its original."""

import copy
import functools
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils import swap_tensors

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def hooked_forward(module, *args):
    return module._hf_hook(module._old_forward(*args))


def add_hook(module, hook):
    """As Accelerate does it."""
    if not hasattr(module, "_hf_hook"):
        module._old_forward = module.forward
    module._hf_hook = hook
    module.forward = functools.update_wrapper(functools.partial(hooked_forward, module), module._old_forward)


def remove_hook(module):
    module.forward = module._old_forward
    del module._hf_hook, module._old_forward


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "compile": kiln.compile,
    "pickle": lambda fast: pickle.loads(pickle.dumps(fast)),
    "kiln_save": lambda fast: kiln.load(saved(fast), weights_only=False),
}


@pytest.mark.parametrize("hooked_first", [False, True], ids=["on_the_wrapper", "on_the_original"])
@pytest.mark.parametrize("route", COPIES)
def test_a_hook_on_forward_survives_a_copy_and_can_be_removed_from_it(route, hooked_first):
    model = models.mlp().eval()
    plain, x = copy.deepcopy(model), torch.randn(2, 4)
    fast = kiln.compile(model)
    add_hook(model if hooked_first else fast, torch.exp)
    assert_as_eager(fast, x, eager=lambda x: plain(x).exp())
    assert_close(model(x), plain(x).exp() if hooked_first else plain(x))
    with ignoring(kiln.SaveWarning):
        twin = COPIES[route](fast)
    assert_as_eager(twin, x, eager=lambda x: plain(x).exp())
    remove_hook(twin)
    # The `forward` that a shallow copy gets back is its source's, as for a plain module.
    assert_as_eager(twin if route != "copy" or hooked_first else kiln.compile(twin.forward), x, eager=plain)
    assert_close(twin(x), plain(x))
    assert_close(kiln.original(twin)(x), plain(x))
    assert_close(fast(x), plain(x) if route == "compile" else plain(x).exp())
    assert_close(model(x), plain(x).exp() if hooked_first and route != "compile" else plain(x))


@pytest.mark.parametrize("second", ["wrapper", "original"])
@pytest.mark.parametrize("first", ["wrapper", "original"])
def test_a_hook_is_replaced_and_removed_through_either_object(first, second):
    model = models.mlp().eval()
    plain, x = copy.deepcopy(model), torch.randn(2, 4)
    fast = kiln.compile(model)
    both = {"wrapper": fast, "original": model}
    add_hook(both[first], torch.exp)
    fast(x)
    add_hook(both[second], torch.cos)
    assert_as_eager(fast, x, eager=lambda x: plain(x).cos())
    assert_close(model(x), plain(x) if first == second == "wrapper" else plain(x).cos())
    remove_hook(both[second])
    assert_as_eager(fast, x, eager=plain)
    assert_close(model(x), plain(x))


def test_assignments_stack_and_each_forward_that_was_read_keeps_its_meaning():
    model = models.mlp().eval()
    plain, x, seen = copy.deepcopy(model), torch.randn(2, 4), []
    fast = kiln.compile(model)
    first = fast.forward
    model.forward = lambda x: first(x) + 1
    second = fast.forward
    fast.forward = lambda x: seen.append(x) or second(x) * 2
    assert_as_eager(fast, x, eager=lambda x: (plain(x) + 1) * 2)
    assert len(seen) == 2
    assert_close((first(x), second(x), model(x)), (plain(x), plain(x) + 1, plain(x) + 1))
    del fast.forward
    with mock.patch.object(fast, "forward", torch.sin):
        assert_close(fast(x), x.sin())
    assert_as_eager(fast, x, eager=plain)


@pytest.mark.parametrize("route", ["copy", "compile"])
def test_an_assigned_forward_with_effects_runs_in_python_around_the_plan_of_a_copy(route):
    model, seen = models.mlp().eval(), []
    fast = kiln.compile(model)
    add_hook(fast, lambda y: seen.append(y) or y)
    assert_as_eager(COPIES[route](fast), torch.randn(2, 4), eager=model)
    assert (len(seen), kiln.explain(fast).compiled_calls) == (2, 0)


def test_a_deep_copy_of_a_hooked_wrapper_uses_its_own_weights():
    model = models.mlp().eval()
    plain = copy.deepcopy(model)
    add_hook(model, torch.exp)
    fast = kiln.compile(model)
    fast.inner = fast.forward
    fast.forward = functools.partial(lambda module, x: module.inner(x) + 1, fast)
    twin = copy.deepcopy(fast)
    model[0].weight.zero_()
    assert_as_eager(twin, torch.randn(2, 4), eager=lambda x: plain(x).exp() + 1)


def test_copies_of_a_model_without_its_original_keep_its_hook():
    model, x = models.mlp().eval(), torch.randn(2, 4)
    bare = kiln.load(saved(kiln.compile(model, example_inputs=(x,))))
    add_hook(bare, torch.exp)
    assert_close(copy.copy(bare)(x), model(x).exp())
    assert_as_eager(copy.deepcopy(bare), x, eager=lambda x: model(x).exp())


PARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "own": lambda module: parametrize.register_parametrization(module, "weight", nn.Tanh()),
}


class Slotted(nn.Linear):
    __slots__ = ("unused",)


@pytest.mark.parametrize("cls", [nn.Linear, Slotted])
@pytest.mark.parametrize("removed_from", ["wrapper", "original"])
@pytest.mark.parametrize("added_to", ["wrapper", "original", "original_before_compiling"])
@pytest.mark.parametrize("kind", PARAMETRIZATIONS)
def test_a_parametrization_is_added_and_removed_through_either_object(kind, added_to, removed_from, cls):
    model = cls(4, 3).eval()
    plain, x = copy.deepcopy(model), torch.randn(2, 4)
    fast = kiln.compile(model)
    fast(x)
    for module in (plain, fast if added_to == "wrapper" else model):
        torch.manual_seed(1)
        PARAMETRIZATIONS[kind](module).eval()
    if added_to == "original_before_compiling":
        fast = kiln.compile(model)
    assert_close((fast.weight, model.weight), (plain.weight, plain.weight))
    assert_as_eager(fast, x, eager=plain)
    assert repr(fast) == repr(plain)
    for module in (plain, fast if removed_from == "wrapper" else model):
        parametrize.remove_parametrizations(module, "weight")
    assert_as_eager(fast, x, eager=plain)
    assert (fast.__class__, type(model), fast.weight) == (cls, cls, model.weight)


@pytest.mark.parametrize("route", ["deepcopy", "pickle", "kiln_save"])
def test_a_wrapper_that_was_parametrized_is_copied_and_saved(route):
    fast = parametrizations.weight_norm(kiln.compile(nn.Linear(4, 3))).eval()
    fast(torch.randn(2, 4))
    twin = COPIES[route](fast)
    assert_as_eager(twin, torch.randn(2, 4), eager=kiln.original(fast))
    assert_as_eager(kiln.load(saved(twin)), torch.randn(2, 4), eager=kiln.original(fast))


@pytest.mark.parametrize("through", ["wrapper", "original"])
def test_a_lazy_root_becomes_its_real_class(through):
    model, x = nn.LazyBatchNorm1d().eval(), torch.randn(2, 4)
    fast = kiln.compile(model)
    (fast if through == "wrapper" else model)(x)
    assert (isinstance(fast, nn.BatchNorm1d), isinstance(fast, nn.LazyBatchNorm1d)) == (True, False)
    assert (type(model), repr(fast)) == (nn.BatchNorm1d, repr(model))
    assert_as_eager(fast, x)


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("swapping")
@pytest.mark.parametrize("through", ["wrapper", "original", "parent", "loaded", "copy"])
def test_weights_are_loaded_and_converted_by_swapping(through):
    model, x = models.Cnn().eval(), models.images()
    fast = kiln.compile(model, example_inputs=(x,))
    fast = {"loaded": kiln.load(saved(fast)), "copy": copy.deepcopy(fast)}.get(through, fast)
    holder = {"original": model, "parent": nn.Sequential(fast)}.get(through, fast)
    fast(x)
    before = kiln.explain(fast)
    for assign in (False, True):
        other = models.Cnn().eval()
        holder.load_state_dict((nn.Sequential(other) if through == "parent" else other).state_dict(), assign=assign)
        other.shift, other.gain, other.floor = model.shift, model.gain, model.floor
        assert_as_eager(fast, x, eager=other)
    holder.to("cpu")
    assert_as_eager(fast, x, eager=other)
    assert (kiln.explain(fast).traces, kiln.explain(fast).compilations) == (before.traces, before.compilations)
    if through != "loaded":
        holder.double()
        assert_as_eager(fast, x.double(), eager=other.double())


def test_a_weight_or_any_other_tensor_that_was_traced_can_be_swapped():
    model, shift, x = models.mlp().eval(), torch.randn(3), torch.randn(2, 4)
    fast, function = kiln.compile(model), kiln.compile(lambda x: model(x) + shift)
    for tensor in (model[0].weight, shift):
        fast(x), function(x)
        values = torch.randn_like(tensor)
        swap_tensors(tensor, nn.Parameter(values.clone()) if tensor is not shift else values.clone())
        assert torch.equal(tensor, values)
        with compiled_calls(fast):
            assert_close(fast(x), model(x))
        assert_as_eager(kiln.load(saved(function)), x, eager=kiln.original(function))
        assert_as_eager(function, x)


CHANGING_HOOKS = {
    "new result": lambda fast: fast.register_forward_hook(lambda module, args, y: y * 2),
    "result in place": lambda fast: fast.register_forward_hook(lambda module, args, y: y.mul_(2)),
    "result in a tuple": lambda fast: fast.register_forward_hook(lambda module, args, y: (y,)),
    "new argument": lambda fast: fast.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "argument in place": lambda fast: fast.register_forward_pre_hook(lambda module, args: args[0].add_(1)),
    "assigned forward": lambda fast: add_hook(fast, torch.exp),
}


@pytest.mark.parametrize("save", [kiln.save, torch.save])
@pytest.mark.parametrize("kind", CHANGING_HOOKS)
def test_a_file_does_not_run_without_the_hooks_that_change_its_results(kind, save):
    fast, x = kiln.compile(models.mlp().eval(), example_inputs=(torch.randn(2, 4),)), torch.randn(2, 4)
    CHANGING_HOOKS[kind](fast)
    fast(x.clone())
    with one_warning(kiln.SaveWarning, "hooks", "Sequential"):
        data = saved(fast, save).read()
    with pytest.raises(kiln.InputMismatch):
        kiln.load(io.BytesIO(data))(x)
    restored = kiln.load(io.BytesIO(data), weights_only=False)
    with compiled_calls(restored):
        assert_close(restored(x.clone()), fast(x.clone()))
    whole = kiln.compile(nn.Sequential(fast).eval(), example_inputs=(x,))
    bare = kiln.load(saved(whole))
    bare(x.clone())
    with compiled_calls(bare):
        assert_close(bare(x.clone()), fast(x.clone()))


def test_a_file_does_not_run_with_a_weight_that_a_hook_would_compute_again():
    fast, x = prune.l1_unstructured(kiln.compile(nn.Linear(4, 3).eval()), "weight", 0.5), torch.randn(2, 4)
    expected = fast(x)
    with one_warning(kiln.SaveWarning, "hooks"):
        bare = kiln.load(saved(fast))
    with compiled_calls(bare):
        assert_close(bare(x), expected)
    fast.weight_orig.mul_(2)
    with one_warning(kiln.SaveWarning, "without traces"), pytest.raises(kiln.InputMismatch):
        kiln.load(saved(fast))(x)


def test_hooks_that_only_observe_cost_a_file_no_trace_and_the_save_has_no_effect():
    model, seen, x = models.Counter().eval(), [], torch.randn(3)
    fast = kiln.compile(model, example_inputs=(x,))
    fast.register_forward_hook(lambda module, args, y: seen.append(y.mean()))
    add_hook(fast, lambda y: y.to("cpu"))
    with one_warning(kiln.SaveWarning, "hooks"):
        bare = kiln.load(saved(fast))
    assert (seen, model.count) == ([], 0)
    assert_close(bare(x), x)
    with compiled_calls(bare):
        assert_close(bare(x), x * 2)


def test_a_pickle_whose_original_is_lost_does_not_run_without_its_hooks(monkeypatch):
    fast = kiln.compile(models.Counter().eval(), example_inputs=(torch.randn(3),))
    CHANGING_HOOKS["new result"](fast)
    data = pickle.dumps(fast)
    monkeypatch.delattr(models, "Counter")
    with pytest.raises(kiln.Error, match="Counter.*hooks"):
        pickle.loads(data)


@pytest.mark.parametrize("route", ["example_inputs", "dynamic_shapes", "warm_up"])
@pytest.mark.parametrize("build", [lambda: nn.LazyLinear(3), nn.LazyBatchNorm1d], ids=["linear", "batch_norm"])
def test_an_example_initialises_a_lazy_root_as_one_eager_call_does(build, route):
    model, plain, x = build().eval(), build().eval(), torch.randn(2, 4)
    torch.manual_seed(1)
    plain(x)
    torch.manual_seed(1)
    shapes = ({0: torch.export.Dim("batch", max=8)},) if route == "dynamic_shapes" else None
    fast = kiln.compile(model, example_inputs=None if route == "warm_up" else (x,), dynamic_shapes=shapes)
    if route == "warm_up":
        kiln.warm_up(fast, x)
    assert (type(model), fast.__class__) == (type(plain), type(plain))
    assert_as_eager(kiln.load(saved(fast)), x, eager=plain)
    assert_as_eager(fast, x, eager=plain)
