"""A trace never outlives the values, modes and weights that it was recorded with."""

import copy
import ctypes

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring, one_warning, running_the_original, saved

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x * (x > 0).sum().item(),
        lambda x: x * sum((x > 0).tolist()),
        lambda x: x.nonzero().sum() + x[x > 0].sum(),
        lambda x: x[x > 0] * 2,
    ],
    ids=["if", "item", "tolist", "nonzero", "mask"],
)
def test_values_that_steer_the_code_are_guarded(function):
    fast = kiln.compile(function)
    sides = torch.tensor([1.0, 2.0, -0.5]), torch.tensor([-1.0, -2.0, 0.5])
    for x in sides:
        assert_close(fast(x), function(x))
    with compiled_calls(fast, 2):
        for x in sides:
            assert_close(fast(x * 3), function(x * 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(x.numpy().sum()),
        lambda x: torch.from_numpy((x + 1).numpy() * 2),
        lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value,
        lambda x: x * float(str(x[0])[7:11]),
    ],
    ids=["numpy", "from_numpy", "data_ptr", "str"],
)
def test_reads_that_bypass_the_dispatcher_never_give_an_earlier_calls_value(function):
    fast = kiln.compile(function)
    with ignoring(kiln.FallbackWarning):
        for _ in range(4):
            x = torch.rand(3)
            assert_close(fast(x), function(x))


def test_a_read_through_numpy_is_reported_with_its_line():
    fast = kiln.compile(lambda x: x * float(x.numpy().sum()))
    with running_the_original(fast, "numpy", "test_tensor_state.py:"):
        fast(torch.randn(3))
        fast(torch.randn(3))


def test_each_side_of_a_branch_is_compiled_and_saved():
    model = models.Branching().eval()
    fast = kiln.compile(model)
    fast(torch.rand(2, 4))
    with one_warning(kiln.SaveWarning):
        one_sided = kiln.load(saved(fast))
    with pytest.raises(kiln.InputMismatch):
        one_sided(-torch.rand(2, 4))
    fast(-torch.rand(2, 4))
    bare = kiln.load(saved(fast))
    with compiled_calls(bare, 2):
        for x in (torch.rand(2, 4), -torch.rand(2, 4)):
            assert_close(bare(x), model(x))


def test_training_mode_of_the_whole_or_of_one_child_takes_effect():
    model = models.Cnn().eval()
    twin = copy.deepcopy(model)
    fast = kiln.compile(model)
    for change in (
        lambda m: m,
        lambda m: m.train(),
        lambda m: m.features[3].eval(),
        lambda m: m.eval(),
        lambda m: m.features[1].train(),
    ):
        change(fast), change(twin)
        for _ in range(2):
            x = models.images()
            generator = torch.get_rng_state()
            got = fast(x)
            torch.set_rng_state(generator)
            assert_close((got, fast.state_dict()), (twin(x), twin.state_dict()))
    report = kiln.explain(fast)
    assert (report.traces, report.fallback_calls) == (4, 0)


def test_autocast_gets_a_trace_of_its_own():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    x = torch.randn(2, 4)
    fast(x)
    with compiled_calls(fast), torch.autocast("cpu"):
        assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)
    assert_as_eager(fast, x)


def test_inference_mode_is_as_eager():
    fast = kiln.compile(models.Cnn().eval())
    with torch.inference_mode():
        assert_as_eager(fast, models.images())
        assert fast(models.images()).is_inference()
    assert_as_eager(fast, models.images())
    assert not fast(models.images()).is_inference()


def test_the_default_dtype_takes_effect():
    fast = kiln.compile(lambda x: x / 3 + torch.ones(2))
    assert_as_eager(fast, torch.arange(2))
    torch.set_default_dtype(torch.float64)
    try:
        assert_as_eager(fast, torch.arange(2))
    finally:
        torch.set_default_dtype(torch.float32)


def optimizer_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(models.Cnn().state_dict()),
        optimizer_step,
        lambda model: model.head.weight.data.mul_(2),
        lambda model: model.features[1].running_var.add_(1),
        lambda model: model.features[0].weight.detach().numpy().fill(0.1),
        lambda model: setattr(model.head.weight, "data", torch.randn(5, 4)),
    ],
    ids=["load_state_dict", "optimizer", "data_write", "buffer", "numpy", "data_assignment"],
)
def test_new_weight_values_take_effect_without_another_trace(change):
    fast = kiln.compile(models.Cnn().eval())
    assert_as_eager(fast, models.images())
    change(fast)
    assert_as_eager(fast, models.images())
    assert kiln.explain(fast).traces == 1


def test_new_weight_objects_and_dtypes_take_effect():
    fast = kiln.compile(models.Cnn().eval())
    assert_as_eager(fast, models.images())
    fast.head.weight = nn.Parameter(torch.randn(5, 4))
    assert_as_eager(fast, models.images())
    fast.load_state_dict(models.Cnn().state_dict(), assign=True)
    assert_as_eager(fast, models.images())
    assert_as_eager(fast.double(), models.images().double())


