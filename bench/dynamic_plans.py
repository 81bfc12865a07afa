"""Times a plan for ranges of sizes against one for the workload's own shape, at that shape."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim

import kiln

from . import table, workloads
from .settings import Settings

_PIXELS = {2: Dim("height", min=64, max=512), 3: Dim("width", min=64, max=512)}
_SMALL_PIXELS = {2: Dim("height", min=8, max=512), 3: Dim("width", min=8, max=512)}
_TOKENS = {1: Dim("length", max=512)}
# What is dynamic beside the batch.
_OTHER_DIMS = {
    "small_cnn": _SMALL_PIXELS,
    "augment": _SMALL_PIXELS,
    "resnet18": _PIXELS,
    "mobilenet_v3": _PIXELS,
    "minilm": _TOKENS,
    "distilgpt2": _TOKENS,
}


def milliseconds(call: Callable[[], Any]) -> float:
    call()
    count = max(int(Settings.round_seconds / 5 / timeit.timeit(call, number=1)), 1)
    return statistics.median(timeit.repeat(call, repeat=5, number=count)) / count * 1e3


def compare(name: str, batch_scale: int) -> list[str]:
    model, (x,) = workloads.build(name, batch_scale)
    dims = {0: Dim("batch", max=max(256, len(x))), **_OTHER_DIMS.get(name, {})}
    static = kiln.compile(model, strict=True)
    dynamic = kiln.compile(model, example_inputs=(x,), dynamic_shapes=(dims,), strict=True)
    expected = model(x)
    torch.testing.assert_close(dynamic(x), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    # The two take turns, so that a change in the machine's speed touches each alike.
    rounds = [(milliseconds(lambda: static(x)), milliseconds(lambda: dynamic(x))) for _ in range(Settings.rounds)]
    static_ms, dynamic_ms = map(statistics.median, zip(*rounds, strict=True))

    compilations = kiln.explain(dynamic).compilations
    dynamic(x[..., :-1].contiguous() if len(dims) > 1 else torch.cat([x, x]))
    serves_others = "-" if len(dims) == len(x) == 1 else str(kiln.explain(dynamic).compilations == compilations)
    times = [table.figure(static_ms), table.figure(dynamic_ms), f"{dynamic_ms / static_ms - 1:+.0%}"]
    return [name, ", ".join(dim.__name__ for dim in dims.values()), *times, serves_others.lower()]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.dynamic_plans", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(workloads.WORKLOADS), metavar="MODEL", help="(all ten)")
    parser.add_argument("--threads", type=int, default=Settings.threads, metavar="N")
    parser.add_argument("--batch-scale", type=int, default=1, metavar="N", help="multiply each workload's batch")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    heading = ["workload", "dynamic", "static, ms", "dynamic, ms", "cost", "serves another size"]
    print(table.markdown([heading, *(compare(name, arguments.batch_scale) for name in arguments.models)]))


if __name__ == "__main__":
    main()
