"""Runs a module that cannot be traced whole with its children compiled."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _C
from .._guards.namespace import instance_dict

# That of host.py, which holds these and so cannot be imported here.
type Host = Any

# `Module.__call__` defers to this attribute, and `Module.__getstate__` leaves it out.
_CALL = "_compiled_call_impl"
# A child that only fell back between two reviews is left alone for a while, since trying costs microseconds each time.
_RUNS_BETWEEN_REVIEWS = 32
_RUNS_AT_REST = 1024
# A longer list is data, and is not searched for modules.
_MOST_STEPS = 256


class _CompiledCall:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.rests_until = 0
        self._compiled_calls = self._fallback_calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _C.call(self.host, self.host.original, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def only_fell_back(self) -> bool:
        """Since this was last asked."""
        reports = [host.report() for host in self.host.with_descendants()]
        compiled, fallbacks = sum(report.compiled_calls for report in reports), reports[0].fallback_calls
        in_vain: bool = compiled == self._compiled_calls and fallbacks > self._fallback_calls
        self._compiled_calls, self._fallback_calls = compiled, fallbacks
        return in_vain


class Children:
    def __init__(self, compile_child: Callable[[torch.nn.Module, _C.Options], Host], options: _C.Options) -> None:
        self._compile_child = compile_child
        self._options = options
        self._calls: dict[int, _CompiledCall] = {}
        # The attributes of each child that is not at rest, with its call.
        self._active: list[tuple[dict[str, Any], _CompiledCall]] = []
        self._runs = 0

    def hosts(self) -> list[Host]:
        return [call.host for call in self._calls.values()]

    def start_again(self) -> None:
        """Has the next run look for the children, and try them all."""
        self._runs = 0
        for call in self._calls.values():
            call.rests_until = 0

    def run(self, parent: object, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The children are the original's own, and are redirected only for as long as the call lasts."""
        if self._runs % _RUNS_BETWEEN_REVIEWS == 0:
            self._review(parent)
        self._runs += 1
        redirected = [attributes for attributes, call in self._active if attributes.setdefault(_CALL, call) is call]
        try:
            return forward(*args, **kwargs)
        finally:
            for attributes in redirected:
                attributes.pop(_CALL, None)

    def _review(self, parent: object) -> None:
        children = {id(child): child for child in _callable_children(parent)}
        calls = {key: self._calls.get(key) or self._call_of(child) for key, child in children.items()}
        for call in calls.values():
            if call.only_fell_back() and self._runs:
                call.rests_until = self._runs + _RUNS_AT_REST
        self._calls = calls
        self._active = [(vars(children[key]), call) for key, call in calls.items() if call.rests_until <= self._runs]

    def _call_of(self, child: torch.nn.Module) -> _CompiledCall:
        return _CompiledCall(self._compile_child(child, self._options))


def _modules_of(parent: object) -> Iterator[torch.nn.Module]:
    if isinstance(parent, torch.nn.Module):
        yield from parent.children()
    # torchvision's `Compose` keeps its steps in a plain list.
    for value in list((instance_dict(parent) or {}).values()):
        if type(value) in (list, tuple) and len(value) <= _MOST_STEPS:
            yield from (item for item in value if isinstance(item, torch.nn.Module) and item is not parent)


def _callable_children(parent: object) -> Iterator[torch.nn.Module]:
    for child in _modules_of(parent):
        if (
            isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            and type(child).forward is torch.nn.Module.forward
        ):
            yield from _callable_children(child)
        elif not hasattr(type(child), "_kiln"):
            yield child
