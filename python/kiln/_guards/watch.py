"""Watches one recorded run of the original, and says under which guard its trace may stand for later calls."""

import importlib
import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from .. import _C
from . import bytecode, checks, monitor
from .arguments import COMMON_NAMES, Arguments
from .calls import Calls
from .changes import Change, separate_changes
from .location import KILN_FOLDER, is_users, users_line
from .locks import HAND_OVERS
from .reads import Reads
from .refusal import Refusal
from .rewrites import Rewrites
from .undo import Undo

# Library code that keeps caches of its own, on which no result depends: whole modules, and single functions.
_QUIET_MODULES = frozenset({"importlib._bootstrap", "abc", "logging"})
_QUIET_FUNCTIONS = {
    "re": ("_compile",),
    "inspect": ("signature",),
    "typing": ("_tp_cached", "_ProtocolMeta.", "get_type_hints"),
    **dict.fromkeys(
        ("warnings", "_py_warnings"), ("_showwarnmsg", "catch_warnings.", "filterwarnings", "simplefilter")
    ),
    "os": ("_Environ.",),
    "torch._ops": ("_Ops.", "_OpNamespace.", "OpOverload"),
    # Once `torch.compile` has run, each new module is entered in a table that leads to all the others.
    "torch._dynamo.mutation_guard": ("GenerationTracker.tag",),
    "torch._dynamo.utils": ("ExactWeakKeyDictionary.",),
    "torch._functorch.predispatch": ("lazy_load_decompositions",),
}
# The parts of kiln through which a nested wrapper reaches its original.
_PASS_THROUGH = {
    *(f"kiln._files.{name}" for name in ("hooks", "rebinding")),
    *(f"kiln._transformers.{name}" for name in ("checking", "masks", "overrides", "step")),
    *(f"kiln._wrapper.{name}" for name in ("module", "function", "methods", "host")),
}
# They use `__dict__` only with keys that they spell out or that their caller names.
_MODULE_ACCESSORS = frozenset(
    method.__code__
    for name, method in vars(torch.nn.Module).items()
    if name in ("__getattr__", "__setattr__", "register_buffer", "register_parameter")
)
# A run under `no_grad` may skip these, so naming one is enough.
_GRADIENT_HOOKS = frozenset({"register_hook", "register_prehook", "retain_grad"})
_MOST_CALLS_NOTED = 8
_IMPORT_MODULE = importlib.import_module.__code__


class Findings(NamedTuple):
    checks: list[checks.Check]
    # Why the run cannot stand for later ones, or nothing where it can.
    refusal: str
    # What later calls must run the original for, although its trace holds, and the tensors that this replaced.
    effect: str
    overwritten: list[torch.Tensor]
    # For each time that it read a clock, how many ops it had run.
    clock_reads: list[int]
    # The next run may be free of what caused the refusal or the effect.
    may_settle: bool
    # Replaying the trace under autograd would run all of the original's backward code.
    differentiable: bool
    # The run would have been the same with gradients enabled or disabled.
    ignores_grad_mode: bool
    # The positions of the arguments' tensors that the run compared by identity.
    distinct_inputs: list[int]
    # The tensors that it can reach only through its arguments.
    behind_inputs: list[torch.Tensor]
    # The lock that it took, or None.
    lock: object
    goes_backward: bool
    # For a training step: each parameter that it could reach, with its `.grad` as the run began.
    gradient_fields: Collection[tuple[torch.Tensor, torch.Tensor | None]] = ()


@dataclass
class LastRun:
    """What each watch of a wrapper leaves for the next, and for the wrapper."""

    changed: set[str] = field(default_factory=set)
    depended_on_mode: bool = True
    # The names that some run read without changing them. A run that changes one passes state on to another kind of
    # call, which no file could repeat. It is a dict so that a guard can watch it.
    only_read: dict[str, None] = field(default_factory=dict)
    # The latest calls in which the model rebuilt a cache, by their text. Their tensors are on the meta device.
    calls_that_rebuilt: dict[str, Any] = field(default_factory=dict)
    # Likewise, those in which it gave a variable another tensor, or took one away.
    calls_with_state: dict[str, Any] = field(default_factory=dict)
    # Some such call may have depended on what the variable held before.
    reads_its_state: bool = False
    # Where this is a list, each run adds a list of what it changed.
    changes: list[list[Change]] | None = None


