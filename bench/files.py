"""Times saving and loading against PyTorch's own, on the state dict: `./dev run python bench/files.py`."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import kiln

ROUNDS = 5


def status_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def measure(action: Callable[[], object]) -> tuple[float, float]:
    """The seconds that it takes, and the most memory that it adds, in MiB."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_megabytes("VmRSS")
    start = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - start
    del result
    return seconds, status_megabytes("VmHWM") - before


def main() -> None:
    model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(24)]).eval()
    fast = kiln.compile(model, example_inputs=(torch.zeros(1, 2048),))
    with tempfile.TemporaryDirectory() as folder:
        plain, compiled = Path(folder, "plain.pt"), Path(folder, "kiln.pt")

        def save_and_sync() -> None:
            torch.save(model.state_dict(), plain)
            with plain.open("rb") as file:
                os.fsync(file.fileno())

        actions: dict[str, Callable[[], object]] = {
            "torch.save": lambda: torch.save(model.state_dict(), plain),
            "torch.save, then fsync": save_and_sync,
            "kiln.save": lambda: kiln.save(fast, compiled),
            "torch.load": lambda: torch.load(plain),
            "kiln.load": lambda: kiln.load(compiled),
        }
        rounds = [{name: measure(action) for name, action in actions.items()} for _ in range(ROUNDS)]
        print(f"{compiled.stat().st_size / 2**20:.0f} MiB in {folder}; the median time of {ROUNDS} rounds")
    for name in actions:
        seconds = statistics.median(results[name][0] for results in rounds)
        megabytes = max(results[name][1] for results in rounds)
        print(f"{name:24} {seconds * 1000:6.0f} ms {megabytes:6.1f} MiB more at its peak")


if __name__ == "__main__":
    main()
