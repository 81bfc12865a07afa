"""Times greedy generation: kiln from Python and from C++, beside eager, CTranslate2 and llama.cpp."""

import argparse
import contextlib
import dataclasses
import os
import statistics
import sys
from pathlib import Path

from ..support import chart, machine, peers, table
from ..support.arguments import Parser
from ..support.process import EngineFailure, Process
from ..support.settings import Settings
from .models import MODELS

NEW_TOKENS = 64
_PEERS = ("ctranslate2", "llama.cpp")
# Eager stays in float32, for scale.
_PRECISIONS = {"ctranslate2": ("", "int8")}
_CACHE = Settings.cache / "generation"
_CPP_WORKER = machine.BUILD / "bench" / "generate_tokens"


@dataclasses.dataclass
class Result:
    # From the engine's file to the first token, in a new process.
    cold: float = 0.0
    # The first whole generation in a new process, without loading.
    first: float = 0.0
    megabytes: float = 0.0
    # By the prompt's length and the number of new tokens.
    seconds: dict[tuple[int, int], list[float]] = dataclasses.field(default_factory=dict)
    tokens: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    def median(self, length: int, count: int = NEW_TOKENS) -> float:
        return statistics.median(self.seconds[length, count])


def main(parser: Parser) -> bool:
    parser.add_argument("models", nargs="*", choices=MODELS, metavar="MODEL", help=f"{', '.join(MODELS)} (all)")
    parser.add_argument("--engines", default="", metavar="A,B", help="run only these beside eager and kiln")
    parser.add_count("--rounds", 5, "how many turns each engine takes")
    parser.add_threads()
    parser.add_precision("bfloat16", "int8", "int4")
    parser.add_count("--prompts", 2, "how many of a model's prompt lengths to time")
    parser.add_chart()
    options = parser.parse_args()
    _CACHE.mkdir(parents=True, exist_ok=True)
    section = chart.Section(
        f"Generating {NEW_TOKENS} tokens in {options.precision or 'float32'}",
        f"{machine.cpu_name()}, {options.threads} threads",
    )
    print(f"{section.title}: {section.conditions}")
    has_failed = False
    for name in options.models or MODELS:
        wanted = {"eager", "kiln", *options.engines.split(",")} if options.engines else MODELS[name].engines
        engines = [
            engine
            for engine in MODELS[name].engines
            if engine in wanted and options.precision in _PRECISIONS.get(engine, (options.precision,))
        ]
        results, step_bytes, bandwidth = _measure(name, engines, options)
        print(f"\n{name}: a token has {step_bytes / 1e6:.0f} MB of float32; memory gives {bandwidth / 1e9:.1f} GB/s\n")
        print(table.markdown(_rows(name, results, step_bytes / bandwidth)), flush=True)
        prompt = MODELS[name].prompts[0]
        section.panels[name] = {one: results[one].median(prompt) * 1e3 if one in results else None for one in engines}
        section.draw_into(options.chart)
        own = [engine for engine in engines if engine.startswith("kiln")]
        has_failed |= any(
            one not in results or not (options.precision or results[one].tokens == results["eager"].tokens)
            for one in own
        )
    return has_failed


def _start(name: str, engine: str, options: argparse.Namespace, *, writes: bool = False) -> Process:
    file = _CACHE / f"{name}-{engine}"
    python = (
        peers.python(_CACHE / "peers", Path(__file__).with_name("peers.txt")) if engine in _PEERS else sys.executable
    )
    command: list[str | Path] = [
        python,
        "-m",
        "bench.generation.worker",
        name,
        engine,
        file,
        str(options.threads),
        options.precision,
    ]
    environment = os.environ | {"OMP_NUM_THREADS": str(options.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    is_cpp = engine == "kiln-c++" and not writes
    return Process([_CPP_WORKER, file] if is_cpp else command, environment, _CACHE / f"{name}-{engine}.log")


def _measure(name: str, engines: list[str], options: argparse.Namespace) -> tuple[dict[str, Result], int, float]:
    """Also gives the bytes that a token reads, and how many a second memory gives."""
    prompts, results, processes, step_bytes = MODELS[name].prompts[: options.prompts], {}, {}, 0
    with contextlib.ExitStack() as stack:
        for engine in engines:
            result = Result()
            try:
                if engine != "kiln":
                    with _start(name, engine, options, writes=True) as writer:
                        step_bytes = writer.ask("write_file")
                with _start(name, engine, options) as process:
                    process.ask("import_libraries")
                    answer = process.ask("time", prompts[0], 1)
                    result.cold = answer["load"] + answer["seconds"]
                process = stack.enter_context(_start(name, engine, options))
                process.ask("import_libraries")
                imports = machine.memory_bytes("VmRSS", process.id)
                result.first = process.ask("time", prompts[0], NEW_TOKENS)["seconds"]
                result.megabytes = (machine.memory_bytes("VmHWM", process.id) - imports) / 1e6
                result.tokens = {length: process.ask("time", length, NEW_TOKENS)["tokens"] for length in prompts}
                results[engine], processes[engine] = result, process
            except EngineFailure as failure:
                print(f"{engine} failed on {name}: {failure}")
        bandwidths = []
        for _ in range(options.rounds):
            for case in ((length, count) for length in prompts for count in (NEW_TOKENS, 1)):
                for engine, process in processes.items():
                    results[engine].seconds.setdefault(case, []).append(process.ask("time", *case)["seconds"])
            bandwidths.append(machine.measure_limits(options.threads, "").read_gb_per_second * 1e9)
    return results, step_bytes, statistics.median(bandwidths)


def _rows(name: str, results: dict[str, Result], least_step: float) -> list[list[str]]:
    heading = ["engine", "prompt", "total ms", "over kiln's", "prompt tokens/s", "new tokens/s", "bandwidth"]
    rows = [[*heading, "as eager", "cold ms", "first ms", "MB"]]
    for length in results["eager"].tokens:
        for engine, result in results.items():
            total, start = result.median(length), result.median(length, 1)
            step = (total - start) / (NEW_TOKENS - 1)
            ratio = total / results["kiln"].median(length) if "kiln" in results else None
            once = (result.cold * 1e3, result.first * 1e3, result.megabytes)
            rows.append(
                [
                    engine,
                    "30 s" if MODELS[name].is_speech else str(length),
                    table.figure(total * 1e3),
                    table.figure(ratio),
                    table.figure(None if MODELS[name].is_speech else length / start),
                    table.figure(1 / step),
                    f"{least_step / step:.0%}",
                    "yes" if result.tokens[length] == results["eager"].tokens[length] else "no",
                    *(table.figure(one if length == MODELS[name].prompts[0] else None) for one in once),
                ]
            )
    return rows
