"""Whatever Python state forward read takes effect when it changes."""

import collections
import contextvars
import copy
import dataclasses
import functools
import importlib
import logging
import math
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")

OFFSET = 1.0


class Holder(nn.Module):
    def __init__(self, state, read):
        super().__init__()
        self.state, self.read = state, read

    def forward(self, x):
        return x * self.read(self.state)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 2.0


class Settings:
    shared = 2.0

    def __init__(self):
        self.own = 2.0

    @property
    def doubled(self):
        return self.own * 2


class Registry(dict):
    def get(self, key):
        return super().get(key.lower())


def thread_local():
    local = threading.local()
    local.value = 2.0
    return local


class Heir(Settings):
    def inherited(self, key):
        return getattr(super(), key[::-1])


def proxied():
    target = Settings()
    return types.SimpleNamespace(kept={0: target}, proxy=weakref.proxy(target))


def by_local_name(owner, key, default=0):
    return getattr(owner, key, default)


def gain_or_default(owner):
    try:
        return owner.gain
    except AttributeError:
        return 2.0


def nested():
    return types.SimpleNamespace(inner=Settings(), path="inner.own")


def own_logger():
    return logging.Logger("model", logging.INFO)


def assign_inner(state):
    state.inner.own = 5.0


def assign(name, value=5.0):
    return lambda state: setattr(state, name, value)


def assign_item(key, value=5.0):
    return lambda state: state.__setitem__(key, value)


