"""Models that keep state from call to call: in files, and in sessions."""

import collections
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import compiled_calls, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")


class StreamingLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.state = nn.LSTM(4, 4, batch_first=True), None

    def forward(self, x):
        y, self.state = self.lstm(x, self.state)
        return y

    def reset(self):
        self.state = None

    def summary(self):
        return torch.zeros(4) if self.state is None else self.state[0].flatten() * 2


class CausalConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(3, 3, 3)
        self.register_buffer("history", torch.zeros(1, 3, 2))

    def forward(self, x):
        x = torch.cat([self.history, x], -1)
        self.history = x[..., -2:]
        return self.convolution(x)


class InPlace(CausalConvolution):
    def forward(self, x):
        x = torch.cat([self.history, x], -1)
        self.history[:].copy_(x[..., -2:])
        return self.convolution(x)


class Delay(nn.Module):
    """It returns its old state, keeps its argument, and swaps two variables."""

    def __init__(self):
        super().__init__()
        self.older = self.newer = torch.zeros(1, 3, 4)

    def forward(self, x):
        result, self.older, self.newer = self.older, self.newer, x
        return result, x * 2


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = []

    def forward(self, x):
        self.frames.append(x * 2)
        self.frames = self.frames[-3:]
        return torch.stack(self.frames).mean(0)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.layers = collections.deque(maxlen=2), [{"sum": None}]

    def forward(self, x):
        self.frames.append(x + 1)
        total = self.layers[0]["sum"]
        self.layers[0]["sum"] = x if total is None else total + x
        return sum(self.frames) * self.layers[0]["sum"]


MODELS = [StreamingLstm, CausalConvolution, InPlace, Delay, Window, Queue]


def chunks(count):
    return list(torch.randn(count, 1, 3, 4))


def assert_streams_alike(fast, eager, count=6):
    inputs = chunks(count)
    assert_close([fast(x.clone()) for x in inputs], [eager(x.clone()) for x in inputs])


@pytest.mark.parametrize("calls", [1, 5])
@pytest.mark.parametrize("cls", MODELS)
def test_state_is_saved_and_advances_from_a_file(cls, calls):
    model = cls().eval()
    fast, eager = kiln.compile(model), copy.deepcopy(model)
    assert_streams_alike(fast, eager, calls)
    bare, twin = kiln.load(saved(fast)), copy.deepcopy(eager)
    assert_streams_alike(fast, eager)
    assert_streams_alike(bare, twin)
    with compiled_calls(bare, 6):
        assert_streams_alike(bare, twin)
    assert_streams_alike(kiln.load(saved(bare)), twin)


@pytest.mark.parametrize("cls", [StreamingLstm, CausalConvolution, Delay])
def test_the_original_in_a_file_has_the_state_too(cls):
    fast = kiln.compile(cls().eval())
    for x in chunks(2):
        fast(x)
    for loaded in (kiln.load(saved(fast), weights_only=False), kiln.load(saved(fast), original=cls())):
        assert_streams_alike(loaded, copy.deepcopy(kiln.original(fast)))


def test_methods_share_the_state_and_one_can_reset_it():
    model = StreamingLstm().eval()
    fast, eager = kiln.compile(model, methods=["reset", "summary"]), copy.deepcopy(model)
    fast(*chunks(1))
    fast.summary()
    fast.reset()
    bare = kiln.load(saved(fast))
    assert model.state is None
    for _ in range(2):
        assert_close(bare.summary(), eager.summary())
        assert_streams_alike(bare, eager)
        assert_close(bare.summary(), eager.summary())
        bare.reset()
        eager.reset()
    assert kiln.explain(bare).fallback_calls == 0


def test_state_that_keeps_growing_is_not_saved_as_if_it_did_not():
    class Growing(Window):
        def forward(self, x):
            self.frames.append(x * 2)
            return torch.stack(self.frames).mean(0)

    fast = kiln.compile(Growing().eval())
    fast(*chunks(1))
    with one_warning(kiln.SaveWarning, "holds no inference trace"):
        saved(fast)
    assert len(fast.frames) == 1


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("cls", MODELS)
def test_sessions_in_threads_each_have_their_own_state(cls, from_file):
    model = cls().eval()
    fast, eager = kiln.compile(model), copy.deepcopy(model)
    assert_streams_alike(fast, eager, 2)
    fast = kiln.load(saved(fast)) if from_file else fast
    sessions = [kiln.session(fast) for _ in range(4)]

    @torch.no_grad()
    def stream(session):
        assert_streams_alike(session, copy.deepcopy(eager), 12)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream, sessions))
    assert_streams_alike(fast, eager)
    for session in sessions:
        assert all(own is shared for own, shared in zip(session.parameters(), fast.parameters(), strict=True))
        assert kiln.explain(session).compiled_calls > 0


@pytest.mark.parametrize("from_file", [False, True])
def test_sessions_share_their_plans(from_file):
    fast = kiln.compile(InPlace().eval(), example_inputs=tuple(chunks(1)))
    fast = kiln.load(saved(fast)) if from_file else fast
    wrappers = [kiln.session(fast), fast, kiln.session(fast)]
    for wrapper in wrappers * 2:
        wrapper(*chunks(1))
    assert [kiln.explain(wrapper).compilations for wrapper in wrappers] == [1, 0, 0]
    assert all(kiln.explain(wrapper).compiled_calls for wrapper in wrappers)
