"""Times kiln's C++ wrapper against eager LibTorch, and two callers against one."""

import os
import subprocess

from ..support import machine
from ..support.arguments import Parser


def main(parser: Parser) -> int:
    parser.add_threads()
    parser.add_cpu()
    arguments = parser.parse_args()
    limits = machine.measure_limits(arguments.threads, arguments.cpu)
    peak = f"{limits.fma_gflops:.0f}"
    print(f"Threads: {arguments.threads}. FMA peak {peak} GFLOP/s with {limits.instruction_set}.", flush=True)
    command = [str(machine.BUILD / "bench" / "cpp_bench"), str(arguments.threads), peak]
    return subprocess.call(command, env=os.environ | machine.cap_environment(arguments.cpu))
