"""Runs `torch.export` on any callable, and leaves its weights as they are."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from .. import _C
from .._wrapper.host import Host
from .decisions import Decisions
from .eager_paths import appearing_eager
from .example import Example, OpenDim
from .expressions import Unsupported
from .recurrent import WholeRecurrentOps


class _StandIns(TorchFunctionMode):
    """Gives each op a weight's stand-in in place of the weight.

    `torch.export` does this only for the module that it is given, by changing it. What a closure holds it would take
    for constants, and compute with.
    """

    def __init__(
        self, weights: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor], decisions: Decisions
    ) -> None:
        super().__init__()
        self._decisions = decisions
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
        self._decisions.note_call(function, args)
        result = function(*self.replace(args), **{name: self.replace(item) for name, item in (kwargs or {}).items()})
        if function is torch.Tensor.contiguous and result is args[0]:
            # Export leaves out a call that does nothing to the example, but other inputs may have other strides.
            return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(result), **(kwargs or {}))
        # `self.count += 1` assigns what the op returns.
        return self._weights.get(id(result), result)


def export(
    host: Host, example: Example, dims: Sequence[OpenDim], weights: Sequence[torch.Tensor], decisions: Decisions
) -> ExportedProgram:
    """A program from the lists `inputs` and `weights` to the tensors of the result and of the arguments it changes."""

    def run(inputs: list[torch.Tensor], stand_ins: list[torch.Tensor]) -> list[torch.Tensor]:
        _equate_namesakes(inputs, dims)
        call = example.with_tensors(inputs)
        mode = _StandIns(weights, stand_ins, decisions)
        with appearing_eager(), decisions.listening(), WholeRecurrentOps(), mode:
            outputs = _C.outputs_of(host.forward, host.parameters(), call.args, call.kwargs)
        if outputs is None:  # The result of a real run could be traced, so this holds a symbolic number.
            raise Unsupported("it returns a number that depends on them. Return it in a tensor")
        return [mode.replace(tensor) for tensor in outputs]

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


def _equate_namesakes(inputs: Sequence[torch.Tensor], dims: Sequence[OpenDim]) -> None:
    first: dict[str, int] = {}
    for one in dims:
        if one.name is not None:
            size = inputs[one.place[0]].shape[one.place[1]]
            torch._check(first.setdefault(one.name, size) == size)


def _in_users_words(error: Exception, dims: Sequence[OpenDim]) -> str:
    paths = {str(one.place[0]): one.path for one in dims}
    text = re.sub(r"L\['inputs'\]\[(\d+)\]", lambda found: paths.get(found[1], found[0]), str(error))
    text = text.partition("The error above occurred when calling")[0].strip() or type(error).__name__
    if "specialized it to be a constant" in text:
        text += "\nlen(x), int() and range() fix a size. For len(x), write x.shape[0]."
    return text
