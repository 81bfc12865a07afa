"""Turns `torch.export`'s symbolic sizes and guards into a trace's expressions."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from .._C import Expression


class Unsupported(Exception):
    """Says why a graph cannot become a trace with symbols, as a clause that follows "because"."""


# By the name of the class in SymPy or PyTorch. With more than two operands they nest.
_KINDS = {
    "add": ("Add",),
    "multiply": ("Mul",),
    "floor_divide": ("FloorDiv", "CleanDiv"),
    "modulo": ("Mod", "PythonMod"),
    "min": ("Min", "And"),
    "max": ("Max", "Or"),
    "equal": ("Equality",),
    "not_equal": ("Unequality",),
    "less": ("StrictLessThan",),
    "less_or_equal": ("LessThan",),
    "divide": ("IntTrueDiv", "FloatTrueDiv"),
    "power": ("FloatPow",),
    "floor": ("FloorToInt", "floor"),
    "truncate": ("TruncToInt",),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
_HIGHEST_POWER = 8


def as_sympy(number: Any) -> Any:
    return (
        number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(number)
    )


def allowing_zero(number: Any) -> Any:
    """Its expression in symbols that may be 0. With export's own, SymPy would take `size != 0` for true."""
    expression = as_sympy(number)
    return expression.xreplace(
        {one: sympy.Symbol(one.name, integer=True, nonnegative=True) for one in expression.free_symbols}
    )


@functools.lru_cache(maxsize=4096)
def names_in(expression: Any) -> frozenset[str]:
    return frozenset(symbol.name for symbol in expression.free_symbols)


def value_of(expression: Any, values: Mapping[str, int]) -> Any:
    """A plain number or truth value, given the symbols' values by name. None where it divides by zero."""
    return _value_of(expression, tuple((name, values[name]) for name in names_in(expression)))


@functools.lru_cache(maxsize=16384)
def _value_of(expression: Any, values: tuple[tuple[str, int], ...]) -> Any:
    named = dict(values)
    try:
        result = expression.xreplace({one: sympy.Integer(named[one.name]) for one in expression.free_symbols})
    except (ZeroDivisionError, AssertionError):  # PyTorch's `Mod` asserts that its operands are not negative.
        return None
    if result is sympy.true or result is sympy.false:
        return bool(result)
    return int(result) if result.is_Integer else float(result) if result.is_Number else None


def convert(expression: Any, symbols: Sequence[sympy.Symbol]) -> Any:
    """An `Expression` or a plain number. A symbol's number is its position in `symbols`."""
    if expression.is_Symbol:
        if expression not in symbols:
            raise Unsupported("one of its sizes or numbers depends on the values in a tensor")
        return Expression.symbol(symbols.index(expression))
    if expression.is_Integer or expression in (sympy.true, sympy.false):
        return int(expression) if expression.is_Integer else int(bool(expression))
    if expression.is_Number:
        return float(expression)
    if exact := _exact_scaling(expression):
        return convert(exact, symbols)
    name = type(expression).__name__
    operands = [convert(operand, symbols) for operand in expression.args]
    if name in _KIND_OF:
        kind = _KIND_OF[name]
        return Expression(kind, operands) if len(operands) == 1 else _nested(kind, operands)
    match name, operands:
        case "GreaterThan" | "StrictGreaterThan", _:
            return convert(expression.reversed, symbols)
        case "Not", [inner]:
            return Expression("equal", [inner, 0])
        case "Identity", [inner]:
            return inner
        case "ToFloat", [inner]:
            return Expression("multiply", [1.0, inner])
        case "OpaqueUnaryFn_sqrt", [inner]:
            return Expression("power", [inner, 0.5])
        case "CeilToInt" | "ceiling", [inner]:
            return Expression("subtract", [0, Expression("floor", [Expression("subtract", [0, inner])])])
        case "Pow" | "PowByNatural", [base, int(count)] if 1 <= count <= _HIGHEST_POWER:
            return _nested("multiply", [base] * count)
    raise Unsupported(f"it computes {expression} from its sizes, which a trace cannot express")


def _nested(kind: str, operands: list[Any]) -> Any:
    return functools.reduce(lambda left, right: Expression(kind, [left, right]), operands)


def _exact_scaling(expression: Any) -> Any:
    """`int(size * 1.5)`, as interpolation computes it, in integers, which the compiler can follow."""
    if isinstance(expression, functions.TruncToInt | functions.FloorToInt):
        factor, scaled = expression.args[0].as_coeff_Mul()
        numerator, denominator = float(factor).as_integer_ratio()
        if isinstance(scaled, functions.ToFloat) and 0 < numerator < 2**16 and denominator < 2**16:
            size = scaled.args[0]
            if isinstance(expression, functions.FloorToInt) or size.is_nonnegative:
                return functions.FloorDiv(numerator * size, denominator)
    return None


_GUARD_OPERATORS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: functions.FloorDiv,
    ast.Div: functions.FloatTrueDiv,
    ast.Mod: functions.PythonMod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: sympy.Not,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    "min": functions.Min,
    "max": functions.Max,
    "torch.sym_min": functions.Min,
    "torch.sym_max": functions.Max,
    "float": functions.ToFloat,
    "torch.sym_float": functions.ToFloat,
    "math.floor": functions.FloorToInt,
    "math.ceil": functions.CeilToInt,
    "math.trunc": functions.TruncToInt,
}


def read_guard(code: str, arguments: Mapping[str, Any]) -> Any:
    """One of an exported program's guards, such as "L['x'].size()[0] % 2 == 0". `arguments` stands for `L`."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return sympy.sympify(value, strict=True)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _GUARD_OPERATORS[type(op)](read(left), read(right))
            case ast.UnaryOp(op, operand):
                return _GUARD_OPERATORS[type(op)](read(operand))
            case ast.BoolOp(op, operands):
                return _GUARD_OPERATORS[type(op)](*map(read, operands))
            case ast.Call(function, operands) if ast.unparse(function) in _GUARD_OPERATORS:
                return _GUARD_OPERATORS[ast.unparse(function)](*map(read, operands))
        return as_sympy(reach(node))

    def reach(node: ast.expr) -> Any:
        match node:
            case ast.Name("L"):
                return arguments
            # A program names the items of `*args` "args_0" and so on.
            case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant(name)), ast.Constant(int(position))) if (
                name not in arguments
            ):
                return arguments[f"{name!s}_{position}"]
            case ast.Subscript(owner, ast.Constant(key)):
                return reach(owner)[key]
            case ast.Call(ast.Attribute(owner, "size" | "stride" | "storage_offset" as method), []):
                return getattr(reach(owner), method)()
            case ast.Attribute(owner, name):
                return getattr(reach(owner), name)
        raise KeyError(ast.unparse(node))

    try:
        return read(ast.parse(code, mode="eval").body)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise Unsupported(f"it holds only where {code}, which a trace cannot express") from error
