"""The Python state that a run can reach.

Code gets at state only through the attributes and globals that it names and through the containers that those hold. So
as each function starts, and before it can change anything, whatever its names newly reach is copied. The copies become
the guard, and comparing them with the state after the run shows what the run changed.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import inspect
import io
import itertools
import logging
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from . import checks
from .checks import Check
from .contents import contents_of
from .location import is_users
from .namespace import Namespace, Slots, ThreadValues, instance_dict, slots_of
from .native_state import native_state_of, read_attribute

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_OP_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OperatorBase, torch._ops._Ops, torch._ops._OpNamespace)
# Their state is guarded another way, or decides no result.
_OPAQUE = (logging.Logger, io.IOBase, dataclasses.Field, type(os.environ), *_OP_TYPES)
_SHOWN_BY_OPAQUE = ((logging.Logger, "level"), (io.IOBase, "closed"))
_IMMUTABLE_TYPE = 1 << 8
# Python looks these up without the code naming them.
_IMPLICIT_NAMES = frozenset(
    {"forward", "__wrapped__"}
    | {f"__{name}__" for name in "call get set getattr getattribute setattr init new enter exit iter next len".split()}
    | {f"__{name}__" for name in "bool missing int float hash torch_function".split()}
    | {name for name in vars(operator) if name.startswith("__") and callable(getattr(operator, name))}
)
# What kiln itself keeps on the user's objects.
_IGNORED = frozenset(
    {"_compiled_call_impl", "_kiln", "_kiln_assignment", "_kiln_methods", "__warningregistry__", "__slotnames__"}
)
_GRADIENT_NAMES = ("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "is_inference")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_MAX_OBJECTS = 500_000


class Reads:
    def __init__(self, moded: Iterable[torch.nn.Module], on_reach: Callable[[Any], object] = id) -> None:
        """The `training` flags of the `moded` modules get no guard, since they are part of a call's signature."""
        self._on_reach = on_reach
        self.names = set(_IMPLICIT_NAMES)
        # Those of the names that may be read of a tensor.
        self.tensor_names: set[str] = set()
        # Why the state cannot be guarded, and the variable at fault.
        self.refusal: tuple[str, str] | None = None
        # Their state cannot be seen, so it can be neither guarded nor checked for changes.
        self._iterators: list[tuple[object, str]] = []
        # The run may have read any attribute of a tensor that it was given.
        self.reads_tensors_whole = False
        # By `id`, the code that has started.
        self.codes: dict[int, types.CodeType] = {}
        self._moded = {id(vars(module)) for module in moded}
        self._seen: dict[int, object] = {id(sys.modules): sys.modules}
        self._queue: list[tuple[Any, str]] = []
        self._namespaces: dict[int, Namespace] = {}
        self._owned: dict[int, list[Namespace]] = collections.defaultdict(list)
        self._globals: dict[int, tuple[Namespace, set[str]]] = {}
        self._imports: set[str] = set()
        self._waiting: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self.tensors: list[torch.Tensor] = []
        # By `id`, each tensor's variable, and its version before the run could change that.
        self._variables: dict[int, str] = {}
        self.versions: dict[int, int | None] = {}
        # For each object, the ways to it other than a module's table of parameters or buffers.
        self._other_holders = collections.Counter[int]()
        # The objects whose compiled code has attributes, each with their names.
        self._native: list[tuple[object, frozenset[str]]] = []
        # Their attributes count only by name, until the run may compare or format one of them whole.
        self._simple_namespaces: list[object] | None = []
        self._caches: list[tuple[object, str]] = []
        # For the `id` of the code behind each `lru_cache`, what puts the cache back, if it was empty.
        self.memoised: dict[int, Callable[[object], object] | None] = {}
        self._checks: list[tuple[Check, str]] = []

    def reach(self, value: object, via: str) -> None:
        self._queue.append((value, via))
        self._drain()

    def reach_memoised(self, result: object, code: types.CodeType) -> None:
        """The trace makes its tensors anew on each call, which is right only while nothing writes to the kept ones."""
        known = len(self.tensors)
        self.reach(result, code.co_name)
        for tensor in self.tensors[known:]:
            self.add(checks.probe(functools.partial(version_of, tensor), self.memoised.get(id(code))), code.co_name)

    def add(self, check: Check, via: str) -> None:
        self._checks.append((check, via))

    def probe(self, read: Any, via: str, write: Any = None) -> None:
        self.add(check := checks.probe(read, write), via)
        self._push([check.expected], via)

    def name_attributes(self, names: Iterable[str], of_no_tensor: frozenset[str] = frozenset()) -> None:
        names = set(names)
        self.tensor_names |= names - of_no_tensor
        if new := names - self.names - _IGNORED:
            self.names |= new
            for namespace in self._namespaces.values():
                self._follow(namespace, new)
            for value, attributes in self._native:
                self._probe_native(value, attributes & new)
            self._drain()

    def name_globals(self, variables: dict[str, Any], names: frozenset[str]) -> None:
        if id(variables) not in self._globals:
            self._on_reach(variables)
            self._globals[id(variables)] = (Namespace(variables, ""), set())
        namespace, named = self._globals[id(variables)]
        self._follow(namespace, names - named)
        named |= names
        self._drain()

    def start(self, code: types.CodeType) -> None:
        """Notes that `code` runs, so that the closures and defaults of its functions count."""
        self.codes[id(code)] = code
        for function in self._waiting.pop(id(code), ()):
            self._enter_function(function)
        self._drain()

    def name_import(self, name: str, package: str | None) -> None:
        """A module that is not loaded yet is reached when its import ends."""
        self._imports.add(name.partition(".")[0])
        with contextlib.suppress(ImportError):
            self._imports.add(importlib.util.resolve_name(name, package))
        self.reach_imports()

    def reach_imports(self) -> None:
        for name in self._imports & sys.modules.keys():
            self._imports.remove(name)
            self.reach(sys.modules[name], "")

    def name_paths(self, values: Iterable[object]) -> None:
        """Names the parts of the dotted strings among `values`, as `attrgetter` follows them."""
        self.name_attributes(part for path in _strings_in(values) for part in path.split("."))

    def read_unknown_attribute_of(self, value: object) -> None:
        self.read_whole(value)
        if issubclass(type(_delegate_of(value)), torch.Tensor):
            self.name_attributes(("requires_grad", "grad"))

    def read_whole(self, value: object) -> None:
        """Notes that any attribute of `value` may be read. An object that the run itself made needs no guard."""
        value = _delegate_of(value)
        self.reads_tensors_whole |= issubclass(type(value), torch.Tensor) and not self.has_reached(value)
        for owner in (value, *type(value).__mro__, *(value.__mro__ if issubclass(type(value), type) else ())):  # type: ignore[attr-defined]
            for namespace in self._owned.get(id(owner), ()):
                self._widen(namespace)
        self._drain()

    def read_whole_via(self, names: frozenset[str]) -> None:
        for namespace in list(self._namespaces.values()):
            if namespace.via in names:
                self._widen(namespace)
        self._drain()

    def read_simple_namespaces(self) -> None:
        """Notes that the run may compare or format a `SimpleNamespace`, whose compiled code reads every attribute."""
        reached, self._simple_namespaces = self._simple_namespaces or [], None
        for value in reached:
            self.read_whole(value)

    def read_identity_of(self, value: object) -> None:
        self._other_holders[id(value)] += 1

    def read_every_object(self) -> None:
        """Notes that any attribute of any object may be read, short of those of classes and modules."""
        while narrow := {space.via for space in self._namespaces.values() if space.via and not space.whole}:
            self.read_whole_via(frozenset(narrow))

    @property
    def asks_about_gradients(self) -> bool:
        return not self.names.isdisjoint(_GRADIENT_NAMES)

    def users_names(self) -> set[str]:
        codes = filter(is_users, self.codes.values())
        return {name for code in codes for name in code.co_names + code.co_varnames + code.co_freevars} | {"self"}

    def unseen_state(self) -> tuple[str, str] | None:
        """Why the run can reach state that can be neither guarded nor put back, and the variable at fault."""
        for iterator, variable in self._iterators:
            # Python and PyTorch number some of their own objects from counters.
            if type(iterator) is not itertools.count or variable in self.users_names():
                return f"it uses the iterator `{variable}`, which moves on with each call", variable
        return self.refusal

    def reached_of_types(self, types: Collection[type]) -> list[Any]:
        return [value for value in self._seen.values() if type(value) in types]

    def has_reached(self, value: object) -> bool:
        return id(value) in self._seen

    def has_other_holders(self, value: object) -> bool:
        """Whether it was reached in more than one way."""
        return self._other_holders[id(value)] > 1

    def owners(self) -> list[int]:
        """The `id` of each object that it has reached and that has attributes."""
        return list(self._owned)

    def has_mutable_memos(self) -> bool:
        """Whether a memoised function keeps results that can change. It may keep others for other arguments."""
        for cache, _ in self._caches:
            held = [one for one in gc.get_referents(cache) if one is not vars(cache)]
            # One dict is the cache's own table. Any other is a result.
            tables = [one for one in held if type(one) is dict]
            if len(tables) > 1 or any(map(_is_mutable_result, (item for one in held for item in _results_in(one)))):
                return True
        return False

    def finish(self) -> list[tuple[Check, str]]:
        """Every assumption about the state before the run, each with the name of the variable that leads to it."""
        for cache, via in self._caches:
            self._follow_cache(cache, via)
        self._drain()
        names = frozenset(self.names)
        plain, moded = (names, _IGNORED), (names - {"training"}, _IGNORED | {"training"})
        found = list(self._checks)
        for key, namespace in self._namespaces.items():
            found += [(check, namespace.via) for check in namespace.checks(*(moded if key in self._moded else plain))]
        for namespace, named in self._globals.values():
            found += [(check, "") for check in namespace.checks(frozenset(named), _IGNORED)]
        for tensor in self.tensors:
            via, version = self._variables[id(tensor)], self.versions[id(tensor)]
            found.append((checks.Metadata(tensor, self.asks_about_gradients, not self._other_holders[id(tensor)]), via))
            if "storage_offset" in self.tensor_names and version is not None and tensor.layout == torch.strided:
                found.append((checks.probe(functools.partial(torch.Tensor.storage_offset, tensor)), via))
            if "_version" in self.tensor_names:
                found.append((checks.Probe(functools.partial(version_of, tensor), version), via))
        if self.asks_about_gradients:
            found += [(checks.InputFlags(), ""), (checks.probe(torch.is_grad_enabled, ambient=True), "")]
        return found

    def gradient_checks(self) -> list[Check]:
        leaves = (tensor for tensor in self.tensors if "grad" in self.names and tensor.is_leaf)
        return [checks.Probe(functools.partial(getattr, tensor, "grad"), tensor.grad) for tensor in leaves]

    def _drain(self) -> None:
        while self._queue:
            value, via = self._queue.pop()
            if type(value) in _ATOMS:
                continue
            self._other_holders[id(value)] += 1
            if id(value) in self._seen:
                continue
            if len(self._seen) > _MAX_OBJECTS:
                self.refusal = (f"it can reach more than {_MAX_OBJECTS} Python objects", via)
                self._queue.clear()
                return
            self._seen[id(value)] = value
            try:
                self._on_reach(value)
                self._visit(value, via)
            except Exception as error:  # An unusual object must not break a model that runs as eager.
                self.refusal = (f"`{via}` cannot be inspected: {error!r}", via)

    def _push(self, values: Iterable[object], via: str) -> None:
        self._queue.extend((value, via) for value in values if type(value) not in _ATOMS)

    def _follow(self, namespace: Namespace, names: Iterable[str]) -> None:
        self._queue.extend((namespace.before[name], name) for name in namespace.before.keys() & names)

    def _widen(self, namespace: Namespace) -> None:
        if not namespace.whole:
            namespace.whole = True
            self._follow(namespace, namespace.before.keys() - _IGNORED - {"__builtins__"})

    def _open(self, owner: object, live: Any, via: str) -> None:
        if id(live) not in self._namespaces:
            self._on_reach(live)
            self._namespaces[id(live)] = Namespace(live, via, owner=owner if issubclass(type(owner), type) else None)  # type: ignore[arg-type]
            self._follow(self._namespaces[id(live)], self.names)
        self._owned[id(owner)].append(self._namespaces[id(live)])

    def _visit(self, value: Any, via: str) -> None:
        cls = type(value)
        if issubclass(cls, _OPAQUE):
            self._note_native(value, frozenset(name for base, name in _SHOWN_BY_OPAQUE if issubclass(cls, base)))
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls is types.FunctionType:
            self._visit_function(value)
        elif issubclass(cls, torch.Tensor):
            self.tensors.append(value)
            self._variables[id(value)], self.versions[id(value)] = via, version_of(value)
            self._open(value, vars(value), via if vars(value) else "")
        elif cls in weakref.ProxyTypes:
            self._push([_delegate_of(value)], via)
        else:
            self._visit_contents(value, via)
            self._visit_attributes(value, via)

    def _visit_class(self, cls: type) -> None:
        if not cls.__flags__ & _IMMUTABLE_TYPE:
            (attributes,) = gc.get_referents(vars(cls))
            self._open(cls, attributes, "")
            self._push((*cls.__mro__, type(cls)), "")
            # `isinstance` looks for a protocol's members.
            self.name_attributes(attributes.get("__protocol_attrs__", ()))

    def _visit_function(self, function: types.FunctionType) -> None:
        self._open(function, vars(function), "")
        if id(function.__code__) in self.codes:
            self._enter_function(function)
        else:
            self._waiting[id(function.__code__)].append(function)

    def _enter_function(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__name__
        self.add(checks.Function(function, code, function.__defaults__, function.__kwdefaults__), name)
        defaults = reversed(function.__defaults__ or ())
        self._queue.extend(zip(defaults, reversed(code.co_varnames[: code.co_argcount]), strict=False))
        self._push([function.__kwdefaults__], name)
        for cell, variable in zip(function.__closure__ or (), code.co_freevars, strict=True):
            contents = tuple(gc.get_referents(cell))
            self.add(checks.Cell(cell, contents), variable)
            self._push(contents, variable)

    def _visit_attributes(self, value: Any, via: str) -> None:
        cls = type(value)
        self._push([cls], "")
        if issubclass(cls, threading.local):
            self._open(value, ThreadValues(value), via)
            return
        if cls is not collections.OrderedDict and (attributes := instance_dict(value)) is not None:
            is_module = issubclass(cls, types.ModuleType)
            if not is_module:
                self.add(checks.Instance(value, cls, attributes), via)
            self._open(value, attributes, "" if is_module else via)
        if issubclass(cls, types.SimpleNamespace):
            if self._simple_namespaces is None:
                self._widen(self._owned[id(value)][-1])
            else:
                self._simple_namespaces.append(value)
        if hasattr(cls, "_kiln_original"):
            self._push([getattr(value, "_kiln_original", None)], via)
        elif hasattr(cls, "__slots__") and (slots := slots_of(cls)):
            self._open(value, Slots(value, slots), via)

    def _visit_contents(self, value: Any, via: str) -> None:
        cls = type(value)
        if issubclass(cls, dict):
            self._visit_dict(value, via)
        if contents := contents_of(value):
            self._checks += ((check, via) for check in contents[0])
            self._push(contents[1], via)
        elif cls in (operator.attrgetter, operator.methodcaller):
            self.name_paths(gc.get_referents(value))
        elif cls is functools._lru_cache_wrapper:
            self._caches.append((value, via))
            if (info := value.cache_info()).maxsize != 0:
                code = getattr(inspect.unwrap(value), "__code__", None)
                self.memoised[id(code)] = None if info.currsize else lambda _: value.cache_clear()
            self._follow_cache(value, via)
        elif isinstance(getattr(cls, "__next__", None), types.WrapperDescriptorType):
            self._iterators.append((value, via))
        elif (native := native_state_of(cls)).has_operators:  # type: ignore[arg-type]
            self.refusal = (f"`{via}` is a {cls.__name__}, whose state cannot be seen", via)
        elif native.attributes:
            self._note_native(value, native.attributes)

    def _note_native(self, value: object, attributes: frozenset[str]) -> None:
        self._native.append((value, attributes))
        self._probe_native(value, attributes & self.names)

    def _probe_native(self, value: object, names: frozenset[str]) -> None:
        for name in names:
            self.probe(functools.partial(read_attribute, value, name), name)

    def _visit_dict(self, mapping: dict[Any, Any], via: str) -> None:
        check = checks.all_entries(mapping)
        self.add(check, via)
        self._push(check.expected, via)
        for key, item in check.expected.items():
            self._queue.append((item, key if via in _MODULE_TABLES and key.isidentifier() else via))
            self._other_holders[id(item)] -= via in _MODULE_TABLES

    def _follow_cache(self, cache: object, via: str) -> None:
        """What a memoised function returns is state, though its table of results may grow without harm."""
        for held in gc.get_referents(cache):
            self._push(held.values() if type(held) is dict else [held], via)


def _results_in(held: object) -> Iterable[object]:
    """A cache without a limit keeps a dict of results. One with a limit refers to each, and keeps a dict of links."""
    return held.values() if type(held) is dict else [held]


def _is_mutable_result(value: object) -> bool:
    if type(value) is tuple or type(value) is frozenset:
        return any(map(_is_mutable_result, value))
    is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType)
    return not (type(value) in _ATOMS or is_code or type(value) is object or type(value).__module__ == "functools")


def version_of(tensor: torch.Tensor) -> int | None:
    """How often it has been written. A subclass is not asked, and inference tensors keep no count."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor._version if is_plain and not tensor.is_inference() else None


def _delegate_of(value: Any) -> Any:
    """The object whose attributes `value` passes off as its own, or else `value`."""
    if type(value) in weakref.ProxyTypes:
        try:
            return getattr(value.__repr__, "__self__", None)
        except ReferenceError:
            return None
    if type(value) is super:
        return value.__self__  # type: ignore[attr-defined]
    return value.__func__ if type(value) is types.MethodType else value


def _strings_in(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple):
            yield from _strings_in(value)
