"""What a recorded run is given in place of a float.

It is no subclass of float, since compiled code could then read its value unseen.
"""

import math
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._guards.monitor import Abandoned
from . import tensor_ops

# Every integer up to this is a float too.
_LARGEST_EXACT = 2**53


class Uses:
    """What one run did with its stand-ins."""

    def __init__(self) -> None:
        # The arguments whose values were read.
        self.needed: set[str] = set()
        self.made: list[weakref.ref[StandIn]] = []
        # Only the recording thread's ops reach the trace, and only until the run ends.
        self.thread: int | None = threading.get_ident()
        # Its next `float()` is no read, because the result is about to be exchanged for the stand-in again.
        self.excused: StandIn | None = None


class StandIn:
    __slots__ = ("__weakref__", "_kiln_sources", "_kiln_tensor", "_kiln_uses", "_kiln_value")

    def __init__(self, value: float, tensor: torch.Tensor, sources: frozenset[str], uses: Uses) -> None:
        self._kiln_value, self._kiln_tensor, self._kiln_sources, self._kiln_uses = value, tensor, sources, uses
        uses.made.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __getattr__(self, name: str) -> Any:
        getattr(0.0, name)  # An attribute that no float has tells nothing of the value.
        return getattr(read(self), name)

    def __float__(self) -> float:
        uses = self._kiln_uses
        if uses.excused is self and is_live(self):
            uses.excused = None
            return self._kiln_value
        return float(read(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        return numpy.array(read(self), dtype)

    def __bool__(self) -> bool:
        return bool(_combine(operator.ne, self, 0))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call_torch(function, args, kwargs or {})


def read(value: Any) -> Any:
    """The float that `value` stands for, where the run is over or this is another thread. Anything else stays as it is.

    The recorded run itself ends here, before a stand-in can become the key of a cache.
    """
    if type(value) is not StandIn:
        return value
    value._kiln_uses.needed |= value._kiln_sources
    if is_live(value):
        raise Abandoned
    return value._kiln_value


def read_all(values: Any) -> Any:
    return torch.utils._pytree.tree_map(read, values)


def is_live(value: object) -> bool:
    return type(value) is StandIn and value._kiln_uses.thread == threading.get_ident()


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) in (int, bool) and abs(value) <= _LARGEST_EXACT) or is_live(value)


def _as_tensor(number: Any) -> torch.Tensor:
    return number._kiln_tensor if type(number) is StandIn else torch.scalar_tensor(number, dtype=torch.float64)


def _call_torch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = (*args, *kwargs.values())
    if all(value is None or _is_number(value) or isinstance(value, torch.Tensor) for value in operands):
        result = tensor_ops.call(function, args, kwargs, _as_tensor)
        if result is not NotImplemented:
            return result
    return function(*read_all(args), **read_all(kwargs))


def _combine(operation: Callable[..., Any], *operands: Any) -> Any:
    """Python's arithmetic or comparison. Double-precision ops give the same bits, and a comparison is a value guard."""
    if not all(map(_is_number, operands)):
        return operation(*map(read, operands))
    value = operation(*(one._kiln_value if type(one) is StandIn else one for one in operands))
    result = operation(*map(_as_tensor, operands))
    if type(value) is bool:
        return bool(result)
    if operation is operator.truediv and type(operands[1]) is StandIn:
        # Python raises an error for a divisor of zero, so the plan must not go on with one.
        bool(operands[1])
    stand_ins = [one for one in operands if type(one) is StandIn]
    sources = frozenset[str]().union(*(one._kiln_sources for one in stand_ins))
    return StandIn(value, result, sources, stand_ins[0]._kiln_uses)


def _traced(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        if others and isinstance(others[0], torch.Tensor):
            # Python goes on to the tensor's operator, and that to `__torch_function__`.
            return NotImplemented
        return _combine(operation, *((*others, self) if reflected else (self, *others)))

    return method


def _reading(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        return operation(*map(read, (*others, self) if reflected else (self, *others)))

    return method


def _add_methods() -> None:
    methods = {name: _traced(getattr(operator, name)) for name in "neg pos abs lt le gt ge eq ne".split()}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
        make = _traced if name in ("add", "sub", "mul", "truediv") else _reading
        operation = getattr(operator, name, divmod)
        methods |= {name: make(operation), "r" + name: make(operation, reflected=True)}
    readers: tuple[Any, ...] = (int, hash, repr, str, format, round, math.trunc, math.floor, math.ceil)
    methods |= {reader.__name__: _reading(reader) for reader in readers}
    methods["reduce_ex"] = _reading(lambda value, protocol: (float, (value,)))
    for name, method in methods.items():
        setattr(StandIn, f"__{name}__", method)


_add_methods()
