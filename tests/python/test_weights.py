"""Packed weights follow the real ones, however those were loaded and whoever writes to them."""

import copy
import ctypes
import os
import shutil
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import torchscript
from support import compiled_calls

pytestmark = pytest.mark.usefixtures("no_grad")

WIDTH = 512


def make_model(width=WIDTH):
    return nn.Sequential(nn.Linear(width, width)).eval()


def assigned(state):
    model = make_model()
    model.load_state_dict(state, assign=True)
    return kiln.compile(model), state


def save_state(model, path):
    torch.save(model.state_dict(), path)


def save_safetensors(model, path):
    safetensors.torch.save_file(model.state_dict(), path)


def save_wrapper(model, path):
    fast = kiln.compile(model)
    fast(torch.randn(8, WIDTH))
    kiln.save(fast, path)


def load_ordinary(path):
    model = make_model()
    model.load_state_dict(torch.load(path))
    return kiln.compile(model), model.state_dict()


def lend_while_frozen(weight):
    view = np.from_dlpack(weight.requires_grad_(False))
    weight.requires_grad_(True)
    return view


# How to save a model, and how to load it as a wrapper, with a dict that shares its memory.
MAPPED = {
    "mmap": (save_state, lambda path: assigned(torch.load(path, mmap=True))),
    "safetensors": (save_safetensors, lambda path: assigned(safetensors.torch.load_file(path))),
    "kiln.load with mmap": (save_wrapper, lambda path: (kiln.load(path, mmap=True), None)),
}
SOURCES = MAPPED | {
    "ordinary": (save_state, load_ordinary),
    "torch.load": (torch.save, lambda path: (kiln.compile(torch.load(path, weights_only=False)), None)),
    "assign": (save_state, lambda path: assigned(torch.load(path))),
    "kiln.load": (save_wrapper, lambda path: (kiln.load(path), None)),
}
LOANS = {
    "numpy of detach": lambda weight: weight.detach().numpy(),
    "numpy of data": lambda weight: weight.data.numpy(),
    "numpy of a slice": lambda weight: weight.detach()[100:].numpy(),
    "numpy of the weight": lambda weight: weight.requires_grad_(False).numpy(),
    "DLPack of the weight": lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    "DLPack capsule of the parameter": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)),
    "DLPack of the weight while it was frozen": lend_while_frozen,
    "DLPack of detach": lambda weight: np.from_dlpack(weight.detach()),
    "DLPack of data": lambda weight: torch.from_dlpack(weight.data),
    "DLPack of a slice": lambda weight: torch.from_dlpack(weight.data[100:]),
}


def load(source, path):
    save, load_wrapper = SOURCES[source]
    save(make_model(), path)
    return load_wrapper(path)


def call_often(fast, times=2):
    x = torch.randn(8, WIDTH)
    for _ in range(times):
        fast(x)


def assert_current(fast, width=WIDTH):
    x = torch.randn(8, width)
    with compiled_calls(fast):
        result = fast(x)
    weight, bias = fast.parameters()
    assert_close(result, nn.functional.linear(x, weight.clone(), bias), atol=1e-4, rtol=1e-4)


def elements_at(weight):
    """An array over the weight's memory that holds nothing, as a raw pointer does."""
    return np.ctypeslib.as_array(ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_float)), weight.shape)


def assert_becomes_cheap(fast, elements):
    """Short of timing it, only a write that it misses shows that a call does not read the whole weight."""
    x = torch.randn(8, WIDTH)
    # A write that is seen has the weight read in full for a while, so the attempts move apart.
    for calls in (2000, 30_000, 200_000):
        call_often(fast, calls)
        before = fast(x)
        elements[200, 7] += 5
        after = fast(x)
        elements[200, 7] -= 5
        if torch.equal(before, after):
            return
    pytest.fail("every call reads the whole weight")


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("calls_before", [0, 2])
def test_one_element_written_through_a_kept_view_shows_in_the_next_call(source, calls_before, tmp_path):
    for number, lend in enumerate(LOANS.values()):
        fast = load(source, tmp_path / str(number))[0]
        call_often(fast, calls_before)
        view = lend(next(fast.parameters()))
        call_often(fast, 10)
        for row in (150, 300):
            view[row, 7] += 5
            assert_current(fast)


@pytest.mark.parametrize("loan", ["numpy of the weight", "DLPack of detach", "DLPack of the entry", "base in a list"])
def test_a_view_is_told_apart_from_the_kept_checkpoint_that_it_came_from(loan, tmp_path):
    fast, state = load("assign", tmp_path / "file")
    if loan == "base in a list":
        view = state["0.weight"].numpy()
        state["bases"] = [view.base]
    else:
        view = LOANS.get(loan, np.from_dlpack)(state["0.weight"])
    call_often(fast, 1000)
    view[200, 7] += 5
    assert_current(fast)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("requires_grad", [True, False])
