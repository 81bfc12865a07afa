"""A wrapper can be pickled and copied, whatever its original holds."""

import copy
import gc
import pickle
import queue
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")

OFFSET = 1.0


class WithLambda(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.activation = lambda x: x.tanh() * 2

    def forward(self, x):
        return self.activation(super().forward(x))


class WithLock(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.lock = threading.Lock()

    def forward(self, x):
        with self.lock:
            return super().forward(x)


class Agreeable:
    def __init__(self):
        self.real = 3

    def __getattr__(self, name):
        return None


def closure():
    weight = torch.randn(4)

    def scaled(x):
        return x * weight

    return scaled


def local_class():
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x) + OFFSET

    return Local(4, 4).eval()


TARGETS = {
    "module": lambda: models.mlp().eval(),
    "module_with_lambda": lambda: WithLambda().eval(),
    "module_with_lock": lambda: WithLock().eval(),
    "function": lambda: models.softened,
    "closure": closure,
    "lambda": lambda: lambda x: x.cos() + 1,
    "local_class": local_class,
    "bound_method": lambda: models.mlp().eval().forward,
    "parametrized": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))).eval(),
}
ROUND_TRIPS = {
    "pickle": lambda fast: pickle.loads(pickle.dumps(fast)),
    "deepcopy": copy.deepcopy,
    "torch_save": lambda fast: torch.load(saved(fast, torch.save), weights_only=False),
    "kiln_save": lambda fast: kiln.load(saved(fast), weights_only=False),
}


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
@pytest.mark.parametrize("kind", TARGETS)
def test_every_kind_of_target_survives_a_round_trip(kind, round_trip, warm):
    target = TARGETS[kind]()
    fast = kiln.compile(target)
    if warm:
        fast(torch.randn(2, 4))
    with ignoring(kiln.SaveWarning):
        loaded = ROUND_TRIPS[round_trip](fast)
    assert kiln.explain(loaded).compilations == 0
    assert type(kiln.original(loaded)) is type(target)
    assert_as_eager(loaded, torch.randn(2, 4), eager=target)


def test_a_round_trip_leaves_a_local_class_with_its_own_methods():
    fast = kiln.compile(local_class())
    forward = type(kiln.original(fast)).forward
    pickle.loads(pickle.dumps(fast))
    assert type(kiln.original(fast)).forward is forward


def test_what_cannot_be_pickled_is_left_out_with_one_warning(tmp_path):
    model = WithLock()
    with open(tmp_path / "log.txt", "w") as model.log, subprocess.Popen([sys.executable, "-c", ""]) as model.process:
        model.jobs, model.options, model.extras = queue.Queue(), Agreeable(), {"rows": (n for n in range(3)), "size": 2}
        fast = kiln.compile(model)
        with torch.enable_grad():
            fast(torch.randn(2, 4)).sum().backward()
        torch.optim.SGD(fast.parameters(), lr=0.1).step()
        with one_warning(kiln.SaveWarning, "lock", "log", "process", "jobs", "extras['rows']"), model.lock:
            file = saved(fast, torch.save)
        assert not model.log.closed
    loaded = torch.load(file, weights_only=False)
    assert not loaded.lock.locked()
    assert (loaded.options.real, loaded.options.anything, loaded.extras["size"]) == (3, None, 2)
    assert_as_eager(loaded.eval(), torch.randn(2, 4), eager=model)
    uses = {
        "log": lambda: loaded.log.write("x"),
        "process": lambda: loaded.process.poll(),
        "jobs": lambda: loaded.jobs.put(1),
        "extras": lambda: next(loaded.extras["rows"]),
    }
    for name, use in uses.items():
        with pytest.raises(kiln.Error, match=f"`{name}"):
            use()
    with ignoring(kiln.SaveWarning), pytest.raises(kiln.Error, match="`log`"):
        pickle.loads(pickle.dumps(loaded)).log.flush()


def test_a_deep_copy_has_its_own_lock_and_shares_what_cannot_be_copied():
    model = WithLock()
    model.jobs = queue.Queue()
    twin = copy.deepcopy(kiln.compile(model))
    assert twin.jobs is model.jobs
    assert twin.lock is not model.lock
    assert twin.weight is not model.weight


def test_a_deep_copy_is_independent_and_outlives_the_original():
    model = models.mlp().eval()
    fast = kiln.compile(model)
    x = torch.randn(2, 4)
    before = fast(x)
    twin, plain = copy.deepcopy(fast), copy.deepcopy(model)
    for copied in (twin, plain):
        copied[0].weight.mul_(2)
    assert_close(fast(x), before)
    assert_as_eager(kiln.load(saved(twin)), x, eager=plain)
    del model, fast
    gc.collect()
    assert_as_eager(twin, x, eager=plain)
    with torch.enable_grad():
        twin(x).sum().backward(), plain(x).sum().backward()
    assert all(parameter.is_leaf for parameter in twin.parameters())
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in plain.parameters()])


