"""Saved files, loaded with and without their original."""

import copy
import io
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import assert_as_eager, compiled_calls, ignoring, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")

opened = []


def mark_opened():
    opened.append(True)


class Marker:
    def __reduce__(self):
        return mark_opened, ()


@pytest.fixture
def model():
    return models.Cnn().eval()


@pytest.fixture
def fast(model):
    return kiln.compile(model, example_inputs=(models.images(),))


@pytest.mark.parametrize(("save", "load"), [(kiln.save, kiln.load), (torch.save, kiln.load), (torch.save, torch.load)])
def test_a_default_load_runs_the_traces_and_no_code_from_the_file(model, fast, save, load):
    model.marker = Marker()
    bare = load(saved(fast, save))
    assert kiln.original(bare) is None
    assert_as_eager(bare, models.images(), eager=model)
    assert (kiln.explain(bare).traces, opened) == (0, [])
    assert list(bare.state_dict()) == list(model.state_dict())
    assert [name for name, _ in bare.named_parameters()] == [name for name, _ in model.named_parameters()]


def test_torch_load_reads_the_weights_of_a_kiln_file(model, fast, tmp_path):
    path = tmp_path / "a modèl.pt"
    kiln.save(fast, path)
    assert_close(torch.load(path)["state_dict"], dict(model.state_dict()))
    assert_as_eager(kiln.load(str(path), mmap=True), models.images(), eager=model)


def test_a_mapped_embedding_is_read_from_the_files_own_pages(tmp_path):
    embedding, path = torch.nn.Embedding(4096, 256).eval(), tmp_path / "embedding.pt"
    kiln.save(kiln.compile(embedding, example_inputs=torch.arange(4096)), path)
    loaded, ids = kiln.load(path, mmap=True), torch.randperm(4096)
    with torch.no_grad(), compiled_calls(loaded):
        assert_close(loaded(ids), embedding(ids))
    # A page that was copied, and so could not be shared with another worker, counts as anonymous.
    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    kilobytes = {field: int(re.search(rf"{field}: +(\d+)", mapping)[1]) for field in ("Rss", "Anonymous")}
    assert kilobytes["Rss"] >= embedding.weight.nbytes // 1024
    assert kilobytes["Anonymous"] == 0


def test_torch_load_can_map_the_file_and_place_its_tensors(model, fast, tmp_path):
    torch.save(fast, tmp_path / "model.pt")
    for weights_only in (True, False):
        loaded = torch.load(tmp_path / "model.pt", mmap=True, map_location="cpu", weights_only=weights_only)
        assert_as_eager(loaded, models.images(), eager=model)
    assert torch.load(tmp_path / "model.pt", map_location="meta", weights_only=False).head.weight.is_meta


def test_a_call_that_was_not_traced_shows_the_stored_signatures(fast):
    bare = kiln.load(saved(fast))
    with pytest.raises(kiln.InputMismatch, match=r"(?s)(?=.*5, ?3, ?8, ?8)(?=.*2, ?3, ?8, ?8)"):
        bare(models.images(5))
    with pytest.raises(kiln.InputMismatch, match="numpy.ndarray"):
        bare(models.images().numpy())
    with pytest.raises(kiln.InputMismatch):
        bare.train()(models.images())


def test_parts_of_a_model_without_its_original_refuse_what_they_cannot_do(fast):
    bare = kiln.load(saved(fast))
    with pytest.raises(kiln.Error, match="only the whole"):
        bare.head(torch.randn(2, 4))
    bare.features.train()
    with pytest.raises(kiln.Error, match="as a whole"):
        bare(models.images())


def test_weights_loaded_into_a_model_without_its_original_take_effect_and_are_saved_again(model, fast):
    bare = kiln.load(saved(fast))
    bare(models.images())
    for assign in (False, True):
        model.load_state_dict(models.Cnn().state_dict())
        model.features[1].running_mean.normal_()
        bare.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
        assert_as_eager(bare, models.images(), eager=model)
    for again in (copy.copy(bare), copy.deepcopy(bare), kiln.load(saved(bare))):
        assert_as_eager(again, models.images(), eager=model)
    restored = kiln.load(saved(bare), weights_only=False)
    assert isinstance(restored, models.Cnn)
    assert_as_eager(restored, models.images(3), eager=model)


def test_mixed_modes_are_kept_by_a_model_without_its_original(model):
    model.features[3].p = 0.0
    model.features[3].train()
    bare = kiln.load(saved(kiln.compile(model, example_inputs=(models.images(),))))
    assert_as_eager(bare, models.images(), eager=model)


def test_a_given_original_receives_the_weights_and_modes(model, fast):
    own = models.Cnn()
    loaded = kiln.load(saved(fast), original=own)
    assert kiln.original(loaded) is own
    assert_as_eager(loaded, models.images(3), eager=model)


