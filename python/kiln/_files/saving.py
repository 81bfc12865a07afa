"""`kiln.save`, and what `pickle` and `torch.save` make of a wrapper."""

import io
import os
import sys
import threading
from typing import IO, Any

from .. import _C
from .._errors import SaveWarning, warn
from .._wrapper.bare import BareHost
from .._wrapper.base import Wrapper, host_of
from .hooks import drop_traces_that_hooks_change, has_hooks
from .loading import _rebuild, path_or_file
from .ranges import extend_declared_ranges, open_varied_sizes
from .rebuilt_caches import add_traces_for_rebuilt_caches
from .retracing import add_stale_traces


def save(fast: Any, file: str | os.PathLike[str] | IO[bytes], *, any_size: bool = False) -> None:
    """Writes a wrapper to a path, atomically, or to a binary file object.

    `kiln.load` reads it in Python and in C++, and `torch.load(file)["state_dict"]` works without kiln.

    Args:
        any_size: The dimensions that varied between the wrapper's calls serve every size that the model allows. The
            save proves that with `torch.export`, which takes seconds.
    """
    host_of(fast, "save")
    if isinstance(file, io.TextIOBase):
        raise TypeError("kiln.save writes bytes: open the file with mode 'wb'")
    destination = path_or_file(file, "save", "write")
    state, _ = _saved_state(fast, for_file=True, share_owners=False, any_size=any_size)
    state.save(destination)


def reduce_wrapper(wrapper: Wrapper, protocol: object = None) -> tuple[Any, ...]:
    for_file = _inside_torch_save()
    state, owners = _saved_state(wrapper, for_file=for_file, share_owners=True)
    contents = state.to_dict() | ({"original_owners": owners} if owners else {})
    if not for_file and wrapper._kiln_original is not None and state.original.pickle and has_hooks(wrapper):
        # Its hooks have not been tried, so its traces must not stand in for an original that fails to load.
        contents["needs_original"] = True
    return _rebuild, (contents,)


def state_of(wrapper: Wrapper) -> _C.State:
    """The wrapper's traces and live tensors, with an original only where that is still an unopened pickle."""
    host = wrapper._kiln
    state = host.snapshot()
    if isinstance(host, BareHost):
        state.rows, state.original = host.tied_again(state.rows), host.opaque_original()
    return state


def _saved_state(
    wrapper: Wrapper, *, for_file: bool, share_owners: bool, any_size: bool = False
) -> tuple[_C.State, list[object]]:
    state = state_of(wrapper)
    if any_size:
        open_varied_sizes(wrapper._kiln, state)
    notes: list[str] = []
    lost: list[str] = []
    owners: list[object] = []
    if wrapper._kiln_original is not None:
        # cloudpickle is imported only when it is needed.
        from .._pickling.pickler import pickle_original
        from .appendix import write_appendix

        # A queue pickles on a thread of its own, while its user goes on with the model, which must not run there.
        if for_file or threading.current_thread() is threading.main_thread():
            add_traces_for_rebuilt_caches(wrapper._kiln, state)
            lost = add_stale_traces(wrapper._kiln, state)
        if for_file:
            lost += extend_declared_ranges(wrapper._kiln, state)
        pickled = pickle_original(wrapper, share_owners=share_owners)
        notes, owners, appendix = pickled.notes, pickled.owners, b""
        if for_file or not pickled.data:
            appendix, lacking = write_appendix(wrapper._kiln_original, pickled.tensors, pickled.has_reached)
            notes += lacking
        state.original = _C.SavedOriginal(pickled.data, appendix, pickled.tensors)
    if for_file or not state.original.pickle:
        # A plain pickle always brings the original back, so what its traces lack does not matter.
        notes += lost + state.warnings(wrapper._kiln.reason_for_no_trace())
        if has_hooks(wrapper):
            notes.append(drop_traces_that_hooks_change(wrapper._kiln, state))
    if notes:
        warn("\n".join(notes), SaveWarning)
    return state, owners


def _inside_torch_save() -> bool:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(
        ("kiln.", "pickle", "cloudpickle", "dill")
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.serialization"
