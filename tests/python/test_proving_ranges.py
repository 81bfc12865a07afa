"""What `torch.export` takes for granted must not reach a result: sizes of 0 and 1, its flags, the example's layout."""

import pytest
import torch
from torch import nn
from torch.compiler import is_compiling
from torch.export import Dim
from torch.testing import assert_close

import kiln
from support import compiled_calls, one_warning, saved

pytestmark = pytest.mark.usefixtures("no_grad")

BATCH = Dim("batch", min=1, max=64)
LENGTH = Dim("length", min=1, max=2000)


def assert_both_serve(fast, eager, calls, **options):
    """The wrapper and its file run these calls compiled."""
    for wrapper in (fast, kiln.load(saved(fast))):
        for call in calls:
            with compiled_calls(wrapper):
                assert_close(wrapper(*call), eager(*call), **options)


def matrices(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


@pytest.fixture
def exports(monkeypatch):
    """Has an item for each export."""
    calls, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: calls.append(None) or export(*args, **kwargs))
    return calls


def test_a_mask_that_one_row_skips_is_skipped_though_the_example_hides_nothing():
    def masked(x, mask):
        return x * mask if x.shape[0] > 1 else x + 0

    sizes = {0: BATCH, 1: LENGTH}
    fast = kiln.compile(masked, example_inputs=(torch.ones(2, 3), torch.ones(2, 3)), dynamic_shapes=(sizes, sizes))
    calls = [(torch.randn(shape), torch.rand(shape)) for shape in [(3, 5), (1, 5), (1, 700), (4, 1), (1, 1)]]
    assert_both_serve(fast, masked, calls)


SPECIAL_CASES = {
    "one long row": lambda x: x * 3 if x.shape[0] == 1 and x.shape[1] > 512 else x * 2,
    "one row of one length": lambda x: x * 3 if x.shape[0] == 1 and x.shape[1] == 513 else x * 2,
    "one element": lambda x: x * 3 if x.numel() == 1 else x * 2,
    "a whole shape": lambda x: x * 3 if x.shape == (1, 2) else x * 2,
    "a truth value": lambda x: x * 3 if x.shape[0] - 1 else x * 2,
    "a real number": lambda x: x * 3 if x.shape[1] / 2 < 1 else x * 2,
    "a minimum": lambda x: x * min(x.shape[0], 2),
    "a slice's size": lambda x: x * x[:2].shape[0],
    "a slice of a product": lambda x: x * x.flatten()[:4].shape[0],
    "a squeezed rank": lambda x: x * x.squeeze().dim(),
    "a transposition's layout": lambda x: x * 3 if x.t().is_contiguous() else x * 2,
}


@pytest.mark.parametrize("name", SPECIAL_CASES)
def test_a_special_case_for_a_size_of_one_holds_at_every_size(name):
    function = SPECIAL_CASES[name]
    fast = kiln.compile(function, example_inputs=torch.zeros(3, 8), dynamic_shapes=({0: BATCH, 1: LENGTH},))
    shapes = [(4, 6), (1, 6), (1, 512), (1, 513), (1, 1500), (2, 513), (5, 1), (1, 1), (1, 2), (1, 3), (2, 1)]
    assert_both_serve(fast, function, matrices(*shapes))


def test_a_size_of_one_whose_case_cannot_be_exported_is_refused_by_a_file_and_traced_with_the_original():
    def looped(x):
        return sum(x[:, column] for column in range(x.shape[1])) if x.shape[0] == 1 else x[:, 0] * 2

    fast = kiln.compile(looped, example_inputs=torch.zeros(3, 8), dynamic_shapes=({0: BATCH, 1: LENGTH},))
    x = torch.randn(1, 300)
    assert_close(fast(x), looped(x))
    with pytest.raises(kiln.InputMismatch, match="holds only where batch != 1"):
        kiln.load(saved(fast))(torch.randn(1, 301))


