"""Times a call of a compiled policy_mlp from Python, and from C++."""

import json
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import kiln

from .. import workloads
from ..support.arguments import Parser

ROUNDS = 7
CALLS = 2000


class Empty(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x


def python_microseconds(model: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    times = timeit.repeat("model(x)", globals={"model": model, "x": x}, repeat=25, number=CALLS)
    return statistics.median(times) / CALLS * 1e6


def cpp_microseconds(file: Path) -> float:
    command = ["kiln", "bench", str(file), "--json", "--seconds", "0.2"]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["median_ms"]) * 1e3


@torch.no_grad()
def main(parser: Parser) -> None:
    parser.parse_args()
    model, (x,) = workloads.build("policy_mlp")
    fast = kiln.compile(model, example_inputs=(x,), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "policy_mlp.pt"
        kiln.save(fast, file)
        # The three take turns, so that a change in the machine's speed touches each alike.
        rounds = [
            (python_microseconds(fast, x), cpp_microseconds(file), python_microseconds(Empty(), x))
            for _ in range(ROUNDS)
        ]
    python, cpp, empty = map(statistics.median, zip(*rounds, strict=True))
    print(f"policy_mlp from Python     {python:6.2f} us")
    print(f"policy_mlp from C++        {cpp:6.2f} us")
    print(f"Python's share             {python - cpp:6.2f} us")
    print(f"an empty nn.Module, twice  {2 * empty:6.2f} us")
