"""Sizes generalise with nothing declared, and none is trusted before a call has confirmed it."""

import concurrent.futures
import functools
import os
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kiln
from support import compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def block():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).eval()


def call_at(fast, lengths, eager=None):
    for length in lengths:
        x = torch.randn(2, length, 8)
        assert_close(fast(x), (eager or kiln.original(fast))(x))


def test_new_sizes_run_compiled_and_compile_nothing():
    fast = kiln.compile(block())
    call_at(fast, [3, 5, 7, 9, 9])
    before = kiln.explain(fast)
    with compiled_calls(fast, 90):
        call_at(fast, range(10, 100))
    after = kiln.explain(fast)
    assert (after.compilations, after.traces) == (before.compilations, before.traces)


def test_a_size_that_was_confirmed_runs_none_of_the_models_code():
    fast = kiln.compile(block())
    call_at(fast, [3, 5, 7, 9, 11])
    followed = kiln.explain(fast).followed_calls
    with compiled_calls(fast, 3):
        call_at(fast, [11, 9, 7])
    assert kiln.explain(fast).followed_calls == followed


def test_a_file_has_each_size_that_was_called_and_names_one_that_was_not():
    model = block()
    fast = kiln.compile(model)
    lengths = [3, 5, 1, 7, 9, 30, 2, 12]
    call_at(fast, lengths)
    loaded = kiln.load(saved(fast), weights_only=True)
    with compiled_calls(loaded, len(lengths)):
        call_at(loaded, lengths, model)
    with pytest.raises(kiln.InputMismatch, match="not confirmed for input_1 = 8"):
        loaded(torch.randn(2, 8, 8))


def test_confirmed_sizes_are_saved_after_a_change_that_does_not_bear_on_them():
    class Net(nn.Module):
        label = "old"

        def forward(self, x):
            return (x * 2).sin() if self.label else x

    model = Net().eval()
    fast = kiln.compile(model)
    call_at(fast, range(2, 9))
    model.label = "new"
    loaded = kiln.load(saved(fast), weights_only=True)
    with compiled_calls(loaded, 7):
        call_at(loaded, range(2, 9), model)


class Special(nn.Module):
    """Its ops are the same at every size, but at a length of 11 its Python is not."""

    def __init__(self):
        super().__init__()
        self.gain, self.seen = 2.0, []

    def forward(self, x):
        return x.sin() * (self.rare_gain() if x.shape[1] == 11 else 2.0)

    def rare_gain(self):
        return self.gain


def test_state_that_only_one_size_reads_is_guarded():
    model = Special().eval()
    fast = kiln.compile(model)
    call_at(fast, [3, 5, 7, 9, 11, 11, 11])
    model.gain = 5.0
    call_at(fast, [11, 9, 11])
    with compiled_calls(fast):
        call_at(fast, [11])


@functools.cache
def gains_for(length):
    return {"gain": 2.0}


