"""`kiln.warm_up`."""

import contextlib
from typing import Any

import torch

from . import _C
from ._wrapper.base import host_of
from ._wrapper.host import Host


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
    for one in (host, *host.methods.values()):
        _warm_up_stored(one)


def _warm_up_stored(host: Host) -> None:
    stored = [trace for trace in _C.traces_of(host) if trace.modes == host.modes()]
    for args, kwargs in (call for trace in stored for call in trace.made_up_calls(host.parameters())):
        # The model may reject made-up values, as it may an index of 1 or a singular matrix.
        with contextlib.suppress(RuntimeError, IndexError):
            host.warm_up(args, kwargs, made_up=True)
