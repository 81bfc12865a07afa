"""Lets a module's other methods reach compiled code, although they call its children and never its `forward`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling


def followed_methods(cls: type[torch.nn.Module]) -> dict[str, Callable[..., Any]]:
    """For the class of a wrapper: each public method that `cls` has beyond those of every module."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return {
        name: _followed(cls, name, member)
        for name, member in members.items()
        if not name.startswith("_") and not hasattr(torch.nn.Module, name) and _runs_when_called(member)
    }


def _runs_when_called(member: object) -> bool:
    deferring = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return type(member) is types.FunctionType and not any(test(member) for test in deferring)


def _followed(cls: type[torch.nn.Module], name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The class may have been patched since.
        bound = inspect.getattr_static(cls, name) if getattr(cls, name) is not function else function
        bound = bound.__get__(self, type(self)) if hasattr(bound, "__get__") else bound
        if is_dynamo_compiling() or getattr(self, "_kiln_original", None) is None:
            return bound(*args, **kwargs)
        return self._kiln.follow_method(name, bound, args, kwargs)

    return method
