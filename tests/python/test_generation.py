"""transformers' `generate()`, and loops that pass a cache by hand."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.testing import assert_close

import kiln
from language_models import DECODERS, ENCODER_DECODERS, OTHERS, cache_in, exactly, prompts, small_model
from support import compiled_calls, ignoring, saved

pytestmark = pytest.mark.usefixtures("no_grad")


def assert_generates_as_eager(fast, inputs, **settings):
    """The scores show an error that the tokens might survive."""
    settings |= {"return_dict_in_generate": True, "output_scores": True}
    outputs = []
    for model in (kiln.original(fast), fast):
        torch.manual_seed(1)
        outputs.append(model.generate(**inputs, **settings))
    assert torch.equal(outputs[1].sequences, outputs[0].sequences)
    assert_close(outputs[1].scores, outputs[0].scores, atol=2e-4, rtol=2e-4)
    return outputs


def assert_only_plans_ran(fast):
    report = kiln.explain(fast)
    assert report.compiled_calls > 0, report
    assert (report.followed_calls, report.fallback_calls) == (0, 0), report


@pytest.mark.parametrize("kind", DECODERS | ENCODER_DECODERS)
def test_every_token_is_a_compiled_call_and_another_prompt_length_compiles_nothing(kind):
    fast = kiln.compile(small_model(kind), strict=True)
    assert_generates_as_eager(fast, prompts(7), **exactly(4))
    compilations = kiln.explain(fast).compilations
    for length, count in ((12, 6), (58, 12), (3, 3)):
        with compiled_calls(fast, count + (kind in ENCODER_DECODERS)):
            assert_generates_as_eager(fast, prompts(length), **exactly(count))
    # Version 5 asks whether a prompt is shorter than the window.
    assert kiln.explain(fast).compilations <= compilations + ("sliding_window" in DECODERS.get(kind, {}))
    assert_only_plans_ran(fast)


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_that_needs_its_own_cache_generates_eagers_tokens_with_compiled_ops(kind):
    fast = kiln.compile(small_model(kind))
    with ignoring(kiln.FallbackWarning):
        for length in (7, 12):
            assert_generates_as_eager(fast, prompts(length), **exactly(12))
    assert kiln.explain(fast).compiled_calls > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "t5"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "top_k": 0, "top_p": 0.7, "num_beams": 2, "suppress_tokens": [5, 6], "min_length": 12},
    ],
    ids=["greedy", "beams", "sampled", "sampled_beams"],
)
def test_each_search_on_padded_batches_gives_eagers_tokens(kind, settings):
    fast = kiln.compile(small_model(kind))
    for lengths in ((6, 9), (11, 4, 8)):
        assert_generates_as_eager(fast, prompts(*lengths, pads_left=kind != "t5"), **exactly(6), **settings)
    assert_only_plans_ran(fast)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_static_cache_runs_compiled(kind):
    fast = kiln.compile(small_model(kind))
    with ignoring(kiln.FallbackWarning):
        for _ in range(2):
            assert_generates_as_eager(fast, prompts(7), **exactly(12), cache_implementation="static")
    assert kiln.explain(fast).compiled_calls >= 18


def test_a_streamer_gets_each_token():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    fast, inputs, streamer = kiln.compile(small_model("llama")), prompts(5), Streamer()
    tokens = fast.generate(**inputs, **exactly(3), streamer=streamer)[0].tolist()
    assert streamer == [tokens[:5], *([one] for one in tokens[5:]), "end"]
    assert_only_plans_ran(fast)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_cache_is_kept_between_turns_and_passes_between_eager_and_compiled(kind):
    model = small_model(kind)
    fast, ids, cache = kiln.compile(model), torch.empty(1, 0, dtype=torch.int64), None
    for length, taker in ((6, fast), (4, fast), (3, model), (7, fast), (40, fast)):
        ids = torch.cat([ids, prompts(length)["input_ids"]], 1)
        settings = {"attention_mask": torch.ones_like(ids), **exactly(4)}
        expected = model.generate(ids, **settings)
        output = taker.generate(ids, **settings, past_key_values=cache, return_dict_in_generate=True)
        ids, cache = output.sequences, cache_in(output)
        assert torch.equal(ids, expected)
        assert type(cache) is transformers.DynamicCache
        assert cache.get_seq_length() == ids.shape[1] - 1
    assert_only_plans_ran(fast)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_a_hand_written_loop_runs_compiled_and_leaves_eagers_cache(kind):
    model = small_model(kind)
    fast, ids = kiln.compile(model), prompts(6, 6)["input_ids"]
    with ignoring(kiln.FallbackWarning):
        fast(torch.ones_like(ids))
        ours, theirs = fast(ids), model(ids)
    for _ in range(70):
        token = theirs.logits[:, -1:].argmax(-1)
        with compiled_calls(fast):
            ours = fast(token, past_key_values=cache_in(ours))
        theirs = model(token, past_key_values=cache_in(theirs))
        assert type(ours) is type(theirs)
        assert list(ours) == list(theirs)
        assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=2e-4)
    for own, other in zip(cache_in(ours).layers, cache_in(theirs).layers, strict=True):
        assert_close((own.keys, own.values), (other.keys, other.values), atol=2e-4, rtol=2e-4)


def test_a_plain_call_that_returns_a_cache_runs_compiled_and_from_a_file():
    model = small_model("llama")
    fast = kiln.compile(model, strict=True)
    fast(**prompts(6, 6))
    fast(**prompts(6, 3))
    for wrapper in (fast, kiln.load(saved(fast))):
        batch = prompts(6, 6)
        with compiled_calls(wrapper):
            ours, theirs = wrapper(**batch), model(**batch)
        assert type(cache_in(ours)) is transformers.DynamicCache
        token = torch.tensor([[5], [6]])
        assert_close(*(model(token, past_key_values=cache_in(one)).logits for one in (ours, theirs)))


def test_caches_that_were_copied_or_cropped_do_not_disturb_each_other():
    model = small_model("llama")
    fast, ids = kiln.compile(model), prompts(9)["input_ids"]

    def assert_continues(cache, earlier, token):
        whole = torch.cat([earlier, torch.tensor([[token]])], 1)
        assert_close(
            fast(whole[:, -1:], past_key_values=cache).logits, model(whole).logits[:, -1:], atol=1e-4, rtol=1e-4
        )
        return whole

    cache = transformers.DynamicCache()
    fast(ids, past_key_values=cache)
    ids = assert_continues(cache, ids, 7)
    twin, keys = copy.deepcopy(cache), cache.layers[0].keys
    values_before = keys.clone()
    cache.crop(-3)
    assert_continues(cache, ids[:, :-3], 8)
    assert_continues(twin, ids, 9)
    assert torch.equal(keys, values_before)
    assert_only_plans_ran(fast)


def test_an_error_is_eagers_and_leaves_the_cache_as_it_was():
    model = small_model("llama")
    fast, ids, cache = kiln.compile(model), prompts(5)["input_ids"], transformers.DynamicCache()
    fast(ids[:, :3], past_key_values=cache)
    fast(ids[:, 3:4], past_key_values=cache)
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.tensor([[1000]]), past_key_values=cache)
    assert cache.get_seq_length() == 4
    assert_close(fast(ids[:, 4:], past_key_values=cache).logits, model(ids).logits[:, 4:], atol=1e-4, rtol=1e-4)


def test_changes_to_the_model_between_generations_are_followed():
    model = small_model("llama")
    fast = kiln.compile(model)
    assert_generates_as_eager(fast, prompts(6), **exactly(4))
    model.load_state_dict(small_model("llama").state_dict())
    assert_generates_as_eager(fast, prompts(6), **exactly(4))
    model.model.layers[0].self_attn.scaling *= 3
    assert_generates_as_eager(fast, prompts(6), **exactly(4))
    model.double()
    assert_generates_as_eager(fast, prompts(6), **exactly(4))
    assert_only_plans_ran(fast)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_hooks_see_exactly_the_calls_that_eager_makes(kind):
    model, seen = small_model(kind), []
    fast, inputs = kiln.compile(model), prompts(6)
    fast.generate(**inputs, **exactly(3))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, output: seen.append(output.shape))
    model.generate(**inputs, **exactly(3))
    expected, seen[:] = seen[:], []
    with ignoring(kiln.FallbackWarning):
        fast.generate(**inputs, **exactly(3))
    assert seen == expected


def test_a_subclass_that_counts_its_calls_counts_as_in_eager():
    class Counting(transformers.LlamaForCausalLM):
        calls = 0

        def forward(self, input_ids, attention_mask=None, **kwargs):
            self.calls += 1
            return super().forward(input_ids, attention_mask, **kwargs)

    fast = kiln.compile(Counting(small_model("llama").config).eval())
    with ignoring(kiln.FallbackWarning):
        assert_generates_as_eager(fast, prompts(6), **exactly(5))
    assert fast.calls == 10


def test_threads_that_generate_together_give_what_they_give_alone():
    model = small_model("llama")
    fast, inputs, start = kiln.compile(model), [prompts(length) for length in (4, 9, 30, 61)], threading.Barrier(4)

    def generate(given):
        start.wait()
        return fast.generate(**given, **exactly(10))

    with ThreadPoolExecutor(4) as pool:
        for given, tokens in zip(inputs, list(pool.map(generate, inputs)), strict=True):
            assert torch.equal(tokens, model.generate(**given, **exactly(10)))
    assert_only_plans_ran(fast)


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("fewest", [1, 3])
def test_top_p_keeps_the_tokens_that_transformers_keeps(top_p, fewest):
    scores = torch.randn(6, 5000) * torch.tensor([[0.1], [1], [3], [8], [30], [2]])
    scores[-1, 40:] = -torch.inf
    expected = transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=fewest)(None, scores)
    assert torch.equal(kiln._C.keep_top_p(scores, top_p, fewest), expected)
