"""Times a plan for ranges of sizes against one for the workload's own shape, at that shape."""

import torch
from torch.export import Dim

import kiln

from .. import workloads
from ..comparison.reference import error_of
from ..support import table, timing
from ..support.arguments import Parser
from ..support.settings import Settings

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


def compare(name: str, batch_scale: int) -> list[str]:
    model, (x,) = workloads.build(name, batch_scale)
    dims = {0: Dim("batch", max=max(256, len(x))), **_OTHER_DIMS.get(name, {})}
    static = kiln.compile(model, strict=True)
    dynamic = kiln.compile(model, example_inputs=(x,), dynamic_shapes=(dims,), strict=True)
    error_of(dynamic(x), model(x))
    seconds = timing.take_turns({"static": static, "dynamic": dynamic}, x, Settings.rounds, Settings.round_seconds)
    static_ms, dynamic_ms = seconds["static"] * 1e3, seconds["dynamic"] * 1e3

    compilations = kiln.explain(dynamic).compilations
    dynamic(x[..., :-1].contiguous() if len(dims) > 1 else torch.cat([x, x]))
    serves_others = "-" if len(dims) == len(x) == 1 else str(kiln.explain(dynamic).compilations == compilations)
    times = [table.figure(static_ms), table.figure(dynamic_ms), f"{dynamic_ms / static_ms - 1:+.0%}"]
    return [name, ", ".join(dim.__name__ for dim in dims.values()), *times, serves_others.lower()]


@torch.no_grad()
def main(parser: Parser) -> None:
    parser.add_workloads()
    parser.add_threads()
    parser.add_count("--batch-scale", 1, "multiply each workload's batch")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    heading = ["workload", "dynamic", "static, ms", "dynamic, ms", "cost", "serves another size"]
    print(table.markdown([heading, *(compare(name, arguments.batch_scale) for name in arguments.models)]))
