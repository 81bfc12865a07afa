"""A module's wrapper: an instance of a subclass of its class, which shares its `__dict__` and replaces `forward`."""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from ._C import call
from ._host import Host
from ._wrapper import Wrapper


class CompiledModule(Wrapper):
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A method that builds another of its own class, as slicing a `Sequential` does, gets a plain module."""
        return cls.__bases__[-1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Comes before the original's, which might register the wrapper's class or demand arguments."""

    def _kiln_attach(self, host: Host) -> None:
        super()._kiln_attach(host)
        object.__setattr__(self, "__dict__", vars(host.module))


def _call_module(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() and self._kiln_original is not None:
        return self._kiln_original(*args, **kwargs)
    return call(self._kiln, self, args, kwargs)


def _like(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled `forward` with the signature and documentation of this one."""

    @functools.wraps(forward, updated=())
    def compiled_forward(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and self._kiln_original is not None:
            return self._kiln_original.forward(*args, **kwargs)
        return call(self._kiln, None, args, kwargs)

    return compiled_forward


class _Forward:
    """Keeps what is assigned to a wrapper's `forward` out of the shared `__dict__`.

    Lightning and Accelerate assign a function that calls the previous `forward`. If the original saw it too, the
    compiled code would end up calling itself.
    """

    def __init__(self, cls: type[torch.nn.Module]) -> None:
        self._function = _like(getattr(cls, "forward", torch.nn.Module.forward))

    def __get__(self, wrapper: CompiledModule | None, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._function
        return wrapper._kiln.forward_override or types.MethodType(self._function, wrapper)

    def __set__(self, wrapper: CompiledModule, forward: Any) -> None:
        restores = getattr(forward, "__func__", None) is self._function and forward.__self__ is wrapper
        wrapper._kiln.forward_override = None if restores else forward
        wrapper._kiln.describe_original()

    def __delete__(self, wrapper: CompiledModule) -> None:
        self.__set__(wrapper, None)

    def __reduce__(self) -> NoReturn:
        """Reached by whoever takes the wrapper's class apart. On this error Dask pickles the wrapper instead."""
        _refuse_taking_apart(self)


def _refuse_taking_apart(_: object) -> NoReturn:
    raise NotImplementedError(
        "kiln: a compiled module cannot be rebuilt from its class and attributes; pickle it whole"
    )


_wrapper_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _wrapper_class(cls: type[torch.nn.Module]) -> type:
    # The same names keep `repr`, and what `save_pretrained` writes, as they were.
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"__slots__": ("_kiln", "_kiln_original"), "forward": _Forward(cls)}
    if cls.__call__ is torch.nn.Module.__call__:
        namespace["__call__"] = _call_module
    if hasattr(cls, "__del__"):
        # What the two share is the original's to finalise.
        namespace["__del__"] = lambda self: None
    return types.new_class(cls.__name__, (CompiledModule, cls), exec_body=lambda body: body.update(namespace))


def blank_module_wrapper(cls: type[torch.nn.Module]) -> Wrapper:
    """A wrapper for a module of this class, of no use until a host is attached."""
    if dask := sys.modules.get("distributed.protocol"):
        # Dask sends a module as its class and `__dict__`, which leaves out the traces, unless it is told otherwise.
        dask.dask_serialize.register(CompiledModule, _refuse_taking_apart)
        dask.dask_deserialize.register(CompiledModule, _refuse_taking_apart)
    wrapper_class = _wrapper_classes.get(cls) or _wrapper_classes.setdefault(cls, _wrapper_class(cls))
    return object.__new__(wrapper_class)
