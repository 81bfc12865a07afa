"""`kiln run` and `kiln bench` on arrays as people save them, and on outputs that name the wrong file."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import kiln


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)

    def forward(self, ids, scale):
        return self.table(ids) * scale, ids + 1


IDS, SCALE = np.int32([7, 0, 3, 9]), np.array([0.1, -2.0, 1e-60])


@pytest.fixture
def expected(tmp_path):
    """Saves net.pt, ids.npy and scale.npy, and gives the model's first result for them."""
    model = Lookup().eval().requires_grad_(False)
    kiln.save(kiln.compile(model, example_inputs=(torch.ones(4).long(), torch.ones(3))), tmp_path / "net.pt")
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "scale.npy", SCALE)
    return model(torch.from_numpy(IDS).long(), torch.from_numpy(SCALE).float())[0].numpy()


@pytest.fixture
def result(command, tmp_path):
    def run(*inputs):
        command("run", "net.pt", *[f"--input={given}" for given in inputs], "-o", "y.npy")
        return np.load(tmp_path / "y.npy")

    return run


def save_copier(folder, *dtypes):
    fast = kiln.compile(lambda x: x.clone())
    for dtype in dtypes:
        fast(torch.zeros(2, dtype=dtype))
    kiln.save(fast, folder / "net.pt")


def test_float64_and_int32_serve_a_float32_model_of_int64_ids(command, expected, result):
    np.testing.assert_array_equal(result("ids.npy", "scale.npy"), expected, strict=True)
    measured = json.loads(command("bench", "net.pt", "-i", "ids.npy", "-i", "scale.npy", "--seconds", 0, "--json"))
    assert measured["compiled_calls"] > measured["fallback_calls"] == 0


@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large", "shown"),
    [
        (torch.int32, np.int64([-(2**31), 2**31 - 1]), np.int64([0, 2**31]), "2147483648"),
        (torch.uint8, np.int8([0, 127]), np.int8([0, -1]), "-1"),
        (torch.int64, np.uint64([0, 2**63 - 1]), np.uint64([0, 2**63]), "9223372036854775808"),
        (torch.float32, np.float64([np.nan, -np.inf]), np.float64([0, 1e300]), "1e+300"),
        (torch.float16, np.float32([0.1, 65504]), np.float32([0, 70000]), "70000"),
        (torch.complex64, np.complex128([0.1j, 2]), np.complex128([0, 1e300j]), "1e+300"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(command, result, tmp_path, dtype, fitting, too_large, shown):
    save_copier(tmp_path, dtype)
    np.save(tmp_path / "fitting.npy", fitting)
    np.save(tmp_path / "large.npy", too_large)
    wanted = fitting.astype(torch.zeros(0, dtype=dtype).numpy().dtype)
    np.testing.assert_array_equal(result("fitting.npy"), wanted, strict=True)
    message = command("run", "net.pt", "-i", "large.npy", code=1)
    assert all(part in message for part in ("'x'", shown, str(dtype).removeprefix("torch."))), message


def test_the_trace_of_an_arrays_own_dtype_is_preferred_and_no_other_is_guessed(command, result, tmp_path):
    save_copier(tmp_path, torch.float32, torch.float64, torch.int64)
    for dtype in ("f8", "f4", "f2", "?"):
        np.save(tmp_path / f"{dtype}.npy", np.ones(2, dtype))
    assert (result("f8.npy").dtype, result("f4.npy").dtype) == (np.float64, np.float32)
    assert "--trace" in command("run", "net.pt", "-i", "f2.npy", code=1)
    assert "no trace takes" in command("run", "net.pt", "-i", "?.npy", code=1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_gives_inputs_by_key_or_in_order(command, expected, result, tmp_path, save):
    save(tmp_path / "named.npz", scale=SCALE, ids=IDS)
    save(tmp_path / "ordered.npz", IDS, SCALE)
    save(tmp_path / "one.npz", data=SCALE)
    save(tmp_path / "more.npz", ids=IDS, scale=SCALE, labels=IDS)
    for inputs in (["named.npz"], ["ordered.npz"], ["scale=one.npz", "ids.npy"], ["ids=more.npz", "scale=more.npz"]):
        np.testing.assert_array_equal(result(*inputs), expected, strict=True)
    assert "latency" in command("bench", "net.pt", "-i", "named.npz", "--seconds", 0)
    assert "labels: int32[4]" in command("run", "net.pt", "-i", "more.npz", code=1)
    assert "named ids, scale" in command("run", "net.pt", "-i", "x=named.npz", code=1)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:-30])
    assert "cut short" in command("run", "net.pt", "-i", "cut.npz", code=1)


@pytest.mark.usefixtures("expected")
def test_an_output_may_not_overwrite_the_model_an_input_or_another_output(command, tmp_path):
    (tmp_path / "soft").symlink_to("net.pt")
    (tmp_path / "hard").hardlink_to(tmp_path / "scale.npy")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run = ("run", "net.pt", "-i", "ids.npy", "-i", "scale=scale.npy")
    for output, victim in {
        "net.pt": "the model",
        f"1={tmp_path}/../{tmp_path.name}/net.pt": "the model",
        "soft": "the model",
        "./ids.npy": "the input",
        "hard": "the input",
        "./first.npy": "the output",
    }.items():
        assert f"would overwrite {victim}" in command(*run, "-o", "first.npy", "-o", output, code=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
