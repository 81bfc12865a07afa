"""Files that kiln has written, which every later version must run. Never write them again: add new ones beside them.

NAME.npz holds the inputs ("in.NAME") and eager's outputs ("out.NAME") for the files NAME_*.pt.
"""

import io
import pathlib
import pickle
import sys

import numpy as np
import pytest
import torch

import kiln

KEPT = pathlib.Path(__file__).parents[1] / "serialize" / "files" / "format1"


def example(model):
    arrays = np.load(KEPT / f"{model}.npz")
    return [{key.removeprefix(side): arrays[key] for key in arrays if key.startswith(side)} for side in ("in.", "out.")]


FILES = [
    ("cpp", "kiln_save"),
    ("cpp", "torch_save"),
    ("module", "kiln_save"),
    ("module", "torch_save"),
    ("branching", "kiln_save"),
    ("dynamic", "kiln_save"),
    ("cpp_batch", "kiln_save"),
    ("by_value", "kiln_save"),
    ("sequential", "kiln_save"),
    ("sequential", "torch_save"),
    ("nested", "kiln_save"),
    ("nested", "torch_save"),
    ("closure", "kiln_save"),
]


@pytest.mark.parametrize(("model", "writer"), FILES)
def test_the_command_runs_a_kept_file(command, tmp_path, model, writer):
    inputs, outputs = example(model)
    options = []
    for name, array in inputs.items():
        np.save(tmp_path / f"{name}.npy", array)
        options.append(f"--input={name}={name}.npy")
    options += [f"--output={name}=out.{name}.npy" for name in outputs]
    command("run", KEPT / f"{model}_{writer}.pt", *options)
    for name, array in outputs.items():
        np.testing.assert_allclose(np.load(tmp_path / f"out.{name}.npy"), array, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(("model", "writer"), FILES)
def test_python_runs_a_kept_file_from_its_traces(model, writer):
    inputs, outputs = example(model)
    fast = kiln.load(KEPT / f"{model}_{writer}.pt")
    with torch.no_grad():
        result = fast(*map(torch.from_numpy, inputs.values()))
    expected = {name: torch.from_numpy(array) for name, array in outputs.items()}
    torch.testing.assert_close(result, expected.get("0", expected))
    assert kiln.explain(fast).compiled_calls == 1


@pytest.mark.parametrize(("model", "writer"), FILES)
def test_a_cut_or_flipped_file_is_refused_or_gives_the_right_outputs(model, writer):
    inputs, outputs = example(model)
    expected = {name: torch.from_numpy(array) for name, array in outputs.items()}
    whole = (KEPT / f"{model}_{writer}.pt").read_bytes()
    harmless = 0
    for position in range(0, len(whole), len(whole) // 100):
        with pytest.raises(kiln.FormatError):
            kiln.load(io.BytesIO(whole[:position]))
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        try:
            fast = kiln.load(io.BytesIO(flipped))
        except kiln.FormatError:
            continue
        harmless += 1
        with torch.no_grad():
            torch.testing.assert_close(fast(*map(torch.from_numpy, inputs.values())), expected.get("0", expected))
    assert 0 < harmless < 100


@pytest.mark.parametrize(("load", "writer"), [(kiln.load, "kiln_save"), (torch.load, "torch_save")])
def test_python_restores_a_kept_original(load, writer):
    inputs, outputs = example("module")
    original = kiln.original(load(KEPT / f"module_{writer}.pt", weights_only=False))
    assert original[0].weight is original[3].weight
    torch.testing.assert_close(original(torch.from_numpy(inputs["input"])), torch.from_numpy(outputs["0"]))


def test_a_kept_original_that_was_saved_by_value_opens_under_the_python_that_saved_it():
    inputs, outputs = example("by_value")
    path = KEPT / "by_value_kiln_save.pt"
    if sys.version_info[:2] == (3, 12):
        model = kiln.original(kiln.load(path, weights_only=False))
        assert model.lock.acquire(blocking=False)
        assert "requests: a Queue that was left out" in repr(model.requests)
    else:
        with pytest.warns(kiln.SaveWarning, match="code that Python 3.12 compiled"):
            model = kiln.load(path, weights_only=False)
    torch.testing.assert_close(model(torch.from_numpy(inputs["x"])), torch.from_numpy(outputs["0"]))


OPENERS = {
    "kiln_save": lambda path: kiln.load(path, weights_only=False),
    "torch_save": lambda path: torch.load(path, weights_only=False),
    "pickle": lambda path: pickle.loads(path.read_bytes()),
}
needs_the_python_that_saved = pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="the file holds bytecode")


def assert_gives_its_example(call, model, rows=slice(None)):
    (x,), (y,) = (side.values() for side in example(model))
    with torch.no_grad():
        torch.testing.assert_close(call(torch.from_numpy(x[rows])), torch.from_numpy(y[rows]))


@needs_the_python_that_saved
@pytest.mark.parametrize(("model", "writer"), [("closure", "kiln_save"), *(("nested", writer) for writer in OPENERS)])
def test_a_kept_original_runs_and_is_traced_again_for_another_size(model, writer):
    fast = OPENERS[writer](KEPT / f"{model}_{writer}.pt")
    assert_gives_its_example(kiln.original(fast), model)
    assert_gives_its_example(fast, model)
    assert_gives_its_example(fast, model, rows=slice(2))
    assert (kiln.explain(fast).compiled_calls, kiln.explain(fast).fallback_calls) == (2, 0)


@needs_the_python_that_saved
@pytest.mark.parametrize("writer", OPENERS)
def test_a_kept_original_has_its_compiled_child_and_its_attributes_after_another_save(writer):
    file = io.BytesIO()
    with pytest.warns(kiln.SaveWarning, match="lock"):
        kiln.save(OPENERS[writer](KEPT / f"nested_{writer}.pt"), file)
    fast = kiln.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(kiln.original(fast.first)) is torch.nn.Linear
    assert fast.names == {"a", "b"}
    assert "requests: a Queue that was left out" in repr(fast.requests)
    assert_gives_its_example(fast, "nested")


FORMAT_2 = KEPT.with_name("format2")


def replay_stream(model):
    arrays = np.load(FORMAT_2 / "stream.npz")
    with torch.no_grad():
        for _ in range(2):
            outputs = [model.decode(model.step(torch.from_numpy(x)))["y"] for x in arrays["in.x"]]
            torch.testing.assert_close(torch.stack(outputs), torch.from_numpy(arrays["out.y"]))
            model.reset()


def replay_generation(name, model):
    arrays = np.load(FORMAT_2 / f"{name}.npz")
    assert model.generate(arrays["in.ids"], max_new_tokens=12).tolist() == arrays["out.ids"].tolist()


REPLAYS = {
    "stream": replay_stream,
    "decoder": lambda model: replay_generation("decoder", model),
    "encoder_decoder": lambda model: replay_generation("encoder_decoder", model),
}


@pytest.mark.parametrize("name", REPLAYS)
def test_a_kept_file_with_methods_and_state_runs_from_its_traces(name):
    model = kiln.load(FORMAT_2 / f"{name}_kiln_save.pt")
    REPLAYS[name](model)
    assert kiln.explain(model).compiled_calls > 0
    assert kiln.explain(model).fallback_calls == 0


@pytest.mark.parametrize("name", REPLAYS)
def test_a_cut_or_flipped_file_with_methods_is_refused_or_gives_the_right_outputs(name):
    whole = (FORMAT_2 / f"{name}_kiln_save.pt").read_bytes()
    for position in range(0, len(whole), len(whole) // 50):
        with pytest.raises(kiln.FormatError):
            kiln.load(io.BytesIO(whole[:position]))
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        try:
            model = kiln.load(io.BytesIO(flipped))
        except kiln.FormatError:
            continue
        REPLAYS[name](model)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@torch.no_grad()
def test_a_kept_compact_file_decodes_to_the_same_weights(precision):
    kept = np.load(FORMAT_2 / "compact.npz")
    ids, expected = torch.from_numpy(kept["ids"]), torch.from_numpy(kept[precision])
    path = FORMAT_2 / f"compact_{precision}_kiln_save.pt"
    with pytest.warns(kiln.FallbackWarning):
        torch.testing.assert_close(kiln.load(path, compile_on_call=False)(ids), expected)
    model = kiln.load(path)
    torch.testing.assert_close(model(ids), expected, atol=0.02, rtol=0)
    assert (kiln.explain(model).compiled_calls, kiln.explain(model).aten_ops) == (1, {})


def test_the_command_runs_a_kept_method(command, tmp_path):
    np.save(tmp_path / "state.npy", np.ones((1, 4), np.float32))
    command("run", FORMAT_2 / "stream_kiln_save.pt", "--input=code=state.npy", "--output=y=y.npy")
    with torch.no_grad():
        expected = kiln.load(FORMAT_2 / "stream_kiln_save.pt").decode(torch.ones(1, 4))["y"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected)


def test_a_kept_module_opens_with_the_wrappers_that_it_holds():
    """When it was saved, its second child had been loaded without opening the original."""
    holder = torch.load(KEPT / "holder_torch_save.pt", weights_only=False)
    assert [type(kiln.original(child)) for child in holder] == [torch.nn.Linear] * 2
    assert_gives_its_example(holder, "holder")
    assert [kiln.explain(child).compiled_calls for child in holder] == [1, 1]


@needs_the_python_that_saved
def test_a_kept_wrapper_still_runs_the_forward_that_was_assigned_to_it():
    assert_gives_its_example(kiln.load(KEPT / "patched_kiln_save.pt", weights_only=False), "patched")


@needs_the_python_that_saved
@pytest.mark.parametrize("name", ["parts_pickle.pkl", "parts_kiln_save.pt"])
def test_a_kept_original_that_names_kilns_own_classes_opens_whole(name):
    """It holds a compiled child, a decorated method, a loaded model and a part of it, and has an assigned `forward`."""
    inputs, outputs = example("parts")
    path = KEPT / name
    fast = pickle.loads(path.read_bytes()) if path.suffix == ".pkl" else kiln.load(path, weights_only=False)
    for model in (fast, pickle.loads(pickle.dumps(fast))):
        assert isinstance(kiln.original(model[0]), torch.nn.Linear)
        assert model.parts[0].weight is model[2].get_submodule("0").weight
        with torch.no_grad():
            torch.testing.assert_close(model(torch.from_numpy(inputs["input"])), torch.from_numpy(outputs["0"]))
        assert kiln.explain(model).compiled_calls == 1
