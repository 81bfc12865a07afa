"""Real weights from Hugging Face, loaded as a user would load them."""

import functools
import subprocess

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import kiln
from support import BUILD, EXAMPLES, compiled_calls, run_python, saved

pytestmark = pytest.mark.usefixtures("no_grad")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "timm/resnet18.a1_in1k"

# Two batches whose longest sentences have as many tokens, so that one plan serves both.
FIRST = ["The kiln is hot today.", "Clay dries."]
SECOND = ["This film was a great joy.", "Awful."]

assert_agrees = functools.partial(assert_close, atol=2e-4, rtol=1e-4)


def require(name):
    """Skips only where the hub cannot be reached: any other failure to load a model is the test's."""
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached for {name}: {error}")
    return name


def assert_one_plan(fast):
    report = kiln.explain(fast)
    assert (report.compilations, report.fallback_calls) == (1, 0), report
    assert report.jit_ops, report


def test_minilm_agrees_with_eager_with_and_without_padding():
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(require(MINILM)), AutoTokenizer.from_pretrained(MINILM)
    encode = functools.partial(tokenizer, padding="max_length", max_length=8, truncation=True, return_tensors="pt")
    fast = kiln.compile(model, strict=True)
    fast(**encode(FIRST))
    assert_one_plan(fast)
    fast(**encode([FIRST[0] * 2] * 2))
    bare = kiln.load(saved(fast))
    for wrapper in (fast, bare):
        for batch in (encode(SECOND), encode([SECOND[0] * 2, FIRST[0] * 2])):
            with compiled_calls(wrapper):
                output = wrapper(**batch)
            assert type(output) is type(model(**batch))
            assert_agrees(output, model(**batch))


def test_minilm_exported_once_serves_every_batch_with_and_without_padding():
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(require(MINILM)), AutoTokenizer.from_pretrained(MINILM)
    encode = functools.partial(tokenizer, padding=True, return_tensors="pt")
    example, sizes = encode(FIRST[:1]), {0: Dim("batch", max=32), 1: Dim("length", max=512)}
    fast = kiln.compile(model, example_inputs=example, dynamic_shapes=dict.fromkeys(example, sizes), strict=True)
    for wrapper in (fast, kiln.load(saved(fast))):
        for batch in map(encode, (FIRST, SECOND + FIRST, [FIRST[0] * 5] * 3)):
            with compiled_calls(wrapper):
                output = wrapper(**batch)
            assert type(output) is type(model(**batch))
            assert_agrees(output, model(**batch))
        assert_one_plan(wrapper)


def test_sentence_transformers_encode_reaches_one_plan():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(require(MINILM), device="cpu")
    fast = kiln.compile(model, strict=True)
    fast.encode(FIRST)
    assert_agrees(fast.encode(SECOND), model.encode(SECOND))
    # The few ops that `encode` runs around `forward` are followed.
    report = kiln.explain(fast)
    assert (report.traces, report.compiled_calls - report.followed_calls, report.fallback_calls) == (1, 2, 0), report


def test_minilm_saved_for_any_size_serves_sizes_that_it_never_saw():
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(require(MINILM)), AutoTokenizer.from_pretrained(MINILM)
    encode = functools.partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    fast = kiln.compile(model)
    for sentences in (FIRST, ["Clay."]):
        fast(**encode(sentences))
    bare = kiln.load(saved(fast, functools.partial(kiln.save, any_size=True)))
    for batch in map(encode, (SECOND + FIRST, [FIRST[0] * 5] * 3, [FIRST[0] * 200])):
        with compiled_calls(bare):
            assert_agrees(bare(**batch), model(**batch))
    with pytest.raises(kiln.InputMismatch, match="input_ids_1 from 1 to 512"):
        bare(**dict.fromkeys(batch, torch.ones(1, 513, dtype=torch.int64)))


def test_a_sentence_transformer_saved_for_any_size_serves_sizes_that_it_never_saw():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(require(MINILM), device="cpu")
    fast = kiln.compile(model)
    for sentences in (FIRST, ["Clay."]):
        fast.encode(sentences)
    bare = kiln.load(saved(fast, functools.partial(kiln.save, any_size=True)))
    for sentences in (SECOND + FIRST, [FIRST[0] * 5]):
        with compiled_calls(bare):
            features = bare(model.tokenize(sentences))
        assert_agrees(features["sentence_embedding"], model.encode(sentences, convert_to_tensor=True))


def test_a_cpp_program_embeds_token_ids_with_the_file_that_python_saved(tmp_path):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(require(MINILM), device="cpu").encode(FIRST[0], convert_to_tensor=True)
    ids = run_python(EXAMPLES / "embed" / "export.py", "minilm.pt", FIRST[0], cwd=tmp_path).split()
    done = subprocess.run(
        [BUILD / "examples" / "embed", tmp_path / "minilm.pt", *ids], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert_agrees(torch.tensor([float(number) for number in done.stdout.split()]), expected)
    assert "1 compiled call, 0 fallback calls" in done.stderr


def test_resnet_agrees_with_eager():
    import timm

    model = timm.create_model(f"hf_hub:{require(RESNET)}", pretrained=True).eval()
    fast = kiln.compile(model, strict=True)
    fast(torch.randn(1, 3, 224, 224))
    x = torch.randn(1, 3, 224, 224)
    with compiled_calls(fast):
        assert_agrees(fast(x), model(x))
    assert_one_plan(fast)


def test_resnet_gives_eagers_top_five_on_photographs():
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_images

    model = timm.create_model(f"hf_hub:{require(RESNET)}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    fast = kiln.compile(model, strict=True)
    fast(torch.zeros(1, 3, 224, 224))
    for photograph in load_sample_images().images:
        x = prepare(Image.fromarray(photograph)).unsqueeze(0).contiguous()
        with compiled_calls(fast):
            got, want = fast(x), model(x)
        assert torch.equal(got.topk(5).indices, want.topk(5).indices)
        assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max().item())
    assert kiln.explain(fast).aten_ops == {}


def test_gpt2_agrees_with_eager():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(require(GPT2)), AutoTokenizer.from_pretrained(GPT2)
    first, second = (tokenizer(text, return_tensors="pt") for text in ("The clay is very dry", "My dog likes to run"))
    fast = kiln.compile(model, strict=True)
    fast(**first, use_cache=False)
    with compiled_calls(fast):
        assert_agrees(fast(**second, use_cache=False).logits, model(**second, use_cache=False).logits)
    assert_one_plan(fast)


def test_a_pipeline_reaches_one_plan():
    from transformers import AutoModelForSequenceClassification, pipeline

    model = AutoModelForSequenceClassification.from_pretrained(require(SST2))
    fast = kiln.compile(model, strict=True)
    ours, theirs = (pipeline("sentiment-analysis", model=one, tokenizer=SST2, device="cpu") for one in (fast, model))
    # This goes first, as the first pipeline of transformers 5 adds to a table that the model reads.
    [expected] = theirs(SECOND[0])
    ours("This film was a total mess.")
    with compiled_calls(fast):
        [got] = ours(SECOND[0])
    assert got == {"label": "POSITIVE", "score": pytest.approx(expected["score"], abs=1e-5)}
    assert_one_plan(fast)


def test_save_pretrained_writes_the_plain_models_files(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    model = BertForMaskedLM(config).eval()
    fast = kiln.compile(model, strict=True)
    fast(torch.randint(1, 50, (1, 5)))
    assert_one_plan(fast)
    fast.save_pretrained(tmp_path / "compiled")
    model.save_pretrained(tmp_path / "plain")
    compiled, plain = (
        {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()} for folder in ("compiled", "plain")
    )
    assert compiled == plain
    assert type(BertForMaskedLM.from_pretrained(tmp_path / "compiled")) is BertForMaskedLM


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        (SMOLLM2, "AutoModelForCausalLM"),
        (GPT2, "AutoModelForCausalLM"),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    ],
)
def test_generate_gives_eagers_tokens_from_plans_alone(name, loader):
    import transformers

    model = getattr(transformers, loader).from_pretrained(require(name), dtype=torch.float32)
    fast = kiln.compile(model, strict=True)
    for text in ("Translate to German: the clay is very dry.", "My dog likes to"):
        if "Speech" in loader:
            inputs = {"input_features": torch.randn(1, 80, 3000), "language": "en"}
        else:
            inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
        assert torch.equal(fast.generate(**inputs, **settings), model.generate(**inputs, **settings))
    report = kiln.explain(fast)
    assert report.compiled_calls >= 24
    assert (report.followed_calls, report.fallback_calls, report.aten_ops) == (0, 0, {})
    assert report.compilations == (3 if model.config.is_encoder_decoder else 2)


def test_the_chat_example_streams_eagers_reply_from_a_file(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    require(SMOLLM2)
    question = "What is the capital of France?"
    ids = run_python(EXAMPLES / "chat" / "export.py", "model.pt", "tokens.txt", question, cwd=tmp_path).split()
    reply = subprocess.check_output(
        [BUILD / "examples" / "chat", "model.pt", "tokens.txt", *ids], cwd=tmp_path, text=True
    )
    (tmp_path / "model.pt").unlink()
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokens = model.generate(torch.tensor([list(map(int, ids))]), max_new_tokens=200)[0, len(ids) :]
    assert reply == AutoTokenizer.from_pretrained(SMOLLM2).decode(tokens, skip_special_tokens=True) + "\n"
    assert "Paris" in reply
