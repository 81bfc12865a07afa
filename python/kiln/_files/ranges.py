"""Gives a file ranges of sizes for calls that nobody declared. Export proves them here, since a call cannot wait."""

from collections.abc import Sequence

import torch
from torch.export import Dim

from .. import _C
from .._errors import Error, NotTraceable
from .._wrapper.host import Host
from .retracing import Call, add_declaration, as_called, dims_of, is_within_ranges, shapes_for

type Kind = list[_C.StoredTrace]

# An example may lie on a special case for its size, so another is tried.
_MOST_EXAMPLES = 3
_REFUSAL = "kiln.save cannot use any_size=True: "


def open_varied_sizes(whole: Host, states: dict[Host, _C.State]) -> None:
    """Adds traces in which each dimension that varied between the calls of one kind has any size."""
    if whole.original is None:
        raise Error(f"{_REFUSAL}{states[whole].name} was loaded without its original, which the save must export")
    kinds = {host: _kinds_of_calls(host) for host in states}
    varied = {host: [kind for kind in kinds[host] if _varied_dims(kind)] for host in states}
    has_ranges = whole.has_generated or any(trace.is_proven for trace in _C.traces_of(whole))
    if not any(varied.values()) and not has_ranges:
        raise Error(_REFUSAL + _why_nothing_varied(whole, [kind for own in kinds.values() for kind in own]))
    for host, state in states.items():
        for kind in [kind for kind in varied[host] if not any(kind[0].modes[:1])] or varied[host]:
            with as_called(host, kind[0]):
                _open(host, state, kind)
            _drop_covered_traces(state, kind)


def extend_declared_ranges(host: Host, state: _C.State) -> list[str]:
    """Declared ranges go to the calls that give the same tensors beside other arguments. Returns any warnings."""
    warnings = []
    for kind in _kinds_of_calls(host) if any(trace.is_proven for trace in _C.traces_of(state)) else []:
        proven = [trace for trace in _C.traces_of(state) if trace.is_proven]
        declared = next((trace for trace in proven if _takes_tensors_of(trace, kind)), None)
        if declared is None or any(map(kind[0].is_same_kind, proven)):
            continue
        with as_called(host, kind[0]):
            if cause := _extend(host, state, declared, kind[0]):
                warnings.append(f"kiln: the declared ranges are not saved for the call {kind[0]}. {cause}")
        _drop_covered_traces(state, kind)
    return warnings


def _kinds_of_calls(host: Host) -> list[Kind]:
    """The traces of real calls, grouped by all but their sizes. Those of training that has ended are left out."""
    kinds: list[Kind] = []
    modes = host.modes()
    for trace in (*_C.traces_of(host), *host.earlier_traces):
        if trace.is_proven or len(trace.modes) != len(modes) or (trace.modes != modes and trace.modes[0]):
            continue
        if kind := next((kind for kind in kinds if trace.is_same_kind(kind[0])), None):
            kind.append(trace)
        else:
            kinds.append([trace])
    return kinds


def _varied_dims(kind: Kind) -> dict[tuple[int, int], tuple[int, ...]]:
    """From an input's position and dimension to its size in each call."""
    calls = [shapes for trace in kind for shapes in trace.seen_shapes()]
    histories = {
        (position, dim): tuple(shapes[position][dim] for shapes in calls)
        for position, shape in enumerate(calls[0])
        for dim in range(len(shape))
    }
    return {place: sizes for place, sizes in histories.items() if len(set(sizes)) > 1}


def _why_nothing_varied(host: Host, kinds: Sequence[Kind]) -> str:
    name = host.report().name
    if not kinds and (reason := host.reason_for_no_trace()):
        return f"{name} has no trace, because {reason}"
    traced = "".join(f"\n  {kind[0]}" for kind in kinds) or " none"
    return (
        f"no dimension varied between the calls of {name}. Call it with at least two sizes of each dimension that is "
        f"to vary, and the same other arguments, or compile it with dynamic_shapes. Its traced calls:{traced}"
    )


