"""A benchmark's handle on a worker, which is asked and answers in lines of JSON."""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from .settings import SOURCES

_TIMEOUT_SECONDS = 3600
_PR_SET_PDEATHSIG = 1


class EngineFailure(Exception):
    """A worker raised an error, died or hung."""


class Process:
    """It is stopped except while it answers, since thread pools spin after a call and would slow the next engine."""

    def __init__(self, command: list[str | Path], environment: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("w") as errors:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                cwd=SOURCES.parent,
                env=environment,
                process_group=0,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._requests, self._answers = self._child.stdin, self._child.stdout

    @property
    def id(self) -> int:
        return self._child.pid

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


def serve(worker: object) -> None:
    """The worker's side: it calls the methods that its `Process` asks for."""
    # A stopped process would never see its input close.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            answer = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:300]}
        print(json.dumps(answer), file=answers)
