"""What the wrappers of modules and of other callables have in common."""

from typing import Any

from .host import Host


class Wrapper:
    """`kiln._files` adds the methods by which it is pickled and copied."""

    __slots__ = ()
    # Subclasses keep these two in slots, because a module's wrapper shares its `__dict__` with the original.
    _kiln: Host
    _kiln_original: Any

    def _kiln_attach(self, host: Host) -> None:
        object.__setattr__(self, "_kiln", host)
        object.__setattr__(self, "_kiln_original", host.original)


def host_of(wrapper: object, caller: str) -> Host:
    if not isinstance(wrapper, Wrapper):
        raise TypeError(f"kiln.{caller} takes what kiln.compile or kiln.load returned, not a {type(wrapper).__name__}")
    return wrapper._kiln
