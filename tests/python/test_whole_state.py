"""A file holds all of a model's state, and a given original receives all of it or none."""

import collections
import copy
import dataclasses
import functools
import io
import pickle
import subprocess
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import models
from support import BUILD, assert_as_eager, ignoring, one_warning, run_python, saved

pytestmark = pytest.mark.usefixtures("no_grad")


class WithExtraState(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.settings = {"gain": torch.rand(()).item(), "shift": torch.rand(4), "labels": ("a", b"\xff", None)}

    def get_extra_state(self):
        return dict(self.settings)

    def set_extra_state(self, state):
        self.settings.update(state)

    def forward(self, x):
        return super().forward(x) * self.settings["gain"] + self.settings["shift"]


def store_as_half(module, state_dict, prefix, metadata):
    state_dict[prefix + "half_weight"] = state_dict.pop(prefix + "weight").half()
    state_dict[prefix + "gain"] = module.gain


def read_as_half(module, state_dict, prefix, *unused):
    state_dict[prefix + "weight"] = state_dict.pop(prefix + "half_weight").float()
    module.gain = state_dict.pop(prefix + "gain")


class WithHooks(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.gain = torch.rand(()).item()
        self.register_state_dict_post_hook(store_as_half)
        self.register_load_state_dict_pre_hook(read_as_half)

    def forward(self, x):
        return super().forward(x) * self.gain


class Versioned(nn.Linear):
    _version = 2

    def __init__(self):
        super().__init__(4, 4)

    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state_dict[prefix + "weight"] = state_dict[prefix + "weight"].T
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        self.gain = self.bias[0].item()

    def forward(self, x):
        return super().forward(x) * getattr(self, "gain", 1.0)


def versioned():
    model = Versioned()
    model.load_state_dict(model.state_dict())
    return model


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor


class WithPlainTensors(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.projection, self.first_row = torch.randn(4, 4), self.weight.detach()[0]
        self.shifts, self.statistics = [{"a": torch.randn(4)}, (torch.randn(4), 2)], Statistics(torch.randn(4))
        self.unregistered = [nn.Linear(4, 4)]
        self.table, self.cache = np.asarray(torch.randn(4)).copy(), None

    def forward(self, x):
        x = self.unregistered[0](super().forward(x) @ self.projection) + self.first_row - self.statistics.mean
        return x + self.shifts[0]["a"] + self.shifts[1][0] + float(self.table[1])


def quantized():
    layers = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    per_channel = torch.ao.quantization.quantize_dynamic(models.mlp(), layers)
    return nn.Sequential(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))), per_channel)


def nested(build):
    return lambda: nn.Sequential(build(), nn.BatchNorm1d(4))


IN_STATE_DICT = {"extra_state": nested(WithExtraState), "hooks": nested(WithHooks), "version": nested(versioned)}
BUILDS = IN_STATE_DICT | {"plain_tensors": nested(WithPlainTensors)}


def compiled(build):
    model = build().eval()
    return model, kiln.compile(model, example_inputs=(torch.randn(2, 4),))


@pytest.mark.parametrize("save", [kiln.save, torch.save])
@pytest.mark.parametrize("kind", BUILDS)
def test_a_given_original_gives_the_saved_models_results(kind, save):
    model, fast = compiled(BUILDS[kind])
    loaded = kiln.load(saved(fast, save), original=BUILDS[kind]())
    assert_as_eager(loaded, torch.randn(3, 4), eager=model)
    assert torch.equal(loaded[0].weight, model[0].weight)


@pytest.mark.parametrize("kind", BUILDS)
def test_a_model_without_its_original_runs_and_keeps_it_all_for_the_next_save(kind):
    model, fast = compiled(BUILDS[kind])
    bare = copy.deepcopy(kiln.load(saved(fast)))
    assert_as_eager(bare, torch.randn(2, 4), eager=model)
    model[1].running_mean.normal_()
    bare.get_submodule("1").running_mean = model[1].running_mean.clone()
    assert_as_eager(kiln.load(saved(bare), original=BUILDS[kind]()), torch.randn(3, 4), eager=model)
    assert_close(torch.load(saved(bare))["state_dict"]["1.running_mean"], model[1].running_mean)


