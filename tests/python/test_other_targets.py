"""Models that people already hold: exported programs and TorchScript modules."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import kiln
import models
import torchscript
from support import assert_as_eager, compiled_calls, ignoring, one_warning, running_the_original, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def through_a_file(program, library=torch.export):
    file = io.BytesIO()
    library.save(program, file)
    file.seek(0)
    return library.load(file)


class Blend(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = models.Cnn()

    def forward(self, images, *, shift, gain):
        logits = self.cnn(images)
        return {"logits": logits * gain + shift, "flipped": logits.flip(0) if len(logits.shape) else None}


@pytest.mark.parametrize("change", [lambda same: same, through_a_file, torch.export.ExportedProgram.run_decompositions])
def test_an_exported_program_keeps_its_ranges_and_its_keys(change):
    model, batch = Blend().eval(), {0: Dim("batch", max=16)}
    keywords = {"gain": torch.randn(5), "shift": torch.randn(2, 5)}
    shapes = {"images": batch, "gain": None, "shift": batch}
    fast = kiln.compile(change(torch.export.export(model, (models.images(),), keywords, dynamic_shapes=shapes)))
    assert fast.state_dict().keys() == model.state_dict().keys()
    for wrapper in (fast, kiln.load(saved(fast)), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast).eval()):
        for count in (3, 1, 16):
            images, keywords = models.images(count), {"shift": torch.randn(count, 5), "gain": torch.randn(5)}
            with compiled_calls(wrapper):
                assert_close(wrapper(images, **keywords), model(images, **keywords))
        assert kiln.explain(wrapper).compilations == 2
        with pytest.raises(kiln.InputMismatch, match="from 0 to 16"):
            wrapper(models.images(17), shift=torch.randn(17, 5), gain=torch.randn(5))


def test_a_static_program_shares_its_weights_and_writes_its_buffers():
    counter, x = models.Counter(), torch.randn(3)
    fast = kiln.compile(torch.export.export(counter, (x,)))
    for count in (1, 2, 3):
        assert_close(fast(x), x * count)
    assert counter.count == 3
    assert kiln.explain(fast).compiled_calls == 2
    with pytest.raises(kiln.InputMismatch):
        fast(torch.randn(4))


def test_a_loaded_programs_guards_still_hold():
    class Parity(nn.Module):
        def forward(self, x):
            return x.sin() if x.shape[0] % 3 == 0 else x.cos()

    program = torch.export.export(Parity(), (torch.randn(6),), dynamic_shapes=({0: Dim.AUTO},))
    fast, x = kiln.compile(through_a_file(program)), torch.randn(9)
    assert_close(fast(x), x.sin())
    with pytest.raises(kiln.InputMismatch, match="%3 == 0"):
        fast(torch.randn(8))


def test_a_program_whose_values_decide_a_size_runs_with_its_module_as_the_original():
    class Positive(nn.Module):
        def forward(self, x):
            return x[x > 0] * 2

    fast = kiln.compile(torch.export.export(Positive(), (torch.tensor([1.0, -1, 2]),)))
    for values in ([3.0, -1, 2], [-1.0, -1, 2], [4.0, -2, -1]):
        with compiled_calls(fast):
            assert_close(fast(torch.tensor(values)), Positive()(torch.tensor(values)))
    with pytest.raises(AssertionError, match="Guard failed"):
        fast(torch.randn(4))
    with one_warning(kiln.SaveWarning, "a GraphModule holds its own method"):
        bare = kiln.load(saved(fast))
    assert_close(bare(torch.tensor([-1.0, 5, 6])), torch.tensor([10.0, 12]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["script", "trace", "loaded", "frozen"])
def test_a_torchscript_module_runs_compiled_and_saves(kind):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)).eval()
    script = torchscript.trace(model, models.images()) if kind == "trace" else torchscript.script(model)
    script = through_a_file(script, torchscript) if kind == "loaded" else script
    script = torchscript.freeze(script) if kind == "frozen" else script
    fast = kiln.compile(script, strict=True)
    for count in (2, 3, 4, 5):
        assert_as_eager(fast, models.images(count), eager=model)
    assert not kiln.explain(fast).aten_ops
    for twin in (kiln.load(saved(fast)), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert_as_eager(twin, models.images(3), eager=model)


class Switched(nn.Module):
    sizes: list[int]

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(1.0)
        self.doubles, self.sizes = False, [1, 3]

    def forward(self, x):
        y = self.dropout(self.linear(x)).split(self.sizes, 1)[0] + 1
        return y * 2 if self.doubles else y


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("nested", [False, True])
def test_a_change_to_a_torchscript_modules_state_takes_effect(nested):
    script, x = torchscript.script(Switched()), torch.randn(2, 4)
    model = nn.Sequential(script, nn.Tanh()) if nested else script
    fast = kiln.compile(model)
    with ignoring(kiln.FallbackWarning):
        fast(x)
    for change in (
        fast.eval,
        lambda: setattr(script, "doubles", True),
        lambda: setattr(script, "sizes", [2, 2]),
        lambda: setattr(script.linear, "bias", nn.Parameter(torch.randn(4))),
    ):
        change()
        assert_as_eager(fast, x)
    assert_close(fast.train()(x), model(x))
    assert_close(pickle.loads(pickle.dumps(fast))(x), model(x))


class Around(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.script, self.compute = torchscript.script(Switched()), compute

    def forward(self, x):
        return self.compute(self.script, x)


def with_new_bias(script):
    script.linear.bias = nn.Parameter(torch.randn(4))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("compute", "change"),
    [
        (lambda script, x: x * (2 + script.doubles), lambda script: setattr(script, "doubles", True)),
        (lambda script, x: x * script.sizes[0], lambda script: setattr(script, "sizes", [2, 2])),
        (lambda script, x: x * (2 + script.training), lambda script: script.train()),
        (lambda script, x: x + script.linear.bias, with_new_bias),
        (lambda script, x: x + list(script.parameters())[1], with_new_bias),
    ],
)
def test_a_change_to_what_python_reads_of_a_torchscript_module_takes_effect(compute, change):
    model, x = Around(compute).eval(), torch.randn(2, 4)
    fast = kiln.compile(model)
    assert_as_eager(fast, x)
    before = model(x)
    change(model.script)
    assert not torch.equal(model(x), before)
    assert_as_eager(fast, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_python_that_writes_to_a_torchscript_module_does_so_on_every_call():
    def flip(script, x):
        script.doubles = not script.doubles
        return x * (2 + script.doubles)

    fast, twin = kiln.compile(Around(flip).eval()), Around(flip)
    with running_the_original(fast, "setattr"):
        for x in torch.randn(5, 3):
            assert_close(fast(x), twin(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Listing(nn.Module):
    def forward(self, x):
        values: list[float] = x.tolist()
        return x * values[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("kind", "reason"), [(Counting, "changes"), (Listing, "pointer to a tensor")])
def test_torchscript_that_a_plan_cannot_repeat_runs_as_it_is(kind, reason):
    fast, twin = kiln.compile(torchscript.script(kind())), kind()
    with running_the_original(fast, reason):
        for x in torch.randn(4, 3):
            assert_close(fast(x), twin(x))
