"""Compares kiln with eager on a model of each of torchvision's classification families, at batch 1 and 8.

Run it as `./dev run python -m bench.families [MODEL...]`. It exits with 1 where kiln fails or is the slower.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from . import machine, runner, table
from .process import EngineFailure
from .results import Run, WorkloadResult
from .settings import Settings

# The smallest of each family.
MODELS = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet", "inception_v3"),
    *("maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_x_400mf", "regnet_y_400mf", "resnet18"),
    *("resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "vit_b_32"),
    "wide_resnet50_2",
)


def compare(model: str, batch: int, threads: int) -> WorkloadResult:
    with tempfile.TemporaryDirectory() as cache:
        settings = Settings(Path(cache), threads, batch_scale=batch, rounds=5)
        return runner.measure(settings, f"torchvision:{model}", ["kiln", "eager"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.families", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="torchvision's names (all families)")
    parser.add_argument("--threads", type=int, default=Settings.threads, metavar="N")
    arguments = parser.parse_args()

    rows = [["model", "batch", "kiln, ms", "eager, ms", "speed-up", "generated", "first call, s"]]
    problems = []
    for model in arguments.models:
        for batch in (1, 8):
            try:
                measured = compare(model, batch, arguments.threads)
            except EngineFailure as failure:
                problems.append(f"{model} could not be built: {failure}")
                break
            kiln, lead = measured.engines["kiln"], measured.lead()
            times = map(table.median_cell, measured.engines.values())
            cells = [table.ratio(lead), table.share(kiln.generated_share), table.figure(kiln.cold_seconds)]
            rows.append([model, str(batch), *times, *cells])
            problems += table.failures(measured)
            if lead and lead[1] < 1:
                problems.append(f"kiln is slower than eager on {model} at batch {batch}")
    conditions = Run(machine.cpu_name(), Settings(threads=arguments.threads)).conditions()
    print(f"{conditions}.\n", table.markdown(rows), *problems, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
