"""Measures kiln and its peers on the same models, inputs and threads, each engine in a process of its own."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path

from . import chart, machine, runner, table, workloads
from .engines import ENGINES
from .process import CPU_CAPS, EngineFailure, cap_environment
from .results import Run
from .settings import BUILD, Settings

_LIMITS_PROGRAM = BUILD / "bench" / "machine_limits"
_CPP_PROGRAM = BUILD / "bench" / "cpp_bench"


def main() -> None:
    arguments = _parse_arguments()
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    if arguments.cpp:
        if not _CPP_PROGRAM.exists():
            sys.exit(f"bench: {_CPP_PROGRAM} is missing; `./dev bench --cpp` builds it")
        os.execle(_CPP_PROGRAM, _CPP_PROGRAM, str(settings.threads), {**os.environ, **cap_environment(settings.cpu)})
    try:
        sys.exit(_prepare(settings, arguments) if arguments.prepare else _measure(settings, arguments))
    except EngineFailure as failure:
        sys.exit(f"bench: the model could not be built: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


def _prepare(settings: Settings, arguments: argparse.Namespace) -> int:
    for workload in arguments.models:
        for engine, result in runner.prepare(settings, workload, arguments.engines, is_timed=False).items():
            if result.failure:
                print(f"{ENGINES[engine].title} failed on {workload}: {result.failure}", flush=True)
    return 0


def _measure(settings: Settings, arguments: argparse.Namespace) -> int:
    run = Run(machine.cpu_name(), settings)
    if not _LIMITS_PROGRAM.exists():
        print("No shares of the machine's limits: `./dev build machine_limits` is needed for them", file=sys.stderr)
    for workload in arguments.models:
        run.workloads.append(runner.measure(settings, workload, arguments.engines))
        if _LIMITS_PROGRAM.exists():
            limits = machine.measure_limits(_LIMITS_PROGRAM, settings.threads, settings.cpu)
            run.limits = limits.best(run.limits or limits)
        # After each workload, so that an interrupted run leaves what it has.
        for path, text in ((arguments.json, run.to_json()), (arguments.chart, chart.svg(run))):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    kiln_results = [measured.engines["kiln"] for measured in run.workloads if "kiln" in measured.engines]
    for measured in run.workloads:
        print(table.details(measured, run.limits), end="\n\n")
        if arguments.profile and "kiln" in measured.engines and measured.engines["kiln"].profile:
            print(measured.engines["kiln"].profile, end="\n\n")
    print(table.LEGEND, *([table.restarts(run)] if kiln_results else []), table.summary(run), sep="\n\n")
    print(f"\nWrote {arguments.json} and {arguments.chart}", file=sys.stderr)
    return int(any(result.failure for result in kiln_results))


def _at_least[Number: (int, float)](least: Number) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        value = type(least)(text)
        if not value >= least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, not {text}")
        return value

    return number


def _path(text: str) -> Path:
    return Path(text).resolve()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev bench", description=__doc__, epilog="It exits with 1 where kiln failed.")
    parser.set_defaults(**vars(Settings()))
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"{', '.join(workloads.WORKLOADS)} (all), or torchvision:NAME")
    add("--engines", metavar="A,B", help=f"some of {', '.join(ENGINES)} (all)")
    add("--threads", type=_at_least(1), metavar="N", help="for every engine (%(default)s)")
    add("--batch-scale", type=_at_least(1), metavar="N", help="multiply each workload's batch")
    add("--cpu", choices=CPU_CAPS, help="cap the instruction set of kiln, eager and TorchScript, and run only those")
    add("--shared-weights", action="store_true", help="put kiln's and eager's weights in shared memory")
    add("--frozen-weights", action="store_true", help="give kiln frozen_weights=True")
    add("--rounds", type=_at_least(2), metavar="N", help="how many turns each engine takes (%(default)s)")
    add("--round-seconds", type=_at_least(0.0), metavar="S", help="how long a turn is timed (%(default)s)")
    add("--profile", action="store_true", help="also print kiln's time in each step")
    add("--json", type=_path, default=BUILD / "bench.json", metavar="FILE", help="the results (build/bench.json)")
    add("--chart", type=_path, default=BUILD / "bench.svg", metavar="FILE", help="the chart (build/bench.svg)")
    add("--cache", type=_path, metavar="DIR", help="for the peers and what they compile (build/bench-cache)")
    add("--fresh", action="store_true", help="have the peers compile again, which measures their cold times")
    add("--prepare", action="store_true", help="only fill the cache, timing nothing, as on a busy machine")
    add("--cpp", action="store_true", help="instead, measure kiln's C++ wrapper against eager LibTorch")
    arguments = parser.parse_args()

    if arguments.cpp and arguments.models:
        parser.error("--cpp has its own models, and takes no MODEL")
    arguments.models = arguments.models or list(workloads.WORKLOADS)
    for name in arguments.models:
        try:
            workloads.find(name)
        except ValueError as error:
            parser.error(str(error))
    if not arguments.cpu and os.environ.get("KILN_CPU") in CPU_CAPS:
        arguments.cpu = os.environ["KILN_CPU"]
    usable = [name for name, engine in ENGINES.items() if engine.obeys_cpu_cap or not arguments.cpu]
    arguments.engines = list(dict.fromkeys(arguments.engines.split(","))) if arguments.engines else usable
    for name in arguments.engines:
        if name not in usable:
            problem = (
                f"{name} cannot be capped to {arguments.cpu}" if name in ENGINES else f"there is no engine {name!r}"
            )
            parser.error(f"{problem}; choose from {', '.join(usable)}")
    return arguments


if __name__ == "__main__":
    main()
