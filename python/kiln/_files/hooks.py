"""Keeps a file from giving other results than its wrapper, whose own hooks and assigned `forward` no trace includes."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from .. import _C
from .._wrapper.assignment import assignment_of
from .._wrapper.base import Wrapper
from .._wrapper.host import Args, Host, Kwargs
from .._wrapper.module import blank_module_wrapper
from .retracing import QuietHost, in_modes

_ADVICE = "To have them traced, compile torch.nn.Sequential(module)."
_ONLY_OBSERVE = (
    "kiln: hooks on the compiled module itself, and a `forward` assigned to it, are not in its traces, so they "
    f"run only where the original is loaded too. {_ADVICE}"
)
_CHANGE_THE_CALL = (
    "kiln: hooks on the compiled module itself, or a `forward` assigned to it, change what it computes and "
    f"are not in its traces. So it is saved without traces, and runs only with its original. {_ADVICE}"
)


def has_hooks(wrapper: Wrapper) -> bool:
    if not isinstance(wrapper, torch.nn.Module):
        return False
    return bool(wrapper._forward_hooks or wrapper._forward_pre_hooks or assignment_of(wrapper))


def drop_traces_that_hooks_change(host: Host, state: _C.State) -> str:
    """Returns what the user should be warned of."""
    if host.original is None or all(_passes_through(host, state, trace) for trace in _C.traces_of(state)):
        return _ONLY_OBSERVE
    state.drop_traces()
    return _CHANGE_THE_CALL


class _Unchanged(Exception):
    """Carries the verdict out of a dry run, which would take an assignment back."""


class _Observer(QuietHost):
    """Stands inside the hooks, and notes what goes into the original's `forward` and what comes out."""

    def __init__(self, original: torch.nn.Module, weights: list[torch.Tensor]) -> None:
        super().__init__(original)
        self.seen: list[Any] = []
        self._weights = weights
        traced = set(map(id, weights))
        self._attributes = {name: value for name, value in vars(original).items() if id(value) in traced}

    def inputs(self, args: Args, kwargs: Kwargs) -> "_Snapshot":
        """With the weights, since a hook may write to one or, as those of `weight_norm` and `prune` do, replace it."""
        now = vars(self.original)
        replaced = [name for name, value in self._attributes.items() if not torch.equal(now[name], value)]
        return _Snapshot((args, kwargs, self._weights, replaced))

    def run_original(self, args: Args, kwargs: Kwargs) -> Any:
        self.seen.append(self.inputs(args, kwargs))
        result = super().run_original(args, kwargs)
        self.seen.append(_Snapshot(result))
        return result


class _Snapshot:
    """Equals another if both were taken of the same objects, and nothing wrote to their tensors in between."""

    def __init__(self, value: Any) -> None:
        leaves, self._structure = tree_flatten(value)
        tensors = _C.tensors_in(value)
        self._objects, self._versions = leaves + tensors, [tensor._version for tensor in tensors]

    def __eq__(self, other: Any) -> bool:
        same_objects = list(map(id, self._objects)) == list(map(id, other._objects))
        return same_objects and (self._structure, self._versions) == (other._structure, other._versions)


def _run(hooked: Any, observer: _Observer, /, *args: Any, **kwargs: Any) -> None:
    observer.seen = []
    if [observer.inputs(args, kwargs), _Snapshot(hooked(*args, **kwargs))] == observer.seen:
        raise _Unchanged


def _passes_through(host: Host, state: _C.State, trace: _C.StoredTrace) -> bool:
    """Whether, in a dry run of the trace's call, the hooks hand on the arguments and the result as they are."""
    observer = _Observer(host.original, [row.tensor for row in state.rows])
    hooked: Any = blank_module_wrapper(type(host.original))
    hooked._kiln_attach(observer)
    run = functools.partial(_run, hooked, observer)
    modes = trace.modes if len(trace.modes) == len(host.modules()) else host.modes()
    with in_modes(host, modes), torch.inference_mode(False), torch.no_grad():
        for args, kwargs in trace.made_up_calls(host.parameters()):
            with contextlib.suppress(Exception):  # The model, or a hook, may reject made-up values.
                try:
                    QuietHost(run).record_example(args, kwargs)
                except _Unchanged:
                    return True
                return False
    return False
