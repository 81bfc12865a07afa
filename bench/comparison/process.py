"""Starts the worker for one engine and one workload."""

import dataclasses
import json
import os
import sys

from ..support import peers
from ..support.machine import cap_environment
from ..support.process import Process
from ..support.settings import PEER_PACKAGES, Settings
from .engines import ENGINES


def start_worker(settings: Settings, workload: str, engine: str) -> Process:
    python = peers.python(settings.cache / "peers", PEER_PACKAGES) if ENGINES[engine].is_foreign else sys.executable
    folder = settings.engine_folder(workload, engine)
    folder.mkdir(parents=True, exist_ok=True)
    job = json.dumps([dataclasses.asdict(settings), workload, engine], default=str)
    command = [python, "-m", "bench.comparison.worker", job]
    return Process(command, _environment(settings, workload, engine), folder / "log.txt")


def _environment(settings: Settings, workload: str, engine: str) -> dict[str, str]:
    # Inductor keeps its precompiled headers in the temporary folder.
    temporary = settings.cache / "tmp"
    temporary.mkdir(exist_ok=True)
    return {
        **os.environ,
        **cap_environment(settings.cpu),
        "OMP_NUM_THREADS": str(settings.threads),
        "MKL_NUM_THREADS": str(settings.threads),
        "TMPDIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": str(settings.engine_folder(workload, engine) / "inductor"),
        "ORT_DISABLE_TELEMETRY": "1",
        # NNCF's switch for its telemetry.
        "NNCF_CI": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }
