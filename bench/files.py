"""Times saving and loading against PyTorch's own, on the state dict: `./dev run python bench/files.py [LAYERS]`."""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

import torch
from torch import nn

import kiln

ROUNDS = 5
LAYERS = 24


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


def cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def synced(save: Callable[[], object]) -> Callable[[], object]:
    def save_and_sync() -> None:
        save()
        os.sync()

    return save_and_sync


def load_opened(load: Callable[[IO[bytes]], object], path: Path) -> object:
    with path.open("rb") as file:
        return load(file)


def main() -> None:
    layers = int(sys.argv[1]) if len(sys.argv) > 1 else LAYERS
    model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(layers)]).eval()
    fast = kiln.compile(model, example_inputs=(torch.zeros(1, 2048),))
    with tempfile.TemporaryDirectory() as folder:
        plain, compiled = Path(folder, "plain.pt"), Path(folder, "kiln.pt")
        saves = (lambda: torch.save(model.state_dict(), plain), lambda: kiln.save(fast, compiled))
        loads = (lambda: torch.load(plain), lambda: kiln.load(compiled))
        opened_loads = (lambda: load_opened(torch.load, plain), lambda: load_opened(kiln.load, compiled))
        # Each row has what is done to the file beforehand, untimed, and then torch's action and kiln's.
        rows: dict[str, tuple[Callable[[Path], object], tuple[Callable[[], object], ...]]] = {
            "save to a new file": (lambda path: path.unlink(missing_ok=True), saves),
            "save, and then sync": (lambda path: path.unlink(missing_ok=True), tuple(map(synced, saves))),
            "save over the last": (Path.exists, saves),
            "load what was just saved": (Path.exists, loads),
            "load from the disk": (evict, loads),
            "load from the page cache": (cache, loads),
            "load from a file object": (cache, opened_loads),
        }
        results = defaultdict(list)
        for _ in range(ROUNDS):
            for name, (prepare, actions) in rows.items():
                for path, action in zip((plain, compiled), actions, strict=True):
                    prepare(path)
                    results[name, path].append(measure(action))
        print(f"{compiled.stat().st_size / 2**20:.0f} MiB in {folder}; medians of {ROUNDS} rounds")

    print(f"{'':26}{'torch ms':>9}{'kiln ms':>9}{'ratio':>7}{'torch +MiB':>12}{'kiln +MiB':>11}")
    for name in rows:
        torch_seconds, torch_peak = map(statistics.median, zip(*results[name, plain], strict=True))
        seconds, peak = map(statistics.median, zip(*results[name, compiled], strict=True))
        times = f"{torch_seconds * 1000:9.0f}{seconds * 1000:9.0f}{seconds / torch_seconds:7.2f}"
        print(f"{name:26}{times}{torch_peak:12.1f}{peak:11.1f}")


if __name__ == "__main__":
    main()
