"""`kiln.load`, and what `pickle.load` and `torch.load` make of a saved wrapper."""

import io
import os
from collections.abc import Sequence
from typing import IO, Any

import torch

from .. import _C
from .._errors import Error, FormatError, SaveWarning, warn
from .._guards.reads import Reads
from .._wrapper.bare import restore_bare
from .._wrapper.base import Wrapper
from .._wrapper.host import Host, owner_module
from .._wrapper.making import wrap
from .._wrapper.options import set_options


def load(
    file: str | os.PathLike[str] | IO[bytes],
    *,
    original: Any = None,
    weights_only: bool = True,
    mmap: bool = False,
    **options: Any,
) -> Any:
    """Reads what `kiln.save` or `torch.save` wrote of a wrapper, in Python or in C++. It compiles nothing.

    Args:
        file: A path or a binary file object.
        original: A module of the saved one's architecture, or the saved function. It is given the file's
            `state_dict()`, other tensors and modes, and becomes the wrapper's original. After an error it is unchanged.
        weights_only: Runs no code from the file, so that without `original` the wrapper runs only the calls that were
            traced. With False, the original's pickle is loaded too: use that only on files that you trust.
        mmap: Maps the file's weights instead of reading them, so that processes share them.
        options: Any of `kiln.compile`'s, such as `threads=1`. Each overrides the saved one, and the others stay.
    """
    if isinstance(file, io.TextIOBase):
        raise TypeError("kiln.load reads bytes: open the file with mode 'rb'")
    if isinstance(original, Wrapper):
        if original._kiln_original is None:
            raise TypeError("kiln.load: original is a wrapper that was itself loaded without its original")
        original = original._kiln_original
    if original is not None and (not callable(original) or isinstance(original, type)):
        raise TypeError(f"kiln.load: original must be a module instance or a function, not {original!r}")
    set_options(_C.Options(), options, "load")  # A wrong one fails before the file is read.
    source = path_or_file(file, "load", "read")
    state = _C.State.load(source, trusted=not weights_only, has_original=original is not None, mmap=mmap)
    saved = (state.options.precision, state.options.full_precision)
    set_options(state.options, options, "load")
    if (state.options.precision, state.options.full_precision) != saved:
        state.refuse_if_compact("another precision")
    state.check_layer_names()
    if original is not None:
        state.refuse_if_compact("an original")
        return _load_into(original, state, trusted=not weights_only)
    return restore_bare(state) if weights_only else _restore(state)


def path_or_file(file: Any, caller: str, method: str) -> Any:
    if isinstance(file, str | os.PathLike):
        return os.fsencode(file)
    if not hasattr(file, method):
        raise TypeError(f"kiln.{caller} takes a path or a binary file object, not a {type(file).__name__}")
    return file


def _rebuild(contents: dict[str, Any]) -> Wrapper:
    return _restore(
        _state_from(contents, trusted=True), contents.get("original_owners", ()), "needs_original" in contents
    )


def _rebuild_without_code(contents: dict[str, Any]) -> Wrapper:
    return restore_bare(_state_from(contents, trusted=False))


# One name serves both kinds of load: `weights_only=True` finds the function that leaves the original's pickle unopened.
_rebuild.__module__ = "kiln"
torch.serialization.add_safe_globals([(_rebuild_without_code, "kiln._rebuild")])


def _state_from(contents: Any, *, trusted: bool) -> _C.State:
    if not isinstance(contents, dict):
        raise FormatError(f"kiln: a saved wrapper is a dict, but this one is a {type(contents).__name__}")
    try:
        return _C.State.from_dict(contents, trusted=trusted)
    except Error:
        raise
    except (TypeError, RuntimeError) as error:
        raise FormatError(f"kiln: the saved wrapper is damaged: {error}") from error


def _restore(state: _C.State, owners: Sequence[object] = (), needs_original: bool = False) -> Wrapper:
    pickled, _, tensors = state.original
    if not pickled:
        return restore_bare(state)
    from .._pickling.unpickler import unpickle_original

    try:
        wrapper, same_code = unpickle_original(pickled, tensors, owners)
    except Exception as error:  # A pickle can raise anything.
        message = f"kiln: the original of {state.name} cannot be loaded ({type(error).__name__}: {error})"
        if needs_original:
            raise Error(f"{message}, and its traces lack the hooks on the compiled module itself.") from error
        warn(f"{message}, so it runs only the calls that were traced before it was saved.", SaveWarning)
        return restore_bare(state)
    if not same_code:
        state.drop_traces()
    if not owners:
        _set_modes(owner_module(wrapper._kiln_original), state.training)
    attach_saved(wrapper, state, wrapper._kiln_original)
    return wrapper


def attach_saved(wrapper: Wrapper, state: _C.State, original: Any) -> None:
    """Nothing says what the saved traces read, so their guard is all of the original's state."""
    module = owner_module(original)
    reads = Reads(module.modules() if module is not None and _is_built(module) else ())
    reads.reach(original, "self")
    reads.read_every_object()
    wrapper._kiln_attach(Host(state, original, [check for check, _ in reads.finish()]))


def _is_built(module: torch.nn.Module) -> bool:
    """In a cycle of references, a module may not have been given its state yet."""
    return "_modules" in vars(module) and all(child is None or _is_built(child) for child in module._modules.values())


def _set_modes(module: torch.nn.Module | None, modes: list[bool]) -> None:
    parts = list(module.modules()) if module is not None else []
    if len(parts) == len(modes):
        for part, mode in zip(parts, modes, strict=True):
            part.training = mode
    elif module is not None and modes:
        module.train(modes[0])


def _load_into(original: Any, state: _C.State, *, trusted: bool) -> Wrapper:
    from .restoring import restore_into

    restore_into(original, state, trusted=trusted)
    _set_modes(owner_module(original), state.training)
    wrapper = wrap(original, state.options, state.methods)
    wrapper._kiln.has_generated = state.generation is not None
    for name, host in {"": wrapper._kiln, **wrapper._kiln.methods}.items():
        host.earlier_traces = _C.traces_of(state.of_method(name))
    return wrapper
