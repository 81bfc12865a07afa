"""Makes a trace with symbols from one example, with the conditions under which it is what the model does."""

import contextlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .._C import NO_LIMIT
from .._guards.undo import undoing
from .._wrapper.host import Host
from .._wrapper.table import rows_of
from .decisions import Decisions
from .example import Example, OpenDim
from .exporting import export
from .expressions import allowing_zero
from .importing import SymbolicTrace, import_program
from .small_sizes import add_conditions_of_ops
from .transforms import plain_module


def prove(host: Host, example: Example, dims: Sequence[OpenDim], captures: Sequence[torch.Tensor]) -> SymbolicTrace:
    """The example's open sizes are at least 2, and `captures` are the tensors that the model reads for it."""
    tensors = [*(row.tensor for row in rows_of(host.module)), *captures]
    weights = list({id(tensor): tensor for tensor in tensors}.values())
    decisions = Decisions()
    with undoing(host.original, host.modules()):
        program = export(host, example, dims, weights, decisions)
    program, module, conditions = plain_module(program)
    trace = import_program(program, module, weights)
    trace.conditions += conditions
    trace.decisions, trace.depends_on_strides = decisions.conditions(), decisions.depends_on_strides
    trace.shrinks_to_one = any(isinstance(one, sympy.Eq) and one.rhs == 1 for one in trace.conditions)
    _name_symbols(trace, dims)
    trace.conditions = [*(one for one in trace.conditions if not _is_about_strides(one)), *trace.decisions]
    drop_needless_conditions(trace)
    add_conditions_of_ops(trace, module, trace.values_for(example.shapes))
    drop_needless_conditions(trace)
    return trace


def drop_needless_conditions(trace: SymbolicTrace) -> None:
    ranges = {allowing_zero(symbol): ValueRanges(one.lowest, one.highest) for symbol, one in trace.symbols.items()}

    def always_holds(condition: Any) -> bool:
        with contextlib.suppress(Exception):  # PyTorch cannot bound every function.
            return bound_sympy(condition, ranges).lower is sympy.true
        return False

    trace.conditions = [one for one in dict.fromkeys(trace.conditions) if not always_holds(one)]


def _is_about_strides(guard: Any) -> bool:
    """Ops ask whether a size is 1 to lay out their results. Where the model asks, it is among its decisions too."""
    return isinstance(guard, sympy.Ne) and guard.rhs == 1 and not guard.lhs.has(functions.Mod, functions.PythonMod)


def _name_symbols(trace: SymbolicTrace, dims: Sequence[OpenDim]) -> None:
    """The first `Dim` that a symbol stands for decides, or else the first hint."""
    for one in sorted(dims, key=lambda one: one.root is None)[::-1]:
        size = trace.inputs[one.place[0]][1][one.place[1]]
        if one.root is not None and size.free_symbols:
            (symbol,) = size.free_symbols
            found = trace.symbols[symbol]
            found.name, found.lowest = one.root.__name__, one.root.min
            found.highest = int(min(one.root.max, NO_LIMIT))
        elif size.is_Symbol:
            found = trace.symbols[size]
            found.name = one.name or one.default_name
            if found.lowest <= 2:
                found.lowest = 1 if one.dim.min is None else one.dim.min
