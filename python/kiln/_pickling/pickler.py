"""Pickles an original: by value where it has no name, without its tensors, and without what cannot be pickled."""

import io
import pickle
import types
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import torch

from .._guards.namespace import instance_dict
from .._wrapper.assignment import Assignment, compiled_classes
from .._wrapper.base import Wrapper
from .._wrapper.making import blank_wrapper, module_class_of
from .._wrapper.module import compiled_forward_of
from .._wrapper.options import OPTION_NAMES
from . import definitions, left_out
from .unpickler import fill_wrapper, load_script, restore_tensor, set_attributes

_PROTOCOL = 4


@dataclass
class PickledOriginal:
    # Empty where the original cannot be pickled.
    data: bytes = b""
    # What the pickle refers to by position, for the outer pickler to write.
    tensors: list[torch.Tensor] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)
    # What the user should be warned of.
    notes: list[str] = field(default_factory=list)
    # The `id` of each object in the pickle, other than plain containers, numbers and strings.
    reached: set[int] = field(default_factory=set)

    def has_reached(self, value: object) -> bool:
        """Where there is no pickle, nothing says what is not the model's own."""
        return not self.data or id(value) in self.reached or isinstance(value, torch.nn.Module)


class _TensorReference(NamedTuple):
    position: int


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, wrapper: Wrapper, share_owners: bool) -> None:
        super().__init__(file, protocol=_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self.owners: list[object] = []
        self.left_out: list[object] = []
        self.reached: set[int] = set()
        self._wrapper = wrapper
        self._share_owners = share_owners
        is_module = isinstance(wrapper, torch.nn.Module)
        self._own_parts = {id(module) for module in wrapper._kiln.modules()} if is_module else set()
        self._sets: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> object:
        cls = type(value)
        if cls is _TensorReference:
            return "tensor", value.position
        if cls in (set, frozenset) and all(type(item) is str for item in value):
            # Their own order differs from process to process, and equal models should give equal bytes.
            position, _ = self._sets.setdefault(id(value), (len(self._sets), value))
            return cls.__name__, position, *sorted(value)
        if self._share_owners and cls.__dictoffset__ and self._is_owner(value):
            if not any(owner is value for owner in self.owners):
                self.owners.append(value)
            return "owner", next(position for position, owner in enumerate(self.owners) if owner is value)
        return None

    def _is_owner(self, value: object) -> bool:
        """Whether `value` holds the wrapper, as after `self.step = kiln.compile(self._step)`.

        The outer pickler is then writing it already, and a second copy in here would part from the first.
        """
        is_definition = issubclass(type(value), type | types.ModuleType | types.FunctionType | Wrapper)
        if is_definition or id(value) in self._own_parts or value is self._wrapper._kiln_original:
            return False
        attributes = instance_dict(value) or {}
        children = attributes["_modules"].values() if isinstance(attributes.get("_modules"), dict) else ()
        return any(member is self._wrapper for member in (*attributes.values(), *children))

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        self.reached.add(id(value))
        if cls is types.FunctionType and value in compiled_classes:
            return compiled_forward_of, (compiled_classes[value],)
        if issubclass(cls, type | types.FunctionType):
            reduced = super().reducer_override(value)
            return reduced if reduced is NotImplemented else definitions.reduce_definition(value, reduced)
        if cls is Assignment:
            return Assignment, tuple(value)
        if cls is types.CodeType:
            return definitions.make_code, (definitions.PYTHON, *self.dispatch_table[cls](value))
        if issubclass(cls, Wrapper):
            return _reduce_wrapper(value)
        if issubclass(cls, torch.Tensor):
            return self._reduce_tensor(value)
        if issubclass(cls, torch.nn.Module):
            return _reduce_module(value)
        if not left_out.is_local_to_process(value):
            try:
                return self._reduce_object(value)
            except (RecursionError, MemoryError):
                raise
            except Exception:  # An object's own reduction can raise anything.
                if value is self._wrapper._kiln_original:
                    raise
        self.left_out.append(value)
        return left_out.replacement(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not is_plain or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented
        self.tensors.append(tensor if tensor.is_leaf else tensor.detach())
        arguments = (_TensorReference(len(self.tensors) - 1), type(tensor), tensor.is_leaf and tensor.requires_grad)
        return restore_tensor, arguments, vars(tensor) or None, None, None, set_attributes

    def _reduce_object(self, value: object) -> Any:
        cls = type(value)
        inherited = ForkingPickler._extra_reducers if left_out.is_spawning() else {}  # type: ignore[attr-defined]
        reducer = self.dispatch_table.get(cls) or (inherited.get(cls) if cls.__module__ != "builtins" else None)
        reduced = reducer(value) if reducer else cls.__reduce_ex__(value, _PROTOCOL)
        if isinstance(reduced, str):
            pickle.dumps(value)  # Raises unless the object is found under that name.
        elif 3 <= len(reduced) <= 5 and hasattr(cls, "__getattr__") and not hasattr(cls, "__setstate__"):
            # On loading, its `__getattr__` would be asked for `__setstate__` before it has any attributes.
            return *(*reduced, None, None)[:5], set_attributes
        return reduced


def _reduce_wrapper(wrapper: Wrapper) -> Any:
    """The wrapper comes first and is filled later, so that its original may refer to it."""
    host = wrapper._kiln
    if host.original is None:
        return NotImplemented
    options = host.options()
    settings = {name: getattr(options, name) for name in OPTION_NAMES} | {"methods": list(host.methods)}
    parts = (host.original, host.report().name, settings, None)
    return blank_wrapper, (module_class_of(host.original),), parts, None, None, fill_wrapper


def _reduce_module(module: torch.nn.Module) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        return load_script, (module.save_to_buffer(),)
    if isinstance(module, torch.fx.GraphModule):
        # Its attributes are among the arguments of its reduction, so this would recurse until the stack ends.
        for name, value in vars(module).items():
            if type(value) is types.MethodType and value.__self__ is module:
                raise pickle.PicklingError(f"a GraphModule holds its own method `{name}`, as an exported one does")
    if torch.nn.utils.parametrize.is_parametrized(module):
        # It refuses to be pickled only because its class has no name.
        return object.__new__, (type(module),), torch.nn.Module.__getstate__(module), None, None, set_attributes
    return NotImplemented


def pickle_original(wrapper: Wrapper, *, share_owners: bool) -> PickledOriginal:
    file = io.BytesIO()
    pickler = _Pickler(file, wrapper, share_owners)
    title = wrapper._kiln.report().name
    try:
        pickler.dump(wrapper)
    except MemoryError:
        raise
    except Exception as error:  # The weights and traces are still worth saving.
        cause = f"{type(error).__name__}: {error}"
        return PickledOriginal(
            notes=[f"kiln: {title} cannot be pickled ({cause}), so only its weights and traces are saved."]
        )
    parts = list(pickler.left_out)
    named = list(zip(parts, left_out.names_of(parts, wrapper._kiln_original), strict=True))
    pickler.dump((definitions.code_fingerprint(wrapper._kiln_original), named))
    notes = [_left_out_note(title, named)] if named else []
    reached = pickler.reached.difference(map(id, parts))
    return PickledOriginal(file.getvalue(), pickler.tensors, pickler.owners, notes, reached)


def _left_out_note(title: str, named: list[tuple[object, str]]) -> str:
    listed = ", ".join(f"{name} ({type(part).__name__})" for part, name in named)
    return (
        f"kiln: {title} is saved without these attributes, which cannot be pickled: {listed}. "
        "After loading, locks are fresh ones, and using any of the others raises an error until it is assigned again."
    )


def unpicklable_parts(wrapper: Wrapper) -> list[object]:
    pickler = _Pickler(io.BytesIO(), wrapper, share_owners=False)
    pickler.dump(wrapper)
    return pickler.left_out
