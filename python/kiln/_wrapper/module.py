"""A module's wrapper: an instance of a subclass of its class, which shares its `__dict__` and replaces `forward`."""

import contextlib
import functools
import inspect
import sys
import types
import weakref
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from .._C import call
from .._errors import Error
from .assignment import (
    KEY,
    CompiledForward,
    Forward,
    assign,
    assignment_of,
    caller,
    class_forward,
    compiled_classes,
    innermost,
    wrapper_of,
)
from .base import Wrapper
from .host import Host
from .methods import followed_methods

_SLOTS = ("_kiln", "_kiln_original")
_set_real_class = vars(object)["__class__"].__set__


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

    @property
    def __class__(self) -> type:
        """The original's. Parametrizations and lazy modules edit and replace it, and both objects must follow."""
        original = _original_of_new_class(self)
        return type(self).__bases__[-1] if original is None else type(original)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        if self._kiln_original is None:
            raise Error("kiln: a model that was loaded without its original runs from its traces, and keeps its class")
        self._kiln_original.__class__ = cls
        _original_of_new_class(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if (original := _original_of_new_class(self)) is None:
                raise
        return getattr(original, name)

    def __setattr__(self, name: str, value: object) -> None:
        _original_of_new_class(self)
        super().__setattr__(name, value)


class _CommonLayout(CompiledModule, torch.nn.Module):
    """Python lets an object change its class only where the same base holds the slots of both."""

    __slots__ = _SLOTS


def _original_of_new_class(wrapper: CompiledModule) -> Any:
    """Where the original's class has changed, the wrapper's follows it and this returns the original."""
    try:
        original = object.__getattribute__(wrapper, "_kiln_original")
    except AttributeError:  # It is still being unpickled or copied.
        return None
    if original is None or type(original) is type(wrapper).__bases__[-1]:
        return None
    with contextlib.suppress(TypeError):  # A class with slots of its own has another layout.
        _set_real_class(wrapper, _wrapper_class(type(original)))
    return original


def _call_module(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() and self._kiln_original is not None:
        return self._kiln_original(*args, **kwargs)
    return call(self._kiln, self, args, kwargs)


def _like(forward: Forward) -> Forward:
    """The class's `forward`, compiled, with its signature and documentation."""

    @functools.wraps(forward, updated=())
    def compiled_forward(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and self._kiln_original is not None and "forward" not in self.__dict__:
            return self._kiln_original.forward(*args, **kwargs)
        if "forward" in self.__dict__ or caller.get() is not None:
            return _run_forward(self, None, *args, **kwargs)
        return call(self._kiln, None, args, kwargs)

    return compiled_forward


def _run_forward(wrapper: CompiledModule, forward: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an instance's `forward`, or the class's for None. It is compiled unless the original now has another.

    So a `forward` that was read from a wrapper keeps its meaning, and a replacement that calls it does not recurse.
    """
    original = wrapper._kiln_original
    if original is not None and (is_dynamo_compiling() or not _stands_for_own_forward(wrapper, forward)):
        return (class_forward(original) if forward is None else forward)(*args, **kwargs)
    calling = caller.get()
    return call((calling if _is_alike(calling, wrapper) else wrapper)._kiln, None, args, kwargs)


def _stands_for_own_forward(wrapper: Any, forward: Forward | None) -> bool:
    """An assigned `forward` goes on surrounding the original's, whatever that becomes."""
    assignment = assignment_of(wrapper)
    return forward is vars(wrapper).get("forward") or (assignment is not None and forward is assignment.over)


def _is_alike(first: Any, second: Any) -> bool:
    """Whether two wrappers compute the same, as those of one original do, or of a shallow copy that has not changed."""
    if type(first) is not type(second) or first._kiln_original is None:
        return False
    ours, theirs = vars(first), vars(second)
    return ours is theirs or all(name == KEY or ours.get(name) is theirs.get(name) for name in ours.keys() | theirs)


class _Forward:
    def __init__(self, cls: type[torch.nn.Module]) -> None:
        self._function = _like(getattr(cls, "forward", torch.nn.Module.forward))
        compiled_classes[self._function] = cls

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._function
        attributes = wrapper.__dict__
        if KEY in attributes and (assignment := assignment_of(wrapper)) is not None:
            return assignment.function
        if isinstance(wrapper._kiln_original, torch.jit.ScriptModule):
            _ = wrapper._kiln_original.forward  # The first read puts it in the `__dict__`.
        if "forward" not in attributes:
            return types.MethodType(self._function, wrapper)
        compiled = CompiledForward(_run_forward, wrapper, attributes["forward"])
        vars(compiled)["__wrapped__"] = attributes["forward"]
        return compiled

    def __set__(self, wrapper: Any, forward: Any) -> None:
        attributes = vars(wrapper)
        if (owner := wrapper_of(forward)) is not None and vars(owner) is attributes:
            # A compiled `forward` is put back.
            own = forward.args[1] if type(forward) is CompiledForward else None
            if _stands_for_own_forward(wrapper, own):
                own = attributes.get("forward")
        elif forward is attributes.get("forward") or _bypasses(wrapper, forward):
            own = forward
        else:
            assign(wrapper, forward)
            return
        self.__delete__(wrapper)
        if own is not None:
            attributes["forward"] = own

    def __delete__(self, wrapper: CompiledModule) -> None:
        vars(wrapper).pop(KEY, None)
        vars(wrapper).pop("forward", None)

    def __reduce__(self) -> NoReturn:
        """Reached by whoever takes the wrapper's class apart. On this error Dask pickles the wrapper instead."""
        _refuse_taking_apart(self)


def _bypasses(wrapper: CompiledModule, forward: Any) -> bool:
    """Whether it is, or decorates, the original's plain `forward`. That reaches no plan, so it must be traced."""
    method = innermost(forward)
    plain = getattr(type(wrapper._kiln_original), "forward", None)
    return inspect.ismethod(method) and method.__func__ is plain and not isinstance(method.__self__, Wrapper)


def _refuse_taking_apart(_: object) -> NoReturn:
    raise NotImplementedError(
        "kiln: a compiled module cannot be rebuilt from its class and attributes; pickle it whole"
    )


_wrapper_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _wrapper_class(cls: type[torch.nn.Module]) -> type:
    return _wrapper_classes.get(cls) or _wrapper_classes.setdefault(cls, _new_wrapper_class(cls))


def _new_wrapper_class(cls: type[torch.nn.Module]) -> type:
    has_common_layout = cls.__basicsize__ == torch.nn.Module.__basicsize__
    # The same names keep `repr`, and what `save_pretrained` writes, as they were.
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"__slots__": () if has_common_layout else _SLOTS, "forward": _Forward(cls)}
    namespace |= followed_methods(cls)
    if cls.__call__ is torch.nn.Module.__call__:
        namespace["__call__"] = _call_module
    if hasattr(cls, "__del__"):
        # What the two share is the original's to finalise.
        namespace["__del__"] = lambda self: None
    bases = (_CommonLayout if has_common_layout else CompiledModule, cls)
    return types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(namespace))


def compiled_forward_of(cls: type[torch.nn.Module]) -> Any:
    """Saved files name this function, so it must keep its name."""
    return _wrapper_class(cls).forward  # type: ignore[attr-defined]


def blank_module_wrapper(cls: type[torch.nn.Module]) -> Wrapper:
    """A wrapper for a module of this class, of no use until a host is attached."""
    if dask := sys.modules.get("distributed.protocol"):
        # Dask sends a module as its class and `__dict__`, which leaves out the traces, unless it is told otherwise.
        dask.dask_serialize.register(CompiledModule, _refuse_taking_apart)
        dask.dask_deserialize.register(CompiledModule, _refuse_taking_apart)
    return object.__new__(_wrapper_class(cls))