def _open(host: Host, state: _C.State, kind: Kind) -> None:
    from .._sizes.covering import first_that_runs
    from .._sizes.example import Example, OpenDim

    histories = _varied_dims(kind)
    paths = kind[0].input_names
    dims = [OpenDim(place, Dim.DYNAMIC(min=min(*sizes, 1)), paths[place[0]]) for place, sizes in histories.items()]
    # Dimensions that were always equal share the name of the first.
    names = {histories[one.place]: one.default_name for one in reversed(dims)}
    dims = [one._replace(name=names[histories[one.place]]) for one in dims]
    errors: list[Exception] = []
    for trace in _examples_among(kind, list(histories)):
        try:
            example, _ = first_that_runs(host, Example(*_made_up_call(host, trace)))
            fresh = add_declaration(host, state, example, dims, all_sizes=True)
        except Exception as error:  # The model, or export, can raise anything.
            errors.append(error)
            continue
        if not any(map(trace.is_same_kind, fresh)):
            raise NotTraceable(f"{_REFUSAL}kiln cannot make up a call like {trace}, as for a float that varies")
        return
    if not errors:
        raise Error(f"{_REFUSAL}every call like {kind[0]} had a size of 0 in a dimension that varied")
    if isinstance(errors[0], Error):
        raise NotTraceable(_REFUSAL + str(errors[0]).removeprefix("kiln.compile: ")) from errors[0]
    raise NotTraceable(
        f"{_REFUSAL}{state.name} rejects the values that kiln made up for {kind[0]}: {errors[0]!r}. "
        "Compile it with example_inputs and dynamic_shapes instead."
    ) from errors[0]


def _examples_among(kind: Kind, places: Sequence[tuple[int, int]]) -> list[_C.StoredTrace]:
    """Those without a size of 1 first, and then from the middle outwards: a tiny call is often a special case."""

    def sizes_of(trace: _C.StoredTrace) -> list[int]:
        shapes = trace.seen_shapes()[-1]
        return [shapes[position][dim] for position, dim in places]

    ordered = sorted((trace for trace in kind if 0 not in sizes_of(trace)), key=lambda trace: sum(sizes_of(trace)))
    ranks = sorted(range(len(ordered)), key=lambda rank: (1 in sizes_of(ordered[rank]), abs(rank - len(ordered) // 2)))
    return [ordered[rank] for rank in ranks[:_MOST_EXAMPLES]]


def _made_up_call(host: Host, trace: _C.StoredTrace) -> Call:
    """Its floats are random, because on equal ones a normalisation gives only rounding errors to compare."""
    args, kwargs = trace.made_up_calls(host.parameters())[0]
    generator = torch.Generator().manual_seed(0)
    for tensor in _C.tensors_in((args, kwargs)):
        if tensor.is_floating_point():
            memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1])
            memory.copy_(torch.rand(memory.shape, generator=generator))
    return args, kwargs


def _drop_covered_traces(state: _C.State, kind: Kind) -> None:
    """Each would cost the loaded model a compilation of its own."""
    traces = _C.traces_of(state)
    for trace in traces:
        if not trace.is_proven and trace.is_same_kind(kind[0]) and is_within_ranges(trace, traces):
            _C.drop_trace(state, trace)


def _takes_tensors_of(declared: _C.StoredTrace, kind: Kind) -> bool:
    return (
        (declared.modes, declared.autocast) == (kind[0].modes, kind[0].autocast)
        and declared.input_names == kind[0].input_names
        and any(declared.takes_shapes(shapes) for trace in kind for shapes in trace.seen_shapes())
    )


def _extend(host: Host, state: _C.State, declared: _C.StoredTrace, trace: _C.StoredTrace) -> str:
    from .._sizes.covering import first_that_runs
    from .._sizes.example import Example, by_place, open_dims

    cause = "The model fixes its sizes there."
    sizes = by_place(declared.input_sizes([symbol.example for symbol in declared.symbols]))
    for is_named in (True, False):
        try:
            example, _ = first_that_runs(host, Example(*_made_up_call(host, trace)).resized(sizes))
            shapes = shapes_for(host, (example.args, example.kwargs), dims_of(declared, is_named))
            fresh = add_declaration(host, state, example, open_dims(host.forward, example, shapes))
        except Exception as error:  # The model, or export, can raise anything.
            cause = str(error).removeprefix("kiln.compile: ").partition("\n")[0]
            continue
        if any(one.is_proven for one in fresh):
            return ""
    return cause
