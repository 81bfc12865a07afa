"""The CPU, and the limits that no engine can pass on it."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Limits:
    instruction_set: str
    fma_gflops: float
    read_gb_per_second: float

    def best(self, other: "Limits") -> "Limits":
        """Noise only ever lowers a limit."""
        return Limits(
            self.instruction_set,
            max(self.fma_gflops, other.fma_gflops),
            max(self.read_gb_per_second, other.read_gb_per_second),
        )


def cpu_name() -> str:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def measure_limits(program: Path, threads: int, cpu: str) -> Limits:
    environment = {**os.environ, "KILN_CPU": cpu}
    return Limits(**json.loads(subprocess.check_output([program, str(threads)], env=environment)))
