"""Keeps an LSTM, GRU or RNN from fixing its length during an export.

To learn the sizes of such an op's results, export runs it one time step after another. So it is shown a stand-in with
the same arguments, whose results' sizes come from a formula, and the trace names the real op again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LIBRARY = torch.library.Library("kiln_export", "FRAGMENT")


def _empty_results(inputs: torch.Tensor, hx: Any, bidirectional: bool) -> list[torch.Tensor]:
    """Empty results, of which the first has the leading sizes of `inputs`."""
    state: Sequence[torch.Tensor] = [hx] if isinstance(hx, torch.Tensor) else hx
    width = state[0].shape[2] * (2 if bidirectional else 1)
    return [inputs.new_empty((*inputs.shape[:-1], width)), *(part.new_empty(part.shape) for part in state)]


def _padded_results(sequence: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = options
    # As in eager, the steps are outermost in memory either way.
    outputs, *state = _empty_results(sequence.transpose(0, 1) if batch_first else sequence, hx, bidirectional)
    return outputs.transpose(0, 1) if batch_first else outputs, *state


def _packed_results(rows: torch.Tensor, _batch_sizes: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_empty_results(rows, hx, bidirectional=options[-1]))


def _define_stand_ins(name: str) -> Any:
    for overload, results in (("input", _padded_results), ("data", _packed_results)):
        _LIBRARY.define(str(getattr(getattr(torch.ops.aten, name), overload)._schema).removeprefix("aten::"))
        _LIBRARY.impl(f"{name}.{overload}", results, "Meta")
    return getattr(torch.ops.kiln_export, name)


_STAND_INS = {getattr(torch, name): _define_stand_ins(name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class WholeRecurrentOps(TorchFunctionMode):
    """Calls the stand-ins in place of the ops."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _STAND_INS.get(function, function)(*args, **(kwargs or {}))


def real_op(target: Any) -> Any:
    """The op that `target` stands in for, or else `target`."""
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != _LIBRARY.ns:
        return target
    return getattr(getattr(torch.ops.aten, target._opname), target._overloadname)
