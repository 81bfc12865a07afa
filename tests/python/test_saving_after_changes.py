"""A change that leaves a model computing the same costs a file neither its traces nor its ranges."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.config = {"gain": 2.0, "limit": 100}
        self.shift = torch.randn(4)

    def forward(self, x):
        return super().forward(x)[: self.config["limit"]] * self.config["gain"] + self.shift


ROUTES = {
    "itself": lambda fast: fast,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda fast: pickle.loads(pickle.dumps(fast)),
    "given": lambda fast: kiln.load(saved(fast), original=Configured()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_traces_are_saved_after_a_harmless_change_before_or_after_a_copy(route):
    fast = kiln.compile(Configured().eval())
    for count in (2, 3):
        fast(torch.randn(count, 4))
    fast.config["note"] = "before"
    fast = ROUTES[route](fast)
    fast.config["note"], fast.unread, fast.shift = "after", [], torch.randn(4)
    before, generator = kiln.explain(fast.train()), torch.get_rng_state()
    bare = kiln.load(saved(fast)).eval()
    assert (kiln.explain(fast), fast.training) == (before, True)
    assert torch.equal(torch.get_rng_state(), generator)
    for count in (2, 3):
        assert_as_eager(bare, torch.randn(count, 4), eager=kiln.original(fast))


def test_traces_are_saved_after_a_buffer_and_a_module_that_they_never_read_are_added():
    fast = kiln.compile(Configured().eval(), example_inputs=(torch.randn(2, 4),))
    fast.register_buffer("steps", torch.zeros(()))
    fast.probe = nn.Linear(4, 1).eval()
    assert_as_eager(kiln.load(saved(fast)), torch.randn(2, 4), eager=kiln.original(fast))


@pytest.mark.parametrize("route", ["itself", "deepcopy", "given"])
def test_ranges_are_saved_after_a_harmless_change(route):
    shapes = {"x": {0: 2 * Dim("half", max=16) + 1}}
    fast = ROUTES[route](kiln.compile(Configured().eval(), example_inputs=(torch.randn(5, 4),), dynamic_shapes=shapes))
    fast.config["note"] = "changed"
    bare = kiln.load(saved(fast))
    for count in (3, 9, 33):
        assert_as_eager(bare, torch.randn(count, 4), eager=kiln.original(fast))
    with pytest.raises(kiln.InputMismatch):
        bare(torch.randn(35, 4))


def test_a_change_that_shows_only_at_other_sizes_is_not_taken_for_harmless():
    shapes = {"x": {0: Dim("batch", min=1, max=16)}}
    fast = copy.deepcopy(kiln.compile(Configured().eval(), example_inputs=(torch.randn(2, 4),), dynamic_shapes=shapes))
    fast.config["limit"] = 8
    with one_warning(kiln.SaveWarning, "batch from 1 to 16", "other ranges"):
        bare = kiln.load(saved(fast))
    assert_as_eager(bare, torch.randn(6, 4), eager=kiln.original(fast))
    with pytest.raises(kiln.InputMismatch):
        bare(torch.randn(12, 4))


def test_both_sides_of_a_branch_are_recorded_again():
    fast = kiln.compile(models.Branching().eval())
    fast(torch.rand(2, 4)), fast(-torch.rand(2, 4))
    twin = copy.deepcopy(fast)
    twin.note = "changed"
    bare = kiln.load(saved(twin))
    with compiled_calls(bare, 2):
        for x in (torch.rand(2, 4), -torch.rand(2, 4)):
            assert_close(bare(x), kiln.original(fast)(x))


def test_a_side_that_made_up_values_do_not_reach_is_named():
    config = {"limit": 1000}
    fast = kiln.compile(lambda x: x.sin() if x.sum() > config["limit"] else x.cos())
    fast(torch.rand(3)), fast(torch.rand(3) + 1000)
    config["note"] = "changed"
    with one_warning(kiln.SaveWarning, "could not be recorded again", "float32[3]"):
        saved(fast)


@pytest.mark.parametrize("dynamic", [False, True], ids=["traces", "ranges"])
def test_save_pretrained_costs_a_file_nothing(dynamic, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()

    def inputs(length, padding):
        mask = (torch.arange(length) < length - padding).long().repeat(2, 1)
        return {"input_ids": torch.randint(20, (2, length)), "attention_mask": mask}

    shapes = {name: {1: Dim("length", max=32)} for name in inputs(5, 0)} if dynamic else None
    fast = kiln.compile(model, example_inputs=inputs(5, 1), dynamic_shapes=shapes)
    fast(**inputs(5, 0))
    fast.save_pretrained(tmp_path)
    bare = kiln.load(saved(fast))
    for padding in (0, 2):
        call = inputs(9 if dynamic else 5, padding)
        with compiled_calls(bare):
            assert_close(bare(**call).last_hidden_state, model(**call).last_hidden_state)
