"""A wrapper in other processes: new interpreters, children of each kind, and pools."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, one_warning, run_script, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def test_a_pickle_runs_in_a_new_interpreter_with_or_without_its_original(tmp_path):
    model = models.Cnn().eval()
    fast = kiln.compile(model)
    (tmp_path / "cold.pickle").write_bytes(pickle.dumps(fast))
    fast(models.images(2)), fast(models.images(3), temperature=2.0)
    (tmp_path / "warm.pickle").write_bytes(pickle.dumps(fast))
    torch.save(fast, tmp_path / "warm.pt")
    calls = [(models.images(2),), (models.images(3), 2.0)]
    torch.save([(arguments, model(*arguments)) for arguments in calls], tmp_path / "cases.pt")
    script = """
        import pickle, sys, torch, kiln
        torch.set_grad_enabled(False)
        cases = torch.load("cases.pt")
        bare = torch.load("warm.pt")
        for arguments, expected in cases:
            torch.testing.assert_close(bare(*arguments), expected)
        print(kiln.explain(bare).traces, kiln.explain(bare).compiled_calls, "models" in sys.modules)
        for name in ("cold", "warm"):
            fast = pickle.load(open(name + ".pickle", "rb"))
            before = kiln.explain(fast).compilations
            torch.testing.assert_close(fast(*cases[0][0]), cases[0][1])
            print(before, kiln.explain(fast).compilations, type(kiln.original(fast)).__name__)
    """
    assert run_script(script, cwd=tmp_path) == "0 2 False\n0 1 Cnn\n0 1 Cnn\n"


def serve(fast, connection):
    """Answers each input with the output, the count of compiled calls and this process's own children."""
    while (x := connection.recv()) is not None:
        with torch.no_grad():
            output = fast(torch.from_numpy(x))
        children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
        connection.send((output.numpy(), kiln.explain(fast).compiled_calls, children))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_warm_wrapper_runs_in_a_child_and_sees_writes_to_shared_weights(method):
    # Large enough for the parent's plan to have started the thread pool, which a forked child does not inherit.
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()).eval().share_memory()
    fast = kiln.compile(model)
    assert_as_eager(fast, torch.randn(256, 512))
    context = torch.multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=serve, args=(fast, theirs))
    child.start()
    try:
        counts = []
        for rows in (256, 256, 128):
            x = torch.randn(rows, 512)
            ours.send(x.numpy())
            assert ours.poll(60), "the child hangs"
            output, count, grandchildren = ours.recv()
            assert_close(torch.from_numpy(output), model(x), atol=1e-4, rtol=1e-4)
            assert grandchildren == ""
            counts.append(count)
            model[0].weight.mul_(-1.5)
        assert counts == list(range(counts[0], counts[0] + 3))
        ours.send(None)
        child.join(60)
        assert child.exitcode == 0
    finally:
        child.kill()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_process_that_shared_the_weights_sees_a_childs_writes():
    fast = kiln.compile(models.mlp().eval())
    assert_as_eager(fast, torch.randn(2, 4))
    fast.share_memory()
    assert_as_eager(fast, torch.randn(2, 4))
    before = fast[0].weight.clone()
    child = multiprocessing.get_context("fork").Process(target=fast[0].weight.data.neg_)
    child.start()
    child.join(60)
    assert_close(fast[0].weight, -before)
    assert_as_eager(fast, torch.randn(2, 4))


