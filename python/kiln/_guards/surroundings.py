"""What a run reads of its process: environment variables, log levels and PyTorch's settings."""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from . import checks
from .location import users_line
from .reads import Reads

_Environ: Any = type(os.environ)
_READ_VARIABLE = _Environ.__getitem__.__code__
_READ_EVERY_VARIABLE = frozenset(vars(_Environ)[name].__code__ for name in ("__iter__", "__len__", "__repr__", "copy"))
_WRITE_VARIABLE = frozenset({_Environ.__setitem__.__code__, _Environ.__delitem__.__code__})
_IS_LOGGED = logging.Logger.isEnabledFor.__code__
_LOG_LEVEL = logging.Logger.getEffectiveLevel.__code__
_LOG = logging.Logger._log.__code__
_PRECISION_SETTINGS = [
    ("generic", "all"),
    *((backend, op) for backend in ("mkldnn", "cuda") for op in ("all", "matmul", "conv", "rnn")),
]


def _filters_that_raise() -> tuple[object, ...]:
    return tuple(one for one in warnings.filters if one[0] == "error")


class Surroundings:
    def __init__(self) -> None:
        # How the run printed or logged, with the user's line, if it did.
        self.output = ""
        # For each time that the run read a clock, how many ops it had run.
        self.clock_reads: set[int] = set()
        self._getters: set[tuple[Callable[..., object], tuple[object, ...]]] = set()
        self._variables: set[str] = set()
        self._reads_every_variable = False
        self.has_warned = False

    def note_setting(self, getter: Callable[..., object], *arguments: object) -> None:
        self._getters.add((getter, arguments))

    def note_output(self, how: str) -> None:
        self.output = self.output or f"{how} ({users_line()})"

    def note_precision_settings(self) -> None:
        """Which of them the run asks for cannot be seen."""
        for backend, op in _PRECISION_SETTINGS:
            self.note_setting(torch._C._get_fp32_precision_getter, backend, op)

    def on_logging(self, frame: FrameType) -> None:
        """Takes the start of any function of `logging`."""
        if frame.f_code is _LOG:
            self.note_output("it writes to a log")
        elif frame.f_code is _IS_LOGGED:
            self.note_setting(frame.f_locals["self"].isEnabledFor, frame.f_locals["level"])
        elif frame.f_code is _LOG_LEVEL and frame.f_back and frame.f_back.f_code is not _IS_LOGGED:
            self.note_setting(frame.f_locals["self"].getEffectiveLevel)

    def on_environment(self, frame: FrameType) -> bool:
        """Takes the start of any method of `os.environ`, and says whether a plan can stand for it."""
        if frame.f_code is _READ_VARIABLE:
            self._variables.add(frame.f_locals["key"])
        self._reads_every_variable |= frame.f_code in _READ_EVERY_VARIABLE
        return frame.f_code not in _WRITE_VARIABLE

    def add_checks(self, reads: Reads) -> None:
        for getter, arguments in self._getters:
            read = functools.partial(getter, *arguments)
            if isinstance(value := read(), bool | int | float | str | None | torch.dtype):
                reads.add(checks.Probe(read, value, ambient=True), "")
        if self.has_warned:
            reads.add(checks.probe(_filters_that_raise, ambient=True), "")
        variables = os.environ._data  # type: ignore[attr-defined]
        if self._reads_every_variable:
            reads.add(checks.all_entries(variables), "environ")
        elif self._variables:
            reads.add(checks.named_entries(variables, frozenset(map(os.fsencode, self._variables))), "environ")  # type: ignore[arg-type]
