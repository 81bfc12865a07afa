"""What has been assigned to a wrapper's `forward`."""

import contextvars
import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Forward = Callable[..., Any]

KEY = "_kiln_assignment"
# The wrapper whose assigned `forward` is running. The function may have been made for one that this is a copy of.
caller: contextvars.ContextVar[Any] = contextvars.ContextVar("kiln_caller", default=None)
# For the `forward` of each wrapper class, the class that it compiles.
compiled_classes: weakref.WeakKeyDictionary[Forward, type] = weakref.WeakKeyDictionary()


class Assignment(NamedTuple):
    """Lightning and Accelerate assign a function that calls the previous `forward`, which is the compiled one.

    The function runs in Python, and the original keeps its own `forward` for the wrapper to compile. This record lies
    in the `__dict__` that they share, so that copies and further wrappers of the original have it too.
    """

    function: Forward
    # The `forward` that the `__dict__` had then, or None.
    over: Forward | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Assignment":
        return Assignment(copy.deepcopy(self.function, memo), copy.deepcopy(self.over, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of the original alone needs neither the function nor kiln."""
        return type(None), ()


def assignment_of(module: torch.nn.Module | None) -> Assignment | None:
    attributes = vars(module) if module is not None else {}
    assignment: Assignment | None = attributes.get(KEY)
    forward = attributes.get("forward")
    if assignment is not None and forward is not assignment.over and wrapper_of(innermost(forward)) is not None:
        # The hook has been removed or replaced through the original, with the `forward` that it had kept.
        attributes.pop(KEY, None)
        return None
    return assignment


def assign(module: torch.nn.Module, function: Forward) -> None:
    vars(module)[KEY] = Assignment(function, vars(module).get("forward"))


class CompiledForward(functools.partial[Any]):
    """A wrapper's `forward` where its original has one in its `__dict__`. Its arguments are those two."""


def wrapper_of(forward: Any) -> Any:
    """The wrapper whose compiled `forward` this is, or None."""
    if type(forward) is CompiledForward:
        return forward.args[0]
    is_compiled = (
        inspect.ismethod(forward) and inspect.isfunction(forward.__func__) and forward.__func__ in compiled_classes
    )
    return forward.__self__ if is_compiled else None


def innermost(forward: Any) -> Any:
    """The method that `forward` decorates, or else the last function that it does."""
    return inspect.unwrap(forward, stop=lambda one: inspect.ismethod(one) or type(one) is CompiledForward)


def class_forward(module: torch.nn.Module) -> Forward:
    """`module.forward`, whatever the instance has been assigned."""
    forward: Any = inspect.getattr_static(type(module), "forward")
    bound: Forward = forward.__get__(module, type(module)) if hasattr(forward, "__get__") else forward
    return bound
