"""Times saving and loading against torch.save and torch.load of the state dict."""

import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

import torch
from torch import nn

import kiln

from ..support import table
from ..support.arguments import Parser
from ..support.machine import memory_bytes
from ..support.timing import seconds_of


def measure(action: Callable[[], object]) -> tuple[float, float]:
    """The seconds that it takes, and the most memory that it adds, in MiB."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_bytes("VmRSS")
    return seconds_of(action), (memory_bytes("VmHWM") - before) / 2**20


def cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def torch_save_and_fsync(model: nn.Module, path: Path) -> None:
    """kiln.save waits for the disk by itself."""
    torch.save(model.state_dict(), path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def load_opened(load: Callable[[IO[bytes]], object], path: Path) -> object:
    with path.open("rb") as file:
        return load(file)


def main(parser: Parser) -> None:
    parser.add_argument("layers", nargs="?", type=int, default=24, metavar="LAYERS", help="of 16 MiB each (24)")
    parser.add_count("--rounds", 5, "how many turns each takes")
    arguments = parser.parse_args()
    model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(arguments.layers)]).eval()
    fast = kiln.compile(model, example_inputs=(torch.zeros(1, 2048),))
    with tempfile.TemporaryDirectory() as folder:
        plain, compiled = Path(folder, "plain.pt"), Path(folder, "kiln.pt")
        saves = (lambda: torch.save(model.state_dict(), plain), lambda: kiln.save(fast, compiled))
        synced_saves = (lambda: torch_save_and_fsync(model, plain), saves[1])
        loads = (lambda: torch.load(plain), lambda: kiln.load(compiled))
        opened_loads = (lambda: load_opened(torch.load, plain), lambda: load_opened(kiln.load, compiled))
        # Each row has what is done to the file beforehand, untimed, and then torch's action and kiln's.
        rows: dict[str, tuple[Callable[[Path], object], tuple[Callable[[], object], ...]]] = {
            "save to a new file": (lambda path: path.unlink(missing_ok=True), saves),
            "save, and wait for the disk": (lambda path: path.unlink(missing_ok=True), synced_saves),
            "save over the last": (Path.exists, saves),
            "load what was just saved": (Path.exists, loads),
            "load from the disk": (evict, loads),
            "load from the page cache": (cache, loads),
            "load from a file object": (cache, opened_loads),
        }
        results = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, (prepare, actions) in rows.items():
                for path, action in zip((plain, compiled), actions, strict=True):
                    prepare(path)
                    results[name, path].append(measure(action))
        print(f"{compiled.stat().st_size / 2**20:.0f} MiB in {folder}; medians of {arguments.rounds} rounds")

    lines = [["", "torch, ms", "kiln, ms", "ratio", "torch, +MiB", "kiln, +MiB"]]
    for name in rows:
        torch_seconds, torch_peak = map(statistics.median, zip(*results[name, plain], strict=True))
        seconds, peak = map(statistics.median, zip(*results[name, compiled], strict=True))
        figures = (torch_seconds * 1000, seconds * 1000, seconds / torch_seconds, torch_peak, peak)
        lines.append([name, *map(table.figure, figures)])
    print(table.markdown(lines))
