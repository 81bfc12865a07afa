"""An example or a warm-up leaves a model as it was, apart from what the model does only once."""

import collections
import copy
import functools
import io
import itertools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def batch(rows=4):
    return torch.randn(rows, 3)


def with_example(model, x):
    return kiln.compile(model, example_inputs=(x,))


def with_ranges(model, x):
    return kiln.compile(model, example_inputs=(x,), dynamic_shapes=({0: torch.export.Dim("rows", max=16)},))


def with_warm_up(model, x):
    fast = kiln.compile(model)
    kiln.warm_up(fast, x)
    return fast


def without_original(fast):
    with ignoring(kiln.SaveWarning):  # A closure's cache cannot be pickled, and a flag in a tensor has two sides.
        return kiln.load(saved(fast))


each_start = pytest.mark.parametrize("start", [with_example, with_ranges, with_warm_up])
each_static_start = pytest.mark.parametrize("start", [with_example, with_warm_up])


class Stateful(nn.Module):
    """`step(self, x)` is its forward, and the other arguments are its attributes."""

    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            self.register_buffer(name, value) if name in buffers else setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def mask():
    return torch.full((3, 3), -9.0).triu_(1)


def cache_in_attribute(self, x):
    if getattr(self, "mask", None) is None:
        self.mask = mask()
    return x @ self.mask


def cache_in_late_buffer(self, x):
    if not hasattr(self, "mask"):
        self.register_buffer("mask", mask(), persistent=False)
    return x @ self.mask


def cache_in_dict(self, x):
    if x.dtype not in self.masks:
        self.masks[x.dtype] = mask()
    return x @ self.masks[x.dtype]


def cache_in_list(self, x):
    if not self.masks:
        self.masks.append(mask())
    return x @ self.masks[0]


def cache_in_class(self, x):
    if self.holder.mask is None:
        self.holder.mask = mask()
    return x @ self.holder.mask


def cache_behind_flag(self, x):
    if not self.ready:
        self.mask.triu_(1)
        self.ready = True
    return x @ self.mask


def cache_in_late_child(self, x):
    if self.child is None:
        self.child = nn.Linear(3, 3, bias=False).eval()
        self.child.weight.copy_(mask().T)
    return self.child(x)


def cache_in_closure():
    kept = None

    def step(self, x):
        nonlocal kept
        if kept is None:
            kept = mask()
        return x @ kept

    return Stateful(step)


def cache_in_memo():
    memo = functools.lru_cache(lambda: mask())
    return Stateful(lambda self, x: x @ memo())


CACHES = {
    "attribute": lambda: Stateful(cache_in_attribute, mask=None),
    "new_attribute": lambda: Stateful(cache_in_attribute),
    "empty_buffer": lambda: Stateful(cache_in_attribute, ["mask"], mask=None),
    "late_buffer": lambda: Stateful(cache_in_late_buffer),
    "dict": lambda: Stateful(cache_in_dict, masks={}),
    "list": lambda: Stateful(cache_in_list, masks=[]),
    "deque": lambda: Stateful(cache_in_list, masks=collections.deque()),
    "class": lambda: Stateful(cache_in_class, holder=type("Holder", (), {"mask": None})),
    "flag": lambda: Stateful(cache_behind_flag, ["mask"], mask=torch.full((3, 3), -9.0), ready=False),
    "late_child": lambda: Stateful(cache_in_late_child, child=None),
    "submodule": lambda: nn.Sequential(Stateful(cache_in_attribute)),
    "closure": cache_in_closure,
    "lru_cache": cache_in_memo,
}


@each_start
@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_that_the_example_fills_in_place_has_its_real_values(kind, start):
    model = CACHES[kind]().eval()
    fast = start(model, batch())
    bare, x = without_original(fast), batch()
    with compiled_calls(fast):
        assert_close(fast(x), x @ mask())
    assert_close([model(x), bare(x)], [x @ mask()] * 2)


class ActNorm(nn.Module):
    def __init__(self, flag):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3))
        self.register_buffer("ready", flag) if torch.is_tensor(flag) else setattr(self, "ready", flag)

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(x.mean(0))
            self.ready.fill_(1) if torch.is_tensor(self.ready) else setattr(self, "ready", True)
        return x - self.shift


