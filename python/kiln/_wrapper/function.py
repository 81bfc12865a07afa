"""The wrapper of a callable that is not a module."""

import functools
import types
from typing import Any

from torch.compiler import is_dynamo_compiling

from .. import _C
from .._C import call
from .._guards.namespace import instance_dict
from .base import Wrapper
from .host import Host


class _CompiledMethods(dict[int, "CompiledFunction"]):
    """An instance's own wrappers for its class's decorated methods. A copy of the instance starts without any."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class CompiledFunction(Wrapper):
    """Its attributes are the original's."""

    __slots__ = ("__dict__", "__weakref__", "_kiln", "_kiln_original")

    def _kiln_attach(self, host: Host) -> None:
        super()._kiln_attach(host)
        if host.original is not None:
            functools.update_wrapper(self, host.original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and self._kiln_original is not None:
            return self._kiln_original(*args, **kwargs)
        return call(self._kiln, None, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is compiled for each instance, whose state is then guarded like a module's."""
        if instance is None or not isinstance(self._kiln_original, types.FunctionType):
            return self
        attributes = instance_dict(instance)
        if attributes is None or isinstance(instance, type):
            return types.MethodType(self, instance)
        methods = attributes.get("_kiln_methods", {})
        method = methods.get(id(self._kiln_original))
        if method is None or method._kiln_original.__self__ is not instance:
            method = CompiledFunction()
            state = _C.State(self._kiln_original.__qualname__, self._kiln.options())
            method._kiln_attach(Host(state, types.MethodType(self._kiln_original, instance)))
            # A new table, since a shallow copy of the instance shares the old one.
            attributes["_kiln_methods"] = _CompiledMethods(methods | {id(self._kiln_original): method})
        return method

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_kiln", "__")) or self._kiln_original is None:
            raise AttributeError(f"a compiled function has no attribute {name!r}")
        return getattr(self._kiln_original, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or self._kiln_original is None:
            object.__setattr__(self, name, value)
        else:
            setattr(self._kiln_original, name, value)

    def __repr__(self) -> str:
        original = self._kiln_original
        return f"<compiled {self._kiln.report().name if original is None else repr(original)}>"
