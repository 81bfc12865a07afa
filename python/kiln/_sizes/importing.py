"""Turns the graph of an exported program into a trace, with one node for each call that the recorder would see."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from .. import _C
from .expressions import Unsupported, allowing_zero, as_sympy, convert, names_in, read_guard, value_of
from .recurrent import real_op

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
# They check what the signature and the conditions already fix.
_CHECKS = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size")
# It checks no sizes, so a file may not call it.
_DECOMPOSED_BATCH_NORM = "aten::_native_batch_norm_legit_no_training"


@dataclass
class Range:
    name: str
    lowest: int
    highest: int


@dataclass
class SymbolicTrace:
    """Its ranges and conditions may still be changed before it is built."""

    # For each of the call's tensors, in the program's order: its value, and its sizes in terms of the symbols.
    inputs: list[tuple[int, list[Any]]]
    symbols: dict[sympy.Symbol, Range]
    # In symbols of the same names that may be 0.
    conditions: list[Any] = field(default_factory=list)
    captures: list[torch.Tensor] = field(default_factory=list)
    # The rest of what `_C.Trace` takes.
    body: dict[str, Any] = field(default_factory=dict)
    # Those of the conditions that come of the model's own branches.
    decisions: list[Any] = field(default_factory=list)
    # A size that depends on the symbols came to 1 in the example, and export then holds it at 1.
    shrinks_to_one: bool = False
    # The model asked how a tensor lies in memory.
    depends_on_strides: bool = False

    def values_for(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """What inputs of these shapes make of each symbol, by its name in the expressions."""
        values: dict[str, int] = {}
        for (_, sizes), shape in zip(self.inputs, shapes, strict=True):
            for size, actual in zip(sizes, shape, strict=True):
                if len(names := names_in(size)) == 1 and not names <= values.keys() and size.is_polynomial():
                    (name,) = names
                    start = value_of(size, {name: 0})
                    values[name] = (actual - start) // (value_of(size, {name: 1}) - start)
        if len(values) < len(self.symbols):
            raise Unsupported("no size of an input gives the value of one of its symbols")
        return values

    def shapes_at(self, values: Mapping[str, int]) -> list[list[int]]:
        return [[value_of(size, values) for size in sizes] for _, sizes in self.inputs]

    def allows(self, values: Mapping[str, int]) -> bool:
        """Whether the conditions hold, as far as these values decide them."""
        return all(value_of(one, values) for one in self.conditions if names_in(one) <= values.keys())

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        values = self.values_for(shapes)
        is_in_range = all(one.lowest <= values[symbol.name] <= one.highest for symbol, one in self.symbols.items())
        return is_in_range and self.shapes_at(values) == shapes and self.allows(values)

    def open_at_one_value(self, place: tuple[int, int], symbol: sympy.Symbol, declared: Range) -> None:
        """Makes a fixed size of an input the only symbol, with the condition that it keeps its value."""
        value, sizes = self.inputs[place[0]]
        size, sizes[place[1]] = sizes[place[1]], symbol
        self.body["sizes"][value][place[1]] = _C.Expression.symbol(0)
        self.symbols = {symbol: replace(declared, lowest=min(declared.lowest, int(size)))}
        self.conditions.append(sympy.Eq(allowing_zero(symbol), size))

    def build(self, input_order: Sequence[int]) -> _C.Trace:
        """With the inputs at these positions of `inputs`."""
        conditions = [condition for condition in dict.fromkeys(self.conditions) if condition is not sympy.true]
        return _C.Trace(
            inputs=[self.inputs[position][0] for position in input_order],
            symbols=[_C.Symbol(one.name, one.lowest, one.highest, one.lowest) for one in self.symbols.values()],
            conditions=[convert(condition, list(map(allowing_zero, self.symbols))) for condition in conditions],
            **self.body,
        )


def import_program(program: ExportedProgram, module: GraphModule, weights: Sequence[torch.Tensor]) -> SymbolicTrace:
    """`module` is the program's own. Its last inputs stand for `weights`, and its other tensors are the call's."""
    placeholders = module.graph.find_nodes(op="placeholder")
    given = placeholders[: len(placeholders) - len(weights)]
    if any(isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat) for node in given):
        raise Unsupported("one of its arguments is a dynamic number, and only tensors' sizes can be dynamic")
    inputs = [node for node in given if isinstance(node.meta.get("val"), torch.Tensor)]

    importer = _Importer(_ranges_of(program, inputs))
    trace = importer.trace
    known: dict[Node, Any] = dict(zip(placeholders[len(given) :], weights, strict=True))
    for node in inputs:
        known[node] = importer.define(node.meta["val"])
        trace.inputs.append((known[node].id, [as_sympy(size) for size in node.meta["val"].shape]))
    results = importer.run(module, [known.get(node, node.meta.get("val")) for node in placeholders])
    importer.finish(results)

    args, kwargs = program.call_spec.in_spec.unflatten([node.meta.get("val") for node in placeholders])
    names = program.module_call_graph[0].signature.forward_arg_names or []
    trace.conditions += [
        allowing_zero(read_guard(code, dict(zip(names, args, strict=False)) | kwargs)) for code in program._guards_code
    ]
    return trace


def _ranges_of(program: ExportedProgram, inputs: Sequence[Node]) -> dict[sympy.Symbol, Range]:
    ranges: dict[sympy.Symbol, Range] = {}
    for node in inputs:
        for dim, size in enumerate(node.meta["val"].shape):
            for symbol in as_sympy(size).free_symbols - ranges.keys():
                bounds = program.range_constraints[symbol]
                ranges[symbol] = Range(
                    f"{node.name}_{dim}", int(max(bounds.lower, 0)), int(min(bounds.upper, _C.NO_LIMIT))
                )
    return ranges


class _Importer:
    """A node stands for a value, a tensor that is not captured yet, a number, or a list of those."""

    def __init__(self, ranges: dict[sympy.Symbol, Range]) -> None:
        self.trace = SymbolicTrace([], ranges)
        self._symbols = list(ranges)
        self._nodes: list[_C.TraceNode] = []
        self._sizes: list[list[Any]] = []
        self._captured: dict[int, _C.Value] = {}

    def define(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return [self.define(item) for item in result]
        if isinstance(result, torch.Tensor):
            self._sizes.append([convert(as_sympy(size), self._symbols) for size in result.shape])
            return _C.Value(len(self._sizes) - 1)
        if result is not None:
            raise Unsupported("one of its ops returns a number beside its tensors")
        return None

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        known = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        *calls, output = module.graph.nodes
        for node in calls:
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(module)
            elif node.op != "placeholder":
                known[node] = self._call(node, *torch.fx.map_arg((node.args, node.kwargs), known.__getitem__))
        return torch.fx.map_arg(output.args[0], known.__getitem__)

    def finish(self, results: Sequence[Any]) -> None:
        if any(isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool) for result in results):
            raise Unsupported("it returns a number that depends on its sizes. Return it in a tensor")
        outputs = [self._value(result).id for result in results if isinstance(result, _C.Value | torch.Tensor)]
        captures = [value.id for value in self._captured.values()]
        self.trace.body = {"captures": captures, "nodes": self._nodes, "outputs": outputs, "sizes": self._sizes}

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        target = real_op(node.target)
        result: Any = node.meta.get("val")
        if isinstance(result, _NUMBERS):
            convert(as_sympy(result), self._symbols)
            return result
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.run(args[1], args[2:])
        if target is torch.ops.higher_order.wrap_with_autocast and not args[2]:
            return self.run(args[4], args[5:])
        if not isinstance(target, torch._ops.OpOverload):
            raise Unsupported(f"it calls {getattr(target, '__name__', target)}, which is not an ATen op")
        schema = target._schema
        if schema.name == "aten::_assert_scalar":
            self.trace.conditions.append(allowing_zero(args[0]))
            return None
        if schema.name in _CHECKS or target.namespace == "profiler":
            return None
        # The two are what `torch.tensor` leaves in a graph.
        if schema.name == "aten::detach_" and node.all_input_nodes[0].target is torch.ops.aten.lift_fresh_copy.default:
            return args[0]
        op = "aten::clone" if schema.name == "aten::lift_fresh_copy" else target.name()

        named = dict(zip((formal.name for formal in schema.arguments), args, strict=False)) | kwargs
        if op == _DECOMPOSED_BATCH_NORM and all(user.args[1:] == (0,) for user in node.users):
            named |= {"training": False, "cudnn_enabled": False}
            return [self._add_node("aten::batch_norm", named, result[0], returns=1)]
        return self._add_node(op, named, result, len(schema.returns))

    def _add_node(self, op: str, named: dict[str, Any], result: Any, returns: int) -> Any:
        arguments = [_C.NamedArgument(name, self._argument(value)) for name, value in named.items()]
        defined = self.define(result) if returns else []
        results = [self._argument(value) for value in ([defined] if returns == 1 else defined)]
        self._nodes.append(_C.TraceNode(op, arguments, results))
        return defined

    def _value(self, value: _C.Value | torch.Tensor) -> _C.Value:
        if isinstance(value, _C.Value):
            return value
        if id(value) not in self._captured:
            self._captured[id(value)] = self.define(value)
            self.trace.captures.append(value)
        return self._captured[id(value)]

    def _argument(self, value: Any) -> _C.Argument:
        if isinstance(value, _C.Value | torch.Tensor):
            value = self._value(value)
        elif isinstance(value, list | tuple):
            value = [self._argument(item) for item in value]
        elif isinstance(value, torch.SymInt | torch.SymFloat):
            value = convert(as_sympy(value), self._symbols)
        elif isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
            value = str(value).removeprefix("torch.")
        elif not isinstance(value, int | float | complex | str | None) or (type(value) is int and value >= 2**63):
            raise Unsupported(f"it gives an op a {type(value).__name__}")
        return _C.Argument(value)
