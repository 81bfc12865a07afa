"""`kiln.explain`."""

import dataclasses
from collections import Counter
from typing import Any

from . import _C
from ._wrapper.base import host_of


@dataclasses.dataclass(frozen=True)
class Report:
    """What a wrapper has done in this process. It prints for a person.

    Where the root cannot be traced, the plans, compiled calls and ops of its compiled children are counted too.
    """

    name: str
    # Recorded runs of the original.
    traces: int
    # Plans built.
    compilations: int
    compiled_calls: int
    fallback_calls: int
    fallback_reasons: list[str]
    # Op name to count, over the plans built: those that run as generated code, and those that run through ATen.
    jit_ops: dict[str, int]
    aten_ops: dict[str, int]
    # The calls that the stored traces serve.
    signatures: list[str]
    # What getting ready has cost so far, by phase: "trace", "optimise", "generate" and "pack".
    compile_seconds: dict[str, float]

    def __str__(self) -> str:
        native = _C.Report()
        for name, value in vars(self).items():
            setattr(native, name, value)
        return str(native)


def explain(fast: Any) -> Report:
    """Tells how the calls of a wrapper have been served, and why any of them fell back."""
    root, *_ = reports = [host.report() for host in host_of(fast, "explain").with_descendants()]
    return Report(
        name=root.name,
        traces=root.traces,
        compilations=sum(report.compilations for report in reports),
        compiled_calls=sum(report.compiled_calls for report in reports),
        fallback_calls=root.fallback_calls,
        fallback_reasons=root.fallback_reasons,
        jit_ops=dict(sum((Counter(report.jit_ops) for report in reports), Counter[str]())),
        aten_ops=dict(sum((Counter(report.aten_ops) for report in reports), Counter[str]())),
        signatures=root.signatures,
        compile_seconds={phase: sum(one.compile_seconds[phase] for one in reports) for phase in root.compile_seconds},
    )
