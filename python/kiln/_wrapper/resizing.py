"""Lets a followed call free a tensor's memory, as code that offloads weights does, while a deferred op still reads it.

Of all the ways to change a storage, only resizing it passes by the hook that fires before a write.
"""

from typing import Any

import torch

from .. import _C

_resize_storage: Any = torch.UntypedStorage.resize_


def _resize(storage: torch.UntypedStorage, size: int) -> Any:
    _C.let_go_of_operands()
    return _resize_storage(storage, size)


torch.UntypedStorage.resize_ = _resize  # type: ignore[method-assign, assignment]