def by_local_name(model, length):
    name = ("short", "long")[length // 10]
    return getattr(model.settings[0], name)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (by_local_name, lambda model, _: setattr(model.settings[0], "long", 5.0)),
        (
            lambda model, length: getattr(model.settings[length // 10], model.names[0]),
            lambda model, _: setattr(model.settings[1], "short", 5.0),
        ),
        (lambda _, length: gains_for(length)["gain"], lambda *_: gains_for(11).update(gain=5.0)),
        (lambda _, length: float(os.environ.get(f"GAIN_{length}", "2")), lambda _, patch: patch.setenv("GAIN_11", "5")),
    ],
    ids=["name", "owner", "memo", "variable"],
)
def test_state_that_a_size_picks_without_a_branch_is_guarded(read, change, monkeypatch):
    class Net(nn.Module):
        def forward(self, x):
            return x.sin() * read(self, x.shape[1])

    model = Net().eval()
    model.settings, model.names = [types.SimpleNamespace(short=2.0, long=2.0) for _ in range(2)], ["short"]
    fast = kiln.compile(model)
    call_at(fast, [3, 5, 7, 9, 4, *[11] * 4])
    change(model, monkeypatch)
    call_at(fast, [11] * 3, lambda x: x.sin() * 5)
    with compiled_calls(fast):
        call_at(fast, [11])


VOLUME_FILTERS = torch.randn(4, 4, 3, 3, 3)


def volume(size):
    return torch.randn(1, 4, size, size, 4).contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize(
    ("op", "make", "sizes"),
    [
        (lambda x: F.pad(x.mT, (0, 16 - len(x))), lambda size: torch.randn(size, 5), [5, 6, 7, 9, 16]),
        (lambda x: F.conv3d(x, VOLUME_FILTERS, padding=1), volume, [5, 6, 7, 9, 80]),
        (lambda x: F.conv_transpose3d(x, VOLUME_FILTERS, padding=1), volume, [5, 6, 7, 9, 80]),
        (
            lambda x: F.scaled_dot_product_attention(x[..., :4], x[..., :4], x),
            lambda size: torch.randn(2, 3, 2, size).transpose(1, 2),
            [5, 6, 7, 9, 4],
        ),
    ],
    ids=["pad", "conv3d", "conv_transpose3d", "attention"],
)
def test_an_op_may_choose_its_memory_order_by_size(op, make, sizes):
    def function(x):
        y = op(x * 2)
        y.reshape(-1).add_(1)
        return y

    fast = kiln.compile(function)
    for size in [*sizes, *sizes]:
        assert_close(fast(x := make(size)), function(x), check_stride=True, rtol=1e-4, atol=1e-4)
    loaded = kiln.load(saved(fast), weights_only=True)
    with compiled_calls(loaded, len(sizes)):
        for size in sizes:
            assert_close(loaded(x := make(size)), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.avg_pool3d(x, 3, 1, 1),
        lambda x: F.conv3d(x, VOLUME_FILTERS, stride=1 + (x.shape[2] == 2), padding="same"),
    ],
)
def test_a_size_that_eager_rejects_is_rejected(op):
    fast = kiln.compile(lambda x: op(x * 2))
    with compiled_calls(fast, 5):
        for depth in (5, 6, 7, 9, 10):
            fast(torch.randn(1, 4, depth, 5, 5))
    with pytest.raises(RuntimeError, match=r"smaller than kernel size|strided convolutions"):
        fast(torch.randn(1, 4, 2, 5, 5))


def test_an_effect_that_only_one_size_has_is_kept():
    class Logging(Special):
        def rare_gain(self):
            self.seen.append(len(self.seen))
            return 2.0

    model = Logging().eval()
    fast = kiln.compile(model)
    call_at(fast, [3, 5, 7, 9, *[11, 9] * 6], lambda x: x.sin() * 2)
    assert model.seen == list(range(6))


def test_a_special_size_that_was_called_once_is_in_the_file():
    model = Special().eval()
    model.gain = 3.0
    fast = kiln.compile(model)
    call_at(fast, [3, 5, 7, 9, 11])
    call_at(kiln.load(saved(fast), weights_only=True), [11, 9], model)


@pytest.mark.parametrize("layout", [lambda x: x[:, 3:], lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)])
def test_inputs_that_are_not_contiguous_share_a_plan(layout):
    fast = kiln.compile(block())
    data = torch.randn(2, 60, 8)
    for length in range(6, 40):
        if length == 14:
            plans = kiln.explain(fast).compilations
        x = layout(data[:, :length])
        assert_close(fast(x), kiln.original(fast)(x))
    assert kiln.explain(fast).compilations == plans
    assert kiln.explain(fast).compiled_calls >= 28


def test_an_error_at_a_new_size_is_eagers_and_comes_from_its_op():
    caught = []

    def function(x):
        try:
            return F.conv1d(x.sin(), torch.ones(1, 2, 5)) * 2
        except RuntimeError:
            caught.append(x.shape[2])
            return x

    fast = kiln.compile(function)
    for length in [8, 9, 10, 11, 12, 4, 13, 3]:
        x = torch.randn(3, 2, length)
        assert_close(fast(x), function(x))
    assert caught == [4, 4, 3, 3]
    assert kiln.explain(fast).followed_calls >= 3


