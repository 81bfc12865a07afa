"""Gives a function one plan for all sizes from its first call on, and confirms each new size before it is used."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .. import _C
from .._records import outline

type Arguments = tuple[Any, ...]
# Pairs of calls like a given one, which differ from it and from each other in all sizes that may vary.
type OtherSizes = Callable[[], Iterable[list[Arguments]]]

# A model whose guards keep failing at sizes that were confirmed is given up on.
_MOST_REPEATS = 8


class Refused(Exception):
    """No plan can serve such a call. Its argument says why, as a clause."""


class _Failed(Refused):
    """This says nothing of later calls, and only a real one can tell what eager would raise."""


class Rehearsed:
    def __init__(self, host: _C.Dispatcher) -> None:
        self.host = host
        self._lock = threading.RLock()
        self._fitted: set[Hashable] = set()
        self._refusals: dict[Hashable, str] = {}
        self._rehearsals: collections.Counter[Hashable] = collections.Counter()

    def prepare(self, arguments: Arguments, at_other_sizes: OtherSizes) -> Any:
        """Makes a call that no plan has served."""
        shapes = shapes_of(arguments)
        kind = outline(arguments), *(tuple(size == 1 for size in shape) for shape in shapes)
        with self._lock:
            if kind in self._refusals:
                raise Refused(self._refusals[kind])
            try:
                self._confirm(kind, arguments, at_other_sizes)
                if (result := self.host.call_compiled(arguments, {})) is None:
                    raise Refused("its guards do not hold from one call to the next")
                self._rehearsals[kind, repr(shapes)] += 1
            except Refused as refusal:
                if not isinstance(refusal, _Failed):
                    self._refusals[kind] = str(refusal)
                raise
        return result

    def _confirm(self, kind: Hashable, arguments: Arguments, at_other_sizes: OtherSizes) -> None:
        if self._rehearsals[kind, repr(shapes_of(arguments))] > _MOST_REPEATS:
            raise Refused("its state, or the values that steer it, keep changing")
        if kind in self._fitted and self._is_fitted_by(arguments):
            return
        for others in at_other_sizes():
            others = [other for other in others if shapes_of(other) != shapes_of(arguments)]
            for other in others:
                # The model may reject made-up sizes.
                with contextlib.suppress(_Failed):
                    self.rehearse(other)
            if self._is_fitted_by(arguments) or not others:
                self._fitted.add(kind)
                return
        raise Refused("its ops depend on its sizes or on its position in a way that kiln cannot follow")

    def _is_fitted_by(self, arguments: Arguments) -> bool:
        self.rehearse(arguments)
        return any(trace.symbols and trace.takes_shapes(shapes_of(arguments)) for trace in _C.traces_of(self.host))

    def rehearse(self, arguments: Arguments) -> None:
        try:
            reason = self.host.rehearse(arguments, {})
        except Exception as error:  # The model can raise anything.
            raise _Failed(f"a rehearsal raised {type(error).__name__}") from error
        if reason:
            raise Refused(reason)


def shapes_of(arguments: Arguments) -> list[list[int]]:
    return [list(tensor.shape) for tensor in _C.tensors_in(arguments)]
