"""Times programs that do more than compute, which kiln follows. It exits with 1 where one misses its goal."""

import copy
import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import kiln

from .. import workloads
from ..support import table, timing
from ..support.arguments import Parser

_BLOCKS = {"resnet18": "layer2.0.bn1", "minilm": "model.encoder.layer.2.attention.output.dense"}
_ELEMENTS = 256 << 10
_CALLS_FROM_COLD = 500
_FIRST_CALLS = 40

Function = Callable[[Tensor], Tensor]
Row = tuple[str, str, float, float, float]

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())
_log.propagate = False


def _log_and_clip(module: nn.Module, arguments: object, hidden: Tensor) -> Tensor:
    _log.warning("mean %f", hidden.mean().item())
    return torch.from_numpy(np.clip(hidden.numpy(), -100, 100))


def _model_with_effects(name: str) -> Row:
    pure, (given,) = workloads.build(name)
    noisy = copy.deepcopy(pure)
    noisy.get_submodule(_BLOCKS[name]).register_forward_hook(_log_and_clip)
    calls = {"pure": kiln.compile(pure), "followed": kiln.compile(noisy)}
    for call in [*calls.values()] * 8:
        torch.testing.assert_close(call(given), noisy(given), rtol=1e-3, atol=1e-3)
    seconds = timing.take_turns(calls, given, rounds=9, seconds=0.2)
    return f"{name}, a logged item() and NumPy", "the pure model", seconds["followed"], seconds["pure"], 0.85


def _pointwise(middle: Callable[[dict[str, int], Tensor], Tensor]) -> Function:
    state = {"calls": 0}

    def function(x: Tensor) -> Tensor:
        shifted = torch.relu(x * 1.5 + 0.25) - x
        hidden = torch.tanh(shifted) * x
        size = middle(state, hidden).abs() + 1
        return size.sqrt() * 0.5

    return function


def _count(state: dict[str, int], hidden: Tensor) -> Tensor:
    state["calls"] += 1
    return hidden + 1 / state["calls"]


def _log_a_line(state: dict[str, int], hidden: Tensor) -> Tensor:
    _log.warning("halfway")
    return hidden


def _draw_a_gain(state: dict[str, int], hidden: Tensor) -> Tensor:
    return hidden * torch.rand(1).item()


def _from_cold(name: str, middle: Callable[[dict[str, int], Tensor], Tensor]) -> Row:
    given = torch.randn(_ELEMENTS)

    def run(wrap: Callable[[Function], Any]) -> None:
        function = wrap(_pointwise(middle))
        for _ in range(_CALLS_FROM_COLD):
            function(given)

    rounds = [[timing.seconds_of(functools.partial(run, wrap)) for wrap in (kiln.compile, copy.copy)] for _ in range(5)]
    ours, eagers = sorted(rounds, key=lambda pair: pair[0] / pair[1])[len(rounds) // 2]
    return f"pointwise ops with {name}, {_CALLS_FROM_COLD} calls from cold", "eager", ours, eagers, 1.5


def _without_gain() -> Row:
    def function(x: Tensor) -> Tensor:
        for _ in range(20):
            x = x * (1 + x[0].item() * 1e-9)
        return x

    fast, given = kiln.compile(function), torch.randn(64)
    for _ in range(_FIRST_CALLS):
        fast(torch.randn(64))
    seconds = timing.take_turns({"kiln": lambda x: fast(x + 1), "eager": lambda x: function(x + 1)}, given, 9, 0.1)
    return "a value read after every op", "eager", seconds["kiln"], seconds["eager"], 0.95


@torch.no_grad()
def main(parser: Parser) -> bool:
    parser.add_threads()
    torch.set_num_threads(parser.parse_args().threads)
    warnings.simplefilter("ignore", kiln.FallbackWarning)
    timing.keep_freed_memory()
    middles = {"a counter": _count, "a log line": _log_a_line, "a random gain": _draw_a_gain}
    results = [*(_from_cold(*case) for case in middles.items()), *map(_model_with_effects, _BLOCKS), _without_gain()]
    rows = [["program", "against", "kiln, ms", "other, ms", "ratio", "goal"]]
    for name, against, ours, theirs, goal in results:
        rows.append(
            [name, against, table.figure(ours * 1e3), table.figure(theirs * 1e3), f"{theirs / ours:.2f}x", f"{goal}x"]
        )
    print(table.markdown(rows))
    return any(theirs / ours < goal for _, _, ours, theirs, goal in results)
