"""Recurrent layers at any length, packed sequences, and loops that a model writes out itself."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close

import kiln
from support import assert_as_eager, compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 64, 2, batch_first=True),
    "bidirectional lstm": lambda: nn.LSTM(5, 19, 2, bidirectional=True),
    "gru": lambda: nn.GRU(5, 128, bias=False),
    "bidirectional gru": lambda: nn.GRU(5, 32, 2, bidirectional=True, batch_first=True),
    "tanh": lambda: nn.RNN(5, 1, bidirectional=True),
    "relu": lambda: nn.RNN(5, 64, 2, nonlinearity="relu", batch_first=True).double(),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def sequences(layer, length, batch):
    sizes = (batch, length) if layer.batch_first else (length, batch)
    return torch.randn(*sizes, layer.input_size, dtype=layer.weight_ih_l0.dtype)


def assert_generated(fast, eager, *args):
    with compiled_calls(fast):
        result = fast(*args)
    assert_close(result, eager(*args))
    assert not kiln.explain(fast).aten_ops


def kernels_in(folder):
    return len(list(folder.glob("*.s")))


@each_layer
def test_one_plan_serves_every_length_and_batch_with_the_original_and_from_a_file(make):
    layer = make().eval()
    shapes = ({int(layer.batch_first): Dim("length", max=5000), int(not layer.batch_first): Dim("batch", max=99)},)
    fast = kiln.compile(layer, example_inputs=sequences(layer, 4, 3), dynamic_shapes=shapes)
    for wrapper in (fast, kiln.load(saved(fast))):
        for length, batch in [(4, 3), (2, 2), (7, 13), (301, 2), (3, 70)]:
            assert_generated(wrapper, layer, sequences(layer, length, batch))
        assert kiln.explain(wrapper).compilations == 1
    for length, batch in [(1, 3), (6, 1), (1, 1)]:
        assert_generated(fast, layer, sequences(layer, length, batch))


def test_a_given_state_and_what_surrounds_the_layer_follow_the_length():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.lstm, self.head = nn.Embedding(9, 5), nn.LSTM(5, 32, batch_first=True), nn.Linear(32, 3)

        def forward(self, ids, state):
            outputs, state = self.lstm(self.words(ids), state)
            return self.head(outputs.contiguous().view(-1, 32)), outputs[:, -1], state

    def call(length):
        return torch.randint(9, (2, length)), (torch.randn(1, 2, 32), torch.randn(1, 2, 32))

    model = Tagger().eval()
    fast = kiln.compile(model, example_inputs=call(3), dynamic_shapes=({1: Dim.DYNAMIC}, (None, None)))
    for length in (3, 2, 50):
        assert_generated(fast, model, *call(length))
    assert kiln.explain(fast).compilations == 1


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_projections_has_a_dynamic_length_through_aten():
    lstm = nn.LSTM(5, 8, 2, proj_size=3, bidirectional=True).eval()
    fast = kiln.compile(lstm, example_inputs=sequences(lstm, 4, 2), dynamic_shapes=({0: Dim("length")},))
    for length in (4, 9):
        x = sequences(lstm, length, 2)
        with compiled_calls(fast):
            assert_close(fast(x), lstm(x))
    assert kiln.explain(fast).compilations == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_a_loop_that_is_run_in_several_stretches_carries_its_state_across_them(threads):
    lstm = nn.LSTM(5, 256, bidirectional=True).eval()
    fast = kiln.compile(lstm, threads=threads)
    assert_as_eager(fast, sequences(lstm, 4501, 1))
    assert not kiln.explain(fast).aten_ops


def test_the_program_does_not_grow_with_the_length(tmp_path, monkeypatch):
    gru = nn.GRU(5, 32, 2).eval()

    def steps_for(length):
        monkeypatch.setenv("KILN_DUMP", str(tmp_path / str(length)))
        assert_as_eager(kiln.compile(gru), sequences(gru, length, 1))
        [program] = (tmp_path / str(length)).glob("*.program")
        return program.read_text().count("kernel")

    assert steps_for(30) == steps_for(3000)


def test_weights_may_be_arguments():
    def run(x, *weights):
        return torch.gru(x, x.new_zeros(1, 2, 64), weights, True, 1, 0.0, False, False, False)

    fast = kiln.compile(run)
    for _ in range(2):
        arguments = torch.randn(6, 2, 5), *(weight.detach() for weight in nn.GRU(5, 64).parameters())
        with compiled_calls(fast):
            assert_close(fast(*arguments), run(*arguments))
    assert not kiln.explain(fast).aten_ops


def test_a_streaming_model_writes_the_state_that_its_loop_began_with():
    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(5, 32, 2)
            self.register_buffer("states", torch.zeros(9, 1, 32))

        def forward(self, x):
            outputs, state = self.gru(x, self.states[3:5])
            self.states[3:5] = state
            return outputs

    model = Streaming().eval()
    twin = copy.deepcopy(model)
    fast = kiln.compile(model, example_inputs=torch.randn(6, 1, 5))
    for _ in range(4):
        assert_generated(fast, twin, torch.randn(6, 1, 5))
    assert_close(model.states, twin.states)


def packed(layer, lengths):
    rows = [torch.randn(length, layer.input_size, dtype=layer.weight_ih_l0.dtype) for length in lengths]
    return pack_sequence(rows, enforce_sorted=False)


@each_layer
@pytest.mark.parametrize(
    "batches",
    [
        [[1]],
        [[6, 3, 3], [1, 5, 6], [4, 6, 2]],
        [[9] + [5] * 19, [1, 9] * 8 + [8, 8, 4, 4], [9] * 10 + [5] + [1] * 9],
    ],
    ids=["one row", "one block", "several blocks"],
)
def test_one_plan_serves_all_packed_batches_of_one_size(make, batches):
    layer = make().eval()
    fast = kiln.compile(layer)
    for lengths in batches:
        assert_generated(fast, layer, packed(layer, lengths))
    assert kiln.explain(fast).compilations == 1


def test_one_plan_serves_packed_batches_of_any_size():
    weights = [weight.detach() for weight in nn.LSTM(5, 32, 2, bidirectional=True).parameters()]

    def run(data, batch_sizes, hidden, cell):
        return torch.lstm(data, batch_sizes, (hidden, cell), weights, True, 2, 0.0, False, True)

    def call(lengths):
        batch = pack_sequence([torch.randn(length, 5) for length in lengths], enforce_sorted=False)
        return batch.data, batch.batch_sizes, *torch.randn(2, 4, len(lengths), 32).unbind()

    shapes = ({0: Dim("rows")}, {0: Dim("steps")}, {1: Dim("batch")}, {1: Dim("batch")})
    example = [tensor.clone() for tensor in call([4, 2, 3])]
    fast = kiln.compile(run, example_inputs=tuple(example), dynamic_shapes=shapes)
    for lengths in ([4, 2, 3], [2, 1], [70, 1, 1, 33, 2, 9, 9, 70], [3] * 13, list(range(1, 100))):
        assert_generated(fast, run, *(tensor.clone() for tensor in call(lengths)))
    assert kiln.explain(fast).compilations == 1


@pytest.mark.parametrize("packs_by_itself", [False, True])
def test_packed_batches_of_new_sizes_come_to_share_a_plan_with_nothing_declared(packs_by_itself):
    lstm = nn.LSTM(5, 64, bidirectional=True).eval()

    def pack(x, lengths):
        return pack_padded_sequence(x, lengths, enforce_sorted=False)

    model = (lambda x, lengths: lstm(pack(x, lengths))) if packs_by_itself else lstm
    fast = kiln.compile(model)

    def call_with(longest):
        arguments = torch.randn(60, 8, 5), torch.tensor([3, longest, 1, 4, longest // 2, 2, 2, longest - 1])
        arguments = arguments if packs_by_itself else (pack(*arguments),)
        assert_close(fast(*arguments), model(*arguments))

    for longest in range(10, 40):
        call_with(longest)
    before = kiln.explain(fast)
    with compiled_calls(fast, 20):
        for longest in range(40, 60):
            call_with(longest)
    after = kiln.explain(fast)
    assert (after.compilations, after.aten_ops.get("aten::lstm")) == (
        before.compilations,
        before.aten_ops.get("aten::lstm"),
    )


def test_a_model_may_pack_and_pad_by_itself():
    gru = nn.GRU(5, 32, bidirectional=True, batch_first=True).eval()

    def run(x, lengths):
        outputs, state = gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return *pad_packed_sequence(outputs, batch_first=True), state

    fast = kiln.compile(run)
    for lengths in ([7, 2, 4], [3, 7, 3], [1, 1, 2], [7, 7, 7]):
        arguments = torch.randn(3, 7, 5), torch.tensor(lengths)
        assert_close(fast(*arguments), run(*arguments))
    report = kiln.explain(fast)
    assert report.compiled_calls == 4, report
    assert "aten::gru" in report.jit_ops.keys() - report.aten_ops.keys()


@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("odd", [[3, 1, 2], [3, 2, 0], [3, 1, 1], [3, 3, 3], [3, 4, -1], [3, 2, 2**40]])
def test_batch_sizes_that_do_not_describe_the_rows_give_what_eager_gives(odd, comes_first, followed):
    gru, calls = nn.GRU(5, 32).eval(), []

    def pure(data, batch_sizes):
        outputs, state = gru(PackedSequence(data, batch_sizes))
        return outputs.data * 2, state

    def catching(data, batch_sizes):
        calls.append(len(calls))
        try:
            return pure(data, batch_sizes)
        except (RuntimeError, IndexError):
            return data + 1

    def outcome(model, *arguments):
        try:
            return model(*arguments)
        except (RuntimeError, IndexError):
            return None

    eager = catching if followed else pure
    fast = kiln.compile(eager)
    with ignoring(kiln.FallbackWarning):
        for batch_sizes in [odd] * 4 * comes_first + [[3, 2, 1]] * 6 + [odd, [3, 2, 1]]:
            arguments = torch.randn(6, 5), torch.tensor(batch_sizes)
            assert_close(outcome(fast, *arguments), outcome(eager, *arguments))
    report = kiln.explain(fast)
    assert comes_first or "aten::gru" in report.jit_ops, report
    assert not followed or report.followed_calls > 0, report


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8])
def test_steps_that_differ_only_in_their_scalars_share_kernels(dtype, tmp_path, monkeypatch):
    def run(x):
        for step in range(60):
            x = x + (step - 30) if not dtype.is_floating_point else x * (1 - step / 700) + (step - 30) / 7
            x = torch.cat([x[3:], x[:3]])
        return x

    monkeypatch.setenv("KILN_DUMP", str(tmp_path))
    fast = kiln.compile(run)
    for _ in range(2):
        assert_generated(fast, run, (torch.randn(37) * 9).to(dtype))
    assert 0 < kernels_in(tmp_path) < 10
