"""Measures kiln and its peers on the same models, inputs and threads. It exits with 1 where kiln failed."""

import argparse
import dataclasses
import sys
from pathlib import Path

from ..support import chart, machine
from ..support.arguments import Parser, at_least
from ..support.machine import BUILD
from ..support.process import EngineFailure
from ..support.settings import Settings
from . import report, runner
from .engines import ENGINES
from .results import Run


def main(parser: Parser) -> int:
    arguments = _parse_arguments(parser)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    try:
        return _prepare(settings, arguments) if arguments.prepare else _measure(settings, arguments)
    except EngineFailure as failure:
        sys.exit(f"bench: the model could not be built: {failure}")


def _prepare(settings: Settings, arguments: argparse.Namespace) -> int:
    for workload in arguments.models:
        for engine, result in runner.prepare(settings, workload, arguments.engines, is_timed=False).items():
            if result.failure:
                print(f"{ENGINES[engine].title} failed on {workload}: {result.failure}", flush=True)
    return 0


def _measure(settings: Settings, arguments: argparse.Namespace) -> int:
    run = Run(machine.cpu_name(), settings)
    if not machine.LIMITS_PROGRAM.exists():
        print("No shares of the machine's limits: `./dev build machine_limits` is needed for them", file=sys.stderr)
    if settings.precision == "bfloat16" and "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        print("This CPU has no bfloat16 instructions, so the engines emulate them", file=sys.stderr)
    section = chart.Section(f"One call in {settings.precision or 'float32'}", run.conditions())
    for workload in arguments.models:
        run.workloads.append(runner.measure(settings, workload, arguments.engines))
        medians = run.workloads[-1].medians()
        section.panels[workload] = {ENGINES[engine].title: medians.get(engine) for engine in arguments.engines}
        if machine.LIMITS_PROGRAM.exists():
            limits = machine.measure_limits(settings.threads, settings.cpu)
            run.limits = limits.best(run.limits or limits)
        # After each workload, so that an interrupted run leaves what it has.
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(run.to_json())
        section.draw_into(arguments.chart)

    kiln_results = [measured.engines["kiln"] for measured in run.workloads if "kiln" in measured.engines]
    for measured in run.workloads:
        print(report.details(measured, run.limits), end="\n\n")
        if arguments.profile and "kiln" in measured.engines and measured.engines["kiln"].profile:
            print(measured.engines["kiln"].profile, end="\n\n")
    print(report.LEGEND, *([report.restarts(run)] if kiln_results else []), report.summary(run), sep="\n\n")
    print(f"\nWrote {arguments.json} and {arguments.chart}", file=sys.stderr)
    return int(any(result.failure for result in kiln_results))


def _path(text: str) -> Path:
    return Path(text).resolve()


def _parse_arguments(parser: Parser) -> argparse.Namespace:
    parser.set_defaults(**vars(Settings()))
    add = parser.add_argument
    parser.add_workloads()
    add("--engines", metavar="A,B", help=f"some of {', '.join(ENGINES)} (all that --cpu and --precision allow)")
    parser.add_threads()
    parser.add_count("--batch-scale", 1, "multiply each workload's batch")
    parser.add_cpu()
    parser.add_precision("bfloat16", "int8")
    add("--shared-weights", action="store_true", help="put kiln's and eager's weights in shared memory")
    add("--frozen-weights", action="store_true", help="give kiln frozen_weights=True")
    parser.add_count("--rounds", Settings.rounds, "how many turns each engine takes", least=2)
    add("--round-seconds", type=at_least(0.0), metavar="S", help="how long a turn is timed (%(default)s)")
    add("--profile", action="store_true", help="also print kiln's time in each step")
    add("--json", type=_path, default=BUILD / "bench.json", metavar="FILE", help="the results (build/bench.json)")
    parser.add_chart()
    add("--cache", type=_path, metavar="DIR", help="for the peers and what they compile (build/bench-cache)")
    add("--fresh", action="store_true", help="have the peers compile again, which measures their cold times")
    add("--prepare", action="store_true", help="only fill the cache, timing nothing, as on a busy machine")
    arguments = parser.parse_args()

    with_precision = [name for name, engine in ENGINES.items() if arguments.precision in engine.precisions]
    usable = [name for name in with_precision if ENGINES[name].obeys_cpu_cap or not arguments.cpu]
    arguments.engines = list(dict.fromkeys(arguments.engines.split(","))) if arguments.engines else usable
    for name in arguments.engines:
        if name not in usable:
            problem = f"there is no engine {name!r}"
            if name in with_precision:
                problem = f"{name} cannot be capped to {arguments.cpu}"
            elif name in ENGINES:
                problem = f"{name} is not measured in {arguments.precision or 'float32'}"
            parser.error(f"{problem}; choose from {', '.join(usable)}")
    return arguments
