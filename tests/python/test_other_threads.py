"""A compiled call respects the rest of its process: its locks, random numbers, thread limits and signals."""

import concurrent.futures
import contextlib
import functools
import re
import signal
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import assert_as_eager, compiled_calls, ignoring, running_the_original, saved

pytestmark = pytest.mark.usefixtures("no_grad")


@contextlib.contextmanager
def in_background(step):
    """Repeats `step` on another thread for as long as the block lasts."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            done.result()


class Locked(nn.Module):
    def __init__(self, get_lock):
        super().__init__()
        self.first, self.second, self.get_lock = nn.Linear(64, 64), nn.Linear(64, 64), get_lock

    def forward(self, x):
        with self.get_lock():
            return self.second(self.first(x))


class Acquiring(Locked):
    def forward(self, x):
        self.get_lock().acquire()
        try:
            return self.second(self.first(x))
        finally:
            self.get_lock().release()


def holding(lock):
    return lambda: lock


LOCKED = {
    "lock": lambda: Locked(holding(threading.Lock())),
    "reentrant": lambda: Locked(holding(threading.RLock())),
    "condition": lambda: Locked(holding(threading.Condition())),
    "acquire": lambda: Acquiring(holding(threading.Lock())),
    "made_on_first_use": lambda: Locked(functools.cache(threading.Lock)),
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", LOCKED)
def test_a_call_waits_for_a_reload_that_holds_the_models_lock(kind, assign):
    model, new = LOCKED[kind]().eval(), LOCKED[kind]().eval()
    fast, x = kiln.compile(model), torch.randn(2, 64)
    assert_as_eager(fast, x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with model.get_lock():
            model.first.load_state_dict(new.first.state_dict(), assign=assign)
            call = pool.submit(torch.no_grad()(fast), x)
            # This is the chance for a call that ignores the lock to finish with half of the weights.
            concurrent.futures.wait([call], timeout=0.1)
            model.second.load_state_dict(new.second.state_dict(), assign=assign)
        assert_close(call.result(), new(x))
    assert_as_eager(fast, x, eager=new)


@pytest.mark.parametrize("assign", [False, True])
def test_every_call_beside_reloads_under_one_lock_sees_one_checkpoint(assign):
    model, *checkpoints = (LOCKED["lock"]().eval() for _ in range(3))
    x = torch.randn(2, 64)
    expected = [checkpoint(x) for checkpoint in checkpoints]

    def reload():
        checkpoints.reverse()
        with model.get_lock():
            model.load_state_dict({k: v.clone() for k, v in checkpoints[0].state_dict().items()}, assign=assign)

    reload()
    fast = kiln.compile(model)
    assert_as_eager(fast, x)
    with ignoring(kiln.FallbackWarning), in_background(reload):
        results = [fast(x) for _ in range(100)]
    assert all(any(torch.allclose(result, one, atol=1e-5) for one in expected) for result in results)
    assert_as_eager(fast, x)


def test_a_model_that_takes_two_locks_runs_the_original():
    outer, inner = threading.Lock(), threading.Lock()

    def step(x):
        with outer, inner:
            return x * 2

    fast = kiln.compile(step)
    with running_the_original(fast, "more than one lock"):
        assert_close(fast(torch.ones(1)), torch.full((1,), 2.0))


def test_a_model_that_leaves_a_lock_taken_runs_the_original():
    lock = threading.Lock()
    fast = kiln.compile(lambda x: x * lock.acquire())
    with running_the_original(fast, "both take and release"):
        for _ in range(3):
            fast(torch.ones(1))
            lock.release()


BESIDE_A_CALL = []


@torch.library.custom_op("kiln_tests::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    """Runs what a test wants to happen in the middle of a plan."""
    for action in BESIDE_A_CALL:
        action()
    return x.clone()


@pytest.fixture
def beside_a_call():
    yield BESIDE_A_CALL.append
    BESIDE_A_CALL.clear()


def branching_dropout(x, side):
    y = torch.ops.kiln_tests.pause(nn.functional.dropout(x))
    return y + 1 if (y.sum() * 0 + side) > 0 else y - 1


@pytest.mark.parametrize("warm_up", [False, True])
def test_taking_draws_back_does_not_repeat_another_threads(warm_up, beside_a_call):
    fast, x, draws = kiln.compile(branching_dropout), torch.ones(8), []
    sides = [torch.tensor(1.0), torch.tensor(-1.0)]
    for side in sides:
        fast(x, side)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        beside_a_call(lambda: draws.append(pool.submit(torch.rand, (), dtype=torch.float64).result().item()))
        with compiled_calls(fast, 0 if warm_up else 20):
            for side in sides * 10:
                kiln.warm_up(fast, x, side) if warm_up else fast(x, side)
    assert len(set(draws)) == len(draws) >= 20


def test_a_thread_that_draws_all_the_time_gets_no_number_twice():
    def step(x, side):
        y = nn.functional.dropout(x)
        return y + 1 if (y.sum() * 0 + side) > 0 else y - 1

    fast, x, draws = kiln.compile(step), torch.ones(20_000), []
    sides = [torch.tensor(1.0), torch.tensor(-1.0)]
    for side in sides:
        fast(x, side)
    with in_background(lambda: draws.append(torch.rand((), dtype=torch.float64).item())), compiled_calls(fast, 400):
        for side in sides * 200:
            fast(x, side)
    assert len(set(draws)) == len(draws) > 0


def test_a_warm_up_does_not_take_back_what_another_thread_changed_meanwhile(beside_a_call):
    layer, new = nn.Linear(4, 4), nn.Linear(4, 4)
    layer.scale, layer.calls = 2, 0

    def step(x):
        layer.calls += 1
        return torch.ops.kiln_tests.pause(layer(x) * layer.scale)

    def reload():
        layer.load_state_dict(new.state_dict(), assign=True)
        layer.scale = 3

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        requested, done = threading.Lock(), threading.Lock()
        requested.acquire(), done.acquire()
        pool.submit(lambda: (requested.acquire(timeout=60), reload(), done.release()))
        beside_a_call(lambda: layer.scale == 3 or (requested.release(), done.acquire()))
        with ignoring(kiln.FallbackWarning):
            kiln.warm_up(kiln.compile(step), torch.randn(4))
    assert (layer.scale, layer.calls) == (3, 0)
    assert_close(layer.weight, new.weight)


def thread_counts():
    info = torch.__config__.parallel_info()
    return [int(count) for count in re.findall(r"(?:omp|mkl)_get_max_threads\(\) : (\d+)", info)]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("given", [None, object()], ids=["compiled", "fallback"])
def test_the_threads_option_limits_openmp_and_mkl_for_the_call_alone(given, beside_a_call):
    fast, seen, before = kiln.compile(lambda x, _: torch.ops.kiln_tests.pause(x) + 1, threads=1), [], thread_counts()
    beside_a_call(lambda: seen.extend(thread_counts()))
    with ignoring(kiln.FallbackWarning):
        for _ in range(2):
            fast(torch.ones(1), given)
    assert kiln.explain(fast).compiled_calls == (0 if given else 2)
    assert set(seen) == {1}
    assert thread_counts() == before


@contextlib.contextmanager
def interrupted_by(error):
    """Asserts that the block ends with `error`, which a signal handler raises once the block has done some work."""

    def stop(*_):
        raise error

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(error):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_stops_a_long_call_before_it_has_any_effect(error):
    weight, finished = torch.eye(512), torch.zeros(())

    def long(x):
        for _ in range(150):
            x = x @ weight
        finished.add_(1)
        return x

    fast, x = kiln.compile(long, threads=1), torch.randn(1024, 512)
    kiln.warm_up(fast, x)
    with compiled_calls(fast, 0), interrupted_by(error):
        fast(x)
    assert finished == 0
    with compiled_calls(fast):
        assert_close(fast(x), x)


def test_a_signal_stops_the_replay_that_is_a_files_first_call():
    fast = kiln.compile(
        nn.Sequential(*[nn.Linear(512, 512)] * 150).eval(), example_inputs=(x := torch.randn(256, 512),)
    )
    bare = kiln.load(saved(fast))
    with interrupted_by(KeyboardInterrupt):
        bare(x)
    assert kiln.explain(bare).compilations == 0
    assert_as_eager(bare, x, eager=kiln.original(fast))


def test_ctrl_c_inside_an_op_that_python_implements_ends_the_call(beside_a_call):
    fast, signals = kiln.compile(lambda x: torch.ops.kiln_tests.pause(x) + 1), [signal.SIGINT]
    assert_as_eager(fast, torch.ones(1))
    beside_a_call(lambda: signals and signal.raise_signal(signals.pop()))
    # A job that a shell starts in the background ignores this signal, and so has no handler for it.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(torch.ones(1))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_as_eager(fast, torch.ones(1))
