"""Runs `torch.export` on any callable, and leaves its weights as they are."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from .. import _C
from .._errors import NotTraceable
from .example import Example, OpenDim
from .expressions import Unsupported
from .recurrent import WholeRecurrentOps


class _StandIns(TorchFunctionMode):
    """Gives each op a weight's stand-in in place of the weight.

    `torch.export` does this only for the module that it is given, by changing it. What a closure holds it would take
    for constants, and compute with.
    """

    def __init__(self, weights: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, weights), stand_ins, strict=True))
        self._weights = dict(zip(map(id, stand_ins), weights, strict=True))

    def replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.replace, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__self__", None) is torch.Tensor.data and function.__name__ == "__get__":
            function = torch.Tensor.detach
        result = function(*self.replace(args), **{name: self.replace(item) for name, item in (kwargs or {}).items()})
        # `self.count += 1` assigns what the op returns.
        return self._weights.get(id(result), result)


def export(
    forward: Callable[..., Any], example: Example, dims: Sequence[OpenDim], weights: Sequence[torch.Tensor]
) -> ExportedProgram:
    """A program from the lists `inputs` and `weights` to the result's tensors."""

    def run(inputs: list[torch.Tensor], stand_ins: list[torch.Tensor]) -> list[torch.Tensor]:
        call = example.with_tensors(inputs)
        with WholeRecurrentOps(), _StandIns(weights, stand_ins) as mode:
            result = forward(*call.args, **call.kwargs)
        try:
            return [mode.replace(tensor) for tensor in _C.tensors_in(result)]
        except NotTraceable:  # The result of a real run could be traced, so this holds a symbolic number.
            raise Unsupported("it returns a number that depends on them. Return it in a tensor") from None

    class Flat(torch.nn.Module):
        def forward(self, inputs: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
            return run(inputs, weights)

    inputs = example.tensors
    shapes = [{one.place[1]: one.dim for one in dims if one.place[0] == position} for position in range(len(inputs))]
    arguments = (inputs, [weight.detach() for weight in weights])
    try:
        return torch.export.export(Flat(), arguments, dynamic_shapes=(shapes, [None] * len(weights)), strict=False)
    except Unsupported:
        raise
    except Exception as error:  # Export raises errors of many types, and the model's own.
        raise Unsupported(f"torch.export refuses it: {_in_users_words(error, dims)}") from error


def _in_users_words(error: Exception, dims: Sequence[OpenDim]) -> str:
    paths = {str(one.place[0]): one.path for one in dims}
    text = re.sub(r"L\['inputs'\]\[(\d+)\]", lambda found: paths.get(found[1], found[0]), str(error))
    text = text.partition("The error above occurred when calling")[0].strip() or type(error).__name__
    if "specialized it to be a constant" in text:
        text += "\nlen(x), int() and range() fix a size. For len(x), write x.shape[0]."
    return text
