"""What a run measures, and where it keeps what it has exported and compiled."""

import ast
import dataclasses
import hashlib
import importlib.metadata
from pathlib import Path

from . import machine

SOURCES = Path(__file__).resolve().parents[1]
PEER_PACKAGES = SOURCES / "comparison" / "peers.txt"


@dataclasses.dataclass(frozen=True)
class Settings:
    cache: Path = machine.BUILD / "bench-cache"
    threads: int = 2
    batch_scale: int = 1
    # A cap on the instruction set, as KILN_CPU takes it, or "" for none.
    cpu: str = ""
    # As kiln's option, or "" for float32.
    precision: str = ""
    shared_weights: bool = False
    frozen_weights: bool = False
    rounds: int = 7
    round_seconds: float = 0.15
    # Exports and compiles again what the cache already holds.
    fresh: bool = False

    def workload_folder(self, workload: str) -> Path:
        return self.cache / _edition() / f"{workload.replace(':', '-')}-x{self.batch_scale}"

    def engine_folder(self, workload: str, engine: str) -> Path:
        """Inductor builds the number of threads into its code."""
        return self.workload_folder(workload) / f"{engine}-t{self.threads}{self.cpu}{self.precision}"


def _edition() -> str:
    """Changes with the models, the libraries and the CPU, so that no stale artefact is measured."""
    workloads = ast.dump(ast.parse((SOURCES / "workloads.py").read_text()))
    libraries = [importlib.metadata.version(name) for name in ("torch", "torchvision", "timm", "transformers")]
    parts = [workloads, *libraries, PEER_PACKAGES.read_text(), machine.cpu_name()]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:8]
