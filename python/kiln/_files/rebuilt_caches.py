"""Saves the calls of a module that rebuilds a cache, such as a grid, whenever its input's size changes.

Such a call changes the model, so it leaves no trace, and a trace of a later call goes stale with the next size.
"""

import contextlib
import copy
from typing import Any

import torch

from .. import _C
from .._wrapper.host import Host
from .retracing import QuietHost, is_served


def add_traces_for_rebuilt_caches(host: Host, state: _C.State) -> None:
    """Records each call twice, on other values. A cache that holds some of those values makes the two differ."""
    if not isinstance(host.original, torch.nn.Module) or any(host.modes()):
        return
    for layouts in list(host.last_run.calls_that_rebuilt.values()):
        # The model, or copying it, can raise anything.
        with contextlib.suppress(Exception), torch.inference_mode(False), torch.no_grad():
            first, second = (_record_on_a_copy(host.original, layouts, value) for value in (0, 1))
            for trace, other in zip(_C.traces_of(first), _C.traces_of(second), strict=True):
                is_sound = trace.has_same_ops(other) and _have_equal_tensors(first, second)
                if is_sound and not is_served(trace, _C.traces_of(state)):
                    _C.adopt_trace(state, first, trace)


def _record_on_a_copy(module: torch.nn.Module, layouts: Any, value: int) -> _C.State:
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    tensors = [torch.full_like(layout, value, device="cpu") for layout in _C.tensors_in(layouts)]
    recorder = QuietHost(copy.deepcopy(module, shared))
    recorder.record_example(*_C.with_tensors(layouts, tensors))
    return recorder.snapshot()


def _have_equal_tensors(first: _C.State, second: _C.State) -> bool:
    pairs = zip(first.rows, second.rows, strict=True)
    return all(one.tensor is other.tensor or torch.equal(one.tensor, other.tensor) for one, other in pairs)
