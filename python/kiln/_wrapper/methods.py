"""Lets a module's other methods reach compiled code, although they call its children and never its `forward`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._C import call
from .._transformers import generating, is_language_model


def followed_methods(cls: type[torch.nn.Module]) -> dict[str, Callable[..., Any]]:
    """For the class of a wrapper: each public method that `cls` has beyond those of every module."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    methods = {
        name: _followed(cls, name, member)
        for name, member in members.items()
        if not name.startswith("_") and not hasattr(torch.nn.Module, name) and _runs_when_called(member)
    }
    if is_language_model(cls):
        from .._transformers.overrides import overrides_for

        methods |= overrides_for(cls)
    return methods


def check_methods(target: object, names: list[str]) -> None:
    """Takes what `kiln.compile` was given as `methods`."""
    if not isinstance(target, torch.nn.Module):
        raise TypeError(f"kiln.compile: methods= is for a module that has its code, not for {target!r}")
    own = followed_methods(type(target))
    for name in names:
        if name == "generate" and is_language_model(type(target)):
            raise ValueError("kiln.compile: a language model's generate is compiled and saved without methods=")
        if name not in own or name.startswith("_") or name in vars(target):
            known = ", ".join(one for one in own if not one.startswith("_")) or "none"
            raise ValueError(
                f"kiln.compile: {type(target).__name__} has no method {name!r} that can be compiled. It must be a "
                f"public method of the class, and no generator or coroutine. The class has: {known}"
            )


def _runs_when_called(member: object) -> bool:
    deferring = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return type(member) is types.FunctionType and not any(test(member) for test in deferring)


def _followed(cls: type[torch.nn.Module], name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    reason = f"its method {name} runs ops outside forward"

    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The class may have been patched since.
        is_patched = getattr(cls, name) is not function
        bound = inspect.getattr_static(cls, name) if is_patched else function
        bound = bound.__get__(self, type(self)) if hasattr(bound, "__get__") else bound
        if is_dynamo_compiling() or getattr(self, "_kiln_original", None) is None:
            return bound(*args, **kwargs)
        if name in self._kiln.methods and not is_patched:
            return call(self._kiln.methods[name], None, args, kwargs)
        if generating.get() is self:
            return bound(*args, **kwargs)
        return self._kiln.follow(reason, bound, args, kwargs)

    return method
