"""Lets `torch.utils.swap_tensors` swap a weight that a wrapper holds.

It refuses a tensor that anything but its Python object refers to. A wrapper must refer to its weights, since looking
them up on each call would cost more than a small model does. So wrappers let go of a tensor when its references are
counted, and take it up again on their next call.
"""

import gc
from collections.abc import Callable

import torch

from .. import _C
from .._guards import checks
from .host import Host, live_hosts
from .table import rows_of

_count_references: Callable[[torch.Tensor], int] = torch.Tensor._use_count  # type: ignore[attr-defined]


def _use_count(tensor: torch.Tensor) -> int:
    if _count_references(tensor) > 1:
        _C.let_go_of_operands()
        for host in list(live_hosts):
            _let_go(host, tensor)
    return _count_references(tensor)


def _let_go(host: Host, tensor: torch.Tensor) -> None:
    rows = rows_of(host.module)
    if any(row.tensor is tensor for row in rows):
        # Traces and plans stay, as they do for any weight that is replaced by one of its shape.
        aliases = {id(row.tensor): row.tensor.data for row in rows}
        host.bind([row._replace(tensor=aliases[id(row.tensor)]) for row in rows], [], "", False, [checks.NEVER], [])
    elif _guards_know(host, tensor):
        # Nothing but a new recording can find a tensor that has no name, such as a closure's.
        host.remember(_C.traces_of(host))
        host.reset()


def _guards_know(host: Host, tensor: torch.Tensor) -> bool:
    guards = (referent for referent in gc.get_referents(host) if type(referent) is tuple)
    return any(type(check) is checks.Metadata and check.tensor is tensor for guard in guards for check in guard)


# Replacing `swap_tensors` itself would miss code that has already imported it by name.
torch.Tensor._use_count = _use_count  # type: ignore[attr-defined]