@pytest.mark.parametrize("fault", ["index", "source"])
def test_a_wrong_edge_at_a_new_size_raises_inside_its_op(fault):
    errors = []

    def passing(nodes, edges, extra):
        state = nodes.tanh()
        try:
            return torch.zeros_like(state).index_add_(0, edges[1], torch.cat([state[edges[0]], extra])) * 2
        except (IndexError, RuntimeError) as error:
            errors.append(type(error))
            return state

    fast = kiln.compile(passing)
    for count in range(3, 60):
        arguments = torch.randn(count, 4), torch.randint(count, (2, 3 * count)), torch.randn(2 * (count == 50), 4)
        if fault == "index":
            arguments = (*arguments[:2], torch.randn(0, 4))
            arguments[1][1, 5] += count * (count == 50)
        assert_close(fast(*arguments), passing(*arguments))
    report = kiln.explain(fast)
    assert errors == [errors[0]] * 2
    assert report.followed_calls > 45
    assert "aten::index_add_" in report.jit_ops


def test_eight_threads_bring_new_sizes():
    fast = kiln.compile(block())

    def work(seed):
        with torch.no_grad():
            call_at(fast, random.Random(seed).choices(range(1, 30), k=60))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert kiln.explain(fast).compiled_calls > 400


def _ops():
    torch.manual_seed(0)
    weight, filters, table = torch.randn(6, 4), torch.randn(6, 4, 3, 3), torch.randn(5, 3)
    lstm, encoder = nn.LSTM(4, 5, batch_first=True), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    def rows(x):
        return x.flatten(2).transpose(1, 2)

    return {
        "broadcast": lambda x: torch.where(x > 0, x, x.mean(1, keepdim=True)) + x[0, 0],
        "in_place": lambda x: x.clone().mul_(x[:, :1]).clamp_(min=-1),
        "reductions": lambda x: (x.sum((2, 3)), *x.max(2), x.var(-1), x.amax(), x.norm(dim=1)),
        "norms": lambda x: (F.layer_norm(rows(x), [4]), F.group_norm(x, 2), x.softmax(-1), F.instance_norm(x)),
        "products": lambda x: (F.linear(rows(x), weight), x @ x.mT, torch.einsum("bchw,bdhw->bhcd", x, x)),
        "convolution": lambda x: F.conv2d(F.conv2d(x, filters, stride=2, padding=1)[:, :4], filters, padding="same"),
        "channels_last": lambda x: F.conv2d(x.contiguous(memory_format=torch.channels_last), filters).relu(),
        "pooling": lambda x: (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 2),
            F.adaptive_avg_pool2d(x, 1),
        ),
        "resizing": lambda x: (
            F.interpolate(x, scale_factor=2.0),
            F.interpolate(x, x.shape[2:][::-1], mode="bilinear"),
        ),
        "attention": lambda x: F.scaled_dot_product_attention(*[rows(x).unflatten(2, (2, 2)).transpose(1, 2)] * 3),
        "encoder": lambda x: encoder(rows(x).contiguous()),
        "lstm": lambda x: lstm(rows(x).contiguous())[0][:, -1],
        "joining": lambda x: (torch.cat([x, x[:, :, 1:]], 2), torch.stack([x, -x], 1), x.repeat(1, 1, 2, 1)),
        "padding": lambda x: (F.pad(x, (1, 2, 0, 3)), F.pad(x, (2, 1, 1, 1), mode="reflect")),
        "views": lambda x: [one + 1 for one in (*x.chunk(2, 1), x[..., ::2], x.permute(3, 1, 0, 2), x[:, -1], x.mT)],
        "reshapes": lambda x: (x.mT.reshape(len(x), -1) * 2, x.view(-1, x.shape[3]) * 2, x.flatten(1) * 2),
        "lookups": lambda x: (F.embedding((x > 0).long(), table), x.gather(1, x.argmax(1, keepdim=True))),
        "factories": lambda x: x + torch.zeros(x.shape[2], 1) + x.new_ones(x.shape[3]) / x.shape[2] ** 0.5,
    }


@pytest.mark.parametrize("name", _ops())
def test_followed_ops_have_eagers_layouts_at_new_sizes(name):
    op, calls = _ops()[name], []

    def function(x):
        calls.append(None)
        return op(x * 2)

    fast = kiln.compile(function)
    draw = random.Random(0)
    for call in range(40):
        if call == 20:
            settled = kiln.explain(fast)
        x = torch.randn(draw.randint(2, 4), 4, draw.randint(5, 14), draw.randint(5, 14))
        assert_close(fast(x), op(x * 2), check_stride=True, rtol=1e-4, atol=1e-4)
    report = kiln.explain(fast)
    assert report.followed_calls == settled.followed_calls + 20, report
    assert report.compilations <= settled.compilations + 1, report


