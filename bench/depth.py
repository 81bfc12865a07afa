"""How the first call's time and memory grow with a model's depth: python -m bench.depth [LAYERS...]"""

import concurrent.futures
import io
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import kiln

from . import table
from .settings import Settings


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.relu(self.linear(self.norm(x)))


class Pointwise(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x * 0.9 + 0.1).tanh()


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "linear": lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh()),
    "residual": Residual,
    "pointwise": Pointwise,
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


@torch.no_grad()
def measure(kind: str, depth: int) -> list[float]:
    torch.set_num_threads(Settings.threads)
    x, file = torch.randn(8, 32), io.BytesIO()
    # What a process pays once, such as starting LLVM, would hide the growth.
    kiln.compile(nn.Conv1d(8, 8, 1).eval())(x)
    model = nn.Sequential(*(LAYERS[kind]() for _ in range(depth))).eval()
    fast, memory, start = kiln.compile(model, strict=True), peak_megabytes(), time.perf_counter()
    fast(x)
    first_call, memory = time.perf_counter() - start, peak_megabytes() - memory
    start = time.perf_counter()
    kiln.save(fast, file)
    saved = time.perf_counter()
    file.seek(0)
    kiln.load(file)(x)
    return [first_call, memory, saved - start, time.perf_counter() - saved]


def main() -> None:
    depths = [int(argument) for argument in sys.argv[1:]] or [200, 2000]
    rows = [["layers", "first call, s", "peak memory, MB", "save, s", "load and call, s"]]
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for kind in LAYERS:
            results = [pool.submit(measure, kind, depth).result() for depth in depths]
            rows += [[f"{depth} {kind}", *map(table.figure, one)] for depth, one in zip(depths, results, strict=True)]
            growth = (
                f"{last / first:.1f}x" if first else "-" for first, last in zip(results[0], results[-1], strict=True)
            )
            rows.append(["growth", *growth])
    print(table.markdown(rows))


if __name__ == "__main__":
    main()
