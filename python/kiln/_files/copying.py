"""`copy.copy` and `copy.deepcopy` of a wrapper."""

import copy
from typing import Any

from .. import _C
from .._wrapper.bare import restore_bare
from .._wrapper.base import Wrapper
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
    twin = wrap(copy.copy(host.original), host.options())
    twin._kiln.earlier_traces = [*_C.traces_of(host), *host.earlier_traces]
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
    twin._kiln.earlier_traces = stale_traces(host, state)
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