def assigning_data(self, x):
    if not self.ready:
        self.shift.data, self.ready = x.mean(0), True
    return x - self.shift


SELF_INITIALISING = {
    "lazy_child": lambda: nn.Sequential(nn.LazyLinear(3)),
    "lazy_root": lambda: nn.LazyLinear(3),
    "lazy_layers": lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(2)),
    "python_flag": lambda: nn.Sequential(nn.Linear(3, 3), ActNorm(False)),
    "tensor_flag": lambda: nn.Sequential(nn.Linear(3, 3), ActNorm(torch.tensor(0))),
    "data": lambda: Stateful(assigning_data, shift=nn.Parameter(torch.zeros(3)), ready=False),
}


@each_start
@pytest.mark.parametrize("kind", SELF_INITIALISING)
def test_a_layer_that_initialises_itself_is_as_after_one_eager_call(kind, start):
    if (kind, start) == ("tensor_flag", with_ranges):
        start = with_example  # torch.export rejects a branch on a tensor's value.
    example, x = batch(), batch()
    torch.manual_seed(1)
    twin = SELF_INITIALISING[kind]().eval()
    twin(example)
    next_draw = torch.rand(3)
    torch.manual_seed(1)
    model = SELF_INITIALISING[kind]().eval()
    fast = start(model, example)
    assert_close(torch.rand(3), next_draw)
    assert_close(model.state_dict(), twin.state_dict())
    with compiled_calls(fast):
        assert_close(fast(x), twin(x))
    assert_close([model(x), without_original(fast)(x)], [twin(x)] * 2)


@each_static_start
def test_a_lazy_layer_keeps_its_weights_where_the_rest_is_put_back(start):
    example, x = batch(), batch()
    model = nn.Sequential(nn.LazyLinear(3), Stateful(counting, count=0)).eval()
    with ignoring(kiln.FallbackWarning):
        fast = start(model, example)
        assert model[1].count == 0
        assert model[0].weight.abs().max() < 1
        assert_close(fast(x), model[0](x))


def counting(self, x):
    self.count += 1
    return x * self.count


def delaying(self, x):
    past, self.past = self.past, x[-1:]
    return x if past is None else x + past


def rebinding(self, x):
    self.total = self.total + x.sum()
    return x + self.total


def accumulating(self, x):
    if self.total is None:
        self.total = torch.zeros(())
    self.total.add_(x.sum())
    return x * 2


def keeping_the_peak(self, x):
    if self.peak is None or x.max() > self.peak:
        self.peak = x.max()
    return x / self.peak


def remembering_the_longest(self, x):
    self.longest = max(self.longest or 0, len(x))
    return x * self.longest


def doubling_the_first(self, x):
    x, is_first, self.is_first = x + 0 * torch.rand(()), self.is_first, False
    return x * 2 if is_first else x


def counting_in_memo():
    calls = functools.cache(lambda: [])
    return Stateful(lambda self, x: (calls().append(1), x * len(calls()))[1])


def accumulating_in_memo():
    total = functools.cache(lambda: torch.zeros(3))
    return Stateful(lambda self, x: x + total().add_(x[0]))


def growing_a_table(scaled):
    def step(self, x):
        if len(x) > self.rows:
            self.rows, self.table = len(x), torch.arange(1.0, len(x) + 1).div_(len(x) if scaled else 2)
        return x * self.table[: len(x), None]

    return Stateful(step, rows=2, table=torch.tensor([0.5, 1.0]))


def registering(self, x):
    self.register_buffer(f"step_{len(self._buffers)}", x.sum())
    return x * len(self._buffers)


def growing(self, x):
    self.layers.append(nn.Identity())
    return x * len(self.layers)


def writing_through_numpy(self, x):
    self.total.numpy()[0] += 1
    return x * self.total


def tagging_a_weight(self, x):
    self.weight.last = x * 2
    return x * self.weight


def switching_mode(self, x):
    self.child.train()
    return x * 2


def training(self, x):
    with torch.enable_grad():
        self.child(x).sum().backward()
    self.optimizer.step()
    return self.child(x)


