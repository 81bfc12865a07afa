"""`copy.deepcopy` of a wrapper."""

import copy
from typing import Any

from ._bare import restore_bare
from ._loading import attach_saved
from ._pickling.left_out import stand_in_for_copy
from ._pickling.pickler import unpicklable_parts
from ._saving import state_of
from ._wrapper import Wrapper
from ._wrapping import blank_wrapper, module_class_of


def copy_wrapper(wrapper: Wrapper, memo: dict[int, Any]) -> Wrapper:
    state = state_of(wrapper)
    host = wrapper._kiln
    if host.original is None:
        state.rows, state.original = copy.deepcopy((state.rows, state.original), memo)
        return restore_bare(state)

    twin = memo[id(wrapper)] = blank_wrapper(module_class_of(host.original))
    original, forward_override = _copy_parts((host.original, host.forward_override), wrapper, memo)
    # A tensor that the copy did not reach, such as a global, is still the one that its traces read.
    state.rows = [(kind, name, memo.get(id(tensor), tensor)) for kind, name, tensor in state.rows]
    attach_saved(twin, state, original, forward_override)
    return twin


def _copy_parts(parts: tuple[Any, Any], wrapper: Wrapper, memo: dict[int, Any]) -> tuple[Any, Any]:
    before = dict(memo)
    try:
        return copy.deepcopy(parts, memo)
    except (TypeError, RuntimeError, NotImplementedError):
        memo.clear()
        memo.update(before)
    for part in unpicklable_parts(wrapper):
        memo[id(part)] = stand_in_for_copy(part)
    return copy.deepcopy(parts, memo)
