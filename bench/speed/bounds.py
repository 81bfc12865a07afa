"""Checks kiln's speed against eager's under other conditions, and its memory. It exits with 1 where one misses."""

import copy
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import kiln

from .. import workloads
from ..comparison import runner
from ..comparison.process import start_worker
from ..comparison.reference import Reference, error_of
from ..support import machine, table, timing
from ..support.arguments import Parser
from ..support.settings import Settings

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
    error_of(fast(x), model(x))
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


def _uncapped(name: str, rounds: int) -> Row:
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


def _capped(name: str, rounds: int) -> Row:
    model, (x,) = workloads.build(name)
    return {"AVX2": _against_eager(model, x, rounds)}


def _memory(name: str) -> Row:
    """Eager's peak holds the weights and its activations."""
    settings = Settings()
    runner.prepare(settings, name, [], is_timed=False)
    peaks = {}
    with start_worker(settings, name, "kiln") as ours, start_worker(settings, name, "eager") as eager:
        # Side by side, since nothing is timed.
        for step in (("import_libraries", True), ("compile",), ("settle",)):
            ours.send(*step)
            eager.send(*step)
            peaks = {"kiln": ours.receive(), "eager": eager.receive()}
    most = peaks["eager"] + Reference(settings.workload_folder(name)).facts().weight_bytes / 1e6 + _SPARE_MB
    return {"MB of limit": Cell(f"{peaks['kiln']:.0f} of {most:.0f}", peaks["kiln"] <= most)}


def _rows(measure: Callable[[str, int], Row], names: list[str], rounds: int) -> dict[str, Row]:
    timing.keep_freed_memory()
    with torch.no_grad():
        return {name: measure(name, rounds) for name in names}


def main(parser: Parser) -> bool:
    parser.add_workloads()
    parser.add_count("--rounds", 3, "how many turns each takes")
    arguments = parser.parse_args()
    rows = machine.in_new_process("spawn", _rows, _uncapped, arguments.models, arguments.rounds)
    for name, row in rows.items():
        row |= _memory(name)
    os.environ.update(machine.cap_environment("avx2"))
    for name, capped in machine.in_new_process("spawn", _rows, _capped, arguments.models, arguments.rounds).items():
        rows[name] |= capped

    heading = [machine.cpu_name(), *next(iter(rows.values()))]
    print(table.markdown([heading, *([name, *(cell.text for cell in row.values())] for name, row in rows.items())]))
    missed = [(name, bound) for name, row in rows.items() for bound, cell in row.items() if not cell.holds]
    for name, bound in missed:
        print(f"{name} misses its bound on: {bound}")
    return bool(missed)