def test_a_captured_tensor_stays_live():
    table = torch.randn(4, 4)
    fast = kiln.compile(lambda x: x @ table)
    assert_as_eager(fast, torch.randn(2, 4))
    table.mul_(3)
    assert_as_eager(fast, torch.randn(2, 4))


def test_an_argument_that_the_function_also_holds_is_not_mistaken_for_it():
    held = torch.randn(3)
    fast = kiln.compile(lambda x: x - held * 2)
    with ignoring(kiln.FallbackWarning):
        assert_close([fast(held), fast(held), fast(held)], [-held] * 3)
    assert_as_eager(fast, torch.randn(3))


def test_a_tensor_whose_size_alone_is_read_is_guarded():
    template = torch.zeros(3)
    fast = kiln.compile(lambda x: x * template.shape[0])
    assert_as_eager(fast, torch.randn(2))
    template.data = torch.zeros(5)
    assert_as_eager(fast, torch.randn(2))


@pytest.mark.parametrize(
    "pick",
    [
        lambda base: (base[:4].clone(), base[4:].clone()),
        lambda base: (base[:4],) * 2,
        lambda base: (base[:4], base[2:6]),
    ],
    ids=["separate", "identical", "overlapping"],
)
def test_writes_to_arguments_end_as_in_eager(pick):
    def accumulate(total, step):
        total.mul_(2)
        return total + step

    fast = kiln.compile(accumulate)
    fast(torch.randn(4), torch.randn(4))
    for _ in range(2):
        base = torch.randn(8)
        ours, theirs = pick(base.clone()), pick(base.clone())
        assert_close((fast(*ours), ours), (accumulate(*theirs), theirs))
    assert kiln.explain(fast).compiled_calls >= 1


def test_a_buffer_goes_on_counting_through_a_save_and_a_load():
    fast = kiln.compile(models.Counter().eval())
    x = torch.randn(3)
    assert_close([fast(x), fast(x)], [x, x * 2])
    for weights_only in (True, False):
        loaded = kiln.load(saved(fast), weights_only=weights_only)
        assert_close([loaded(x), loaded(x)], [x * 3, x * 4])
        assert loaded.count == 4
        assert kiln.explain(loaded).compiled_calls >= 1


def test_outputs_are_the_callers_own_and_alias_as_in_eager():
    def outputs(x):
        y = x + 1
        return y, y, x[1:], x

    fast = kiln.compile(outputs)
    fast(torch.randn(3))
    x = torch.randn(3)
    with compiled_calls(fast, 2):
        first, again, view, same = fast(x)
        fast(torch.randn(3))
    assert_close(first, x + 1)
    assert again is first
    assert same is x
    view.zero_()
    assert x[1:].tolist() == [0, 0]


def test_random_ops_draw_eagers_stream():
    def noisy(x):
        return nn.functional.dropout(x, 0.5) + torch.rand(4)

    def stream(function):
        torch.manual_seed(3)
        return [function(torch.ones(4)) for _ in range(3)], torch.rand(1)

    fast = kiln.compile(noisy)
    assert_close(stream(fast), stream(noisy))
    assert kiln.explain(fast).compiled_calls >= 2


def test_an_error_on_the_first_call_is_eagers_and_the_next_call_works():
    def checked(x):
        if x.dim() != 1:
            raise KeyError("one dimension, please")
        return x * 2

    fast = kiln.compile(checked)
    with pytest.raises(KeyError, match="one dimension"):
        fast(torch.randn(2, 2))
    assert_as_eager(fast, torch.randn(2))


def test_an_index_out_of_range_in_a_plan_raises_eagers_error():
    fast = kiln.compile(nn.Embedding(5, 3).eval())
    assert_as_eager(fast, torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 7]))
    assert_as_eager(fast, torch.tensor([4, 0]))


def test_a_selection_that_was_empty_when_traced_is_not_always():
    fast = kiln.compile(lambda x: torch.where(x)[0])
    assert fast(torch.zeros(4)).tolist() == []
    assert fast(torch.tensor([0.0, 2.0, 0.0, 1.0])).tolist() == [1, 3]
    with compiled_calls(fast):
        assert fast(torch.tensor([5.0, 0.0, 1.0, 0.0])).tolist() == [0, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.meshgrid(a, b, indexing="ij")[1] + 0,
        lambda a, b: torch.broadcast_tensors(a, b)[1] + 0,
        lambda a, b: a.data - b,
    ],
    ids=["meshgrid", "broadcast_tensors", "data"],
)
def test_arguments_that_shared_memory_when_traced_are_told_apart(function):
    fast = kiln.compile(function)
    shared = torch.randn(4)
    with ignoring(Warning):
        assert_close(fast(shared, shared.detach()), function(shared, shared))
    assert_as_eager(fast, torch.randn(4), torch.randn(4))
