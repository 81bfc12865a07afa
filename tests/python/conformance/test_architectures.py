"""Whole models from torchvision and transformers, with random weights: a few of each, or with `--full` all."""

import pytest
import torch
from agreement import reloaded

import kiln
from support import compiled_calls, ignoring

pytestmark = pytest.mark.usefixtures("no_grad")

CLASSES = 10
SWIN = {"patch_size": [4, 4], "embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4]}
# The smallest member of each family, by the name of its builder, or a smaller one made by `build_classifier`.
IMAGE_SIZES = {
    "alexnet": 95,
    "convnext_tiny": 64,
    "densenet121": 64,
    "efficientnet_b0": 64,
    "efficientnet_v2_s": 64,
    "googlenet": 64,
    "inception_v3": 107,
    "maxvit_t": 64,
    "mnasnet0_5": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "regnet_x_400mf": 64,
    "regnet_y_400mf": 64,
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "shufflenet_v2_x0_5": 64,
    "squeezenet1_1": 63,
    "swin_t": 64,
    "swin_v2_t": 64,
    "vgg11_bn": 64,
    "vit_b_32": 64,
    "wide_resnet50_2": 64,
}

ENCODER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}
TEXT = ENCODER | {"vocab_size": 99}
DECODER = TEXT | {"use_cache": False, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TRANSFORMERS = {
    "albert": TEXT | {"embedding_size": 16},
    "bart": {"vocab_size": 99, "d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "use_cache": False},
    "bert": TEXT,
    "distilbert": {"vocab_size": 99, "dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 80},
    "gpt2": {key: value for key, value in DECODER.items() if key != "intermediate_size"},
    "gpt_neox": DECODER,
    "llama": DECODER | {"num_key_value_heads": 2},
    "mpnet": TEXT,
    "roberta": TEXT,
    "t5": {"vocab_size": 99, "d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "use_cache": False},
    "vit": ENCODER | {"image_size": 32, "patch_size": 8},
}
QUICK = {"mobilenet_v3_small", "shufflenet_v2_x0_5", "swin_t", "bert", "llama"}


@pytest.fixture
def name(request, full):
    if not full and request.param not in QUICK:
        pytest.skip("runs with --full")
    return request.param


def build_classifier(name):
    from torchvision import models

    if name == "swin_t":
        return models.SwinTransformer(**SWIN, window_size=[7, 7], num_classes=CLASSES)
    if name == "maxvit_t":
        blocks = {"block_channels": [16, 32], "block_layers": [1, 1], "head_dim": 8, "stochastic_depth_prob": 0.1}
        return models.MaxVit((64, 64), stem_channels=16, partition_size=4, num_classes=CLASSES, **blocks)
    if name == "vit_b_32":
        return models.VisionTransformer(64, 16, 2, num_heads=4, hidden_dim=48, mlp_dim=80, num_classes=CLASSES)
    options = {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return models.get_model(name, num_classes=CLASSES, **options)


def images(count, size):
    """Each has a tint of its own, since pooling evens out plain noise."""
    return torch.randn(count, 3, size, size) + torch.randn(count, 3, 1, 1)


def enliven(model, *example):
    """A fresh model can give one output whatever its input, and so hide a wrong kernel."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.weight.normal_(std=module.weight[0].numel() ** -0.5)
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    if example:
        model.train()(*example)
    return model.eval()


def assert_agrees_with_eager(model, make_inputs, output_of):
    fast = kiln.compile(model, strict=True)
    traced = output_of(fast(**make_inputs()))
    inputs = make_inputs()
    want = output_of(model(**inputs))
    tolerance = 1e-4 * want.abs().max().item()
    assert (want - traced).abs().max() > 100 * tolerance, "the output hardly depends on the input"
    with compiled_calls(fast):
        got = output_of(fast(**inputs))
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)

    report = kiln.explain(fast)
    assert sum(report.aten_ops.values()) <= 0.1 * sum(report.jit_ops.values()), report
    # A model that branches on its mask has been traced on one side only.
    with ignoring(kiln.SaveWarning):
        assert torch.equal(output_of(reloaded(fast)(**inputs)), got)


@pytest.mark.parametrize("name", IMAGE_SIZES, indirect=True)
def test_a_torchvision_classifier_agrees_with_eager(name):
    size = IMAGE_SIZES[name]
    model = enliven(build_classifier(name), images(8, size))
    assert_agrees_with_eager(model, lambda: {"x": images(2, size)}, lambda logits: logits)


def test_no_torchvision_family_is_left_out():
    from torchvision import models

    def families(names):
        return {models.get_model_builder(name).__module__ for name in names}

    assert families(IMAGE_SIZES) == families(models.list_models(models))


@pytest.mark.parametrize("name", TRANSFORMERS, indirect=True)
def test_a_transformers_model_agrees_with_eager(name):
    from transformers import AutoConfig, AutoModel

    model = enliven(AutoModel.from_config(AutoConfig.for_model(name, **TRANSFORMERS[name])))

    def make_inputs():
        if name == "vit":
            return {"pixel_values": torch.randn(2, 3, 32, 32)}
        lengths = torch.tensor([[19], [torch.randint(5, 19, ())]])
        inputs = {"input_ids": torch.randint(3, 99, (2, 19)), "attention_mask": (torch.arange(19) < lengths).long()}
        return inputs | ({"decoder_input_ids": torch.randint(3, 99, (2, 7))} if model.config.is_encoder_decoder else {})

    assert_agrees_with_eager(model, make_inputs, lambda output: output["last_hidden_state"])
