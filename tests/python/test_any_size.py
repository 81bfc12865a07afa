"""`kiln.save(..., any_size=True)`: a file for every size, with nothing declared."""

import functools
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")

save_for_any_size = functools.partial(kiln.save, any_size=True)


def called_at(target, *calls):
    """A call is the shape of its one input, or a list of shapes."""
    fast = kiln.compile(target)
    with ignoring(kiln.FallbackWarning):
        for call in calls:
            fast(*map(torch.randn, call if isinstance(call, list) else [call]))
    return fast


def shipped(target, *calls):
    return kiln.load(saved(called_at(target, *calls), save_for_any_size))


def assert_serves(bare, eager, *calls):
    for call in calls:
        inputs = [torch.randn(shape) for shape in (call if isinstance(call, list) else [call])]
        with compiled_calls(bare):
            assert_close(bare(*inputs), eager(*inputs))


def weighted(x, weights):
    return (x.tanh() * weights[:, None]).sum(0) / x.shape[0]


@pytest.mark.parametrize("counts", [(2, 5), (1, 3), range(2, 12)])
def test_dimensions_that_were_always_equal_share_a_symbol_and_the_others_stay_fixed(counts):
    bare = shipped(weighted, *([(count, 4), (count,)] for count in counts))
    assert kiln.explain(bare).signatures == ["(x: float32[x_0, 4], weights: float32[x_0]), for x_0 from 1 up"]
    assert_serves(bare, weighted, *([(count, 4), (count,)] for count in (2, 5, 1, 40, 1000)))
    assert kiln.explain(bare).compilations == 2
    with pytest.raises(kiln.InputMismatch, match="dimension 1 of input x must be 4"):
        bare(torch.randn(3, 5), torch.randn(3))


def cnn():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3, padding=1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def test_a_cnn_serves_every_height_and_width_in_python_and_in_cpp(tmp_path):
    model = cnn()
    kiln.save(called_at(model, (1, 3, 16, 20), (1, 3, 25, 12)), tmp_path / "cnn.pt", any_size=True)
    assert torch.load(tmp_path / "cnn.pt")["kiln_format"] == 1
    assert_serves(kiln.load(tmp_path / "cnn.pt"), model, (1, 3, 33, 47), (1, 3, 3, 4), (1, 3, 200, 5))
    x = torch.randn(1, 3, 41, 18)
    np.save(tmp_path / "x.npy", x.numpy())
    command = ["kiln", "run", "cnn.pt", "--input", "x.npy", "--output", "y.npy"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


BRANCHES = {
    "a threshold": lambda x: x.sin() if x.shape[0] > 100 else x.cos(),
    "a remainder": lambda x: x.sin() if x.shape[0] % 12 == 0 else x.cos(),
    "one size": lambda x: x.sin() if x.shape[0] == 36 else x.cos(),
    "a size that was seen": lambda x: x.sin() if x.shape[0] == 5 else x.cos(),
    "a pair of sizes": lambda x: x.sin() if x.shape == (36, 1) else x.cos(),
    "two sizes compared": lambda x: x.sin() if x.shape[0] > x.shape[1] else x.cos(),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_each_side_of_a_branch_on_a_size_is_served(name):
    bare = shipped(BRANCHES[name], (3, 6), (5, 7))
    assert_serves(bare, BRANCHES[name], (5, 9), (7, 2), (36, 3), (36, 1), (1, 4), (101, 2), (240, 8))


def test_a_branch_on_a_size_that_is_too_large_to_try_is_refused_by_name():
    bare = shipped(lambda x: x.sin() if x.shape[0] > 10**6 else x.cos(), (3,), (5,))
    with pytest.raises(kiln.InputMismatch, match="x_0 from 1 to 1000000"):
        bare(torch.randn(10**6 + 1))


def test_each_kind_of_call_gets_the_dimensions_that_varied_in_it():
    def scaled(x, double=False):
        return x * 2 if double else x.exp()

    fast = kiln.compile(scaled)
    for shape, double in [((2, 3), False), ((4, 3), False), ((2, 3), True), ((2, 5), True)]:
        fast(torch.randn(shape), double)
    fast(torch.randn(6))
    bare = kiln.load(saved(fast, save_for_any_size))
    for x, options in [(torch.randn(9, 3), [False]), (torch.randn(2, 9), [True]), (torch.randn(6), [])]:
        with compiled_calls(bare):
            assert_close(bare(x, *options), scaled(x, *options))


def test_offsets_that_may_not_be_one_are_made_up_as_zeros():
    bag = nn.EmbeddingBag(10, 4).eval()
    fast = kiln.compile(bag)
    fast(torch.arange(6), torch.tensor([0, 2, 4]))
    fast(torch.arange(9), torch.tensor([0, 5]))
    bare, call = kiln.load(saved(fast, save_for_any_size)), (torch.randint(10, (20,)), torch.tensor([0, 1, 7, 7, 12]))
    with compiled_calls(bare):
        assert_close(bare(*call), bag(*call))


def test_the_save_changes_neither_the_model_nor_the_generator():
    counter = models.Counter().eval()
    fast, state = called_at(counter, (2, 4), (3, 4)), torch.get_rng_state()
    bare = kiln.load(saved(fast, save_for_any_size))
    assert counter.count == 2
    assert torch.equal(torch.get_rng_state(), state)
    x = torch.randn(7, 4)
    assert_close(bare(x), x * 3)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: kiln.compile(torch.sin), "no dimension varied"),
        (lambda: called_at(torch.sin, (2, 3), (2, 3), (4,)), r"(?s)no dimension varied.*float32\[2, 3\]"),
        (lambda: kiln.load(saved(called_at(torch.sin, (2,), (3,)))), "without its original"),
        (lambda: called_at(lambda x: x / len(x), (2,), (3,)), "torch.export refuses it"),
        (lambda: called_at(lambda x: x if x.sum() > 0 else -x, (2,), (3,)), "torch.export refuses it"),
    ],
)
def test_a_save_that_cannot_serve_any_size_names_the_cause_and_leaves_the_file(make, words, tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(b"earlier")
    with pytest.raises(kiln.Error, match=words):
        kiln.save(make(), path, any_size=True)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"earlier"]
