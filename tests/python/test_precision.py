"""The `precision` option as users meet it: its report, its files and the weights behind it."""

import copy
import functools
import pickle
import platform

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln
from support import compiled_calls, saved

PRECISIONS = ["bfloat16", "int8", "int4"]
save_compact = functools.partial(kiln.save, compact=True)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Sequential(nn.Linear(256, 256)), nn.Linear(256, 32)).eval()


def cnn():
    layers = [nn.Conv2d(3, 32, 3), nn.Conv2d(32, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(128, 128, 3), nn.Conv2d(128, 64, 1)).eval()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(1100, 64), nn.Linear(64, 64), nn.Linear(64, 1100, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.mix(self.table(ids)))


def error_of(result, exact):
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_original_keeps_its_weights_and_a_change_is_packed_again(precision):
    model, x = mlp(), torch.randn(8, 64)
    before = copy.deepcopy(model.state_dict())
    fast = kiln.compile(model, precision=precision)
    fast(x)
    assert_close(fast.state_dict(), before, rtol=0, atol=0)
    fast.load_state_dict(mlp().state_dict())
    with compiled_calls(fast):
        result = fast(x)
    assert torch.equal(result, kiln.compile(copy.deepcopy(model), precision=precision)(x))
    assert 0 < error_of(result, model(x)) < 0.15


def test_the_precision_is_saved_and_a_load_can_change_it():
    model, x = mlp(), torch.randn(8, 64)
    fast = kiln.compile(model, precision="int8", full_precision=["2"])
    result = fast(x)
    for twin in (kiln.load(saved(fast)), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert torch.equal(twin(x), result)
    assert_close(kiln.load(saved(fast), precision=None)(x), model(x))
    plain = kiln.compile(model, example_inputs=(x,))
    assert torch.equal(kiln.load(saved(plain), precision="int8", full_precision="2.0.weight")(x), result)


def test_a_followed_model_takes_the_precision_too():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = mlp(), 0

        def forward(self, x):
            self.calls += 1
            return self.net(x)

    model, x = Counting().eval(), torch.randn(8, 64)
    fast = kiln.compile(model, precision="int8", full_precision=["net.2"])
    results = [fast(x) for _ in range(6)]
    assert kiln.explain(fast).followed_calls > 0
    assert torch.equal(results[-1], kiln.compile(model.net, precision="int8", full_precision=["2"])(x))
    assert {layer.name for layer in kiln.precision_error(fast, x).layers} == {"net.0", "net.3"}


def test_the_report_finds_the_layer_that_costs_most_and_it_can_be_left_out():
    model, x = mlp(), torch.randn(8, 64)
    model[0].bias[::16] = 3000
    model[2][0].weight[:, ::16] = 0
    fast = kiln.compile(model, precision="int8")
    report = kiln.precision_error(fast, x)
    assert report.relative == pytest.approx(error_of(fast(x), model(x)), rel=1e-3)
    assert report.largest == pytest.approx((fast(x) - model(x)).abs().max().item(), rel=1e-3)
    assert (report.layers[0].name, len(report.layers)) == ("2.0", 3)
    assert "  2.0: " in str(report)

    better = kiln.precision_error(kiln.compile(model, precision="int8", full_precision=["2.0"]), x)
    assert better.relative < report.relative / 10
    assert {layer.name for layer in better.layers} == {"0", "3"}


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(64, 64)
        self.register_buffer("state", torch.zeros(2, 64))

    def forward(self, x):
        return self.state.add_(self.mix(x.mul_(2))).clone()


def test_the_report_is_right_for_a_model_that_writes_and_leaves_no_mark():
    fast, x = kiln.compile(Stream().eval(), precision="int8"), torch.ones(2, 64)
    report = kiln.precision_error(fast, x)
    assert 1e-4 < report.relative < 0.012
    assert [layer.name for layer in report.layers] == ["mix"]
    assert (fast.state.abs().max(), x.max()) == (0, 1)


def test_a_loaded_model_with_state_has_its_precision_from_the_first_call():
    x = torch.randn(2, 64)
    fast = kiln.compile(Stream().eval(), precision="int4")
    kiln.warm_up(fast, x.clone())
    loaded = kiln.load(saved(fast))
    for _ in range(3):
        with compiled_calls(loaded):
            assert torch.equal(loaded(x.clone()), fast(x.clone()))


def test_attention_is_exact_where_its_layers_are():
    model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 9, 32)
    fast = kiln.compile(model, precision="int8", full_precision=["self_attn", "linear1", "linear2"])
    with compiled_calls(fast):
        assert_close(fast(x), model(x))


def test_a_compact_file_encodes_what_autocast_casts_and_not_what_aten_runs():
    fast, x = kiln.compile(mlp(), precision="int8"), torch.randn(8, 64)
    with torch.autocast("cpu"):
        fast(x)
        loaded = kiln.load(saved(fast, save_compact))
        assert error_of(loaded(x), fast(x)) < 0.02
    assert loaded.state_dict()["0.weight"].dtype == torch.int32
    projecting = kiln.compile(nn.LSTM(64, 64, proj_size=32).eval(), precision="int4", example_inputs=(x,))
    assert_close(kiln.load(saved(projecting, save_compact))(x), projecting(x))


def test_mistakes_name_their_cause():
    model, x = mlp(), torch.randn(8, 64)
    with pytest.raises(ValueError, match="precision must be one of None, 'bfloat16', 'int8', 'int4', not 'int2'"):
        kiln.compile(model, precision="int2")
    with pytest.raises(kiln.Error, match='full_precision names "head"'):
        kiln.compile(model, precision="int8", full_precision=["head"])
    plain = kiln.compile(model, example_inputs=(x,))
    with pytest.raises(kiln.Error, match='full_precision names "1"'):
        kiln.load(saved(plain), full_precision=["1"])
    with pytest.raises(kiln.Error, match="no lower precision"):
        kiln.precision_error(plain, x)
    with pytest.raises(kiln.Error, match="compiled without one"):
        saved(plain, save_compact)
    narrow = kiln.compile(model, precision="int8", example_inputs=(x,))
    for wanted in ({"original": mlp()}, {"precision": None}, {"full_precision": "0"}):
        with pytest.raises(kiln.Error, match="is compact"):
            kiln.load(saved(narrow, save_compact), **wanted)
    with pytest.raises(kiln.Error, match="is compact"):
        kiln.precision_error(kiln.load(saved(narrow, save_compact)), x)


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.56), ("int8", 0.33), ("int4", 0.33)])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (8, 64)), (cnn, (2, 3, 12, 12))])
def test_a_compact_file_is_small_and_gives_its_wrappers_results(build, shape, precision, share, monkeypatch):
    model = build()
    fast = kiln.compile(model, precision=precision)
    fast(torch.randn(shape))
    file, x = saved(fast, save_compact), torch.randn(shape)
    assert len(file.getvalue()) < share * len(saved(fast).getvalue())
    loaded = kiln.load(file)
    for one in (loaded, kiln.load(saved(loaded)), kiln.load(saved(loaded, save_compact))):
        with compiled_calls(one):
            result = one(x)
        assert kiln.explain(one).aten_ops == {}
        # The wrapper merges a batch norm into its convolution, and without an instruction for bfloat16 it keeps its
        # filters in float32.
        assert error_of(result, fast(x)) <= (0 if build is mlp else 0.006 if precision == "bfloat16" else 1e-5)
    for cpu in ("dotprod" if platform.machine() == "aarch64" else "avx2", "baseline"):
        monkeypatch.setenv("KILN_CPU", cpu)
        assert error_of(kiln.load(saved(loaded))(x), result) < 0.006


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_compact_table_serves_lookups_and_products_at_any_size(precision, dtype):
    model = Tied().eval().to(dtype)
    sizes = ({0: torch.export.Dim("n", min=1, max=99)},)
    fast = kiln.compile(model, precision=precision, example_inputs=(torch.arange(5),), dynamic_shapes=sizes)
    loaded = kiln.load(saved(fast, save_compact))
    assert loaded.head.weight.data_ptr() == loaded.table.weight.data_ptr()
    for count in (1, 7, 60):
        ids = torch.randint(1100, (count,))
        with compiled_calls(loaded):
            result = loaded(ids)
        assert (result.dtype, kiln.explain(loaded).aten_ops) == (dtype, {})
        assert error_of(result, fast(ids)) < 0.02
    with pytest.raises(IndexError):
        loaded(torch.tensor([3, 1100]))


