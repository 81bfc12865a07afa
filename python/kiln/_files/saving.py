"""`kiln.save`, and what `pickle` and `torch.save` make of a wrapper."""

import io
import os
import sys
import threading
from typing import IO, Any

import torch

from .. import _C
from .._errors import SaveWarning, warn
from .._wrapper.assignment import assignment_of
from .._wrapper.bare import BareHost
from .._wrapper.base import Wrapper, host_of
from .loading import _rebuild, path_or_file
from .retracing import add_stale_traces


def save(fast: Any, file: str | os.PathLike[str] | IO[bytes]) -> None:
    """Writes a wrapper to a path, atomically, or to a binary file object.

    `kiln.load` reads it in Python and in C++, and `torch.load(file)["state_dict"]` works without kiln.
    """
    host_of(fast, "save")
    if isinstance(file, io.TextIOBase):
        raise TypeError("kiln.save writes bytes: open the file with mode 'wb'")
    destination = path_or_file(file, "save", "write")
    state, _ = _saved_state(fast, for_file=True, share_owners=False)
    state.save(destination)


def reduce_wrapper(wrapper: Wrapper, protocol: object = None) -> tuple[Any, ...]:
    state, owners = _saved_state(wrapper, for_file=_inside_torch_save(), share_owners=True)
    return _rebuild, (state.to_dict() | ({"original_owners": owners} if owners else {}),)


def state_of(wrapper: Wrapper) -> _C.State:
    """The wrapper's traces and live tensors, with an original only where that is still an unopened pickle."""
    host = wrapper._kiln
    state = host.snapshot()
    if isinstance(host, BareHost):
        state.original = host.opaque_original()
    return state


def _saved_state(wrapper: Wrapper, *, for_file: bool, share_owners: bool) -> tuple[_C.State, list[object]]:
    state = state_of(wrapper)
    notes: list[str] = []
    lost: list[str] = []
    owners: list[object] = []
    if wrapper._kiln_original is not None:
        # cloudpickle is imported only when it is needed.
        from .._pickling.pickler import pickle_original
        from .appendix import write_appendix

        # A queue pickles on a thread of its own, while its user goes on with the model, which must not run there.
        if for_file or threading.current_thread() is threading.main_thread():
            lost = add_stale_traces(wrapper._kiln, state)
        pickled = pickle_original(wrapper, share_owners=share_owners)
        notes, owners, appendix = pickled.notes, pickled.owners, b""
        if for_file or not pickled.data:
            appendix, lacking = write_appendix(wrapper._kiln_original, pickled.tensors, pickled.has_reached)
            notes += lacking
        state.original = _C.SavedOriginal(pickled.data, appendix, pickled.tensors)
    if for_file or not state.original.pickle:
        # A plain pickle always brings the original back, so what its traces lack does not matter.
        notes += lost + state.warnings() + _outside_traces(wrapper)
    if notes:
        warn("\n".join(notes), SaveWarning)
    return state, owners


def _outside_traces(wrapper: Wrapper) -> list[str]:
    attributes = vars(wrapper)
    is_assigned = isinstance(wrapper, torch.nn.Module) and assignment_of(wrapper) is not None
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks") or is_assigned:
        return [
            "kiln: hooks on the compiled module itself, and a `forward` assigned to it, are not in its traces, so they "
            "run only where the original is loaded too. To have them traced, compile torch.nn.Sequential(module)."
        ]
    return []


def _inside_torch_save() -> bool:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(
        ("kiln.", "pickle", "cloudpickle", "dill")
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.serialization"
