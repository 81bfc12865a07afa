"""A run's results as tables."""

from ..support.machine import Limits
from ..support.table import figure, markdown
from .engines import ENGINES
from .results import EngineResult, Run, WorkloadResult

LEGEND = """\
ms: the median of the rounds' medians, and half the distance between their quartiles.
FMA, bandwidth: the share of the measured limit. A model that stays in the caches can pass the bandwidth.
cold: from a model in memory to the first result, with an empty cache; * marks a time kept from an earlier run.
restart: from the saved file or a warm cache to the first result, in a new process, imports aside.
MB: peak resident memory above the imports. error: the largest difference from eager, over its largest value."""


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def ratio(lead: tuple[str, float] | None) -> str:
    return f"{lead[1]:.2f}x" if lead else "-"


def median_cell(result: EngineResult) -> str:
    return "failed" if result.failure else figure(result.median_ms)


def failures(workload: WorkloadResult) -> list[str]:
    return [
        f"{ENGINES[engine].title} failed on {workload.name}: {result.failure}"
        for engine, result in workload.engines.items()
        if result.failure
    ]


def details(workload: WorkloadResult, limits: Limits | None) -> str:
    rows = [[workload.name, "ms", "spread", "FMA", "bandwidth", "cold, s", "restart, s", "MB", "error"]]
    for engine, result in workload.engines.items():
        cells = [""] * (len(rows[0]) - 2)
        if not result.failure:
            is_old = result.cold_is_from_earlier_run and result.cold_seconds is not None
            cells = [
                f"±{result.spread:.1%}",
                share(workload.fma_share(engine, limits)),
                share(workload.bandwidth_share(engine, limits)),
                figure(result.cold_seconds) + ("*" if is_old else ""),
                figure(result.restart_seconds),
                f"{result.peak_memory_mb:.0f}",
                f"{result.error:.0e}" if result.error else "0",
            ]
        rows.append([ENGINES[engine].title, median_cell(result), *cells])
    return "\n".join([markdown(rows), *failures(workload)])


def summary(run: Run) -> str:
    engines = list(run.workloads[0].engines)
    kiln_columns = ["kiln's lead", "kiln's FMA", "generated"] if "kiln" in engines else []
    rows = [["median ms", *(ENGINES[engine].title for engine in engines), *kiln_columns]]
    for workload in run.workloads:
        kiln_cells = _kiln_cells(workload, run.limits) if kiln_columns else []
        rows.append([workload.name, *map(median_cell, workload.engines.values()), *kiln_cells])
    lines = [run.conditions() + "."]
    if limits := run.limits:
        peak = f"FMA peak {limits.fma_gflops:.0f} GFLOP/s with {limits.instruction_set}"
        lines.append(f"{peak}; memory is read at {limits.read_gb_per_second:.1f} GB/s.")
    if kiln_columns:
        lines.append("kiln's lead is over the fastest other engine; generated is its share of time in its own code.")
    return "\n".join([*lines, "", markdown(rows)])


def restarts(run: Run) -> str:
    """kiln's time from its file to the first result, by phase, beside that of two peers."""
    phases = ("trace", "optimise", "generate", "pack")
    peers = [engine for engine in ("compile", "onnxruntime") if engine in run.workloads[0].engines]
    rows = [["restart, ms", "kiln", *phases, "the rest", *(ENGINES[engine].title for engine in peers)]]
    for workload in run.workloads:
        kiln = workload.engines["kiln"]
        if kiln.restart_seconds is not None and kiln.restart_phases is not None:
            parts = [kiln.restart_phases[phase] for phase in phases]
            others = [workload.engines[engine].restart_seconds for engine in peers]
            seconds = [kiln.restart_seconds, *parts, kiln.restart_seconds - sum(parts), *others]
            rows.append([workload.name, *("-" if one is None else f"{one * 1000:.0f}" for one in seconds)])
    return markdown(rows)


def _kiln_cells(workload: WorkloadResult, limits: Limits | None) -> list[str]:
    kiln, lead = workload.engines["kiln"], workload.lead()
    if kiln.failure:
        return ["-"] * 3
    return [
        ratio(lead),
        share(workload.fma_share("kiln", limits)),
        share(kiln.generated_share),
    ]
