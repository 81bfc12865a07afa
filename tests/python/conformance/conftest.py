import platform
from pathlib import Path

import pytest
import torch

IS_ARM = platform.machine() == "aarch64"


@pytest.fixture(params=["baseline"] if IS_ARM else ["avx512", "avx2", "baseline", "avx512-emulated"])
def cpu(request, monkeypatch):
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if request.param == ("avx512-emulated" if has_avx512 else "avx512"):
        pytest.skip(f"this CPU runs AVX-512's schedules {'itself' if has_avx512 else 'only as avx512-emulated'}")
    monkeypatch.setenv("KILN_CPU", request.param)
    return request.param


@pytest.fixture
def show(capsys):
    """Prints to the terminal, even where the test passes."""

    def show(text):
        with capsys.disabled():
            print(f"\n{text}")

    return show


ARM_ROWS = {"baseline": set(), "dotprod": {"asimddp"}, "i8mm": {"i8mm"}, "bf16": {"i8mm", "bf16"}}
X86_ROWS = {
    "baseline": set(),
    "avx2": {"avx2"},
    "avx2-vnni": {"avx2", "avx_vnni"},
    "avx512": {"avx512bw"},
    "avx512-vnni": {"avx512_vnni"},
    "avx512-bf16": {"avx512_bf16"},
}
ROWS = ARM_ROWS if IS_ARM else X86_ROWS


@pytest.fixture(params=ROWS)
def instruction_set(request, monkeypatch):
    """Unlike `cpu`, it tells apart the sets that differ only in their instructions for low precision."""
    if not ROWS[request.param] <= set(Path("/proc/cpuinfo").read_text().split()):
        if request.param != "avx512":
            pytest.skip(f"this CPU cannot run {request.param}")
        monkeypatch.setenv("KILN_CPU", "avx512-emulated")
    else:
        monkeypatch.setenv("KILN_CPU", request.param)
    return request.param
