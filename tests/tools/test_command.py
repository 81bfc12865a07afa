import json

import numpy as np
import pytest
import torch
from torch import nn

import kiln


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)

    def forward(self, x, mask, scale=2):
        scores = self.linear(x).relu() * mask * scale
        return {"scores": scores, "best": scores.argmax(1)}


def save_traced(model, path, *calls):
    fast = kiln.compile(model)
    with torch.no_grad():
        for arguments in calls:
            fast(*arguments)
    kiln.save(fast, path)


@pytest.fixture
def scorer(tmp_path):
    """Saves scorer.pt, x.npy and mask.npy, and gives the model's results for them."""
    torch.manual_seed(0)
    model = Scorer().eval()
    save_traced(model, tmp_path / "scorer.pt", *[(torch.randn(rows, 3), torch.randn(rows, 4)) for rows in (2, 5)])
    x, mask = torch.randn(5, 3), torch.rand(5, 4)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "mask.npy", mask)
    with torch.no_grad():
        return model(x, mask)


def test_help_version_and_wrong_usage(command):
    assert all(name in command("--help") for name in ("inspect", "run", "bench"))
    assert command("--version").startswith(f"kiln {kiln.__version__}")
    assert "inspect" in command(code=2)
    assert "FILE" in command("run", code=2)
    assert "frobnicate" in command("frobnicate", code=2)
    assert "No such file" in command("inspect", "absent.pt", code=1)


@pytest.mark.usefixtures("scorer")
def test_inspect_shows_signatures_ops_weights_and_versions(command):
    summary = command("inspect", "scorer.pt")
    for part in ("x: float32[5, 3]", "aten::linear", "linear.weight: float32[4, 3]", "a Python pickle", "format 1"):
        assert part in summary

    described = json.loads(command("inspect", "scorer.pt", "--json"))
    assert torch.__version__.startswith(described["written_by"]["torch"])
    assert described["has_original"]
    assert described["weight_bytes"] == 4 * (4 * 3 + 4)
    assert [given["name"] for given in described["traces"][0]["inputs"]] == ["x", "mask"]
    assert described["traces"][0]["outputs"] == ["scores", "best"]
    assert described["traces"][0]["ops"]["aten::linear"] == 1


@pytest.mark.usefixtures("scorer")
def test_inspect_draws_a_trace_as_text_or_for_graphviz(command):
    assert "= aten::linear(input=%0, weight=%" in command("inspect", "scorer.pt", "--graph", "text")
    picture = command("inspect", "scorer.pt", "--graph", "dot", "--trace", 1)
    assert picture.count("digraph") == 1
    assert "n0 -> n4;" in picture
    assert "the last is 1" in command("inspect", "scorer.pt", "--graph", "dot", "--trace", 2, code=1)


def test_a_float_that_varied_is_an_input(command, tmp_path):
    x = torch.randn(4)
    save_traced(lambda x, gain: x * gain, tmp_path / "gain.pt", (x, 0.5), (x, 0.25))
    np.save(tmp_path / "x.npy", x + 1)
    np.save(tmp_path / "gain.npy", np.float64(3))
    command("run", "gain.pt", "--input", "x=x.npy", "--input", "gain=gain.npy", "--output", "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), (x + 1) * 3)


def test_names_from_a_file_stay_text(command, tmp_path):
    name = 'a"]; \x1b[2J\x9b\n\\N&lt;'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(2, 2))
    save_traced(model.eval(), tmp_path / "odd.pt", (torch.ones(2),))

    for form in ([], ["--json"], ["--graph", "text"], ["--graph", "dot"]):
        assert command("inspect", "odd.pt", *form).replace("\n", "").isprintable()
    assert json.loads(command("inspect", "odd.pt", "--json"))["weights"][0]["name"] == f"{name}.weight"
    assert r"a\"]; \\x1b[2J\\xc2\\x9b\\x0a\\N&amp;lt;.weight" in command("inspect", "odd.pt", "--graph", "dot")


