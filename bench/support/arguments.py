"""The options that several benchmarks take."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from .machine import BUILD, CPU_CAPS
from .settings import Settings


def at_least[Number: (int, float)](least: Number) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        value = type(least)(text)
        if not value >= least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, not {text}")
        return value

    return number


class Parser(argparse.ArgumentParser):
    def add_count(self, option: str, default: int, meaning: str, least: int = 1) -> None:
        self.add_argument(option, type=at_least(least), default=default, metavar="N", help=f"{meaning} (%(default)s)")

    def add_chart(self) -> None:
        text = "the chart in which to draw this benchmark's section (build/bench.svg)"
        self.add_argument("--chart", type=Path, default=BUILD / "bench.svg", metavar="FILE", help=text)

    def add_threads(self) -> None:
        self.add_count("--threads", Settings.threads, "for every engine")

    def add_cpu(self) -> None:
        cap = os.environ["KILN_CPU"] if os.environ.get("KILN_CPU") in CPU_CAPS else ""
        self.add_argument("--cpu", choices=CPU_CAPS, default=cap, help="cap the instruction set of kiln and PyTorch")

    def add_precision(self, *choices: str) -> None:
        self.add_argument("--precision", choices=choices, default="", help="for every engine that has it")

    def add_workloads(self) -> None:
        from .. import workloads

        def known(name: str) -> str:
            try:
                workloads.find(name)
            except ValueError as error:
                self.error(str(error))
            return name

        meaning = f"{', '.join(workloads.WORKLOADS)} (all), or torchvision:NAME"
        self.add_argument(
            "models", nargs="*", type=known, default=[*workloads.WORKLOADS], metavar="MODEL", help=meaning
        )
