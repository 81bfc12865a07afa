"""Random programs with effects at random points agree with eager."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln

pytestmark = pytest.mark.usefixtures("no_grad")


class RandomProgram:
    """A seeded list of ops on 4x4 tensors, among which lie effects that depend on the count of calls."""

    OPS = (
        lambda self, a, b: (a + b).tanh(),
        lambda self, a, b: nn.functional.linear(a, self.weight).sin(),
        lambda self, a, b: a.T,
        lambda self, a, b: a.softmax(1),
        lambda self, a, b: (a * self.buffer).clamp(-2, 2),
        lambda self, a, b: torch.cat([a[:1], b[1:]]),
        lambda self, a, b: a.cos().mul_(b).relu_(),
        lambda self, a, b: a.logcumsumexp(0) / 4,
        lambda self, a, b: torch.stack(a.chunk(2)[::-1]).flatten(0, 1),
        lambda self, a, b: a[torch.tensor([3, 0, 0, 1])] - b.data.mean(0),
    )

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.seed, self.calls, self.log = seed, 0, []
        self.weight, self.buffer, self.kept = nn.Parameter(torch.randn(4, 4) / 2), torch.randn(4, 4), torch.zeros(4, 4)

    def __call__(self, x):
        self.calls += 1
        choices = random.Random(self.seed)
        values = [x, x / 2]
        for _ in range(14):
            a, b = choices.choice(values[-2:]), choices.choice(values)
            is_effect = choices.random() < 0.3
            values.append(
                self.effect(choices.randrange(10), a, b) if is_effect else choices.choice(self.OPS)(self, a, b)
            )
            if choices.random() < 0.5:
                del values[1]
        return values[-1] + values[len(values) // 2]

    def history(self):
        return torch.tensor(self.log), self.kept, self.buffer

    def effect(self, which, a, b):
        match which:
            case 0:
                self.log.append(b.sum().item())
            case 1 if self.calls % 3 == 0:
                self.log += b.tolist()[0]
            case 2:
                a, self.kept = a + self.kept, b.cos()
            case 3:
                a = a / self.calls
            case 4:
                a = a.sigmoid() if self.calls % 2 else a.abs()
            case 5:
                self.buffer.mul_(0.5).add_(b.sin())
            case 6:
                self.buffer.numpy()[0, 3] = 1 / self.calls
            case 7:
                a = a + torch.rand(4, 4)
            case 8:
                a = torch.from_numpy(np.tanh(a.numpy()))
            case 9:
                self.kept = a / 2
                if self.calls % 5 == 0:
                    raise LookupError
        return a


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_with_eager_in_results_effects_and_their_order(seed):
    eager, followed = RandomProgram(seed), RandomProgram(seed)
    fast = kiln.compile(followed)

    def result_of(model, x, call):
        torch.manual_seed(call)
        try:
            return model(x)
        except LookupError:
            return None

    for call in range(14):
        x = torch.randn(4, 4)
        assert_close(result_of(fast, x, call), result_of(eager, x, call))
        assert_close(followed.history(), eager.history())
    assert kiln.explain(fast).followed_calls >= 6