# For each: how to make the state, how forward reads it, and how it is then changed.
STATES = {
    "attribute": (Settings, lambda s: s.own, assign("own")),
    "property": (Settings, lambda s: s.doubled, assign("own")),
    "shadowed_class_attribute": (Settings, lambda s: s.shared, assign("shared")),
    "class_attribute": (
        lambda: type("Sub", (Settings,), {})(),
        lambda s: s.shared,
        lambda s: setattr(type(s), "shared", 5.0),
    ),
    "class": (Settings, lambda s: s.shared, assign("__class__", type("Other", (Settings,), {"shared": 5.0}))),
    "replaced_dict": (Settings, lambda s: s.own, assign("__dict__", {"own": 5.0})),
    "absent_attribute": (Settings, lambda s: getattr(s, "extra", 2.0), assign("extra")),
    "computed_name": (Settings, lambda s: getattr(s, "nwo"[::-1]), assign("own")),
    "local_name": (proxied, lambda s: by_local_name(s.proxy, "nwo"[::-1]), lambda s: setattr(s.proxy, "own", 5.0)),
    "proxy": (
        proxied,
        lambda s: getattr(s.proxy, "nwo"[::-1]),
        lambda s: setattr(s.proxy, "own", 5.0),
    ),
    "computed_name_of_super": (
        lambda: type("Sub", (Heir, type("Base", (Settings,), {"gain": 2.0})), {})(),
        lambda s: s.inherited("niag"),
        lambda s: setattr(type(s).__bases__[1], "gain", 5.0),
    ),
    "computed_name_of_method": (
        lambda: types.MethodType(lambda self: None, 1),
        lambda s: getattr(s, "niag"[::-1], 2.0),
        lambda s: setattr(s.__func__, "gain", 5.0),
    ),
    "copied_namespace": (
        lambda: types.SimpleNamespace(gain=2.0),
        lambda s: sum(vars(getattr(copy, "replace", copy.copy)(s)).values()),
        assign("gain"),
    ),
    "path_by_reduce": (nested, lambda s: functools.reduce(getattr, s.path.split("."), s), assign_inner),
    "path_by_attrgetter": (nested, lambda s: operator.attrgetter(s.path)(s), assign_inner),
    "second_path_of_attrgetter": (nested, lambda s: operator.attrgetter("path", s.path)(s)[1], assign_inner),
    "attrgetter_in_map": (nested, lambda s: sum(map(operator.attrgetter(s.path), [s])), assign_inner),
    "partial_getattr": (Settings, lambda s: functools.partial(getattr, s)("nwo"[::-1]), assign("own")),
    "getattribute": (Settings, lambda s: s.__getattribute__("nwo"[::-1]), assign("own")),
    "caught_tensor_attribute": (lambda: torch.ones(1), gain_or_default, assign("gain")),
    "caught_function_attribute": (lambda: lambda: None, gain_or_default, assign("gain")),
    "tensor_dict": (
        lambda: types.SimpleNamespace(w=torch.ones(1)),
        lambda s: s.w.__dict__.get("gain", 2.0),
        lambda s: assign("gain")(s.w),
    ),
    "version": (lambda: torch.ones(1), lambda s: 2.0 + s._version, lambda s: s.add_(1)),
    "log_level": (own_logger, lambda s: s.level, lambda s: s.setLevel(logging.ERROR)),
    "effective_log_level": (own_logger, lambda s: s.getEffectiveLevel(), lambda s: s.setLevel(logging.ERROR)),
    "vars": (Settings, lambda s: sum(vars(s).values()), assign("other")),
    "dunder_dict": (Settings, lambda s: sum(s.__dict__.values()), assign("other")),
    "slot": (Slotted, lambda s: s.value, assign("value")),
    "namespace": (lambda: types.SimpleNamespace(a=Settings()), lambda s: s.a.own, lambda s: setattr(s.a, "own", 5.0)),
    "dict": (lambda: {"a": {"b": 2.0}}, lambda s: s["a"]["b"], lambda s: s["a"].update(b=5.0)),
    "dict_through_super": (lambda: Registry(a=2.0), lambda s: s.get("A"), assign_item("a")),
    "dict_order": (
        lambda: collections.OrderedDict(a=2.0, b=3.0),
        lambda s: next(iter(s.values())),
        lambda s: s.move_to_end("a"),
    ),
    "list": (lambda: [2.0], sum, lambda s: s.append(1.0)),
    "list_in_tuple": (lambda: ([2.0],), lambda s: s[0][0], lambda s: s[0].insert(0, 5.0)),
    "set": (lambda: {2.0}, sum, lambda s: s.add(1.0)),
    "deque": (lambda: collections.deque([2.0]), sum, assign_item(0)),
    "array": (lambda: np.array([2.0]), lambda s: float(s[0]), assign_item(0)),
    "bytearray": (lambda: bytearray([2]), lambda s: s[0], assign_item(0, 5)),
    "context_variable": (lambda: contextvars.ContextVar("scale", default=2.0), lambda s: s.get(), lambda s: s.set(5.0)),
    "thread_local": (thread_local, lambda s: s.value, assign("value")),
    "partial": (lambda: functools.partial(sum, [2.0]), lambda s: s(), lambda s: s.args[0].append(1.0)),
    "default_argument": (lambda: lambda value=2.0: value, lambda s: s(), assign("__defaults__", (5.0,))),
    "function_code": (lambda: lambda: 2.0, lambda s: s(), assign("__code__", (lambda: 5.0).__code__)),
    "memoised_object": (lambda: functools.cache(Settings), lambda s: s().own, lambda s: setattr(s(), "own", 5.0)),
    "tensor_attribute": (lambda: torch.ones(1), lambda s: getattr(s, "gain", 2.0), assign("gain")),
    "requires_grad": (lambda: torch.ones(1), lambda s: 2.0 + s.requires_grad, assign("requires_grad", True)),
    "signed_zero": (lambda: [0.0], lambda s: math.copysign(2, s[0]), assign_item(0, -0.0)),
}


@pytest.mark.parametrize("kind", STATES)
def test_a_change_of_state_takes_effect(kind):
    make, read, change = STATES[kind]
    model = Holder(make(), read).eval()
    fast = kiln.compile(model)
    x = torch.randn(3)
    assert_as_eager(fast, x)
    before = model(x)
    change(model.state)
    assert not torch.equal(model(x), before)
    assert_as_eager(fast, x)


@pytest.mark.parametrize("name", ["own", "shared"])
def test_a_write_takes_effect_after_python_has_specialised_it(name):
    def write(state, value):
        state.own = value

    def write_class(state, value):
        type(state).shared = value

    model = Holder(type("Sub", (Settings,), {})(), lambda state: state.own + state.shared).eval()
    fast = kiln.compile(model)
    for value in (3.0, 4.0, 5.0):
        for _ in range(100):
            (write if name == "own" else write_class)(model.state, value)
        assert_as_eager(fast, torch.randn(3))


def test_state_that_forward_does_not_name_costs_no_trace():
    model = Holder(Settings(), lambda state: state.own).eval()
    fast = kiln.compile(model)
    for step in range(3):
        model.steps_taken, model.state.unrelated, model.state.own = step, step, float("2")
        assert_as_eager(fast, torch.randn(3))
    assert kiln.explain(fast).traces == 1


