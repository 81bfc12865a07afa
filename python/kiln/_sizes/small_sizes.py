"""Finds the sizes of 0 and 1 at which an op's results do not have the sizes that export worked out.

Export takes `x[:2]` to have two rows, and a model that reads that size puts the number into its trace. Such a formula
comes of a bound on a sum or product of sizes, so if it fails anywhere beside a small size, it fails where each other
size is at one of its ends. An op sees only a few symbols, so this stays cheap where a model has many.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from .expressions import allowing_zero, as_sympy, names_in, value_of
from .importing import SymbolicTrace

type Values = Mapping[str, int]

# It stands for the top of a range that has none. The product of a few must not overflow.
_LARGE = 2**14
_LONGEST_SEARCH = 64
_MOST_SYMBOLS = 4
_BOUNDS = (sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt)
_SQUEEZES = (torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy)


class _Layout(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]


class _Call(NamedTuple):
    """An op with its flattened arguments and results. A model's layers repeat the same few."""

    op: Any
    nesting: pytree.TreeSpec
    arguments: tuple[Any, ...]
    results: tuple[Any, ...]


def add_conditions_of_ops(trace: SymbolicTrace, module: GraphModule, example: Values) -> None:
    """`module` is the graph that the trace was imported from."""
    nodes = [
        node
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload) and torch.Tag.pointwise not in node.target.tags
    ]
    trace.conditions += (sympy.Ne(allowing_zero(size), 1) for node in nodes for size in _sizes_spared_by(node))
    small = {symbol.name: range(one.lowest, 2) for symbol, one in trace.symbols.items()}
    ends = {symbol.name: _ends(trace, symbol, example[symbol.name]) for symbol in trace.symbols}
    symbols = {symbol.name: allowing_zero(symbol) for symbol in trace.symbols}
    mode = FakeTensorMode()
    for call in dict.fromkeys(map(_call_of, nodes)):
        names = sorted(set().union(*map(names_in, _expressions_in(call))) & symbols.keys())
        for corner in _corners({name: small[name] for name in names}):
            if not trace.allows(corner):
                continue
            others = {name: ends[name] for name in names if name not in corner}
            points = (corner | dict(zip(others, one, strict=True)) for one in itertools.product(*others.values()))
            if len(names) > _MOST_SYMBOLS or not _holds_beside(call, trace, list(points), mode):
                trace.conditions.append(sympy.Or(*(sympy.Ne(symbols[name], value) for name, value in corner.items())))


def _holds_beside(call: _Call, trace: SymbolicTrace, points: Sequence[Values], mode: FakeTensorMode) -> bool:
    """`points` are the ends of the other sizes beside one choice of small ones."""
    if allowed := [point for point in points if trace.allows(point)]:
        return all(_keeps_its_sizes(call, point, mode) for point in allowed)
    # A bound that fails at every end fails between them too, but a test of a remainder need not.
    bounds = [one for one in trace.conditions if isinstance(one, _BOUNDS) and names_in(one) <= points[0].keys()]
    return any(not any(value_of(bound, point) for point in points) for bound in bounds)


def _sizes_spared_by(node: Node) -> list[torch.SymInt]:
    """The sizes that a squeeze would drop if they were 1."""
    if getattr(node.target, "overloadpacket", None) not in _SQUEEZES:
        return []
    sizes = node.all_input_nodes[0].meta["val"].shape
    dims = pytree.tree_leaves((node.args[1:], node.kwargs.get("dim", ()))) or range(len(sizes))
    return [sizes[dim] for dim in dims if sizes and isinstance(sizes[dim], torch.SymInt)]


def _ends(trace: SymbolicTrace, symbol: sympy.Symbol, example: int) -> set[int]:
    """The least value from 2 up and the greatest that the conditions allow."""
    declared = trace.symbols[symbol]
    values = range(max(declared.lowest, 2), min(declared.highest, max(_LARGE, example)) + 1)
    return {
        next((value for value in ordered[:_LONGEST_SEARCH] if trace.allows({symbol.name: value})), example)
        for ordered in (values, values[::-1])
    }


def _corners(small: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Each way to give some symbols their small values, those with the fewest first."""
    for count in range(1, min(len(small), _MOST_SYMBOLS) + 1):
        for names in itertools.combinations(small, count):
            for values in itertools.product(*(small[name] for name in names)):
                yield dict(zip(names, values, strict=True))


def _call_of(node: Node) -> _Call:
    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            strides = value.stride() if value.layout == torch.strided else ()
            return _Layout(value.dtype, tuple(map(as_sympy, value.shape)), tuple(map(as_sympy, strides)))
        return as_sympy(value) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value

    arguments, nesting = pytree.tree_flatten(
        torch.fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    )
    results = [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
    return _Call(node.target, nesting, tuple(map(describe, arguments)), tuple(map(describe, results)))


def _expressions_in(call: _Call) -> Iterator[Any]:
    for value in (*call.arguments, *call.results):
        if isinstance(value, _Layout):
            yield from (*value.sizes, *value.strides)
        elif isinstance(value, sympy.Basic):
            yield value


def _keeps_its_sizes(call: _Call, values: Values, mode: FakeTensorMode) -> bool:
    def shape_of(sizes: Sequence[Any]) -> Any:
        return tuple(value_of(size, values) for size in sizes)

    def made(value: Any) -> Any:
        if isinstance(value, _Layout):
            return torch.empty_strided(shape_of(value.sizes), shape_of(value.strides), dtype=value.dtype)
        return value_of(value, values) if isinstance(value, sympy.Basic) else value

    if not call.results:
        return True
    try:
        with mode:
            args, kwargs = pytree.tree_unflatten(map(made, call.arguments), call.nesting)
            results = pytree.tree_leaves(call.op(*args, **kwargs))
    except Exception:  # An op rejects sizes with errors of any type.
        return False
    actual = [tuple(result.shape) for result in results if isinstance(result, torch.Tensor)]
    return actual == [shape_of(result.sizes) for result in call.results]
