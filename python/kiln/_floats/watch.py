"""Watches a recorded run in which some float arguments are stand-ins."""

import collections
import ctypes
import gc
import sys
from collections.abc import Callable, Collection
from types import CellType, FrameType
from typing import Any, NamedTuple

import torch

from .._guards import bytecode, monitor
from .._guards.namespace import instance_dict, slot_values, slots_of
from .._guards.watch import LastRun, Watch
from .stand_in import StandIn, Uses, is_live, read, read_all


class NeedsValues(Exception):
    """Asks the binding to make the call again, with the floats that its arguments name as constants."""


class _Abandoned(BaseException):
    """Ends the run from within. The model's own `except Exception` lets it pass."""


class Varying(NamedTuple):
    name: str
    # Among the positional arguments. One past their end is given by keyword.
    position: int
    tensor: torch.Tensor


class FloatWatch(Watch):
    def __init__(
        self,
        original: object,
        forward: Callable[..., Any],
        modules: Collection[torch.nn.Module],
        last: LastRun,
        inputs: list[torch.Tensor],
        floats: list[Varying],
    ) -> None:
        super().__init__(original, forward, modules, last, inputs)
        self._floats = floats
        self._names = frozenset(varying.name for varying in floats)
        self._uses = Uses()
        # Each was given to `float()`, and has yet to take the place of the result.
        self._lent: list[StandIn] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A run that changed Python's state cannot be made again. It is refused for that, and its result stands."""
        try:
            result = super().run(*self._with_stand_ins(args, kwargs))
        except _Abandoned as abandoned:
            raise NeedsValues(*abandoned.args) from None
        except Exception:
            if not self.is_refused():
                # The stand-ins may be the cause. If not, the error comes again.
                raise NeedsValues(*self._names) from None
            self._end()
            raise
        kept = self._end()
        if self._uses.needed and not self.is_refused():
            raise NeedsValues(*self._uses.needed)
        return read_all(result) if kept else result

    def _with_stand_ins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional, keywords = list(args), dict(kwargs)
        for name, position, tensor in self._floats:
            holder: Any = positional if position < len(args) else keywords
            key = position if position < len(args) else name
            holder[key] = StandIn(holder[key], tensor, frozenset({name}), self._uses)
        return tuple(positional), keywords

    def _end(self) -> bool:
        """Whether the run returned or stored a stand-in. Those that it stored become floats."""
        self._uses.thread = self._uses.excused = None
        while self._lent:
            read(self._lent.pop())
        if any(made() is not None for made in self._uses.made):
            gc.collect(0)
        kept = [stand_in for made in self._uses.made if (stand_in := made()) is not None]
        for stand_in in kept:
            _exchange_for_value(stand_in, but_in=kept)
        return bool(kept)

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: Any) -> None:
        # `type` tells a stand-in from a float, which only PyTorch's search for `__torch_function__` should.
        if frame.f_globals is not vars(torch.overrides):
            if function is type and is_live(first_argument):
                self._abandon(first_argument._kiln_sources)
            elif function is map and first_argument is type:
                self._abandon(self._names)
        if function is float and is_live(first_argument):
            self._keep_through_conversion(frame, offset, first_argument)
        super().on_call(frame, offset, function, first_argument)

    def _refuse(self, reason: str) -> None:
        # What is refused, such as printing, has not happened yet.
        self._abandon(self._names)
        super()._refuse(reason)

    def _abandon(self, needed: frozenset[str]) -> None:
        if not self.is_refused():
            raise _Abandoned(*needed)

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


def _exchange_for_value(stand_in: StandIn, but_in: object) -> None:
    value = read(stand_in)
    for holder in gc.get_referrers(stand_in):
        # Since Python 3.13, what refers to an attribute's value can be the object and not its `__dict__`.
        for table in (holder, instance_dict(holder)):
            if isinstance(table, dict):
                table.update({key: value for key, item in table.items() if item is stand_in})
        slots = slots_of(type(holder))
        for name, item in slot_values(holder, slots).items():
            if item is stand_in:
                slots[name].__set__(holder, value)
        if isinstance(holder, list | collections.deque) and holder is not but_in:
            for position in [position for position, item in enumerate(holder) if item is stand_in]:
                holder[position] = value
        elif isinstance(holder, CellType):
            holder.cell_contents = value
