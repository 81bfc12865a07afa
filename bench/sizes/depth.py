"""Shows how the first call's time and memory grow with a model's depth."""

import io
from collections.abc import Callable

import torch
from torch import nn

import kiln

from ..support import table
from ..support.arguments import Parser
from ..support.machine import in_new_process, memory_bytes
from ..support.settings import Settings
from ..support.timing import seconds_of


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


@torch.no_grad()
def measure(kind: str, depth: int) -> list[float]:
    torch.set_num_threads(Settings.threads)
    x, file = torch.randn(8, 32), io.BytesIO()
    # What a process pays once, such as starting LLVM, would hide the growth.
    kiln.compile(nn.Conv1d(8, 8, 1).eval())(x)
    model = nn.Sequential(*(LAYERS[kind]() for _ in range(depth))).eval()
    fast, peak = kiln.compile(model, strict=True), memory_bytes("VmHWM")
    first_call, megabytes = seconds_of(fast, x), (memory_bytes("VmHWM") - peak) / 1e6
    save = seconds_of(kiln.save, fast, file)
    file.seek(0)
    return [first_call, megabytes, save, seconds_of(lambda: kiln.load(file)(x))]


def main(parser: Parser) -> None:
    parser.add_argument("depths", nargs="*", type=int, default=[200, 2000], metavar="LAYERS", help="(200 and 2000)")
    depths = parser.parse_args().depths
    rows = [["layers", "first call, s", "peak memory, MB", "save, s", "load and call, s"]]
    for kind in LAYERS:
        results = [in_new_process("spawn", measure, kind, depth) for depth in depths]
        rows += [[f"{depth} {kind}", *map(table.figure, one)] for depth, one in zip(depths, results, strict=True)]
        growth = (f"{last / first:.1f}x" if first else "-" for first, last in zip(results[0], results[-1], strict=True))
        rows.append(["growth", *growth])
    print(table.markdown(rows))