class RandomProgram(nn.Module):
    """A few random steps, one of which is special at one length, or at one batch and length."""

    STEPS = (
        lambda self, x: self.layer(x),
        lambda self, x: x - x.mean(1, keepdim=True),
        lambda self, x: torch.cat([x, x[:, :1].cos()], 1),
        lambda self, x: (x @ x.mT).softmax(-1) @ x,
        lambda self, x: x.reshape(len(x) * x.shape[1], 8).tanh().view(x.shape),
        lambda self, x: x + torch.arange(x.shape[1])[:, None],
        lambda self, x: x[:, : (x.shape[1] + 1) // 2] * 2,
    )
    SPECIAL_CASES = (
        lambda self, x, is_special: x.sin() if is_special else x,
        lambda self, x, is_special: x * (2 + is_special),
        lambda self, x, is_special: x * (0.5 + is_special),
        lambda self, x, is_special: x + self.shifts[int(is_special)],
        lambda self, x, is_special: x + torch.tensor([1.0 + is_special]),
        lambda self, x, is_special: x.roll(1 + is_special, 2),
        lambda self, x, is_special: (x.sin(), x.cos())[is_special],
    )

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.layer, self.shifts = nn.Linear(8, 8), [torch.randn(8), torch.randn(8)]
        self.steps, self.place = draw.choices(self.STEPS, k=3), draw.randrange(3)
        self.special_case = self.SPECIAL_CASES[seed % len(self.SPECIAL_CASES)]
        self.batch, self.length = draw.choice([None, draw.randint(1, 3)]), draw.randint(1, 9)

    def forward(self, x):
        is_special = x.shape[1] == self.length and self.batch in (None, len(x))
        for place, step in enumerate(self.steps):
            x = step(self, x)
            if place == self.place:
                x = self.special_case(self, x, is_special)
        return x


def test_a_special_case_at_a_random_size_is_right_or_refused_by_name(full):
    for seed in range(70 if full else 7):
        model = RandomProgram(seed).eval()
        fast, draw = kiln.compile(model), random.Random(seed)
        special = (model.batch or 2, model.length)
        sizes = [(draw.randint(1, 3), draw.randint(1, 9)) for _ in range(12)]
        sizes += [special, *sizes[:4]] * (seed % 3)
        for size in sizes:
            x = torch.randn(*size, 8)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, msg=f"seed {seed}, {size}")
        assert kiln.explain(fast).compiled_calls >= 4, seed
        loaded = kiln.load(saved(fast), weights_only=True)
        for size in {special, *sizes[:5]}:
            x = torch.randn(*size, 8)
            if size in sizes:
                assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4, msg=f"seed {seed}, {size}")
            else:
                with pytest.raises(kiln.InputMismatch, match=rf"float32\[{size[0]}, {size[1]}, 8\]"):
                    loaded(x)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, msg=f"seed {seed}, {size}")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ragged_bags_are_generated_code_at_every_size_and_the_model_can_catch_their_errors(mode):
    table = nn.EmbeddingBag(50, 8, mode=mode)

    def model(indices, offsets):
        try:
            return table(indices, offsets).relu() * 2
        except RuntimeError:
            return torch.zeros(1)

    def batch(count):
        lengths = torch.randint(1, 9, (count,))
        return torch.randint(50, (int(lengths.sum()),)), lengths.cumsum(0) - lengths

    fast = kiln.compile(model)
    for call in range(60):
        indices, offsets = batch(2 + call % 23)
        assert_close(fast(indices, offsets), model(indices, offsets))
    report = kiln.explain(fast)
    assert "aten::embedding_bag" in report.jit_ops
    assert not report.aten_ops
    assert report.followed_calls > 40
    for wrong in [(indices + 50, offsets), (indices, offsets + 1)]:
        # On a fast machine these sizes have a plan by now, whose error is a fallback.
        with ignoring(kiln.FallbackWarning):
            assert torch.equal(fast(*wrong), torch.zeros(1))