def test_a_shallow_copy_shares_the_weights():
    fast = kiln.compile(nn.Linear(4, 2))
    twin = copy.copy(fast)
    assert twin.weight is fast.weight
    assert_as_eager(twin, torch.randn(2, 4))


@pytest.mark.parametrize("round_trip", ["pickle", "deepcopy", "torch_save"])
def test_an_optimizer_that_travels_with_the_wrapper_moves_its_weights(round_trip):
    fast = kiln.compile(models.mlp(), example_inputs=(torch.randn(2, 4),))
    loaded, optimizer = ROUND_TRIPS[round_trip]((fast, torch.optim.SGD(fast.parameters(), lr=0.5)))
    with torch.enable_grad():
        loaded(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    assert not torch.equal(loaded[0].weight, fast[0].weight)
    assert_as_eager(loaded.eval(), torch.randn(2, 4))


@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
def test_tied_weights_and_references_to_the_wrapper_survive(round_trip):
    model = nn.Sequential(nn.Linear(4, 4), kiln.compile(nn.Linear(4, 4))).eval()
    model[1].weight = model[0].weight
    fast = kiln.compile(model, example_inputs=(torch.randn(2, 4),))
    model.links = [fast, model, model[1]]
    loaded = ROUND_TRIPS[round_trip](fast)
    assert loaded[1].weight is loaded[0].weight
    assert type(loaded[0].weight) is nn.Parameter
    assert [id(link) for link in loaded.links] == [id(loaded), id(kiln.original(loaded)), id(loaded[1])]
    assert_as_eager(loaded, torch.randn(2, 4), eager=model)


class CompilesItsOwnParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factor = nn.Linear(4, 4), 2.0
        self.step = kiln.compile(self._step)
        self.finish = kiln.compile(lambda x: x + self.factor)

    def _step(self, x):
        return self.linear(x) * self.factor


@pytest.mark.parametrize("round_trip", ["pickle", "torch_save"])
def test_wrappers_of_an_objects_own_methods_follow_the_loaded_object(round_trip):
    with ignoring(kiln.SaveWarning):
        loaded = ROUND_TRIPS[round_trip](CompilesItsOwnParts().eval())
    loaded.factor = 5.0
    assert_as_eager(loaded.step, torch.randn(2, 4), eager=lambda x: loaded.linear(x) * 5)
    assert_as_eager(loaded.finish, torch.randn(2, 4), eager=lambda x: x + 5)


def test_a_decorated_function_is_pickled_by_name(monkeypatch):
    loaded = pickle.loads(pickle.dumps(models.decorated))
    assert kiln.original(loaded) is kiln.original(models.decorated)
    monkeypatch.setattr(models, "SCALE", 9.0)
    assert_as_eager(loaded, torch.randn(3), eager=lambda x: x.sin() * 9)


@pytest.mark.parametrize("round_trip", ["pickle", "deepcopy"])
def test_an_instance_with_a_decorated_method_survives(round_trip):
    model = models.DecoratedMethod(2.0).eval()
    model(torch.randn(2, 4))
    loaded = ROUND_TRIPS[round_trip](model)
    loaded.factor = 3.0
    assert_as_eager(loaded.forward, torch.randn(2, 4), eager=lambda x: model.linear(x) * 3)
    assert_as_eager(ROUND_TRIPS[round_trip](model.forward), torch.randn(2, 4), eager=model)


def test_options_and_a_patched_forward_survive():
    fast = kiln.compile(models.mlp().eval(), strict=True)
    previous = fast.forward
    fast.forward = lambda x: previous(x) + 1
    loaded = pickle.loads(pickle.dumps(fast))
    assert_as_eager(loaded, torch.randn(2, 4), eager=fast)
    with pytest.raises(kiln.NotTraceable):
        loaded(torch.randn(2, 4).to_sparse())


def test_a_report_pickles():
    fast = kiln.compile(models.softened)
    fast(torch.randn(2))
    with compiled_calls(fast):
        fast(torch.randn(2))
    assert pickle.loads(pickle.dumps(kiln.explain(fast))) == kiln.explain(fast)


def test_code_that_another_python_compiled_is_never_run(monkeypatch):
    by_value, by_name = WithLambda().eval(), models.mlp().eval()
    with monkeypatch.context() as patch:
        patch.setattr("kiln._pickling.definitions.PYTHON", "3.99")
        first, second = (
            pickle.dumps(kiln.compile(model, example_inputs=(torch.randn(2, 4),))) for model in (by_value, by_name)
        )
    with one_warning(kiln.SaveWarning, "code that Python 3.99 compiled"):
        bare = pickle.loads(first)
    assert kiln.original(bare) is None
    assert_as_eager(bare, torch.randn(2, 4), eager=by_value)
    assert_as_eager(pickle.loads(second), torch.randn(5, 4), eager=by_name)
