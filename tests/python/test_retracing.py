"""kiln stops tracing where a trace gains nothing, and keeps nothing that the model has let go of."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring


def assign_checkpoint(model):
    model.load_state_dict(models.mlp().state_dict(), assign=True)


def assign_parameter(model):
    model[0].weight = nn.Parameter(torch.randn_like(model[0].weight))


def replace_child(model):
    model[0] = models.mlp()[0].eval()


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("replace", [assign_checkpoint, assign_parameter])
def test_new_weight_objects_keep_the_trace_and_free_the_old_ones(replace, as_function):
    model = models.mlp().eval()
    fast, old = kiln.compile((lambda x: model(x)) if as_function else model), []
    assert_as_eager(fast, torch.randn(2, 4))
    for _ in range(40):
        old.append(weakref.ref(model[0].weight.untyped_storage()))
        replace(model)
        x = torch.randn(2, 4)
        with compiled_calls(fast):
            assert_close(fast(x), model(x))
    gc.collect()
    assert [storage for storage in old if storage() is not None] == []
    assert (kiln.explain(fast).traces, kiln.explain(fast).compilations) == (1, 1)


@pytest.mark.usefixtures("no_grad")
def test_weights_that_were_replaced_are_freed_by_traces_that_no_call_uses():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    for rows in (1, 2, 3):
        assert_as_eager(fast, torch.randn(rows, 4))
    old = weakref.ref(model[0].weight.untyped_storage())
    assign_checkpoint(model)
    assert_as_eager(fast, torch.randn(1, 4))
    gc.collect()
    assert old() is None
    assert_as_eager(fast, torch.randn(3, 4))
    assert kiln.explain(fast).traces == 3


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("as_function", [False, True])
def test_old_weights_do_not_pile_up_where_each_change_needs_a_trace(as_function):
    model = models.mlp().eval()
    fast, old = kiln.compile((lambda x: model(x)) if as_function else model), []
    for _ in range(20):
        assert_as_eager(fast, torch.randn(2, 4))
        old.append(weakref.ref(model[0].weight.untyped_storage()))
        replace_child(model)
    gc.collect()
    assert sum(storage() is not None for storage in old) <= 3


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("as_function", [False, True])
def test_a_recurrent_layer_stays_compiled_through_many_checkpoints(as_function):
    model = nn.GRU(4, 4).eval()
    fast = kiln.compile((lambda x: model(x)) if as_function else model)
    with ignoring(kiln.FallbackWarning):
        for _ in range(15):
            model.load_state_dict(nn.GRU(4, 4).state_dict(), assign=True)
            fast(torch.randn(2, 4))
            assert_as_eager(fast, torch.randn(2, 4))
    assert as_function or kiln.explain(fast).fallback_calls == 0


@pytest.mark.usefixtures("no_grad")
def test_a_function_follows_weights_that_change_places_or_become_one():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    fast = kiln.compile(lambda x: second(first(x)))
    assert_as_eager(fast, torch.randn(2, 4))
    first.weight, second.weight = second.weight, first.weight
    assert_as_eager(fast, torch.randn(2, 4))
    first.weight = second.weight = nn.Parameter(torch.randn(4, 4))
    assert_as_eager(fast, torch.randn(2, 4))
    first.weight = nn.Parameter(torch.randn(4, 4).T)
    assert_as_eager(fast, torch.randn(2, 4))


def train_step(model, make_optimizer):
    optimizer = make_optimizer(model.parameters(), lr=0.01)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


class Rebinding(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        y = self.layers(x).detach()
        self.average = 0.9 * self.average + 0.1 * y.mean(0)
        return y - self.average


def with_history(model):
    history = []
    return lambda x: (history.append(x), model(x).detach() * len(history))[1]


class ReplacingChild(Rebinding):
    def forward(self, x):
        self.activation = nn.Tanh()
        return self.activation(self.layers(x).detach())


def with_schedule(model):
    """The rate changes between the calls, so no refusal stays current."""
    rate = [0.0]

    def step(x):
        (model(x).sum() * rate[0]).backward()
        return model[0].weight.grad.clone()

    step.between_calls = lambda: rate.__setitem__(0, rate[0] + 0.01)
    return step


NEVER_COMPILED = {
    "replaced_child": lambda model: ReplacingChild(model).eval(),
    "schedule": with_schedule,
    "nadam": lambda model: train_step(model, torch.optim.NAdam),
    "rebound_buffer": lambda model: Rebinding(model).eval(),
    "rebound_buffer_in_training": Rebinding,
    "history": with_history,
}


@pytest.mark.parametrize("sizes", [1, 20])
@pytest.mark.parametrize("kind", NEVER_COMPILED)
def test_what_keeps_falling_back_is_soon_traced_no_more(kind, sizes):
    model = models.mlp()
    twin, fast = NEVER_COMPILED[kind](copy.deepcopy(model)), kiln.compile(NEVER_COMPILED[kind](model))

    def traces_after(calls):
        for call in range(calls):
            x = torch.randn(2 + call % sizes, 4)
            for step in (fast, twin):
                getattr(step, "between_calls", int)()
            assert_close(fast(x), twin(x))
        return kiln.explain(fast).traces

    with ignoring(kiln.FallbackWarning):
        early = traces_after(30)
        assert early <= (6 if sizes == 1 else 18)
        assert traces_after(100) == early


@pytest.mark.parametrize("sizes", [1, 20])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_training_step_is_traced_about_once_for_each_size(optimizer, sizes):
    model = models.mlp()
    twin, fast = train_step(copy.deepcopy(model), optimizer), kiln.compile(train_step(model, optimizer))
    with ignoring(kiln.FallbackWarning):
        for call in range(130):
            x = torch.randn(2 + call % sizes, 4)
            assert_close(fast(x), twin(x))
    report = kiln.explain(fast)
    assert report.traces <= sizes + 2, report
    assert report.compiled_backward_passes > 0, report


@pytest.mark.usefixtures("no_grad")
def test_a_forward_that_builds_a_module_keeps_its_trace_in_a_process_that_has_used_torch_compile():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    fast, others = kiln.compile(lambda x: nn.Softmax(dim=-1)(x)), []
    for _ in range(3):
        assert_as_eager(fast, torch.randn(2, 4))
        others.append(nn.Tanh())
    assert kiln.explain(fast).traces == 1


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("cls", [Rebinding, ReplacingChild])
def test_what_each_call_replaces_does_not_have_the_model_described_each_time(cls, monkeypatch):
    fast = kiln.compile(cls(models.mlp()).eval())
    described, modules = [], nn.Module.modules
    with ignoring(kiln.FallbackWarning):
        for _ in range(30):
            fast(torch.randn(2, 4))
        monkeypatch.setattr(nn.Module, "modules", lambda self: (described.append(self), modules(self))[1])
        for _ in range(100):
            fast(torch.randn(2, 4))
    assert sum(isinstance(module, Rebinding) for module in described) == 0


@pytest.mark.usefixtures("no_grad")
def test_a_model_that_was_refused_at_many_sizes_is_compiled_once_the_cause_is_gone():
    model, seen = models.mlp().eval(), []
    fast, hook = kiln.compile(model), model[0].register_forward_hook(lambda *call: seen.append(call))
    with ignoring(kiln.FallbackWarning):
        for rows in range(1, 30):
            fast(torch.randn(rows, 4))
    hook.remove()
    assert_as_eager(fast, torch.randn(40, 4))


def test_a_step_that_is_refused_while_it_trains_is_compiled_where_it_does_not():
    model = models.mlp()
    train = train_step(model, torch.optim.SGD)
    fast = kiln.compile(lambda x, trains: train(x) if trains else model(x).detach())
    with ignoring(kiln.FallbackWarning):
        for rows in range(1, 10):
            fast(torch.randn(rows, 4), True)
    assert_as_eager(fast, torch.randn(3, 4), False)


@pytest.mark.usefixtures("no_grad")
def test_a_model_whose_state_settles_is_compiled_again():
    scale = [0]
    fast = kiln.compile(lambda x: x * scale[0])
    with ignoring(kiln.FallbackWarning):
        for scale[0] in [*range(30), *[7.5] * 300]:
            fast(torch.ones(1))
    assert_as_eager(fast, torch.randn(1))