def test_a_compact_matrix_that_is_decoded_in_pieces_gives_the_same():
    x = torch.randn(3, 2048)
    fast = kiln.compile(nn.Linear(2048, 4111).eval(), precision="int8", example_inputs=(x * 2,))
    loaded = kiln.load(saved(fast, save_compact))
    with compiled_calls(loaded):
        assert torch.equal(loaded(x), fast(x))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("build", "shape"), [(mlp, (8, 64)), (cnn, (2, 3, 12, 12))])
def test_a_compact_file_also_runs_op_by_op(build, shape, precision):
    x = torch.randn(shape)
    fast = kiln.compile(build(), precision=precision, example_inputs=(x,))
    loaded = kiln.load(saved(fast, save_compact), compile_on_call=False)
    with pytest.warns(kiln.FallbackWarning, match="op by op"):
        assert error_of(loaded(x), fast(x)) < 0.015
    assert kiln.explain(loaded).fallback_calls == 1


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 5},
        {"group": 0},
        {"group": 32},
        {"size": [65, 64]},
        {"size": [2**40, 2**40]},
        {"size": [64]},
        {"column_dim": 2},
    ],
)
def test_an_encoded_weight_that_is_not_what_its_trace_says_is_refused(change):
    x = torch.randn(1, 64)
    loaded = kiln.load(saved(kiln.compile(nn.Linear(64, 64), precision="int8", example_inputs=(x,)), save_compact))
    loaded(x)
    arguments = {"bits": 8, "group": 64, "size": [64, 64], "column_dim": 0, "channels_last": False, "dtype": x.dtype}
    assert torch.ops.kiln.decode_weight(loaded.weight, **arguments, rows=None).shape == (64, 64)
    with pytest.raises(Exception, match="does not have the layout"):
        torch.ops.kiln.decode_weight(loaded.weight, **arguments | change, rows=None)