def test_run_takes_inputs_and_outputs_by_name_or_in_order(command, scorer, tmp_path):
    command("run", "scorer.pt", "--input", "mask=mask.npy", "--input", "x=x.npy", "--output", "best=best.npy")
    command("run", "-i", "x.npy", "-i", "mask.npy", "scorer.pt", "-o", "scores.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "best.npy"), scorer["best"], strict=True)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), scorer["scores"], atol=1e-6, strict=True)
    assert "best: int64[5]" in command("run", "scorer.pt", "-i", "x.npy", "-i", "mask.npy")


def test_run_reads_every_dtype_byte_order_and_layout(command, tmp_path):
    codes = ["?", "i1", "u1", ">i2", ">u2", "<i4", ">u4", ">i8", "<u8", ">f2", ">f4", "<f8", ">c8", ">c16"]
    values = np.arange(24).reshape(2, 3, 4)
    arrays = [(values * (1 + 2j if "c" in code else 1)).astype(code, order="CF"[i % 2]) for i, code in enumerate(codes)]
    arrays += [np.array(2.5, ">f8"), np.zeros((0, 3), "f4")]
    native = [np.array(array, array.dtype.newbyteorder("="), order="C") for array in arrays]
    examples = [torch.from_numpy(np.zeros_like(array)) for array in native]
    save_traced(lambda tensors: [tensor.clone() for tensor in tensors], tmp_path / "copy.pt", (examples,))

    options = []
    for i, array in enumerate(arrays):
        with open(tmp_path / f"in{i}.npy", "wb") as file:
            np.lib.format.write_array(file, array, version=(1 + i % 3, 0))
        options += ["-i", f"tensors.{i}=in{i}.npy", "-o", f"out{i}.npy"]
    command("run", "copy.pt", *options)
    for i, array in enumerate(native):
        np.testing.assert_array_equal(np.load(tmp_path / f"out{i}.npy"), array, strict=True)


def test_float32_stands_in_for_bfloat16(command, tmp_path):
    save_traced(lambda x: x * 2, tmp_path / "double.pt", (torch.zeros(2, dtype=torch.bfloat16),))
    np.save(tmp_path / "x.npy", np.float32([1.5, -3]))
    command("run", "double.pt", "-i", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.float32([3, -6]), strict=True)


@pytest.mark.usefixtures("scorer")
def test_run_explains_inputs_and_outputs_that_do_not_fit(command, tmp_path):
    np.save(tmp_path / "integers.npy", np.zeros((5, 3), "i8"))
    np.save(tmp_path / "words.npy", np.array(["a"]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    for x, parts in {
        "x=integers.npy": ["x: int64[5, 3]", "x: float32[5, 3]"],
        "y=x.npy": ["named x, mask"],
        "words.npy": ["'<U1'"],
        "cut.npy": ["needs 60 bytes"],
        "scorer.pt": ["is a zip"],
        "absent.npy": ["No such file"],
    }.items():
        message = command("run", "scorer.pt", "-i", x, "-i", "mask.npy", code=1)
        assert all(part in message for part in parts), message
    assert "named scores, best" in command("run", "scorer.pt", "-i", "x.npy", "-i", "mask.npy", "-o", "z=z.npy", code=1)


def test_run_does_not_guess_between_traces_that_differ_in_a_constant(command, tmp_path):
    save_traced(lambda x, scale: x * scale, tmp_path / "scale.pt", (torch.zeros(1), 2), (torch.zeros(1), 3))
    np.save(tmp_path / "x.npy", np.float32([5]))
    assert "--trace" in command("run", "scale.pt", "-i", "x.npy", code=1)
    command("run", "scale.pt", "-i", "x.npy", "-o", "y.npy", "--trace", 1)
    assert np.load(tmp_path / "y.npy") == 15


def test_run_follows_the_side_of_a_value_guard_that_the_input_takes(command, tmp_path):
    save_traced(lambda x: x + 1 if x.sum() > 0 else x - 1, tmp_path / "branch.pt", (torch.ones(1),), (-torch.ones(1),))
    for x, y in [(5, 6), (-5, -6)]:
        np.save(tmp_path / "x.npy", np.float32([x]))
        command("run", "branch.pt", "-i", "x.npy", "-o", "y.npy")
        assert np.load(tmp_path / "y.npy") == y


@pytest.mark.usefixtures("scorer")
def test_bench_reports_compiled_calls_and_their_steps(command):
    measured = json.loads(command("bench", "scorer.pt", "--seconds", 0, "--threads", 1, "--map", "--json"))
    assert measured["compiled_calls"] > measured["calls"] > 0
    assert measured["fallback_calls"] == 0
    assert measured["threads"] == 1
    assert measured["steps"]
    assert "float32[5, 3]" in command("bench", "scorer.pt", "--seconds", 0, "-i", "x.npy", "-i", "mask.npy")


def test_bench_reports_what_a_precision_costs(command, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 16)).eval()
    save_traced(model, tmp_path / "wide.pt", (torch.randn(4, 32),))
    error = json.loads(command("bench", "wide.pt", "--seconds", 0, "--precision", "int8", "--json"))["precision_error"]
    assert 1e-3 < error["relative"] < 2e-2
    assert {layer["name"] for layer in error["layers"]} == {"0", "1"}
    printed = command("bench", "wide.pt", "--seconds", 0, "--precision", "int4", "--full-precision", "0")
    assert "  1: " in printed
    assert "  0: " not in printed


def test_a_file_with_ranges_is_shown_run_and_timed(command, tmp_path):
    model, rows = Scorer().eval(), {0: torch.export.Dim("rows", min=1, max=9)}
    example = (torch.randn(1, 3), torch.randn(1, 4))
    kiln.save(kiln.compile(model, example_inputs=example, dynamic_shapes=(rows, rows)), tmp_path / "ranges.pt")
    assert "mask: float32[rows, 4]) in eval mode, for rows from 1 to 9" in command("inspect", "ranges.pt")
    assert "input x: float32[rows, 3]" in command("inspect", "ranges.pt", "--graph", "text")
    (trace,) = json.loads(command("inspect", "ranges.pt", "--json"))["traces"]
    assert trace["ranges"] == [{"name": "rows", "min": 1, "max": 9}]
    assert trace["inputs"][0]["dynamic_sizes"] == ["rows", "3"]

    x, mask = torch.randn(10, 3), torch.rand(10, 4)
    for name, tensor in {"x": x[:7], "mask": mask[:7], "long_x": x, "long_mask": mask}.items():
        np.save(tmp_path / f"{name}.npy", tensor)
    command("run", "ranges.pt", "-i", "x.npy", "-i", "mask.npy", "-o", "scores=scores.npy")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "scores.npy")), model(x, mask)["scores"][:7])
    assert "rows from 1 to 9" in command("run", "ranges.pt", "-i", "long_x.npy", "-i", "long_mask.npy", code=1)
    assert "at rows=7" in command("bench", "ranges.pt", "-i", "x.npy", "-i", "mask.npy", "--seconds", "0")
