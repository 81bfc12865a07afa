"""Takes one workload through its engines: export, start, check against eager, then timed rounds in turn."""

import contextlib
import fcntl
import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..support.process import EngineFailure, Process
from ..support.settings import Settings
from .engines import ENGINES
from .process import start_worker
from .reference import Reference
from .results import EngineResult, WorkloadResult


def prepare(settings: Settings, workload: str, engines: Sequence[str], is_timed: bool) -> dict[str, EngineResult]:
    """Fills the cache. The results hold the cold times and the failures."""
    reference = Reference(settings.workload_folder(workload))
    with _locked(reference.folder):
        if not reference.exists():
            _say(f"{workload}: building the model")
            with start_worker(settings, workload, "eager") as process:
                process.ask("write_reference")
    results = {engine: EngineResult() for engine in engines}
    for engine, result in results.items():
        if ENGINES[engine].is_cached:
            try:
                _prepare_artefact(settings, workload, engine, result, is_timed)
            except EngineFailure as failure:
                result.failure = str(failure)
    return results


def measure(settings: Settings, workload: str, engines: Sequence[str]) -> WorkloadResult:
    results = prepare(settings, workload, engines, is_timed=True)
    _say(f"{workload}: measuring")
    processes: dict[str, Process] = {}

    def take_turns(step: Callable[[str], object], first: int = 0) -> None:
        for engine in (*engines[first:], *engines[:first]):
            if results[engine].failure is None:
                try:
                    step(engine)
                except EngineFailure as failure:
                    results[engine].failure = str(failure)
                    if engine in processes:
                        processes[engine].close()

    def launch(engine: str) -> None:
        processes[engine] = stack.enter_context(start_worker(settings, workload, engine))
        processes[engine].send("import_libraries", not ENGINES[engine].is_cached)

    def await_imports(engine: str) -> None:
        results[engine].version = processes[engine].receive()

    with contextlib.ExitStack() as stack:
        take_turns(launch)
        take_turns(await_imports)
        take_turns(lambda engine: _start(processes[engine], engine, results[engine]))
        for index in range(settings.rounds):
            first = index % len(engines)
            take_turns(lambda engine: results[engine].round_ms.append(processes[engine].ask("time_round")), first)
        take_turns(lambda engine: vars(results[engine]).update(processes[engine].ask("finish")))
    take_turns(lambda engine: _restart_kiln(settings, workload, results[engine]) if engine == "kiln" else None)
    return WorkloadResult(workload, Reference(settings.workload_folder(workload)).facts(), results)


def _prepare_artefact(settings: Settings, workload: str, engine: str, result: EngineResult, is_timed: bool) -> None:
    folder = settings.engine_folder(workload, engine)
    record = folder / "cold_seconds.json"
    with _locked(folder):
        if record.exists() and not settings.fresh:
            result.cold_seconds, result.cold_is_from_earlier_run = json.loads(record.read_text()), True
            return
        _say(f"{workload}: compiling for {ENGINES[engine].title}, which later runs skip")
        shutil.rmtree(folder, ignore_errors=True)
        with start_worker(settings, workload, engine) as process:
            process.ask("import_libraries", True)
            seconds = process.ask("compile")
        result.cold_seconds = seconds if is_timed else None
        record.write_text(json.dumps(result.cold_seconds))


def _start(process: Process, engine: str, result: EngineResult) -> None:
    if ENGINES[engine].is_cached:
        result.restart_seconds = process.ask("load")
    else:
        result.cold_seconds = process.ask("compile")
    result.peak_memory_mb = process.ask("settle")
    result.error = process.ask("check")


def _restart_kiln(settings: Settings, workload: str, result: EngineResult) -> None:
    """kiln is timed as `kiln.compile` gives it, guards and all, so the file that it saved needs another process."""
    with start_worker(settings, workload, "kiln") as process:
        process.ask("import_libraries", False)
        result.restart_seconds = process.ask("load")
        result.restart_phases = process.ask("compile_seconds")
        process.ask("check")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Runs may share a cache."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(folder.name + ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)