def test_a_model_that_never_asks_about_its_sizes_is_exported_once_and_run_at_no_larger_size(exports):
    model = nn.Sequential(nn.Conv3d(2, 3, 3, padding=1), nn.MaxPool3d((1, 2, 2)), nn.Flatten(3), nn.Linear(4, 2)).eval()
    example = torch.randn(2, 2, 3, 4, 4)
    with torch.profiler.profile(record_shapes=True) as profile:
        fast = kiln.compile(model, example_inputs=example, dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO},))
    largest = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_convolution"]
    assert max(largest) == list(example.shape)
    assert len(exports) == 1
    assert_both_serve(fast, model, matrices((1, 2, 1, 4, 4), (3, 2, 1, 4, 4), (1, 2, 7, 4, 4), (4, 2, 5, 4, 4)))


def test_many_symbols_need_one_export(exports):
    def attend(query, caches):
        return sum((query @ cache.mT).softmax(-1) @ cache for cache in caches)

    def call(batch, lengths):
        return torch.randn(batch, 1, 4), [torch.randn(batch, length, 4) for length in lengths]

    shapes = ({0: Dim.AUTO}, [{0: Dim.AUTO, 1: Dim.AUTO}] * 12)
    fast = kiln.compile(attend, example_inputs=call(2, [3] * 12), dynamic_shapes=shapes)
    assert len(exports) == 1
    assert_both_serve(fast, attend, [call(1, [1, 4, 2] * 4), call(3, range(2, 14))])


def test_images_shrink_to_one_pixel_within_one_trace(exports):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, 2, 1) for _ in range(3))).eval()
    fast = kiln.compile(model, example_inputs=torch.randn(1, 3, 20, 24), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    assert len(exports) == 1
    assert_both_serve(fast, model, matrices((1, 3, 5, 30), (1, 3, 2, 2), (1, 3, 1, 9)))


def test_an_example_that_shrinks_to_one_frame_does_not_bound_the_frames():
    model = nn.Sequential(*(nn.Conv3d(2, 2, 3, 2, 1) for _ in range(2))).eval()
    fast = kiln.compile(model, example_inputs=torch.randn(1, 2, 4, 5, 5), dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO},))
    assert_both_serve(fast, model, matrices((1, 2, 3, 5, 5), (2, 2, 5, 5, 5), (1, 2, 30, 5, 5)))


def test_more_open_tensors_than_a_trace_has_symbols_share_one():
    def total(parts):
        return sum(part.sum(0) for part in parts)

    fast = kiln.compile(total, example_inputs=(list(torch.randn(70, 3, 2)),), dynamic_shapes=([{0: Dim.AUTO}] * 70,))
    assert_both_serve(fast, total, [([torch.randn(rows, 2) for _ in range(70)],) for rows in (1, 6)])


def _is_compiling():
    return torch.compiler.is_compiling()


@pytest.mark.parametrize(
    "asks", [lambda: torch.compiler.is_compiling(), is_compiling, _is_compiling, torch.compiler.is_exporting]
)
def test_a_clamp_that_export_would_skip_is_kept(asks):
    def clamped(x):
        return x.clamp(-1, 1) if asks() is False else x + 0

    fast = kiln.compile(clamped, example_inputs=torch.zeros(3, 4), dynamic_shapes=({0: BATCH},))
    assert_both_serve(fast, clamped, [(10 * torch.randn(count, 4),) for count in (3, 7, 1)])
    assert not asks()


def test_a_clamp_around_a_transformers_model_is_kept_and_its_mask_needs_no_branch():
    from transformers import BertConfig, BertModel
    from transformers.utils import is_torchdynamo_compiling

    config = BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    bert = BertModel(config).eval()

    def encode(ids, mask, gain):
        hidden = bert(ids, mask).last_hidden_state * gain
        return hidden if is_torchdynamo_compiling() else hidden.clamp(-1, 1)

    ones, sizes = torch.ones(2, 3, dtype=torch.int64), {0: BATCH, 1: Dim("length", max=512)}
    example = (ones, ones.clone(), torch.zeros(()))
    fast = kiln.compile(encode, example_inputs=example, dynamic_shapes=(sizes, sizes, None))
    # transformers 5 treats a length of 1 as a special case.
    assert len([line for line in kiln.explain(fast).signatures if "[batch, 1]" not in line]) == 1
    masks = [torch.ones(3, 5), torch.ones(3, 5).tril(1), torch.ones(1, 4)]
    calls = [(torch.randint(50, mask.shape), mask.long(), torch.tensor(2.0)) for mask in masks]
    assert_both_serve(fast, encode, calls)


