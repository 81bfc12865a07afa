"""Times whole jobs whose inputs vary in size, from a cold wrapper with nothing declared, against eager.

Each job runs in a new process. It exits with 1 where kiln's results differ from eager's.
"""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import kiln

from ..comparison.reference import TOLERANCE
from ..support import table
from ..support.arguments import Parser
from .programs import PROGRAMS, Program

_STOPS = (1, 10, 100)
_SETTLING_CALLS = 20


def _serve_all(program: Program, run: Any) -> tuple[list[float], list[torch.Tensor]]:
    times, results = [], []
    for request in program.requests:
        start = time.perf_counter()
        results.append(program.serve(run, request))
        times.append(time.perf_counter() - start)
    return times, results


@torch.no_grad()
def _measure(name: str, threads: int, with_declared: bool) -> tuple[list[str], bool]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    program = PROGRAMS[name](random.Random(0))
    program.serve(program.model, program.requests[0])
    before, expected = _serve_all(program, program.model)
    fast = kiln.compile(program.model)
    cold, results = _serve_all(program, fast)
    plans = kiln.explain(fast).compilations
    # The machine's speed drifts, so eager runs on both sides of kiln.
    eager = [(one + other) / 2 for one, other in zip(before, _serve_all(program, program.model)[0], strict=True)]
    _serve_all(program, fast)
    warm = sum(_serve_all(program, fast)[0])
    over_declared = "-"
    if with_declared:
        declared = kiln.compile(program.model, **program.declaration())
        _serve_all(program, declared)
        over_declared = f"{warm / sum(_serve_all(program, declared)[0]):.2f}x"

    error = max(
        float((one - other).abs().max() / other.abs().max()) for one, other in zip(results, expected, strict=True)
    )
    loss = max(sum(cold[:stop]) - 1.1 * sum(eager[:stop]) for stop in _STOPS)
    slow = sum(one > 2 * other for one, other in zip(cold[_SETTLING_CALLS:], eager[_SETTLING_CALLS:], strict=True))
    row = [name, str(len(cold)), table.figure(sum(eager)), table.figure(sum(cold)), f"{sum(eager) / sum(cold):.2f}x"]
    row += [f"{sum(eager) / warm:.2f}x", over_declared, f"{loss:.2f}", str(slow), str(plans), f"{error:.0e}"]
    return row, not error <= TOLERANCE


def main(parser: Parser) -> bool:
    parser.add_argument("jobs", nargs="*", choices=PROGRAMS, metavar="JOB", help=f"{', '.join(PROGRAMS)} (all)")
    parser.add_argument("--declared", action="store_true", help="also time each job with declared ranges")
    parser.add_threads()
    arguments = parser.parse_args()
    heading = "job|calls|eager, s|kiln, s|from cold|warm|time over declared|early loss, s|slow calls|plans|error"
    rows, failed = [heading.split("|")], False
    for name in arguments.jobs or PROGRAMS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row, differs = pool.submit(_measure, name, arguments.threads, arguments.declared).result()
        rows.append(row)
        failed |= differs
    print(table.markdown(rows))
    print(f"The early loss is the most by which kiln passes 1.1 times eager's time after any of {_STOPS} calls.")
    print(f"A slow call comes after the first {_SETTLING_CALLS}, and takes over twice eager's time.")
    return failed
