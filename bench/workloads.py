"""The ten models that kiln is measured on: float32, in eval mode, with seeded random weights."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn


class SmallCnn(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(3, 32, 5, padding=2), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()),
            *(nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
        )


class Augment(nn.Module):
    """Brightness, saturation, contrast, a flip and ImageNet's normalisation, on uint8 images."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))

    def grey(self, images: Tensor) -> Tensor:
        return 0.299 * images[:, 0:1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:3]

    def forward(self, images: Tensor) -> Tensor:
        images = (images.float() * (1.1 / 255)).clamp(0, 1)
        images = (0.8 * images + 0.2 * self.grey(images)).clamp(0, 1)
        images = (1.2 * images - 0.2 * self.grey(images).mean(dim=(1, 2, 3), keepdim=True)).clamp(0, 1)
        return (images.flip(-1) - self.mean) / self.deviation


class LstmClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 256, 2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, sequences: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(sequences)[0][:, -1])
        return logits


class LastHiddenState(nn.Module):
    """Gives a Hugging Face model the tensor-to-tensor form that every engine can take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        state: Tensor = self.model(ids).last_hidden_state
        return state


def _mlp(widths: list[int], activation: type[nn.Module]) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


# The model libraries take seconds to import, so each is imported by the workloads that use it.
def _torchvision_model(name: str) -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.get_model(name)
    return model


def _vit_tiny() -> nn.Module:
    import timm

    model: nn.Module = timm.create_model("vit_tiny_patch16_224")
    return model


def _minilm() -> nn.Module:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return LastHiddenState(BertModel(config, add_pooling_layer=False))


def _distilgpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2Model

    return LastHiddenState(GPT2Model(GPT2Config(n_layer=6, use_cache=False)))


@dataclasses.dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    # The input's sizes, the batch first.
    sizes: tuple[int, ...]
    # In the direct form of its products and convolutions, for one call at those sizes; 0 where not counted.
    gflop: float
    # An integer input holds values from 0 up to `limit`.
    dtype: torch.dtype = torch.float32
    limit: int = 0

    def make_input(self, batch_scale: int = 1, seed: int = 1) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        sizes = (self.sizes[0] * batch_scale, *self.sizes[1:])
        if self.dtype.is_floating_point:
            return torch.randn(sizes, generator=generator)
        return torch.randint(self.limit, sizes, generator=generator, dtype=self.dtype)

    def build(self, batch_scale: int = 1) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """The model and its arguments. Their values are the same in every process."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = self.make_model()
            _randomise_zeros(model)
            _set_statistics(model, self)
        return model.eval(), (self.make_input(batch_scale),)


_IMAGE = (1, 3, 224, 224)
WORKLOADS = {
    "policy_mlp": Workload(lambda: _mlp([64, 256, 256, 8], nn.Tanh), (1, 64), 0.000168),
    "autoencoder": Workload(lambda: _mlp([784, 128, 3, 128, 784], nn.ReLU), (32, 784), 0.0129),
    "small_cnn": Workload(SmallCnn, (8, 3, 32, 32), 0.341),
    "augment": Workload(Augment, (16, 3, 224, 224), 0, torch.uint8, 256),
    "lstm": Workload(LstmClassifier, (1, 50, 64), 0.0852),
    "resnet18": Workload(lambda: _torchvision_model("resnet18"), _IMAGE, 3.63),
    "mobilenet_v3": Workload(lambda: _torchvision_model("mobilenet_v3_small"), _IMAGE, 0.113),
    "vit_tiny": Workload(_vit_tiny, _IMAGE, 2.51),
    "minilm": Workload(_minilm, (1, 128), 2.87, torch.int64, 30522),
    "distilgpt2": Workload(_distilgpt2, (1, 64), 5.51, torch.int64, 50257),
}


def find(name: str) -> Workload:
    """One of the ten, or any of torchvision's classifiers, as in "torchvision:resnet50"."""
    if name.startswith("torchvision:"):
        model = name.removeprefix("torchvision:")
        sizes = (1, 3, 299, 299) if model == "inception_v3" else _IMAGE
        return Workload(lambda: _torchvision_model(model), sizes, 0)
    if name not in WORKLOADS:
        raise ValueError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)} or torchvision:NAME")
    return WORKLOADS[name]


def build(name: str, batch_scale: int = 1) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The named workload's model and its arguments, with the batch multiplied by `batch_scale`."""
    return find(name).build(batch_scale)


def _randomise_zeros(model: nn.Module) -> None:
    """A bias or a head that starts at zero would hide a kernel that ignores it."""
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(std=0.02)


def _set_statistics(model: nn.Module, workload: Workload) -> None:
    """With batch norm's initial statistics, a deep network's output hardly depends on its input."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(workload.make_input(batch_scale=4, seed=0))
