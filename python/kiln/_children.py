"""Runs a module that cannot be traced whole with its children compiled."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from . import _C

if TYPE_CHECKING:
    from ._host import Host

# `Module.__call__` defers to this attribute, and `Module.__getstate__` leaves it out.
_CALL = "_compiled_call_impl"


class _CompiledCall:
    def __init__(self, host: "Host") -> None:
        self.host = host

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _C.call(self.host, self.host.original, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Children:
    def __init__(self, compile_child: Callable[[torch.nn.Module, _C.Options], "Host"], options: _C.Options) -> None:
        self._compile_child = compile_child
        self._options = options
        self._calls: dict[int, _CompiledCall] = {}

    def hosts(self) -> list["Host"]:
        return [call.host for call in self._calls.values()]

    def run(
        self, parent: torch.nn.Module | None, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The children are the original's own, and are redirected only for as long as the call lasts."""
        children = list(_callable_children(parent)) if parent is not None else []
        calls = {id(child): self._calls.get(id(child)) or self._call_of(child) for child in children}
        self._calls = calls
        redirected = [
            child for child in children if vars(child).setdefault(_CALL, calls[id(child)]) is calls[id(child)]
        ]
        try:
            return forward(*args, **kwargs)
        finally:
            for child in redirected:
                vars(child).pop(_CALL, None)

    def _call_of(self, child: torch.nn.Module) -> _CompiledCall:
        return _CompiledCall(self._compile_child(child, self._options))


def _callable_children(parent: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in parent.children():
        if (
            isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            and type(child).forward is torch.nn.Module.forward
        ):
            yield from _callable_children(child)
        elif not hasattr(type(child), "_kiln") and not isinstance(child, torch.jit.ScriptModule):
            yield child
