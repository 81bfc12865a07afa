"""Keeps a save from losing traces whose guards have failed although the model still computes the same.

A guard covers all that a run could have read, which is more than it did read, and a loaded trace is guarded by all of
the original's state. So the calls of such traces are recorded again, on made-up values and apart from the wrapper.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _C
from .._wrapper.host import Host

if TYPE_CHECKING:
    from .._sizes.example import Example, OpenDim

type Call = tuple[tuple[Any, ...], dict[str, Any]]

_RANDOM_CALLS = 8


class QuietHost(Host):
    def __init__(self, original: Any, name: str = "") -> None:
        super().__init__(_C.State(name, _C.Options()), original)

    def warn(self, message: str) -> None:
        """The user has not made these calls."""


def stale_traces(host: Host, state: _C.State) -> list[_C.StoredTrace]:
    """The host's traces for calls that its snapshot `state` does not serve."""
    current = _C.traces_of(state)
    count = len(host.modules())
    # Where modules have come or gone, a mode that all of them were in still names the call.
    traces = (
        trace.in_modes(trace.modes[:1] * count) if len(trace.modes) != count and len(set(trace.modes)) == 1 else trace
        for trace in (*_C.traces_of(host), *host.earlier_traces)
    )
    return [trace for trace in traces if not is_served(trace, current)]


def is_served(trace: _C.StoredTrace, traces: list[_C.StoredTrace]) -> bool:
    return any(trace.serves_same_calls(other) or trace.has_same_ops(other) for other in traces)


def is_within_ranges(trace: _C.StoredTrace, traces: list[_C.StoredTrace]) -> bool:
    """Whether proven ranges among `traces` serve every call that `trace`, which has none, was seen to."""
    ranges = [other for other in traces if other.is_proven and other.can_stand_for(trace)]
    return bool(ranges) and all(any(one.takes_shapes(shapes) for one in ranges) for shapes in trace.seen_shapes())


def add_declaration(
    host: Host, state: _C.State, example: "Example", dims: "Sequence[OpenDim]", *, all_sizes: bool = False
) -> list[_C.StoredTrace]:
    """Declares ranges apart from the wrapper. Returns their traces, of which `state` gets those that it lacks."""
    from .._sizes.declaring import Declaration

    recorder = QuietHost(host.original, state.name)
    Declaration(recorder, example, dims, all_sizes=all_sizes)()
    recorded = recorder.snapshot()
    earlier = _C.traces_of(state)
    for fresh in _C.traces_of(recorded):
        if not any(map(fresh.has_same_ops, earlier)):
            _C.adopt_trace(state, recorded, fresh)
    return _C.traces_of(recorded)


def add_stale_traces(host: Host, state: _C.State) -> list[str]:
    """Adds to `state` the ranges, and the traces that still hold. Returns what the user should be warned of."""
    lost: list[str] = []
    handled: list[_C.StoredTrace] = []
    for trace in stale_traces(host, state):
        saved = _C.traces_of(state)
        if any(map(trace.has_same_ops, handled)) or is_served(trace, saved):
            continue
        if trace.is_proven:
            # The first trace of a declaration brings back the others, such as that for one row.
            if any(other.is_proven and other.is_same_kind(trace) for other in handled):
                continue
        elif is_within_ranges(trace, saved):
            continue
        handled.append(trace)
        # A trace of a training step is not worth changing the modes of a model for.
        if len(trace.modes) != len(host.modules()) or (trace.modes != host.modes() and trace.modes[0]):
            continue
        with as_called(host, trace):
            if cause := (_add_ranges if trace.symbols else _add_trace)(host, state, trace):
                lost.append(f"\n  {trace}: {cause}")
    if not lost:
        return []
    return [
        f"kiln: {state.name} has changed since these calls were traced, and they could not be recorded again, so the "
        "saved model runs them only with its original. Make them again before saving, or for ranges compile it "
        "again:" + "".join(lost)
    ]


def _add_trace(host: Host, state: _C.State, trace: _C.StoredTrace) -> str:
    """A trace that the model now contradicts, or whose call it rejects, is rightly gone and needs no warning."""
    cause = ""
    for args, kwargs in _calls_of(host, trace):
        has_changed = False
        for with_gradients in (False, True):
            recorder = QuietHost(host.original, state.name)
            recorder.last_run.only_read |= host.last_run.only_read
            with contextlib.suppress(Exception), torch.set_grad_enabled(with_gradients):
                recorder.record_example(args, kwargs)
            recorded = recorder.snapshot()
            fresh = _C.traces_of(recorded)
            if not fresh:
                break
            if not trace.serves_same_calls(fresh[0]):
                cause = "made-up values do not lead to it"
                break
            if trace.has_same_ops(fresh[0]):
                _C.adopt_trace(state, recorded, fresh[0])
                return ""
            has_changed = True
        if has_changed:
            return ""
    return cause


