"""Gives a function one plan for all sizes from its first call on, and confirms each new size before it is used."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .. import _C

type Arguments = tuple[Any, ...]

# A model whose guards keep failing at sizes that were confirmed is given up on.
_MOST_REPEATS = 8


class Refused(Exception):
    """No plan can serve such a call. Its argument says why, as a clause."""


class Rehearsed:
    def __init__(self, host: _C.Dispatcher) -> None:
        self.host = host
        self._lock = threading.RLock()
        self._fitted: set[Hashable] = set()
        self._refusals: dict[Hashable, str] = {}
        self._rehearsals: collections.Counter[Hashable] = collections.Counter()

    def prepare(self, arguments: Arguments, at_other_sizes: Callable[[], Iterable[Arguments]]) -> Any:
        """Makes a call that no plan has served. The other sizes are small ones, which differ in all that may vary."""
        shapes = shapes_of(arguments)
        kind = repr(_C.with_tensors(arguments, [one.new_empty((0,)) for one in _C.tensors_in(arguments)])), *(
            tuple(size == 1 for size in shape) for shape in shapes
        )
        with self._lock:
            if kind in self._refusals:
                raise Refused(self._refusals[kind])
            try:
                self._confirm(kind, arguments, at_other_sizes)
                if (result := self.host.call_compiled(arguments, {})) is None:
                    raise Refused("its guards do not hold from one call to the next")
            except Refused as refusal:
                self._refusals[kind] = str(refusal)
                raise
        return result

    def _confirm(self, kind: Hashable, arguments: Arguments, at_other_sizes: Callable[[], Iterable[Arguments]]) -> None:
        self._rehearsals[kind, repr(shapes_of(arguments))] += 1
        if self._rehearsals[kind, repr(shapes_of(arguments))] > _MOST_REPEATS:
            raise Refused("its state, or the values that steer it, keep changing")
        if kind in self._fitted and self._is_fitted_by(arguments):
            return
        others = [other for other in at_other_sizes() if shapes_of(other) != shapes_of(arguments)]
        for other in others:
            self.rehearse(other)
        if not self._is_fitted_by(arguments) and others:
            raise Refused("its ops depend on its sizes or on its position in a way that kiln cannot follow")
        self._fitted.add(kind)

    def _is_fitted_by(self, arguments: Arguments) -> bool:
        self.rehearse(arguments)
        return any(trace.symbols and trace.takes_shapes(shapes_of(arguments)) for trace in _C.traces_of(self.host))

    def rehearse(self, arguments: Arguments) -> None:
        if reason := self.host.rehearse(arguments, {}):
            raise Refused(reason)


def shapes_of(arguments: Arguments) -> list[list[int]]:
    return [list(tensor.shape) for tensor in _C.tensors_in(arguments)]