def test_loaded_weights_are_not_read_on_every_call_while_their_checkpoint_lives(source, requires_grad, tmp_path):
    fast, _kept = load(source, tmp_path / "file")
    fast.requires_grad_(requires_grad)
    assert_becomes_cheap(fast, elements_at(next(fast.parameters())))


def test_other_wrappers_and_other_shapes_are_not_taken_for_views_of_a_weight():
    model = make_model().requires_grad_(False)
    wrappers = [kiln.compile(model), kiln.compile(model[0]), kiln.compile(model, example_inputs=(torch.ones(WIDTH),))]
    for fast in wrappers:
        fast(torch.randn(3, WIDTH))
    assert_becomes_cheap(wrappers[0], elements_at(model[0].weight))
    view = np.from_dlpack(model[0].weight)
    call_often(wrappers[0], 1000)
    view[300, 7] += 5
    assert_current(wrappers[0])


@pytest.mark.parametrize("requires_grad", [True, False])
def test_outputs_that_can_still_be_differentiated_are_not_taken_for_views_of_a_weight(requires_grad):
    fast = kiln.compile(make_model())
    weight = next(fast.parameters()).requires_grad_(requires_grad)
    with torch.enable_grad():
        outputs = [fast(torch.randn(8, WIDTH)) for _ in range(3)]
    assert_becomes_cheap(fast, elements_at(weight))
    view = torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight))
    call_often(fast, 1000)
    view[300, 7] += 5
    assert_current(fast)
    assert all(output.requires_grad for output in outputs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_module_is_not_taken_for_a_view_of_its_weight():
    fast = kiln.compile(torchscript.script(make_model()))
    weight = next(fast.parameters())
    assert_becomes_cheap(fast, elements_at(weight))
    view = torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight))
    call_often(fast, 1000)
    view[300, 7] += 5
    assert_current(fast)


def test_a_weight_becomes_cheap_again_when_its_view_goes_and_the_last_write_is_kept():
    fast = kiln.compile(make_model())
    weight = next(fast.parameters())
    elements, view = elements_at(weight), weight.detach().numpy()
    call_often(fast, 16)
    view[300, 7] += 5
    del view
    assert_current(fast)
    assert_becomes_cheap(fast, elements)


def test_an_array_over_a_private_mapping_is_foreign(tmp_path):
    np.save(tmp_path / "weight.npy", np.random.default_rng(0).random((WIDTH, WIDTH), dtype=np.float32) / WIDTH)
    array = np.load(tmp_path / "weight.npy", mmap_mode="c")
    fast, _ = assigned({"0.weight": torch.from_numpy(array), "0.bias": torch.zeros(WIDTH)})
    call_often(fast, 1000)
    array[200, 7] += 5
    assert_current(fast)


def test_frozen_weights_are_not_checksummed_but_still_follow_ops():
    fast = kiln.compile(make_model(), frozen_weights=True)
    weight = next(fast.parameters())
    view = weight.detach().numpy()
    x = torch.randn(8, WIDTH)
    fast(x)
    before = fast(x)
    view[:] = 0
    assert torch.equal(fast(x), before)
    weight.add_(0.01)
    assert_current(fast)


def copy_through_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])


def fused_step(model, state):
    for name, parameter in model.named_parameters():
        parameter.grad = state[name]
    torch.optim.SGD(model.parameters(), lr=0.5, fused=True).step()


@pytest.mark.parametrize("write", [nn.Module.load_state_dict, copy_through_data, fused_step])
def test_calls_are_right_once_another_thread_has_finished_writing(write):
    width = 1024
    model = make_model(width)
    states = [copy.deepcopy(make_model(width).state_dict()) for _ in range(2)]
    fast = kiln.compile(model)
    x = torch.randn(8, width)
    fast(x)
    for reload in range(20):
        writer = threading.Thread(target=write, args=(model, states[reload % 2]))
        writer.start()
        while writer.is_alive():
            fast(x)
        assert_current(fast, width)


def rewrite_in_place(new, path):
    with path.open("r+b") as file:
        file.write(new.read_bytes())


def copy_with_the_old_times(new, path):
    before = path.stat()
    shutil.copyfile(new, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("source", MAPPED)
@pytest.mark.parametrize("overwrite", [shutil.copyfile, rewrite_in_place, copy_with_the_old_times, os.replace])
def test_mapped_weights_follow_a_checkpoint_that_is_written_over_their_file(source, overwrite, tmp_path):
    save, load_wrapper = MAPPED[source]
    model = make_model()
    path, new = tmp_path / "a" / "file", tmp_path / "b" / "file"
    for place in (path, new):
        place.parent.mkdir()
        save(model, place)
        model[0].weight[200, 7] += 5
    fast = load_wrapper(path)[0]
    call_often(fast, 2000)
    overwrite(new, path)
    assert_current(fast)
