"""Loads what `pickler` wrote."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from .._wrapper.assignment import assign
from .._wrapper.base import Wrapper
from .._wrapper.host import Host
from .._wrapper.options import OPTION_NAMES, set_options
from .definitions import code_fingerprint
from .left_out import LeftOut

# Where the things that earlier files name are now.
_MOVED = {
    "kiln._api.blank_wrapper": "kiln._wrapper.making",
    "kiln._wrapping.blank_wrapper": "kiln._wrapper.making",
    "kiln._bare.Traced": "kiln._wrapper.bare",
    "kiln._loading.load": "kiln",
    "kiln._saving.save": "kiln",
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[torch.Tensor], owners: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside: dict[str, Sequence[object]] = {"tensor": tensors, "owner": owners}
        self._sets: dict[int, object] = {}

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(f"{module}.{name}", module), name)

    def persistent_load(self, reference: Any) -> object:
        kind, position, *items = reference
        if kind in self._outside:
            return self._outside[kind][position]
        return self._sets.setdefault(position, (set if kind == "set" else frozenset)(items))


def unpickle_original(data: bytes, tensors: Sequence[torch.Tensor], owners: Sequence[object]) -> tuple[Wrapper, bool]:
    """A wrapper without traces around the original, and whether the original's code is what it was when saved."""
    unpickler = _Unpickler(data, tensors, owners)
    wrapper = unpickler.load()
    saved_fingerprint, left_out = unpickler.load()
    for stand_in, name in left_out:
        if isinstance(stand_in, LeftOut):
            stand_in._name = name
    return wrapper, not owners and code_fingerprint(wrapper._kiln_original) == saved_fingerprint


def fill_wrapper(wrapper: Wrapper, parts: tuple[Any, str, dict[str, Any], Any]) -> None:
    original, name, settings, assigned = parts
    # An older file lacks the newer options, and a newer one may have some that are unknown here.
    options = set_options(_C.Options(), {key: settings[key] for key in settings.keys() & OPTION_NAMES}, "load")
    state = _C.State(name, options)
    state.methods = settings.get("methods", [])
    wrapper._kiln_attach(Host(state, original))
    # Only an older file holds it here, and not among the original's attributes.
    if assigned is not None:
        assign(original, assigned)


def load_script(archive: bytes) -> torch.nn.Module:
    # PyTorch 2.16 has no `torch.jit.load`, though it still runs what earlier versions scripted.
    return torch.jit._serialization.load(io.BytesIO(archive))  # type: ignore[no-any-return]


def restore_tensor(tensor: torch.Tensor, cls: type[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    """kiln's own file keeps a tensor's values, and not its class."""
    if type(tensor) is not cls:
        tensor.__class__ = cls
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    return tensor


def set_attributes(instance: object, state: Any) -> None:
    """What pickle does with the state of an object without `__setstate__`, short of asking the object for one."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)
