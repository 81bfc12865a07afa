"""Compares kiln with eager on torchvision's classification families. It exits with 1 where kiln is the slower."""

import tempfile
from pathlib import Path

from ..comparison import report, runner
from ..comparison.results import Run, WorkloadResult
from ..support import machine, table
from ..support.arguments import Parser
from ..support.process import EngineFailure
from ..support.settings import Settings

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


def main(parser: Parser) -> bool:
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="torchvision's names (all families)")
    parser.add_threads()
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
            times = map(report.median_cell, measured.engines.values())
            cells = [report.ratio(lead), report.share(kiln.generated_share), table.figure(kiln.cold_seconds)]
            rows.append([model, str(batch), *times, *cells])
            problems += report.failures(measured)
            if lead and lead[1] < 1:
                problems.append(f"kiln is slower than eager on {model} at batch {batch}")
    conditions = Run(machine.cpu_name(), Settings(threads=arguments.threads)).conditions()
    print(f"{conditions}.\n", table.markdown(rows), *problems, sep="\n")
    return bool(problems)
