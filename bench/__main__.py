"""Starts the benchmark that the first argument names, or else the comparison of engines."""

import importlib
import sys

from .support.arguments import Parser

# Each module has a `main(parser)`, which adds its options and returns whether it failed.
BENCHMARKS = {
    "engines": "comparison.main",
    "bounds": "speed.bounds",
    "families": "speed.families",
    "transforms": "speed.transforms",
    "following": "speed.following",
    "call_overhead": "speed.call_overhead",
    "generate": "generation.main",
    "train": "training.main",
    "jobs": "sizes.jobs",
    "many_sizes": "sizes.many_sizes",
    "dynamic_plans": "sizes.dynamic_plans",
    "new_shapes": "sizes.new_shapes",
    "depth": "sizes.depth",
    "files": "files.saving",
    "refusals": "files.refusals",
    "cpp": "cpp.against_eager",
    "long_run": "cpp.long_run",
}

name = "engines"
if "--cpp" in sys.argv:
    name = "cpp"
    sys.argv.remove("--cpp")
elif sys.argv[1:] and sys.argv[1] in BENCHMARKS:
    name = sys.argv.pop(1)
module = importlib.import_module(f"bench.{BENCHMARKS[name]}")
others = f"`./dev bench NAME --help` describes each benchmark: {', '.join(BENCHMARKS)}."
try:
    sys.exit(module.main(Parser(f"./dev bench {name}", description=module.__doc__, epilog=others)))
except KeyboardInterrupt:
    sys.exit(130)
