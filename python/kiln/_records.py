"""Takes apart, and puts together again, the arguments and results that are not built-in containers or constants."""

import dataclasses
import enum
import sys
import types
import weakref
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ._C import TreeKind
from ._errors import FormatError
from ._guards.namespace import held_by, instance_dict


class Parts(NamedTuple):
    kind: int
    type: str
    # A constant's value is its one key.
    keys: Sequence[Any] = ()
    children: tuple[Any, ...] = ()
    mutable: bool = False


class Record(OrderedDict[str, Any]):
    """Stands for a result whose class this process lacks. It gives its fields by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has the fields {list(self)}, and no {name!r}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def _name_of(cls: type) -> str:
    """A name that no other class in this process has, though one was defined twice."""
    name = plain = f"{cls.__module__}:{cls.__qualname__}"
    count = 1
    while _classes.setdefault(name, cls) is not cls:
        count += 1
        name = f"{plain}#{count}"
    return name


def _class_named(name: str) -> Any:
    """It imports nothing and calls no attribute hook, because the name may come from a file."""
    if name in _classes:
        return _classes[name]
    module, _, path = name.partition("#")[0].partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, types.ModuleType | type) else None
    return found if isinstance(found, type) else None


def describe_type(value: object) -> str:
    cls = type(value)
    return f"an object of type {'' if cls.__module__ == 'builtins' else cls.__module__ + '.'}{cls.__qualname__}"


def _tuple_fields(cls: type) -> tuple[str, ...] | None:
    """Those of a named tuple, or of one of PyTorch's return types."""
    return getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None) if issubclass(cls, tuple) else None


def _is_model_output(cls: type) -> bool:
    return issubclass(cls, OrderedDict) and dataclasses.is_dataclass(cls)


def _is_batch(cls: type) -> bool:
    """What transformers' tokenizers and processors return."""
    return issubclass(cls, UserDict) and cls.__name__ in ("BatchEncoding", "BatchFeature")


def _is_cache(cls: type) -> bool:
    """One of transformers' caches, or a layer of one. All that it holds is in its attributes."""
    return any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)


def _has_users_attributes(batch: object) -> bool:
    return any(name not in ("data", "skip_tensor_conversion") and not name.startswith("_") for name in vars(batch))


def split(value: Any) -> Parts | None:
    """The parts of `value`, or None where a trace cannot stand for it."""
    cls = type(value)
    if cls in _TORCH_CONSTANTS or cls is torch.device:
        return Parts(TreeKind.CONSTANT, _name_of(cls), [str(value).removeprefix("torch.")])
    if value is Ellipsis:
        return Parts(TreeKind.CONSTANT, _name_of(cls), ["..."])
    if issubclass(cls, enum.Enum):
        return Parts(TreeKind.CONSTANT, _name_of(cls), [value.name]) if value.name in cls.__members__ else None
    if issubclass(cls, type) and _is_cache(value):
        return Parts(TreeKind.CONSTANT, "builtins:type", [_name_of(value)])
    if cls is torch.Size:
        return Parts(TreeKind.TUPLE, _name_of(cls), (), tuple(value))
    if cls is slice:
        return Parts(TreeKind.TUPLE, _name_of(cls), (), (value.start, value.stop, value.step))
    if fields := _tuple_fields(cls):
        return None if instance_dict(value) else Parts(TreeKind.RECORD, _name_of(cls), fields, tuple(value))
    if (cls in (OrderedDict, Record) and not vars(value)) or (_is_batch(cls) and not _has_users_attributes(value)):
        return _mutable(TreeKind.DICT, cls, dict(value.items()))
    if _is_model_output(cls):
        in_step = all(item is dict.get(value, name) for name, item in vars(value).items())
        return _mutable(TreeKind.RECORD, cls, dict(value.items())) if in_step else None
    if _is_made_of_attributes(cls):
        return _mutable(TreeKind.RECORD, cls, held_by(value))
    return None


def _is_made_of_attributes(cls: type) -> bool:
    holds_more = issubclass(cls, dict | list | tuple | set | torch.nn.Module | torch.Tensor)
    return ((dataclasses.is_dataclass(cls) or _is_cache(cls)) and not holds_more) or cls is types.SimpleNamespace


def _mutable(kind: int, cls: type, items: dict[Any, Any]) -> Parts:
    return Parts(kind, _name_of(cls), tuple(items), tuple(items.values()), mutable=True)


def outline(value: Any) -> Hashable:
    """The containers and constants of a value that a trace can stand for. Of a tensor it has only the dtype."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else value
        return type(value), *map(outline, items)
    parts = split(value)
    return (parts.type, *parts.keys, *map(outline, parts.children)) if parts else repr(value)


def contents(container: Any) -> object:
    """The keys and values that a container holds now, in a form that stays as it is."""
    if type(container) is list:
        return (), tuple(container)
    if type(container) is dict:
        return tuple(container), tuple(container.values())
    parts = split(container)
    return parts and (parts.keys, parts.children)


def restore(container: Any, earlier: Any) -> None:
    """Takes what `contents` gave."""
    refill(container, *earlier)


def refill(container: Any, keys: list[Any], children: list[Any]) -> Any:
    """Gives a mutable container these contents, without running its class's checks a second time."""
    cls = type(container)
    if cls is list:
        container[:] = children
        return container
    items = dict(zip(keys, children, strict=True))
    if _is_model_output(cls):
        OrderedDict.clear(container)
        for key, item in items.items():
            OrderedDict.__setitem__(container, key, item)
        vars(container).update(dict.fromkeys(cls.__dataclass_fields__) | items)
    elif isinstance(container, dict | UserDict):
        container.clear()
        container.update(items)
    else:
        (instance_dict(container) or {}).clear()
        for key, item in items.items():
            object.__setattr__(container, key, item)
    return container


def join(kind: int, name: str, keys: list[Any], children: list[Any]) -> Any:
    """The value that `split` took apart, or the nearest to it where this process lacks the class."""
    cls = _class_named(name)
    if kind == TreeKind.CONSTANT:
        return _join_constant(name, cls, keys[0])
    if kind == TreeKind.TUPLE:
        return slice(*children) if name == "builtins:slice" else (torch.Size if cls is torch.Size else tuple)(children)
    if not keys and children:
        return children
    if cls is not None and (fields := _tuple_fields(cls)) and list(fields) == keys:
        return tuple.__new__(cls, children) if hasattr(cls, "_make") else cls(children)
    if cls is not None and (cls is OrderedDict or _is_batch(cls)):
        return cls(dict(zip(keys, children, strict=True)))
    if cls is not None and (_is_model_output(cls) or _is_made_of_attributes(cls)):
        blank = (OrderedDict if _is_model_output(cls) else cls if cls is types.SimpleNamespace else object).__new__(cls)
        return refill(blank, keys, children)
    return (Record if kind == TreeKind.RECORD else dict)(zip(keys, children, strict=True))


def _join_constant(name: str, cls: Any, value: Any) -> Any:
    if name == "builtins:ellipsis":
        return Ellipsis
    if name == "builtins:type":
        named = _class_named(value) if isinstance(value, str) else None
        return named if named is not None and _is_cache(named) else value
    if cls is torch.device:
        return torch.device(value)
    if cls in _TORCH_CONSTANTS:
        if type(constant := vars(torch).get(value)) is not cls:
            raise FormatError(f"kiln: a trace's result names {value!r}, which is no {cls.__name__} of this PyTorch")
        return constant
    return cls.__members__.get(value, value) if cls is not None and issubclass(cls, enum.Enum) else value
