"""`kiln.save`, and what `pickle` and `torch.save` make of a wrapper."""

import contextlib
import io
import os
import sys
import threading
from typing import IO, TYPE_CHECKING, Any, cast

from .. import _C
from .._errors import SaveWarning, warn
from .._wrapper.bare import BareHost
from .._wrapper.base import Wrapper, host_of
from .._wrapper.host import Host
from .hooks import drop_traces_that_hooks_change, has_hooks
from .loading import _rebuild, path_or_file
from .ranges import extend_declared_ranges, open_varied_sizes
from .rebinding import state_in_place
from .rebuilt_caches import add_traces_for_rebuilt_caches
from .retracing import add_stale_traces

if TYPE_CHECKING:
    from .._pickling.pickler import PickledOriginal


def save(fast: Any, file: str | os.PathLike[str] | IO[bytes], *, any_size: bool = False, compact: bool = False) -> None:
    """Writes a wrapper to a path, atomically, or to a binary file object.

    `kiln.load` reads it in Python and in C++, and `torch.load(file)["state_dict"]` works without kiln.

    Args:
        any_size: The dimensions that varied between the wrapper's calls serve every size that the model allows. The
            save proves that with `torch.export`, which takes seconds.
        compact: Stores the weights in the wrapper's `precision`, and no original. The file runs only from its traces.
    """
    host_of(fast, "save")
    if isinstance(file, io.TextIOBase):
        raise TypeError("kiln.save writes bytes: open the file with mode 'wb'")
    destination = path_or_file(file, "save", "write")
    state, _ = _saved_state(fast, for_file=True, share_owners=False, any_size=any_size, compact=compact)
    if compact:
        state.make_compact()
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
    return _merged(wrapper._kiln, _snapshots(wrapper._kiln))


def _snapshots(host: Host) -> dict[Host, _C.State]:
    return {one: one.snapshot() for one in (host, *host.methods.values())}


def _merged(host: Host, states: dict[Host, _C.State]) -> _C.State:
    state = states[host]
    state.methods = list(host.methods)
    for name, method in host.methods.items():
        for trace in _C.traces_of(states[method]):
            _C.adopt_trace(state, states[method], trace, name)
    if isinstance(host, BareHost):
        state.rows, state.original = host.tied_again(state.rows), host.opaque_original()
        state.generation = host.generation
    return state


def _saved_state(
    wrapper: Wrapper, *, for_file: bool, share_owners: bool, any_size: bool = False, compact: bool = False
) -> tuple[_C.State, list[object]]:
    host = wrapper._kiln
    notes: list[str] = []
    lost: list[str] = []
    owners: list[object] = []
    pickled, appendix = None, b""
    with contextlib.ExitStack() as stack:
        stateful = stack.enter_context(state_in_place(host)) if for_file else {}
        states = _snapshots(host)
        if any_size:
            open_varied_sizes(host, states)
        if host.original is not None:
            for one, own in states.items():
                lost += _complete(one, own, stateful.get(one), for_file=for_file)
            if not compact:
                pickled, appendix, notes = _pickled(wrapper, for_file=for_file, share_owners=share_owners)
                owners = pickled.owners

    # A plain pickle always brings the original back, so what its traces lack does not matter.
    runs_from_traces = for_file or not (pickled.data if pickled else cast(BareHost, host).opaque_original().pickle)
    hooks = [drop_traces_that_hooks_change(host, states[host])] if runs_from_traces and has_hooks(wrapper) else []
    state = _merged(host, states)
    if pickled:
        state.original = _C.SavedOriginal(pickled.data, appendix, pickled.tensors)
    if for_file and host.has_adapter and host.has_generated:
        lost += _add_generation(wrapper, state)
    if host.goes_backward and not _C.traces_of(state):
        # A checkpoint of a training step is meant to be loaded with its original.
        notes += [] if share_owners else ["A training step is saved with no trace, and runs only with its original."]
    elif runs_from_traces:
        notes += lost + (state.warnings(host.reason_for_no_trace()) if _C.traces_of(state) or not hooks else []) + hooks
    if notes:
        warn("\n".join(notes), SaveWarning)
    return state, owners


def _complete(host: Host, state: _C.State, stateful: list[_C.State] | None, *, for_file: bool) -> list[str]:
    """Adds the traces that the host has not stored. Returns what the user should be warned of."""
    if stateful is not None:
        state.drop_traces()
        for recorded in stateful:
            for trace in _C.traces_of(recorded):
                _C.adopt_trace(state, recorded, trace)
        return []
    lost = []
    # A queue pickles on a thread of its own, while its user goes on with the model, which must not run there.
    if for_file or threading.current_thread() is threading.main_thread():
        add_traces_for_rebuilt_caches(host, state)
        lost = add_stale_traces(host, state)
    return lost + (extend_declared_ranges(host, state) if for_file else [])


def _pickled(wrapper: Wrapper, *, for_file: bool, share_owners: bool) -> tuple["PickledOriginal", bytes, list[str]]:
    """The original's pickle, its appendix, and what the user should be warned of."""
    # cloudpickle is imported only when it is needed.
    from .._pickling.pickler import pickle_original
    from .appendix import write_appendix

    pickled = pickle_original(wrapper, share_owners=share_owners)
    if pickled.data and not for_file:
        return pickled, b"", pickled.notes
    appendix, lacking = write_appendix(wrapper._kiln_original, pickled.tensors, pickled.has_reached)
    return pickled, appendix, pickled.notes + lacking


def _add_generation(wrapper: Wrapper, state: _C.State) -> list[str]:
    from .._transformers.saving import add_generation

    has_own_hooks = "hooks on the compiled module itself are not in its traces" if has_hooks(wrapper) else ""
    reason = has_own_hooks or add_generation(wrapper._kiln.language_adapter(), state)
    return [f"kiln: the saved {state.name} generates only with its original, because {reason}."] if reason else []


def _inside_torch_save() -> bool:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(
        ("kiln.", "pickle", "cloudpickle", "dill")
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.serialization"
