"""Small models that other processes can import."""

import torch
from torch import nn

import kiln

SCALE = 2.0


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.25))
        self.head = nn.Linear(4, 5)
        for name in ("shift", "gain", "floor"):
            self.register_buffer(name, torch.rand(5), persistent=False)

    def forward(self, images, temperature=1.0):
        logits = self.head(self.features(images).mean((2, 3)))
        return torch.maximum(logits * self.gain + self.shift, -self.floor) / temperature

    def predict(self, images):
        return self(images).argmax(1)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count.add_(1)
        return x * self.count


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x) if x.sum() > 0 else x.cos()


class DecoratedMethod(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.factor = factor

    @kiln.compile
    def forward(self, x):
        return self.linear(x) * self.factor


@kiln.compile
def decorated(x):
    """Scales a sine."""
    return x.sin() * SCALE


def softened(x):
    return x.tanh() * 3


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def images(count=2):
    return torch.randn(count, 3, 8, 8)
