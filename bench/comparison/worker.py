"""The process of one engine. It answers each line of JSON on its input, which names a method, with one of its own."""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from ..support import timing
from ..support.machine import memory_bytes
from ..support.process import serve
from ..support.settings import Settings
from .engines import ENGINES
from .reference import Reference


class Worker:
    def __init__(self, settings: Settings, workload: str, engine: str) -> None:
        self.settings, self.workload = settings, workload
        self.reference = Reference(settings.workload_folder(workload))
        self.engine = ENGINES[engine](settings, self.reference, settings.engine_folder(workload, engine))

    def write_reference(self) -> None:
        self.reference.write(self.workload, self.settings.batch_scale)

    def import_libraries(self, to_compile: bool) -> str:
        """Gives the engine's version."""
        model_imports = self.reference.facts().imports if to_compile or self.engine.loads_model else []
        for name in (*model_imports, *self.engine.imports):
            importlib.import_module(name)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.settings.threads)
            torch.set_grad_enabled(False)
        self.arguments = [self.reference.input(index) for index in range(2)]
        if torch and not self.engine.is_foreign:
            self.arguments = [torch.from_numpy(array).clone() for array in self.arguments]
        self.imports_bytes = memory_bytes("VmRSS")
        return str(sys.modules[self.engine.imports[-1].partition(".")[0]].__version__)

    def compile(self) -> float:
        """The seconds from a model in memory to its first result."""
        import torch

        model, example = self.reference.model(), torch.as_tensor(self.arguments[0])
        if self.settings.shared_weights and not self.engine.is_cached:
            model.share_memory()
        start = time.perf_counter()
        self.call = self.engine.compile(model, example)
        self.call(self.arguments[0])
        return time.perf_counter() - start

    def load(self) -> float:
        """The seconds from the artefact to its first result."""
        start = time.perf_counter()
        self.call = self.engine.load()
        self.call(self.arguments[0])
        return time.perf_counter() - start

    def compile_seconds(self) -> dict[str, float]:
        """For kiln alone."""
        import kiln

        return kiln.explain(self.call).compile_seconds

    def settle(self) -> float:
        """Lets engines that optimise on their second or third call do so. Gives the peak memory above the imports."""
        for _ in range(3):
            self.call(self.arguments[0])
        peak = (memory_bytes("VmHWM") - self.imports_bytes) / 1e6
        timing.keep_freed_memory()
        return peak

    def check(self) -> float:
        outputs = enumerate(map(self.call, self.arguments))
        return max(self.reference.check(index, output, self.settings.precision) for index, output in outputs)

    def time_round(self) -> float:
        """The median milliseconds of a call."""
        return statistics.median(timing.time_round(self.call, self.arguments[0], self.settings.round_seconds)) * 1000

    def finish(self) -> dict[str, Any]:
        return self.engine.finish(self.call, self.arguments[0])


def main() -> None:
    settings, workload, engine = json.loads(sys.argv[1])
    serve(Worker(Settings(**{**settings, "cache": Path(settings["cache"])}), workload, engine))


if __name__ == "__main__":
    main()
