"""`copy.copy` and `copy.deepcopy` of a wrapper, and `kiln.session`."""

import copy
import types
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from .. import _C
from .._wrapper.bare import restore_bare
from .._wrapper.base import Wrapper, host_of
from .._wrapper.host import Host
from .._wrapper.making import blank_wrapper, module_class_of, wrap
from .loading import attach_saved
from .retracing import stale_traces
from .saving import state_of

# A copy of a wrapper without its original builds these from its state.
_FROM_THE_STATE = frozenset({"training", "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"})


def shallow_copy(wrapper: Wrapper) -> Wrapper:
    host = wrapper._kiln
    if host.original is None:
        twin = restore_bare(state_of(wrapper))
        vars(twin).update(_attributes_of(wrapper))
        return twin
    return _around(copy.copy(host.original), host, None)


def session[Fast](fast: Fast) -> Fast:
    """A wrapper that shares the weights and plans of `fast`, and has a copy of its present state for its own.

    Each caller of a model that keeps state, such as a streaming LSTM, needs one.
    """
    host = host_of(fast, "session")
    wrapper = cast(Wrapper, fast)
    if host.original is None:
        state = state_of(wrapper)
        state.separate_written_tensors()
        twin = restore_bare(state, host.commons().for_session())
        vars(twin).update({name: copy.copy(value) for name, value in _attributes_of(wrapper).items()})
        return cast(Fast, twin)
    if isinstance(host.original, types.FunctionType):
        raise TypeError(
            "kiln.session cannot copy the state of a function, which lies in its globals and closure. Keep the state "
            "in a module or another callable object."
        )
    shared = {id(tensor): tensor for part in host.modules() for tensor in _weights_of(part)}
    with torch.inference_mode(False), _StateWithoutHistory():
        original = _copy_original(wrapper, shared)
    return cast(Fast, _around(original, host, host.commons().for_session()))


class _StateWithoutHistory(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history, as state does after a call outside `no_grad`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Any buffer may be state, but for the statistics that are folded into packed weights."""
    is_folded = isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and not module.training
    return [*module.parameters(recurse=False), *(module.buffers(recurse=False) if is_folded else ())]


def _around(original: Any, host: Host, commons: _C.Commons | None) -> Wrapper:
    """A wrapper like that of `host`, which records the calls of its traces again when it is saved."""
    twin = wrap(original, host.options(), host.methods, commons)
    twin._kiln.has_generated = host.has_generated
    for own, other in zip((twin._kiln, *twin._kiln.methods.values()), (host, *host.methods.values()), strict=True):
        own.earlier_traces = [*_C.traces_of(other), *other.earlier_traces]
        own.last_run.calls_with_state |= other.last_run.calls_with_state
    return twin


def deep_copy(wrapper: Wrapper, memo: dict[int, Any]) -> Wrapper:
    state = state_of(wrapper)
    host = wrapper._kiln
    if host.original is None:
        state.rows, state.original = copy.deepcopy((state.rows, state.original), memo)
        twin = memo[id(wrapper)] = restore_bare(state)
        vars(twin).update(copy.deepcopy(_attributes_of(wrapper), memo))
        return twin

    twin = memo[id(wrapper)] = blank_wrapper(module_class_of(host.original))
    original = _copy_original(wrapper, memo)
    # A tensor that the copy did not reach, such as a global, is still the one that its traces read.
    state.rows = [row._replace(tensor=memo.get(id(row.tensor), row.tensor)) for row in state.rows]
    attach_saved(twin, state, original)
    twin._kiln.has_generated = host.has_generated
    for name, other in {"": host, **host.methods}.items():
        own = twin._kiln.methods.get(name, twin._kiln)
        own.earlier_traces = stale_traces(other, state.of_method(name))
        own.last_run.calls_with_state |= other.last_run.calls_with_state
    return twin


def _attributes_of(bare: Wrapper) -> dict[str, Any]:
    """Its hooks, its `forward` and whatever else has been assigned to it."""
    return {name: value for name, value in vars(bare).items() if name not in _FROM_THE_STATE}


def _copy_original(wrapper: Wrapper, memo: dict[int, Any]) -> Any:
    before = dict(memo)
    try:
        return copy.deepcopy(wrapper._kiln_original, memo)
    except (TypeError, RuntimeError, NotImplementedError):
        memo.clear()
        memo.update(before)
    # cloudpickle is imported only when it is needed.
    from .._pickling.left_out import stand_in_for_copy
    from .._pickling.pickler import unpicklable_parts

    for part in unpicklable_parts(wrapper):
        memo[id(part)] = stand_in_for_copy(part)
    return copy.deepcopy(wrapper._kiln_original, memo)
