"""Trains a compiled CNN, saves it whole in the middle of training, and evaluates it in a spawned process."""

import tempfile
from pathlib import Path

import torch
import torch.multiprocessing
from torch import nn

import kiln


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images).mean((2, 3)))


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    """Dark and bright images, to be told apart."""
    labels = torch.randint(2, (32,))
    return torch.randn(32, 1, 12, 12) + labels.view(-1, 1, 1, 1), labels


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        images, labels = batch()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(rank: int, model: nn.Module) -> None:
    images, labels = batch()
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
    print(f"accuracy in the child: {accuracy:.2f}; compiled calls: {kiln.explain(model).compiled_calls}")


def main() -> None:
    torch.manual_seed(0)
    model = kiln.compile(Net(), example_inputs=(batch()[0],))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    train(model, optimizer, steps=20)

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder) / "checkpoint.pt"
        torch.save((model, optimizer), checkpoint)
        model, optimizer = torch.load(checkpoint, weights_only=False)

    train(model, optimizer, steps=40)
    torch.multiprocessing.spawn(evaluate, args=(model,))


if __name__ == "__main__":
    main()
