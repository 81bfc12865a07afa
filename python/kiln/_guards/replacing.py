"""What becomes of a guard when weights are replaced by other tensors, as by `load_state_dict(assign=True)`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from . import checks
from .changes import differences, is_or_holds
from .checks import Check


def with_new_weights(guard: Sequence[Check], new_by_id: dict[int, torch.Tensor]) -> list[Check] | None:
    """The checks that the run would have left had it met the new weights, or None where it could tell them apart."""
    reached = [check for check in guard if isinstance(check, checks.Metadata) and id(check.tensor) in new_by_id]
    if not all(check.is_replaceable for check in reached):
        return None
    swaps: dict[int, Any] = {}
    classes: list[Check] = []
    for old in (check.tensor for check in reached):
        new = swaps[id(old)] = new_by_id[id(old)]
        swaps[id(vars(old))] = vars(new)
        if type(new) is not type(old) and not any(_is_class_check(check, old) for check in guard):
            classes.append(checks.Probe(functools.partial(type, new), type(old)))
    return [_swapped(check, swaps) for check in guard] + classes if swaps else list(guard)


def replaced_weights(guard: Sequence[Check]) -> dict[int, torch.Tensor]:
    """From the `id` of each old weight to the new one, where nothing else keeps the guard from holding."""
    of_state: list[Check] = [check for check in guard if isinstance(check, checks.OfState)]
    pairs = [pair for index in _C.failing_checks(of_state) for pair in differences(of_state[index]).values()]
    new_by_id = {id(old): new for old, new in pairs}
    reached = {id(check.tensor) for check in guard if isinstance(check, checks.Metadata)}
    are_weights = all(id(old) in reached and isinstance(new, torch.Tensor) for old, new in pairs)
    # A tensor that the run met already, or that takes two places, would tie weights that it saw apart.
    if not pairs or not are_weights or len(set(map(id, new_by_id.values())) - reached) != len(new_by_id):
        return {}
    followed = with_new_weights(of_state, new_by_id)
    return {} if followed is None or _C.failing_checks(followed) else new_by_id


def keeps_replaced_weights(guard: Sequence[Check]) -> bool:
    """Whether it holds on to a tensor or a module that the model has let go of."""
    olds = (old for check in guard for old, _ in differences(check).values())
    return any(is_or_holds(old, torch.Tensor, torch.nn.Module) for old in olds)


def _is_class_check(check: Check, tensor: torch.Tensor) -> bool:
    read = check.read if isinstance(check, checks.Probe) else None
    return isinstance(read, functools.partial) and read.func is type and read.args[0] is tensor


def _swapped(check: Check, swaps: dict[int, Any]) -> Check:
    def swap(value: Any) -> Any:
        return swaps.get(id(value), value)

    def has_any(values: Any) -> bool:
        return not swaps.keys().isdisjoint(map(id, values))

    match check:
        case checks.Entries(mapping, expected) if has_any((mapping, *expected.values())):
            return check._replace(mapping=swap(mapping), expected={key: swap(item) for key, item in expected.items()})
        case checks.Metadata(tensor) | checks.InputIs(tensor=tensor) if id(tensor) in swaps:
            return check._replace(tensor=swap(tensor))
        case checks.InputsAreNot(tensors) if has_any(tensors):
            return checks.InputsAreNot(tuple(map(swap, tensors)))
        case checks.Probe(functools.partial() as read) if has_any(read.args):
            return check._replace(read=functools.partial(read.func, *map(swap, read.args)))
    return check
