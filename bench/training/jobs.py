"""The five training jobs: a model in training mode, a batch and a loss."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..workloads import WORKLOADS, SmallCnn

_TOKENS = 65


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


class Gpt(nn.Module):
    def __init__(self, width: int = 128, length: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_TOKENS, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, _TOKENS)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits


def _resnet18() -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.resnet18(num_classes=10)
    return model


def _next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _images() -> tuple[Tensor, Tensor]:
    return torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def _rows_to_rebuild() -> tuple[Tensor, Tensor]:
    rows = torch.rand(32, WORKLOADS["autoencoder"].sizes[1])
    return rows, rows.clone()


@dataclasses.dataclass(frozen=True)
class Job:
    make_model: Callable[[], nn.Module]
    make_batch: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor]


JOBS = {
    "policy": Job(
        lambda: nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)),
        lambda: (torch.randn(64, 17), torch.randn(64, 6)),
        functional.mse_loss,
    ),
    "autoencoder": Job(WORKLOADS["autoencoder"].make_model, _rows_to_rebuild, functional.mse_loss),
    "small_cnn": Job(SmallCnn, _images, functional.cross_entropy),
    "gpt": Job(Gpt, lambda: (torch.randint(_TOKENS, (12, 64)), torch.randint(_TOKENS, (12, 64))), _next_token_loss),
    "resnet18": Job(_resnet18, _images, functional.cross_entropy),
}