def trainer():
    child = nn.Linear(3, 3)
    return Stateful(training, child=child, optimizer=torch.optim.SGD(child.parameters(), lr=0.1, momentum=0.9))


def changing(make, change):
    """A model that changes what `make` gives, and whose result does not show it."""
    return lambda: Stateful(lambda self, x: (change(self.state, x), x * 2)[1], state=make())


def count_in(owner, x):
    owner.count += 1


def increment_first(items, x):
    items[0] += 1


def counting_in_cell():
    count = 0

    def step(self, x):
        nonlocal count
        count += 1
        return x * count

    return Stateful(step)


def counting_in_global(statement):
    variables = {"count": 0}
    exec(f"def step(self, x):\n global count\n {statement}\n return x * eval('count')", variables)
    return Stateful(variables["step"])


STREAMS = {
    "counter": lambda: Stateful(counting, count=0),
    "float_counter": lambda: Stateful(counting, count=0.5),
    "tensor_counter": lambda: Stateful(counting, count=torch.zeros(())),
    "view_of_input": lambda: Stateful(delaying, past=None),
    "view_in_buffer": lambda: Stateful(delaying, ["past"], past=torch.zeros(1, 3)),
    "rebound_buffer": lambda: Stateful(rebinding, ["total"], total=torch.zeros(())),
    "made_then_written": lambda: Stateful(accumulating, total=None),
    "running_maximum": lambda: Stateful(keeping_the_peak, peak=None),
    "longest": lambda: Stateful(remembering_the_longest, longest=None),
    "first_call_with_draws": lambda: Stateful(doubling_the_first, is_first=True),
    "memoised_list": counting_in_memo,
    "memoised_tensor": accumulating_in_memo,
    "rescaled_table": lambda: growing_a_table(scaled=True),
    "late_buffers": lambda: Stateful(registering),
    "late_children": lambda: Stateful(growing, layers=nn.ModuleList()),
    "submodule": lambda: nn.Sequential(nn.Linear(3, 3), nn.Sequential(Stateful(counting, count=0))),
    "numpy_view": lambda: Stateful(writing_through_numpy, ["total"], total=torch.zeros(1)),
    "weight_attribute": lambda: Stateful(tagging_a_weight, weight=nn.Parameter(torch.ones(3))),
    "mode": lambda: Stateful(switching_mode, child=nn.Dropout()),
    "optimizer": trainer,
    "cell": counting_in_cell,
    "global": lambda: counting_in_global("count += 1"),
    "globals": lambda: counting_in_global("globals()['count'] += 1"),
    "list": changing(list, lambda items, x: items.append(x)),
    "list_item": changing(lambda: [0], increment_first),
    "popped_list": changing(lambda: list(range(9)), lambda items, x: items.pop()),
    "dict": changing(dict, lambda table, x: table.update(last=x + 1)),
    "counter_dict": changing(collections.Counter, lambda table, x: table.update([len(x)])),
    "default_dict": changing(lambda: collections.defaultdict(list), lambda table, x: table["rows"].append(len(x))),
    "ordered_dict": changing(lambda: collections.OrderedDict(a=1, b=2), lambda d, x: d.move_to_end(next(iter(d)))),
    "set": changing(set, lambda seen, x: seen.add(len(seen))),
    "set_of_shapes": changing(set, lambda seen, x: seen.add(tuple(x.shape))),
    "deque": changing(lambda: collections.deque([1, 2], maxlen=2), lambda recent, x: recent.append(x)),
    "deque_of_one": changing(lambda: collections.deque(maxlen=1), lambda recent, x: recent.append(len(x))),
    "array": changing(lambda: np.zeros(2), increment_first),
    "array_of_sizes": changing(lambda: np.zeros(2), lambda array, x: array.fill(len(x))),
    "array_of_objects": changing(lambda: np.zeros(2, dtype=object), increment_first),
    "bytearray": changing(bytearray, lambda data, x: data.append(1)),
    "namespace": changing(lambda: types.SimpleNamespace(count=0), count_in),
    "class": changing(lambda: type("Shared", (), {"count": 0}), count_in),
    "slots": changing(lambda: Slotted(), count_in),
    "text": changing(lambda: types.SimpleNamespace(count="none"), lambda owner, x: setattr(owner, "count", "some")),
    "file": changing(io.StringIO, lambda file, x: file.write("step")),
    "count": lambda: Stateful(lambda self, x: x * next(self.steps), steps=itertools.count(1)),
    "cycle": lambda: Stateful(lambda self, x: x * next(self.steps), steps=itertools.cycle([1, 2, 3])),
    "generator": lambda: Stateful(lambda self, x: x * next(self.steps), steps=(i for i in range(1, 9))),
    "python_generator": changing(lambda: random.Random(1), lambda generator, x: generator.random()),
    "numpy_generator": changing(lambda: np.random.default_rng(1), lambda generator, x: generator.random()),
    "torch_generator": changing(torch.Generator, lambda generator, x: torch.rand(1, generator=generator)),
}


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def described(value):
    """All that `value` holds, as something that `==` compares."""
    if isinstance(value, torch.Tensor):
        return value.tolist(), described(value.grad), described(vars(value))
    if isinstance(value, dict):
        return [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque | np.ndarray):
        return [described(item) for item in value]
    if isinstance(value, nn.Module):
        return described({name: item for name, item in vars(value).items() if name not in ("step", "steps", "_kiln")})
    if isinstance(value, torch.optim.Optimizer):
        return described(value.state_dict())
    if isinstance(value, io.StringIO):
        return value.getvalue()
    if isinstance(value, type | Slotted):
        return value.count
    if isinstance(value, random.Random | np.random.Generator):
        return copy.deepcopy(value).random()
    return value.get_state().tolist() if isinstance(value, torch.Generator) else value


