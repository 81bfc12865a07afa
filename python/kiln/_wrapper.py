"""What the wrappers of modules and of other callables have in common."""

from typing import Any, SupportsIndex

from ._host import Host


class Wrapper:
    """Saving is imported on first use, since it depends on the wrappers' own classes."""

    __slots__ = ()
    # Subclasses keep these two in slots, because a module's wrapper shares its `__dict__` with the original.
    _kiln: Host
    _kiln_original: Any

    def _kiln_attach(self, host: Host) -> None:
        object.__setattr__(self, "_kiln", host)
        object.__setattr__(self, "_kiln_original", host.original)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self.__reduce__()

    def __reduce__(self) -> tuple[Any, ...]:
        from ._saving import reduce_wrapper

        return reduce_wrapper(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        from ._copying import deep_copy

        return deep_copy(self, memo)

    def __copy__(self) -> "Wrapper":
        from ._copying import shallow_copy

        return shallow_copy(self)


def host_of(wrapper: object, caller: str) -> Host:
    if not isinstance(wrapper, Wrapper):
        raise TypeError(f"kiln.{caller} takes what kiln.compile or kiln.load returned, not a {type(wrapper).__name__}")
    return wrapper._kiln
