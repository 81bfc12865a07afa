"""The runner's handle on a worker."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
from typing import Any

from ..support.machine import cap_environment
from ..support.settings import SOURCES, Settings
from . import peers
from .engines import ENGINES

_TIMEOUT_SECONDS = 3600


class EngineFailure(Exception):
    """A worker raised an error, died or hung."""


class Process:
    """It is stopped except while it answers, since thread pools spin after a call and would slow the next engine."""

    def __init__(self, settings: Settings, workload: str, engine: str) -> None:
        try:
            python = peers.python(settings.cache) if ENGINES[engine].is_foreign else sys.executable
        except subprocess.CalledProcessError as error:
            raise EngineFailure("pip could not install it") from error
        settings.engine_folder(workload, engine).mkdir(parents=True, exist_ok=True)
        self._log = settings.engine_folder(workload, engine) / "log.txt"
        job = json.dumps([dataclasses.asdict(settings), workload, engine], default=str)
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [python, "-m", "bench.comparison.worker", job],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=SOURCES.parent,
                env=_environment(settings, workload, engine),
                process_group=0,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._requests, self._answers = self._child.stdin, self._child.stdout

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        with self._child:
            self._signal(signal.SIGKILL)

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> None:
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(json.dumps([method, *arguments]).encode() + b"\n")

    def receive(self) -> Any:
        if not select.select([self._answers], [], [], _TIMEOUT_SECONDS)[0]:
            raise EngineFailure(f"no answer in {_TIMEOUT_SECONDS} s (see {self._log})")
        line = self._answers.readline()
        if not line:
            raise EngineFailure(f"its process ended with status {self._child.wait()} (see {self._log})")
        self._signal(signal.SIGSTOP)
        answer = json.loads(line)
        if "failure" in answer:
            raise EngineFailure(f"{answer['failure']} (see {self._log})")
        return answer["value"]

    def _signal(self, number: signal.Signals) -> None:
        """To its compilers too. Until it has been waited for, its id cannot be another's."""
        if self._child.returncode is None:
            os.killpg(self._child.pid, number)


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
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }
