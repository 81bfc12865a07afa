"""The tensors and arrays that an original keeps outside its parameters and buffers, and the paths that lead to them."""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._guards.namespace import cells_of, held_by, instance_dict, slots_of
from .._wrapper.assignment import KEY
from .._wrapper.base import Wrapper
from .._wrapper.host import owner_module

# Each step is an attribute's name, a key, a position or a closure's variable, as the object before it requires.
type Path = tuple[Any, ...]

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DICTS = (dict, collections.OrderedDict)
_DEEPEST_DATA = 32
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl", "_kiln_methods", KEY}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# A given original keeps its own code, so it need not have what lies behind these.
CODE = frozenset({"forward", *_HOOKS})
_NOT_THE_MODELS = (type, types.ModuleType, torch.optim.Optimizer)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array that a tensor can stand for."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) is not numpy.ndarray:
        return False
    return value.dtype.kind in "biufc" and value.dtype.isnative and value.dtype.char not in "gG"


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether it is made of numbers, strings, tensors, arrays and plain containers."""
    if type(value) in (list, tuple, *_DICTS):
        items = (*value, *value.values()) if type(value) in _DICTS else value
        return depth < _DEEPEST_DATA and all(type(item) in _ATOMS or is_data(item, depth + 1) for item in items)
    return type(value) in _ATOMS or issubclass(type(value), torch.Tensor) or is_array(value)


def holds_tensors(data: Any) -> bool:
    if type(data) in (list, tuple, *_DICTS):
        return any(map(holds_tensors, data.values() if type(data) in _DICTS else data))
    return type(data) not in _ATOMS


def root_of(original: Any) -> Any:
    module = owner_module(original)
    return original if module is None else module


def find_attributes(original: Any, is_part: Callable[[object], bool]) -> Iterator[tuple[Path, Any]]:
    """The data that holds tensors, and the modules' empty attributes, which may hold some in another instance.

    Of the objects that are neither modules nor containers, it looks into those for which `is_part` is true.
    """
    root = root_of(original)
    tree = dict(root.named_modules()) if isinstance(root, torch.nn.Module) else {}
    pending = collections.deque([(tuple(name.split(".")) if name else (), part) for name, part in tree.items()])
    pending = pending or collections.deque([((), root)])
    seen = {id(unwrapped(part)): part for _, part in pending}
    in_tree = set(seen) if tree else set()
    while pending:
        path, holder = pending.popleft()
        is_in_tree = id(unwrapped(holder)) in in_tree
        for step, value in members_of(holder).items():
            is_table = is_in_tree and step in ("_parameters", "_buffers")
            if is_table or is_data(value):
                for place, tensor in _tensors_with_attributes((*path, step), value):
                    if id(tensor) not in seen:
                        seen[id(tensor)] = tensor
                        pending.append((place, tensor))
                is_empty = value is None or (type(value) in (list, tuple, *_DICTS) and not value)
                if not is_table and (holds_tensors(value) or (is_in_tree and is_empty)):
                    yield (*path, step), value
            elif id(unwrapped(value)) not in seen and (
                type(value) in (list, tuple, set, frozenset, *_DICTS) or is_part(value)
            ):
                seen[id(unwrapped(value))] = value
                pending.append(((*path, step), value))


def _tensors_with_attributes(path: Path, data: Any) -> Iterator[tuple[Path, torch.Tensor]]:
    """Quantisation code often keeps a scale as `weight.scale`. A subclass with its own ops is left alone."""
    if isinstance(data, torch.Tensor):
        if vars(data) and type(data).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            yield path, data
    elif type(data) in (list, tuple, *_DICTS):
        for step, item in held_by(data).items():
            yield from _tensors_with_attributes((*path, step), item)


def unwrapped(value: Any) -> Any:
    is_wrapper = issubclass(type(value), Wrapper) and value._kiln_original is not None
    return value._kiln_original if is_wrapper else value


def members_of(holder: Any) -> dict[Any, Any]:
    holder = unwrapped(holder)
    cls = type(holder)
    if issubclass(cls, torch.nn.Module):
        own = {name: value for name, value in vars(holder).items() if name not in _OF_EVERY_MODULE}
        tables = {name: getattr(holder, name) for name in ("_parameters", "_buffers")}
        # A hook's key is a number that differs between instances, so its position names it.
        code = {name: list(vars(holder)[name].values()) for name in _HOOKS if vars(holder).get(name)}
        return own | tables | code | dict(holder._modules.items())
    return {} if issubclass(cls, _NOT_THE_MODELS) else held_by(holder)


def setter_of(holder: Any, step: Any) -> Callable[[Any], None] | None:
    """None where the holder has no such place, or cannot be changed."""
    holder = unwrapped(holder)
    cls = type(holder)
    if issubclass(cls, dict):
        return functools.partial(holder.__setitem__, step)
    if issubclass(cls, list | collections.deque):
        return functools.partial(holder.__setitem__, step) if step in range(len(holder)) else None
    if cls is types.FunctionType:
        cell = cells_of(holder).get(step)
        return None if cell is None else functools.partial(setattr, cell, "cell_contents")
    if step in slots_of(cls):
        return functools.partial(slots_of(cls)[step].__set__, holder)
    attributes = instance_dict(holder)
    is_fixed = issubclass(cls, (tuple, functools.partial, types.MethodType, *_NOT_THE_MODELS))
    if attributes is None or is_fixed or not isinstance(step, str):
        return None
    return functools.partial(attributes.__setitem__, step)


def name_of(path: Path) -> str:
    return "".join(f".{step}" if isinstance(step, str) else f"[{step!r}]" for step in path).removeprefix(".")