def pair_of(make):
    torch.manual_seed(1)
    first = make().eval()
    torch.manual_seed(1)
    return first, make().eval()


@each_static_start
@pytest.mark.parametrize("kind", STREAMS)
def test_an_example_does_not_reach_the_first_real_call(kind, start):
    model, twin = pair_of(STREAMS[kind])
    with ignoring(kiln.FallbackWarning):
        fast = start(model, batch(5))
        assert described(model) == described(twin)
        for _ in range(3):
            x = batch()
            assert_close(fast(x), twin(x))


@pytest.mark.parametrize("kind", ["counter", "view_of_input", "rebound_buffer", "list", "cell"])
def test_an_example_whose_ranges_are_refused_has_no_effect(kind):
    model, twin = pair_of(STREAMS[kind])
    with pytest.raises(kiln.NotTraceable):
        with_ranges(model, batch())
    assert described(model) == described(twin)
    x = batch()
    assert_close(model(x), twin(x))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0
        self.register_buffer("past", torch.zeros(3))

    def forward(self, x):
        self.count += 1
        y = x * self.count + self.past
        self.past = x[-1]
        return y


@each_static_start
def test_an_example_does_not_reach_the_attributes_of_a_torchscript_module(start):
    x = batch()
    with ignoring(kiln.FallbackWarning):
        assert_close(start(torch.jit.script(Scripted().eval()), batch())(x), x)


@each_static_start
def test_a_size_that_each_call_stores_before_it_reads_it_leaves_the_example_compiled(start):
    def step(self, x):
        self.rows = len(x)
        return x * self.rows

    fast, x = start(Stateful(step, rows=None).eval(), batch()), batch()
    with compiled_calls(fast):
        assert_close(fast(x), x * 4)


