"""`kiln.profile` and `kiln.precision_error`, which measure one call."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _C
from ._wrapper.base import host_of


def profile(fast: Any, /, *args: Any, **kwargs: Any) -> _C.Profile:
    """Times each step of `fast(*args, **kwargs)` under `no_grad`.

    The call is repeated for about a third of a second, with whatever effects it has on the model and its arguments.
    """
    host_of(fast, "profile")
    return _C.profile_calls(lambda: fast(*args, **kwargs))


def precision_error(fast: Any, /, *args: Any, **kwargs: Any) -> _C.PrecisionError:
    """Compares `fast(*args, **kwargs)` with the same call in full precision, and finds the layers that add most error.

    The call is repeated once for each layer, under `no_grad` and on copies of its arguments. The model's buffers are
    put back after each.
    """

    def results() -> list[torch.Tensor]:
        own_args, own_kwargs = copy.deepcopy(tree_map_only(torch.Tensor, _without_history, (args, kwargs)))
        return [leaf for leaf in tree_leaves(fast(*own_args, **own_kwargs)) if isinstance(leaf, torch.Tensor)]

    host = host_of(fast, "precision_error")
    host.snapshot()  # It tells the engine of the weights, which no call may have done yet.
    return _C.measure_precision(host, results)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_leaf else tensor.detach()
