"""Checks kiln against eager under other conditions than the main benchmark's, and checks its memory.

Run it as `./dev run python -m bench.bounds [MODEL...]`. It exits with 1 where a bound is missed.
"""

import argparse
import copy
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import kiln

from . import machine, runner, table, timing, workloads
from .process import Process, cap_environment
from .reference import TOLERANCE, Reference
from .settings import Settings

_ROUND_SECONDS = 0.06
# What counts as full speed, given the noise of a short run.
_NEARLY_AS_FAST = 0.9
_LEAST_GENERATED = 0.95
# The others' calls are too short for that bound: the way in from Python is a large part of them.
_MOSTLY_GENERATED = ("small_cnn", "augment", "resnet18", "mobilenet_v3", "vit_tiny", "minilm", "distilgpt2")
_SPARE_MB = 100


class Cell(NamedTuple):
    text: str
    holds: bool


Row = dict[str, Cell]


def _ratio(value: float, least: float = 1.0) -> Cell:
    return Cell(f"{value:.2f}x", value >= least)


def _compiled(model: torch.nn.Module, x: torch.Tensor, frozen_weights: bool = False) -> Any:
    """It is traced on other values than it is then checked and timed with."""
    fast = kiln.compile(model, strict=True, frozen_weights=frozen_weights)
    fast(x.flip(-1).contiguous())
    expected = model(x)
    if not (fast(x) - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise ValueError("kiln's output differs from eager's")
    return fast


def _against_eager(model: torch.nn.Module, x: torch.Tensor, rounds: int, threads: int = Settings.threads) -> Cell:
    torch.set_num_threads(threads)
    seconds = timing.take_turns({"kiln": _compiled(model, x), "eager": model}, x, rounds, _ROUND_SECONDS)
    return _ratio(seconds["eager"] / seconds["kiln"])


def _bytes_beyond_output(fast: Any, x: torch.Tensor) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        output = fast(x)
    events = profile.kineto_results.events()
    allocated = sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")
    return int(allocated - output.untyped_storage().nbytes())


@torch.no_grad()
def _uncapped(name: str, rounds: int) -> Row:
    timing.keep_freed_memory()
    model, (x,) = workloads.build(name)
    row = {
        "1 thread": _against_eager(model, x, rounds, threads=1),
        "batch x10": _against_eager(model, workloads.find(name).make_input(10), rounds),
    }
    shared = copy.deepcopy(model).share_memory()
    calls = {"plain": _compiled(model, x), "shared": _compiled(shared, x), "frozen": _compiled(shared, x, True)}
    seconds = timing.take_turns({**calls, "eager": shared}, x, rounds, _ROUND_SECONDS)
    generated = kiln.profile(calls["plain"], x).generated_share
    extra = _bytes_beyond_output(calls["plain"], x)
    return row | {
        "shared": _ratio(seconds["eager"] / seconds["shared"]),
        "frozen": _ratio(seconds["plain"] / seconds["frozen"], _NEARLY_AS_FAST),
        "generated": Cell(f"{generated:.1%}", generated >= _LEAST_GENERATED or name not in _MOSTLY_GENERATED),
        "extra bytes": Cell(str(extra), extra == 0),
    }


@torch.no_grad()
def _capped(name: str, rounds: int) -> Row:
    timing.keep_freed_memory()
    model, (x,) = workloads.build(name)
    return {"AVX2": _against_eager(model, x, rounds)}


def _memory(name: str) -> Row:
    """Eager's peak holds the weights and its activations."""
    settings = Settings()
    runner.prepare(settings, name, [], is_timed=False)
    peaks = {}
    with Process(settings, name, "kiln") as ours, Process(settings, name, "eager") as eager:
        # Side by side, since nothing is timed.
        for step in (("import_libraries", True), ("compile",), ("settle",)):
            ours.send(*step)
            eager.send(*step)
            peaks = {"kiln": ours.receive(), "eager": eager.receive()}
    most = peaks["eager"] + Reference(settings.workload_folder(name)).facts().weight_bytes / 1e6 + _SPARE_MB
    return {"MB of limit": Cell(f"{peaks['kiln']:.0f} of {most:.0f}", peaks["kiln"] <= most)}


def _in_new_process(measure: Callable[[str, int], Row], rows: dict[str, Row], rounds: int) -> None:
    """The libraries read their caps as they load."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name, row in rows.items():
            row |= pool.submit(measure, name, rounds).result()


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.bounds", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(workloads.WORKLOADS)} (all)")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="how many turns each takes (%(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - workloads.WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)!r}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    rows: dict[str, Row] = {name: {} for name in arguments.models or workloads.WORKLOADS}
    _in_new_process(_uncapped, rows, arguments.rounds)
    for name, row in rows.items():
        row |= _memory(name)
    os.environ.update(cap_environment("avx2"))
    _in_new_process(_capped, rows, arguments.rounds)

    heading = [machine.cpu_name(), *next(iter(rows.values()))]
    print(table.markdown([heading, *([name, *(cell.text for cell in row.values())] for name, row in rows.items())]))
    missed = [(name, bound) for name, row in rows.items() for bound, cell in row.items() if not cell.holds]
    for name, bound in missed:
        print(f"{name} misses its bound on: {bound}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