def test_an_original_that_does_not_fit_is_refused_and_left_unchanged(fast):
    own = models.Cnn()
    own.head, own.extra = nn.Linear(4, 7), nn.Linear(1, 1)
    before = copy.deepcopy(own.state_dict())
    with pytest.raises(kiln.Error, match=r"head.weight is \[7, 4\].*lacks extra.weight"):
        kiln.load(saved(fast), original=own)
    assert_close(own.state_dict(), before)


def test_loaded_traces_are_saved_again_until_the_original_changes(model, fast):
    loaded = pickle.loads(pickle.dumps(fast))
    assert_as_eager(kiln.load(saved(loaded)), models.images(), eager=model)
    loaded.features[1].eps = 1.0
    with one_warning(kiln.SaveWarning, "example_inputs"):
        saved(loaded)


@pytest.mark.parametrize(("save", "load"), [(kiln.save, kiln.load), (torch.save, torch.load)])
def test_a_model_that_was_only_trained_warns_that_it_has_no_inference_trace(save, load):
    model = models.Cnn()
    fast = kiln.compile(model)
    with torch.enable_grad():
        fast(models.images()).sum().backward()
    with one_warning(kiln.SaveWarning, "example_inputs"):
        file = saved(fast, save)
    assert_as_eager(load(file, weights_only=False).eval(), models.images(), eager=model.eval())


def test_hooks_that_the_traces_lack_are_warned_of(fast):
    fast.register_forward_hook(lambda module, args, output: output * 2)
    with one_warning(kiln.SaveWarning, "hooks"):
        file = saved(fast)
    assert_as_eager(kiln.load(file, weights_only=False), models.images(), eager=fast)


def test_an_op_off_the_allowlist_is_loaded_only_once_it_is_allowed():
    @torch.library.custom_op("kiln_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    fast = kiln.compile(lambda x: torch.ops.kiln_test.triple(x) + 1)
    assert_as_eager(fast, torch.randn(3))
    with one_warning(kiln.SaveWarning, "kiln_test::triple"):
        data = saved(fast).read()
    with pytest.raises(kiln.FormatError, match="kiln_test::triple"):
        kiln.load(io.BytesIO(data))
    kiln.allow_op("kiln_test::triple")
    with ignoring(kiln.SaveWarning):
        assert_as_eager(kiln.load(io.BytesIO(data)), torch.randn(3), eager=fast)


def test_what_is_not_a_kiln_file_gets_a_clear_error(model, fast, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.pt"):
        kiln.load(tmp_path / "absent.pt")
    with pytest.raises(kiln.FormatError, match="state.dict"):
        kiln.load(saved(model.state_dict(), torch.save))
    with pytest.raises(kiln.FormatError):
        kiln.load(io.BytesIO(saved(fast).read()[:500]))
    with pytest.raises(kiln.FormatError, match="program"):
        kiln._rebuild({"kiln_format": 1})
    with pytest.raises(TypeError, match="'rb'"):
        kiln.load(io.StringIO())
    with pytest.raises(TypeError, match="not a Cnn"):
        kiln.save(model, tmp_path / "plain.pt")
    assert os.listdir(tmp_path) == []


def test_an_error_of_the_file_object_reaches_the_caller(fast):
    class Full(io.RawIOBase):
        def write(self, data):
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="disk is full"):
        kiln.save(fast, Full())


def test_only_a_trace_that_needs_distinct_arguments_makes_a_file_format_2():
    def attend(query, key):
        return query * 2 if key is query else query + key

    def format_after(function, *arguments):
        fast = kiln.compile(function)
        fast(*arguments)
        return torch.load(saved(fast))["kiln_format"]

    x, y = torch.randn(2, 3).clone().unbind()
    assert format_after(attend, x, y) == 2
    assert format_after(attend, x, x) == 1
    assert format_after(torch.add, x, y) == 1


@pytest.mark.parametrize("shares_memory", [True, False])
def test_tied_weights_of_a_model_without_its_original_may_be_assigned_but_must_stay_equal(shares_memory):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).eval()
        model[1].weight = model[0].weight
        return model

    x, other = torch.randn(2, 4), tied()
    bare = kiln.load(saved(kiln.compile(tied(), example_inputs=(x,))))
    state = copy.deepcopy(other).state_dict()
    bare.load_state_dict(state if shares_memory else {key: state[key].clone() for key in state}, assign=True)
    assert_as_eager(bare, x, eager=other)
    again = kiln.load(saved(bare))
    assert again.get_parameter("0.weight") is again.get_parameter("1.weight")
    assert_as_eager(again, x, eager=other)
    bare.get_parameter("1.weight").data = torch.randn(4, 4)
    for use in (lambda: bare(x), lambda: saved(bare)):
        with pytest.raises(kiln.InputMismatch, match="0.weight and 1.weight"):
            use()
    bare.get_submodule("1").weight = bare.get_parameter("0.weight")
    assert_as_eager(bare, x, eager=other)