def test_a_flag_that_flips_back_finds_its_earlier_trace():
    model = Holder(True, lambda flag: 2.0 if flag else 3.0).eval()
    fast = kiln.compile(model)
    for model.state in (True, False, True, False):
        assert_as_eager(fast, torch.randn(3))
    assert kiln.explain(fast).traces == 2


def test_a_value_that_changes_before_every_call_stops_the_tracing():
    model = Holder(0.0, float).eval()
    fast = kiln.compile(model)
    x = torch.randn(3)
    with ignoring(kiln.FallbackWarning):
        for model.state in range(100):
            assert_close(fast(x), model(x))
    assert kiln.explain(fast).traces < 50


def test_a_swapped_added_or_patched_child_takes_effect():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    x = torch.randn(2, 4)
    assert_as_eager(fast, x)
    model[1] = nn.Sigmoid().eval()
    assert_as_eager(fast, x)
    model.append(nn.LeakyReLU(0.1).eval())
    assert_as_eager(fast, x)
    model[3].negative_slope = 0.7
    assert_as_eager(fast, x)
    model[1].forward = torch.cos
    assert_as_eager(fast, x)


def test_a_rebound_closure_cell_takes_effect():
    scale, activation = 2.0, torch.sin
    fast = kiln.compile(lambda x: activation(x) * scale)
    assert_as_eager(fast, torch.randn(3))
    scale = 3.0
    assert_as_eager(fast, torch.randn(3))
    activation = torch.cos
    assert_as_eager(fast, torch.randn(3))


def test_globals_of_forward_and_of_what_it_calls_take_effect(monkeypatch):
    def imported_inside():
        from models import SCALE

        return SCALE

    layer = nn.ReLU()
    fast = kiln.compile(lambda x: models.softened(layer(x)) + abs(OFFSET) + imported_inside())
    this = sys.modules[__name__]
    changes = [
        (this, "OFFSET", -4.0),
        (this, "abs", float),
        (models, "softened", torch.exp),
        (models, "SCALE", 7.0),
        (nn.functional, "relu", lambda x, inplace: -x),
    ]
    assert_as_eager(fast, torch.randn(3))
    for owner, name, value in changes:
        monkeypatch.setattr(owner, name, value, raising=False)
        assert_as_eager(fast, torch.randn(3))
    assert kiln.explain(fast).traces == 1 + len(changes)


@pytest.mark.parametrize(
    "find", [lambda: importlib.import_module("models"), lambda: __import__("models"), lambda: sys.modules["models"]]
)
def test_a_global_of_a_module_that_forward_looks_up_takes_effect(monkeypatch, find):
    fast = kiln.compile(lambda x: x * find().SCALE)
    assert_as_eager(fast, torch.randn(3))
    monkeypatch.setattr(models, "SCALE", 7.0)
    assert_as_eager(fast, torch.randn(3))


def test_a_log_level_that_is_lowered_takes_effect(caplog):
    fast = kiln.compile(lambda x: (logging.getLogger("model").debug("step"), x + 1)[1])
    assert_as_eager(fast, torch.randn(3))
    with caplog.at_level(logging.DEBUG, "model"), ignoring(kiln.FallbackWarning):
        for _ in range(3):
            fast(torch.randn(3))
    assert caplog.messages == ["step"] * 3


def test_only_the_environment_variables_that_are_read_count(monkeypatch):
    fast = kiln.compile(lambda x: x * float(os.getenv("KILN_TEST_SCALE", "2")))
    assert_as_eager(fast, torch.randn(3))
    monkeypatch.setenv("KILN_TEST_SCALE", "5")
    assert_as_eager(fast, torch.randn(3))
    monkeypatch.setenv("KILN_TEST_UNRELATED", "5")
    assert_as_eager(fast, torch.randn(3))
    assert kiln.explain(fast).traces == 2


def test_a_new_environment_variable_takes_effect_where_all_are_read(monkeypatch):
    fast = kiln.compile(lambda x: x * (2 + sum(name.startswith("KILN_TEST_") for name in os.environ)))
    assert_as_eager(fast, torch.randn(3))
    monkeypatch.setenv("KILN_TEST_SCALE", "5")
    assert_as_eager(fast, torch.randn(3))


