"""Finds the sizes that a first trace leaves out, such as a special case for one row, and gives them traces too.

Each trace has its own proof, so what is tried here decides only which sizes are served, and never a result.
"""

import contextlib
import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from .._C import NO_LIMIT
from .._errors import FormatError
from .._wrapper.host import Host
from .example import Example, OpenDim, Place, by_place
from .expressions import Unsupported, names_in, value_of
from .importing import SymbolicTrace
from .proving import prove

type Values = Mapping[str, int]

_MOST_TRACES = 16
_MOST_RUNS = 48
_MOST_FAILURES_IN_A_ROW = 3
_MOST_COMBINED_SYMBOLS = 4
# The model is run for each trace, so a branch on a larger size is not followed unless the example is about as large.
_LARGEST_THRESHOLD = 2048
_NEARBY = 16


class Piece(NamedTuple):
    example: Example
    # None where the example is recorded as it is, for its own sizes alone.
    trace: SymbolicTrace | None

    def serves(self, shapes: Sequence[Sequence[int]]) -> bool:
        return self.trace.fits(shapes) if self.trace else self.example.shapes == shapes


class Cover:
    """Searches the values of the first trace's symbols, outwards from the example.

    Without `all_sizes`, it looks only beside sizes of 0 and 1, and beyond an example that the model shrinks to 1.
    """

    def __init__(
        self, host: Host, example: Example, first: SymbolicTrace, dims: Sequence[OpenDim], *, all_sizes: bool
    ) -> None:
        self._host, self._example, self._first, self._dims = host, example, first, dims
        self._all_sizes = all_sizes
        self._typical = first.values_for(example.shapes)
        self._ranges = {symbol.name: self._declared_range(symbol) for symbol in first.symbols}
        # Of many symbols, such as a cache's, those that are equal in the example move together.
        groups: dict[object, list[sympy.Symbol]] = {}
        for symbol in first.symbols:
            is_alone = len(first.symbols) <= _MOST_COMBINED_SYMBOLS
            groups.setdefault(symbol if is_alone else self._typical[symbol.name], []).append(symbol)
        self._groups = [[symbol.name for symbol in group] for group in groups.values()]
        self._names = {symbol: first.symbols[group[0]].name for group in groups.values() for symbol in group}
        self._pieces = [Piece(example, first)]
        self._runs = 0

    def search(self) -> list[Piece]:
        """The pieces beside the first."""
        limited = {name for condition in self._first.conditions for name in names_in(condition)}
        for symbol, one in self._first.symbols.items():
            if self._ranges[symbol.name] != range(one.lowest, one.highest + 1):
                limited.add(symbol.name)
        waiting, seen = deque([self._typical, *self._corners(self._typical)]), set()
        while waiting:
            start = waiting.popleft()
            if (key := tuple(start.values())) in seen:
                continue
            seen.add(key)
            if not self._is_settled(start) and not self._add(start):
                continue
            has_first_trace = self._first.fits(self._first.shapes_at(start))
            for group in self._groups:
                if start[group[0]] >= 2 and not (has_first_trace and limited.isdisjoint(group)):
                    for values in self._add_along(start, group):
                        waiting += [values, *self._corners(values)]
        return self._pieces[1:]

    def _declared_range(self, symbol: sympy.Symbol) -> range:
        """Export narrows the range of a hint to that of the first trace."""
        dims = [one for one in self._dims if symbol in self._size_at(one.place).free_symbols]
        hints = [one.dim for one in dims if self._size_at(one.place) == symbol]
        if not hints or any(one.root is not None for one in dims):
            return range(self._first.symbols[symbol].lowest, self._first.symbols[symbol].highest + 1)
        lowest = max(1 if hint.min is None else hint.min for hint in hints)
        return range(lowest, min(NO_LIMIT, *(hint.max or NO_LIMIT for hint in hints)) + 1)

    def _size_at(self, place: Place) -> Any:
        return self._first.inputs[place[0]][1][place[1]]

    def _add_along(self, start: Values, group: Sequence[str]) -> Iterator[Values]:
        """Varies one group of symbols, and yields the values that got a trace."""
        current = start[group[0]]
        candidates = self._candidates(group, current)
        for ordered in (
            [one for one in candidates[::-1] if one < current],
            [one for one in candidates if one > current],
        ):
            failures = 0
            for values in ({**start, **dict.fromkeys(group, value)} for value in ordered):
                if failures < _MOST_FAILURES_IN_A_ROW and not self._is_settled(values):
                    failures = 0 if self._add(values) else failures + 1
                    if failures == 0:
                        yield values

    def _candidates(self, group: Sequence[str], current: int) -> list[int]:
        """Values on both sides of each number that a trace compares with, and some of each remainder and magnitude."""
        traces = [piece.trace for piece in self._pieces if piece.trace]
        numbers = {end for trace in traces for one in trace.symbols.values() for end in (one.lowest, one.highest)}
        numbers |= {abs(int(atom)) for trace in traces for one in trace.conditions for atom in one.atoms(sympy.Integer)}
        numbers |= {2**power for power in range(_LARGEST_THRESHOLD.bit_length())}
        values = {number + step for number in numbers for step in (-1, 0, 1)}
        values |= {*range(current - _NEARBY, current + _NEARBY)}
        largest = max(_LARGEST_THRESHOLD, 2 * self._typical[group[0]]) + 1
        return sorted(value for value in values if 2 <= value <= largest and self._admits(group, value))

    def _admits(self, group: Sequence[str], value: int) -> bool:
        return all(value in self._ranges[name] for name in group)

    def _corners(self, start: Values) -> list[Values]:
        """`start` with some of its sizes small, ones before zeros. Of many groups, one at a time or all at once."""
        small = [
            [dict.fromkeys(group, value) for value in (1, 0) if self._admits(group, value)] for group in self._groups
        ]
        if len(small) <= _MOST_COMBINED_SYMBOLS:
            choices = list(itertools.product(*([{}, *own] for own in small)))[1:]
        else:
            choices = [*((one,) for own in small for one in own), tuple(own[0] for own in small if own)]
        corners: list[Values] = [functools.reduce(operator.or_, choice, dict(start)) for choice in choices]
        return sorted(corners, key=lambda one: (0 in one.values(), sum(value < 2 for value in one.values())))

    def _is_settled(self, values: Values) -> bool:
        """Whether a trace serves these values, or none is wanted for them."""
        first = self._first
        if not self._all_sizes and min(values.values()) >= 2:
            is_wanted = first.shrinks_to_one and all(value_of(one, values) for one in first.decisions)
            if not is_wanted:
                return True
        shapes = self._first.shapes_at(values)
        return any(piece.serves(shapes) for piece in self._pieces)

    def _add(self, values: Values) -> bool:
        """False where the model rejects these sizes, or the search has cost enough."""
        if len(self._pieces) == _MOST_TRACES or self._runs == _MOST_RUNS:
            return False
        self._runs += 1
        sizes = by_place(self._first.shapes_at(values))
        try:
            example, captures = first_that_runs(self._host, self._example.resized(sizes))
        except Exception:  # The model's own, of any type.
            return False
        try:
            trace = prove(self._host, example, list(self._open_dims(values, sizes)), captures)
        except (Unsupported, FormatError):
            # Each other size on this side would cost an export that fails too.
            self._runs = min(self._runs + _MOST_RUNS // 4, _MOST_RUNS)
            self._pieces.append(Piece(example, None))
            return True
        if not trace.symbols:
            self._give_a_symbol(trace, sizes)
        self._pieces.append(Piece(example, trace if trace.symbols and trace.fits(example.shapes) else None))
        return True

    def _give_a_symbol(self, trace: SymbolicTrace, sizes: Mapping[Place, int]) -> None:
        """Only a trace with symbols can be declared, and a recording would hold the branches that export skips."""
        for one in self._dims:
            if (symbol := self._size_at(one.place)).is_Symbol and sizes[one.place] < 2:
                trace.open_at_one_value(one.place, symbol, self._first.symbols[symbol])
                return

    def _open_dims(self, values: Values, sizes: Mapping[Place, int]) -> Iterator[OpenDim]:
        """Export is told no ranges that it must prove, so that it follows a branch on a size in place of refusing."""
        for one in self._dims:
            size = self._size_at(one.place)
            if sizes[one.place] >= 2 and any(values[name] >= 2 for name in names_in(size)):
                bounds = self._ranges[size.name] if size.is_Symbol else range(1, NO_LIMIT + 1)
                hint = torch.export.Dim.AUTO(min=bounds[0], max=None if bounds[-1] == NO_LIMIT else bounds[-1])
                yield OpenDim(one.place, hint, one.path, self._names.get(size))


def first_that_runs(host: Host, example: Example) -> tuple[Example, list[torch.Tensor]]:
    """With the tensors that the model reads. An index or offset may not suit sizes that were made up, but 0 does."""
    try:
        return example, host.dry_run(example.args, example.kwargs)
    except (RuntimeError, IndexError):
        if zeroed := example.with_zeros_for_integers():
            with contextlib.suppress(RuntimeError, IndexError):
                return zeroed, host.dry_run(zeroed.args, zeroed.kwargs)
        raise
