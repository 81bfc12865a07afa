from collections.abc import Callable, Sequence
from typing import IO, Any

import torch

from ._guards.checks import Check

NO_LIMIT: int

class Options:
    frozen_weights: bool
    winograd: bool
    strict: bool
    threads: int
    max_plans: int
    compile_on_call: bool

class State:
    name: str
    options: Options
    training: list[bool]
    rows: list[tuple[int, str, torch.Tensor]]
    original: tuple[bytes, list[torch.Tensor]] | None
    def __init__(self, name: str, options: Options) -> None: ...
    def drop_traces(self) -> None: ...
    def warnings(self) -> list[str]: ...
    def to_dict(self) -> dict[str, Any]: ...
    @staticmethod
    def from_dict(contents: dict[str, Any], *, trusted: bool) -> State: ...
    def save(self, file: bytes | IO[bytes]) -> None: ...
    @staticmethod
    def load(file: bytes | IO[bytes], *, trusted: bool, has_original: bool, mmap: bool) -> State: ...

class Report:
    name: str
    traces: int
    compilations: int
    compiled_calls: int
    fallback_calls: int
    fallback_reasons: list[str]
    jit_ops: dict[str, int]
    aten_ops: dict[str, int]
    signatures: list[str]
    compile_seconds: dict[str, float]

class Profile:
    class Step:
        ops: str
        generated: bool
        seconds: float
        flops: float
        gflops_per_second: float

    calls: int
    seconds: float
    steps: list[Step]
    generated_share: float

class Dispatcher:
    def __init__(self, state: State, has_original: bool, loaded_checks: list[Check]) -> None: ...
    def bind(
        self,
        rows: Sequence[tuple[int, str, torch.Tensor]],
        training: list[bool],
        parameters: str,
        hooked: bool,
        checks: list[Check],
    ) -> None: ...
    def record_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def warm_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def stored_calls(self) -> list[tuple[list[str | None], list[Any]]]: ...
    def inputs_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]: ...
    def rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]: ...
    def difference(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: str, captures: list[torch.Tensor]
    ) -> str: ...
    def declare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: str, captures: list[torch.Tensor]
    ) -> None: ...
    def snapshot(self) -> State: ...
    def report(self) -> Report: ...
    def reset(self) -> None: ...
    def options(self) -> Options: ...
    def traced_parameters(self) -> str: ...

def call(host: Dispatcher, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
def profile_calls(call: Callable[[], object]) -> Profile: ...
def allow_op(name: str) -> None: ...
def same_value(first: object, second: object) -> bool: ...
def failing_checks(checks: list[Check]) -> list[int]: ...
