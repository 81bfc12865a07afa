"""`kiln.profile`."""

from typing import Any

from . import _C
from ._wrapper.base import host_of


def profile(fast: Any, /, *args: Any, **kwargs: Any) -> _C.Profile:
    """Times each step of `fast(*args, **kwargs)` under `no_grad`.

    The call is repeated for about a third of a second, with whatever effects it has on the model and its arguments.
    """
    host_of(fast, "profile")
    return _C.profile_calls(lambda: fast(*args, **kwargs))
