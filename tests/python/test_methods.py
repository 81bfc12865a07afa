"""`methods=`: several entry points in one wrapper and one file."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import compiled_calls, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 3), nn.Linear(3, 8)

    def encode(self, x):
        return self.encoder(x).tanh()

    def decode(self, code, gain=1.0):
        return {"x": self.decoder(code) * gain + torch.tensor([1.0] * 8)}

    def forward(self, x):
        return self.decode(self.encode(x))["x"]


def called_codec():
    fast = kiln.compile(Codec().eval(), methods=["encode", "decode"], strict=True)
    fast.decode(fast.encode(torch.randn(4, 8)), gain=2.0)
    fast(torch.randn(4, 8))
    return fast


def assert_all_serve(fast, model, rows=4):
    x, code = torch.randn(rows, 8), torch.randn(rows, 3)
    with compiled_calls(fast, 3):
        assert_close(fast.encode(x), model.encode(x))
        assert_close(fast.decode(code, gain=2.0), model.decode(code, gain=2.0))
        assert_close(fast(x), model(x))
    assert kiln.explain(fast).followed_calls == 0


COPIES = {
    "itself": lambda fast: fast,
    "file": lambda fast: kiln.load(saved(fast)),
    "torch.save": lambda fast: torch.load(saved(fast, torch.save)),
    "file with the pickle": lambda fast: kiln.load(saved(fast), weights_only=False),
    "file into an original": lambda fast: kiln.load(saved(fast), original=Codec()),
    "pickle": lambda fast: pickle.loads(pickle.dumps(fast)),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "session": kiln.session,
    "deepcopy of a file": lambda fast: copy.deepcopy(kiln.load(saved(fast))),
}


@pytest.mark.parametrize("way", COPIES)
def test_each_method_runs_its_own_plan_in_every_kind_of_copy_and_in_that_copys_file(way):
    fast = called_codec()
    twin = COPIES[way](fast)
    assert_all_serve(kiln.load(saved(twin)), kiln.original(fast))
    assert_all_serve(twin, kiln.original(fast))
    assert [line.partition("(")[0] for line in sorted(set(kiln.explain(twin).signatures))] == ["", "decode", "encode"]


def test_the_methods_of_a_file_share_its_weights():
    bare, other = kiln.load(saved(called_codec())), Codec().eval()
    assert list(bare.state_dict()) == list(other.state_dict())
    bare.load_state_dict(other.state_dict(), assign=True)
    assert_all_serve(bare, other)


def test_any_size_opens_each_method():
    fast = called_codec()
    fast.decode(fast.encode(torch.randn(6, 8)), gain=2.0)
    fast(torch.randn(6, 8))
    bare = kiln.load(saved(fast, lambda *both: kiln.save(*both, any_size=True)))
    assert_all_serve(bare, kiln.original(fast), rows=11)


def test_a_method_that_was_never_called_is_named_by_the_save_and_by_the_file():
    fast = kiln.compile(Codec().eval(), methods=["encode", "decode"])
    fast.encode(torch.randn(4, 8))
    with one_warning(kiln.SaveWarning, "no trace of its method decode"):
        bare = kiln.load(saved(fast))
    with pytest.raises(kiln.InputMismatch, match="Codec.decode was loaded without its original"):
        bare.decode(torch.randn(4, 3))
    assert not hasattr(bare, "transcode")


def test_a_name_that_is_no_method_is_refused():
    with pytest.raises(ValueError, match="no method 'encoder' .* has: encode, decode"):
        kiln.compile(Codec(), methods=["encoder"])
    with pytest.raises(TypeError, match="is for a module"):
        kiln.compile(torch.relu, methods=["encode"])


def test_only_a_file_with_methods_needs_format_2():
    plain = kiln.compile(Codec().eval(), example_inputs=(torch.randn(4, 8),))
    assert [torch.load(saved(fast))["kiln_format"] for fast in (plain, called_codec())] == [1, 2]
