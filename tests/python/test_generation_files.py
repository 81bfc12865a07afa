"""Generating from a file, without the model's code."""

import pytest
import torch

import kiln
from language_models import VOCABULARY, exactly, prompts, small_model
from support import one_warning, run_script, saved


def after_generating(model):
    fast = kiln.compile(model)
    fast.generate(**prompts(4), max_new_tokens=2)
    return fast


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = small_model("llama")
    return model, kiln.load(saved(after_generating(model)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "t5", "bart"])
def test_a_file_generates_eagers_tokens_for_any_prompt(kind):
    model = small_model(kind)
    bare = kiln.load(saved(kiln.load(saved(after_generating(model)))))
    assert kiln.original(bare) is None
    for lengths in ((1,), (2,), (16,), (63,), (100,), (5, 11, 8)):
        inputs = prompts(*lengths, pads_left=not model.config.is_encoder_decoder)
        assert torch.equal(bare.generate(**inputs, **exactly(9)), model.generate(**inputs, **exactly(9)))
    report = kiln.explain(bare)
    assert report.compiled_calls > 8 * 9
    assert report.fallback_calls == 0
    assert report.compilations <= 4, report


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 10},
        {"do_sample": True, "top_k": 0, "top_p": 0.8},
        {"repetition_penalty": 1.7},
        {"eos_token_id": list(range(10, 40))},
        {"max_new_tokens": None, "max_length": 11},
    ],
    ids=str,
)
def test_each_option_gives_eagers_tokens_for_the_same_seed(llama, settings):
    inputs, tokens = prompts(6), []
    for model in llama:
        torch.manual_seed(3)
        tokens.append(model.generate(**inputs, **{"max_new_tokens": 30} | settings))
    assert torch.equal(*tokens)


def test_the_saved_configuration_decides_where_a_reply_stops_and_how_it_is_sampled():
    model, inputs, tokens = small_model("llama"), prompts(6, 6), []
    model.generation_config.update(eos_token_id=list(range(10, 30)), max_new_tokens=50)
    assert torch.equal(kiln.load(saved(after_generating(model))).generate(**inputs), model.generate(**inputs))
    model.generation_config.update(do_sample=True, temperature=0.5, top_p=0.8, eos_token_id=2)
    for one in (kiln.load(saved(after_generating(model))), model):
        torch.manual_seed(3)
        tokens.append(one.generate(inputs["input_ids"][:1]))
    assert torch.equal(*tokens)


@pytest.mark.parametrize(
    ("ids", "settings", "error", "message"),
    [
        ([[]], {}, kiln.Error, "it is empty"),
        ([[3] * 201], {}, kiln.Error, "too long. It has 201 tokens, but the model reads at most 200"),
        ([[3, VOCABULARY]], {}, kiln.Error, f"the id {VOCABULARY} at position 1 .* outside the vocabulary"),
        ([[-1]], {}, kiln.Error, "the id -1"),
        ([[0.5]], {}, TypeError, "takes token ids"),
        ([[3]], {"num_beams": 2}, TypeError, "no option num_beams=2"),
        ([[3]], {"do_sample": True, "temperature": 0.0}, kiln.Error, "temperature must be positive"),
        ([[3]], {"max_new_tokens": 0}, kiln.Error, "max_new_tokens must be positive"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(llama, ids, settings, error, message):
    with pytest.raises(error, match=message):
        llama[1].generate(torch.tensor(ids), **settings)


def test_a_reply_ends_where_the_context_does(llama):
    model, bare = llama
    inputs = prompts(195)
    assert torch.equal(bare.generate(**inputs, **exactly(50)), model.generate(**inputs, **exactly(6)))


def test_it_needs_no_transformers(llama, tmp_path):
    model, bare = llama
    kiln.save(bare, tmp_path / "model.pt")
    script = """
        import sys
        sys.modules["transformers"] = None
        import kiln
        print(kiln.load("model.pt").generate([[5, 6, 7]], max_new_tokens=8).tolist())
    """
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8)
    assert run_script(script, cwd=tmp_path).strip() == str(expected.tolist())


def test_a_model_that_was_loaded_with_its_original_still_generates_after_another_save(llama):
    model, bare = llama
    again = kiln.load(saved(kiln.load(saved(bare), original=small_model("llama"))))
    inputs = prompts(7)
    assert torch.equal(again.generate(**inputs, **exactly(5)), model.generate(**inputs, **exactly(5)))


def test_a_file_that_cannot_generate_as_the_model_does_says_so():
    model = small_model("llama")
    model.generation_config.no_repeat_ngram_size = 2
    fast = after_generating(model)
    with one_warning(kiln.SaveWarning, "generates only with its original", "no_repeat_ngram_size"):
        file = saved(fast)
    with pytest.raises(kiln.Error, match="was not saved for generation"):
        kiln.load(file).generate([[3]])