@pytest.mark.parametrize("kind", IN_STATE_DICT)
def test_the_files_state_dict_loads_into_a_plain_model(kind):
    model, fast = compiled(BUILDS[kind])
    expected, plain = copy.deepcopy(model), BUILDS[kind]().eval()
    expected.load_state_dict(model.state_dict())
    for file in (saved(fast), saved(kiln.load(saved(fast, torch.save)))):
        state_dict = torch.load(file)["state_dict"]
        assert (list(state_dict), state_dict._metadata) == (list(model.state_dict()), model.state_dict()._metadata)
        plain.load_state_dict(state_dict)
        assert_close(plain(x := torch.randn(2, 4)), expected(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantized_layers_are_saved_and_restored(tmp_path):
    model, x, path = quantized().eval(), torch.randn(2, 4), tmp_path / "model.pt"
    with ignoring(kiln.SaveWarning), ignoring(kiln.FallbackWarning):
        kiln.save(kiln.load(saved(kiln.compile(model))), path)
        assert_close(kiln.load(path, original=quantized(), mmap=True)(x), model(x), rtol=0, atol=0)
    plain = quantized()
    plain.load_state_dict(torch.load(path)["state_dict"])
    assert_close(plain(x), model(x), rtol=0, atol=0)


def test_the_command_and_a_process_without_kiln_read_a_file_with_extra_state(tmp_path):
    model, fast = compiled(WithExtraState)
    kiln.save(fast, tmp_path / "model.pt")
    read = "import torch; print(torch.load('model.pt')['state_dict']['_extra_state']['gain'])"
    assert float(run_python("-c", read, cwd=tmp_path, PYTHONPATH="")) == model.settings["gain"]
    np.save(tmp_path / "x.npy", (x := torch.randn(2, 4)).numpy())
    command = [BUILD / "bin" / "kiln", "run", "model.pt", "--input", "x.npy", "--output", "y.npy"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


def test_a_damaged_appendix_is_a_format_error():
    contents = torch.load(saved(compiled(WithExtraState)[1]))
    for damage in (b"\xff" * 8 + b"kiln", b"cos\nsystem\n." + (12).to_bytes(8, "little") + b"kiln"):
        with pytest.raises(kiln.FormatError):
            kiln.load(saved(contents | {"original": damage}, torch.save), original=WithExtraState())


def test_only_a_state_dict_that_is_not_the_weights_needs_the_second_format():
    formats = {kind: torch.load(saved(compiled(build)[1]))["kiln_format"] for kind, build in BUILDS.items()}
    assert formats == {"extra_state": 2, "hooks": 2, "version": 1, "plain_tensors": 1}


def test_views_stay_views_and_caches_are_as_they_were_saved():
    model, fast = compiled(WithPlainTensors)
    own = WithPlainTensors()
    own.cache = torch.ones(2)
    kiln.load(saved(fast), original=own)
    assert (own.cache, own.first_row.data_ptr()) == (None, own.weight.data_ptr())
    model.cache = {(2, torch.float32): torch.randn(2), "sparse": torch.eye(3).to_sparse()}
    model.register_buffer("grown", torch.randn(5), persistent=False)
    own.register_buffer("grown", torch.randn(2), persistent=False)
    kiln.load(saved(fast), original=own)
    assert_close((own.cache, own.grown), (model.cache, model.grown))


def test_a_closure_receives_its_tensors():
    def build():
        weight, layer = torch.randn(4), nn.Linear(4, 4)
        return lambda x: layer(x) * weight

    function = build()
    fast = kiln.compile(function, example_inputs=(torch.randn(2, 4),))
    assert_as_eager(kiln.load(saved(fast), original=build()), torch.randn(3, 4), eager=function)


Affine = collections.namedtuple("Affine", ["scale", "shift"])


def with_tensors_in_fixed_places():
    first, second, third, fourth = (torch.randn(4) for _ in range(4))
    layer = nn.Linear(4, 4)
    layer.affine, layer.add = Affine(torch.randn(4), 2.0), functools.partial(torch.add, torch.randn(4))
    layer.forward = lambda x, a=first, *, b=second: layer.add(nn.Linear.forward(layer, x)) * layer.affine.scale + a * b
    layer.register_forward_pre_hook(lambda module, args: args[0] + third)
    layer.register_forward_hook(lambda module, args, y: y * fourth)
    return nn.Sequential(layer)


def test_tensors_in_hooks_default_arguments_and_immutable_holders_are_restored():
    model, fast = compiled(with_tensors_in_fixed_places)
    assert_as_eager(kiln.load(saved(fast), original=with_tensors_in_fixed_places()), torch.randn(3, 4), eager=model)


def with_a_scale(tensor):
    tensor.scale = torch.rand(4)
    return tensor


HOLDERS = {
    "parameter": (lambda: with_a_scale(nn.Parameter(torch.rand(4))), lambda held, x: x * held * held.scale),
    "tensor": (lambda: with_a_scale(torch.rand(4)), lambda held, x: x * held * held.scale),
    "tensor_in_a_list": (lambda: [with_a_scale(torch.rand(4))], lambda held, x: x * held[0] * held[0].scale),
    "set": (lambda: {torch.rand(4)}, lambda held, x: x * sum(held)),
    "mapping_proxy": (lambda: types.MappingProxyType({"scale": torch.rand(4)}), lambda held, x: x * held["scale"]),
    "method_of_a_tensor": (lambda: torch.rand(4).mul, lambda held, x: held(x)),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_tensors_that_other_tensors_and_rarer_containers_hold_are_restored(kind):
    make, use = HOLDERS[kind]

    class Holding(nn.Module):
        def __init__(self):
            super().__init__()
            self.held = make()

        def forward(self, x):
            return use(self.held, x)

    model, fast = compiled(Holding)
    assert_as_eager(kiln.load(saved(fast), original=Holding()), torch.randn(3, 4), eager=model)


def test_a_given_original_need_not_have_the_saved_models_hooks():
    (model, fast), seen = compiled(models.mlp), [torch.ones(2)]
    model[0].register_forward_hook(lambda module, args, y: seen.append(y))
    with ignoring(kiln.SaveWarning):
        file = saved(fast)
    assert_as_eager(kiln.load(file, original=models.mlp()), torch.randn(3, 4), eager=model)


def test_an_original_that_ties_weights_which_differ_in_the_file_is_refused():
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    own = build()
    own[1].weight = own[0].weight
    with pytest.raises(kiln.Error, match="0.weight and 1.weight are one tensor"):
        kiln.load(saved(compiled(build)[1]), original=own)


def test_a_lazy_original_takes_the_files_sizes():
    model, fast = compiled(lambda: nn.Sequential(nn.Linear(4, 3)))
    with ignoring(kiln.FallbackWarning):
        loaded = kiln.load(saved(fast), original=nn.Sequential(nn.LazyLinear(3)))
        loaded(torch.randn(2, 4))
    assert_as_eager(loaded, torch.randn(2, 4), eager=model)


def test_a_model_that_cannot_be_pickled_still_saves_its_state():
    class Unpicklable(WithExtraState):
        def __getstate__(self):
            raise TypeError("no pickle")

    model, fast = compiled(Unpicklable)
    with one_warning(kiln.SaveWarning, "no pickle"):
        data = saved(fast).read()
    assert kiln.original(kiln.load(io.BytesIO(data), weights_only=False)) is None
    assert_as_eager(kiln.load(io.BytesIO(data), original=Unpicklable()), torch.randn(3, 4), eager=model)


built = []


class Calibration:
    def __init__(self):
        built.append(True)

    def __reduce__(self):
        return Calibration, ()


def test_extra_state_of_a_users_class_is_built_only_from_a_trusted_file():
    model, fast = compiled(WithExtraState)
    model.settings["calibration"] = Calibration()
    file, own = saved(fast), WithExtraState()
    built.clear()
    with pytest.raises(kiln.Error, match=r"(?s)Calibration.*weights_only=False"):
        kiln.load(io.BytesIO(file.getvalue()), original=own)
    assert built == []
    assert_as_eager(kiln.load(file, original=own, weights_only=False), torch.randn(3, 4), eager=model)


def test_what_cannot_be_restored_is_named_and_changes_nothing():
    def build():
        return nn.Sequential(WithExtraState(), WithHooks(), WithPlainTensors())

    model, fast = compiled(build)
    model[0].settings["later"] = 1
    narrower, without_place, on_meta = build(), build(), build()
    narrower[2].bias = nn.Parameter(torch.randn(1))
    del without_place[2].statistics
    on_meta[2].bias = nn.Parameter(torch.empty(4, device="meta"))
    for own, name in ((narrower, r"2\.bias"), (without_place, r"2\.statistics\.mean"), (on_meta, r"2\.bias")):
        before = copy.deepcopy((own[:2], own[2].projection, own[2].weight))
        with pytest.raises(kiln.Error, match=name), ignoring(UserWarning):
            kiln.load(saved(fast), original=own)
        assert (own.training, list(own[0].settings)) == (True, list(before[0][0].settings))
        x = torch.randn(2, 4)
        assert_close((own[:2](x), own[2].projection, own[2].weight), (before[0](x), *before[1:]), rtol=0, atol=0)


def test_extra_state_that_cannot_be_pickled_is_a_warning_and_then_an_error():
    model, fast = compiled(WithExtraState)
    model.settings["lock"] = threading.Lock()
    with one_warning(kiln.SaveWarning, "state_dict()"):
        file = saved(fast)
    with pytest.raises(kiln.Error, match=r"lacks its state_dict\(\).*lock"):
        kiln.load(file, original=WithExtraState())


@pytest.mark.parametrize(("build", "name"), [(WithExtraState, "_extra_state"), (WithPlainTensors, "projection")])
def test_a_file_that_holds_such_state_only_in_its_pickle_is_refused(build, name):
    # A plain pickle has no appendix, like the files of an earlier kiln.
    _, (contents,) = compiled(build)[1].__reduce__()
    with pytest.raises(kiln.Error, match=name):
        kiln.load(saved(contents, torch.save), original=build())


ROUTES = {"alone": dict, "trusted": lambda: {"weights_only": False}, "given": lambda: {"original": models.mlp()}}


@pytest.mark.parametrize("route", ROUTES)
def test_an_option_of_a_load_overrides_the_saved_one_and_leaves_the_others(route):
    model, x = models.mlp().eval(), torch.randn(2, 4)
    file = saved(kiln.compile(model, example_inputs=(x,), winograd=False, max_plans=7, threads=2))
    loaded = kiln.load(file, threads=1, compile_on_call=False, **ROUTES[route]())
    with one_warning(kiln.FallbackWarning, "warm"):
        loaded(x)
    kiln.warm_up(loaded, x)
    assert_as_eager(loaded, x, eager=model)
    options = pickle.loads(pickle.dumps(loaded))._kiln.options()
    assert (options.threads, options.winograd, options.max_plans) == (1, False, 7)


def test_a_wrong_option_of_a_load_is_named():
    file = saved(compiled(models.mlp)[1])
    with pytest.raises(TypeError, match="no option 'thread'"):
        kiln.load(file, thread=1)
    with pytest.raises(ValueError, match="kiln.load: max_plans"):
        kiln.load(file, max_plans=0)
