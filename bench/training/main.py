"""Times one training step with fused AdamW: eager, torch.compile, kiln on the model and kiln on the whole step.

Each engine has a process of its own, and they take turns. It exits with 1 where kiln misses a goal.
"""

import contextlib
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

from ..support import chart, machine, table
from ..support.arguments import Parser
from ..support.process import Process
from .jobs import JOBS

# The lead over the faster peer, with the model compiled and with the whole step compiled.
_GOALS = {"policy": (1.2, 6), "autoencoder": (1.2, 3), "small_cnn": (1.8, 2), "gpt": (1.7, 2), "resnet18": (1.4, 1.6)}
_OURS = ("kiln_model", "kiln_step")
_TITLES = {
    "eager": "eager",
    "inductor": "torch.compile",
    "kiln_model": "kiln, model",
    "kiln_step": "kiln, whole step",
}
_LONGEST_FIRST_STEP = 3
_ROUND_SECONDS = 0.4


def _measure(job: str, engines: list[str], threads: int, rounds: int, logs: Path) -> dict[str, dict[str, float]]:
    command: list[str | Path] = [sys.executable, "-m", "bench.training.worker"]
    environment = dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(logs / "inductor"))
    with contextlib.ExitStack() as stack:
        workers, results = {}, {}
        for engine in engines:
            worker = workers[engine] = stack.enter_context(Process(command, environment, logs / f"{engine}.log"))
            results[engine] = worker.ask("start", job, engine, threads) | {"peak": worker.ask("peak_megabytes")}
        times = [[worker.ask("time", _ROUND_SECONDS) for worker in workers.values()] for _ in range(rounds)]
    for engine, each in zip(engines, zip(*times, strict=True), strict=True):
        results[engine]["step"] = statistics.median(each)
    for engine in _OURS:
        if not math.isclose(results[engine]["loss"], results["eager"]["loss"], rel_tol=0.02):
            raise SystemExit(
                f"{job}: {engine}'s loss is {results[engine]['loss']}, and eager's {results['eager']['loss']}"
            )
    return results


def main(parser: Parser) -> bool:
    parser.add_argument("jobs", nargs="*", choices=[*JOBS], metavar="JOB", help=f"{', '.join(JOBS)} (all)")
    parser.add_argument("--without-inductor", action="store_true", help="spare the minutes that it takes to compile")
    parser.add_threads()
    parser.add_count("--rounds", 7, "turns for each engine")
    parser.add_chart()
    arguments = parser.parse_args()
    section = chart.Section("A training step", f"{machine.cpu_name()}, {arguments.threads} threads, float32")
    peers = ["eager"] if arguments.without_inductor else ["eager", "inductor"]
    logs = Path(tempfile.mkdtemp(prefix="kiln-train-"))

    rows = [["job", *(f"{peer}, ms" for peer in peers), "model", "whole step", "first step, s", "peak, MB", "eager's"]]
    has_failed = False
    for job in arguments.jobs or JOBS:
        results = _measure(job, [*peers, *_OURS], arguments.threads, arguments.rounds, logs)
        section.panels[job] = {_TITLES[engine]: result["step"] * 1e3 for engine, result in results.items()}
        section.draw_into(arguments.chart)
        leads = [min(results[peer]["step"] for peer in peers) / results[ours]["step"] for ours in _OURS]
        first, peak = (max(results[ours][key] for ours in _OURS) for key in ("first", "peak"))
        has_failed |= any(lead < goal for lead, goal in zip(leads, _GOALS[job], strict=True))
        has_failed |= first > _LONGEST_FIRST_STEP or peak > 1.2 * results["eager"]["peak"] + 100
        rows.append(
            [
                job,
                *(table.figure(results[peer]["step"] * 1e3) for peer in peers),
                *(f"{lead:.2f}x (goal {goal})" for lead, goal in zip(leads, _GOALS[job], strict=True)),
                *map(table.figure, (first, peak, results["eager"]["peak"])),
            ]
        )
    print(table.markdown(rows))
    return has_failed
