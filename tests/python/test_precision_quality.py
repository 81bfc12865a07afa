"""What each precision costs with real weights, on real text and photographs."""

import functools
import io
import re
from pydoc_data.topics import topics

import pytest
import torch

import kiln
from support import compiled_calls
from test_hub_models import MINILM, RESNET, SMOLLM2, require

pytestmark = pytest.mark.usefixtures("no_grad")

PROSE = " ".join(f"{topics['objects']} {topics['execmodel']}".replace("*", "").split())


@functools.cache
def smollm2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(require(SMOLLM2), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(PROSE, return_tensors="pt").input_ids[:, :512]
    return model, ids, model(ids, use_cache=False).logits.log_softmax(-1)


@pytest.mark.parametrize(("precision", "limit"), [("bfloat16", 0.001), ("int8", 0.01), ("int4", 0.25)])
def test_smollm2_keeps_its_distribution(precision, limit, record_property):
    model, ids, exact = smollm2()
    fast = kiln.compile(model, precision=precision)
    with compiled_calls(fast):
        lowered = fast(ids, use_cache=False).logits.log_softmax(-1)
    divergence = (exact.exp() * (exact - lowered)).sum(-1).mean().item()
    record_property("figure", divergence)
    assert limit / 100 < divergence < limit


def test_a_compact_smollm2_is_small_and_answers():
    from transformers import AutoTokenizer

    tokenizer, fast = AutoTokenizer.from_pretrained(require(SMOLLM2)), kiln.compile(smollm2()[0], precision="int8")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)["input_ids"]
    fast.generate(torch.tensor([ids[:5]]), max_new_tokens=2)
    file = io.BytesIO()
    kiln.save(fast, file, compact=True)
    assert file.tell() < 160e6
    file.seek(0)
    loaded = kiln.load(file)
    with torch.autocast("cpu"):
        assert "Paris" in tokenizer.decode(loaded.generate(ids, max_new_tokens=12)[0])
    assert kiln.explain(loaded).compiled_calls > 0
    assert kiln.explain(loaded).fallback_calls == 0


@pytest.mark.parametrize(("precision", "least"), [("bfloat16", 0.9999), ("int8", 0.998)])
def test_minilm_keeps_its_embeddings(precision, least, record_property):
    from transformers import AutoModel, AutoTokenizer

    model, sentences = AutoModel.from_pretrained(require(MINILM)), re.split(r"(?<=\.) ", PROSE)[:64]
    batch = AutoTokenizer.from_pretrained(MINILM)(sentences, padding=True, return_tensors="pt")
    fast = kiln.compile(model, precision=precision)
    with compiled_calls(fast):
        pooled = [(one(**batch)[0] * batch.attention_mask[..., None]).sum(1) for one in (fast, model)]
    cosine = torch.cosine_similarity(*(one.double() for one in pooled)).mean().item()
    record_property("figure", cosine)
    assert least < cosine < 1 - 1e-8


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_resnet18_keeps_its_top_class(precision):
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_images

    model = timm.create_model(f"hf_hub:{require(RESNET)}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = [one[:, left : left + 427] for one in load_sample_images().images for left in (0, 70, 140, 210)]
    images = torch.stack([prepare(Image.fromarray(one)) for one in photographs])
    fast = kiln.compile(model, precision=precision)
    with compiled_calls(fast):
        assert torch.equal(fast(images).argmax(1), model(images).argmax(1))
