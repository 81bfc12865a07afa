"""`kiln.warm_up`."""

import contextlib
from typing import Any

import torch

from ._host import Args, Host, Kwargs
from ._wrapper import host_of


@torch.no_grad()
def warm_up(fast: Any, /, *args: Any, **kwargs: Any) -> None:
    """Traces and compiles a call under `no_grad`, with no effect on the model, its inputs or the random generator.

    What the model does only once, such as filling a cache or initialising a layer, stays done. Without
    arguments it does so for each stored signature in the current mode, and for all of its ranges.
    """
    host = host_of(fast, "warm_up")
    if args or kwargs:
        host.warm_up(args, kwargs, made_up=False)
        return
    for names, values in host.stored_calls():
        # The model may reject made-up values, as it may an index of 1 or a singular matrix.
        with contextlib.suppress(RuntimeError, IndexError):
            host.warm_up(*arguments_of(names, values, host), made_up=True)


def arguments_of(names: list[str | None], values: list[Any], host: Host) -> tuple[Args, Kwargs]:
    count = _positional_count(names, host.parameters())
    return tuple(values[:count]), {str(name): value for name, value in zip(names[count:], values[count:], strict=True)}


def _positional_count(names: list[str | None], parameters: str) -> int:
    """How many arguments can go by position. A signature does not say how they were given."""
    positional = parameters.partition("*")[0].split(",")
    for count, name in enumerate(names):
        if name is not None and positional[count : count + 1] != [name]:
            return count
    return len(names)
