"""`kiln.explain`."""

import dataclasses
from typing import Any

from . import _C
from ._wrapper.base import host_of


@dataclasses.dataclass(frozen=True)
class Report:
    """What a wrapper has done in this process. It prints for a person."""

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
    # Those of the compiled calls in which the original's own code ran, while plans did the work of its ops.
    followed_calls: int
    follow_reasons: list[str]
    # Backward passes that a plan ran, after a compiled call. One within a compiled step is part of its call.
    compiled_backward_passes: int

    def __str__(self) -> str:
        native = _C.Report()
        for name, value in vars(self).items():
            setattr(native, name, value)
        return str(native)


def explain(fast: Any) -> Report:
    """Tells how the calls of a wrapper have been served, and why any of them were followed or fell back."""
    host = host_of(fast, "explain")
    report = host.report()
    for name, method in host.methods.items():
        if name.isidentifier():
            report.signatures += [name + signature for signature in method.report().signatures]
    return Report(**{field.name: getattr(report, field.name) for field in dataclasses.fields(Report)})
