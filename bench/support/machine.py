"""The CPU, the limits that no engine can pass on it, and this process's memory."""

import dataclasses
import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
LIMITS_PROGRAM = BUILD / "bench" / "machine_limits"
_CAP_VARIABLES = ("KILN_CPU", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
CPU_CAPS = {
    "avx2": ("avx2", "avx2", "AVX2", "AVX2"),
    "baseline": ("baseline", "default", "SSE4_2", "SSE41"),
}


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
    if "CPU part" in fields:
        return f"Arm (implementer {fields['CPU implementer']}, part {fields['CPU part']})"
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def cap_environment(cpu: str) -> dict[str, str]:
    """The libraries read these as they load."""
    return dict(zip(_CAP_VARIABLES, CPU_CAPS[cpu], strict=True)) if cpu else {}


def measure_limits(threads: int, cpu: str) -> Limits:
    environment = os.environ | cap_environment(cpu)
    return Limits(**json.loads(subprocess.check_output([LIMITS_PROGRAM, str(threads)], env=environment)))


def memory_bytes(field: str, process: int | str = "self") -> int:
    """VmRSS is what is resident, VmHWM its peak, and VmSize the address space."""
    line = next(line for line in Path(f"/proc/{process}/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def in_new_process[Result](method: str, function: Callable[..., Result], *arguments: object) -> Result:
    """`method` is "spawn" or "fork"."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()
