"""The part of a wrapper that knows its original. The binding calls it for whatever is too rare to need speed."""

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _C
from .._errors import FallbackWarning, warn
from .._floats.watch import FloatWatch, Varying
from .._guards import checks
from .._guards.watch import LastRun, Watch
from .._training.watch import StepWatch
from .._transformers import is_language_model
from .assignment import KEY, assignment_of, caller
from .table import rows_of

if TYPE_CHECKING:
    from .._transformers.adapter import Adapter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TREE_TABLES = ("_modules", "_parameters", "_buffers")
_TREE_NAMES = frozenset({"training", *_TREE_TABLES})
_ROOT_NAMES = _TREE_NAMES | {"forward", KEY, "_saved_modes", *_HOOK_TABLES}

live_hosts: "weakref.WeakSet[Host]" = weakref.WeakSet()


class Host(_C.Dispatcher):
    def __init__(
        self,
        state: _C.State,
        original: Any,
        loaded_checks: Sequence[checks.Check] = (),
        commons: _C.Commons | None = None,
    ) -> None:
        super().__init__(state, original is not None, list(loaded_checks), commons or _C.Commons())
        # A module or any other callable, or None where only the traces were loaded.
        self.original = original
        self.last_run = LastRun()
        # What `kiln.compile` was given with `dynamic_shapes`, which a reset declares again.
        self.declared: tuple[Args, Kwargs, Any] | None = None
        # Traces that serve no call and have no guard. A save records their calls again.
        self.earlier_traces: list[_C.StoredTrace] = []
        # Each method that is traced whole has a host of its own.
        self.methods: dict[str, Host] = {
            name: Host(state.of_method(name), getattr(original, name), loaded_checks, self.commons())
            for name in state.methods
            if inspect.ismethod(getattr(type(original), name, None) and getattr(original, name))
        }
        self.has_adapter = is_language_model(type(original))
        self.adapter: Adapter | None = None
        # A save then writes what a file needs to generate.
        self.has_generated = state.generation is not None
        live_hosts.add(self)

    @property
    def module(self) -> torch.nn.Module | None:
        """The module whose tensors and modes are the wrapper's."""
        return owner_module(self.original)

    @property
    def forward(self) -> Callable[..., Any]:
        return self.original.forward if isinstance(self.original, torch.nn.Module) else self.original

    def modules(self) -> list[torch.nn.Module]:
        return list(self.module.modules()) if self.module is not None else []

    def modes(self) -> list[bool]:
        return [is_training(module) for module in self.modules()]

    def parameters(self) -> str:
        return _parameters_of(self.forward)

    def describe_original(self) -> None:
        is_assigned = assignment_of(self.module) is not None
        found: list[checks.Check] = []
        tables = self.check_ties()
        hooks: list[dict[int, Any]] = []
        for module in self.modules():
            attributes = vars(module)
            found.append(checks.named_entries(attributes, _ROOT_NAMES if module is self.module else _TREE_NAMES))
            if "training" not in attributes:  # TorchScript keeps it elsewhere.
                found.append(checks.Probe(functools.partial(is_training, module), is_training(module)))
            if isinstance(module, torch.nn.RNNBase) and "_flat_weight_refs" in attributes:
                module._update_flat_weights()  # Or its next call would, and would count as changing the model.
            for name in _TREE_TABLES:
                if type(attributes.get(name)) in (dict, OrderedDict):
                    tables.append(checks.all_entries(attributes[name]))
        if self.module is not None:
            hooks += [getattr(self.module, name) for name in _HOOK_TABLES]
            hooks += [getattr(torch.nn.modules.module, "_global" + name) for name in _HOOK_TABLES]
        found += map(checks.all_entries, hooks)
        hooked = any(hooks) or is_assigned
        traces = _C.traces_of(self)
        self.bind(rows_of(self.module), self.modes(), self.parameters(), hooked, found, tables)
        if not _C.traces_of(self):  # A parameter or buffer has come or gone, which they may never have read.
            self.remember(traces)

    def check_ties(self) -> list[checks.Check]:
        """With an original, weights that are tied or untied are simply traced again."""
        return []

    def remember(self, traces: list[_C.StoredTrace]) -> None:
        """Keeps the latest for each call."""
        for trace in traces:
            self.earlier_traces = [
                *(old for old in self.earlier_traces if not (trace.serves_same_calls(old) or trace.has_same_ops(old))),
                trace,
            ]

    def watch(self, inputs: list[torch.Tensor], floats: list[dict[str, Any]], revocable: bool, is_step: bool) -> Watch:
        if is_step:
            return StepWatch(self.original, self.forward, self.modules(), self.last_run, inputs)
        if floats:
            varying = [Varying(**fields) for fields in floats]
            return FloatWatch(self.original, self.forward, self.modules(), self.last_run, inputs, floats=varying)
        return Watch(self.original, self.forward, self.modules(), self.last_run, inputs, revocable)

    def initialise_lazy_root(self, args: Args, kwargs: Kwargs) -> None:
        """An example goes straight to `forward`, past the hook in which a lazy module makes its weights."""
        if isinstance(self.original, torch.nn.Module) and "_initialize_hook" in vars(self.original):
            self.original._infer_parameters(self.original, args, kwargs)  # type: ignore[operator]

    def language_adapter(self) -> "Adapter":
        if self.adapter is None:
            from .._transformers.adapter import Adapter

            self.adapter = Adapter(self.original, self, functools.partial(PartHost, self))
        return self.adapter

    def adapt(self, args: Args, kwargs: Kwargs) -> Any:
        return self.language_adapter().call(args, kwargs)

    def run_original(self, args: Args, kwargs: Kwargs) -> Any:
        return self.forward(*args, **kwargs)

    def run_with_hooks(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """The root's hooks run in Python, around the wrapper's `forward`."""
        token = caller.set(module if KEY in vars(module) else None)
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            caller.reset(token)

    def run_under_dynamo(self, module: torch.nn.Module | None, args: Args, kwargs: Kwargs) -> Any:
        return (self.forward if module is None else self.original)(*args, **kwargs)

    def warn(self, message: str) -> None:
        warn(message, FallbackWarning)


class PartHost(Host):
    """Compiles a function of kiln's own that runs some of another host's module."""

    def __init__(self, whole: Host, function: Callable[..., Any], commons: _C.Commons) -> None:
        super().__init__(_C.State(type(whole.original).__name__, whole.options()), function, commons=commons)
        self._module = whole.module

    @property
    def module(self) -> torch.nn.Module | None:
        return self._module

    def watch(self, inputs: list[torch.Tensor], floats: list[dict[str, Any]], revocable: bool, is_step: bool) -> Watch:
        watch = super().watch(inputs, floats, revocable, is_step)
        watch.reads.reach(self._module, "self")
        return watch


def is_training(module: torch.nn.Module) -> bool:
    """A frozen TorchScript module has no mode."""
    return bool(getattr(module, "training", False))


def owner_module(original: object) -> torch.nn.Module | None:
    owner = original.__self__ if inspect.ismethod(original) else original
    return owner if isinstance(owner, torch.nn.Module) else None


def _parameters_of(forward: Callable[..., Any]) -> str:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):  # Compiled functions have no signature.
        return ""
    positional = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    by_keyword = [one.name for one in parameters if one.kind == one.KEYWORD_ONLY]
    return ",".join(positional + (["*", *by_keyword] if by_keyword else []))
