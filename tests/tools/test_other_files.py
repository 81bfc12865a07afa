"""The C++ reader, through the command, against files that other programs wrote or changed."""

import gzip
import io
import json
import pathlib
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import kiln
import torchscript

WRITERS = {
    "a plain state dict": lambda net, path: torch.save(net.state_dict(), path),
    "a Lightning checkpoint": lambda net, path: torch.save(
        {"pytorch-lightning_version": "2.5.0", "state_dict": net.state_dict()}, path
    ),
    "a training checkpoint": lambda net, path: torch.save({"epoch": 1, "model_state_dict": net.state_dict()}, path),
    "'torch.nn.modules.linear.Linear'": torch.save,
    "a single tensor": lambda net, path: torch.save(net.weight, path),
    "before PyTorch 1.6": lambda net, path: torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False),
    "a plain pickle": lambda net, path: path.write_bytes(pickle.dumps(net)),
    "a TorchScript archive": lambda net, path: torchscript.save(torchscript.trace(net, torch.ones(3)), path),
    "a .pt2 archive": lambda net, path: torch.export.save(torch.export.export(net, (torch.ones(3),)), path),
    "a safetensors file": lambda net, path: safetensors.torch.save_file(net.state_dict(), path),
    "an ONNX model": lambda net, path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0"),
    "git lfs pull": lambda net, path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "an HTML or XML page": lambda net, path: path.write_text("\n<!DOCTYPE HTML>\n<title>404</title>"),
    "error page": lambda net, path: path.write_text("<h1>403 Forbidden</h1>"),
    "Entry not found": lambda net, path: path.write_text('{"error":"Entry not found"}'),
    "gzip": lambda net, path: path.write_bytes(gzip.compress(b"PK")),
    "empty": lambda net, path: path.touch(),
    "a folder": lambda net, path: path.mkdir(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("description", WRITERS)
def test_a_foreign_file_is_named_for_what_it_is(command, tmp_path, description):
    WRITERS[description](nn.Linear(3, 4), tmp_path / "model.pt2")
    assert description in command("inspect", "model.pt2", code=1)


@pytest.fixture
def net(tmp_path):
    """Saves net.pt and x.npy, and gives the wrapper."""
    fast = kiln.compile(nn.Linear(3, 4).eval(), example_inputs=(torch.zeros(2, 3),))
    kiln.save(fast, tmp_path / "net.pt")
    np.save(tmp_path / "x.npy", torch.randn(2, 3))
    return fast


@pytest.fixture
def assert_runs(command, net, tmp_path):
    def check(file, *options):
        command("run", file, "-i", "x.npy", "-o", "y.npy", *options)
        expected = kiln.original(net)(torch.from_numpy(np.load(tmp_path / "x.npy")))
        torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)

    return check


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_torch_save_wrote_runs(assert_runs, net, tmp_path, protocol):
    torch.save(net, tmp_path / "torch é.pt", pickle_protocol=protocol)
    assert_runs("torch é.pt")


@pytest.mark.parametrize("base", ["unzipped", "unzipped/archive"])
def test_a_file_unzipped_and_zipped_again_runs(assert_runs, tmp_path, base):
    shutil.unpack_archive(tmp_path / "net.pt", tmp_path / "unzipped", "zip")
    shutil.make_archive(tmp_path / "again", "zip", tmp_path / base)
    assert_runs("again.zip", "--map")


def test_other_readers_accept_the_zip(net, tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt") as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        torch.testing.assert_close(torch.load(tmp_path / "net.pt", mmap=mmap)["state_dict"], net.state_dict())


class OnlyReads:
    """Like a socket's file: it cannot seek, and gives less than it is asked for."""

    def __init__(self, data):
        self.file = io.BytesIO(data)

    def read(self, size):
        return self.file.read(min(size, 100))


def test_file_objects_load_whether_or_not_they_seek(net, tmp_path):
    data = (tmp_path / "net.pt").read_bytes()
    after_header = io.BytesIO(b"header" + data)
    after_header.seek(6)
    with open(tmp_path / "net.pt", "rb") as plain, gzip.open(io.BytesIO(gzip.compress(data))) as compressed:
        for file in (plain, compressed, after_header, OnlyReads(data)):
            torch.testing.assert_close(kiln.load(file).state_dict(), net.state_dict())


def load_with_last_node_edited(function, edit):
    file, edited = io.BytesIO(), io.BytesIO()
    kiln.save(kiln.compile(function, example_inputs=(torch.zeros(4),)), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    program = json.loads(saved["program"])
    node = program["traces"][0]["nodes"][-1]
    node["arguments"] = list(edit(dict(node["arguments"])).items())
    torch.save({**saved, "program": json.dumps(program, indent=1)}, edited)
    return kiln.load(io.BytesIO(edited.getvalue()))


def test_an_argument_that_a_trace_lacks_takes_its_default():
    fast = load_with_last_node_edited(
        lambda x: torch.add(x, x.sin(), alpha=3), lambda given: {"other": given["other"], "self": given["self"]}
    )
    x = torch.randn(4)
    torch.testing.assert_close(fast(x), x + x.sin())
    assert kiln.explain(fast).compiled_calls == 1


@pytest.mark.parametrize("change", [{"size": [5]}, {"stride": [4]}, {"storage_offset": 3}, {"storage_offset": -1}])
def test_a_trace_cannot_view_memory_outside_a_storage(change):
    fast = load_with_last_node_edited(lambda x: (x + 1).as_strided([2], [1], 0), lambda given: given | change)
    with pytest.raises(RuntimeError, match=r"out of bounds|invalid storage offset"):
        fast(torch.ones(4))


class LeavesMarker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_safe_loads_never_call_a_function_that_the_pickle_names(assert_runs, command, tmp_path):
    marker = tmp_path / "marker"
    saved = torch.load(tmp_path / "net.pt")
    torch.save(
        {**saved, "extra": LeavesMarker(marker), "original": pickle.dumps(LeavesMarker(marker))}, tmp_path / "a.pt"
    )
    torch.save({**saved, "state_dict": {"weight": LeavesMarker(marker)}}, tmp_path / "b.pt")

    assert_runs("a.pt")
    assert kiln.original(kiln.load(tmp_path / "a.pt")) is None
    assert "only plain dense tensors" in command("inspect", "b.pt", code=1)
    with pytest.raises(kiln.FormatError):
        kiln.load(tmp_path / "b.pt")
    assert not marker.exists()

    torch.load(tmp_path / "a.pt", weights_only=False)
    assert marker.exists()