@pytest.mark.parametrize("make", [lambda: torch.zeros(1), lambda: [0]], ids=["tensor", "list"])
def test_state_that_a_memoised_function_makes_in_the_first_call_goes_on_counting(make):
    state = functools.cache(make)
    fast = kiln.compile(lambda x: (increment_first(state(), x), x * state()[0])[1])
    with ignoring(kiln.FallbackWarning):
        assert [fast(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


@each_static_start
def test_a_table_that_only_grows_stays_grown(start):
    fast, x = start(growing_a_table(scaled=False).eval(), batch()), batch()
    with compiled_calls(fast):
        assert_close(fast(x), growing_a_table(scaled=False)(x))
    assert_close(without_original(fast)(x), fast(x))


@each_static_start
def test_an_example_that_raises_has_no_effect(start):
    def step(self, x):
        self.count += 1
        self.total.add_(1)
        raise KeyError("late")

    model = Stateful(step, count=0, total=torch.zeros(())).eval()
    with pytest.raises(KeyError, match="late"):
        start(model, batch())
    assert (model.count, model.total) == (0, 0)


@each_static_start
def test_a_cache_stays_and_the_writes_of_every_call_are_taken_back(start):
    def step(self, x):
        self.total.add_(x.sum())
        return cache_in_attribute(self, x) + self.total

    model, twin = pair_of(lambda: Stateful(step, ["total"], total=torch.zeros(())))
    fast, x = start(model, batch()), batch()
    with compiled_calls(fast):
        assert_close(fast(x), twin(x))


@each_static_start
def test_what_a_memoised_function_did_stays_since_it_will_not_run_again(start):
    @functools.cache
    def set_up(model):
        model.tables["mask"] = mask()
        model.shift.add_(1)

    def step(self, x):
        self.count += 1
        set_up(self)
        return (x @ self.tables["mask"] + self.shift) * self.count

    model, x = Stateful(step, count=0, tables={}, shift=torch.zeros(3)).eval(), batch()
    with ignoring(kiln.FallbackWarning):
        assert_close(start(model, batch())(x), x @ mask() + 1)


@each_static_start
def test_what_an_import_registered_stays_since_it_will_not_run_again(start, tmp_path, monkeypatch):
    registry = types.ModuleType("dry_run_registry")
    registry.functions = {}
    (tmp_path / "dry_run_plugin.py").write_text("import dry_run_registry\ndry_run_registry.functions['f'] = abs")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "dry_run_registry", registry)
    sys.modules.pop("dry_run_plugin", None)

    def step(self, x):
        import dry_run_plugin  # noqa: F401

        self.count += 1
        return registry.functions["f"](x) * self.count

    x = batch()
    with ignoring(kiln.FallbackWarning):
        assert_close(start(Stateful(step, count=0).eval(), batch())(x), x.abs())


@pytest.mark.parametrize(
    "draw",
    [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(())],
    ids=["python", "numpy", "torch"],
)
def test_a_warm_up_leaves_the_global_generators_as_they_were(draw):
    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    x = batch()
    seed()
    with ignoring(kiln.FallbackWarning):
        with_warm_up(lambda x: x * draw(), x)
    first = draw()
    seed()
    assert first == draw()


def test_a_warm_up_gives_its_arguments_back_as_they_were():
    def step(x, history):
        history.append(x.mul_(2))
        return x + 1

    x, history = torch.ones(3), []
    kiln.warm_up(kiln.compile(step), x, history)
    assert (x.tolist(), history) == ([1, 1, 1], [])


def memoised():
    scale = functools.lru_cache(lambda s: torch.ones(1).mul_(s))
    return lambda x, s: x * scale(s)


def memoised_by_hand():
    scales = {}

    def step(x, s):
        if s not in scales:
            scales[s] = torch.ones(1).mul_(s)
        return x * scales[s]

    return step


def memoised_before_the_float_is_needed():
    table = functools.lru_cache(lambda large: torch.ones(1).mul_(3 if large else 5))
    return lambda x, s: x * table(s > 1.7) * int(s)


def counted_before_the_float_is_needed():
    calls, total = [], torch.zeros(1)

    def step(x, s):
        if s > 1.7:
            calls.append(1)
            total.add_(1)
            return x * int(s) * len(calls) + total
        return x * s

    return step


@pytest.mark.parametrize(
    "make", [memoised, memoised_by_hand, memoised_before_the_float_is_needed, counted_before_the_float_is_needed]
)
def test_a_run_that_is_made_again_for_a_floats_value_leaves_no_trace_of_the_first(make):
    fast, twin = kiln.compile(make()), make()
    with ignoring(kiln.FallbackWarning):
        for s in (1.5, 2.0, 2.0, 2.5, 1.5, 2.0):
            x = batch()
            assert_close(fast(x, s), twin(x, s))
    assert kiln.explain(fast).compiled_calls > 0
