"""Makes the right kind of wrapper for a target."""

from collections.abc import Iterable
from typing import Any

import torch

from .. import _C
from .base import Wrapper
from .function import CompiledFunction
from .host import Host
from .module import blank_module_wrapper


def blank_wrapper(module_class: type[torch.nn.Module] | None) -> Wrapper:
    """Saved files name this function, so it must keep its name."""
    return CompiledFunction() if module_class is None else blank_module_wrapper(module_class)


def module_class_of(target: object) -> type[torch.nn.Module] | None:
    return type(target) if isinstance(target, torch.nn.Module) else None


def wrap(target: Any, options: _C.Options, methods: Iterable[str] = (), commons: _C.Commons | None = None) -> Wrapper:
    is_module = isinstance(target, torch.nn.Module)
    name = type(target).__name__ if is_module else str(getattr(target, "__name__", type(target).__name__))
    wrapper = blank_wrapper(module_class_of(target))
    state = _C.State(name, options)
    state.methods = list(methods)
    wrapper._kiln_attach(Host(state, target, commons=commons))
    if options.full_precision:
        wrapper._kiln.snapshot().check_layer_names()
    return wrapper
