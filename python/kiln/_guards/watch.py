"""Watches one recorded run of the original, and says under which guard its trace may stand for later calls."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import itertools
import operator
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from . import bytecode, checks, monitor, purity, script
from .arguments import COMMON_NAMES, Arguments
from .changes import Change, separate_changes
from .location import KILN_FOLDER, is_users, users_line
from .locks import HAND_OVERS, Locks
from .reads import Reads
from .surroundings import Surroundings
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
    "torch._functorch.predispatch": ("lazy_load_decompositions",),
}
# The parts of kiln through which a nested wrapper reaches its original.
_PASS_THROUGH = frozenset(f"kiln._wrapper.{name}" for name in ("module", "function", "children", "host")) | {
    "kiln._files.hooks"
}
_BY_NAME = (getattr, hasattr, setattr, delattr)
_ACCESSOR_NAMES = tuple(f"builtins.{accessor.__name__}" for accessor in _BY_NAME)
_GETTER_CLASSES = (operator.attrgetter, operator.methodcaller)
# Their calls of a compiled function give no event.
_CALL_THEIR_ARGUMENT = ("builtins.map", "builtins.filter", "builtins.iter", "itertools.starmap", "_functools.reduce")
_READS_EVERY_ATTRIBUTE = (
    "builtins.vars",
    "builtins.dir",
    ".__reduce_ex__",
    ".__reduce__",
    ".__getstate__",
    ".__replace__",
)
# They use `__dict__` only with keys that they spell out or that their caller names.
_MODULE_ACCESSORS = frozenset(
    method.__code__
    for name, method in vars(torch.nn.Module).items()
    if name in ("__getattr__", "__setattr__", "register_buffer", "register_parameter")
)
# A run under `no_grad` may skip these, so naming one is enough.
_GRADIENT_HOOKS = frozenset({"register_hook", "register_prehook", "retain_grad"})
_IMPORT_MODULE = importlib.import_module.__code__


class Verdict(NamedTuple):
    checks: list[checks.Check]
    # Why the run cannot stand for later ones, or nothing where it can.
    refusal: str
    # The next run may be free of what caused the refusal.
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


@dataclass
class LastRun:
    """What each watch of a wrapper leaves for the next, and for the wrapper."""

    changed: set[str] = field(default_factory=set)
    depended_on_mode: bool = True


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
        self._modules = modules
        self._undo = Undo(modules) if revocable else None
        self._reads = Reads(modules, self._undo.note if self._undo else id)
        self._locks = Locks(self._reads)
        self._reads.reach(original, "self")
        if hasattr(forward, "__wrapped__"):
            # A decorator sees whether an argument came by position, which the signature that it shows does not.
            self._reads.add(checks.PositionalCount(), "")
        self._started: dict[tuple[int, int], CodeType] = {}
        self._reads_dict: set[int] = set()
        self._compares: dict[int, frozenset[tuple[str, str] | None]] = {}
        self._imports: set[str] = set()
        self._arguments = Arguments(inputs, self._reads)
        self._surroundings = Surroundings()
        self._grad_enabled = torch.is_grad_enabled()
        self._differentiable = True
        self._uses_grad_mode = False
        self._heard = False
        self._refusal = ""
        self._abandoned = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result is None where a revocable run was abandoned."""
        self._arguments.note_call(args, kwargs)
        # TorchScript's executor would rewrite its graphs into kernels that the recorder cannot see.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            monitor.listen(self)
            try:
                _announce()
                return self._forward(*args, **kwargs)
            except monitor.Abandoned:
                self._abandoned = True
            finally:
                monitor.stop()
                self.quiet_frame = None
                self.exits.clear()

    def reach(self, value: object) -> None:
        """Notes something that the run is given and the call's signature does not describe, such as a class."""
        self._reads.reach(value, "")

    def has_reached(self, value: object) -> bool:
        return self._reads.has_reached(value)

    def undo(self) -> Undo:
        """What a revocable run has changed, and how to put it back."""
        assert self._undo
        updated = {name for code in self._started.values() for name in bytecode.names_in(code).updated}
        self._undo.find_changes(self._reads, updated)
        return self._undo

    def finish(self, outputs: list[torch.Tensor], unlisted_result: str, modules_changed: bool) -> Verdict:
        """`unlisted_result` describes a result that no trace can hold, if there is one."""
        self._surroundings.add_checks(self._reads)
        kept, changes = separate_changes(self._reads.finish())
        if modules_changed and not changes:
            changes.append(Change("training", True, checks.NEVER, {}))
        if unlisted_result and not self._refusal:
            self._refusal = (
                f"it returns {unlisted_result}, which a trace cannot stand for ({_definition(self._forward)})"
            )
        self._refusal = self._refusal or self._locks.objection()
        if self._locks.saw_other_state and not changes and not self._refusal:
            kept.append(checks.NEVER)
        held = self._arguments.held()
        kept += held + self._arguments.finish(outputs) + self._second_look(changes)
        ignores_grad_mode = not self._uses_grad_mode and not self._reads.asks_about_gradients
        refusal, may_settle = self._verdict(changes, bool(held))
        if not refusal:  # A training step would outdate its own refusal with each new gradient.
            kept += self._reads.gradient_checks()
        self._last.depended_on_mode = bool(refusal) or "training" in self._reads.names
        return Verdict(
            kept,
            refusal,
            may_settle,
            self._differentiable,
            ignores_grad_mode,
            self._arguments.distinct_positions(),
            self._arguments.bases(),
            next(iter(self._locks.shared()), None),
        )

    def _second_look(self, changes: list[Change]) -> list[checks.Check]:
        """A refusal stands only once two runs in a row make its change: a table that grows may not grow again."""
        variables = {change.variable for change in changes}
        is_new = bool(variables) and variables.isdisjoint(self._last.changed)
        self._last.changed = variables
        return [checks.NEVER] if is_new and not self._refusal else []

    def _verdict(self, changes: list[Change], holds_an_input: bool) -> tuple[str, bool]:
        if not self._heard:
            return "Python's monitoring events are not available here, as at a debugger's prompt", False
        if self._refusal:
            return self._refusal, False
        if unseen := self._unseen_state():
            return self._located(*unseen), False
        if torch.is_grad_enabled() != self._grad_enabled:
            return self._located("it leaves gradients switched on or off", "set_grad_enabled"), False
        if changes:
            change = min(changes, key=lambda change: change.initialises)
            return self._located(f"it changes `{change.variable}`", change.variable), change.initialises
        if holds_an_input:
            # The recorder cannot tell which uses of it were the argument's.
            return f"it is given a tensor that it also holds ({_definition(self._forward)})", True
        if self._surroundings.logged_at:
            return f"it writes to a log ({self._surroundings.logged_at})", True
        return "", False

    def _unseen_state(self) -> tuple[str, str] | None:
        """Why the run can reach state that can be neither guarded nor put back, and the variable at fault."""
        for iterator, variable in self._reads.iterators:
            # Python and PyTorch number some of their own objects from counters.
            if type(iterator) is not itertools.count or variable in self._users_names():
                return f"it uses the iterator `{variable}`, which moves on with each call", variable
        return self._reads.obstacle

    def _users_names(self) -> set[str]:
        codes = filter(is_users, self._started.values())
        return {name for code in codes for name in code.co_names + code.co_varnames + code.co_freevars} | {"self"}

    def _located(self, reason: str, variable: str) -> str:
        codes = sorted(self._started.values(), key=is_users, reverse=True)
        for store in (True, False):
            for code in codes:
                if (store and not is_users(code)) or not (line := bytecode.line_naming(code, variable, store=store)):
                    continue
                return f"{reason} ({code.co_filename}:{line})"
        return reason

    def _refuse(self, reason: str) -> None:
        self._refusal = self._refusal or f"{reason} ({users_line()})"
        # What was read up to here decides that the run gets here, so the rest is watched only to be put back.
        if not self._undo:
            monitor.stop()

    def _abandon(self) -> None:
        """Ends a revocable run before it does what could not be taken back. Its clean-up then runs undisturbed."""
        if self._undo and not self._abandoned and not self._undo.awaits_lazy_layers():
            self._abandoned = True
            raise monitor.Abandoned

    def on_raise(self, error: BaseException) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        self._refuse(f"its run cannot be followed: {error!r}")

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
            self._started[id(code), id(frame.f_globals)] = code
            self._scan(frame)
            if self._undo and self._unseen_state():
                self._abandon()
        if id(code) in self._reads.memoised:
            self._enter_unrepeated(frame)
        if code is _IMPORT_MODULE:
            self._note_import(frame.f_locals["name"], frame.f_locals["package"])
        if id(code) in self._reads_dict:
            for value in list(frame.f_locals.values()):
                self._reads.read_whole(value)
                self._reads.reads_tensors_whole |= self._arguments.any_within(value)
        for pair in self._compares.get(id(code), ()):
            self._arguments.note_comparison(map(frame.f_locals.get, pair) if pair else frame.f_locals.values())
        if code in HAND_OVERS:
            self._refuse("it exchanges work with another thread")
        elif _reads_encodings(frame):
            self._refuse("it reads a tokenizer's encodings")

    def _enter_unrepeated(self, frame: FrameType) -> None:
        """Takes the start of an import or of a memoised function."""
        end = self._undo.begin_unrepeated(self._reads) if self._undo else None

        def leave(result: object) -> None:
            if end:
                end()
            self._reads.reach_memoised(result, frame.f_code)

        self.exits[frame] = leave

    def _leave_quiet(self, result: object) -> None:
        self.quiet_frame = None
        self._reach_imports()

    def _enter_quiet(self, frame: FrameType) -> None:
        self.quiet_frame = frame
        self.exits[frame] = self._leave_quiet
        self._surroundings.on_logging(frame)
        if not self._surroundings.on_environment(frame):
            self._refuse("it sets an environment variable")
            self._abandon()

    def _scan(self, frame: FrameType) -> None:
        code = frame.f_code
        names = bytecode.names_in(code)
        self._reads.start(code)
        own = names.of_self & COMMON_NAMES
        is_tensors = bool(own) and isinstance(frame.f_locals.get("self"), torch.Tensor)
        self._reads.name_attributes(names.attributes | {code.co_name}, frozenset() if is_tensors else own)
        by_key = names.attributes if "globals" in names.globals else frozenset()
        self._reads.name_globals(frame.f_globals, names.globals | by_key)
        self._reads.name_globals(frame.f_builtins, names.globals.difference(frame.f_globals))
        for name in names.imports:
            self._note_import(name, frame.f_globals.get("__package__"))
        if names.compared_pairs:
            self._compares[id(code)] = names.compared_pairs
        if is_users(code):
            self._scan_users(frame, names)
        if "__dict__" in code.co_names and code not in _MODULE_ACCESSORS:
            self._reads_dict.add(id(code))
            self._reads.read_whole_via(names.attributes | names.globals)
        if names.attributes & _GRADIENT_HOOKS:
            self._differentiable = False

    def _scan_users(self, frame: FrameType, names: bytecode.Names) -> None:
        """Ways to reach state that are costly to guard, and that Python and PyTorch do not take."""
        if "sys" in names.globals and "modules" in names.attributes:
            for name in (names.attributes | {frame.f_globals.get("__name__", "")}) & sys.modules.keys():
                self._note_import(name, None)
        self._arguments.asked_for_class |= "__class__" in names.attributes
        self._arguments.asked_for_identity |= names.tests_identity
        if names.matches_by_position:
            self._reads.read_every_object()
        if names.inspects_objects:
            self._reads.read_simple_namespaces()
        if frame.f_code.co_exceptiontable or "__dict__" in names.attributes:
            self._reads.guard_absent_attributes()

    def _note_import(self, name: str, package: str | None) -> None:
        """A module that is not loaded yet is reached when its import ends."""
        self._imports.add(name.partition(".")[0])
        with contextlib.suppress(ImportError):
            self._imports.add(importlib.util.resolve_name(name, package))
        self._reach_imports()

    def _reach_imports(self) -> None:
        for name in self._imports & sys.modules.keys():
            self._imports.remove(name)
            self._reads.reach(sys.modules[name], "")

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: object) -> None:
        if frame.f_code.co_filename.startswith(KILN_FOLDER) and frame.f_code is not Watch.run.__code__:
            return
        if any(function is accessor for accessor in _BY_NAME):
            self._on_read_by_name(first_argument, bytecode.string_argument(frame, offset, 1))
        elif self._is_asked_of_argument(type, function, first_argument):
            self._arguments.asked_for_class = True
        elif self._is_asked_of_argument(id, function, first_argument) and is_users(frame.f_code):
            self._refuse("it asks for the `id` of an argument")
        elif function is id:
            # This is also how a tensor is hashed, as `parameters()` does to leave out repeats.
            self._arguments.note_hash(first_argument)
            if is_users(frame.f_code) or (frame.f_back and is_users(frame.f_back.f_code)):
                self._reads.read_identity_of(first_argument)
        elif any(function is cls for cls in _GETTER_CLASSES):
            self._reads.name_paths([first_argument])
        elif type(function) in _GETTER_CLASSES:
            self._reads.name_paths(held := gc.get_referents(function))
            if type(function) is operator.methodcaller:
                for name in (one for one in held if type(one) is str):
                    self._on_indirect_call(frame, getattr(type(first_argument), name, None), first_argument)
        elif script.is_script(function):
            self._on_script_call(function)
        elif script.is_read(function := purity.bound_again(function, first_argument)):
            self._on_script_read(function, bytecode.string_argument(frame, offset, 0))
        elif name := purity.native_name(function):
            self._uses_grad_mode |= "grad_enabled" in name or "inference" in name.lower()
            if function is torch.is_grad_enabled and is_users(frame.f_code):
                self._differentiable = False
            if name.endswith(".__getattribute__") and is_users(frame.f_code):
                self._on_getattribute(frame, offset, function, first_argument)
            if name.startswith("_thread."):
                self._locks.on_call(frame, offset, function, first_argument)
            self._on_native_call(frame, name, function, first_argument)

    def _is_asked_of_argument(self, question: object, function: object, first_argument: object) -> bool:
        if function is map:
            return first_argument is question
        return function is question and first_argument in self._arguments

    def _on_read_by_name(self, owner: object, name: str | None) -> None:
        if name:
            self._reads.name_attributes((name,))
            self._reads.read_attribute_of(owner)
        else:
            self._reads.read_unknown_attribute_of(owner)

    def _on_getattribute(self, frame: FrameType, offset: int, function: object, first_argument: object) -> None:
        # A class's own hook passes on a name that its caller has named.
        if not frame.f_code.co_name.startswith("__get"):
            owner = getattr(function, "__self__", first_argument)
            self._on_read_by_name(owner, bytecode.string_argument(frame, offset, -1))

    def _on_script_call(self, function: Any) -> None:
        state = script.ScriptState(function, self._modules)
        if state.objection:
            self._refuse(state.objection)
        self._reads.name_attributes(state.names)
        self._reads.probe(state, f"an attribute of {function.name}'s TorchScript module", write=state.put_back)

    def _on_script_read(self, read: Any, name: str | None) -> None:
        if read.__name__ == "items":
            self._reads.probe(script.frozen_read(read), "a table of a TorchScript module")
        elif name is None:
            self._refuse("it reads an attribute of a TorchScript object by a name that cannot be seen")
        else:
            self._reads.name_attributes((name,))
            if not script.is_mode(read.__self__, name, self._modules):
                self._reads.probe(script.frozen_read(read, name), name)

    def _on_indirect_call(self, frame: FrameType, function: Any, first_argument: object) -> None:
        """Compiled code is about to call `function`, which gives no event unless it is Python code."""
        if callable(function) and (name := purity.native_name(function)):
            self._on_native_call(frame, name, function, first_argument)

    def _on_native_call(self, frame: FrameType, name: str, function: Any, first_argument: Any) -> None:
        if type(function) is functools.partial:
            given = (*function.args, *function.keywords.values(), first_argument)
            self._on_indirect_call(frame, function.func, given[0])
        elif objection := purity.objection_to(name):
            self._refuse(objection)
            # What was entered must be left.
            if not name.endswith(".__exit__"):
                self._abandon()
        elif function is operator.is_ or function is operator.is_not:
            self._arguments.asked_for_identity = True
            self._arguments.note_comparison(frame.f_locals.values())
        elif name.endswith(".set_eval_frame") and first_argument is not None:
            self._refuse("it calls code that torch.compile has compiled")
        elif name == "builtins.__import__" and isinstance(first_argument, str):
            self._note_import(first_argument, None)
        elif name in _ACCESSOR_NAMES:
            # Other compiled code calls it, as in `reduce(getattr, path, self)`, so neither argument can be seen.
            self._reads.read_every_object()
            self._reads.reads_tensors_whole = True
        elif name in ("builtins.str.format", "builtins.str.format_map"):
            template = getattr(function, "__self__", first_argument)
            if isinstance(template, str):
                self._reads.name_attributes(re.findall(r"\.(\w+)", template))
            else:
                self._reads.read_every_object()
        elif name.endswith("TensorBase.numpy") and self._undo:
            # The recorder would refuse this too, but could not take back a write to the array.
            self._refuse("it takes a pointer to a tensor's memory, as numpy() does")
            self._abandon()
        elif name.endswith("TensorBase.storage_offset"):
            if self._arguments.shares_memory_with(getattr(function, "__self__", first_argument)):
                self._refuse("it asks where an argument lies in its storage")
        elif name.endswith("TensorBase.untyped_storage"):
            if not self._users_names().isdisjoint(("storage", "untyped_storage")):
                self._refuse("it uses a tensor's storage")
        elif name.endswith("._get_fp32_precision_getter"):
            self._surroundings.note_precision_settings()
        elif name == "_warnings.warn":
            self._surroundings.has_warned = True
        elif function is torch.get_autocast_dtype:
            self._surroundings.note_setting(function, "cpu")
        elif name.endswith(_READS_EVERY_ATTRIBUTE):
            self._reads.read_whole(first_argument)
            self._reads.read_whole(getattr(function, "__self__", None))
        elif first_argument is monitor.NO_ARGUMENT:
            if purity.reads_setting(name):
                self._surroundings.note_setting(function)
        elif name in _CALL_THEIR_ARGUMENT:
            self._on_indirect_call(frame, first_argument, None)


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