def test_the_dtype_of_a_disabled_autocast_takes_effect():
    fast = kiln.compile(lambda x: x * torch.finfo(torch.get_autocast_dtype("cpu")).max)
    assert_as_eager(fast, torch.randn(3))
    with torch.autocast("cpu", torch.float16, enabled=False):
        assert_as_eager(fast, torch.randn(3))


class Folded(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.folded, self.folded_version = None, None

    def forward(self, x):
        if self.folded_version != self.bias._version:
            self.folded, self.folded_version = self.bias.detach().exp(), self.bias._version
        return x * self.folded


def test_a_cache_that_follows_a_weights_version_is_filled_again():
    model, x = Folded().eval(), torch.randn(3)
    model(x)
    fast = kiln.compile(model)
    assert_as_eager(fast, x)
    model.load_state_dict(Folded().state_dict())
    with ignoring(kiln.FallbackWarning):
        assert_close(fast(x), x * model.bias.exp())
    assert_as_eager(fast, x)


@pytest.mark.skipif(not hasattr(torch._utils, "getenv"), reason="it came with PyTorch 2.14")
def test_a_variable_that_pytorch_reads_from_the_environment_takes_effect(monkeypatch):
    fast = kiln.compile(lambda x: x * float(torch._utils.getenv("KILN_TEST_SCALE")))
    with one_warning(kiln.FallbackWarning, "getenv"):
        for scale in (2, 3, 4):
            monkeypatch.setenv("KILN_TEST_SCALE", str(scale))
            assert fast(torch.ones(1)) == scale


def test_the_mode_of_a_module_that_a_function_calls_takes_effect():
    norm = nn.BatchNorm1d(3, momentum=0.0)
    fast = kiln.compile(lambda x: norm(x))
    assert_as_eager(fast, torch.randn(4, 3))
    norm.eval()
    assert_as_eager(fast, torch.randn(4, 3))


def test_code_that_asks_about_gradients_gets_the_callers_answer():
    fast = kiln.compile(lambda x: x * (2 + torch.is_grad_enabled() + 2 * x.requires_grad))
    x = torch.randn(3)
    assert_as_eager(fast, x)
    assert_close(fast(x.clone().requires_grad_()), x * 4)
    with torch.enable_grad():
        assert_close([fast(x), fast(x)], [x * 3, x * 3])


@pytest.mark.parametrize("on_root", [True, False])
def test_a_hook_that_changes_the_output_is_added_and_removed(on_root):
    model = models.mlp().eval()
    fast = kiln.compile(model)
    x = torch.randn(2, 4)
    assert_as_eager(fast, x)
    hooked = fast if on_root else fast[0]
    handles = [hooked.register_forward_hook(lambda module, args, output: output * 2)]
    assert_as_eager(fast, x)
    handles.append(hooked.register_forward_pre_hook(lambda module, args: (args[0] + 1,)))
    assert_as_eager(fast, x)
    for handle in handles:
        handle.remove()
        assert_as_eager(fast, x)


def test_a_hook_on_the_root_fires_on_every_compiled_call():
    fast = kiln.compile(models.mlp().eval())
    fast(torch.randn(2, 4))
    seen = []
    fast.register_forward_hook(lambda module, args, output: seen.append(output))
    with compiled_calls(fast, 3):
        assert_close([fast(torch.randn(2, 4)) for _ in range(3)], seen)


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_records_fires_on_every_call_until_it_is_removed(everywhere):
    model = models.mlp().eval()
    fast = kiln.compile(model)
    fast(torch.randn(2, 4))
    seen = collections.defaultdict(list)
    register = nn.modules.module.register_module_forward_hook if everywhere else model[0].register_forward_hook
    inputs = [torch.randn(2, 4) for _ in range(5)]
    with register(lambda module, args, output: seen[module].append(output)), ignoring(kiln.FallbackWarning):
        outputs = [fast(x) for x in inputs]
    assert_close((outputs, seen[model[0]]), ([model(x) for x in inputs], [model[0](x) for x in inputs]))
    assert_as_eager(fast, torch.randn(2, 4))
    assert len(seen[model[0]]) == 5


def test_saving_drops_a_trace_that_has_gone_stale():
    model = Holder(2.0, float).eval()
    fast = kiln.compile(model)
    fast(torch.randn(3))
    fast(torch.randn(4))
    model.state = 5.0
    fast(torch.randn(4))
    bare = kiln.load(saved(fast))
    assert_as_eager(bare, torch.randn(4), eager=model)
    with pytest.raises(kiln.InputMismatch):
        bare(torch.randn(3))
