"""The ops that can take a float as a 0-d tensor, and give what they would for the number."""

from collections.abc import Callable
from typing import Any

import torch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Gives a number, which may be a stand-in, as a float64 tensor.
AsTensor = Callable[[Any], torch.Tensor]


class _Operands:
    """A call whose first argument is a tensor, and whose others are tensors, numbers or None."""

    def __init__(self, function: Any, args: Args, kwargs: Kwargs, as_tensor: AsTensor, dtype: torch.dtype) -> None:
        self.function, self.args, self.kwargs, self.dtype = function, args, kwargs, dtype
        self._as_tensor = as_tensor

    def converted(self, value: Any) -> Any:
        """A 0-d float64 tensor would promote an integer tensor further than a Python float does."""
        return value if value is None or isinstance(value, torch.Tensor) else self._as_tensor(value).to(self.dtype)

    def call(self) -> Any:
        return self.function(*map(self.converted, self.args), **{k: self.converted(v) for k, v in self.kwargs.items()})

    def numbers_fit(self) -> bool:
        """Where an op takes a number as a setting, eager rejects one that overflows and has its own ways with NaN."""
        values = (*self.args, *self.kwargs.values())
        numbers = [value for value in values if value is not None and not isinstance(value, torch.Tensor)]
        return all(abs(number) <= torch.finfo(self.dtype).max for number in numbers)


def _binary(call: _Operands) -> Any:
    return call.call() if len(call.args) == 2 and not call.kwargs else NotImplemented


def _with_alpha(call: _Operands) -> Any:
    if call.kwargs.keys() != {"alpha"}:
        return _binary(call)
    if len(call.args) != 2 or not isinstance(call.args[1], torch.Tensor):
        return NotImplemented
    first, second = call.args
    if torch.result_type(first, second) != call.dtype or not call.numbers_fit():
        return NotImplemented
    return call.function(first, second * call.converted(call.kwargs["alpha"]))


def _clamp(call: _Operands) -> Any:
    bounds = (*call.args[1:], *call.kwargs.values())
    if not call.kwargs.keys() <= {"min", "max"} or any(isinstance(bound, torch.Tensor) for bound in bounds):
        return NotImplemented
    return call.call() if call.numbers_fit() else NotImplemented


def _lerp(call: _Operands) -> Any:
    has_end = len(call.args) > 1 and isinstance(call.args[1], torch.Tensor)
    return call.call() if has_end and call.kwargs.keys() <= {"weight"} and call.numbers_fit() else NotImplemented


def _power(call: _Operands) -> Any:
    if len(call.args) != 2 or call.kwargs or not call.numbers_fit():
        return NotImplemented
    base, exponent = call.args
    # Eager takes square roots for these, which differ from powers at -0.0 and at minus infinity.
    if abs(exponent) == 0.5:
        return call.function(base, 0.5 if exponent > 0 else -0.5)
    return call.call()


def _forms(names: str, rule: Callable[[_Operands], Any]) -> dict[Any, Callable[[_Operands], Any]]:
    spellings = [form.format(name) for name in names.split() for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")]
    owners = (torch, torch.Tensor, torch._C.TensorBase)
    return {getattr(owner, name): rule for owner in owners for name in spellings if hasattr(owner, name)}


_RULES = (
    _forms("mul multiply div divide truediv true_divide lt le gt ge eq ne", _binary)
    | _forms("add sub subtract", _with_alpha)
    | _forms("clamp clip clamp_min clamp_max", _clamp)
    | _forms("lerp", _lerp)
    | _forms("pow", _power)
)
del _RULES[torch.Tensor.__rpow__]


def call(function: Any, args: Args, kwargs: Kwargs, as_tensor: AsTensor) -> Any:
    """The result of `function`, or NotImplemented where it needs the numbers themselves."""
    if function not in _RULES or not args or not isinstance(args[0], torch.Tensor):
        return NotImplemented
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    dtypes = {torch.result_type(tensor, 1.0) for tensor in tensors}
    # With fewer bits, eager keeps the number more precisely than the tensors.
    if dtypes not in ({torch.float32}, {torch.float64}):
        return NotImplemented
    return _RULES[function](_Operands(function, args, kwargs, as_tensor, dtypes.pop()))
