"""Saves a model that keeps state by rebinding, as `self.state = state` does.

A trace can write to a tensor, but cannot assign to a variable. So a save records each call with the new values copied
into the old ones' memory. State may take a few forms in turn, as one that starts as None does. Each such *phase* has
its own tensors and traces, and a value guard on the number of the present phase chooses among them.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _C
from .._guards.undo import undoing
from .._wrapper.host import Host
from .places import Place, form_of, holding, places_changed_by, values_of, with_own_memory
from .retracing import Call, QuietHost

# The engine keeps plans for no more sides of a value guard.
_MOST_PHASES = 6
_MOST_SEARCHES = 6
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


@contextlib.contextmanager
def state_in_place(whole: Host) -> Iterator[dict[Host, list[_C.State]]]:
    """Gives the recordings for each method that uses such state. Meanwhile the model holds the tensors that they write.

    It gives none where the state never settles into a few forms, as a list that keeps growing does not.
    """
    hosts = [whole, *whole.methods.values()]
    phases = None
    if whole.original is not None and any(host.last_run.calls_with_state for host in hosts):
        # The model can raise anything, for made-up values above all.
        with contextlib.suppress(Exception), torch.inference_mode(False), torch.no_grad():
            phases = _record_all(hosts)
    with holding(phases.places, phases.all[0].values) if phases else contextlib.nullcontext():
        yield phases.recordings if phases else {}


class _NewForm(Exception):
    """Carries the state out of a dry run, so that its tensors can be made outside the trace."""


class _Recorder(QuietHost):
    def __init__(self, host: Host, around: Callable[..., Any] | None = None) -> None:
        super().__init__(host.original)
        self._host, self._around = host, around
        self.last_run.changes = []

    @property
    def forward(self) -> Callable[..., Any]:
        return self._around or self._host.forward

    def parameters(self) -> str:
        return self._host.parameters()

    def record(self, call: Call) -> tuple[_C.State, dict[object, Place] | None]:
        """The recording, and if that has no trace the places that the call changed."""
        self.record_example(*call)
        state = self.snapshot()
        return state, {} if _C.traces_of(state) else places_changed_by((self.last_run.changes or [[]])[0]) or None


class _Phase:
    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = with_own_memory(values)
        # A run may change the containers in the values, until it has ended.
        self.form, self.tensors = form_of(self.values), _C.tensors_in(self.values)


class _Phases:
    def __init__(self, places: list[Place]) -> None:
        self.places = places
        self.all = [_Phase(values_of(places))]
        self.recordings: dict[Host, list[_C.State]] = {}
        self._number = torch.zeros((), dtype=torch.int64)
        # Until that is known to be untrue.
        self._has_several = True

    def record(self, calls: list[tuple[Host, Call]]) -> dict[object, Place] | None:
        """Returns the further places that some call changes, or None where the state cannot be saved."""
        for number, phase in enumerate(self.all):
            for host, call in calls:
                self._number.fill_(number)
                with holding(self.places, phase.values):
                    state, further = self._record_one(host, call, phase.values)
                if further != {}:
                    return further
                self.recordings.setdefault(host, []).append(state)
        self._number.zero_()
        if len(self.all) > 1 or not self._has_several:
            return {}
        self._has_several, self.recordings = False, {}
        return self.record(calls)

    def _record_one(
        self, host: Host, call: Call, values: tuple[Any, ...]
    ) -> tuple[_C.State, dict[object, Place] | None]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._has_several:
                self._number.item()
            with holding(self.places, values):
                result = host.forward(*args, **kwargs)
                return self._advance(result)

        try:
            return _Recorder(host, run).record(call)
        except _NewForm as form:
            if len(self.all) == _MOST_PHASES:
                raise
            self.all.append(_Phase(form.args[0]))
        return _Recorder(host, run).record(call)

    def _advance(self, result: Any) -> Any:
        """Copies the places' new values into the tensors of their phase."""
        values = values_of(self.places)
        forms = [phase.form for phase in self.all]
        if form_of(values) not in forms:
            raise _NewForm(_C.with_tensors(values, _C.tensors_in(values)))
        number = forms.index(form_of(values))
        own = [tensor for phase in self.all for tensor in phase.tensors]

        def spared(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if any(_is_alias(tensor, one) for one in own) else tensor

        outputs = _C.tensors_in(result)
        copies = {id(output): spared(output) for output in outputs}
        if any(copies[id(output)] is not output for output in outputs):
            result = _C.with_tensors(result, [copies[id(output)] for output in outputs])
        pairs = zip(self.all[number].tensors, _C.tensors_in(values), strict=True)
        for old, new in [(old, spared(new)) for old, new in pairs if old is not new]:
            old.copy_(new)
        if self._has_several:
            self._number.fill_(number)
        return result


def _record_all(hosts: list[Host]) -> _Phases | None:
    places: dict[object, Place] = {}
    for host in hosts:
        for call in _noted_calls(host):
            # A dry run leaves a cache as it rebuilt it, which here would be from made-up values.
            with undoing(hosts[0].original, hosts[0].modules()):
                places |= _Recorder(host).record(call)[1] or {}
    if not any(_may_read(host, places.values()) for host in hosts):
        return None
    for _ in range(_MOST_SEARCHES if places else 0):
        phases = _Phases(list(places.values()))
        variables = {place.variable for place in places.values()}
        further = phases.record([(host, call) for host in hosts for call in _calls_using(host, variables)])
        if further is None:
            break
        if not further:
            return phases
        places |= further
    return None


def _may_read(host: Host, places: Iterable[Place]) -> bool:
    """What every call overwrites and none reads, such as a weight that a hook rebuilds, is no state."""
    buffers = {name for module in host.modules() for name in module._buffers}
    known = host.last_run.only_read.keys() | buffers | {"_buffers"}
    return host.last_run.reads_its_state or any(place.variable in known for place in places)


def _noted_calls(host: Host) -> list[Call]:
    return [
        _C.with_tensors(layouts, [torch.ones_like(layout, device="cpu") for layout in _C.tensors_in(layouts)])
        for layouts in list(host.last_run.calls_with_state.values())
    ]


def _calls_using(host: Host, variables: set[str]) -> list[Call]:
    """A method that has not touched the state keeps its own traces, but one without arguments may be a reset."""
    calls = _noted_calls(host)
    if not calls and host.module is not host.original and not inspect.signature(host.forward).parameters:
        return [((), {})]
    if calls or not variables.isdisjoint(host.last_run.only_read):
        traces = [trace for trace in (*_C.traces_of(host), *host.earlier_traces) if trace.modes == host.modes()]
        calls += [call for trace in traces for call in trace.made_up_calls(host.parameters())[:1]]
    return list({form_of(call): call for call in calls}.values())
