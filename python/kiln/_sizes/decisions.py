"""Notes what a model's own code learns of its sizes while it is exported.

`torch.export` assumes that every size is at least 2, so it follows `if x.shape[0] > 1` without a guard. Such decisions
become conditions of the trace here, whatever export makes of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._sympy import functions

from .expressions import allowing_zero

_COMPARISONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
# Export turns `max(size, 1)` into `size`, and `size // size` into 1.
_CHOICES = {"sym_min": functions.Min, "sym_max": functions.Max}
_DIVISIONS = ("int_floordiv", "int_truediv", "mod")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Decisions:
    def __init__(self) -> None:
        # Export may later find that two symbols are one, so the numbers become expressions only at the end.
        self._noted: list[tuple[str, Any, Any, Any]] = []
        self.depends_on_strides = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for cls in (torch.SymInt, torch.SymFloat):
                for name in (*_COMPARISONS, *_CHOICES, *_DIVISIONS):
                    if method := vars(cls).get(f"__{name}__"):
                        stack.enter_context(mock.patch.object(cls, f"__{name}__", self._noting(name, method)))
            yield

    def note_call(self, function: Any, args: tuple[Any, ...]) -> None:
        """Takes each of PyTorch's functions that the model calls."""
        if function in (torch.Tensor.is_contiguous, torch.Tensor.stride, torch.Tensor.dim_order):
            self.depends_on_strides = True
            # A dimension of size 1 has no place in the memory order.
            self._noted += (("ne", size, 1, True) for size in args[0].shape if isinstance(size, torch.SymInt))

    def conditions(self) -> list[Any]:
        found = []
        for name, *numbers, result in self._noted:
            left, right = map(allowing_zero, numbers)
            if name in _COMPARISONS:
                comparison = _COMPARISONS[name](left, right)
                found.append(comparison if result else sympy.Not(comparison))
            elif name in _CHOICES:
                found.append(sympy.Eq(_CHOICES[name](left, right), allowing_zero(result)))
            else:
                found.append(sympy.Ne(right, 0))
        return list(dict.fromkeys(found))

    def _noting(self, name: str, method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def noting(left: Any, right: Any) -> Any:
            result = method(left, right)
            # An op is traced whole, with the mode set aside, and decides for itself again when it is replayed.
            if isinstance(right, _NUMBERS) and get_proxy_mode() is not None:
                outcome = result.node.hint if isinstance(result, torch.SymBool) else result
                if outcome is not None and result is not NotImplemented:
                    self._noted.append((name, left, right, outcome))
            return result

        return noting
