"""Watches a recorded run in which some float arguments are stand-ins."""

import ctypes
import gc
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._guards import bytecode, monitor
from .._guards.locks import HAND_OVERS
from .._guards.watch import Watch
from .stand_in import StandIn, Uses, is_live, read


class NeedsValues(Exception):
    """Asks the binding to make the call again, with the floats that its arguments name as constants."""


class Varying(NamedTuple):
    name: str
    # Among the positional arguments. One past their end is given by keyword.
    position: int
    tensor: torch.Tensor


class FloatWatch(Watch):
    def __init__(self, *call: Any, floats: list[Varying]) -> None:
        """`call` is as for any watch."""
        super().__init__(*call, revocable=True)  # type: ignore[misc]
        self._floats = floats
        self._names = frozenset(varying.name for varying in floats)
        self._uses = Uses()
        # Each was given to `float()`, and has yet to take the place of the result.
        self._lent: list[StandIn] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A run that needs a value, or keeps a stand-in, is taken back and made again with real floats."""
        try:
            result = super().run(*self._with_stand_ins(args, kwargs))
        except Exception:
            # The stand-ins may be the cause. If not, the error comes again.
            raise NeedsValues(*self._names) from None
        finally:
            self._uses.thread = self._uses.excused = None
        if self._refusal.abandoned:
            raise NeedsValues(*self._uses.needed or self._names)
        if needed := self._uses.needed.union(*(stand_in._kiln_sources for stand_in in self._kept())):
            raise NeedsValues(*needed)
        return result

    def _with_stand_ins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional, keywords = list(args), dict(kwargs)
        for name, position, tensor in self._floats:
            holder: Any = positional if position < len(args) else keywords
            key = position if position < len(args) else name
            holder[key] = StandIn(holder[key], tensor, frozenset({name}), self._uses)
        return tuple(positional), keywords

    def _kept(self) -> list[StandIn]:
        if any(made() is not None for made in self._uses.made):
            gc.collect(0)
        return [stand_in for made in self._uses.made if (stand_in := made()) is not None]

    def on_start(self, frame: FrameType) -> None:
        super().on_start(frame)
        # The line is yet to be written, and the run with real floats will write it.
        if self._surroundings.output or frame.f_code in HAND_OVERS:
            self._refusal.abandon()

    def on_raise(self, error: BaseException) -> None:
        """Compiled code that insists on a real float raises an error, which the model might catch."""
        if type(error) is TypeError and StandIn.__name__ in str(error):
            self._uses.needed |= self._names
            self._refusal.abandon()

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: Any) -> None:
        # `type` tells a stand-in from a float, which only PyTorch's search for `__torch_function__` should.
        if frame.f_globals is not vars(torch.overrides):
            if function is type and is_live(first_argument):
                read(first_argument)
            elif function is map and first_argument is type:
                self._refusal.abandon()
        if function is float and is_live(first_argument):
            self._keep_through_conversion(frame, offset, first_argument)
        super().on_call(frame, offset, function, first_argument)
        if self._surroundings.output:
            self._refusal.abandon()

    def _keep_through_conversion(self, frame: FrameType, offset: int, stand_in: StandIn) -> None:
        """`ratio = float(ratio)`, as torchvision has it, leaves a float as it is. But `float()` must return a real one,
        so the variable gets the stand-in back before the next instruction can read it."""
        if not (assignment := bytecode.assignment_after(frame, offset)):
            return
        variable, next_offset = assignment

        def exchange(frame: FrameType) -> None:
            frame.f_locals[variable] = stand_in
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
            if frame.f_locals[variable] is stand_in:
                self._lent.pop()

        self._uses.excused = stand_in
        self._lent.append(stand_in)
        monitor.before_instruction(frame, next_offset, exchange)
