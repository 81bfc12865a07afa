"""What a run reads or does through its calls of compiled code, which gives no events of its own."""

import functools
import gc
import operator
import re
from collections.abc import Collection
from types import FrameType
from typing import Any

import torch

from .. import _C
from . import bytecode, monitor, purity, script
from .arguments import Arguments
from .location import is_users
from .locks import Locks
from .reads import Reads
from .refusal import Refusal
from .surroundings import Surroundings

_BY_NAME = (getattr, hasattr, setattr, delattr)
_ACCESSOR_NAMES = tuple(f"builtins.{accessor.__name__}" for accessor in _BY_NAME)
_GETTER_CLASSES = (operator.attrgetter, operator.methodcaller)
# Their calls of a compiled function give no event.
_CALL_THEIR_ARGUMENT = ("builtins.map", "builtins.filter", "builtins.iter", "itertools.starmap", "_functools.reduce")
_READS_EVERY_ATTRIBUTE = tuple(
    "builtins.vars builtins.dir .__reduce_ex__ .__reduce__ .__getstate__ .__replace__".split()
)


class Calls:
    def __init__(
        self, reads: Reads, arguments: Arguments, refusal: Refusal, modules: Collection[torch.nn.Module]
    ) -> None:
        self._reads, self._arguments, self._refusal, self._modules = reads, arguments, refusal, modules
        self.locks = Locks(reads)
        self.surroundings = Surroundings()
        self.differentiable = True
        self.uses_grad_mode = False
        self.goes_backward = False
        self.may_go_backward = False

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: object) -> None:
        if any(function is accessor for accessor in _BY_NAME):
            self._on_read_by_name(first_argument, bytecode.string_argument(frame, offset, 1))
        elif self._is_asked_of_argument(type, function, first_argument):
            self._arguments.asked_for_class = True
        elif self._is_asked_of_argument(id, function, first_argument) and is_users(frame.f_code):
            self._refusal.give("it asks for the `id` of an argument")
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
                for method in (one for one in held if type(one) is str):
                    self._on_indirect_call(frame, getattr(type(first_argument), method, None), first_argument)
        elif script.is_script(function):
            self._on_script_call(function)
        elif script.is_read(function := purity.bound_again(function, first_argument)):
            self._on_script_read(function, bytecode.string_argument(frame, offset, 0))
        elif name := purity.native_name(function):
            self.uses_grad_mode |= "grad_enabled" in name or "inference" in name.lower()
            if function is torch.is_grad_enabled and is_users(frame.f_code):
                self.differentiable = False
            # A class's own hook passes on a name that its caller has named.
            if name.endswith(".__getattribute__") and is_users(frame.f_code) and frame.f_code.co_name[:5] != "__get":
                owner = getattr(function, "__self__", first_argument)
                self._on_read_by_name(owner, bytecode.string_argument(frame, offset, -1))
            if name.startswith("_thread."):
                self.locks.on_call(frame, offset, function, first_argument)
            self._on_native_call(frame, name, function, first_argument)

    def _is_asked_of_argument(self, question: object, function: object, first_argument: object) -> bool:
        if function is map:
            return first_argument is question
        return function is question and first_argument in self._arguments

    def _on_read_by_name(self, owner: object, name: str | None) -> None:
        if name:
            self._reads.name_attributes((name,))
        else:
            self._reads.read_unknown_attribute_of(owner)

    def _on_script_call(self, function: Any) -> None:
        state = script.ScriptState(function, self._modules)
        if state.refusal:
            self._refusal.give(state.refusal)
        self._reads.name_attributes(state.names)
        self._reads.probe(state, f"an attribute of {function.name}'s TorchScript module", write=state.put_back)

    def _on_script_read(self, read: Any, name: str | None) -> None:
        if read.__name__ == "items":
            self._reads.probe(script.frozen_read(read), "a table of a TorchScript module")
        elif name is None:
            self._refusal.give("it reads an attribute of a TorchScript object by a name that cannot be seen")
        else:
            self._reads.name_attributes((name,))
            if not script.is_mode(read.__self__, name, self._modules):
                self._reads.probe(script.frozen_read(read, name), name)

    def _on_indirect_call(self, frame: FrameType, function: Any, first_argument: object) -> None:
        """Compiled code is about to call `function`, which gives no event unless it is Python code."""
        if callable(function) and (name := purity.native_name(function)):
            self._on_native_call(frame, name, function, first_argument)

    def _on_native_call(self, frame: FrameType, name: str, function: Any, first_argument: Any) -> None:
        owner = getattr(function, "__self__", first_argument)
        if type(function) is functools.partial:
            given = (*function.args, *function.keywords.values(), first_argument)
            self._on_indirect_call(frame, function.func, given[0])
        elif function is print and "file" not in bytecode.names_in(frame.f_code).attributes:
            self.surroundings.note_output("it calls print()")
        elif name.endswith("_EngineBase.run_backward"):
            self.goes_backward = True
            if not self.may_go_backward:
                self._refusal.give("it runs a backward pass", abandons=True)
        elif reason := purity.refusal_of(name):
            if purity.reads_clock(name):
                self.surroundings.clock_reads.add(_C.ops_recorded())
                self._refusal.watches_to_the_end = True
            # What was entered must be left.
            self._refusal.give(reason, abandons=not name.endswith(".__exit__"))
        elif function is operator.is_ or function is operator.is_not:
            self._arguments.asked_for_identity = True
            self._arguments.note_comparison(frame.f_locals.values())
        elif name.endswith(".set_eval_frame") and first_argument is not None:
            self._refusal.give("it calls code that torch.compile has compiled")
        elif name == "builtins.__import__" and isinstance(first_argument, str):
            self._reads.name_import(first_argument, None)
        elif name in _ACCESSOR_NAMES:
            # Other compiled code calls it, as in `reduce(getattr, path, self)`, so neither argument can be seen.
            self._reads.read_every_object()
            self._reads.reads_tensors_whole = True
        elif name in ("builtins.str.format", "builtins.str.format_map"):
            if isinstance(owner, str):
                self._reads.name_attributes(re.findall(r"\.(\w+)", owner))
            else:
                self._reads.read_every_object()
        elif name.endswith("TensorBase.numpy"):
            # The recorder would refuse this too, but could not take back a write to the array.
            self._refusal.give("it takes a pointer to a tensor's memory, as numpy() does", abandons=True)
        elif name.endswith("TensorBase.storage_offset"):
            if self._arguments.shares_memory_with(owner):
                self._refusal.give("it asks where an argument lies in its storage")
        elif name.endswith("TensorBase.untyped_storage"):
            if not self._reads.users_names().isdisjoint(("storage", "untyped_storage")):
                self._refusal.give("it uses a tensor's storage")
        elif name.endswith("._get_fp32_precision_getter"):
            self.surroundings.note_precision_settings()
        elif name == "_warnings.warn":
            self.surroundings.has_warned = True
        elif function is torch.get_autocast_dtype:
            self.surroundings.note_setting(function, "cpu")
        elif name.endswith(_READS_EVERY_ATTRIBUTE):
            self._reads.read_whole(first_argument)
            self._reads.read_whole(owner)
        elif first_argument is monitor.NO_ARGUMENT:
            if purity.reads_setting(name):
                self.surroundings.note_setting(function)
        elif name in _CALL_THEIR_ARGUMENT:
            self._on_indirect_call(frame, first_argument, None)
