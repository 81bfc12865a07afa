"""Gives a wrapper a trace that serves the ranges of sizes which `dynamic_shapes` declares."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from .._C import NO_LIMIT
from .._errors import Error, FormatError, NotTraceable
from .._guards.undo import undoing
from .._wrapper.host import Host
from .._wrapper.table import rows_of
from .example import Example, OpenDim, Place, open_dims, sizes_above_one
from .exporting import export
from .expressions import Unsupported
from .importing import SymbolicTrace, import_program, with_plain_ops

_LARGEST_CHECKED = 512


class Declaration:
    """Calling it declares the ranges for the modes that the module is in. It exports the model only the first time."""

    def __init__(self, host: Host, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> None:
        self._host = host
        self._given = Example(args, kwargs)
        self._dims = open_dims(host.forward, self._given, dynamic_shapes)
        self._example = self._given.resized({})
        self._trace: SymbolicTrace | None = None
        # Calls at the low ends of the ranges, on which the model does something else than its exported graph.
        self._exceptions: list[Example] = []

    def __call__(self) -> None:
        host = self._host
        try:
            if self._trace is None and self._dims:
                self._trace = self._export()
            if self._trace is None or not self._trace.symbols:
                host.record_example(self._example.args, self._example.kwargs)
                return
            declare(host, self._example if _fits(self._trace, self._example) else self._exported, self._trace)
        except (Unsupported, FormatError) as reason:
            message = f"kiln.compile: {host.report().name} cannot have these dynamic sizes, because {reason}"
            raise NotTraceable(message + _advice(host)) from reason
        for example in self._exceptions:
            host.record_example(example.args, example.kwargs)

    def _export(self) -> SymbolicTrace:
        self._exported, captures = self._enlarged_example()
        tensors = [*(row.tensor for row in rows_of(self._host.module)), *captures]
        weights = list({id(tensor): tensor for tensor in tensors}.values())
        with undoing(self._host.original, self._host.modules()):
            program = with_plain_ops(export(self._host.forward, self._exported, self._dims, weights))
        trace = import_program(program, program.module(check_guards=False), weights)
        _name_symbols(trace, self._dims)
        self._check_low_ends(trace)
        self._check_repeats(trace)
        return trace

    def _enlarged_example(self) -> tuple[Example, list[torch.Tensor]]:
        """With the tensors that the model reads. A size of 1 under `Dim.AUTO` stays where the model insists on it."""
        sizes = sizes_above_one(self._example, self._dims)
        optional = {one.place for one in self._dims if one.root is None and one.dim.type == torch.export.Dim.AUTO.type}
        optional &= sizes.keys()
        *attempts, last = [set[Place](), {place for place in optional if place[1] > 0}, optional]
        for kept in (kept for kept in attempts if kept != last):
            example = self._example.resized({place: size for place, size in sizes.items() if place not in kept})
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):
                return example, self._host.dry_run(example.args, example.kwargs)
        example = self._example.resized({place: size for place, size in sizes.items() if place not in last})
        try:
            return example, self._host.dry_run(example.args, example.kwargs)
        except Exception as error:
            if isinstance(error, Error) or sizes.keys() == last:
                raise
            raise Unsupported(f"it fails when the example's sizes of 1 are made 2: {error}") from error

    def _check_repeats(self, trace: SymbolicTrace) -> None:
        """Export is given tensors that are all distinct, so it follows `if key is query` without a guard."""
        given = self._given
        if len(set(map(id, given.tensors))) < len(given.tensors) and _fits(trace, given):
            built = trace.build(_input_order(self._host, self._example))
            if clause := self._host.difference(given.args, given.kwargs, built, trace.captures):
                raise Unsupported(f"where it is given one tensor twice, as in the example, {clause}")

    def _check_low_ends(self, trace: SymbolicTrace) -> None:
        """Export assumes that no size is 1, so it follows `if x.shape[0] > 1` without a guard."""
        typical = _symbol_values(trace, self._exported)
        lowest = {symbol: one.lowest for symbol, one in trace.symbols.items() if one.lowest < typical[symbol]}
        agreeing = {symbol: value for symbol, value in lowest.items() if self._check(trace, typical, {symbol: value})}
        if len(agreeing) > 1:
            self._check(trace, typical, agreeing)

    def _check(self, trace: SymbolicTrace, typical: Mapping[Any, int], low: Mapping[Any, int]) -> bool:
        """Leaves these low values out of the trace, unless the model agrees with it on them."""
        guarded = trace.conditions
        if set(low.values()) == {1}:
            # Most guards against a size of 1 are export's own, about memory order, so the model is asked instead.
            is_low = sympy.And(*(sympy.Eq(symbol, 1) for symbol in low))
            trace.conditions = [one if _may_hold(one, low) else sympy.Or(one, is_low) for one in guarded]
        values = {**typical, **low}
        if not _meets_conditions(trace, values):
            values = {symbol: one.lowest for symbol, one in trace.symbols.items()} | dict(low)
        # What a model does about a size of 1 may depend on its other sizes.
        largest = _LARGEST_CHECKED if len(values) <= 3 else _LARGEST_CHECKED // 16
        high = {symbol: max(min(one.highest, largest), typical[symbol]) for symbol, one in trace.symbols.items()}
        needs_high = 1 in low.values() and len(low) < len(values)
        if self._agrees(trace, values) and not (needs_high and self._agrees(trace, high | dict(low)) is False):
            return True
        trace.conditions = guarded
        if all(_may_hold(one, low) for one in guarded):
            guarded.append(sympy.Or(*(sympy.Ne(symbol, value) for symbol, value in low.items())))
        return False

    def _agrees(self, trace: SymbolicTrace, values: Mapping[Any, int]) -> bool | None:
        """None where the trace does not hold for these values, or the model raises an error."""
        if not _meets_conditions(trace, values):
            return None
        example = self._exported.resized(_sizes_at(trace, values)).varied()
        with contextlib.suppress(Exception):
            order = _input_order(self._host, example)
            if not self._host.difference(example.args, example.kwargs, trace.build(order), trace.captures):
                return True
            self._exceptions.append(example)
            return False
        return None


def declare(host: Host, example: Example, trace: SymbolicTrace) -> None:
    """The trace's inputs stand beside the example's tensors."""
    host.declare(example.args, example.kwargs, trace.build(_input_order(host, example)), trace.captures)


def _input_order(host: Host, example: Example) -> list[int]:
    positions = {id(tensor): position for position, tensor in enumerate(example.tensors)}
    return [positions[id(tensor)] for tensor in host.inputs_of(example.args, example.kwargs)]


def _name_symbols(trace: SymbolicTrace, dims: Sequence[OpenDim]) -> None:
    """The first `Dim` that a symbol stands for decides, or else the first hint."""
    for one in sorted(dims, key=lambda one: one.root is None)[::-1]:
        size = trace.inputs[one.place[0]][1][one.place[1]]
        if one.root is not None and size.free_symbols:
            (symbol,) = size.free_symbols
            found = trace.symbols[symbol]
            found.name, found.lowest = one.root.__name__, max(one.root.min, 1)
            found.highest = int(min(one.root.max, NO_LIMIT))
        elif size.is_Symbol:
            found = trace.symbols[size]
            found.name = f"{one.path}_{one.place[1]}"
            if found.lowest <= 2:
                found.lowest = max(one.dim.min or 1, 1)


def _symbol_values(trace: SymbolicTrace, example: Example) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for (_, sizes), tensor in zip(trace.inputs, example.tensors, strict=True):
        for size, actual in zip(sizes, tensor.shape, strict=True):
            if len(size.free_symbols) == 1 and size.is_polynomial():
                (symbol,) = size.free_symbols
                start = size.subs(symbol, 0)
                values.setdefault(symbol, (actual - start) // (size.subs(symbol, 1) - start))
    return values


def _sizes_at(trace: SymbolicTrace, values: Mapping[Any, int]) -> dict[Place, int]:
    return {
        (position, dim): int(size.subs(values))
        for position, (_, sizes) in enumerate(trace.inputs)
        for dim, size in enumerate(sizes)
    }


def _meets_conditions(trace: SymbolicTrace, values: Mapping[Any, int]) -> bool:
    with contextlib.suppress(ZeroDivisionError):
        return all(condition.subs(values) is sympy.true for condition in trace.conditions)
    return False


def _may_hold(condition: Any, values: Mapping[Any, int]) -> bool:
    """For values of only some of its symbols."""
    with contextlib.suppress(ZeroDivisionError):
        return condition.subs(values) is not sympy.false
    return False


def _fits(trace: SymbolicTrace, example: Example) -> bool:
    values = _symbol_values(trace, example)
    tensors = example.tensors
    return (
        all(one.lowest <= values[symbol] <= one.highest for symbol, one in trace.symbols.items())
        and all(tensors[position].shape[dim] == size for (position, dim), size in _sizes_at(trace, values).items())
        and _meets_conditions(trace, values)
    )


def _advice(host: Host) -> str:
    if any(isinstance(module, torch.jit.ScriptModule) for module in host.modules()):
        return "\nTorchScript fixes each size that it reads. Leave dynamic_shapes out, and each new shape is traced."
    return ""