def test_a_decoder_with_its_cache_as_tensors_is_not_traced_twice_for_the_vmap_in_its_mask(monkeypatch):
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).eval()

    def step(ids, mask, past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = model(ids, mask, past_key_values=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    def call(batch, length):
        mask = torch.ones(batch, length + 1, dtype=torch.int64).triu()
        mask[:, -1] = 1
        return torch.randint(50, (batch, 1)), mask, [tuple(torch.randn(2, batch, 2, length, 4)) for _ in range(2)]

    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    shapes = ({0: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO}, [[{0: Dim.AUTO, 2: Dim.AUTO}] * 2] * 2)
    fast = kiln.compile(step, example_inputs=call(1, 5), dynamic_shapes=shapes)
    assert_both_serve(fast, step, [call(1, 9), call(3, 4), call(2, 1)])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_leaves_its_padding_as_eager_does():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8)).eval()
    sizes = {0: BATCH, 1: LENGTH}
    example = (torch.randn(2, 5, 8), None, torch.zeros(2, 5, dtype=torch.bool))
    fast = kiln.compile(encoder, example_inputs=example, dynamic_shapes=(sizes, None, sizes))
    ends = torch.arange(6) >= torch.tensor([[6], [2], [4]])
    calls = [(torch.randn(3, 6, 8), None, mask) for mask in (torch.zeros_like(ends), ends, ends.flip(1))]
    assert_both_serve(fast, encoder, calls)


@pytest.mark.parametrize("example_format", [torch.channels_last, torch.contiguous_format])
def test_outputs_have_eagers_strides_whatever_the_examples_layout(example_format):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval()
    example = torch.randn(2, 3, 8, 8).to(memory_format=example_format)
    fast = kiln.compile(model, example_inputs=example, dynamic_shapes=({0: BATCH, 2: Dim.AUTO},))
    contiguous = [torch.randn(3, 3, 9, 8), torch.randn(4, 3, 7, 8)]
    calls = [(x.to(memory_format=form),) for x in contiguous for form in (example_format, torch.contiguous_format)]
    assert_both_serve(fast, model, calls, check_stride=True)
    for x in contiguous:
        for other in (x.to(memory_format=torch.channels_last), x.repeat(1, 1, 1, 2)[..., ::2]):
            with compiled_calls(fast):
                assert_close(fast(other), model(other), check_stride=True)
    assert kiln.explain(fast).compilations == 2


def test_a_call_of_contiguous_that_the_example_did_not_need_still_lays_out_the_result():
    def doubled(x):
        return x.contiguous() * 2, x + 1

    fast = kiln.compile(doubled, example_inputs=torch.randn(3, 4), dynamic_shapes=({0: BATCH},))
    for x in (torch.randn(4, 5).t(), torch.randn(4, 6).t(), torch.randn(7, 4)):
        with compiled_calls(fast):
            assert_close(fast(x), doubled(x), check_stride=True)
    assert kiln.explain(fast).compilations == 2


@pytest.mark.parametrize("lowest", [0, 1])
def test_every_declared_number_of_items_and_bags_works(lowest):
    bag = nn.EmbeddingBag(10, 4).eval()
    shapes = ({0: Dim("items", min=lowest, max=99)}, {0: Dim("bags", min=lowest, max=9)})
    fast = kiln.compile(bag, example_inputs=(torch.arange(6), torch.tensor([0, 2, 4])), dynamic_shapes=shapes)
    sizes = [(1, [0]), (1, [0, 0, 1]), (5, [0]), (7, [0, 3])] + (
        [(0, [0, 0]), (0, [0]), (0, [])] if lowest == 0 else []
    )
    calls = [(torch.randint(10, (items,)), torch.tensor(offsets, dtype=torch.int64)) for items, offsets in sizes]
    assert_both_serve(fast, bag, calls)