def call_under_a_memory_cap(fast):
    # A sum of 8192 x 8192 floats takes 256 MB, which is more than the cap leaves.
    x = torch.randn(8192)
    fast(x)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**25, limits[1]))
    with contextlib.suppress(RuntimeError, MemoryError):
        fast(x)
        raise AssertionError("the call fitted under the cap")
    resource.setrlimit(resource.RLIMIT_AS, limits)
    with compiled_calls(fast):
        assert_close(fast(x)[5], x + x[5])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_call_that_runs_out_of_memory_raises_and_the_next_one_works():
    with multiprocessing.get_context("fork").Pool(1, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        pool.apply_async(call_under_a_memory_cap, (kiln.compile(lambda x: x[:, None] + x),)).get(60)


def raise_in_worker(kind):
    if kind is kiln.FormatError:
        kiln.load(saved({}, torch.save))
    if kind is kiln.InputMismatch:
        kiln.load(saved(kiln.compile(models.softened, example_inputs=(torch.ones(2),))))(torch.ones(3))
    if kind is kiln.NotTraceable:
        kiln.compile(lambda x: x + os.getpid(), strict=True)(torch.ones(1))
    kiln.load(saved(kiln.compile(models.mlp(), example_inputs=(torch.ones(4),))), original=models.Cnn())


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_each_error_reaches_the_parent_of_a_pool_worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for kind in (kiln.Error, kiln.FormatError, kiln.InputMismatch, kiln.NotTraceable):
            with pytest.raises(kiln.Error) as here:
                raise_in_worker(kind)
            with pytest.raises(kiln.Error) as there:
                pool.apply_async(raise_in_worker, (kind,)).get(60)
            assert (type(there.value), str(there.value)) == (kind, str(here.value))


SCRIPT_CLASS = """
    import sys, torch, kiln
    GAIN = 2.0

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * GAIN + {shift}

    if sys.argv[1] == "save":
        class Local(torch.nn.Module):
            def forward(self, x):
                return x.sin()

        model = torch.nn.Sequential(Net(4, 2), Local()).eval()
        x = torch.randn(3, 4)
        torch.save((kiln.compile(model, example_inputs=(x,)), x, model(x).detach()), "script.pt")
    fast, x, expected = torch.load("script.pt", weights_only=False)
    torch.testing.assert_close(fast(x), expected)
    print(isinstance(fast[0], Net))
"""


def test_a_scripts_class_is_its_own_where_it_is_the_same_and_comes_by_value_elsewhere(tmp_path):
    assert run_script(SCRIPT_CLASS.format(shift=1), "save", cwd=tmp_path) == "True\n"
    assert run_script(SCRIPT_CLASS.format(shift=1), "load", cwd=tmp_path) == "True\n"
    assert run_script(SCRIPT_CLASS.format(shift=5), "load", cwd=tmp_path) == "False\n"
    fast, _, _ = torch.load(tmp_path / "script.pt", weights_only=False)
    assert_as_eager(fast, torch.randn(5, 4))


def test_a_class_from_a_package_that_the_loader_lacks_runs_from_its_traces(tmp_path, monkeypatch):
    (tmp_path / "private_package.py").write_text("import torch\nclass Net(torch.nn.Linear): pass\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        model = importlib.import_module("private_package").Net(4, 2)
        data = pickle.dumps(kiln.compile(model, example_inputs=(torch.randn(3, 4),)))
    del sys.modules["private_package"]
    with one_warning(kiln.SaveWarning, "private_package"):
        loaded = pickle.loads(data)
    assert kiln.original(loaded) is None
    assert_as_eager(loaded, torch.randn(3, 4), eager=model)


SAVE_BESIDE_NUMBA = """
    import hashlib, io, os, sys
    for name in sys.argv[1:]:
        __import__(name)
    import numba, torch, kiln, models

    torch.manual_seed(0)
    model = models.Cnn().eval()
    model.tags = {"fast", "small", "tested"}
    fast = kiln.compile(model)
    with torch.no_grad():
        for x in (models.images(), models.images()):
            torch.testing.assert_close(fast(x), model(x))
            assert numba.njit(lambda n: n * n + 1)(6) == 37
    assert kiln.explain(fast).jit_ops
    file = io.BytesIO()
    kiln.save(fast, file)
    print(hashlib.sha256(file.getvalue()).hexdigest())
"""


def test_two_processes_save_the_same_bytes_whichever_llvm_they_load_first(tmp_path):
    first = run_script(SAVE_BESIDE_NUMBA, "numba", "kiln", cwd=tmp_path, PYTHONHASHSEED="1")
    assert first == run_script(SAVE_BESIDE_NUMBA, "kiln", "numba", cwd=tmp_path, PYTHONHASHSEED="2")


def test_it_needs_no_compiler_and_writes_no_file(tmp_path):
    script = """
        import os, sys, torch, kiln
        writes = []
        sys.addaudithook(lambda event, args: event == "open" and args[2] & os.O_ACCMODE and writes.append(args))
        fast = kiln.compile(lambda x: x.tanh() + 1)
        x = torch.randn(100)
        torch.testing.assert_close(fast(x), x.tanh() + 1)
        print(sorted(kiln.explain(fast).jit_ops), writes)
    """
    absent = "/dev/null/absent"
    printed = run_script(
        script, cwd=tmp_path, PATH="", HOME=absent, TMPDIR=absent, CC=absent, CXX=absent, PYTHONDONTWRITEBYTECODE="1"
    )
    assert printed == "['aten::add', 'aten::tanh'] []\n"
    assert os.listdir(tmp_path) == ["script.py"]