def _add_ranges(host: Host, state: _C.State, trace: _C.StoredTrace) -> str:
    """No run can show that a whole range still holds, so the model is exported again."""
    from .._sizes.example import Example, open_dims

    cause = "no example fits it"
    for args, kwargs, dynamic_shapes in _declarations_of(host, trace):
        example = Example(args, kwargs)
        try:
            traces = add_declaration(host, state, example, open_dims(host.forward, example, dynamic_shapes))
        except Exception as error:  # The model, or export, can raise anything.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            continue
        if not trace.is_proven:
            is_kept = all(any(one.takes_shapes(shapes) for one in traces) for shapes in trace.seen_shapes())
            return "" if is_kept else "export allows only some of its sizes, which are saved"
        if any(_ranges_of(fresh) == _ranges_of(trace) for fresh in traces):
            return ""
        return "the model now allows other ranges, which are saved"
    return cause


def _ranges_of(trace: _C.StoredTrace) -> list[tuple[int, int]]:
    return sorted((symbol.lowest, symbol.highest) for symbol in trace.symbols)


def _calls_of(host: Host, trace: _C.StoredTrace) -> Iterator[Call]:
    """Ones and zeros, which reach both sides of a test of a mask, and then random values."""
    calls = trace.made_up_calls(host.parameters())
    yield from calls
    generator = torch.Generator().manual_seed(0)
    for args, kwargs in calls[:1] * _RANDOM_CALLS:
        for tensor in host.inputs_of(args, kwargs):
            memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1])
            values = torch.randn(memory.shape, generator=generator)
            memory.copy_(values if tensor.is_floating_point() or tensor.is_complex() else values > 0)
        yield args, kwargs


def _declarations_of(host: Host, trace: _C.StoredTrace) -> Iterator[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """What `kiln.compile` was given, or else what the trace says of it."""
    if host.declared is not None and trace.is_proven:
        yield host.declared
        return
    # Export refuses a named range of which the model allows only a part, such as the even sizes.
    for is_named in (True, False) if trace.is_proven else (False,):
        for args, kwargs in trace.made_up_calls(host.parameters())[:1]:
            yield args, kwargs, shapes_for(host, (args, kwargs), dims_of(trace, is_named))


def shapes_for(host: Host, call: Call, dims: list[dict[int, Any]]) -> torch.export.ShapesCollection:
    """`dims` stands beside the inputs of the call's trace."""
    shapes = torch.export.ShapesCollection()
    for tensor, own in zip(host.inputs_of(*call), dims, strict=True):
        shapes[tensor] = own
    return shapes


def dims_of(trace: _C.StoredTrace, is_named: bool) -> list[dict[int, Any]]:
    examples = [symbol.example for symbol in trace.symbols]
    sizes = trace.input_sizes(examples)
    dims: list[dict[int, Any]] = [{} for _ in sizes]
    for position, symbol in enumerate(trace.symbols):
        identifier = "".join(letter if letter.isalnum() else "_" for letter in symbol.name)
        root = torch.export.Dim(
            identifier, min=symbol.lowest, max=None if symbol.highest == _C.NO_LIMIT else symbol.highest
        )
        next_sizes = trace.input_sizes([value + (index == position) for index, value in enumerate(examples)])
        for own, shape, next_shape in zip(dims, sizes, next_sizes, strict=True):
            for dim, (size, next_size) in enumerate(zip(shape, next_shape, strict=True)):
                if (step := next_size - size) == 0:
                    continue
                start = size - step * symbol.example
                if is_named and step > 0 and dim not in own:
                    own[dim] = root if (step, start) == (1, 0) else root * step + start
                else:
                    own[dim] = torch.export.Dim.AUTO
    return dims


@contextlib.contextmanager
def as_called(host: Host, trace: _C.StoredTrace) -> Iterator[None]:
    """In the trace's modes and under its autocast, without gradients."""
    dtype = None if trace.autocast is None else getattr(torch, trace.autocast)
    autocast = torch.autocast("cpu", dtype, enabled=dtype is not None)
    with in_modes(host, trace.modes), torch.inference_mode(False), torch.no_grad(), autocast:
        yield


@contextlib.contextmanager
def in_modes(host: Host, modes: list[bool]) -> Iterator[None]:
    changed = [(part, now) for part, now, mode in zip(host.modules(), host.modes(), modes, strict=True) if now != mode]
    for part, now in changed:
        part.training = not now
    try:
        yield
    finally:
        for part, now in changed:
            part.training = now