def _note_call(calls: dict[str, Any], call: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    layouts = _C.with_tensors(call, [torch.empty_like(tensor, device="meta") for tensor in _C.tensors_in(call)])
    calls[repr(layouts)] = layouts
    if len(calls) > _MOST_CALLS_NOTED:
        del calls[next(iter(calls))]


class Watch:
    def __init__(
        self,
        original: object,
        forward: Callable[..., Any],
        modules: Collection[torch.nn.Module],
        last: LastRun,
        inputs: list[torch.Tensor],
        revocable: bool,
    ) -> None:
        self._last = last
        self._forward = forward
        self.quiet_frame: FrameType | None = None
        self.exits: dict[FrameType, Callable[[object], None]] = {}
        self._undo = Undo(modules) if revocable else None
        self._refusal = Refusal(self._undo)
        self.reads = Reads(modules, self.on_reach)
        self.reads.reach(original, "self")
        if hasattr(forward, "__wrapped__"):
            # A decorator sees whether an argument came by position, which the signature that it shows does not.
            self.reads.add(checks.PositionalCount(), "")
        self._arguments = Arguments(inputs, self.reads)
        self._calls = Calls(self.reads, self._arguments, self._refusal, modules)
        self._surroundings = self._calls.surroundings
        # The `id` of each code object that has started, with that of its globals.
        self._started: set[tuple[int, int]] = set()
        self._reads_dict: set[int] = set()
        self._compares: dict[int, frozenset[tuple[str, str] | None]] = {}
        self._grad_enabled = torch.is_grad_enabled()
        self._heard = False
        self._call: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result is None where a revocable run was abandoned."""
        if not self._undo:
            self._call = (args, kwargs)
        self._arguments.note_call(args, kwargs)
        # TorchScript's executor would rewrite its graphs into kernels that the recorder cannot see.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            monitor.listen(self)
            try:
                _announce()
                return self._forward(*args, **kwargs)
            except monitor.Abandoned:
                self._refusal.abandoned = True
            finally:
                monitor.stop()
                self.quiet_frame = None
                self.exits.clear()

    def undo(self) -> Undo:
        """What a revocable run has changed, and how to put it back."""
        assert self._undo
        updated = {name for code in self.reads.codes.values() for name in bytecode.names_in(code).updated}
        self._undo.find_changes(self.reads, updated)
        return self._undo

    def finish(self, outputs: list[torch.Tensor], unlisted_result: str, modules_changed: bool) -> Findings:
        """`unlisted_result` describes a result that no trace can hold, if there is one."""
        self._surroundings.add_checks(self.reads)
        kept, changes = separate_changes(self.reads.finish())
        if modules_changed and not changes:
            changes.append(Change("training", True, checks.NEVER, {}))
        locks = self._calls.locks
        if unlisted_result:
            unlisted_result = (
                f"it returns {unlisted_result}, which a trace cannot stand for ({_definition(self._forward)})"
            )
        self._refusal.reason = self._refusal.reason or unlisted_result or locks.refusal()
        if locks.saw_other_state and not changes and not self._refusal.reason:
            kept.append(checks.NEVER)
        held = self._arguments.held()
        kept += held + self._arguments.finish(outputs) + self._second_look(changes)
        ignores_grad_mode = not self._calls.uses_grad_mode and not self.reads.asks_about_gradients
        refusal, may_settle = self._reason_to_refuse(changes, bool(held))
        effect, rewrites = "", Rewrites(changes)
        read = frozenset[str]().union(*map(bytecode.names_read_in, self.reads.codes.values()))
        changed = frozenset(change.variable for change in changes)
        only_read = self._last.only_read
        only_read.update(dict.fromkeys(read - changed - only_read.keys()))
        if refusal and self._is_watched_whole() and not held:
            if changed.isdisjoint(only_read) and rewrites.are_harmless(read):
                refusal, effect = "", refusal
                kept.append(checks.named_entries(only_read, changed))
            elif rewrites.rebuild_a_cache() and not self._undo:
                _note_call(self._last.calls_that_rebuilt, self._call)
            if rewrites.involve_tensors() and not self._undo:
                _note_call(self._last.calls_with_state, self._call)
                self._last.reads_its_state |= bool(refusal)
        if self._last.changes is not None:
            self._last.changes.append(changes)
        if not refusal and not effect:  # A training step would outdate its own refusal with each new gradient.
            kept += [] if self._calls.may_go_backward else self.reads.gradient_checks()
        self._last.depended_on_mode = bool(refusal) or "training" in self.reads.names
        return Findings(
            kept,
            refusal,
            effect,
            rewrites.overwritten_tensors() if effect else [],
            sorted(self._surroundings.clock_reads),
            may_settle,
            self._calls.differentiable,
            ignores_grad_mode,
            self._arguments.distinct_positions(),
            self._arguments.bases(),
            next(iter(locks.shared()), None),
            self._calls.goes_backward,
        )

    def _second_look(self, changes: list[Change]) -> list[checks.Check]:
        """A refusal stands only once two runs in a row make its change: a table that grows may not grow again."""
        variables = {change.variable for change in changes}
        is_new = bool(variables) and variables.isdisjoint(self._last.changed)
        self._last.changed = variables
        is_misjudged = self._calls.goes_backward != self._calls.may_go_backward and self._grad_enabled
        return [checks.NEVER] if is_misjudged or (is_new and not self._refusal.reason) else []

    def _reason_to_refuse(self, changes: list[Change], holds_an_input: bool) -> tuple[str, bool]:
        if not self._heard:
            return "Python's monitoring events are not available here, as at a debugger's prompt", False
        if self._calls.goes_backward and not self._calls.may_go_backward:
            return self._refusal.reason, True  # The next run is watched as a training step.
        if self._refusal.reason:
            return self._refusal.reason, False
        if unseen := self.reads.unseen_state():
            return self._located(*unseen), False
        if torch.is_grad_enabled() != self._grad_enabled:
            return self._located("it leaves gradients switched on or off", "set_grad_enabled"), False
        if changes:
            change = min(changes, key=lambda change: change.initialises)
            return self._located(f"it changes `{change.variable}`", change.variable), change.initialises
        if holds_an_input:
            # The recorder cannot tell which uses of it were the argument's.
            return f"it is given a tensor that it also holds ({_definition(self._forward)})", True
        if self._surroundings.output:
            return self._surroundings.output, True
        return "", False

    def _is_watched_whole(self) -> bool:
        """Whether changes and output are all that can be held against the run."""
        has_its_modes = torch.is_grad_enabled() == self._grad_enabled
        return self._heard and has_its_modes and not self._refusal.reason and not self.reads.unseen_state()

    def _located(self, reason: str, variable: str) -> str:
        codes = sorted(self.reads.codes.values(), key=is_users, reverse=True)
        for code, store in [(code, True) for code in codes if is_users(code)] + [(code, False) for code in codes]:
            if line := bytecode.line_naming(code, variable, store=store):
                return f"{reason} ({code.co_filename}:{line})"
        return reason

    def on_reach(self, value: object) -> None:
        """Takes each object that the run can reach, before it can have changed it."""
        if self._undo:
            self._undo.note(value)

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: object) -> None:
        if not frame.f_code.co_filename.startswith(KILN_FOLDER) or frame.f_code is Watch.run.__code__:
            self._calls.on_call(frame, offset, function, first_argument)

    def on_raise(self, error: BaseException) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        self._refusal.give(f"its run cannot be followed: {error!r}")

    def on_start(self, frame: FrameType) -> None:
        code = frame.f_code
        if self.quiet_frame:
            if self.quiet_frame.f_globals["__name__"] == "logging":
                self._surroundings.on_logging(frame)
            elif code.co_name == "<module>":
                self._enter_unrepeated(frame)
            return
        self._heard = True
        if (id(code), id(frame.f_globals)) not in self._started:
            module = frame.f_globals.get("__name__")
            if module in _PASS_THROUGH:
                return
            if _is_quiet(module, code):
                self._enter_quiet(frame)
                return
            self._started.add((id(code), id(frame.f_globals)))
            self._scan(frame)
            if self._undo and self.reads.unseen_state():
                self._refusal.abandon()
        if id(code) in self.reads.memoised:
            self._enter_unrepeated(frame)
        if code is _IMPORT_MODULE:
            self.reads.name_import(frame.f_locals["name"], frame.f_locals["package"])
        if id(code) in self._reads_dict:
            for value in list(frame.f_locals.values()):
                self.reads.read_whole(value)
                self.reads.reads_tensors_whole |= bool(self._arguments.positions_within(value))
        for pair in self._compares.get(id(code), ()):
            self._arguments.note_comparison(map(frame.f_locals.get, pair) if pair else frame.f_locals.values())
        if code in HAND_OVERS:
            self._refusal.give("it exchanges work with another thread")
        elif _reads_encodings(frame):
            self._refusal.give("it reads a tokenizer's encodings")

    def _enter_unrepeated(self, frame: FrameType) -> None:
        """Takes the start of an import or of a memoised function."""
        end = self._undo.begin_unrepeated(self.reads) if self._undo else None

        def leave(result: object) -> None:
            if end:
                end()
            self.reads.reach_memoised(result, frame.f_code)

        self.exits[frame] = leave

    def _leave_quiet(self, result: object) -> None:
        self.quiet_frame = None
        self.reads.reach_imports()

    def _enter_quiet(self, frame: FrameType) -> None:
        self.quiet_frame = frame
        self.exits[frame] = self._leave_quiet
        self._surroundings.on_logging(frame)
        if not self._surroundings.on_environment(frame):
            self._refusal.give("it sets an environment variable", abandons=True)

    def _scan(self, frame: FrameType) -> None:
        code = frame.f_code
        names = bytecode.names_in(code)
        self.reads.start(code)
        own = names.of_self & COMMON_NAMES
        is_tensors = bool(own) and isinstance(frame.f_locals.get("self"), torch.Tensor)
        self.reads.name_attributes(names.attributes | {code.co_name}, frozenset() if is_tensors else own)
        by_key = names.attributes if "globals" in names.globals else frozenset()
        self.reads.name_globals(frame.f_globals, names.globals | by_key)
        self.reads.name_globals(frame.f_builtins, names.globals.difference(frame.f_globals))
        for name in names.imports:
            self.reads.name_import(name, frame.f_globals.get("__package__"))
        if names.compared_pairs:
            self._compares[id(code)] = names.compared_pairs
        if is_users(code):
            self._scan_users(frame, names)
        if "__dict__" in code.co_names and code not in _MODULE_ACCESSORS:
            self._reads_dict.add(id(code))
            self.reads.read_whole_via(names.attributes | names.globals)
        if names.attributes & _GRADIENT_HOOKS:
            self._calls.differentiable = False

    def _scan_users(self, frame: FrameType, names: bytecode.Names) -> None:
        """Ways to reach state that are costly to guard, and that Python and PyTorch do not take."""
        if "sys" in names.globals and "modules" in names.attributes:
            for name in (names.attributes | {frame.f_globals.get("__name__", "")}) & sys.modules.keys():
                self.reads.name_import(name, None)
        self._arguments.asked_for_class |= "__class__" in names.attributes
        self._arguments.asked_for_identity |= names.tests_identity
        if names.reads_unnamed:
            self.reads.read_every_object()
        if names.inspects_objects:
            self.reads.read_simple_namespaces()


def _announce() -> None:
    """Gives the watch an event even where the original is compiled code, to show that events arrive."""


def _definition(forward: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else users_line()


def _reads_encodings(frame: FrameType) -> bool:
    """What a tokenizer's `BatchEncoding` holds beside its tensors is no part of a call's signature."""
    code = frame.f_code
    if not code.co_qualname.startswith("BatchEncoding.") or code.co_name == "__init__":
        return False
    is_by_key = code.co_name == "__getitem__" and isinstance(frame.f_locals.get("item"), str)
    return not is_by_key and not {"_encodings", "_n_sequences"}.isdisjoint(code.co_names)


def _is_quiet(module: Any, code: CodeType) -> bool:
    if module in _QUIET_MODULES or code.co_filename.startswith(KILN_FOLDER):
        return True
    return code.co_qualname.startswith(_QUIET_FUNCTIONS.get(module, ()))
