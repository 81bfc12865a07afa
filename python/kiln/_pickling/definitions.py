"""Classes and functions that plain pickle cannot name, or can name only in a script that the loader may not be running.

cloudpickle saves them by value. A loader that already has the very same definition keeps its own, so that `isinstance`
holds and its functions go on reading its own globals.
"""

import hashlib
import inspect
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._wrapper.base import Wrapper
from .._wrapper.host import owner_module

# Bytecode means something else in each minor version.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Definitions that a load must leave as they are. cloudpickle would replace their methods with copies.
_complete: weakref.WeakSet[Any] = weakref.WeakSet()


def find(module: str, path: str) -> Any:
    """What a name refers to, looking through the wrapper that a decorator put in its place."""
    __import__(module)
    found: Any = sys.modules[module]
    for name in path.split("."):
        found = getattr(found, name)
    return found._kiln_original if isinstance(found, Wrapper) else found


def _find_loaded(module: str, path: str) -> Any:
    try:
        return find(module, path) if module in sys.modules else None
    except AttributeError:
        return None


def reduce_definition(definition: Any, by_value: tuple[Any, ...]) -> tuple[Any, ...]:
    """Improves on cloudpickle's reduction `by_value`."""
    module, path = definition.__module__, definition.__qualname__
    has_name = _find_loaded(module, path) is definition
    if has_name and module != "__main__" and isinstance(definition, types.FunctionType) and _is_decorated(module, path):
        return find, (module, path)
    if len(by_value) < 6:
        return by_value
    make, arguments, state, _, _, fill = by_value
    _complete.add(definition)
    name = (path, fingerprint([definition])) if has_name and module == "__main__" else None
    return declare, (make, arguments, name), (fill, state), None, None, define


def make_code(python: str, make: Callable[..., types.CodeType], arguments: tuple[Any, ...]) -> types.CodeType:
    if python != PYTHON:
        raise pickle.UnpicklingError(f"it holds code that Python {python} compiled, and this is Python {PYTHON}")
    return make(*arguments)


def _is_decorated(module: str, path: str) -> bool:
    holder, _, name = path.rpartition(".")
    return isinstance(getattr(find(module, holder) if holder else sys.modules[module], name), Wrapper)


def declare(make: Callable[..., Any], arguments: tuple[Any, ...], name: tuple[str, str] | None) -> Any:
    if name is not None and (own := _find_loaded("__main__", name[0])) is not None and fingerprint([own]) == name[1]:
        _complete.add(own)
        return own
    return make(*arguments)


def define(definition: Any, filling: tuple[Callable[[Any, Any], None], Any]) -> None:
    if definition not in _complete:
        fill, state = filling
        fill(definition, state)
        _complete.add(definition)


def fingerprint(definitions: list[Any]) -> str:
    """A digest of the code of classes and functions, which is the same in every process that runs the same source."""
    digest = hashlib.sha256()
    for definition in definitions:
        for piece in _pieces(definition):
            digest.update(piece.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()


def code_fingerprint(original: Any) -> str:
    """That of the original and of its modules' classes."""
    module = owner_module(original)
    classes = dict.fromkeys(type(part) for part in module.modules()) if module is not None else {}
    own = original if inspect.isroutine(original) else type(original)
    return fingerprint([own, *classes])


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, Wrapper):
        yield from _pieces(value._kiln_original)
    elif isinstance(value, type):
        for cls in value.__mro__:
            if not cls.__module__.startswith(("torch.", "builtins", "kiln.")):
                for name, member in sorted(vars(cls).items()):
                    if not isinstance(member, type | torch.nn.Module) and (pieces := list(_pieces(member))):
                        yield from (name, *pieces)
    elif isinstance(value, types.MethodType | staticmethod | classmethod):
        yield from _pieces(value.__func__)
    elif isinstance(value, property):
        yield from _pieces(value.fget)
    elif isinstance(value, types.FunctionType):
        yield from _code_pieces(value.__code__)
        yield from _pieces(getattr(value, "__wrapped__", None))


def _code_pieces(code: types.CodeType) -> Iterator[str]:
    yield from (code.co_code.hex(), *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_pieces(constant)
        else:
            yield repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
