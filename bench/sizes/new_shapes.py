"""Times shapes that never repeat on a wrapper without `dynamic_shapes`, against eager."""

import itertools
import math
import warnings

import torch

import kiln

from .. import workloads
from ..support import table
from ..support.arguments import Parser
from ..support.settings import Settings
from ..support.timing import seconds_of

STRETCHES = (50, 200, 1000, 1000)


@torch.no_grad()
def main(parser: Parser) -> None:
    parser.parse_args()
    torch.set_num_threads(Settings.threads)
    warnings.simplefilter("ignore", kiln.FallbackWarning)
    model, _ = workloads.build("policy_mlp")
    fast = kiln.compile(model)
    # Many dimensions give many shapes with few rows, on which the wrapper's own cost shows most.
    shapes = (shape for shape in itertools.product((1, 2, 3), repeat=12) if math.prod(shape) <= 24)
    rows, done = [["calls", "kiln, us", "eager, us", "plans so far"]], 0
    for count in STRETCHES:
        kiln_seconds = eager_seconds = 0.0
        for index, shape in enumerate(itertools.islice(shapes, count)):
            x = torch.randn(*shape, 64)
            # Whichever comes second finds the input in the cache.
            times = {call: seconds_of(call, x) for call in ((fast, model) if index % 2 else (model, fast))}
            kiln_seconds, eager_seconds = kiln_seconds + times[fast], eager_seconds + times[model]
        means = (table.figure(seconds / count * 1e6) for seconds in (kiln_seconds, eager_seconds))
        rows.append([f"{done + 1} to {done + count}", *means, str(kiln.explain(fast).compilations)])
        done += count
    print(table.markdown(rows))