ZERO_CASES = {
    "no case": lambda x: nn.functional.gelu(x @ x.mT).softmax(-1).sum(1),
    "a branch": lambda x: x.sum((0, 1)) - 1 if x.shape[0] == 0 else x.sum((0, 1)),
    "a truth value": lambda x: x.sum() if x.numel() else x.sum() + 5,
    "a maximum": lambda x: x.sum(0) / max(x.shape[0], 1),
    "a slice's size": lambda x: x.sum() + x[:1].shape[0],
}


@pytest.mark.parametrize("name", ZERO_CASES)
def test_a_range_that_starts_at_zero_serves_zero(name):
    function, sizes = ZERO_CASES[name], {0: Dim("batch", min=0, max=8), 1: Dim("length", min=0, max=8)}
    fast = kiln.compile(function, example_inputs=torch.randn(2, 3, 4), dynamic_shapes=(sizes,))
    shapes = [(0, 5, 4), (0, 6, 4), (3, 0, 4), (0, 0, 4), (0, 1, 4), (1, 0, 4), (3, 5, 4)]
    assert_both_serve(fast, function, matrices(*shapes))
    assert torch.load(saved(fast))["kiln_format"] == 2


def test_a_range_leaves_out_a_zero_that_the_model_rejects():
    fast = kiln.compile(lambda x: x.amax(0), example_inputs=torch.randn(2, 3), dynamic_shapes=({0: Dim("batch")},))
    assert kiln.explain(fast).signatures == ["(x: float32[batch, 3]), for batch from 1 up"]
    assert torch.load(saved(fast))["kiln_format"] == 1


@pytest.mark.parametrize("returns_it", [False, True])
def test_a_model_may_add_to_and_take_from_its_arguments(returns_it):
    def embed(features, log):
        features["embedding"] = features.pop("tokens").sum(1) * features["scale"]
        log.append(features["embedding"] + 1)
        return features if returns_it else features["embedding"] * 2

    def call(count):
        return {"tokens": torch.arange(count * 4.0).view(count, 4), "scale": torch.full((count,), 0.5)}, []

    example = call(1)
    fast = kiln.compile(
        embed, example_inputs=example, dynamic_shapes=({"tokens": {0: BATCH}, "scale": {0: BATCH}}, None)
    )
    assert_close(example, call(1))
    for wrapper in (fast, kiln.load(saved(fast))):
        for count in (3, 1, 6):
            ours, theirs = call(count), call(count)
            with compiled_calls(wrapper):
                assert_close((wrapper(*ours), ours), (embed(*theirs), theirs))


def flagged(x, return_dict=None, flip=False):
    y = -x if flip and x.shape[0] == 1 else x.sin()
    return {"y": y} if return_dict in (None, True) else (y,)


@pytest.mark.parametrize("extra", [{"return_dict": True}, {"return_dict": False}, {"flip": True}])
def test_a_file_has_the_declared_ranges_for_a_call_with_other_options(extra):
    fast = kiln.compile(flagged, example_inputs=torch.randn(3, 4), dynamic_shapes=({0: BATCH},))
    fast(torch.randn(5, 4), **extra)
    bare = kiln.load(saved(fast))
    for (x,) in matrices((7, 4), (1, 4), (64, 4)):
        with compiled_calls(bare):
            assert_close(bare(x, **extra), flagged(x, **extra))


def test_a_save_says_where_the_ranges_do_not_hold_for_other_options():
    def summed(x, by_row=False):
        return x / len(x) if by_row else x.sin()

    fast = kiln.compile(summed, example_inputs=torch.randn(3, 4), dynamic_shapes=({0: BATCH},))
    fast(torch.randn(5, 4), by_row=True)
    with one_warning(kiln.SaveWarning, "ranges are not saved", "by_row=True"):
        saved(fast)
